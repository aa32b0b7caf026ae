//! Submitting workloads in the console, following them, and looking at their past.

use std::fs;

use serde_json::{Value, json};

use super::{
    DIALOG, MAIN, control_labels, evaluate_strings, go_to_page, row, sign_in, sign_in_as_admin,
    start, wait_for_dialog_to_close,
};
use crate::system::cluster::{column, wait_until};

/// Markup that sets `window.ran` if the console treats it as HTML instead of as text.
const INJECTED_HTML: &str =
    "<script>window.ran = true</script><img src=x onerror='window.ran = true'>";

/// WebDriver's code for the left arrow key.
const LEFT_ARROW: &str = "\u{e012}";

#[test]
fn a_first_job_is_submitted_preempted_explained_and_shown_as_it_was_before() {
    let Some((cluster, browser)) = start("--nodes 1 --gpus 2") else { return };

    // The link that `allot up` prints leads to a guide, whose first step creates a project.
    let up_output = fs::read_to_string(cluster.path("up.log")).unwrap();
    let link = up_output.split_whitespace().find(|word| word.contains("/enter?key=")).unwrap();
    browser.open(link);
    browser.wait_for_text("Getting started");
    browser.evaluate("window.hasNotReloaded = true");
    browser.press(MAIN, "New project");
    browser.fill("dialog [name=name]", "owner");
    browser.fill("dialog [name=gpus]", "2\n");
    wait_for_dialog_to_close(&browser);

    // The job's page shows the markup in its output and in its label as text.
    browser.press(MAIN, "Submit a first job");
    browser.replace("[name=command]", "sh -c 'echo \"$SAID\"; exec sleep 600'");
    browser.fill("[name=environmentVariables]", &format!("SAID=written {INJECTED_HTML}"));
    browser.fill("[name=labels]", "note=<script>");
    assert!(browser.wait_for_text("It would run now").contains("On node-1"));
    browser.press(MAIN, "Submit");
    assert!(browser.wait_for_text(&format!("written {INJECTED_HTML}")).contains("note=<script>"));
    let while_running = cluster.ask("status")["position"].as_u64().unwrap();

    // The project that has the quota takes its GPUs back, and the page explains the eviction.
    cluster.ask("training submit urgent -p owner -g 2 -- sleep 600");
    browser.wait_for_text("Why it waits");
    let page = browser.wait_for_text("was stopped");
    assert!(page.contains("Evicted for owner/urgent: project default held 1 GPU, above its"));
    assert!(control_labels(&browser).contains(&"Delete".into()));

    // Each press of the left arrow moves the time slider back by one position in the log.
    let latest = cluster.ask("status")["position"].as_u64().unwrap();
    browser.wait_until(&format!("document.querySelector('[name=at]').max == {latest}"));
    let steps = (latest - while_running) as usize;
    browser.fill("[name=at]", &LEFT_ARROW.repeat(steps));
    let page = browser.wait_for_text(&format!("at position {while_running} of"));
    assert!(page.contains("The past, read-only"), "{page}");
    assert!(page.contains("Running") && !page.contains("Why it waits"), "{page}");
    assert_eq!(control_labels(&browser), Vec::<String>::new());

    // The map stays at that moment until the user returns to the present. The second line of a
    // GPU's tooltip says who holds it.
    let gpu_holders = "[...document.querySelectorAll('.map .gpu')]\
                       .map(gpu => gpu.title.split('\\n')[1]).join()";
    go_to_page(&browser, "Map");
    assert_eq!(browser.evaluate(gpu_holders).unwrap(), "default/first 100%,free");
    browser.press("//header", "Back to now");
    browser.wait_until(&format!("{gpu_holders} == 'owner/urgent 100%,owner/urgent 100%'"));

    // All of that happened without a reload, and the injected script never ran.
    assert_eq!(
        browser.evaluate("[window.hasNotReloaded, window.ran ?? false]").unwrap(),
        json!([true, false])
    );

    // A deleted workload still has its page, where the `[` key steps back through its own events.
    cluster.ask("workload delete first");
    browser.open(&format!("{}/workloads/default/first", cluster.url()));
    browser.wait_for_text("It is not there at this moment");
    browser.click("//ol/li[contains(., 'Evicted')]/a");
    browser.wait_for_text("Last eviction");
    browser.fill("body", "[");
    browser.wait_for_text("first: pod 0 started");
    assert_eq!(browser.errors(), Vec::<Value>::new());
}

