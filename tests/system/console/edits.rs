//! The console saves and submits what it shows, and undoes nobody else's change.

use serde_json::{Value, json};

use super::{DIALOG, MAIN, enter_as_admin, go, row, start, wait_for_dialog_to_close};
use crate::system::{
    browser::Browser,
    cluster::{column, wait_until},
};

const MANIFEST: &str = "dialog[open] [name=manifest]";

/// Sends the open dialog, and closes it once it shows this refusal.
#[track_caller]
fn expect_refusal(browser: &Browser, refusal: &str) {
    browser.click("dialog[open] .buttons button:last-child");
    browser.wait_for_text(refusal);
    browser.press(DIALOG, "Cancel");
}

fn value_of(browser: &Browser, selector: &str) -> Value {
    browser.evaluate(&format!("document.querySelector({selector:?}).value")).unwrap()
}

#[test]
fn an_edit_neither_undoes_another_nor_overwrites_another_object() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster
        .apply("[{kind: Project, name: first}, {kind: Project, name: second, allow: [host-ipc]}]");
    cluster.ask("role create watcher --permission-sets nodesReadAccess");
    cluster.ask("node taint node-1 old=yes:NoSchedule");
    enter_as_admin(&cluster, &browser);

    go(&browser, "Quota");
    browser.press(&row("first"), "Edit");
    cluster.ask("project update first --gpu-quota 2");
    expect_refusal(&browser, "has been changed since it was read");
    browser.press(&row("first"), "Edit");
    browser.replace(MANIFEST, "{kind: Project, name: second}");
    expect_refusal(&browser, "is taken");
    assert_eq!(cluster.ask("project describe second")["allow"], json!(["host-ipc"]));
    browser.press(&row("second"), "Edit");
    cluster.ask("project delete second");
    expect_refusal(&browser, "has been deleted since it was read");

    go(&browser, "Roles");
    browser.press(&row("watcher"), "Edit");
    cluster.ask("role update watcher --description theirs");
    expect_refusal(&browser, "has been changed since it was read");

    go(&browser, "Nodes");
    browser.press(&row("node-1"), "Edit");
    cluster.apply("{kind: NodePool, name: fast, label: {key: tier, value: fast}}");
    cluster.ask("node taint node-1 old-");
    browser.fill("dialog[open] [name=labels]", "\ntier = fast");
    browser.press(DIALOG, "Save");
    wait_for_dialog_to_close(&browser);
    let node = cluster.ask("node describe node-1");
    assert_eq!([&node["pool"], &node["taints"]], [&json!("fast"), &json!([])]);
}

#[test]
fn a_quota_is_shown_exactly_and_keeps_what_is_being_typed() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster
        .apply("[{kind: Department, name: later}, {kind: Project, name: team, department: later}]");
    cluster.ask("project update team --gpu-quota 0.125 --memory-quota 1500Gi");
    cluster.ask("department update later --gpu-quota 4");
    enter_as_admin(&cluster, &browser);
    let (project, department) =
        ("[aria-label='Quota of project team']", "[aria-label='Quota of department later']");
    for (resource, shown) in [("memory", "1500Gi"), ("gpu", "0.125")] {
        browser.open(&format!("{}/quota?resource={resource}", cluster.url()));
        browser.fill(project, "\n");
        assert_eq!(value_of(&browser, project), shown);
    }

    browser.replace(project, "2");
    cluster.ask("project update team --gpu-quota 1");
    cluster.ask("project create above");
    browser.wait_for_text("above");
    assert_eq!(browser.evaluate("document.activeElement.value").unwrap(), "2");
    browser.fill(project, "\n");
    wait_until("the quota", || {
        cluster.ask("project describe team")["queues"][0]["gpu"]["quota"] == 2
    });

    browser.replace(department, "\u{e003}\n");
    wait_until("the sum", || {
        cluster.ask("department describe later")["queues"][0]["gpu"]["quota"] == 2
    });
    assert_eq!(
        cluster.ask("project describe team")["quota"]["default"]["memory"]["deserved"],
        "1500Gi"
    );
}

#[test]
fn a_copy_runs_what_its_form_shows_in_the_master_too() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.apply(
        r#"{kind: Distributed, name: gang, masterSpec: {}, spec: {numWorkers: 1, command: [sh, -c], args: ["one\ntwo"],
            environmentVariables: [{name: NOTE, value: "first\nsecond"}, {name: LR, value: '0.1'}]}}"#,
    );
    enter_as_admin(&cluster, &browser);
    browser.open(&format!("{}/submit?project=default&like=gang", cluster.url()));
    browser.fill("[name=command]", " three");
    browser.fill("[name=environmentVariables]", "9");
    browser.press(MAIN, "Submit");
    browser.wait_for_text("default / gang-copy");
    let copy = cluster.ask("workload describe gang-copy");
    for spec in [&copy["spec"], &copy["masterSpec"]] {
        assert_eq!(
            json!([spec["command"], spec["args"]]),
            json!([["sh", "-c", "one\ntwo", "three"], null])
        );
        assert_eq!(column(&spec["environmentVariables"], "value"), ["first\nsecond", "0.19"]);
    }
    browser.wait_for_text("Master's spec");
}

#[test]
fn the_form_shows_what_a_template_will_give() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.apply(
        "{kind: Template, name: half, scope: account, spec: {image: a, args: [--fast], compute: {gpuPortionRequest: 0.5},
          environmentVariables: [{name: A, value: one}, {name: B, value: two}]}}",
    );
    enter_as_admin(&cluster, &browser);
    browser.open(&format!("{}/submit?name=w", cluster.url()));
    browser.choose("template", "half");
    browser.wait_for_text("It would run now");
    assert_eq!(
        ["[name=args]", "[name=environmentVariables]"].map(|field| value_of(&browser, field)),
        ["--fast", "A=one\nB=two"]
    );
    browser.replace("[name='compute.gpuPortionRequest']", "\u{e003}");
    browser.replace("[name=environmentVariables]", "B=three");
    browser.wait_until(
        "document.querySelector('[name=\"compute.gpuPortionRequest\"]').placeholder == '0.5'",
    );
    browser.press(MAIN, "Submit");
    browser.wait_for_text("default / w");
    assert_eq!(
        cluster.ask("workload describe w")["spec"]["environmentVariables"],
        json!([{"name": "B", "value": "three"}])
    );
}
