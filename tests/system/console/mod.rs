//! The web console, in headless Chromium.

mod administering;
mod edits;
mod guards;
mod slips;
mod types;
mod working;

use super::{
    browser::{self, Browser},
    cluster::Cluster,
    people::PASSWORD,
    tools::all_work,
};

const MAIN: &str = "//main";
const DIALOG: &str = "//dialog[@open]";

/// `None` if there is no browser.
fn start(flags: &str) -> Option<(Cluster, Browser)> {
    all_work("the console", &[browser::NEEDS]).then(|| (Cluster::start(flags), Browser::start()))
}

pub fn enter_as_admin(cluster: &Cluster, browser: &Browser) {
    browser.open(cluster.ask("console")["url"].as_str().unwrap());
    browser.wait_for_text("Overview");
}

fn sign_in(browser: &Browser, user: &str) {
    browser.fill("[name=user]", user);
    browser.fill("[name=password]", &format!("{PASSWORD}\n"));
}

/// By the menu, without loading the console again.
fn go(browser: &Browser, page: &str) {
    browser.press("//aside", page);
    browser.wait_until(&format!("document.querySelector('h1').textContent == '{page}'"));
}

/// The row of a table that has a cell with this text.
fn row(text: &str) -> String {
    format!("//main//tr[*[normalize-space() = '{text}']]")
}

fn wait_for_dialog_to_close(browser: &Browser) {
    browser.wait_until("!document.querySelector('dialog').open");
}

/// The texts of the page's buttons and the labels of its fields, but for a table's headings.
fn controls(browser: &Browser) -> Vec<String> {
    let all = "[...document.querySelectorAll('main :is(button, a.button, input, textarea):not(th *)')].map(own => own.ariaLabel ?? own.innerText)";
    serde_json::from_value(browser.evaluate(all).unwrap()).unwrap()
}
