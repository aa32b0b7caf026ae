//! Consolidation: defragmenting a pool by restarting preemptible work on other nodes.
//!
//! Consolidation helps when the pool has enough free in total, but not on the same nodes. It is an
//! ordinary search for victims, followed by a new placement for each victim. The plan is used only
//! if every victim gets a placement, so no workload loses its capacity, only the progress since its
//! last checkpoint.

use std::cmp::Reverse;

use allot_bus_schemas::{Placement, units::GPU};
use allot_domain::{Amounts, WorkloadId, workloads::Workload};

use super::{Mode, Plan, Preemptor, candidate::Candidate, search::Search};
use crate::{index::Host, placement::Placer};

/// How many searches are tried. Each leaves alone the victim that the previous search could not
/// place elsewhere.
const MAX_ATTEMPTS: usize = 8;

/// A restart costs a job its progress since the last checkpoint, and few jobs go longer than this
/// without saving one.
const MIN_RESTART_INTERVAL_MS: i64 = 3_600_000;

impl Preemptor<'_> {
    /// Whether consolidation has left the workload alone for long enough to restart it again.
    pub(super) fn may_consolidate(&self, workload: &Workload) -> bool {
        workload.consolidated_at.is_none_or(|last| self.is_due(last + MIN_RESTART_INTERVAL_MS))
    }

    pub fn plan_consolidation(&self) -> Option<Plan> {
        let pool = self.placer.pool;
        // Restarting frees nothing overall, so the pool must have enough free already. The free
        // part of each GPU is rounded down, by at most a millionth of a GPU.
        let max_rounding = (pool.capacity.gpu() / u128::from(GPU)) as u64;
        let free = pool.free + Amounts::new(max_rounding, 0, 0);
        if !pool.rules.consolidation || self.request.above(&free).is_some() {
            return None;
        }
        let mut immovable = Vec::new();
        for _ in 0..MAX_ATTEMPTS {
            let mut search = self.best_search(Mode::Consolidation, immovable.clone())?;
            match search.relocate_victims() {
                Ok(relocations) => return Some(Plan { relocations, ..search.into_plan() }),
                Err(workload) => immovable.push(workload),
            }
        }
        None
    }
}

impl Search<'_> {
    /// A quick test that rules out most of the candidates that could not start elsewhere. Only a
    /// whole workload can be restarted.
    pub(super) fn might_relocate(&self, candidate: &Candidate<'_>, host: &Host) -> bool {
        let by_free_gpu = &self.preemptor.placer.pool.by_free_gpu;
        // The added millionth makes up for rounding.
        let max_free_elsewhere = || by_free_gpu.max_free(Some(host.id())) + 1;
        candidate.replica.is_none()
            && candidate
                .pods_on_node
                .iter()
                .all(|pod| pod.gpus.len() == 1 || u64::from(pod.gpu_charge) <= max_free_elsewhere())
    }

    /// Finds a new placement for every victim, the largest first. The error is the first victim
    /// that cannot be placed.
    fn relocate_victims(&mut self) -> Result<Vec<Placement>, WorkloadId> {
        let mut victims: Vec<_> =
            self.victims.iter().map(|victim| victim.candidate.clone()).collect();
        victims.sort_by_key(|victim| Reverse(victim.releases.gpu()));
        let preemptors_charge = self.charge();
        victims
            .iter()
            .map(|victim| self.relocate(victim, preemptors_charge).ok_or(victim.workload.id()))
            .collect()
    }

    fn relocate(
        &mut self,
        victim: &Candidate<'_>,
        preemptors_charge: Amounts,
    ) -> Option<Placement> {
        let workload = victim.workload;
        if workload.spec().terminate_after_preemption() {
            return None;
        }
        let pool = self.preemptor.placer.pool;
        let shape = workload.shape();
        let placer = Placer::new(pool, shape, workload.project(), workload.id()).without_backfill();

        // An elastic workload restarts at its minimum, but it must be able to grow back.
        let all_pods: Vec<_> = (0..shape.pods_with(workload.replicas())).collect();
        let mut placed = placer.place(&mut self.overlay, &all_pods, None)?;

        // The victim may count for more against its quota on the new GPUs, or a limit may have been
        // lowered since it started.
        let charge = placer.charge(&placed);
        for usage in pool.caps(placer.project, shape) {
            let mut usage = usage.without(victim.releases);
            if self.policy.queues.both().iter().any(|queue| queue.id == usage.queue) {
                usage.held += preemptors_charge;
            }
            if !usage.allows(&charge) {
                return None;
            }
        }
        placed.truncate(shape.minimum().len());
        Some(placer.placement(placed))
    }
}
