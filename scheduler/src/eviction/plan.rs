//! Turning a finished search into the evictions and the placement that events will record.

use std::collections::BTreeSet;

use allot_bus_schemas::{Eviction, Placement};
use allot_domain::WorkloadId;

use super::{
    policy::Released,
    search::{Search, Victim},
};
use crate::index::Update;

pub struct Plan {
    /// Where the preemptor (the waiting workload) starts once the victims have stopped.
    pub placement: Placement,
    /// An eviction that lists `pods` shrinks an elastic workload by those pods. One that lists none
    /// stops the whole workload.
    pub evictions: Vec<Eviction>,
    /// Where the victims of a consolidation start again.
    pub relocations: Vec<Placement>,
}

impl Search<'_> {
    pub fn into_plan(mut self) -> Plan {
        let evictions = self.evictions();
        self.inherit_standing_on_reserved_nodes();
        self.placed.sort_by_key(|pod| pod.index);
        let placement = self.preemptor.placer.placement(self.placed);
        Plan { placement, evictions, relocations: Vec::new() }
    }

    fn evictions(&self) -> Vec<Eviction> {
        let mut released = Released::default();
        let mut evictions: Vec<Eviction> = Vec::new();
        for Victim { candidate, rank, pods } in &self.victims {
            let id = candidate.workload.id();
            // If a workload goes as a whole, its replicas are part of that one eviction.
            let is_whole = self.is_wholly_evicted(id);
            if is_whole && candidate.replica.is_some() {
                continue;
            }
            // The policy is asked again, so that the amount which the event says the queue holds is
            // not reduced by victims that the search chose and later dropped as unnecessary.
            let justification =
                self.policy.justify(candidate, &released).unwrap_or(rank.tier.into());
            let releases = if is_whole { candidate.allocation.held } else { candidate.releases };
            released.update(Update::Add, candidate.project, releases);

            let rule = justification.tier.rule().into();
            let listed_pods = if is_whole { &[] } else { pods.as_slice() };
            let indexes = listed_pods.iter().map(|pod| pod.index);
            match evictions.last_mut() {
                // Consecutive replicas that go under the same rule share an event.
                Some(last) if last.workload_id == id.0 && last.rule == rule => {
                    last.pods.extend(indexes);
                }
                _ => evictions.push(Eviction {
                    workload_id: id.0,
                    rule,
                    for_workload_id: self.preemptor.placer.workload.0,
                    excess: justification.excess,
                    pods: indexes.collect(),
                    ..Eviction::default()
                }),
            }
        }
        for eviction in &mut evictions {
            eviction.pods.sort_unstable();
        }
        evictions
    }

    /// Clears the backfill mark (`guest_of`) of the preemptor's pods if the preemptor evicts a pod
    /// that is on the same reservation's nodes and is not backfill.
    ///
    /// A node can be reserved for a workload that has waited long, the reservation's owner. A pod
    /// of another workload that starts there is normally backfill, which the owner may evict. If
    /// the mark stayed in this case, the owner would gain capacity that it could not have taken
    /// from the evicted pod. A preemptor that evicts only backfill keeps the mark, or the owner
    /// could be kept waiting for ever.
    fn inherit_standing_on_reserved_nodes(&mut self) {
        let hosts = &self.preemptor.placer.pool.hosts;
        let mut owners = BTreeSet::new();
        for pod in self.victims.iter().flat_map(|victim| &victim.pods) {
            if let Some(owner) = hosts.get(&pod.node).and_then(|host| host.reserved_by)
                && pod.guest_of != Some(owner)
            {
                owners.insert(owner);
            }
        }
        for pod in &mut self.placed {
            if owners.contains(&WorkloadId(pod.guest_of)) {
                pod.guest_of = 0;
            }
        }
    }
}
