//! Shows a simulation's progress.

use allot_simulator::{Scenario, Simulation};
use indicatif::{ProgressBar, ProgressStyle};

/// Plays a scenario with a progress bar, which is drawn only on a terminal. Errors point into the
/// file `file_name`.
pub fn play(scenario: Scenario, file_name: &str) -> anyhow::Result<Simulation> {
    let template = "simulating {wide_bar} {human_pos} of {human_len} steps, {eta} left";
    let style = ProgressStyle::with_template(template)?;
    let bar = ProgressBar::new(scenario.steps.len() as u64).with_style(style);
    let outcome =
        Simulation::play(scenario, |simulation, _| bar.set_position(simulation.steps_taken as u64));
    bar.finish_and_clear();
    Ok(outcome.map_err(|problem| problem.in_file(file_name))?)
}
