//! `allot access`: asks who is allowed to do what.

use allot_bus_schemas::{CheckAccess, Verdict, Word, question::Kind};
use clap::{Args, Subcommand};

use crate::{
    objects::At,
    output::{self, Cell, Output, Rows, printable},
    parsers::non_empty,
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Show whether someone is allowed to do something, and which rule decides it
    #[command(after_help = "Example:\n  \
            allot access check ci delete workload/vision/train --at 2026-03-01")]
    Check {
        /// Who to ask about: NAME, user/NAME, service-account/NAME or group/NAME
        #[arg(value_parser = non_empty())]
        subject: String,
        #[command(flatten)]
        attempt: Attempt,
    },
    /// List everyone who is allowed to do something
    #[command(after_help = "Example:\n  allot access who-can exec project/vision --at 30d")]
    WhoCan(Attempt),
}

#[derive(Args)]
pub struct Attempt {
    /// The action: read, create, update, delete, submit, suspend, resume, output, exec, join,
    /// cordon, drain, label, grant, backup, or a permission such as trainings:create
    action: String,
    /// What it is done to: a scope such as project/NAME, or an object such as
    /// workload/PROJECT/NAME, node/NAME or user/NAME
    object: String,
    #[command(flatten)]
    at: At,
}

impl Attempt {
    /// Asks about one subject, or about everyone if `subject` is empty.
    fn question(self, subject: String) -> Kind {
        let Self { action, object, at: At { at } } = self;
        Kind::CheckAccess(CheckAccess { subject, action, object, at })
    }
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Check { subject, attempt } => {
                let mut answer = session.ask(attempt.question(subject)).await?;
                let verdict = answer.verdicts.pop().unwrap_or_default();
                let yes_or_no = if verdict.allowed { "yes" } else { "no" };
                output.one(&verdict, || printable(&format!("{yes_or_no}: {}", verdict.message)))
            }
            Self::WhoCan(attempt) => {
                let answer = session.ask(attempt.question(String::new())).await?;
                output.list(&answer.verdicts)?;
                let hidden = answer.hidden_verdicts;
                if hidden > 0 {
                    output::note(&format!("and {hidden} more, by rules that you may not see"));
                }
                Ok(())
            }
        }
    }
}

impl Rows for Verdict {
    const COLUMNS: &[&str] = &["subject", "type", "allowed", "why"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.subject).into(),
            self.subject_type().word().into(),
            Cell::yes_or_no(self.allowed),
            (&self.message).into(),
        ]]
    }
}
