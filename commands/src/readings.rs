//! The metrics that a control service reports about itself.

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
    channels: Mutex<BTreeMap<u64, ChannelHealth>>,
}

#[derive(Clone, Default)]
pub struct ChannelHealth {
    pub name: String,
    /// How many tries have failed since the last notice that was delivered. A notice that is
    /// dropped counts as one.
    pub failed_tries: u32,
    /// How many notices have been given up, for all recipients or for some, since the channel was
    /// created or last changed.
    pub dropped_notices: u32,
}

impl Meters {
    /// Returns the health of each notification channel, by the channel's id.
    pub fn channels(&self) -> MutexGuard<'_, BTreeMap<u64, ChannelHealth>> {
        self.channels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read(&self) -> Vec<Reading> {
        let is_leader = self.is_leader.load(Relaxed);
        let is_full = self.is_log_full.load(Relaxed);
        let waiting = if is_leader { self.waiting_commands.load(Relaxed) } else { 0 };
        let mut readings = vec![
            Reading::gauge(LEADER, "Whether it writes the log", &[], u8::from(is_leader).into()),
            Reading::gauge(
                "log_full",
                "Whether it refuses commands for lack of room on the bus",
                &[],
                u8::from(is_full).into(),
            ),
            Reading::gauge(
                "command_queue_depth",
                "Commands that waited after the last commit",
                &[],
                waiting as f64,
            ),
            self.passes.read(
                "scheduling_pass_seconds",
                "Deciding a batch of commands and running the scheduler",
                &[],
            ),
            self.commits.read("commit_seconds", "Appending a commit, until it is on disk", &[]),
        ];
        if is_leader {
            for (id, health) in self.channels().iter() {
                readings.extend(health.read(*id));
            }
        }
        readings
    }
}

impl ChannelHealth {
    fn read(&self, id: u64) -> [Reading; 2] {
        let labels = [("channel", self.name.as_str()), ("id", &id.to_string())];
        [
            Reading::gauge(
                "notification_failed_tries",
                "Tries that have failed since the last delivery",
                &labels,
                self.failed_tries.into(),
            ),
            Reading::gauge(
                "notifications_dropped",
                "Notices that the receiver has refused for good",
                &labels,
                self.dropped_notices.into(),
            ),
        ]
    }
}
