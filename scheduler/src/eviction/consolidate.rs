//! Making room by restarting preemptible work on other nodes, where it starts again at once.

use std::cmp::Reverse;

use allot_bus_schemas::Placement;
use allot_domain::{Amounts, WorkloadId, workloads::Workload};

use super::{Case, Grounds, Plan, search::Search};
use crate::placement::Placer;

/// Each try leaves in peace the workload that the last one found no place for.
const TRIES: usize = 8;

/// A restart costs a job its progress since the last checkpoint, and few jobs go longer than this without saving one.
const RESTART_INTERVAL_MS: i64 = 3_600_000;

impl Case<'_> {
    /// Whether consolidation has left the workload alone for long enough to restart it again.
    pub(super) fn may_restart(&self, workload: &Workload) -> bool {
        workload.consolidated_at.is_none_or(|last| self.has_come(last + RESTART_INTERVAL_MS))
    }

    pub fn consolidate(&self) -> Option<Plan> {
        let pool = self.placer.pool;
        // Restarting frees nothing overall. Free shares are rounded down, by a millionth at most for each GPU.
        let free = pool.free + Amounts::new((pool.capacity.gpu() / 1_000_000) as u64, 0, 0);
        if !pool.rules.consolidation || self.request.above(&free).is_some() {
            return None;
        }
        let mut unmovable = Vec::new();
        for _ in 0..TRIES {
            let mut search = self.best_search(Grounds::Consolidation, unmovable.clone())?;
            match search.rehouse() {
                Ok(moves) => return Some(Plan { moves, ..search.into_plan() }),
                Err(workload) => unmovable.push(workload),
            }
        }
        None
    }
}

impl Search<'_> {
    /// A new place for every victim, the largest first, or the one that has none.
    fn rehouse(&mut self) -> Result<Vec<Placement>, WorkloadId> {
        let pool = self.case.placer.pool;
        let mut units: Vec<_> = self.victims.iter().map(|victim| victim.unit.clone()).collect();
        units.sort_by_key(|unit| Reverse(unit.holds.gpu()));
        let newcomer = self.charge();
        let rehouse = |unit: super::offer::Unit<'_>| {
            let workload = unit.workload;
            if workload.spec().terminate_after_preemption() {
                return Err(workload.id());
            }
            let placer = Placer::new(pool, workload.shape(), workload.project(), workload.id())
                .off_reserved_nodes();
            // It starts at its minimum, but there must be room for it to grow back.
            let all: Vec<_> = (0..placer.shape.pods_with(workload.replicas())).collect();
            let mut pods = placer.place(&mut self.draft, &all, None).ok_or(workload.id())?;
            // It may be charged more there, or its limit may have been lowered since it started.
            let charge = placer.charge(&pods);
            pods.truncate(placer.shape.minimum().len());
            let within_limits = pool.caps(placer.project, true).all(|(_, queue)| {
                let shared = self.judge.taker.iter().any(|own| own.id == queue.id);
                let others =
                    queue.held - unit.holds + if shared { newcomer } else { Amounts::ZERO };
                others.stays_within(&charge, &queue.terms.limit)
            });
            within_limits.then(|| placer.placement(pods, [].into_iter())).ok_or(workload.id())
        };
        units.into_iter().map(rehouse).collect()
    }
}
