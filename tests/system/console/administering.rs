//! Creating, changing and deleting each kind of object in the console.

use serde_json::{Value, json};

use super::{
    DIALOG, MAIN, MENU, confirm_dialog, control_labels, evaluate_strings, go_to_page, row,
    sign_in_as_admin, start, wait_for_dialog_to_close,
};
use crate::system::{
    browser::Browser,
    cluster::{Cluster, column, wait_until},
    people::{PASSWORD, succeeded},
};

/// Opens a dialog with the button of this label inside the XPath `within`, types each text into the
/// field of that name, and confirms the dialog.
#[track_caller]
fn submit_dialog(browser: &Browser, within: &str, button: &str, fields: &[(&str, &str)]) {
    browser.press(within, button);
    for (name, text) in fields {
        browser.replace(&format!("dialog[open] [name={name}]"), text);
    }
    confirm_dialog(browser);
}

/// Deletes the object in the row with this name, and waits for the row to disappear.
#[track_caller]
fn delete_row(browser: &Browser, name: &str) {
    submit_dialog(browser, &row(name), "Delete", &[]);
    browser.wait_until(&format!(
        "![...document.querySelectorAll('main :is(td, th)')]\
         .some(cell => cell.innerText == '{name}')"
    ));
    browser.evaluate("document.querySelector('dialog').close()");
}

/// Waits for the dialog that shows newly issued secrets, closes it, and returns them.
fn take_secrets(browser: &Browser) -> Vec<String> {
    browser.wait_for_text("This is shown only now");
    let secrets = evaluate_strings(
        browser,
        "[...document.querySelectorAll('.secret')].map(secret => secret.textContent)",
    );
    browser.press(DIALOG, "Close");
    secrets
}

/// Asserts that saving an object's manifest exactly as its dialog shows it adds nothing to the
/// history. This first waits for the previous dialog to close.
#[track_caller]
fn assert_unedited_manifest_changes_nothing(cluster: &Cluster, browser: &Browser, name: &str) {
    wait_for_dialog_to_close(browser);
    let history_before = cluster.ask("history");
    submit_dialog(browser, &row(name), "Edit", &[]);
    wait_for_dialog_to_close(browser);
    assert_eq!(cluster.ask("history"), history_before);
}

#[test]
fn quotas_nodes_pools_policies_and_assets_are_managed_and_the_history_shows_it() {
    let Some((cluster, browser)) = start("--nodes 2 --hollow") else { return };
    sign_in_as_admin(&cluster, &browser);

    // A quota is edited in its table. After a refusal, the field returns to the saved value.
    go_to_page(&browser, "Quota");
    let quota_field = "[aria-label='Quota of project default']";
    browser.replace(quota_field, "2.5\n");
    wait_until("the quota", || {
        cluster.ask("project describe default")["queues"][0]["gpu"]["quota"] == 2.5
    });
    browser.replace(quota_field, "-7\n");
    browser.wait_for_text("That did not work");
    browser.press(DIALOG, "Close");
    browser.wait_until(&format!("document.querySelector(\"{quota_field}\").value == 2.5"));
    submit_dialog(&browser, MAIN, "New department", &[("name", "research")]);
    delete_row(&browser, "research");

    go_to_page(&browser, "Node pools");
    let pool_fields = [("name", "spare"), ("key", "spare"), ("value", "yes")];
    submit_dialog(&browser, MAIN, "New node pool", &pool_fields);
    assert_unedited_manifest_changes_nothing(&cluster, &browser, "spare");

    go_to_page(&browser, "Nodes");
    submit_dialog(&browser, &row("node-2"), "Edit", &[("taints", "old=yes:NoSchedule")]);
    wait_for_dialog_to_close(&browser);
    browser.press(&row("node-2"), "Cordon");
    browser.wait_for_text("cordoned");
    assert_eq!(
        cluster.ask("node describe node-2")["taints"],
        json!([{"key": "old", "value": "yes", "effect": "NoSchedule"}])
    );
    delete_row(&browser, "node-2");
    submit_dialog(&browser, MAIN, "Add nodes", &[("uses", "3")]);
    let join_command = take_secrets(&browser).remove(0);
    let expected_start = format!("allot agent --url {} --join-token allot_join_", cluster.url());
    assert!(join_command.starts_with(&expected_start));
    assert_eq!(cluster.ask("join-token list")[0]["usesLeft"], 3);

    // The dialog proposes an example policy, which is saved as it is and limits a workload's GPUs.
    go_to_page(&browser, "Policies");
    submit_dialog(&browser, MAIN, "New policy", &[]);
    assert_unedited_manifest_changes_nothing(&cluster, &browser, "project/default");
    assert_eq!(cluster.refusal("training submit big -g 9 -- true").0, "policy");
    delete_row(&browser, "project/default");

    // A manifest with a misspelled field can be corrected in its dialog. These strings would change
    // their meaning if the console showed them in YAML without quotes.
    go_to_page(&browser, "Assets");
    let manifest = "{kind: Template, name: t, scope: account, \
                     spec: {command: [a, 'yes', '1', 'b: c'], \
                            environmentVariables: [{name: A, value: 'no'}]}}";
    let misspelled = manifest.replace("spec:", "spek:");
    submit_dialog(&browser, MAIN, "New template", &[("manifest", &misspelled)]);
    browser.wait_for_text("spek");
    browser.replace("dialog [name=manifest]", manifest);
    browser.press(DIALOG, "Apply");
    assert_unedited_manifest_changes_nothing(&cluster, &browser, "t");
    browser.press(MAIN, "credentials");
    submit_dialog(&browser, MAIN, "New credential", &[("name", "hub"), ("values", "token=é=1")]);
    delete_row(&browser, "my/hub");

    // The history shows the quota that was set at the start as an inserted value.
    go_to_page(&browser, "History");
    browser.choose("type", "project");
    browser.wait_until("document.querySelector('ins')?.textContent == 2.5");
    assert_eq!(browser.errors(), Vec::<Value>::new());
}

