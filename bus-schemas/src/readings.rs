//! Building the gauges and histograms that a service reports about itself.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::Reading;

/// The upper bounds of a histogram's buckets, in seconds. One more bucket counts what is longer.
pub const BOUNDS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// The name of the gauge with which a control service says whether it is writing the log.
pub const LEADER: &str = "control_leader";

impl Reading {
    pub fn gauge(name: &str, help: &str, labels: &[(&str, &str)], value: f64) -> Self {
        let labels =
            labels.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
        Self { name: name.into(), help: help.into(), labels, value, counts: Vec::new() }
    }
}

/// A histogram of durations, which many threads can add to.
#[derive(Default)]
pub struct Timings {
    counts: [AtomicU64; BOUNDS.len() + 1],
    total_microseconds: AtomicU64,
}

impl Timings {
    pub fn add(&self, duration: Duration) {
        let bucket = BOUNDS.partition_point(|bound| *bound < duration.as_secs_f64());
        self.counts[bucket].fetch_add(1, Relaxed);
        self.total_microseconds.fetch_add(duration.as_micros() as u64, Relaxed);
    }

    pub fn read(&self, name: &str, help: &str, labels: &[(&str, &str)]) -> Reading {
        let counts = self.counts.iter().map(|count| count.load(Relaxed)).collect();
        let total_seconds = self.total_microseconds.load(Relaxed) as f64 / 1e6;
        Reading { counts, ..Reading::gauge(name, help, labels, total_seconds) }
    }
}
