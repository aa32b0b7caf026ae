//! What a control service measures of itself.

use std::{
    collections::BTreeMap,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use allot_bus_schemas::{
    Reading,
    readings::{LEADER, Timings},
};

#[derive(Default)]
pub struct Meters {
    pub is_leader: AtomicBool,
    pub is_log_full: AtomicBool,
    pub waiting_commands: AtomicUsize,
    pub passes: Timings,
    pub commits: Timings,
    failed_tries: Mutex<BTreeMap<u64, (String, u32)>>,
}

impl Meters {
    /// By each channel's id: its name, and how often in a row sending to it has failed.
    pub fn failed_tries(&self) -> MutexGuard<'_, BTreeMap<u64, (String, u32)>> {
        self.failed_tries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read(&self) -> Vec<Reading> {
        let (is_leader, is_full) = (self.is_leader.load(Relaxed), self.is_log_full.load(Relaxed));
        let waiting = if is_leader { self.waiting_commands.load(Relaxed) } else { 0 };
        let channels = self.failed_tries().clone().into_iter().filter(|_| is_leader).map(|(id, (name, count))| {
            let labels = [("channel", name.as_str()), ("id", &id.to_string())];
            Reading::gauge("notification_failed_tries", "Tries in a row that have failed", &labels, count.into())
        });
        let own = [
            Reading::gauge(LEADER, "Whether it writes the log", &[], u8::from(is_leader).into()),
            Reading::gauge(
                "log_full",
                "Whether it refuses commands for lack of room on the bus",
                &[],
                u8::from(is_full).into(),
            ),
            Reading::gauge("command_queue_depth", "Commands that waited after the last commit", &[], waiting as f64),
            self.passes.read("scheduling_pass_seconds", "Deciding a batch of commands and running the scheduler", &[]),
            self.commits.read("commit_seconds", "Appending a commit, until it is on disk", &[]),
        ];
        own.into_iter().chain(channels).collect()
    }
}
