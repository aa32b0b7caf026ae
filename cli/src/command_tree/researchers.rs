//! The commands for people who run workloads.

use std::process::ExitCode;

use allot_bus_schemas::{EntityType, Framework};
use clap::Subcommand;

use super::Group;
use crate::{
    access, apply, assets, console,
    output::Output,
    session::Session,
    top,
    workloads::{self, flags, kinds},
};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ResearcherCommand {
    /// Sign in to a cluster
    Login(access::login::Login),
    /// End your session
    Logout,
    /// Show who you are signed in as, and your roles
    Whoami,
    /// Open the web console in a browser, already signed in
    Console(console::Console),
    /// Submit and manage training jobs: single pods, sweeps and distributed gangs
    #[command(after_help = "Example:\n  \
            allot training submit first -g 1 --upload . --wait -- python3 train.py")]
    Training(Group<kinds::TrainingVerb>),
    /// A shorthand for `allot training pytorch`
    #[command(hide = true)]
    Pytorch(Group<kinds::GangVerb>),
    /// A shorthand for `allot training mpi`
    #[command(hide = true)]
    Mpi(Group<kinds::GangVerb>),
    /// Submit and manage workspaces: long-running notebooks, editors and shells
    #[command(
        alias = "workspaces",
        after_help = "Example:\n  allot workspace submit lab -g 1 --template jupyter"
    )]
    Workspace(Group<kinds::WorkspaceVerb>),
    /// Serve models at a URL, and manage them
    #[command(after_help = "Example:\n  \
            allot inference submit chat --template vllm -e MODEL=Qwen/Qwen3-0.6B")]
    Inference(Group<kinds::InferenceVerb>),
    /// List and manage workloads of every kind
    #[command(alias = "workloads", after_help = "Example:\n  allot workload list -A")]
    Workload(Group<kinds::WorkloadVerb>),
    /// Copy files into or out of a workload or a volume
    Cp(workloads::Copy),
    /// Show the live use of GPUs, cores and memory
    Top(top::Top),
    /// Create or update the objects that YAML or JSON files describe
    Apply(apply::Apply),
    /// Manage templates: reusable settings for workloads
    #[command(alias = "templates")]
    Template(Group<assets::Verb<flags::AllFlags>>),
    /// Manage environments: a reusable image, command and variables
    #[command(alias = "environments")]
    Environment(Group<assets::Verb<flags::Environment>>),
    /// Manage compute resources: reusable requests for GPUs, cores and memory
    #[command(alias = "compute-resource")]
    Compute(Group<assets::Verb<flags::Resources>>),
    /// Manage data sources: reusable mounts for containers
    #[command(aliases = ["datasource", "data-sources"])]
    DataSource(Group<assets::Verb<flags::Mounts>>),
    /// Manage named volumes, which keep files from one workload to the next
    #[command(aliases = ["pvc", "volumes"])]
    Volume(Group<assets::Verb<assets::VolumeLocation>>),
    /// Manage credentials: secrets that workloads use
    #[command(alias = "credentials")]
    Credential(Group<assets::credentials::Verb>),
    /// Manage config maps: non-secret files and values that workloads use
    #[command(aliases = ["configmap", "config-maps"])]
    ConfigMap(Group<assets::Verb<assets::Values>>),
    /// Manage access keys, with which your programs sign in as you
    #[command(alias = "access-keys")]
    AccessKey(Group<access::keys::Verb>),
    /// Get a bearer token for the REST API or a model's URL
    Auth(Group<access::identity::AuthVerb>),
}

impl ResearcherCommand {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            // These can exit with the status of a program in the workload.
            Self::Training(Group { verb }) => return verb.run(session, output).await,
            Self::Pytorch(Group { verb }) => {
                return verb.run(session, output, Framework::Pytorch).await;
            }
            Self::Mpi(Group { verb }) => return verb.run(session, output, Framework::Mpi).await,
            Self::Workspace(Group { verb }) => return verb.run(session, output).await,
            Self::Inference(Group { verb }) => return verb.run(session, output).await,
            Self::Workload(Group { verb }) => return verb.run(session, output).await,

            Self::Login(login) => login.run(session, output).await?,
            Self::Logout => access::login::logout(output).await?,
            Self::Whoami => access::identity::whoami(output).await?,
            Self::Console(console) => console.run(session, output).await?,
            Self::Cp(copy) => copy.run(session).await?,
            Self::Top(top) => top.run(session, output).await?,
            Self::Apply(apply) => apply.run(session, output).await?,
            Self::Template(Group { verb }) => {
                verb.run(session, output, EntityType::Template).await?
            }
            Self::Environment(Group { verb }) => {
                verb.run(session, output, EntityType::Environment).await?
            }
            Self::Compute(Group { verb }) => {
                verb.run(session, output, EntityType::ComputeResource).await?
            }
            Self::DataSource(Group { verb }) => {
                verb.run(session, output, EntityType::DataSource).await?
            }
            Self::Volume(Group { verb }) => verb.run(session, output, EntityType::Volume).await?,
            Self::Credential(Group { verb }) => verb.run(session, output).await?,
            Self::ConfigMap(Group { verb }) => {
                verb.run(session, output, EntityType::ConfigMap).await?
            }
            Self::AccessKey(Group { verb }) => verb.run(session, output).await?,
            Self::Auth(Group { verb }) => verb.run(output).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
