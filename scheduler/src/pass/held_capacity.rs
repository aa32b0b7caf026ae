//! Starting workloads in the capacity that is held for them.
//!
//! Evicted pods have a grace period, during which another workload could take the capacity that
//! they free. So the preempting workload's placement is recorded first, in a `RoomHeld` event, and
//! counts as occupied from then on. The hold ends in one of two ways: the capacity is vacant and
//! the workload starts, or the placement has become impossible and the workload goes back to its
//! queue.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Corrupt, NodeId, PoolId, workloads::Workload};

use super::Pass;
use crate::{
    index::{Capacity, Horizon},
    placement::Placer,
};

enum Readiness {
    Vacant,
    /// Pods that are stopping still occupy some of the capacity, or the workload's previous attempt
    /// is still stopping.
    Vacating,
}

impl Pass<'_> {
    pub(super) fn start_in_held_capacity(&mut self) -> Result<(), Corrupt> {
        for id in self.index.with_held_capacity.clone() {
            if !self.has_budget() {
                break;
            }
            let workload = self.tx.state.workload(id)?;
            let Some(placement) = &workload.held_placement else { continue };
            match self.readiness(workload, placement) {
                Some(Readiness::Vacant) => {
                    self.start_pods(Kind::WorkloadPlaced, Placement::clone(placement))?;
                }
                Some(Readiness::Vacating) => {}
                None => self.decide([Kind::RoomReleased(id.into())])?,
            }
        }
        Ok(())
    }

    /// Returns `None` if waiting would not help. That happens when a node, a quota or a limit has
    /// changed, or when the control service crashed before it had recorded every eviction of the
    /// plan.
    fn readiness(&self, workload: &Workload, placement: &Placement) -> Option<Readiness> {
        let pool = self.index.pools.get(&PoolId(placement.pool_id))?;
        let shape = workload.shape();
        // The project's and department's totals already include the held capacity.
        let charge = self.index.allocation_of(workload.id())?.held;
        let mut caps = pool.caps(workload.project(), shape);
        if !caps.all(|usage| usage.without(charge).allows(&charge)) {
            return None;
        }

        let placer = Placer::new(pool, shape, workload.project(), workload.id());
        let mut unoccupied: BTreeMap<NodeId, Capacity> = BTreeMap::new();
        let mut is_vacating = workload.has_live_pods();
        for pod in &placement.pods {
            let host = pool.hosts.get(&NodeId(pod.node_id))?;
            let needs = shape.pod(pod.index);
            let has_gpus = pod.gpus.iter().all(|number| host.gpu_index(*number).is_some());
            if !has_gpus || !host.is_schedulable || !placer.admits(host, needs, Horizon::Empty) {
                return None;
            }

            let free = unoccupied.entry(host.id()).or_insert_with(|| host.unoccupied.clone());
            host.allocate(free, needs, &pod.gpus);
            if free.is_overcommitted() {
                if !host.has_stopping_pods || host.free(Horizon::Later).is_overcommitted() {
                    return None;
                }
                is_vacating = true;
            }
        }
        Some(if is_vacating { Readiness::Vacating } else { Readiness::Vacant })
    }
}
