//! Growing elastic workloads into capacity that no waiting workload can use.
//!
//! Workloads that compete for that capacity grow in small steps, and before each step they are
//! ordered by the [`Precedence`] of their departments and projects. The capacity is thus shared as
//! fairly as it is among waiting workloads.

use std::{cmp::Reverse, collections::BTreeSet};

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Corrupt, PoolId, WorkloadId, workloads::Workload};

use super::{Pass, order::Precedence};
use crate::{
    index::{Horizon, Pool},
    placement::{Overlay, Placer},
};

/// In one step, a workload with competitors grows by its size divided by this. Steps that grow with
/// the workload share out a large pool in few events.
const GROWTH_DIVISOR: u32 = 8;

/// Orders the workloads that could grow. The fields are compared in order, and the lowest is first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GrowthOrder {
    department: Precedence,
    project: Precedence,
    priority: Reverse<u32>,
    pod_count: usize,
    workload: WorkloadId,
}

impl GrowthOrder {
    fn of(pool: &Pool, workload: &Workload) -> Option<Self> {
        let queues = pool.queues(workload.project())?;
        let shape = workload.shape();
        let one_replica = pool.estimate(shape, 2) - pool.estimate(shape, 1);
        // Every workload passes the same id, so that ties are decided by priority and size rather
        // than by age.
        let precedence_of = |queue| Precedence::of(queue, &one_replica, WorkloadId::default());
        Some(Self {
            department: precedence_of(queues.department),
            project: precedence_of(queues.project),
            priority: Reverse(shape.0.priority),
            pod_count: workload.pods.len(),
            workload: workload.id(),
        })
    }
}

impl Pass<'_> {
    pub(super) fn grow(&mut self) -> Result<(), Corrupt> {
        let pools: Vec<_> = self.index.pools.keys().copied().collect();
        for id in pools {
            let Some(pool) = self.index.pools.get(&id) else { continue };
            let mut growable = pool.growable.clone();
            while !growable.is_empty() && self.has_budget() {
                self.update_shares();
                let Some(placement) = self.next_growth(id, &mut growable) else { break };
                self.start_pods(Kind::WorkloadGrown, placement)?;
            }
        }
        Ok(())
    }

    /// Returns one step of growth for the first workload that can grow. The workloads before it,
    /// which cannot grow, are removed from `growable`.
    fn next_growth(&self, pool: PoolId, growable: &mut BTreeSet<WorkloadId>) -> Option<Placement> {
        let pool = self.index.pools.get(&pool)?;
        let workloads = &self.tx.state.workloads;
        let mut order: Vec<_> =
            growable.iter().filter_map(|id| GrowthOrder::of(pool, workloads.get(id)?)).collect();
        order.sort();

        for workload in order.iter().filter_map(|entry| workloads.get(&entry.workload)) {
            let max_new_replicas = match growable.len() {
                1 => u32::MAX,
                _ => (workload.replicas() / GROWTH_DIVISOR).max(1),
            };
            if let Some(placement) = place_more_replicas(pool, workload, max_new_replicas) {
                return Some(placement);
            }
            growable.remove(&workload.id());
        }
        None
    }
}

/// Places as many of the workload's missing replicas as fit, as near to its running pods as it can.
fn place_more_replicas(pool: &Pool, workload: &Workload, max_count: u32) -> Option<Placement> {
    let shape = workload.shape();
    let placer = Placer::new(pool, shape, workload.project(), workload.id());
    let running_nodes = || workload.pods.iter().filter(|pod| pod.is_charged()).map(|pod| pod.node);
    let is_missing =
        |replica: &u32| shape.pods_of(*replica).all(|index| workload.pod(index).is_none());
    let missing: Vec<_> =
        (0..shape.0.max_replicas).filter(is_missing).take(max_count as usize).collect();

    let mut overlay = Overlay::new(Horizon::Now);
    let mut placed = Vec::new();
    let mut remaining = missing.as_slice();
    for domain in placer.domains_around(running_nodes()) {
        // The step starts at one replica. It doubles when the replicas fit, and halves otherwise.
        let mut step = 1;
        while step > 0 && !remaining.is_empty() {
            let (replicas, later) = remaining.split_at(step.min(remaining.len()));
            let pods: Vec<_> =
                replicas.iter().flat_map(|replica| shape.pods_of(*replica)).collect();
            let charged = placer.charge(&placed);
            match placer.place_within_caps(&mut overlay, &pods, domain.as_deref(), charged) {
                Some(more) => {
                    placed.extend(more);
                    remaining = later;
                    step = replicas.len() * 2;
                }
                None => step = replicas.len() / 2,
            }
        }
    }
    if placed.is_empty() { None } else { Some(placer.placement_beside(placed, running_nodes())) }
}
