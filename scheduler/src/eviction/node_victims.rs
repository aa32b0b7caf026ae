//! Finding the victims that would let one more pod onto one node.
//!
//! The node's candidates for eviction are taken in order of rank, the most expendable first, until
//! the pod fits, and those that turn out not to be needed are then put back. This can fail although
//! a solution exists: reclaim stops once a project or department is back at its fair share, so
//! evicting its small workloads first can protect the large one that is in the way. In that case
//! each candidate is tried as the final victim, and others are taken only while that one stays
//! evictable.

use allot_bus_schemas::PodNeeds;
use allot_domain::workloads::{Pod, Workload};
use smallvec::SmallVec;

use super::{
    Mode,
    candidate::Candidate,
    policy::{Rank, Tier},
    search::Search,
};
use crate::index::{Capacity, Host, Update};

/// Trying each candidate as the final victim is quadratic, so it is done only on nodes that have at
/// most this many.
const MAX_CANDIDATES_TO_REORDER: usize = 32;

/// The victims that free enough of one node for one pod. There are none if the pod fits already.
#[derive(Default)]
pub struct NodeVictims<'a> {
    /// Each of these may be evicted once those before it have been.
    pub candidates: Vec<Candidate<'a>>,
    /// The rank of the least expendable of them.
    pub rank: Rank,
}

impl<'a> Search<'a> {
    /// Returns `None` if the node does not admit the pod, or too little may be evicted from it.
    pub(super) fn victims_on(&self, host: &Host, pod: &PodNeeds) -> Option<NodeVictims<'a>> {
        let placer = &self.preemptor.placer;
        let effort = self.preemptor.effort;
        effort.add_slot_counts(1);
        if placer.slots_after_evicting(host, pod, |resident| self.policy.might_evict(resident)) == 0
        {
            return None;
        }
        if placer.fits(host, self.overlay.free(host), pod) {
            return Some(NodeVictims::default());
        }
        effort.add_victim_choice();
        let candidates = self.candidates_on(host);
        if !placer.fits(host, &self.free_without(host, &candidates), pod) {
            return None;
        }

