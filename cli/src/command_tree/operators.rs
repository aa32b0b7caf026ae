//! The commands for people who install and run a cluster. The long-running services are in
//! `crate::services`.

use std::process::ExitCode;

use allot_bus_schemas::{JoinTokenView, NodePoolView, TopologyView, action::Kind};
use clap::Subcommand;

use super::Group;
use crate::{
    bus, diagnostics, history, log_version, nodes, objects, output::Output, session::Session,
    status,
};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum OperatorCommand {
    /// Watch quotas, borrowing and preemption at work on a throwaway cluster
    #[cfg(feature = "server")]
    Demo,
    /// Run a whole cluster on this machine
    #[cfg(feature = "server")]
    Up(crate::up::Up),
    /// Write the keys and configuration for a cluster on several hosts
    #[cfg(feature = "server")]
    Init(Box<crate::init::Init>),
    /// Show the cluster's components, their versions, and the log's position
    Status,
    /// Add, inspect, cordon, drain and label nodes
    #[command(alias = "nodes")]
    Node(Group<nodes::Verb>),
    /// Show and delete node pools. `allot apply` creates them
    #[command(alias = "node-pool")]
    Nodepool(Group<objects::Verb>),
    /// Show and delete network topologies. `allot apply` creates them
    Topology(Group<objects::Verb>),
    /// Show and delete join tokens. `allot node join-token` creates them
    JoinToken(Group<objects::Verb>),
    /// Back up the log and the uploads of a running cluster, or verify a backup
    #[cfg(feature = "server")]
    Backup(crate::backup::Backup),
    /// Restore a backup into an empty log
    #[cfg(feature = "server")]
    Restore(crate::backup::Restore),
    /// Verify the log by rebuilding the state from its first commit
    Replay(history::Replay),
    /// Raise the log's format version, after every service has been upgraded
    LogVersion(Group<log_version::Verb>),
    /// Collect a support bundle that contains no secrets
    Diagnostics(diagnostics::Diagnostics),
    /// Get NATS credentials for another program, or find a nats-server
    Bus(Group<bus::Verb>),
    /// Measure a throwaway cluster under load
    #[cfg(feature = "server")]
    Bench(crate::bench::Bench),
}

impl OperatorCommand {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            #[cfg(feature = "server")]
            Self::Demo => crate::demo::run(output).await?,
            #[cfg(feature = "server")]
            Self::Up(up) => up.run(output).await?,
            #[cfg(feature = "server")]
            Self::Init(init) => init.run(output)?,
            Self::Status => status::run(session, output).await?,
            Self::Node(Group { verb }) => verb.run(session, output).await?,
            Self::Nodepool(Group { verb }) => {
                verb.run::<NodePoolView>(session, output, Kind::DeleteNodePool).await?
            }
            Self::Topology(Group { verb }) => {
                verb.run::<TopologyView>(session, output, Kind::DeleteTopology).await?
            }
            Self::JoinToken(Group { verb }) => {
                verb.run::<JoinTokenView>(session, output, Kind::DeleteJoinToken).await?
            }
            #[cfg(feature = "server")]
            Self::Backup(backup) => backup.run(output).await?,
            #[cfg(feature = "server")]
            Self::Restore(restore) => restore.run(output).await?,
            Self::Replay(replay) => return replay.run(session, output).await,
            Self::LogVersion(Group { verb }) => verb.run(session, output).await?,
            Self::Diagnostics(diagnostics) => diagnostics.run(session, output).await?,
            Self::Bus(Group { verb }) => verb.run(session, output).await?,
            #[cfg(feature = "server")]
            Self::Bench(bench) => bench.run(output).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
