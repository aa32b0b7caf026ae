//! The command tree. Each noun's verbs and flags stand in its own module.

use allot_bus_schemas::{Word, units};
use clap::{Parser, Subcommand};

use crate::{apply, bus, history, nodes, objects, output::Format, queues, services, simulate, up, workloads};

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

    /// Repeat a command whose outcome was unknown, under the id that its error gave. It takes effect at most once
    #[arg(long, global = true, value_name = "UUID", help_heading = "Global options")]
    pub command_id: Option<uuid::Uuid>,
}

const AFTER_HELP: &str = "ALLOT_CONFIG names the file with the cluster's address and your credentials. Without it, \
the cluster of `allot up` in its default folder is used.

Exit status: 0 done, 1 refused or failed, 2 wrong usage, 3 no answer (the outcome is unknown).";

#[derive(Subcommand)]
pub enum Noun {
    /// Watch quotas, borrowing and preemption at work on a throwaway cluster
    Demo,
    /// Run a whole cluster on this machine
    Up(up::Up),
    /// Show the cluster's components, and the log's position
    Status,
    /// Create or update the objects in a YAML or JSON file
    Apply(apply::Apply),
    /// Submit and manage training workloads
    #[command(subcommand)]
    Training(workloads::TrainingVerb),
    /// Manage workloads of every kind
    #[command(subcommand, alias = "workloads")]
    Workload(workloads::Verb),
    /// Manage projects and their quotas
    #[command(subcommand, alias = "projects")]
    Project(queues::ProjectVerb),
    /// Manage departments and their quotas
    #[command(subcommand, alias = "departments")]
    Department(queues::DepartmentVerb),
    /// Manage nodes
    #[command(subcommand, alias = "nodes")]
    Node(nodes::Verb),
    /// Show and delete node pools; `apply` creates them
    #[command(subcommand, alias = "node-pool")]
    Nodepool(objects::Verb),
    /// Show and delete network topologies; `apply` creates them
    #[command(subcommand)]
    Topology(objects::Verb),
    /// Show the cluster's settings; `apply` changes them
    #[command(subcommand)]
    Cluster(objects::ReadVerb),
    /// Show what happened, who caused it, and why
    History(history::History),
    /// Show what changed between two positions or times
    Diff(history::Diff),
    /// Rebuild the state from the first commit, checking the hash chain
    Replay(history::Replay),
    /// Run the scheduler on a scenario, or rerun this cluster's history under other rules
    Simulate(simulate::Simulate),
    /// Connect other programs to the bus
    #[command(subcommand)]
    Bus(bus::Verb),
    #[command(flatten)]
    Service(services::Service),
}

pub fn word<W: Word>(text: &str) -> Result<W, String> {
    W::from_word(text)
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or_else(|| "write it as KEY=VALUE".into())
}

/// A duration such as `2m`, or a plain number of seconds.
pub fn seconds(text: &str) -> Result<u32, String> {
    let parsed =
        text.parse().or_else(|_| units::parse_duration(text).map(|time| (time.unsigned_abs().div_ceil(1000)) as u32));
    parsed.map_err(|refusal| refusal.message)
}
