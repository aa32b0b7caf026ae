//! `allot workload` and `allot training`.

pub mod flags;
mod from_file;
mod logs;
mod show;
mod submit;

use std::process::ExitCode;

use allot_bus_schemas::{DEFAULT, List, Phase, Refusal, WorkloadKind, WorkloadName, WorkloadView, action::Kind};
use clap::{Args, Subcommand};
pub use show::why;

use crate::{
    arguments::word,
    objects::{self, At, Object},
    output::Output,
    session::Session,
};

#[derive(Subcommand)]
pub enum TrainingVerb {
    /// Run a command on GPUs
    Submit(Box<submit::Submit>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
pub enum WorkloadVerb {
    /// Run a workload that is written as Kubernetes YAML, or as a manifest
    Submit(from_file::FromFile),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
pub enum Verb {
    /// List a project's workloads, or all
    #[command(alias = "ls")]
    List {
        #[arg(short, long, default_value = DEFAULT)]
        project: String,
        /// In all projects
        #[arg(short = 'A', long, conflicts_with = "project")]
        all: bool,
        /// Only those in this phase, such as Pending
        #[arg(long, value_name = "PHASE", value_parser = word::<Phase>)]
        status: Option<Phase>,
        /// Only those that this user or service account submitted
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show one in full
    Describe {
        #[command(flatten)]
        workload: Target,
        #[command(flatten)]
        at: At,
    },
    /// Say why it waits and what would help, or who evicted it and by which rule
    Why {
        #[command(flatten)]
        workload: Target,
        #[command(flatten)]
        at: At,
    },
    /// Print its output
    Logs(logs::Logs),
    /// Stop it and free its GPUs, until it is resumed
    Suspend(Target),
    /// Queue a suspended one again
    Resume(Target),
    /// Stop it and remove it. It stays in the history
    Delete(Target),
}

#[derive(Args, Clone)]
pub struct Target {
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub name: String,
    #[arg(short, long, default_value = DEFAULT)]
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

impl TrainingVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(submit) => submit.run(session, output).await,
            Self::Common(verb) => {
                verb.run(session, output, Some(WorkloadKind::Training)).await.map(|()| ExitCode::SUCCESS)
            }
        }
    }
}

impl WorkloadVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(submit) => submit.run(session, output).await,
            Self::Common(verb) => verb.run(session, output, None).await.map(|()| ExitCode::SUCCESS),
        }
    }
}

impl Verb {
    /// A list shows only workloads of `kind`.
    pub async fn run(self, session: &Session, output: Output, kind: Option<WorkloadKind>) -> anyhow::Result<()> {
        let action = match self {
            Self::List { project, all, status, user, at: At { at } } => {
                let project = if all { String::new() } else { project };
                let (phase, subject) = (status.unwrap_or_default().into(), user.unwrap_or_default());
                let list = List { project, phase, subject, at, ..List::default() };
                let mut workloads: Vec<WorkloadView> = objects::list(session, list).await?;
                workloads.retain(|workload| kind.is_none_or(|kind| workload.kind() == kind));
                return output.list(&workloads);
            }
            Self::Describe { workload, at } => {
                let view = workload.describe(session, at).await?;
                return output.one(&view, || view.describe());
            }
            Self::Why { workload, at } => {
                let view = workload.describe(session, at).await?;
                return output.one(&view, || why(&view));
            }
            Self::Logs(logs) => return logs.run(session, output).await,
            Self::Suspend(workload) => Kind::SuspendWorkload(workload.into()),
            Self::Resume(workload) => Kind::ResumeWorkload(workload.into()),
            Self::Delete(workload) => Kind::DeleteWorkload(workload.into()),
        };
        output.result(&session.send([action]).await?)
    }
}
