//! `allot up`: a whole cluster on one machine.

mod cluster;
mod layout;
pub mod nats_server;
mod setup;
mod supervisor;

use std::path::PathBuf;

use clap::Args;
pub(crate) use cluster::LocalCluster;
pub(crate) use setup::{Nodes, Setup};

pub use self::layout::Layout;
use crate::{
    deployment::replicas,
    output::{self, Output},
    session::Session,
    signals::stop_signal,
};

const DEFAULT_PORT: u16 = 8470;
const DEFAULT_SIMULATION: Nodes = Nodes::Simulated { count: 2, gpus: 4, hollow: false };

/// Each agent that starts real processes is a process itself.
const MAX_REAL_NODES: u32 = 256;

#[derive(Args)]
#[command(
    after_help = "The workloads of the user `admin` run as you. Other users' run under their own ids if you are root, \
and are refused if you are not.

Example:
  allot up --nodes 2 --gpus 4"
)]
pub(crate) struct Up {
    /// Where the cluster keeps everything [default: ~/.local/share/allot]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The gateway's port on loopback. With 0 a free one is picked, and kept for next time
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Simulate this many nodes, instead of using this machine's GPUs
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: Option<u32>,
    /// The GPUs of each simulated node [default: 8]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(..=256))]
    gpus: Option<u32>,
    /// The simulated nodes share one process, report every pod as running and start nothing: for load tests
    #[arg(long)]
    hollow: bool,
    /// Run this many NATS servers, and of each service, to see a cluster survive their loss [default: as last time, else 1]
    #[arg(long, value_name = "1|3|5", value_parser = replicas)]
    replicas: Option<usize>,
    /// Run these users' workloads as you too. They can then read your files, and every key of the cluster
    #[arg(long, value_name = "USERS", value_delimiter = ',', value_parser = user_name)]
    trust: Vec<String>,
    /// Make the user `admin` a system administrator again, with the key in DIR/admin.json
    #[arg(long)]
    restore_admin: bool,
    /// Seal secrets with a new key from now on, and seal those that are live again
    #[arg(long)]
    rotate_sealing_key: bool,
    #[command(flatten)]
    restore: crate::backup::RestoreFirst,
}

impl Up {
    pub(crate) async fn run(self, output: Output) -> anyhow::Result<()> {
        let stop = stop_signal()?;
        let layout =
            self.dir.as_deref().map_or_else(|| Ok(Layout::default_folder()), Layout::at)?;
        let mut setup = Setup::prepare(&layout, self.port, self.replicas, |last| self.nodes(last))?;
        if self.rotate_sealing_key {
            setup.rotate_sealing_key()?;
        }
        let mut cluster = LocalCluster::new(setup);
        cluster.restore_admin = self.restore_admin;
        cluster.restore = self.restore.clone();
        cluster.trusted_users.extend(self.trust.iter().cloned());
        let outcome = tokio::select! {
            failed = self.serve(&mut cluster, &layout, output) => failed,
            () = stop => Ok(()),
        };
        if outcome.is_ok() {
            output::note("stopping workloads and services; interrupt again to leave at once");
        }
        let impatient = stop_signal()?;
        tokio::select! {
            // If it never came up, the workloads that an earlier start left running are none of its business.
            () = cluster.stop(outcome.is_ok()) => {}
            () = impatient => {}
        }
        outcome
    }

    async fn serve(
        &self,
        cluster: &mut LocalCluster,
        layout: &Layout,
        output: Output,
    ) -> anyhow::Result<()> {
        let (session, status) = cluster.start().await?;
        // A login comes before the default folder.
        if self.dir.is_some() || Session::login_path().exists() {
            let path = layout.admin_config().display().to_string();
            output::note(&format!(
                "to use this cluster: export ALLOT_CONFIG={}",
                shlex::try_quote(&path)?
            ));
        }
        // The cluster is of use all the same if `admin` has been shut out.
        if let Ok(link) = crate::console::link(&session, status.url()).await {
            output::note(&format!("to sign in to the console, once: {link}"));
        }
        output.one(&status, || format!("ready at {} with {}", status.url(), cluster.nodes()))?;
        std::future::pending().await
    }

    /// `last` is what this folder's cluster had last time.
    fn nodes(&self, last: Option<Nodes>) -> anyhow::Result<Nodes> {
        if self.nodes.is_some() || self.gpus.is_some() || self.hollow {
            let count = self.nodes.unwrap_or(1);
            anyhow::ensure!(
                self.hollow || count <= MAX_REAL_NODES,
                "over {MAX_REAL_NODES} nodes need --hollow; add it, or ask for fewer"
            );
            return Ok(Nodes::Simulated {
                count,
                gpus: self.gpus.unwrap_or(8),
                hollow: self.hollow,
            });
        }
        if allot_node_agent::has_gpus()? {
            return Ok(Nodes::ThisMachine);
        }
        output::note("this machine has no NVIDIA GPU, so the nodes are simulated");
        Ok(last.filter(|last| *last != Nodes::ThisMachine).unwrap_or(DEFAULT_SIMULATION))
    }
}

fn user_name(text: &str) -> Result<String, allot_bus_schemas::Refusal> {
    let name = text.trim().to_lowercase();
    allot_domain::check_user_name(&name)?;
    Ok(name)
}
