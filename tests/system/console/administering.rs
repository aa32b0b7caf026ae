//! Creating, changing and deleting each kind of object.

use serde_json::{Value, json};

use super::{DIALOG, MAIN, controls, enter_as_admin, go, row, start, wait_for_dialog_to_close};
use crate::system::{
    browser::Browser,
    cluster::{column, wait_until},
    people::{PASSWORD, succeeded},
};

/// Opens a dialog, fills in its fields, and sends it.
#[track_caller]
fn fill_in(browser: &Browser, (within, opener): (&str, &str), fields: &[(&str, &str)]) {
    browser.press(within, opener);
    for (name, text) in fields {
        browser.replace(&format!("dialog[open] [name={name}]"), text);
    }
    browser.click("dialog[open] .buttons button:last-child");
}

#[track_caller]
fn delete(browser: &Browser, name: &str) {
    fill_in(browser, (&row(name), "Delete"), &[]);
    browser.wait_until(&format!(
        "![...document.querySelectorAll('main :is(td, th)')].some(own => own.innerText == '{name}')"
    ));
    browser.evaluate("document.querySelector('dialog').close()");
}

/// Those that the dialog shows, which is then closed.
fn secrets(browser: &Browser) -> Vec<String> {
    browser.wait_for_text("This is shown only now");
    let all = browser
        .evaluate("[...document.querySelectorAll('.secret')].map(own => own.textContent)")
        .unwrap();
    browser.press(DIALOG, "Close");
    serde_json::from_value(all).unwrap()
}

#[test]
fn quotas_nodes_pools_policies_and_assets_are_managed_and_the_history_shows_it() {
    let Some((cluster, browser)) = start("--nodes 2 --hollow") else { return };
    enter_as_admin(&cluster, &browser);
    go(&browser, "Quota");
    let quota = "[aria-label='Quota of project default']";
    browser.replace(quota, "2.5\n");
    wait_until("the quota", || {
        cluster.ask("project describe default")["queues"][0]["gpu"]["quota"] == 2.5
    });
    browser.replace(quota, "-7\n");
    browser.wait_for_text("That did not work");
    browser.press(DIALOG, "Close");
    browser.wait_until(&format!("document.querySelector(\"{quota}\").value == 2.5"));
    fill_in(&browser, (MAIN, "New department"), &[("name", "research")]);
    delete(&browser, "research");

    go(&browser, "Node pools");
    fill_in(
        &browser,
        (MAIN, "New node pool"),
        &[("name", "spare"), ("key", "spare"), ("value", "yes")],
    );
    // A manifest that is sent back as it was shown changes nothing.
    let resend = |name: &str| {
        wait_for_dialog_to_close(&browser);
        let before = cluster.ask("history");
        fill_in(&browser, (&row(name), "Edit"), &[]);
        wait_for_dialog_to_close(&browser);
        assert_eq!(cluster.ask("history"), before);
    };
    resend("spare");
    go(&browser, "Nodes");
    fill_in(&browser, (&row("node-2"), "Edit"), &[("taints", "old=yes:NoSchedule")]);
    wait_for_dialog_to_close(&browser);
    browser.press(&row("node-2"), "Cordon");
    browser.wait_for_text("cordoned");
    assert_eq!(
        cluster.ask("node describe node-2")["taints"],
        json!([{"key": "old", "value": "yes", "effect": "NoSchedule"}])
    );
    delete(&browser, "node-2");
    fill_in(&browser, (MAIN, "Add nodes"), &[("uses", "3")]);
    assert!(
        secrets(&browser)[0]
            .starts_with(&format!("allot agent --url {} --join-token allot_join_", cluster.url()))
    );
    assert_eq!(cluster.ask("join-token list")[0]["usesLeft"], 3);

    go(&browser, "Policies");
    fill_in(&browser, (MAIN, "New policy"), &[]);
    resend("project/default");
    assert_eq!(cluster.refusal("training submit big -g 9 -- true").0, "policy");
    delete(&browser, "project/default");

    go(&browser, "Assets");
    let manifest = "{kind: Template, name: t, scope: account, spec: {command: [a, 'yes', '1', 'b: c'], environmentVariables: [{name: A, value: 'no'}]}}";
    fill_in(&browser, (MAIN, "New template"), &[("manifest", &manifest.replace("spec:", "spek:"))]);
    browser.wait_for_text("spek");
    browser.replace("dialog [name=manifest]", manifest);
    browser.press(DIALOG, "Apply");
    resend("t");
    browser.press(MAIN, "credentials");
    fill_in(&browser, (MAIN, "New credential"), &[("name", "hub"), ("values", "token=é=1")]);
    delete(&browser, "my/hub");

    go(&browser, "History");
    browser.choose("type", "project");
    browser.wait_until("document.querySelector('ins')?.textContent == 2.5");
    assert_eq!(browser.errors(), Vec::<Value>::new());
}

