//! Hasty clicks, half-typed values and outages must not cause a wrong change or a misleading page.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{
    DIALOG, control_labels, go_to_page, row, sign_in, sign_in_as_admin, start,
    wait_for_dialog_to_close,
};
use crate::system::cluster::column;

#[test]
fn only_the_change_that_the_user_intended_is_made() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.apply("[{kind: Project, name: above}, {kind: Project, name: other}]");
    cluster.ask("node taint node-1 a=b:NoSchedule");
    sign_in_as_admin(&cluster, &browser);

    // A quota that is typed without Enter is not saved when its row moves or it loses the focus.
    // Going back closes a deletion's dialog without deleting anything.
    go_to_page(&browser, "Quota");
    browser.replace("[aria-label='Quota of project other']", "1");
    cluster.ask("project delete above");
    browser.wait_until("!document.querySelector('main').innerText.includes('above')");
    browser.replace("[aria-label='Quota of project default']", "7");
    browser.press(&row("other"), "Delete");
    browser.evaluate("history.back()");
    wait_for_dialog_to_close(&browser);
    assert_eq!(column(&cluster.ask("project list"), "quota"), ["{}", "{}"]);

    // Changing a taint's effect leaves exactly one taint.
    go_to_page(&browser, "Nodes");
    browser.press(&row("node-1"), "Edit");
    browser.replace("dialog [name=taints]", "a=b:PreferNoSchedule");
    browser.press(DIALOG, "Save");
    wait_for_dialog_to_close(&browser);
    let node = cluster.ask("node describe node-1");
    assert_eq!(column(&node["taints"], "effect"), ["PreferNoSchedule"]);

    // A form that is submitted before its preview is updated still goes to the project it shows.
    browser.open(&format!("{}/submit?name=hasty&command=true", cluster.url()));
    browser.wait_for_text("It would run now");
    browser.evaluate(
        "(form => { form.project.value = 'other'; form.requestSubmit() })\
         (document.querySelector('form.submit'))",
    );
    browser.wait_for_text("other / hasty");
}

#[test]
fn the_page_always_shows_the_cluster_and_the_moment_that_it_claims_to() {
    let Some((mut cluster, browser)) = start("--nodes 1 --hollow") else { return };

    // The console opens on the only cluster that this user can see, which is not the default one.
    cluster.ask("cluster create east");
    cluster.ask("--cluster east project create far");
    cluster.user("remote", "project-administrator", "project/east/far");
    browser.open(&format!("{}/quota", cluster.url()));
    sign_in(&browser, "remote");
    browser.wait_for_text("far");

    // Picking a time leads to the right position in the log, even if the user may not see the event
    // there. The picker has whole seconds, so the next event has to be in a later second.
    cluster.ask("project create hidden");
    let hidden_event = cluster.ask("history --newest-first --limit 1")[0].take();
    let position = &hidden_event["position"];
    thread::sleep(Duration::from_secs(1));
    cluster.ask("project delete hidden");
    browser.wait_until(&format!("document.querySelector('[name=at]').max > {position}"));
    // The Swedish locale writes a local time in ISO 8601, but with a space in place of the `T`.
    let pick_time = "(field, time) => { \
                         field.value = new Date(time).toLocaleString('sv').replace(' ', 'T'); \
                         field.dispatchEvent(new Event('change')) \
                     }";
    browser.evaluate(&format!(
        "({pick_time})(document.querySelector('[type=datetime-local]'), {})",
        hidden_event["time"]
    ));
    browser.wait_for_text(&format!("at position {position} of"));

    // Browsers limit how often a page may change its URL. The time slider moves far more often than
    // that here, and the URL must still end up with its last position.
    browser.evaluate(
        "(slider => { \
             for (let move = 1; move <= 500; move++) { \
                 slider.value = 5 + move % 2; \
                 slider.dispatchEvent(new Event('input')) \
             } \
             slider.value = 7; \
             slider.dispatchEvent(new Event('input')) \
         })(document.querySelector('[name=at]'))",
    );
    browser.wait_until("location.search.endsWith('at=7')");

    // A report whose period is invalid keeps the controls that can correct it.
    browser.open(&format!("{}/report?cluster=east&from=2026-03-02&to=2026-01-01", cluster.url()));
    browser.wait_for_text("before the period's start");
    assert!(control_labels(&browser).len() >= 3);

    // A path with a malformed percent escape does not break the page.
    browser.open(&format!("{}/workloads/far/100%?cluster=east", cluster.url()));
    browser.wait_for_text("has no workload of this name");

    // In an outage the page keeps its data and says that it is not live. The `[` key steps to an
    // earlier moment, which cannot be loaded, so the table must disappear.
    go_to_page(&browser, "Quota");
    cluster.stop(Signal::SIGTERM);
    assert!(browser.wait_for_text("Not live").contains("far"));
    browser.fill("body", "[");
    browser.wait_until("!document.querySelector('main table')");
    assert_eq!(browser.errors(), Vec::<Value>::new());
}
