//! Submitting work, following it, and looking back.

use std::fs;

use serde_json::json;

use super::{
    DIALOG, MAIN, controls, enter_as_admin, go, row, sign_in, start, wait_for_dialog_to_close,
};
use crate::system::cluster::{column, wait_until};

const ATTACK: &str = "<script>window.ran = true</script><img src=x onerror='window.ran = true'>";

#[test]
fn a_first_job_is_submitted_preempted_explained_and_seen_as_it_was() {
    let Some((cluster, browser)) = start("--nodes 1 --gpus 2") else { return };
    let said = fs::read_to_string(cluster.path("up.log")).unwrap();
    browser.open(said.split_whitespace().find(|word| word.contains("/enter?key=")).unwrap());
    browser.wait_for_text("Getting started");
    browser.evaluate("window.hasNotReloaded = true");
    browser.press(MAIN, "New project");
    browser.fill("dialog [name=name]", "owner");
    browser.fill("dialog [name=gpus]", "2\n");
    wait_for_dialog_to_close(&browser);

    browser.press(MAIN, "Submit a first job");
    browser.replace("[name=command]", "sh -c 'echo \"$SAID\"; exec sleep 600'");
    browser.fill("[name=environmentVariables]", &format!("SAID=written {ATTACK}"));
    browser.fill("[name=labels]", "note=<script>");
    assert!(browser.wait_for_text("It would run now").contains("On node-1"));
    browser.press(MAIN, "Submit");
    assert!(browser.wait_for_text(&format!("written {ATTACK}")).contains("note=<script>"));
    let running_at = cluster.ask("status")["position"].as_u64().unwrap();

    cluster.ask("training submit urgent -p owner -g 2 -- sleep 600");
    browser.wait_for_text("Why it waits");
    assert!(
        browser
            .wait_for_text("was stopped")
            .contains("Evicted for owner/urgent: project default held 1 GPU, above its")
    );
    assert!(controls(&browser).contains(&"Delete".into()));

    // The arrow keys move it by one position each.
    let steps = cluster.ask("status")["position"].as_u64().unwrap() - running_at;
    browser
        .wait_until(&format!("document.querySelector('[name=at]').max == {}", running_at + steps));
    browser.fill("[name=at]", &"\u{e012}".repeat(steps as usize));
    let then = browser.wait_for_text(&format!("at position {running_at} of"));
    assert!(
        then.contains("The past, read-only")
            && then.contains("Running")
            && !then.contains("Why it waits"),
        "{then}"
    );
    assert_eq!(controls(&browser), Vec::<String>::new());
    let holders =
        "[...document.querySelectorAll('.map .gpu')].map(own => own.title.split('\\n')[1]).join()";
    go(&browser, "Map");
    assert_eq!(browser.evaluate(holders).unwrap(), "default/first 100%,free");
    browser.press("//header", "Back to now");
    browser.wait_until(&format!("{holders} == 'owner/urgent 100%,owner/urgent 100%'"));
    assert_eq!(
        browser.evaluate("[window.hasNotReloaded, window.ran ?? false]").unwrap(),
        json!([true, false])
    );

    // What has been deleted still has its page, and its steps are its own events.
    cluster.ask("workload delete first");
    browser.open(&format!("{}/workloads/default/first", cluster.url()));
    browser.wait_for_text("It is not there at this moment");
    browser.click("//ol/li[contains(., 'Evicted')]/a");
    browser.wait_for_text("Last eviction");
    browser.fill("body", "[");
    browser.wait_for_text("first: pod 0 started");
    assert_eq!(browser.errors(), Vec::<serde_json::Value>::new());
}

#[test]
fn the_form_fills_from_a_template_keeps_to_the_policy_and_copies_a_workload() {
    let Some((cluster, browser)) = start("--nodes 1 --gpus 4 --hollow") else { return };
    cluster.apply(
        "[{kind: Project, name: owner, quota: {default: {gpu: {deserved: 4}}}}, {kind: Training, name: loan, spec: {command: a, compute: {gpuDevicesRequest: 4}}},
          {kind: Template, name: pair, scope: account, spec: {image: 'trainer:1', backoffLimit: 3, compute: {gpuDevicesRequest: 2}}},
          {kind: Policy, scope: project/owner, workloadKind: Training, defaults: {priorityClass: medium},
           rules: {priorityClass: {canEdit: false}, compute: {gpuDevicesRequest: {max: 3}}}}]",
    );
    enter_as_admin(&cluster, &browser);
    browser.open(&format!("{}/submit?project=owner", cluster.url()));
    browser.choose("template", "pair");
    let page = browser.wait_for_text("It would evict 1 workload");
    assert!(
        page.contains("default/loan")
            && page.contains("locked by the policy of project/owner")
            && page.contains("At most 3"),
        "{page}"
    );
    let values = "['image', 'compute.gpuDevicesRequest', 'priorityClass'].map(name => document.getElementsByName(name)[0]).map(own => [own.value, own.disabled])";
    assert_eq!(
        browser.evaluate(values).unwrap(),
        json!([["trainer:1", false], ["2", false], ["medium", true]])
    );

    browser.replace("[name='compute.gpuDevicesRequest']", "4");
    browser.wait_for_text("It breaks a policy");
    browser.replace("[name='compute.gpuDevicesRequest']", "1");
    browser.fill("[name=name]", "mine\n");
    browser.press(MAIN, "Copy and edit");
    browser.replace("[name=image]", "trainer:2");
    browser.press(MAIN, "Submit");
    browser.wait_for_text("owner / mine-copy");
    let spec = cluster.ask("workload describe mine-copy -p owner")["spec"].take();
    assert_eq!(
        json!([spec["image"], spec["backoffLimit"], spec["compute"], spec["priorityClass"]]),
        json!(["trainer:2", 3, {"gpuDevicesRequest": 1}, "medium"])
    );

    for (label, phase) in [("Suspend", "Stopped"), ("Resume", "Running")] {
        browser.press(MAIN, label);
        cluster.reach(phase, "mine-copy -p owner");
    }
    browser.press(MAIN, "Delete");
    browser.press(DIALOG, "Delete");
    browser.wait_for_text("It is not there at this moment");
}