        let mut chosen = self.choose(host, pod, &candidates, None);
        if chosen.is_none() && candidates.len() <= MAX_CANDIDATES_TO_REORDER {
            chosen =
                candidates.iter().find_map(|last| self.choose(host, pod, &candidates, Some(last)));
        }
        let chosen = chosen?;
        let rank = self.highest_rank(&chosen)?;
        Some(NodeVictims { candidates: chosen.into_iter().cloned().collect(), rank })
    }

    /// Whether the victims that were found for a node are as good after evictions on other nodes.
    /// Victims from elastic workloads are always searched for again, since those workloads may have
    /// lost replicas on the other nodes.
    pub(super) fn are_still_valid(&self, victims: &NodeVictims<'a>) -> bool {
        let candidates: Vec<_> = victims.candidates.iter().collect();
        !candidates.iter().any(|candidate| candidate.has_extra_replicas())
            && self.highest_rank(&candidates) == Some(victims.rank)
    }

    /// Takes candidates by [`Tier`] (the reason that allows the eviction) until the pod fits, and
    /// then puts back those that were not needed. If `last` is given, it is the final victim.
    fn choose<'c>(
        &self,
        host: &Host,
        pod: &PodNeeds,
        candidates: &'c [Candidate<'a>],
        last: Option<&'c Candidate<'a>>,
    ) -> Option<Vec<&'c Candidate<'a>>> {
        let placer = &self.preemptor.placer;
        self.preemptor.effort.add_project();
        let mut chosen: Vec<&Candidate<'a>> = Vec::new();
        let mut released = self.released.clone();
        let mut free = self.free_without(host, last);
        let mut remaining: Vec<_> = candidates
            .iter()
            .filter(|candidate| !last.is_some_and(|last| last.overlaps(candidate)))
            .collect();

        // The candidates are sorted by tier, and a candidate's tier only rises as others go.
        let lowest_tier = self.policy.justify(candidates.first()?, &released)?.tier;
        for tier in Tier::ALL.into_iter().filter(|tier| *tier >= lowest_tier) {
            let mut position = 0;
            while position < remaining.len() && !placer.fits(host, &free, pod) {
                let candidate = remaining[position];
                let justification = self.policy.justify(candidate, &released);
                let is_allowed = justification.is_some_and(|justified| justified.tier <= tier)
                    && self.leaves_min_replicas(candidate, &chosen, last);
                if !is_allowed {
                    position += 1;
                    continue;
                }
                let releases = candidate.releases_after(&chosen);
                released.update(Update::Add, candidate.project, releases);
                if last.is_some_and(|last| self.policy.justify(last, &released).is_none()) {
                    released.update(Update::Remove, candidate.project, releases);
                    position += 1;
                    continue;
                }
                candidate.vacate(host, &mut free, &chosen);
                chosen.push(remaining.remove(position));
            }
        }
        if !placer.fits(host, &free, pod) {
            return None;
        }
        chosen.extend(last);
        self.put_back_unneeded(host, pod, &mut chosen, free);
        Some(chosen)
    }

    /// Removes from `chosen` each candidate that can stay while the pod still fits, the least
    /// expendable first. `free` is the node's capacity with all of them gone.
    fn put_back_unneeded(
        &self,
        host: &Host,
        pod: &PodNeeds,
        chosen: &mut Vec<&Candidate<'a>>,
        mut free: Capacity,
    ) {
        // The final one is always needed, because the pod did not fit before it was taken.
        for position in (0..chosen.len().saturating_sub(1)).rev() {
            let candidate = chosen.remove(position);
            let free_if_kept = if candidate.has_extra_replicas() {
                // Another chosen candidate may cover the same pods, so the node is counted afresh.
                self.free_without(host, chosen.iter().copied())
            } else {
                let mut free = free.clone();
                for kept in &candidate.pods_on_node {
                    let needs = candidate.workload.shape().pod(kept.index);
                    host.allocate(&mut free, needs, &kept.gpus);
                }
                free
            };
            if self.preemptor.placer.fits(host, &free_if_kept, pod) {
                free = free_if_kept;
            } else {
                chosen.insert(position, candidate);
            }
        }
    }

    /// Returns the node's free capacity if these candidates were evicted too.
    fn free_without<'c>(
        &self,
        host: &Host,
        candidates: impl IntoIterator<Item = &'c Candidate<'a>>,
    ) -> Capacity
    where
        'a: 'c,
    {
        let mut free = self.overlay.free(host).clone();
        let mut may_overlap: SmallVec<[&Candidate<'_>; 16]> = SmallVec::new();
        for candidate in candidates {
            candidate.vacate(host, &mut free, &may_overlap);
            if candidate.has_extra_replicas() {
                may_overlap.push(candidate);
            }
        }
        free
    }

    /// Returns the rank of the least expendable candidate, provided that each may be evicted once
    /// those before it have been.
    fn highest_rank(&self, candidates: &[&Candidate<'a>]) -> Option<Rank> {
        let mut released = self.released.clone();
        let mut highest = None;
        for (position, candidate) in candidates.iter().enumerate() {
            let rank = self.policy.rank(candidate, &released)?;
            highest = highest.max(Some(rank));
            let releases = candidate.releases_after(&candidates[..position]);
            released.update(Update::Add, candidate.project, releases);
        }
        highest
    }

    /// Whether the candidate is a whole workload, or a replica that its workload can still spare
    /// once `chosen` and `last` have gone.
    fn leaves_min_replicas(
        &self,
        candidate: &Candidate<'a>,
        chosen: &[&Candidate<'a>],
        last: Option<&Candidate<'a>>,
    ) -> bool {
        if candidate.replica.is_none() {
            return true;
        }
        let id = candidate.workload.id();
        let extra_replicas = candidate.allocation.extra_replicas;
        let mut gone = self.evicted_replica_count(id);
        for other in chosen.iter().copied().chain(last) {
            if other.workload.id() == id {
                // A workload that goes as a whole has no replica left to spare.
                gone += if other.replica.is_some() { 1 } else { extra_replicas };
            }
        }
        gone < extra_replicas
    }

    /// Returns what may be evicted from the node as things stand, the most expendable first.
    fn candidates_on(&self, host: &Host) -> Vec<Candidate<'a>> {
        let state = self.preemptor.state;
        let Some(node) = state.nodes.get(&host.id()) else { return Vec::new() };
        let pods: SmallVec<[_; 16]> = state
            .pods_on(node)
            .filter(|(workload, pod)| self.is_still_running(workload, pod))
            .collect();

        let preemptor = Some(self.preemptor.placer.workload);
        let mut ranked = Vec::new();
        let mut consider = |workload, replica, pods: &[(&'a Workload, &'a Pod)]| {
            let Some(mut candidate) = self.candidate(workload, replica) else { return };
            candidate.pods_on_node = pods.iter().map(|(_, pod)| *pod).collect();
            candidate.is_backfill = host.reserved_by == preemptor
                && pods.iter().any(|(_, pod)| pod.guest_of == preemptor);
            if self.policy.mode == Mode::Consolidation && !self.might_relocate(&candidate, host) {
                return;
            }
            if let Some(rank) = self.policy.rank(&candidate, &self.released) {
                ranked.push((rank, candidate));
            }
        };
        for workloads_pods in pods.chunk_by(|(a, _), (b, _)| a.id() == b.id()) {
            let (workload, _) = workloads_pods[0];
            if workload.shape().is_elastic() {
                // Replicas rank equally, and this order makes the highest-numbered one go first.
                let replica_of = |(_, pod): &(_, &Pod)| workload.shape().replica_of(pod.index);
                for pods in workloads_pods.chunk_by(|a, b| replica_of(a) == replica_of(b)).rev() {
                    if let Some(replica) = replica_of(&pods[0]) {
                        consider(workload, Some(replica), pods);
                    }
                }
            }
            consider(workload, None, workloads_pods);
        }

        // A consolidated workload keeps its capacity, so its project's fair share does not matter.
        ranked.sort_by_key(|(rank, _)| match rank.tier {
            Tier::Consolidated => Rank { project_order: 0, ..*rank },
            _ => *rank,
        });
        ranked.into_iter().map(|(_, candidate)| candidate).collect()
    }
}
