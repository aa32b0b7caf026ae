//! The subcommands of each kind of workload. They are laid out like those of Run:ai's CLI.

use std::{path::PathBuf, process::ExitCode};

use allot_bus_schemas::{Framework, UpdateWorkload, action::Kind};
use clap::{Args, Subcommand};

use super::{
    family::Family,
    flags::{
        AllFlags, SpecFlags,
        kinds::{Gang, Sweep, Workspace},
        serving::{DistributedServing, Serving},
    },
    from_file::FromFile,
    submit::Submit,
    target::Target,
    upload::Archive,
    verbs::Verb,
};
use crate::{command_tree::Group, output::Output, session::Session};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum WorkloadVerb {
    /// Submit a workload from a file of Kubernetes YAML, or from an Allot manifest
    Submit(FromFile),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum WorkspaceVerb {
    /// Start a workspace. By default it has the priority high, so it is not preempted
    #[command(after_help = "Example:\n  \
            allot workspace submit lab -g 1 --template jupyter && allot workspace open lab")]
    Submit(Box<Submit<Workspace>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum StandardVerb {
    /// Run a command on GPUs, once or as a sweep
    #[command(after_help = "Examples:\n  \
            allot training submit first -g 1 --upload . --wait -- python3 train.py\n  \
        allot training submit sweep -g 1 --upload . --runs 20 --parallelism 4 \\\n    \
            -- sh -c 'python3 train.py --seed $ALLOT_INDEX'")]
    Submit(Box<Submit<Sweep>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum GangVerb {
    /// Run a gang: pods that start together and are given each other's addresses
    #[command(after_help = "Examples:\n  \
            allot training pytorch submit big -i trainer:1 -g 8 --workers 3 -c -- torchrun \
            train.py\n  \
        allot training mpi submit ring -i solver:1 -g 8 --workers 4 -c -- mpirun ./solve")]
    Submit(Box<Submit<Gang>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum TrainingVerb {
    #[command(flatten)]
    Any(StandardVerb),
    /// Manage jobs with one pod, and sweeps. The word `standard` can be left out
    #[command(after_help = "Example:\n  allot training standard list")]
    Standard(Group<StandardVerb>),
    /// Manage gangs that run torchrun, including elastic ones
    #[command(after_help = "Example:\n  allot training pytorch list")]
    Pytorch(Group<GangVerb>),
    /// Manage gangs that run Open MPI from a launcher pod
    #[command(after_help = "Example:\n  allot training mpi list")]
    Mpi(Group<GangVerb>),
    /// Manage TensorFlow gangs, whose pods get TF_CONFIG
    #[command(alias = "tf", after_help = "Example:\n  allot training tensorflow list")]
    Tensorflow(Group<GangVerb>),
    /// Manage gangs that run XGBoost or LightGBM
    #[command(after_help = "Example:\n  allot training xgboost list")]
    Xgboost(Group<GangVerb>),
    /// Manage JAX gangs, whose pods get the coordinator's address
    #[command(after_help = "Example:\n  allot training jax list")]
    Jax(Group<GangVerb>),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum InferenceVerb {
    /// Serve a model at a URL. Requests authenticate with the token from `allot auth get-token`
    #[command(after_help = "Example:\n  \
            allot inference submit chat -i server:1 -g 1 --serving-port 8000 --min-replicas 0 \
            \\\n    \
        --max-replicas 4 --metric concurrency --metric-threshold 16")]
    Submit(Box<Submit<Serving>>),
    /// Change the settings that the flags give, and keep the rest. New replicas replace the old
    /// ones without dropping a request
    #[command(after_help = "Example:\n  allot inference update chat -i server:2")]
    Update(Box<Update>),
    /// Manage models that span several nodes, where each replica is a leader with workers
    #[command(after_help = "Example:\n  allot inference distributed list")]
    Distributed(Group<DistributedInferenceVerb>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum DistributedInferenceVerb {
    /// Serve a model that spans several nodes. Requests go to the leaders
    #[command(after_help = "Example:\n  \
            allot inference distributed submit giant -i server:1 -g 8 --workers 1 --serving-port \
            8000 \\\n    \
        --worker-command 'serve --join' -c -- serve")]
    Submit(Box<Submit<DistributedServing>>),
    #[command(flatten)]
    Common(Verb),
}

#[derive(Args)]
pub struct Update {
    #[command(flatten)]
    workload: Target,
    /// Upload this folder again, and start the new replicas in the new copy
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    #[command(flatten)]
    serving: Serving,
    #[command(flatten)]
    flags: AllFlags,
}

impl WorkloadVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(submit) => submit.run(session, output).await,
            Self::Common(verb) => verb.run(session, output, Family::All).await,
        }
    }
}

impl WorkspaceVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(submit) => submit.run(session, output, Framework::Unspecified).await,
            Self::Common(verb) => verb.run(session, output, Family::Workspace).await,
        }
    }
}

impl GangVerb {
    pub async fn run(
        self,
        session: &Session,
        output: Output,
        framework: Framework,
    ) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(submit) => submit.run(session, output, framework).await,
            Self::Common(verb) => verb.run(session, output, Family::Gang(framework)).await,
        }
    }
}

impl TrainingVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        let (verb, framework) = match self {
            Self::Any(StandardVerb::Submit(submit))
            | Self::Standard(Group { verb: StandardVerb::Submit(submit) }) => {
                return submit.run(session, output, Framework::Unspecified).await;
            }
            Self::Any(StandardVerb::Common(verb)) => {
                return verb.run(session, output, Family::Training).await;
            }
            Self::Standard(Group { verb: StandardVerb::Common(verb) }) => {
                return verb.run(session, output, Family::Standard).await;
            }
            Self::Pytorch(Group { verb }) => (verb, Framework::Pytorch),
            Self::Mpi(Group { verb }) => (verb, Framework::Mpi),
            Self::Tensorflow(Group { verb }) => (verb, Framework::Tf),
            Self::Xgboost(Group { verb }) => (verb, Framework::Xgboost),
            Self::Jax(Group { verb }) => (verb, Framework::Jax),
        };
        verb.run(session, output, framework).await
    }
}

impl InferenceVerb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(submit) => submit.run(session, output, Framework::Unspecified).await,
            Self::Distributed(Group { verb: DistributedInferenceVerb::Submit(submit) }) => {
                submit.run(session, output, Framework::Unspecified).await
            }
            Self::Update(update) => update.run(session, output).await.map(|()| ExitCode::SUCCESS),
            Self::Common(verb) => verb.run(session, output, Family::Inference).await,
            Self::Distributed(Group { verb: DistributedInferenceVerb::Common(verb) }) => {
                verb.run(session, output, Family::DistributedInference).await
            }
        }
    }
}

impl Update {
    async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Target { name, project } = self.workload;
        let mut spec = self.flags.into_spec()?;
        self.serving.fill(&mut spec)?;
        if let Some(folder) = &self.upload {
            let archive = Archive::pack(folder)?;
            archive.store(session, &project).await?;
            spec.upload = Some(archive.reference());
        }
        let update = UpdateWorkload { project, name, spec: Some(Box::new(spec)) };
        output.result(&session.send([Kind::UpdateWorkload(Box::new(update))]).await?)
    }
}