#[test]
fn the_form_fills_from_a_template_follows_the_policy_and_copies_a_workload() {
    let Some((cluster, browser)) = start("--nodes 1 --gpus 4 --hollow") else { return };
    // The workload `default/loan` borrows all four GPUs, which are the quota of `owner`.
    cluster.apply(
        "[{kind: Project, name: owner, quota: {default: {gpu: {deserved: 4}}}}, \
          {kind: Training, name: loan, spec: {command: a, compute: {gpuDevicesRequest: 4}}},
          {kind: Template, name: pair, scope: account, \
           spec: {image: 'trainer:1', backoffLimit: 3, compute: {gpuDevicesRequest: 2}}},
          {kind: Policy, scope: project/owner, workloadKind: Training, \
           defaults: {priorityClass: medium},
           rules: {priorityClass: {canEdit: false}, compute: {gpuDevicesRequest: {max: 3}}}}]",
    );
    sign_in_as_admin(&cluster, &browser);

    // The form previews the eviction, and shows the template's values and the policy's rules.
    browser.open(&format!("{}/submit?project=owner", cluster.url()));
    browser.choose("template", "pair");
    let page = browser.wait_for_text("It would evict 1 workload");
    for expected in ["default/loan", "locked by the policy of project/owner", "At most 3"] {
        assert!(page.contains(expected), "{page}");
    }
    let field_states = "['image', 'compute.gpuDevicesRequest', 'priorityClass']\
                        .map(name => document.getElementsByName(name)[0])\
                        .map(field => [field.value, field.disabled])";
    assert_eq!(
        browser.evaluate(field_states).unwrap(),
        json!([["trainer:1", false], ["2", false], ["medium", true]])
    );

    // The form reports a violation of the policy before anything is submitted.
    browser.replace("[name='compute.gpuDevicesRequest']", "4");
    browser.wait_for_text("It breaks a policy");
    browser.replace("[name='compute.gpuDevicesRequest']", "1");
    browser.fill("[name=name]", "mine\n");

    // A copy keeps every value that is not edited.
    browser.press(MAIN, "Copy and edit");
    browser.replace("[name=image]", "trainer:2");
    browser.press(MAIN, "Submit");
    browser.wait_for_text("owner / mine-copy");
    let spec = cluster.ask("workload describe mine-copy -p owner")["spec"].take();
    assert_eq!(spec["image"], "trainer:2");
    assert_eq!(spec["backoffLimit"], 3);
    assert_eq!(spec["compute"], json!({"gpuDevicesRequest": 1}));
    assert_eq!(spec["priorityClass"], "medium");

    for (button, phase) in [("Suspend", "Stopped"), ("Resume", "Running")] {
        browser.press(MAIN, button);
        cluster.wait_for_phase(phase, "mine-copy -p owner");
    }
    browser.press(MAIN, "Delete");
    browser.press(DIALOG, "Delete");
    browser.wait_for_text("It is not there at this moment");
}

