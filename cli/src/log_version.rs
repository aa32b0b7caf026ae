//! `allot log-version`: raises the log's format version, which enables newer kinds of event.

use allot_bus_schemas::{LogVersion, action::Kind};
use clap::Subcommand;

use crate::{output::Output, session::Session};

#[derive(Subcommand)]
pub enum Verb {
    /// Raise the log's format version. This cannot be undone, and older releases can no longer read
    /// the log. `allot status` shows which version each service supports
    #[command(after_help = "Example:\n  allot log-version raise 2")]
    Raise {
        /// The new format version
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
