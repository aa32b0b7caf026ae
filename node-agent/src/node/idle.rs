//! Noticing that a pod's GPUs have done nothing for as long as its project allows.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::Run;
use crate::reconcile::RunKey;

/// When each run that has a limit was last seen at work. The clocks start again with the agent.
#[derive(Default)]
pub struct IdleClocks(BTreeMap<RunKey, Instant>);

impl Run {
    pub(super) fn idle_limit(&self) -> Option<Duration> {
        let own = &self.launch.assignment;
        Some(Duration::from_secs(own.idle_gpu_limit_seconds))
            .filter(|limit| !limit.is_zero() && !own.gpus.is_empty())
    }
}

impl IdleClocks {
    pub(super) fn advance(
        &mut self,
        runs: &BTreeMap<RunKey, Arc<Run>>,
        is_busy: impl Fn(RunKey) -> bool,
    ) {
        self.0.retain(|key, _| runs.contains_key(key));
        for (key, run, limit) in
            runs.iter().filter_map(|(key, run)| Some((key, run, run.idle_limit()?)))
        {
            let since = self.0.entry(*key).or_insert_with(Instant::now);
            if is_busy(*key) || !run.folder.state().started {
                *since = Instant::now();
            }
            let is_idle = since.elapsed() >= limit;
            if is_idle != run.folder.is_idle() && run.folder.record_idle(is_idle).is_ok() {
                run.noted.notify_one();
            }
        }
    }
}
