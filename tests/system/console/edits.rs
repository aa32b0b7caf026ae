//! The console saves and submits exactly what it shows, and never undoes someone else's change.

use serde_json::{Value, json};

use super::{
    DIALOG, MAIN, confirm_dialog, go_to_page, row, sign_in_as_admin, start,
    wait_for_dialog_to_close,
};
use crate::system::{
    browser::Browser,
    cluster::{column, wait_until},
};

/// WebDriver's code for the Backspace key.
const BACKSPACE: &str = "\u{e003}";

/// Confirms the open dialog, waits until it shows this refusal, and then cancels it.
#[track_caller]
fn expect_refusal(browser: &Browser, refusal: &str) {
    confirm_dialog(browser);
    browser.wait_for_text(refusal);
    browser.press(DIALOG, "Cancel");
}

fn field_value(browser: &Browser, selector: &str) -> Value {
    browser.evaluate(&format!("document.querySelector({selector:?}).value")).unwrap()
}

#[test]
fn an_edit_neither_undoes_a_concurrent_change_nor_overwrites_another_object() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster
        .apply("[{kind: Project, name: first}, {kind: Project, name: second, allow: [host-ipc]}]");
    cluster.ask("role create watcher --permission-sets nodesReadAccess");
    cluster.ask("node taint node-1 old=yes:NoSchedule");
    sign_in_as_admin(&cluster, &browser);

    // A project changes while its dialog is open.
    go_to_page(&browser, "Quota");
    browser.press(&row("first"), "Edit");
    cluster.ask("project update first --gpu-quota 2");
    expect_refusal(&browser, "has been changed since it was read");

    // A project's manifest is edited to have another project's name.
    browser.press(&row("first"), "Edit");
    browser.replace("dialog[open] [name=manifest]", "{kind: Project, name: second}");
    expect_refusal(&browser, "is taken");
    assert_eq!(cluster.ask("project describe second")["allow"], json!(["host-ipc"]));

    // A project is deleted while its dialog is open.
    browser.press(&row("second"), "Edit");
    cluster.ask("project delete second");
    expect_refusal(&browser, "has been deleted since it was read");

    // A role changes while its dialog is open.
    go_to_page(&browser, "Roles");
    browser.press(&row("watcher"), "Edit");
    cluster.ask("role update watcher --description theirs");
    expect_refusal(&browser, "has been changed since it was read");

    // A node's dialog sends only what was edited, so a taint that was removed meanwhile stays away.
    go_to_page(&browser, "Nodes");
    browser.press(&row("node-1"), "Edit");
    cluster.apply("{kind: NodePool, name: fast, label: {key: tier, value: fast}}");
    cluster.ask("node taint node-1 old-");
    browser.fill("dialog[open] [name=labels]", "\ntier = fast");
    browser.press(DIALOG, "Save");
    wait_for_dialog_to_close(&browser);
    let node = cluster.ask("node describe node-1");
    assert_eq!(node["pool"], "fast");
    assert_eq!(node["taints"], json!([]));
}

#[test]
fn a_quota_field_shows_the_exact_value_and_keeps_what_is_being_typed() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster
        .apply("[{kind: Department, name: later}, {kind: Project, name: team, department: later}]");
    cluster.ask("project update team --gpu-quota 0.125 --memory-quota 1500Gi");
    cluster.ask("department update later --gpu-quota 4");
    sign_in_as_admin(&cluster, &browser);
    let project_field = "[aria-label='Quota of project team']";
    let department_field = "[aria-label='Quota of department later']";

    // Pressing Enter in a field that was not edited does not round its value.
    for (resource, expected) in [("memory", "1500Gi"), ("gpu", "0.125")] {
        browser.open(&format!("{}/quota?resource={resource}", cluster.url()));
        browser.fill(project_field, "\n");
        assert_eq!(field_value(&browser, project_field), expected);
    }

    // The field keeps its focus and its text when the quota changes and a row appears above it.
    browser.replace(project_field, "2");
    cluster.ask("project update team --gpu-quota 1");
    cluster.ask("project create above");
    browser.wait_for_text("above");
    assert_eq!(browser.evaluate("document.activeElement.value").unwrap(), "2");
    browser.fill(project_field, "\n");
    wait_until("the quota", || {
        cluster.ask("project describe team")["queues"][0]["gpu"]["quota"] == 2
    });

    // A department whose quota is cleared gets the sum of its projects' quotas.
    browser.replace(department_field, &format!("{BACKSPACE}\n"));
    wait_until("the sum", || {
        cluster.ask("department describe later")["queues"][0]["gpu"]["quota"] == 2
    });

    // The edits of GPU quotas have left the memory quota as it was.
    let project = cluster.ask("project describe team");
    assert_eq!(project["quota"]["default"]["memory"]["deserved"], "1500Gi");
}

#[test]
fn edits_to_a_copy_of_a_distributed_workload_apply_to_its_master_too() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    // The newlines inside these values must survive the form.
    cluster.apply(concat!(
        "{kind: Distributed, name: gang, masterSpec: {}, ",
        r#"spec: {numWorkers: 1, command: [sh, -c], args: ["one\ntwo"],
            environmentVariables: [{name: NOTE, value: "first\nsecond"}, "#,
        "{name: LR, value: '0.1'}]}}",
    ));
    sign_in_as_admin(&cluster, &browser);

    // Typing appends to a field, so this adds an argument and turns `LR=0.1` into `LR=0.19`.
    browser.open(&format!("{}/submit?project=default&like=gang", cluster.url()));
    browser.fill("[name=command]", " three");
    browser.fill("[name=environmentVariables]", "9");
    browser.press(MAIN, "Submit");
    browser.wait_for_text("default / gang-copy");

    let copy = cluster.ask("workload describe gang-copy");
    for spec in [&copy["spec"], &copy["masterSpec"]] {
        assert_eq!(spec["command"], json!(["sh", "-c", "one\ntwo", "three"]));
        assert_eq!(spec["args"], Value::Null);
        assert_eq!(column(&spec["environmentVariables"], "value"), ["first\nsecond", "0.19"]);
    }
    browser.wait_for_text("Master's spec");
}

#[test]
fn the_form_shows_the_values_that_come_from_a_template() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.apply(
        "{kind: Template, name: half, scope: account, \
          spec: {image: a, args: [--fast], compute: {gpuPortionRequest: 0.5},
          environmentVariables: [{name: A, value: one}, {name: B, value: two}]}}",
    );
    sign_in_as_admin(&cluster, &browser);
    browser.open(&format!("{}/submit?name=w", cluster.url()));
    browser.choose("template", "half");
    browser.wait_for_text("It would run now");
    assert_eq!(field_value(&browser, "[name=args]"), "--fast");
    assert_eq!(field_value(&browser, "[name=environmentVariables]"), "A=one\nB=two");

    // A cleared field shows the template's value as its placeholder, because that still applies.
    browser.replace("[name='compute.gpuPortionRequest']", BACKSPACE);
    browser.replace("[name=environmentVariables]", "B=three");
    browser.wait_until(
        "document.querySelector('[name=\"compute.gpuPortionRequest\"]').placeholder == '0.5'",
    );

    // A variable that was removed from the form does not come back from the template.
    browser.press(MAIN, "Submit");
    browser.wait_for_text("default / w");
    assert_eq!(
        cluster.ask("workload describe w")["spec"]["environmentVariables"],
        json!([{"name": "B", "value": "three"}])
    );
}