#[test]
fn people_and_roles_are_managed_and_a_new_user_signs_in_by_changing_their_password() {
    let Some((cluster, browser)) = start("--nodes 1 --hollow") else { return };
    sign_in_as_admin(&cluster, &browser);

    go_to_page(&browser, "Service accounts");
    submit_dialog(&browser, MAIN, "New service account", &[("name", "ci")]);
    let issued = take_secrets(&browser);
    let credentials = json!({"clientId": issued[0], "clientSecret": issued[1]});
    succeeded(&cluster.signed_out("ci").login_with_client_secret(&credentials));
    browser.press(&row("ci"), "Disable");
    browser.wait_for_text("disabled");
    delete_row(&browser, "ci");

    go_to_page(&browser, "Users");
    submit_dialog(&browser, MAIN, "New user", &[("name", "new@example.com")]);
    let temporary_password = take_secrets(&browser).remove(0);
    submit_dialog(&browser, &row("new@example.com"), "Edit", &[("uid", "2000")]);
    wait_until("its UID", || cluster.ask("user describe new@example.com")["uid"] == 2000);

    // The new user gets a custom role that can only read nodes.
    go_to_page(&browser, "Roles");
    browser.press(MAIN, "New role");
    browser.click("dialog [value=nodesReadAccess]");
    browser.fill("dialog [name=name]", "watcher\n");
    wait_for_dialog_to_close(&browser);
    go_to_page(&browser, "Access rules");
    browser.press(MAIN, "New access rule");
    browser.choose("role", "watcher");
    browser.choose("scope", "account");
    browser.fill("dialog [name=subject]", "new@example.com\n");
    wait_for_dialog_to_close(&browser);
    assert_eq!(
        column(&cluster.ask("access-rule list"), "role"),
        ["system-administrator", "watcher"]
    );

    // The new user must type a new password twice, and then reaches the page that they asked for.
    browser.press(MENU, "Sign out");
    browser.wait_for_text("Sign in with single sign-on");
    browser.open(&format!("{}/nodes", cluster.url()));
    browser.fill("[name=user]", "new@example.com");
    browser.fill("[name=password]", &format!("{temporary_password}\n"));
    for (repeated, expected_text) in [("something else", "differ"), (PASSWORD, "node-1")] {
        browser.fill("[name=new_password]", PASSWORD);
        browser.fill("[name=password]", &temporary_password);
        browser.fill("[name=repeated]", &format!("{repeated}\n"));
        browser.wait_for_text(expected_text);
    }
    assert_eq!(control_labels(&browser), ["Search nodes", "Export CSV"]);
}

#[test]
fn every_page_opens_now_and_in_the_past_and_fits_a_narrow_window() {
    let Some((cluster, browser)) = start("--nodes 2 --hollow") else { return };
    cluster.ask("training submit w --gpu-portion-request 0.5 -- true");
    cluster.ask("cluster create west");
    sign_in_as_admin(&cluster, &browser);
    browser.set_viewport_width(400);
    let mut paths = evaluate_strings(
        &browser,
        "[...document.querySelectorAll('aside nav a')].map(link => link.pathname)",
    );
    paths.extend(["/submit", "/workloads/default/w", "/nodes/node-1"].map(str::to_owned));

    // This expression gives the page's error, whether the page fits the window, and whether it
    // shows the past.
    let page_state = "[document.querySelector('.problem')?.innerText, \
                       document.documentElement.scrollWidth <= innerWidth, \
                       document.body.classList.contains('past')]";
    for path in paths {
        for query in ["", "?at=3", "?cluster=west"] {
            browser.open(&format!("{}{path}{query}", cluster.url()));
            browser.wait_until("document.querySelector('main h1')");
            let is_past = query == "?at=3";
            let expected = json!([null, true, is_past]);
            assert_eq!(browser.evaluate(page_state).unwrap(), expected, "{path}{query}");
        }
    }
    assert_eq!(browser.errors(), Vec::<Value>::new());
}
