//! The commands for people who run workloads.

use std::process::ExitCode;

use allot_bus_schemas::{EntityType, Framework};
use clap::Subcommand;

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
    #[command(
        subcommand,
        after_help = "Example:\n  \
            allot training submit first -g 1 --upload . --wait -- python3 train.py"
    )]
    Training(kinds::TrainingVerb),
    /// A shorthand for `allot training pytorch`
    #[command(subcommand, hide = true)]
    Pytorch(kinds::GangVerb),
    /// A shorthand for `allot training mpi`
    #[command(subcommand, hide = true)]
    Mpi(kinds::GangVerb),
    /// Submit and manage workspaces: long-running notebooks, editors and shells
    #[command(
        subcommand,
        alias = "workspaces",
        after_help = "Example:\n  allot workspace submit lab -g 1 --template jupyter"
    )]
    Workspace(kinds::WorkspaceVerb),
    /// Serve models at a URL, and manage them
    #[command(
        subcommand,
        after_help = "Example:\n  \
            allot inference submit chat --template vllm -e MODEL=Qwen/Qwen3-0.6B"
    )]
    Inference(kinds::InferenceVerb),
    /// List and manage workloads of every kind
    #[command(subcommand, alias = "workloads", after_help = "Example:\n  allot workload list -A")]
    Workload(kinds::WorkloadVerb),
    /// Copy files into or out of a workload or a volume
    Cp(workloads::Copy),
    /// Show the live use of GPUs, cores and memory
    Top(top::Top),
    /// Create or update the objects that YAML or JSON files describe
    Apply(apply::Apply),
    /// Manage templates: reusable settings for workloads
    #[command(subcommand, alias = "templates")]
    Template(assets::Verb<flags::AllFlags>),
    /// Manage environments: a reusable image, command and variables
    #[command(subcommand, alias = "environments")]
    Environment(assets::Verb<flags::Environment>),
    /// Manage compute resources: reusable requests for GPUs, cores and memory
    #[command(subcommand, alias = "compute-resource")]
    Compute(assets::Verb<flags::Resources>),
    /// Manage data sources: reusable mounts for containers
    #[command(subcommand, aliases = ["datasource", "data-sources"])]
    DataSource(assets::Verb<flags::Mounts>),
    /// Manage named volumes, which keep files from one workload to the next
    #[command(subcommand, aliases = ["pvc", "volumes"])]
    Volume(assets::Verb<assets::VolumeLocation>),
    /// Manage credentials: secrets that workloads use
    #[command(subcommand, alias = "credentials")]
    Credential(assets::credentials::Verb),
    /// Manage config maps: files and values for workloads that are not secret
    #[command(subcommand, aliases = ["configmap", "config-maps"])]
    ConfigMap(assets::Verb<assets::Values>),
    /// Manage access keys, with which your programs sign in as you
    #[command(subcommand, alias = "access-keys")]
    AccessKey(access::keys::Verb),
    /// Get a bearer token for the REST API or a model's URL
    #[command(subcommand)]
    Auth(access::identity::AuthVerb),
}

impl ResearcherCommand {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            // These can exit with the status of a program in the workload.
            Self::Training(verb) => return verb.run(session, output).await,
            Self::Pytorch(verb) => return verb.run(session, output, Framework::Pytorch).await,
            Self::Mpi(verb) => return verb.run(session, output, Framework::Mpi).await,
            Self::Workspace(verb) => return verb.run(session, output).await,
            Self::Inference(verb) => return verb.run(session, output).await,
            Self::Workload(verb) => return verb.run(session, output).await,

            Self::Login(login) => login.run(session, output).await?,
            Self::Logout => access::login::logout(output).await?,
            Self::Whoami => access::identity::whoami(output).await?,
            Self::Console(console) => console.run(session, output).await?,
            Self::Cp(copy) => copy.run(session).await?,
            Self::Top(top) => top.run(session, output).await?,
            Self::Apply(apply) => apply.run(session, output).await?,
            Self::Template(verb) => verb.run(session, output, EntityType::Template).await?,
            Self::Environment(verb) => verb.run(session, output, EntityType::Environment).await?,
            Self::Compute(verb) => verb.run(session, output, EntityType::ComputeResource).await?,
            Self::DataSource(verb) => verb.run(session, output, EntityType::DataSource).await?,
            Self::Volume(verb) => verb.run(session, output, EntityType::Volume).await?,
            Self::Credential(verb) => verb.run(session, output).await?,
            Self::ConfigMap(verb) => verb.run(session, output, EntityType::ConfigMap).await?,
            Self::AccessKey(verb) => verb.run(session, output).await?,
            Self::Auth(verb) => verb.run(output).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
