//! The things that can happen to a simulated cluster.

use allot_bus_schemas::{Action, Inventory};
use allot_domain::Time;

#[derive(Clone)]
pub struct Step {
    /// When the step happens, in milliseconds from the start of the simulation.
    pub at: Time,
    pub change: Change,
    /// The line of the user's file that defines the step. Steps that are replayed from a log have
    /// none.
    pub line: Option<u32>,
}

#[derive(Clone)]
pub enum Change {
    /// The administrator sends an action.
    Act {
        action: Action,
        /// If the action submits a workload, how long each of its pods needs to run. The last value
        /// also applies to any further pods. With no values, the workload runs forever.
        run_times: Vec<Time>,
    },
    /// A node is added, or an existing node reports different hardware.
    NodeJoins(String, Inventory),
    /// A node is lost, and its pods with it.
    NodeDown(String),
    /// A node stops answering, but its pods keep running.
    NodeSilent(String),
    NodeUp(String),
}

impl Change {
    /// Wraps an action that has no run times.
    pub fn act(action: impl Into<Action>) -> Self {
        Self::Act { action: action.into(), run_times: Vec::new() }
    }
}
