//! `allot console`: opens the web console with a link that signs the browser in.

use std::io::IsTerminal;

use allot_bus_schemas::{
    CreateLogin, Refusal, WorkloadLink,
    action::Kind,
    credentials::{CONSOLE_LINK_PATH, MAX_DELEGATION_SECONDS},
};
use allot_client::Config;
use clap::Args;

use crate::{
    output::{Cell, Output, Rows},
    session::Session,
};

#[derive(Args)]
#[command(after_help = "Example:\n  allot console")]
pub struct Console {
    /// Print the link without opening it
    #[arg(long)]
    no_browser: bool,
}

impl Console {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let url = sign_in_link(session, &Session::config()?.config.url).await?;
        print_and_open(&WorkloadLink { url }, self.no_browser, output)
    }
}

/// Creates a temporary login (a key pair that acts as the session's user), and returns a link that
/// contains its private key. The link signs one browser in to the console.
pub async fn sign_in_link(session: &Session, gateway_url: &str) -> Result<String, Refusal> {
    let key = Config::with_new_key(Vec::new(), String::new());
    let create = CreateLogin { login: key.login()?, valid_for_seconds: MAX_DELEGATION_SECONDS };
    session.send_with_secret([Kind::CreateLogin(create)]).await?;
    Ok(format!("{}{CONSOLE_LINK_PATH}?key={}", gateway_url.trim_end_matches('/'), key.seed))
}

/// Prints a link. If a person is at the terminal, it also opens the link in a browser.
pub fn print_and_open(link: &WorkloadLink, no_browser: bool, output: Output) -> anyhow::Result<()> {
    if !no_browser && output.is_table() && std::io::stdout().is_terminal() {
        open::that_detached(&link.url).ok();
    }
    output.one(link, || link.url.clone())
}

impl Rows for WorkloadLink {
    const COLUMNS: &[&str] = &["url"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.url).into()]]
    }
}
