//! `allot console`.

use std::io::IsTerminal;

use allot_bus_schemas::{
    CreateLogin, Refusal, WorkloadLink,
    action::Kind,
    credentials::{CONSOLE_LINK_PATH, MAX_DELEGATION_SECONDS},
};
use allot_client::Config;
use clap::Args;

use crate::{output::Output, session::Session};

#[derive(Args)]
#[command(after_help = "Example:\n  allot console")]
pub struct Console {
    /// Only print the link
    #[arg(long)]
    no_browser: bool,
}

/// It signs one browser in as the session's user.
pub async fn link(session: &Session, gateway: &str) -> Result<String, Refusal> {
    let key = Config::with_new_key(Vec::new(), String::new());
    let create = CreateLogin { login: key.login()?, valid_for_seconds: MAX_DELEGATION_SECONDS };
    session.send_with_secret([Kind::CreateLogin(create)]).await?;
    Ok(format!("{}{CONSOLE_LINK_PATH}?key={}", gateway.trim_end_matches('/'), key.seed))
}

/// Prints it, and for a person at a terminal opens it too.
pub fn show(link: &WorkloadLink, no_browser: bool, output: Output) -> anyhow::Result<()> {
    if !no_browser && output.is_table() && std::io::stdout().is_terminal() {
        open::that_detached(&link.url).ok();
    }
    output.one(link, || link.url.clone())
}

impl Console {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        show(
            &WorkloadLink { url: link(session, &Session::config()?.config.url).await? },
            self.no_browser,
            output,
        )
    }
}
