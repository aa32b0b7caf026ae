//! The command tree. Each noun's verbs and flags stand in its own module.

use allot_bus_schemas::{Word, units};
use clap::{Parser, Subcommand};

use crate::{
    access, apply, assets, bus, clusters,
    deferred::Deferred,
    history, nodes, objects,
    output::Format,
    queues, report, top,
    workloads::{self, flags, kinds},
};

/// A GPU cluster control plane: guaranteed quotas, fair borrowing, and a history that can be replayed.
#[derive(Parser)]
#[command(name = "allot", version, max_term_width = 110, after_help = AFTER_HELP)]
pub struct Arguments {
    #[command(subcommand)]
    pub noun: Noun,

    /// How to print the answer
    #[arg(
        short,
        long,
        global = true,
        value_enum,
        ignore_case = true,
        default_value_t,
        help_heading = "Global options"
    )]
    pub output: Format,

    /// The cluster, if the account has several [default: the one from `allot cluster set`, else `default`]
    #[arg(
        long,
        global = true,
        env = "ALLOT_CLUSTER",
        value_name = "NAME",
        help_heading = "Global options"
    )]
    pub cluster: Option<String>,

    /// Repeat a command whose outcome was unknown, under the id that its error gave. It takes effect at most once
    #[arg(long, global = true, value_name = "UUID", help_heading = "Global options")]
    pub command_id: Option<uuid::Uuid>,
}

const AFTER_HELP: &str =
    "ALLOT_CONFIG names the file with the cluster's address and your credentials. Without it, \
the last `allot login` is used, and else the cluster of `allot up` in its default folder.

