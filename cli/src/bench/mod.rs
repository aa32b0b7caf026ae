//! `allot bench`: puts a throwaway cluster of hollow nodes under load, and measures it. A hollow
//! node is simulated, and starts no processes.
//!
//! The default load is the [`busy`] site. The [`uniform`] load has many equal jobs instead. Both
//! are divided into stages, and each stage gives one row of figures.

mod busy;
mod lists;
mod stage;
mod uniform;

use std::path::PathBuf;

use allot_deploy::local::{Layout, LocalCluster, Nodes, Setup};
use allot_simulator::BusySite;
use anyhow::Context;
use clap::Args;
use stage::Stage;

use crate::{
    backup::RestoreFirst,
    output::{self, Output},
    server_parsers::replicas,
    signals::stop_signal,
    up,
};

/// Changing this makes the results incomparable with published ones.
const ACTIONS_PER_COMMAND: usize = 200;

#[derive(Args)]
#[command(
    after_help = "The bus, the services, authorization and fsync are real. Only the nodes are \
        simulated: they report pods as running without starting them.

The default load is a busy site: a project for every three nodes, jobs that all differ, fractions, \
        gangs that need a rack, and demand for 2.5 times the GPUs.

Examples:
  allot bench --nodes 1000
  allot bench --nodes 1000 --workloads 10000"
)]
pub struct Bench {
    /// The number of simulated nodes. Each has 8 GPUs
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: u32,
    /// The number of NATS servers, and of instances of each service [default: 1]
    #[arg(long, value_name = "1|3|5", value_parser = replicas)]
    replicas: Option<usize>,
    /// Put the cluster in this folder, to measure that folder's disk [default: the folder for
    /// temporary files]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten, next_help_heading = "The busy site")]
    busy: busy::Flags,
    #[command(flatten, next_help_heading = "Equal jobs, in place of the busy site")]
    uniform: uniform::Flags,
}

impl Bench {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let stop = stop_signal()?;
        let parent = self.dir.clone().unwrap_or_else(std::env::temp_dir);
        let folder = tempfile::Builder::new().prefix("allot-bench-").tempdir_in(&parent);
        let folder = folder.with_context(|| {
            format!("cannot write in {}; choose another --dir", parent.display())
        })?;
        let gpus = BusySite::GPUS_PER_NODE;
        let nodes = Nodes::Simulated { count: self.nodes, gpus, hollow: true };
        let layout = Layout::at(folder.path())?;
        let mut setup = Setup::prepare(&layout, 0, self.replicas, |_| Ok(nodes))?;
        setup.hollow_nodes_send_samples = !self.uniform.are_given();
        let mut cluster = LocalCluster::new(setup);
        output::note(&format!("starting {nodes}"));
        let outcome = tokio::select! {
            stages = self.run_stages(&mut cluster, nodes) => stages,
            () = stop => Err(anyhow::anyhow!("interrupted")),
        };
        // Hollow nodes have no processes to stop.
        cluster.stop_but_leave_workloads().await;
        output.list(&outcome?)
    }

    async fn run_stages(
        &self,
        cluster: &mut LocalCluster,
        nodes: Nodes,
    ) -> anyhow::Result<Vec<Stage>> {
        let (session, _) = up::start(cluster, &RestoreFirst::default()).await?;
        if self.uniform.are_given() {
            return self.uniform.run(session, self.nodes).await;
        }
        self.busy.run(&session, &nodes.names(), &cluster.layout().admin_config()).await
    }
}