#[test]
fn people_and_roles_are_managed_and_a_new_user_signs_in_by_changing_their_password() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    enter_as_admin(&cluster, &browser);
    go(&browser, "Service accounts");
    fill_in(&browser, (MAIN, "New service account"), &[("name", "ci")]);
    let issued = secrets(&browser);
    succeeded(
        &cluster
            .stranger("ci")
            .with_client(&json!({"clientId": issued[0], "clientSecret": issued[1]})),
    );
    browser.press(&row("ci"), "Disable");
    browser.wait_for_text("disabled");
    delete(&browser, "ci");

    go(&browser, "Users");
    fill_in(&browser, (MAIN, "New user"), &[("name", "new@example.com")]);
    let temporary = secrets(&browser).remove(0);
    fill_in(&browser, (&row("new@example.com"), "Edit"), &[("uid", "2000")]);
    wait_until("its UID", || cluster.ask("user describe new@example.com")["uid"] == 2000);
    go(&browser, "Roles");
    browser.press(MAIN, "New role");
    browser.click("dialog [value=nodesReadAccess]");
    browser.fill("dialog [name=name]", "watcher\n");
    wait_for_dialog_to_close(&browser);
    go(&browser, "Access rules");
    browser.press(MAIN, "New access rule");
    browser.choose("role", "watcher");
    browser.choose("scope", "account");
    browser.fill("dialog [name=subject]", "new@example.com\n");
    wait_for_dialog_to_close(&browser);
    assert_eq!(
        column(&cluster.ask("access-rule list"), "role"),
        ["system-administrator", "watcher"]
    );

    browser.press("//aside", "Sign out");
    browser.wait_for_text("Sign in with single sign-on");
    browser.open(&format!("{}/nodes", cluster.url()));
    browser.fill("[name=user]", "new@example.com");
    browser.fill("[name=password]", &format!("{temporary}\n"));
    for (repeated, outcome) in [("something else", "differ"), (PASSWORD, "node-1")] {
        browser.fill("[name=new_password]", PASSWORD);
        browser.fill("[name=password]", &temporary);
        browser.fill("[name=repeated]", &format!("{repeated}\n"));
        browser.wait_for_text(outcome);
    }
    assert_eq!(controls(&browser), ["Search nodes", "Export CSV"]);
}

#[test]
fn every_page_opens_now_and_in_the_past_and_fits_a_narrow_window() {
    let Some((cluster, browser)) = start("--nodes 2 --hollow") else { return };
    cluster.ask("training submit w --gpu-portion-request 0.5 -- true");
    cluster.ask("cluster create west");
    enter_as_admin(&cluster, &browser);
    browser.narrow(400);
    let listed = browser
        .evaluate("[...document.querySelectorAll('aside nav a')].map(own => own.pathname)")
        .unwrap();
    let paths = listed.as_array().unwrap().iter().map(|own| own.as_str().unwrap());
    for path in paths.chain(["/submit", "/workloads/default/w", "/nodes/node-1"]) {
        for query in ["", "?at=3", "?cluster=west"] {
            browser.open(&format!("{}{path}{query}", cluster.url()));
            browser.wait_until("document.querySelector('main h1')");
            let seen = "[document.querySelector('.problem')?.innerText, document.documentElement.scrollWidth <= innerWidth, document.body.classList.contains('past')]";
            assert_eq!(
                browser.evaluate(seen).unwrap(),
                json!([null, true, query == "?at=3"]),
                "{path}{query}"
            );
        }
    }
    assert_eq!(browser.errors(), Vec::<Value>::new());
}
