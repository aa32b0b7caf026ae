//! `allot log-version`.

use allot_bus_schemas::{LogVersion, action::Kind};
use clap::Subcommand;

use crate::{output::Output, session::Session};

#[derive(Subcommand)]
pub enum Verb {
    /// Raise it for good: older releases can then no longer read the log. `allot status` shows what each service knows
    #[command(after_help = "Example:\n  allot log-version raise 2")]
    Raise {
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        version: u32,
    },
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Self::Raise { version } = self;
        output.result(&session.send([Kind::RaiseLogVersion(LogVersion { version })]).await?)
    }
}
