//! `allot access check` and `allot access who-can`.

use allot_bus_schemas::{CheckAccess, Verdict, Word, question::Kind};
use clap::{Args, Subcommand, builder::NonEmptyStringValueParser};

use crate::{
    objects::At,
    output::{self, Cell, Output, Rows, printable},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Say whether someone may do something, and by which rule
    #[command(
        after_help = "Example:\n  allot access check ci delete workload/vision/train --at 2026-03-01"
    )]
    Check {
        /// NAME, user/NAME, service-account/NAME or group/NAME
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        subject: String,
        #[command(flatten)]
        attempt: Attempt,
    },
    /// List all who may do something
    #[command(after_help = "Example:\n  allot access who-can exec project/vision --at 30d")]
    WhoCan(Attempt),
}

#[derive(Args)]
pub struct Attempt {
    /// read, create, update, delete, submit, suspend, resume, output, exec, join, cordon, drain, label, grant, backup,
    /// or a permission such as trainings:create
    action: String,
    /// A scope such as project/NAME, or workload/PROJECT/NAME, node/NAME, user/NAME and so on
    object: String,
    #[command(flatten)]
    at: At,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (subject, Attempt { action, object, at: At { at } }) = match self {
            Self::Check { subject, attempt } => (subject, attempt),
            Self::WhoCan(attempt) => (String::new(), attempt),
        };
        let is_list = subject.is_empty();
        let mut answer =
            session.ask(Kind::CheckAccess(CheckAccess { subject, action, object, at })).await?;
        if is_list {
            output.list(&answer.verdicts)?;
            if answer.hidden_verdicts > 0 {
                output::note(&format!(
                    "and {} more, by rules that you may not see",
                    answer.hidden_verdicts
                ));
            }
            return Ok(());
        }
        let verdict = answer.verdicts.pop().unwrap_or_default();
        output.one(&verdict, || {
            printable(&format!(
                "{}: {}",
                if verdict.allowed { "yes" } else { "no" },
                verdict.message
            ))
        })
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
