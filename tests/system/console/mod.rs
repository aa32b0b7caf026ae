//! Tests of the web console, most of which drive it in headless Chromium.

mod administering;
mod edits;
mod guards;
mod mistakes;
mod types;
mod working;

use super::{
    browser::{self, Browser},
    cluster::Cluster,
    people::PASSWORD,
    tools::can_run,
};

/// The XPath of the page's content, without the menu and the header.
const MAIN: &str = "//main";
/// The XPath of the dialog that is open.
const DIALOG: &str = "//dialog[@open]";
/// The XPath of the menu at the side of the page.
const MENU: &str = "//aside";

/// Starts a cluster with these flags, and a browser. Returns `None` if no browser is installed.
fn start(flags: &str) -> Option<(Cluster, Browser)> {
    if !can_run("the console", &[browser::NEEDS]) {
        return None;
    }
    Some((Cluster::start(flags), Browser::start()))
}

/// Signs the browser in as the administrator, with the link that `allot console` prints, and waits
/// for the console to load.
pub fn sign_in_as_admin(cluster: &Cluster, browser: &Browser) {
    browser.open(cluster.ask("console")["url"].as_str().unwrap());
    browser.wait_for_text("Overview");
}

/// Fills in and submits the sign-in form, which the browser must be showing.
fn sign_in(browser: &Browser, user: &str) {
    browser.fill("[name=user]", user);
    browser.fill("[name=password]", &format!("{PASSWORD}\n"));
}

/// Opens a page through the menu, so that the console is not reloaded, and waits for its heading.
fn go_to_page(browser: &Browser, page: &str) {
    browser.press(MENU, page);
    browser.wait_until(&format!("document.querySelector('h1').textContent == '{page}'"));
}

/// Returns the XPath of the table row that has a cell with this text.
fn row(text: &str) -> String {
    format!("//main//tr[*[normalize-space() = '{text}']]")
}

/// Clicks the open dialog's last button, which is the one that confirms it.
#[track_caller]
fn confirm_dialog(browser: &Browser) {
    browser.click("dialog[open] .buttons button:last-child");
}

fn wait_for_dialog_to_close(browser: &Browser) {
    browser.wait_until("!document.querySelector('dialog').open");
}

/// Evaluates a JavaScript expression whose value is an array of strings.
fn evaluate_strings(browser: &Browser, expression: &str) -> Vec<String> {
    serde_json::from_value(browser.evaluate(expression).unwrap()).unwrap()
}

/// Returns the labels of the page's buttons and fields, except those in a table's headings.
fn control_labels(browser: &Browser) -> Vec<String> {
    evaluate_strings(
        browser,
        "[...document.querySelectorAll('main :is(button, a.button, input, textarea):not(th *)')]\
         .map(control => control.ariaLabel ?? control.innerText)",
    )
}
