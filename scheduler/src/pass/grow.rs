//! Elastic workloads grow into room that no waiting workload can use.

use std::collections::BTreeSet;

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Corrupt, PoolId, WorkloadId, workloads::Workload};

use super::{Pass, order::Turn};
use crate::{
    index::{Horizon, Pool},
    placement::{Draft, Placer},
};

/// Rivals take turns, each growing by this fraction of its size, so that the room is shared in few events.
const GROWTH_DIVISOR: u32 = 8;

impl Pass<'_> {
    pub(super) fn grow(&mut self) -> Result<(), Corrupt> {
        for pool in self.index.pools.keys().copied().collect::<Vec<_>>() {
            let mut rivals =
                self.index.pools.get(&pool).map(|pool| pool.growing.clone()).unwrap_or_default();
            while !rivals.is_empty() && self.has_budget() {
                self.update_shares();
                let Some(placement) = self.next_growth(pool, &mut rivals) else { break };
                self.start(Kind::WorkloadGrown, placement)?;
            }
        }
        Ok(())
    }

    /// Drops from `rivals` those that turn out to have no room.
    fn next_growth(&self, pool: PoolId, rivals: &mut BTreeSet<WorkloadId>) -> Option<Placement> {
        let pool = self.index.pools.get(&pool)?;
        let turn = |id: &WorkloadId| {
            let workload = self.tx.state.workloads.get(id)?;
            let [project, department] = pool.queues(workload.project())?;
            let replica = pool.estimate(workload.shape(), 2) - pool.estimate(workload.shape(), 1);
            // With the same id for all, ties fall to the priority and the size rather than to the age.
            let turns =
                [department, project].map(|queue| Turn::of(queue, &replica, WorkloadId::default()));
            Some((turns, std::cmp::Reverse(workload.shape().0.priority), workload.pods.len(), *id))
        };
        let mut order: Vec<_> = rivals.iter().filter_map(turn).collect();
        order.sort();
        order.into_iter().find_map(|(.., id)| {
            let workload = self.tx.state.workloads.get(&id)?;
            let most = if rivals.len() == 1 {
                u32::MAX
            } else {
                (workload.replicas() / GROWTH_DIVISOR).max(1)
            };
            growth(pool, workload, most).or_else(|| {
                rivals.remove(&id);
                None
            })
        })
    }
}

fn growth(pool: &Pool, workload: &Workload, most_replicas: u32) -> Option<Placement> {
    let shape = workload.shape();
    let placer = Placer::new(pool, shape, workload.project(), workload.id());
    let nodes = || workload.pods.iter().filter(|pod| pod.is_held()).map(|pod| pod.node);
    let vacant = |replica: &u32| shape.pods_of(*replica).all(|index| workload.pod(index).is_none());
    let replicas: Vec<_> =
        (0..shape.0.max_replicas).filter(vacant).take(most_replicas as usize).collect();

    let mut draft = Draft::new(Horizon::Now);
    let (mut placed, mut rest) = (Vec::new(), replicas.as_slice());
    for domain in placer.domains_around(nodes()) {
        // One replica, then twice as many while they fit and half as many when they do not.
        let mut count = 1;
        while let Some((next, later)) =
            rest.split_at_checked(count.min(rest.len())).filter(|(next, _)| !next.is_empty())
        {
            let pods: Vec<_> = next.iter().flat_map(|replica| shape.pods_of(*replica)).collect();
            match placer.place_within_caps(
                &mut draft,
                &pods,
                domain.as_deref(),
                placer.charge(&placed),
            ) {
                Some(more) => {
                    placed.extend(more);
                    (rest, count) = (later, 2 * next.len());
                }
                None => count = next.len() / 2,
            }
        }
    }
    (!placed.is_empty()).then(|| placer.placement(placed, nodes()))
}
