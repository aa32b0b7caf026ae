//! `allot simulate`: runs the simulator on a scenario or on the cluster's history, and prints the
//! results.

mod from_history;
mod progress;
mod report;

use std::path::PathBuf;

use allot_bus_schemas::Moment;
use allot_simulator::Scenario;
use clap::Args;

use crate::{input, moments, output::Output, session::Session};

#[derive(Args)]
#[command(after_help = "Examples:\n  allot simulate scenario.yaml\n  \
        allot simulate --from-history --since 7d --with changes.yaml")]
pub struct Simulate {
    /// The scenario file to run. Use `-` for standard input
    #[arg(
        required_unless_present = "from_history",
        conflicts_with_all = ["from_history", "since", "with"]
    )]
    file: Option<PathBuf>,
    /// Rerun this cluster's workloads, with the arrival times and run times from its history
    #[arg(long)]
    from_history: bool,
    /// Start from the cluster's state at this log position or time, such as 7d for a week ago
    /// [default: the beginning]
    #[arg(
        long,
        value_name = moments::VALUE_NAME,
        value_parser = moments::parse,
        requires = "from_history"
    )]
    since: Option<Moment>,
    /// A file with the quotas, pools or nodes to try instead of the recorded ones
    #[arg(long, value_name = "FILE", requires = "from_history")]
    with: Option<PathBuf>,
}

impl Simulate {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Some(path) = self.file else {
            return from_history::run(session, self.since, self.with.as_deref(), output).await;
        };
        let (source, file_name) = input::open(&path)?;
        let scenario = Scenario::read(source).map_err(|problem| problem.in_file(&file_name))?;
        let mut simulation = progress::play(scenario, &file_name)?;
        report::print(&mut simulation, output)
    }
}