#[test]
fn a_list_keeps_its_filters_in_the_url_and_exports_the_matching_rows_without_formulas() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    // The node has 8 GPUs, so 62 of these jobs wait.
    let job = |number| {
        json!({
            "kind": "Training",
            "name": format!("job-{number}"),
            "spec": {"command": "a", "compute": {"gpuDevicesRequest": 1}},
        })
    };
    let jobs: Value = (1..=70).map(job).collect();
    cluster.apply(&jobs.to_string());
    cluster.apply("{kind: Template, name: t, scope: account, description: '=1+1 \"<b>\"'}");
    sign_in_as_admin(&cluster, &browser);

    // The filter, the order and the page are in the URL, so they survive a reload.
    go_to_page(&browser, "Workloads");
    browser.choose("phase", "Pending");
    browser.wait_for_text("1–50 of 62");
    browser.press("//thead", "Name");
    browser.wait_until("document.querySelector('[aria-sort]')");
    browser.press(MAIN, "Next");
    browser.wait_for_text("51–62 of 62");
    browser.wait_until("location.search == '?phase=Pending&sort=Name&page=2'");
    browser.open(browser.evaluate("location.href").unwrap().as_str().unwrap());
    browser.wait_until("document.querySelector('tbody a').textContent == 'job-59'");

    // This search finds `job-60` to `job-69`. It covers the reasons for waiting too, which name the
    // first few jobs that hold the GPUs, so a lower number could match every row.
    browser.fill("[name=q]", "job-6");
    browser.wait_until("document.querySelectorAll('tbody tr').length == 10");
    browser.press(MAIN, "Export CSV");
    let csv = browser.downloaded("workloads.csv");
    let first_column = csv.lines().map(|line| line.split(',').next().unwrap());
    let every_tenth: Vec<_> = first_column.step_by(10).collect();
    assert_eq!(every_tenth, ["\"Name\"", "\"job-69\""]);

    // An apostrophe keeps a spreadsheet from treating the description as a formula.
    go_to_page(&browser, "Assets");
    browser.press(MAIN, "Export CSV");
    assert!(browser.downloaded("templates.csv").contains(r#","'=1+1 ""<b>""","#));
    wait_until("both exports in the history", || {
        column(&cluster.ask("history --action export"), "subject") == ["admin", "admin"]
    });
}

#[test]
fn a_researcher_sees_only_their_project_and_no_control_that_would_be_refused() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    // `unlisted-name` is both another project's workload and a value in a colleague's environment.
    cluster.ask("project create theirs");
    cluster.ask("training submit unlisted-name -p theirs -g 1 -- true");
    cluster.ask("training submit admins -e TOKEN=unlisted-name -- true");
    let researcher = cluster.user("researcher", "ai-practitioner", "project/default");
    researcher.ask("training submit own -- true");

    // The researcher can control their own workload.
    browser.open(&format!("{}/workloads?phase=Running", cluster.url()));
    sign_in(&browser, "researcher");
    browser.click(&format!("{}//a", row("own")));
    browser.wait_for_text("Timeline");
    assert_eq!(control_labels(&browser), ["Suspend", "Copy and edit", "Delete"]);

    // They can only copy a colleague's workload, and do not get the values of its variables.
    browser.open(&format!("{}/workloads/default/admins", cluster.url()));
    browser.wait_for_text("Timeline");
    assert_eq!(control_labels(&browser), ["Copy and edit"]);
    browser.press(MAIN, "Copy and edit");
    browser.wait_for_text("creator sees the values of TOKEN");

    // Their menu has only pages that they may open, and none of those shows `unlisted-name`.
    let pages = evaluate_strings(
        &browser,
        "[...document.querySelectorAll('aside nav a')].map(link => link.text)",
    );
    assert!(pages.contains(&"Quota".into()), "{pages:?}");
    for forbidden_page in ["Map", "Nodes", "Users"] {
        assert!(!pages.contains(&forbidden_page.into()), "{pages:?}");
    }
    for page in &pages {
        go_to_page(&browser, page);
        assert!(!browser.wait_for_text(page).contains("unlisted-name"));
        let error = browser.evaluate("document.querySelector('.problem')?.innerText").unwrap();
        assert_eq!(error, Value::Null, "{page}");
        if page == "Quota" {
            assert!(control_labels(&browser).is_empty());
        }
    }

    // A forbidden page names the permission, without sending a request that would be refused.
    browser.open(&format!("{}/nodes", cluster.url()));
    browser.wait_for_text("This page takes the permission nodes:read");
    assert_eq!(cluster.ask("history --result failed"), json!([]));

    cluster.ask("user disable researcher");
    browser.wait_for_text("Your session has ended");
}
