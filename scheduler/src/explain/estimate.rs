//! Estimating when a waiting workload can start, from the time limits of the running work.
//!
//! The running workloads that have a time limit are removed from an overlay (a scratch copy of the
//! free capacity) in the order in which they must end. The estimate is the first end after which
//! the workload fits, together with the workloads that are ahead of it in its project, which are
//! assumed to be the same size. Waiting work of other projects and work that ends early are not
//! accounted for.

use allot_domain::{Time, WorkloadId, workloads::Workload};

use super::Explainer;
use crate::{
    index::{Group, Horizon, PoolChoice},
    placement::Overlay,
};

/// These two bound the cost of an estimate, which tries up to `MAX_QUEUE_POSITION` placements after
/// each of up to `MAX_ENDINGS` endings.
const MAX_ENDINGS: usize = 256;
const MAX_QUEUE_POSITION: u64 = 32;

impl Explainer<'_> {
    pub fn estimate_start(&self, workload: &Workload) -> Option<Time> {
        let group = self.index.group_of(workload.id())?;
        let position = self.place_in_queue(workload)?;
        if position > MAX_QUEUE_POSITION {
            return None;
        }
        group.feasible_choices().filter_map(|choice| self.fits_at(group, choice, position)).min()
    }

    /// Returns when `count` of the group's identical workloads fit in the pool of `choice` at the
    /// same time.
    fn fits_at(&self, group: &Group, choice: &PoolChoice, count: u64) -> Option<Time> {
        let pool = self.index.pools.get(&choice.pool)?;
        let placer = group.placer(pool, WorkloadId::default());
        let total_request = choice.request.times(count);
        let mut caps: Vec<_> = pool.caps(group.project, group.shape()).collect();
        let mut overlay = Overlay::new(Horizon::Later);

        let endings = self
            .state
            .by_deadline()
            .filter(|running| running.pool == Some(pool.id))
            .filter_map(|running| Some((running, running.runs_until()?)));
        for (running, ends_at) in endings.take(MAX_ENDINGS) {
            overlay.remove_workload(pool, running);
            for freed in pool.caps(running.project(), running.shape()) {
                for usage in &mut caps {
                    if usage.cap == freed.cap && usage.queue == freed.queue {
                        usage.held -= running.held();
                    }
                }
            }
            if !caps.iter().all(|usage| usage.allows(&total_request)) {
                continue;
            }
            let mut trial = overlay.clone();
            if (0..count).all(|_| placer.place(&mut trial, &placer.min_pods(), None).is_some()) {
                return Some(ends_at.max(self.now));
            }
        }
        None
    }
}
