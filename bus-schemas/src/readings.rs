//! Making a service's readings.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::Reading;

/// In seconds.
pub const BOUNDS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// The gauge by which a control service says whether it writes the log.
pub const LEADER: &str = "control_leader";

impl Reading {
    pub fn gauge(name: &str, help: &str, labels: &[(&str, &str)], value: f64) -> Self {
        let labels =
            labels.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
        Self { name: name.into(), help: help.into(), labels, value, counts: Vec::new() }
    }
}

/// A histogram of how long something took.
#[derive(Default)]
pub struct Timings {
    counts: [AtomicU64; BOUNDS.len() + 1],
    microseconds: AtomicU64,
}

impl Timings {
    pub fn add(&self, took: Duration) {
        self.counts[BOUNDS.partition_point(|bound| *bound < took.as_secs_f64())]
            .fetch_add(1, Relaxed);
        self.microseconds.fetch_add(took.as_micros() as u64, Relaxed);
    }

    pub fn read(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Reading {
        let counts = self.counts.iter().map(|count| count.load(Relaxed)).collect();
        Reading {
            counts,
            ..Reading::gauge(name, help, labels, self.microseconds.load(Relaxed) as f64 / 1e6)
        }
    }
}
