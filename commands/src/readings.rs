//! What a control service measures of itself.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use allot_bus_schemas::{
    Reading,
    readings::{LEADER, Timings},
};

#[derive(Default)]
pub struct Meters {
    pub is_leader: AtomicBool,
    pub waiting_commands: AtomicUsize,
    pub passes: Timings,
    pub commits: Timings,
}

impl Meters {
    pub fn read(&self) -> Vec<Reading> {
        let is_leader = self.is_leader.load(Relaxed);
        let waiting = if is_leader { self.waiting_commands.load(Relaxed) } else { 0 };
        vec![
            Reading::gauge(LEADER, "Whether it writes the log", &[], u8::from(is_leader).into()),
            Reading::gauge("command_queue_depth", "Commands that waited after the last commit", &[], waiting as f64),
            self.passes.read("scheduling_pass_seconds", "Deciding a batch of commands and running the scheduler", &[]),
            self.commits.read("commit_seconds", "Appending a commit, until it is on disk", &[]),
        ]
    }
}
