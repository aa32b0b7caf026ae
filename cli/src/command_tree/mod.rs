//! The top-level commands, grouped by who uses them, and the options that all of them accept.
//!
//! The doc comments on commands and flags are the text of `--help`, and also of the generated
//! `docs/reference/commands.md`.
//!
//! `#[command(defer = true)]` makes clap build a subcommand's flags only when that subcommand is
//! used, since building all of them would add milliseconds to every run. A doc comment on a
//! deferred `Args` struct would replace the subcommand's description, so such structs have none.

mod administrators;
mod help;
mod operators;
#[cfg(all(test, feature = "server"))]
mod reference;
mod researchers;

use std::{io::Write, process::ExitCode};

pub use administrators::AdministratorCommand;
use clap::{Args, CommandFactory, Parser, Subcommand};
use operators::OperatorCommand;
use researchers::ResearcherCommand;

use crate::{
    output::{Format, Output},
    session::Session,
};

const AFTER_HELP: &str = "ALLOT_CONFIG names the file with the cluster's address and your \
    credentials. If it is not set, commands use your last `allot login`, or else the cluster of \
    `allot up` in its default folder.

Exit status: 0 success, 1 refused or failed, 2 wrong usage, 3 no answer (the outcome is unknown).";

/// A GPU cluster control plane: guaranteed quotas, fair borrowing, and a replayable history.
#[derive(Parser)]
#[command(
    name = "allot",
    bin_name = "allot",
    version,
    max_term_width = 100,
    after_help = AFTER_HELP
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,

    /// The format in which to print the answer
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        ignore_case = true,
        default_value_t,
        help_heading = "Global options"
    )]
    pub output: Format,

    /// The cluster to use, if the account has several [default: the one from `allot cluster set`,
    /// or else `default`]
    #[arg(
        long,
        global = true,
        env = "ALLOT_CLUSTER",
        value_name = "NAME",
        help_heading = "Global options"
    )]
    pub cluster: Option<String>,

    /// Safely repeat a command whose outcome was unknown, with the id from its error message. The
    /// command takes effect at most once
    #[arg(long, global = true, value_name = "UUID", help_heading = "Global options")]
    pub command_id: Option<uuid::Uuid>,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Researcher(ResearcherCommand),
    #[command(flatten)]
    Administrator(AdministratorCommand),
    #[command(flatten)]
    Operator(OperatorCommand),
    #[cfg(feature = "server")]
    #[command(flatten)]
    Service(crate::services::Service),
    /// Print a script with which your shell completes commands and flags
    #[command(after_help = "Example:\n  source <(allot completion bash)")]
    Completion {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

// A command that consists of subcommands, such as `allot node`. Clap defers only what a variant's
// `Args` add. Under `#[command(subcommand)]`, every run would build every group's subcommands.
#[derive(Args)]
pub struct Group<Verb: Subcommand> {
    #[command(subcommand)]
    pub verb: Verb,
}

/// Returns the whole command tree.
pub fn build() -> clap::Command {
    let root = Arguments::command();
    let template = help::root_template(&root);
    root.help_template(template)
}

impl Command {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Researcher(command) => command.run(session, output).await,
            Self::Administrator(command) => {
                command.run(session, output).await.map(|()| ExitCode::SUCCESS)
            }
            Self::Operator(command) => command.run(session, output).await,
            #[cfg(feature = "server")]
            Self::Service(_) => anyhow::bail!("a service cannot run inside another runtime"),
            Self::Completion { shell } => {
                // The generator panics if a write fails, so it writes to memory first.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut build(), "allot", &mut script);
                std::io::stdout().write_all(&script)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}
