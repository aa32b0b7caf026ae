//! The verbs that workloads of every kind have.

mod describe;
mod enter;
mod family;
pub mod flags;
mod from_file;
pub mod kinds;
mod list;
mod logs;
mod show;
mod submit;
mod upload;
mod waiting;

use std::process::ExitCode;

use allot_bus_schemas::{List, Refusal, WorkloadName, WorkloadView, action::Kind};
use clap::{Args, Subcommand};
pub use enter::Copy;
use family::Family;
pub use show::why;

use crate::{
    objects::{self, At},
    output::Output,
    session::Session,
};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List a project's workloads, or all
    #[command(alias = "ls", after_help = "Example:\n  allot workload list -A --status Pending")]
    List(list::List),
    /// Show one in full
    #[command(after_help = "Example:\n  allot workload describe first -p vision")]
    Describe(describe::Describe),
    /// Say why it waits, what would help and when it may start, or who evicted it and by which rule
    #[command(after_help = "Example:\n  allot workload why first")]
    Why {
        #[command(flatten)]
        workload: Target,
        #[command(flatten)]
        at: At,
    },
    /// Print its output
    #[command(after_help = "Example:\n  allot workload logs first --follow --tail 20")]
    Logs(logs::Logs),
    #[command(flatten)]
    Enter(enter::Verb),
    /// Stop it and free its GPUs, until it is resumed. Its files stay
    #[command(after_help = "Example:\n  allot workspace suspend lab")]
    Suspend(Target),
    /// Queue a suspended one again
    #[command(after_help = "Example:\n  allot workspace resume lab")]
    Resume(Target),
    /// Stop it and remove it. It stays in the history, and its output and files stay on its node for 30 days by default
    #[command(after_help = "Example:\n  allot workload delete first")]
    Delete(Target),
}

#[derive(Args, Clone)]
pub struct Target {
    /// Its name
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub name: String,
    /// Its project
    #[arg(short, long, default_value_t = Session::usual_project())]
    pub project: String,
}

impl Target {
    pub async fn describe(
        &self,
        session: &Session,
        At { at }: At,
    ) -> Result<WorkloadView, Refusal> {
        objects::describe(
            session,
            List { name: self.name.clone(), project: self.project.clone(), at, ..List::default() },
        )
        .await
    }
}

impl From<Target> for WorkloadName {
    fn from(Target { name, project }: Target) -> Self {
        Self { project, name }
    }
}

impl Verb {
    /// Its word, and the one workload that it is about.
    fn subject(&self) -> Option<(&'static str, Target, At)> {
        let (word, workload) = match self {
            Self::List(_) => return None,
            Self::Describe(own) => return Some(("describe", own.workload.clone(), own.at)),
            Self::Why { workload, at } => return Some(("why", workload.clone(), *at)),
            Self::Logs(logs) => ("logs", logs.workload.clone()),
            Self::Enter(verb) => verb.subject(),
            Self::Suspend(workload) => ("suspend", workload.clone()),
            Self::Resume(workload) => ("resume", workload.clone()),
            Self::Delete(workload) => ("delete", workload.clone()),
        };
        Some((word, workload, At::default()))
    }

    async fn run(
        self,
        session: &Session,
        output: Output,
        family: Family,
    ) -> anyhow::Result<ExitCode> {
        if let Some((word, workload, at)) = self.subject() {
            family.check(session, word, &workload, at).await?;
        }
        let steer = async |action: Kind| output.result(&session.send([action]).await?);
        match self {
            Self::List(list) => return list.run(session, output, family).await,
            Self::Describe(describe) => describe.run(session, output).await?,
            Self::Why { workload, at } => {
                let view = workload.describe(session, at).await?;
                output.one(&view, || why(&view))?
            }
            Self::Logs(logs) => logs.run(session, output).await?,
            Self::Enter(verb) => return verb.run(session, output).await,
            Self::Suspend(workload) => steer(Kind::SuspendWorkload(workload.into())).await?,
            Self::Resume(workload) => steer(Kind::ResumeWorkload(workload.into())).await?,
            Self::Delete(workload) => steer(Kind::DeleteWorkload(workload.into())).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
