//! Hasty hands, half-typed values and outages must not lead to the wrong change, or to a page that misleads.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{controls, enter_as_admin, go, row, sign_in, start, wait_for_dialog_to_close};
use crate::system::cluster::column;

#[test]
fn nothing_is_changed_but_what_was_meant() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.apply("[{kind: Project, name: above}, {kind: Project, name: other}]");
    cluster.ask("node taint node-1 a=b:NoSchedule");
    enter_as_admin(&cluster, &browser);
    go(&browser, "Quota");
    browser.replace("[aria-label='Quota of project other']", "1");
    cluster.ask("project delete above");
    browser.wait_until("!document.querySelector('main').innerText.includes('above')");
    browser.replace("[aria-label='Quota of project default']", "7");
    browser.press(&row("other"), "Delete");
    browser.evaluate("history.back()");
    wait_for_dialog_to_close(&browser);
    assert_eq!(column(&cluster.ask("project list"), "quota"), ["{}", "{}"]);

    go(&browser, "Nodes");
    browser.press(&row("node-1"), "Edit");
    browser.replace("dialog [name=taints]", "a=b:PreferNoSchedule");
    browser.press(super::DIALOG, "Save");
    wait_for_dialog_to_close(&browser);
    assert_eq!(
        column(&cluster.ask("node describe node-1")["taints"], "effect"),
        ["PreferNoSchedule"]
    );

    browser.open(&format!("{}/submit?name=hasty&command=true", cluster.url()));
    browser.wait_for_text("It would run now");
    browser.evaluate(
        "(form => { form.project.value = 'other'; form.requestSubmit() })(document.querySelector('form.submit'))",
    );
    browser.wait_for_text("other / hasty");
}

#[test]
fn the_page_says_truly_which_cluster_and_which_moment_it_shows() {
    let Some((mut cluster, browser)) = start("--nodes 1 --hollow") else { return };
    cluster.ask("cluster create east");
    cluster.ask("--cluster east project create far");
    cluster.user("remote", "project-administrator", "project/east/far");
    browser.open(&format!("{}/quota", cluster.url()));
    sign_in(&browser, "remote");
    browser.wait_for_text("far");

    // An event that they may not see is a moment all the same.
    cluster.ask("project create hidden");
    let hidden = cluster.ask("history --newest-first --limit 1")[0].take();
    std::thread::sleep(std::time::Duration::from_secs(1));
    cluster.ask("project delete hidden");
    browser
        .wait_until(&format!("document.querySelector('[name=at]').max > {}", hidden["position"]));
    let pick = "(field, time) => { field.value = new Date(time).toLocaleString('sv').replace(' ', 'T'); field.dispatchEvent(new Event('change')) }";
    browser.evaluate(&format!(
        "({pick})(document.querySelector('[type=datetime-local]'), {})",
        hidden["time"]
    ));
    browser.wait_for_text(&format!("at position {} of", hidden["position"]));

    // Far more moves than a browser lets a page write into its address.
    browser.evaluate("(slider => { for (let move = 1; move <= 500; move++) { slider.value = 5 + move % 2; slider.dispatchEvent(new Event('input')) } slider.value = 7; slider.dispatchEvent(new Event('input')) })(document.querySelector('[name=at]'))");
    browser.wait_until("location.search.endsWith('at=7')");

    browser.open(&format!("{}/report?cluster=east&from=2026-03-02&to=2026-01-01", cluster.url()));
    browser.wait_for_text("before the period's start");
    assert!(controls(&browser).len() >= 3);
    browser.open(&format!("{}/workloads/far/100%?cluster=east", cluster.url()));
    browser.wait_for_text("has no workload of this name");

    go(&browser, "Quota");
    cluster.stop(Signal::SIGTERM);
    assert!(browser.wait_for_text("Not live").contains("far"));
    browser.fill("body", "[");
    browser.wait_until("!document.querySelector('main table')");
    assert_eq!(json!(browser.errors()), json!([]));
}
