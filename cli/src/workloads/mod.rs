//! The verbs that workloads of every kind have.

mod enter;
pub mod flags;
mod from_file;
pub mod kinds;
mod logs;
mod show;
mod submit;
mod upload;

use std::process::ExitCode;

use allot_bus_schemas::{Framework, List, Phase, Refusal, WorkloadKind, WorkloadName, WorkloadView, action::Kind};
use clap::{Args, Subcommand};
pub use enter::Copy;
pub use show::why;

use crate::{
    arguments::word,
    objects::{self, At, Object},
    output::Output,
    session::Session,
};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List a project's workloads, or all
    #[command(alias = "ls", after_help = "Example:\n  allot workload list -A --status Pending")]
    List {
        /// Its project
        #[arg(short, long, default_value_t = Session::usual_project())]
        project: String,
        /// In all projects
        #[arg(short = 'A', long, conflicts_with = "project")]
        all: bool,
        /// Only those in this phase, such as Pending
        #[arg(long, value_name = "PHASE", value_parser = word::<Phase>)]
        status: Option<Phase>,
        /// Only Training, Workspace, Distributed or Inference
        #[arg(long = "type", value_name = "KIND", value_parser = word::<WorkloadKind>)]
        kind: Option<WorkloadKind>,
        /// Only PyTorch, MPI, TF, XGBoost or JAX
        #[arg(long, value_parser = word::<Framework>)]
        framework: Option<Framework>,
        /// Only those that this user or service account submitted
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show one in full
    #[command(after_help = "Example:\n  allot workload describe first -p vision")]
    Describe {
        #[command(flatten)]
        workload: Target,
        #[command(flatten)]
        at: At,
    },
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
    /// Stop it and free its GPUs, until it is resumed. Its volumes stay
    #[command(after_help = "Example:\n  allot workspace suspend lab")]
    Suspend(Target),
    /// Queue a suspended one again
    #[command(after_help = "Example:\n  allot workspace resume lab")]
    Resume(Target),
    /// Stop it and remove it. It stays in the history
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
    pub async fn describe(&self, session: &Session, At { at }: At) -> Result<WorkloadView, Refusal> {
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
    /// A list shows only the workloads that `is_listed`.
    pub async fn run(
        self,
        session: &Session,
        output: Output,
        is_listed: impl Fn(WorkloadKind, Framework) -> bool,
    ) -> anyhow::Result<ExitCode> {
        let steer = async |action: Kind| output.result(&session.send([action]).await?);
        match self {
            Self::List { project, all, status, kind, framework, user, at: At { at } } => {
                let project = if all { String::new() } else { project };
                let (phase, subject) = (status.unwrap_or_default().into(), user.unwrap_or_default());
                let list = List { project, phase, subject, at, ..List::default() };
                let mut workloads: Vec<WorkloadView> = objects::list(session, list).await?;
                workloads.retain(|own| {
                    let its = own.spec.as_ref().map(|spec| spec.distributed_framework()).unwrap_or_default();
                    is_listed(own.kind(), its)
                        && kind.is_none_or(|kind| kind == own.kind())
                        && framework.is_none_or(|wanted| wanted == its)
                });
                output.list(&workloads)?
            }
            Self::Describe { workload, at } => {
                let view = workload.describe(session, at).await?;
                output.one(&view, || view.describe())?
            }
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
