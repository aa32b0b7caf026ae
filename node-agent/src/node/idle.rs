//! Notices when a pod's GPUs have been idle for as long as its project allows.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{Run, RunMap};
use crate::reconcile::RunKey;

/// When each run (one attempt of a pod) that has an idle limit was last seen working. These times
/// are not stored, so they start again when the agent does.
#[derive(Default)]
pub struct IdleClocks(BTreeMap<RunKey, Instant>);

impl Run {
    pub(super) fn idle_limit(&self) -> Option<Duration> {
        let assignment = &self.launch.assignment;
        if assignment.idle_gpu_limit_seconds == 0 || assignment.gpus.is_empty() {
            return None;
        }
        Some(Duration::from_secs(assignment.idle_gpu_limit_seconds))
    }
}

impl IdleClocks {
    /// Records in each run's folder whether it has been idle for its limit.
    pub(super) fn advance(&mut self, runs: &RunMap, is_busy: impl Fn(RunKey) -> bool) {
        self.0.retain(|key, _| runs.contains_key(key));
        for (key, run) in runs {
            let Some(limit) = run.idle_limit() else { continue };
            let idle_since = self.0.entry(*key).or_insert_with(Instant::now);
            if is_busy(*key) || !run.folder.state().started {
                *idle_since = Instant::now();
            }
            let is_idle = idle_since.elapsed() >= limit;
            if is_idle != run.folder.is_idle() && run.folder.record_idle(is_idle).is_ok() {
                run.record_changed.notify_one();
            }
        }
    }
}
