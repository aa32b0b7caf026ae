//! The command tree of each kind of workload, as Run:ai has it.

use std::{path::PathBuf, process::ExitCode};

use allot_bus_schemas::{Framework, UpdateWorkload, action::Kind};
use clap::{Args, Subcommand};

use super::{
    Target, Verb,
    family::Family,
    flags::{
        Everything, Flags,
        of_kinds::{Gang, Led, Serving, Sweep, Workspace},
    },
    from_file::FromFile,
    submit::Submit,
    upload::Archive,
};
use crate::{deferred::Deferred, output::Output, session::Session};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum WorkloadVerb {
    /// Run a workload that is written as Kubernetes YAML, or as a manifest
    Submit(FromFile),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum WorkspaceVerb {
    /// Start one. It has the priority high, and so is not preempted
    #[command(
        after_help = "Example:\n  allot workspace submit lab -g 1 --template jupyter && allot workspace open lab"
    )]
    Submit(Box<Submit<Workspace>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum StandardVerb {
    /// Run a command on GPUs, once or as a sweep
    #[command(
        after_help = "Examples:\n  allot training submit first -g 1 --upload . --wait -- python3 train.py\n  \
        allot training submit sweep -g 1 --upload . --runs 20 --parallelism 4 -- sh -c 'python3 train.py --seed $ALLOT_INDEX'"
    )]
    Submit(Box<Submit<Sweep>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum GangVerb {
    /// Run a gang of pods, which start together and are told of each other
    #[command(
        after_help = "Examples:\n  allot training pytorch submit big -i trainer:1 -g 8 --workers 3 -c -- torchrun train.py\n  \
        allot training mpi submit ring -i solver:1 -g 8 --workers 4 -c -- mpirun ./solve"
    )]
    Submit(Box<Submit<Gang>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum TrainingVerb {
    #[command(flatten)]
    Any(StandardVerb),
    /// One pod, or a sweep. The word may be left out
    #[command(subcommand, after_help = "Example:\n  allot training standard list")]
    Standard(Deferred<StandardVerb>),
    /// Gangs for torchrun, elastic ones too
    #[command(subcommand, after_help = "Example:\n  allot training pytorch list")]
    Pytorch(Deferred<GangVerb>),
    /// Gangs for Open MPI, with a launcher
    #[command(subcommand, after_help = "Example:\n  allot training mpi list")]
    Mpi(Deferred<GangVerb>),
    /// Gangs with TF_CONFIG
    #[command(subcommand, alias = "tf", after_help = "Example:\n  allot training tensorflow list")]
    Tensorflow(Deferred<GangVerb>),
    /// Gangs for XGBoost and LightGBM
    #[command(subcommand, after_help = "Example:\n  allot training xgboost list")]
    Xgboost(Deferred<GangVerb>),
    /// Gangs with a JAX coordinator
    #[command(subcommand, after_help = "Example:\n  allot training jax list")]
    Jax(Deferred<GangVerb>),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum InferenceVerb {
    /// Serve a model. Its URL takes the token of `allot auth get-token`
    #[command(
        after_help = "Example:\n  allot inference submit chat -i server:1 -g 1 --serving-port 8000 --min-replicas 0 \\\n    \
        --max-replicas 4 --metric concurrency --metric-threshold 16"
    )]
    Submit(Box<Submit<Serving>>),
    /// Change what the flags give, and keep the rest. New replicas replace the old without dropping a request
    #[command(after_help = "Example:\n  allot inference update chat -i server:2")]
    Update(Box<Update>),
    /// Models that span nodes: each replica is a leader and its workers
    #[command(subcommand, after_help = "Example:\n  allot inference distributed list")]
    Distributed(Deferred<LedVerb>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum LedVerb {
    /// Serve one. Requests go to the leaders
    #[command(
        after_help = "Example:\n  allot inference distributed submit giant -i server:1 -g 8 --workers 1 --serving-port 8000 \\\n    \
        --worker-command 'serve --join' -c -- serve"
    )]
    Submit(Box<Submit<Led>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    workload: Target,
    /// Roll out a new copy of this folder
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    flags: Everything,
}

type Ran = anyhow::Result<ExitCode>;

impl WorkloadVerb {
    pub async fn run(self, session: &Session, output: Output) -> Ran {
        match self {
            Self::Submit(submit) => submit.run(session, output).await,
            Self::Common(verb) => verb.run(session, output, Family::All).await,
        }
    }
}

impl WorkspaceVerb {
    pub async fn run(self, session: &Session, output: Output) -> Ran {
        match self {
            Self::Submit(submit) => submit.run(session, output, Framework::Unspecified).await,
            Self::Common(verb) => verb.run(session, output, Family::Workspace).await,
        }
    }
}

impl GangVerb {
    pub async fn run(self, session: &Session, output: Output, framework: Framework) -> Ran {
        match self {
            Self::Submit(submit) => submit.run(session, output, framework).await,
            Self::Common(verb) => verb.run(session, output, Family::Gang(framework)).await,
        }
    }
}

impl TrainingVerb {
    pub async fn run(self, session: &Session, output: Output) -> Ran {
        let (verb, framework) = match self {
            Self::Any(StandardVerb::Submit(submit))
            | Self::Standard(Deferred(StandardVerb::Submit(submit))) => {
                return submit.run(session, output, Framework::Unspecified).await;
            }
            Self::Any(StandardVerb::Common(verb)) => {
                return verb.run(session, output, Family::Training).await;
            }
            Self::Standard(Deferred(StandardVerb::Common(verb))) => {
                return verb.run(session, output, Family::Standard).await;
            }
            Self::Pytorch(Deferred(verb)) => (verb, Framework::Pytorch),
            Self::Mpi(Deferred(verb)) => (verb, Framework::Mpi),
            Self::Tensorflow(Deferred(verb)) => (verb, Framework::Tf),
            Self::Xgboost(Deferred(verb)) => (verb, Framework::Xgboost),
            Self::Jax(Deferred(verb)) => (verb, Framework::Jax),
        };
        verb.run(session, output, framework).await
    }
}

impl InferenceVerb {
    pub async fn run(self, session: &Session, output: Output) -> Ran {
        match self {
            Self::Submit(submit) => submit.run(session, output, Framework::Unspecified).await,
            Self::Distributed(Deferred(LedVerb::Submit(submit))) => {
                submit.run(session, output, Framework::Unspecified).await
            }
            Self::Update(update) => update.run(session, output).await.map(|()| ExitCode::SUCCESS),
            Self::Common(verb) => verb.run(session, output, Family::Inference).await,
            Self::Distributed(Deferred(LedVerb::Common(verb))) => {
                verb.run(session, output, Family::Led).await
            }
        }
    }
}

impl Update {
    async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (Target { name, project }, mut spec) = (self.workload, self.flags.into_spec()?);
        self.serving.fill(&mut spec)?;
        if let Some(archive) = self.upload.as_deref().map(Archive::of).transpose()? {
            archive.store(session, &project).await?;
            spec.upload = Some(archive.name());
        }
        output.result(
            &session
                .send([Kind::UpdateWorkload(Box::new(UpdateWorkload {
                    project,
                    name,
                    spec: Some(Box::new(spec)),
                }))])
                .await?,
        )
    }
}