#[test]
fn a_list_keeps_its_filters_in_the_address_and_exports_what_matches_as_text() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    let job = |number| json!({"kind": "Training", "name": format!("job-{number}"), "spec": {"command": "a", "compute": {"gpuDevicesRequest": 1}}});
    cluster.apply(&json!((1..=70).map(job).collect::<Vec<_>>()).to_string());
    cluster.apply("{kind: Template, name: t, scope: account, description: '=1+1 \"<b>\"'}");
    enter_as_admin(&cluster, &browser);
    go(&browser, "Workloads");
    browser.choose("phase", "Pending");
    browser.wait_for_text("1–50 of 62");
    browser.press("//thead", "Name");
    browser.wait_until("document.querySelector('[aria-sort]')");
    browser.press(MAIN, "Next");
    browser.wait_for_text("51–62 of 62");
    browser.wait_until("location.search == '?phase=Pending&sort=Name&page=2'");
    browser.open(browser.evaluate("location.href").unwrap().as_str().unwrap());
    browser.wait_until("document.querySelector('tbody a').textContent == 'job-59'");
    // The search covers the reasons too, which name the first few jobs that hold the GPUs.
    browser.fill("[name=q]", "job-6");
    browser.wait_until("document.querySelectorAll('tbody tr').length == 10");
    browser.press(MAIN, "Export CSV");
    assert_eq!(
        browser
            .downloaded("workloads.csv")
            .lines()
            .map(|line| line.split(',').next().unwrap())
            .step_by(10)
            .collect::<Vec<_>>(),
        ["\"Name\"", "\"job-69\""]
    );

    go(&browser, "Assets");
    browser.press(MAIN, "Export CSV");
    assert!(browser.downloaded("templates.csv").contains(r#","'=1+1 ""<b>""","#));
    wait_until("both exports in the history", || {
        column(&cluster.ask("history --action export"), "subject") == ["admin", "admin"]
    });
}

#[test]
fn a_researcher_sees_only_their_own_and_no_control_that_would_be_refused() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.ask("project create theirs");
    cluster.ask("training submit unlisted-name -p theirs -g 1 -- true");
    cluster.ask("training submit admins -e TOKEN=unlisted-name -- true");
    cluster
        .user("researcher", "ai-practitioner", "project/default")
        .ask("training submit own -- true");
    browser.open(&format!("{}/workloads?phase=Running", cluster.url()));
    sign_in(&browser, "researcher");
    browser.click(&format!("{}//a", row("own")));
    browser.wait_for_text("Timeline");
    assert_eq!(controls(&browser), ["Suspend", "Copy and edit", "Delete"]);
    browser.open(&format!("{}/workloads/default/admins", cluster.url()));
    browser.wait_for_text("Timeline");
    assert_eq!(controls(&browser), ["Copy and edit"]);
    browser.press(MAIN, "Copy and edit");
    browser.wait_for_text("creator sees the values of TOKEN");

    let pages: Vec<String> = serde_json::from_value(
        browser
            .evaluate("[...document.querySelectorAll('aside nav a')].map(own => own.text)")
            .unwrap(),
    )
    .unwrap();
    assert!(
        pages.contains(&"Quota".into())
            && !pages.iter().any(|page| ["Map", "Nodes", "Users"].contains(&page.as_str())),
        "{pages:?}"
    );
    for page in &pages {
        go(&browser, page);
        assert!(!browser.wait_for_text(page).contains("unlisted-name"));
        assert_eq!(
            browser.evaluate("document.querySelector('.problem')?.innerText").unwrap(),
            json!(null),
            "{page}"
        );
        assert!(page != "Quota" || controls(&browser).is_empty());
    }
    browser.open(&format!("{}/nodes", cluster.url()));
    browser.wait_for_text("This page takes the permission nodes:read");
    assert_eq!(cluster.ask("history --result failed"), json!([]));

    cluster.ask("user disable researcher");
    browser.wait_for_text("Your session has ended");
}
