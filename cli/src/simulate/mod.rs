//! `allot simulate`: the real rules and the real scheduler, on a virtual clock and with no server.

mod cluster;
mod from_history;
mod recording;
mod report;
mod runs;
mod scenario;

use std::path::PathBuf;

use allot_bus_schemas::Moment;
use clap::Args;
pub use cluster::{Refused, Simulation};
use indicatif::{ProgressBar, ProgressStyle};
pub use report::Summary;
pub use scenario::{Change, Scenario, Step};

use crate::{apply::open, moments, output::Output, session::Session};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  allot simulate scenario.yaml\n  allot simulate --from-history --since 7d --with changes.yaml"
)]
pub(crate) struct Simulate {
    /// A scenario, or - for standard input
    #[arg(required_unless_present = "from_history", conflicts_with_all = ["from_history", "since", "with"])]
    file: Option<PathBuf>,
    /// Rerun the arrivals and run times that this cluster has recorded
    #[arg(long)]
    from_history: bool,
    /// Start from the cluster as it was at this position or time [default: the beginning]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse, requires = "from_history")]
    since: Option<Moment>,
    /// The quotas, pools or nodes to try instead of the recorded ones
    #[arg(long, value_name = "FILE", requires = "from_history")]
    with: Option<PathBuf>,
}

impl Simulate {
    pub(crate) async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Some(file) = self.file else {
            return from_history::run(session, self.since, self.with.as_deref(), output).await;
        };
        let (source, name) = open(&file)?;
        let scenario = Scenario::read(source).map_err(|problem| problem.in_file(&name))?;
        let mut simulation = play(scenario, &name)?;
        report::print(&mut simulation, output)
    }
}

/// The bar shows only on a terminal.
fn play(scenario: Scenario, file: &str) -> anyhow::Result<Simulation> {
    let style = ProgressStyle::with_template(
        "simulating {wide_bar} {human_pos} of {human_len} steps, {eta} left",
    )?;
    let bar = ProgressBar::new(scenario.steps.len() as u64).with_style(style);
    let outcome =
        Simulation::play(scenario, |simulation, _| bar.set_position(simulation.steps_taken as u64));
    bar.finish_and_clear();
    Ok(outcome.map_err(|problem| problem.in_file(file))?)
}