Exit status: 0 done, 1 refused or failed, 2 wrong usage, 3 no answer (the outcome is unknown).";

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Noun {
    /// Watch quotas, borrowing and preemption at work on a throwaway cluster
    #[cfg(feature = "server")]
    Demo,
    /// Run a whole cluster on this machine
    #[cfg(feature = "server")]
    Up(crate::up::Up),
    /// Write the keys and the configuration of a cluster on several hosts
    #[cfg(feature = "server")]
    Init(crate::init::Init),
    /// Show the cluster's components and their versions, and the log's position
    Status,
    /// Open the web console, by a link that signs one browser in
    Console(crate::console::Console),
    /// Create or update the objects in a YAML or JSON file
    Apply(apply::Apply),
    /// Turn what another system has saved into manifests
    #[command(subcommand)]
    #[cfg(feature = "server")]
    Import(Deferred<crate::import::Source>),
    /// Collect a support bundle, without secrets
    Diagnostics(crate::diagnostics::Diagnostics),
    /// Submit and manage workspaces: notebooks, editors and shells that stay
    #[command(
        subcommand,
        alias = "workspaces",
        after_help = "Example:\n  allot workspace submit lab -g 1 --template jupyter"
    )]
    Workspace(Deferred<kinds::WorkspaceVerb>),
    /// Submit and manage training workloads: one pod, a sweep, or a framework's gang
    #[command(
        subcommand,
        after_help = "Example:\n  allot training submit first -g 1 --upload . --wait -- python3 train.py"
    )]
    Training(Deferred<kinds::TrainingVerb>),
    #[command(subcommand, hide = true)]
    Pytorch(Deferred<kinds::GangVerb>),
    #[command(subcommand, hide = true)]
    Mpi(Deferred<kinds::GangVerb>),
    /// Serve models behind a URL
    #[command(
        subcommand,
        after_help = "Example:\n  allot inference submit chat --template vllm -e MODEL=Qwen/Qwen3-0.6B"
    )]
    Inference(Deferred<kinds::InferenceVerb>),
    /// Copy files and folders into or out of a running pod, which needs sh and tar
    Cp(workloads::Copy),
    /// Manage workloads of every kind
    #[command(subcommand, alias = "workloads", after_help = "Example:\n  allot workload list -A")]
    Workload(Deferred<kinds::WorkloadVerb>),
    /// Set the defaults and rules of workloads
    #[command(subcommand, alias = "policies")]
    Policy(Deferred<assets::policies::Verb>),
    /// Manage environments: an image, a command and variables
    #[command(subcommand, alias = "environments")]
    Environment(Deferred<assets::Verb<flags::Environment>>),
    /// Manage compute resources: what each pod asks for
    #[command(subcommand, alias = "compute-resource")]
    Compute(Deferred<assets::Verb<flags::Resources>>),
    /// Manage templates: any part of a workload
    #[command(subcommand, alias = "templates")]
    Template(Deferred<assets::Verb<flags::Everything>>),
    /// Manage data sources: what a container mounts
    #[command(subcommand, aliases = ["datasource", "data-sources"])]
    DataSource(Deferred<assets::Verb<flags::Mounts>>),
    /// Manage secrets for workloads
    #[command(subcommand, alias = "credentials")]
    Credential(Deferred<assets::credentials::Verb>),
    /// Manage files and values for workloads that are no secret
    #[command(subcommand, aliases = ["configmap", "config-maps"])]
    ConfigMap(Deferred<assets::Verb<assets::Values>>),
    /// Manage named volumes
    #[command(subcommand, aliases = ["pvc", "volumes"])]
    Volume(Deferred<assets::Verb<assets::Location>>),
    /// Manage projects and their quotas
    #[command(subcommand, alias = "projects")]
    Project(Deferred<queues::ProjectVerb>),
    /// Manage departments and their quotas
    #[command(subcommand, alias = "departments")]
    Department(Deferred<queues::DepartmentVerb>),
    /// Manage nodes
    #[command(subcommand, alias = "nodes")]
    Node(Deferred<nodes::Verb>),
    /// Show and delete node pools; `apply` creates them
    #[command(subcommand, alias = "node-pool")]
    Nodepool(Deferred<objects::Verb>),
    /// Show and delete network topologies; `apply` creates them
    #[command(subcommand)]
    Topology(Deferred<objects::Verb>),
    /// Show and delete join tokens; `node join-token` creates them
    #[command(subcommand)]
    JoinToken(Deferred<objects::Verb>),
    /// Manage the account's clusters, and choose one
    #[command(subcommand, alias = "clusters")]
    Cluster(Deferred<clusters::Verb>),
    /// Sign in
    Login(access::login::Login),
    /// End this session
    Logout,
    /// Show who you are, and your roles
    Whoami,
    /// Get a bearer token
    #[command(subcommand)]
    Auth(Deferred<access::login::AuthVerb>),
    /// Manage users
    #[command(subcommand, alias = "users")]
    User(Deferred<access::subjects::UserVerb>),
    /// Manage service accounts
    #[command(subcommand, alias = "service-accounts")]
    ServiceAccount(Deferred<access::subjects::ServiceAccountVerb>),
    /// Manage personal access keys
    #[command(subcommand, alias = "access-keys")]
    AccessKey(Deferred<access::keys::Verb>),
    /// Show roles, and manage custom ones
    #[command(subcommand, alias = "roles")]
    Role(Deferred<access::roles::Verb>),
    /// Give roles, and take them away
    #[command(subcommand, alias = "access-rules")]
    AccessRule(Deferred<access::rules::Verb>),
    /// Ask who may do what, now or at any moment
    #[command(subcommand)]
    Access(Deferred<access::check::Verb>),
    /// Manage single sign-on; `apply` creates the provider
    #[command(subcommand)]
    IdentityProvider(Deferred<access::provider::Verb>),
    /// Show and change the account's settings
    #[command(subcommand)]
    Settings(Deferred<access::settings::Verb>),
    /// Show what happened, who caused it, and why
    History(history::History),
    /// Show how much GPUs, cores and memory are used, live
    Top(top::Top),
    /// Report who has used what
    #[command(subcommand)]
    Report(Deferred<report::Report>),
    /// Manage where notifications go
    #[command(subcommand, aliases = ["channels", "notification"])]
    Channel(Deferred<assets::channels::Verb>),
    /// Show what changed between two positions or times
    Diff(history::Diff),
    /// Rebuild the state from the first commit, checking the hash chain
    Replay(history::Replay),
    /// Copy the log and its uploads into a folder while the cluster runs, or check such a folder
    #[cfg(feature = "server")]
    Backup(crate::backup::Backup),
    /// Fill an empty log from a backup
    #[cfg(feature = "server")]
    Restore(crate::backup::Restore),
    /// Let the log take newer kinds of event, once every service is upgraded
    #[command(subcommand)]
    LogVersion(Deferred<crate::log_version::Verb>),
    /// Run the scheduler on a scenario, or rerun this cluster's history under other rules
    #[cfg(feature = "server")]
    Simulate(crate::simulate::Simulate),
    /// Load a throwaway cluster of hollow nodes, and measure it
    #[cfg(feature = "server")]
    Bench(crate::bench::Bench),
    /// Print the script by which a shell completes commands and flags
    #[command(after_help = "Example:\n  source <(allot completion bash)")]
    Completion { shell: clap_complete::Shell },
    /// Connect other programs to the bus
    #[command(subcommand)]
    Bus(Deferred<bus::Verb>),
    #[command(flatten)]
    #[cfg(feature = "server")]
    Service(crate::services::Service),
}

pub fn word<W: Word>(text: &str) -> Result<W, String> {
    W::from_word(text)
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or_else(|| "write it as KEY=VALUE".into())
}

/// A duration with its unit, such as `2m`.
pub fn seconds(text: &str) -> Result<u32, String> {
    units::parse_seconds(text).map_err(|refusal| refusal.message)
}

/// For a flag whose name ends in `-seconds`, so that a plain number is no guess. It takes a duration too.
pub fn seconds_or_duration(text: &str) -> Result<u32, String> {
    text.parse().or_else(|_| seconds(text))
}

/// Like [`seconds`], but not zero, which on the bus would mean the default.
pub fn lifetime(text: &str) -> Result<u32, String> {
    Some(seconds(text)?).filter(|seconds| *seconds > 0).ok_or_else(|| "give at least 1s".into())
}
