//! A candidate for eviction: a whole workload, or one extra replica of an elastic workload.

use allot_domain::{
    Amounts,
    workloads::{Pod, Workload},
};
use smallvec::SmallVec;

use super::{Mode, search::Search};
use crate::index::{Allocation, Capacity, Host, Queue, VictimKey, VictimScope};

/// Something that is evicted in one piece. An elastic workload is a candidate several times over,
/// once for each replica and once as a whole, so candidates can overlap.
#[derive(Clone)]
pub struct Candidate<'a> {
    pub workload: &'a Workload,
    pub allocation: &'a Allocation,
    pub project: &'a Queue,
    /// The replica to evict, or `None` for the whole workload.
    pub replica: Option<u32>,
    pub key: VictimKey,
    /// Whether it is backfill on the node being considered: the preemptor (the waiting workload)
    /// has reserved that node, and the candidate only uses it in the meantime.
    pub is_backfill: bool,
    /// What its project gets back.
    pub releases: Amounts,
    /// Its pods on the node being considered.
    pub pods_on_node: SmallVec<[&'a Pod; 2]>,
}

impl Candidate<'_> {
    /// Whether its workload can be evicted in parts. Only then can other candidates overlap this
    /// one.
    pub fn has_extra_replicas(&self) -> bool {
        self.allocation.extra_replicas > 0
    }

    /// Whether the two have pods in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.workload.id() == other.workload.id()
            && (self.replica.is_none() || other.replica.is_none() || self.replica == other.replica)
    }

    /// Returns what this candidate releases that the `earlier` candidates have not released
    /// already.
    pub fn releases_after(&self, earlier: &[&Self]) -> Amounts {
        if !self.has_extra_replicas() {
            return self.releases;
        }
        let overlapping = earlier.iter().filter(|other| self.overlaps(other));
        self.releases - overlapping.map(|other| other.releases).sum()
    }

    /// Adds the capacity of the candidate's pods on the node to `free`, except those that `earlier`
    /// candidates have freed.
    pub fn vacate(&self, host: &Host, free: &mut Capacity, earlier: &[&Self]) {
        let shape = self.workload.shape();
        for pod in &self.pods_on_node {
            let has_freed_pod = |other: &&Self| {
                self.overlaps(other)
                    && other.pods_on_node.iter().any(|freed| freed.index == pod.index)
            };
            if !self.has_extra_replicas() || !earlier.iter().any(has_freed_pod) {
                host.release(free, shape.pod(pod.index), &pod.gpus);
            }
        }
    }
}

impl<'a> Search<'a> {
    /// Describes a workload, or one replica of it, as a candidate that is not tied to a node.
    ///
    /// Returns `None` if it cannot be evicted whatever its queue holds: it is not preemptible, has
    /// not had its minimum runtime, was restarted by consolidation too recently, is exempt from
    /// this search, or is a replica that the workload needs for its minimum.
    pub(super) fn candidate(
        &self,
        workload: &'a Workload,
        replica: Option<u32>,
    ) -> Option<Candidate<'a>> {
        let id = workload.id();
        let preemptor = self.preemptor;
        let allocation = preemptor.index.allocation_of(id)?;
        let mut key = allocation.victim_key?;
        let (releases, placed_at) = match replica {
            None => (allocation.held - self.released_from(id), workload.placed_at),
            Some(_) if self.evicted_replica_count(id) >= allocation.extra_replicas => return None,
            Some(replica) => {
                key.scope = VictimScope::ExtraReplicas;
                let pods = || pods_of_replica(workload, replica);
                (pods().map(|pod| workload.charge_of(pod)).sum(), pods().next()?.placed_at)
            }
        };
        let project = preemptor.placer.pool.projects.get(&workload.project())?;

        // Both of these tests always run, because each may ask for a retry at a later time.
        let mode = self.policy.mode;
        let is_too_young =
            mode != Mode::BackfillOfAnyAge && !preemptor.has_had_min_runtime(placed_at);
        let was_just_consolidated =
            mode == Mode::Consolidation && !preemptor.may_consolidate(workload);
        if is_too_young || was_just_consolidated || self.policy.exempt.contains(&id) {
            return None;
        }
        Some(Candidate {
            workload,
            allocation,
            project,
            replica,
            key,
            is_backfill: false,
            releases,
            pods_on_node: SmallVec::new(),
        })
    }
}

pub fn pods_of_replica(workload: &Workload, replica: u32) -> impl Iterator<Item = &Pod> {
    workload.shape().pods_of(replica).filter_map(|index| workload.pod(index))
}
