//! The subcommands that every kind of workload has.

use std::process::ExitCode;

use allot_bus_schemas::action::Kind;
use clap::Subcommand;

use super::{
    describe::Describe, enter, family::Family, list::List, logs::Logs, show, target::Target,
};
use crate::{objects::At, output::Output, session::Session};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List the workloads of one project, or of all projects
    #[command(alias = "ls", after_help = "Example:\n  allot workload list -A --status Pending")]
    List(List),
    /// Show the details of a workload
    #[command(after_help = "Example:\n  allot workload describe first -p vision")]
    Describe(Describe),
    /// Explain why a workload is waiting, what would help and when it may start, or why it was
    /// evicted
    #[command(after_help = "Example:\n  allot workload why first")]
    Why {
        #[command(flatten)]
        workload: Target,
        #[command(flatten)]
        at: At,
    },
    /// Print a workload's output
    #[command(after_help = "Example:\n  allot workload logs first --follow --tail 20")]
    Logs(Logs),
    #[command(flatten)]
    Enter(enter::Verb),
    /// Stop a workload and free its GPUs until it is resumed. Its files are kept
    #[command(after_help = "Example:\n  allot workspace suspend lab")]
    Suspend(Target),
    /// Put a suspended workload back in the queue
    #[command(after_help = "Example:\n  allot workspace resume lab")]
    Resume(Target),
    /// Stop and remove a workload. It stays in the history, and its node keeps its output and files
    /// for 30 days by default
    #[command(after_help = "Example:\n  allot workload delete first")]
    Delete(Target),
}

impl Verb {
    pub async fn run(
        self,
        session: &Session,
        output: Output,
        family: Family,
    ) -> anyhow::Result<ExitCode> {
        self.check_family(session, family).await?;
        let send = async |action: Kind| output.result(&session.send([action]).await?);
        match self {
            Self::List(list) => return list.run(session, output, family).await,
            Self::Enter(verb) => return verb.run(session, output).await,
            Self::Describe(describe) => describe.run(session, output).await?,
            Self::Why { workload, at } => {
                let view = workload.fetch_at(session, at).await?;
                output.one(&view, || show::why(&view))?
            }
            Self::Logs(logs) => logs.run(session, output).await?,
            Self::Suspend(workload) => send(Kind::SuspendWorkload(workload.into())).await?,
            Self::Resume(workload) => send(Kind::ResumeWorkload(workload.into())).await?,
            Self::Delete(workload) => send(Kind::DeleteWorkload(workload.into())).await?,
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Refuses a workload of the wrong kind, so that `allot training delete` cannot delete a
    /// workspace, for example.
    async fn check_family(&self, session: &Session, family: Family) -> anyhow::Result<()> {
        let now = At::default();
        let (verb, workload, at) = match self {
            Self::List(_) => return Ok(()),
            Self::Describe(describe) => ("describe", describe.workload.clone(), describe.at),
            Self::Why { workload, at } => ("why", workload.clone(), *at),
            Self::Logs(logs) => ("logs", logs.workload.clone(), now),
            Self::Enter(verb) => (verb.name(), verb.workload(), now),
            Self::Suspend(workload) => ("suspend", workload.clone(), now),
            Self::Resume(workload) => ("resume", workload.clone(), now),
            Self::Delete(workload) => ("delete", workload.clone(), now),
        };
        Ok(family.check(session, verb, &workload, at).await?)
    }
}
