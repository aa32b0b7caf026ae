//! `allot up`: runs a whole cluster on one machine, until it is interrupted.

use std::path::PathBuf;

use allot_bus_schemas::{Refusal, Status};
use allot_deploy::local::{Layout, LocalCluster, Nodes, Setup};
use clap::Args;

use crate::{
    backup::{KnownLog, LogStart, RestoreFirst},
    console,
    output::{self, Output},
    server_parsers::replicas,
    session::Session,
    signals::stop_signal,
};

const DEFAULT_PORT: u16 = 8470;
const DEFAULT_GPUS_PER_NODE: u32 = 8;

/// The nodes that a machine without GPUs gets, when no flag says otherwise.
const DEFAULT_SIMULATION: Nodes = Nodes::Simulated { count: 2, gpus: 4, hollow: false };

/// Each node has an agent process of its own, which limits how many fit on one machine. Hollow
/// nodes, which start no pods, share one process and are exempt.
const MAX_REAL_NODES: u32 = 256;

#[derive(Args)]
#[command(
    after_help = "The workloads of the user `admin` run under your Unix account. Other users' \
        workloads run under their own ids if you are root, and are refused if you are not.

Example:
  allot up --nodes 2 --gpus 4"
)]
pub struct Up {
    /// The folder for the cluster's keys, log and files [default: ~/.local/share/allot]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The gateway's port on loopback. With 0, a free port is picked and is reused next time
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Simulate this many nodes, instead of using this machine's GPUs
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: Option<u32>,
    /// The number of GPUs in each simulated node [default: 8]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(..=256))]
    gpus: Option<u32>,
    /// Make the simulated nodes hollow, for load tests. They share one process, and report every
    /// pod as running without starting it
    #[arg(long)]
    hollow: bool,
    /// Run this many NATS servers and this many instances of each service, to see how a cluster
    /// survives losing one [default: as last time, or else 1]
    #[arg(long, value_name = "1|3|5", value_parser = replicas)]
    replicas: Option<usize>,
    /// Also run these users' workloads under your Unix account. They can then read your files,
    /// including every key of the cluster. Separate names with commas
    #[arg(long, value_name = "USERS", value_delimiter = ',', value_parser = user_name)]
    trust: Vec<String>,
    /// Make the user `admin` a system administrator again, with the key in DIR/admin.json
    #[arg(long)]
    restore_admin: bool,
    /// Generate a new key for encrypting secrets, and encrypt the secrets that are in use with it
    #[arg(long)]
    rotate_sealing_key: bool,
    #[command(flatten)]
    restore: RestoreFirst,
}

/// Starts a cluster, and returns its administrator's session once every node is ready. The caller
/// must stop the cluster even if this fails.
pub async fn start(
    cluster: &mut LocalCluster,
    restore: &RestoreFirst,
) -> anyhow::Result<(Session, Status)> {
    cluster.start_bus().await?;
    // Before any service writes to the log, restore it if asked, and check that it has lost
    // nothing.
    let known_log = KnownLog { heads: cluster.remembered_heads(), had_a_log: cluster.had_a_log() };
    let control_config = cluster.layout().config("control.json");
    if restore.run(&control_config, cluster.restore_admin, known_log).await? == LogStart::Fresh {
        cluster.forget_log();
    }
    let (client, status) = cluster.start_services().await?;
    Ok((Session::with_client(client), status))
}

impl Up {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let stop = stop_signal()?;
        let layout = match &self.dir {
            Some(folder) => Layout::at(folder)?,
            None => Layout::default_folder(),
        };
        let mut setup = Setup::prepare(&layout, self.port, self.replicas, |previous| {
            self.choose_nodes(previous)
        })?;
        if self.rotate_sealing_key {
            setup.rotate_sealing_key()?;
        }
        let mut cluster = LocalCluster::new(setup);
        cluster.restore_admin = self.restore_admin;
        cluster.trusted_users.extend(self.trust.iter().cloned());
        let outcome = tokio::select! {
            failed = self.serve(&mut cluster, output) => failed,
            () = stop => Ok(()),
        };

        let second_interrupt = stop_signal()?;
        let stopping = async {
            if outcome.is_ok() {
                output::note("stopping workloads and services; interrupt again to leave at once");
                cluster.stop().await;
            } else {
                // A start that failed must not kill the workloads that an earlier one left running.
                cluster.stop_but_leave_workloads().await;
            }
        };
        tokio::select! {
            () = stopping => {}
            () = second_interrupt => {}
        }
        outcome
    }

    /// Starts the cluster and tells the user how to reach it. It returns only if that fails.
    async fn serve(&self, cluster: &mut LocalCluster, output: Output) -> anyhow::Result<()> {
        let (session, status) = start(cluster, &self.restore).await?;
        // Commands find this cluster unaided only if it is in the default folder and there is no
        // saved login, which would take precedence.
        if self.dir.is_some() || Session::login_path().exists() {
            let path = cluster.layout().admin_config().display().to_string();
            let path = shlex::try_quote(&path)?;
            output::note(&format!("to use this cluster: export ALLOT_CONFIG={path}"));
        }
        // The link fails if `admin` has been locked out, but other users can still use the cluster.
        if let Ok(link) = console::sign_in_link(&session, status.url()).await {
            output::note(&format!("to sign in to the console, once: {link}"));
        }
        output.one(&status, || format!("ready at {} with {}", status.url(), cluster.nodes()))?;
        std::future::pending().await
    }

    fn choose_nodes(&self, previous: Option<Nodes>) -> anyhow::Result<Nodes> {
        if self.nodes.is_some() || self.gpus.is_some() || self.hollow {
            let count = self.nodes.unwrap_or(1);
            anyhow::ensure!(
                self.hollow || count <= MAX_REAL_NODES,
                "over {MAX_REAL_NODES} nodes need --hollow; add it, or ask for fewer"
            );
            let gpus = self.gpus.unwrap_or(DEFAULT_GPUS_PER_NODE);
            return Ok(Nodes::Simulated { count, gpus, hollow: self.hollow });
        }
        if allot_node_agent::has_gpus()? {
            return Ok(Nodes::ThisMachine);
        }
        output::note("this machine has no NVIDIA GPU, so the nodes are simulated");
        match previous {
            Some(simulated @ Nodes::Simulated { .. }) => Ok(simulated),
            _ => Ok(DEFAULT_SIMULATION),
        }
    }
}

fn user_name(text: &str) -> Result<String, Refusal> {
    let name = text.trim().to_lowercase();
    allot_domain::check_user_name(&name)?;
    Ok(name)
}
