//! How the free GPU memory of a pool is scattered, and what moving pods could make of it.
//!
//! On a full site the gaps that fractions leave add up to many GPUs, although no whole GPU can be
//! had from them. Consolidation, which moves pods to free whole GPUs, reads these figures to skip a
//! search that cannot succeed.
//!
//! A pod that moves must go into a gap that holds it, or else onto a GPU that is wholly free. So
//! emptying one GPU frees all of its memory, but its pods that fit in no gap take up memory on free
//! GPUs. The net gain is that GPU's *saving*. A request for more whole GPUs than are free can be
//! met only if the savings on the nodes that it would use cover the missing GPUs.
//!
//! The figures are in bytes, so they apply only to a pool whose GPUs are all of one size.

use std::{cmp::Reverse, collections::BTreeSet, sync::OnceLock};

use allot_bus_schemas::PodNeeds;
use allot_domain::{NodeId, workloads::gpu_bytes};

use super::{Horizon, Host, Pool, Resident, Update, free_capacity::FreeCapacityIndex};

#[derive(Clone, Default)]
pub(super) struct GapIndex {
    free_gpu_count: u64,
    /// The nodes that have a partly used GPU, by the most that one such GPU has free.
    by_largest_gap: FreeCapacityIndex,
    /// The nodes on which a preemptible pod has a fraction of a GPU.
    with_fractions: BTreeSet<NodeId>,
    /// The sum of the savings on each node that has any, the highest first.
    savings: OnceLock<Vec<(Reverse<u64>, NodeId)>>,
}

impl GapIndex {
    /// Adds or removes a schedulable node.
    pub(super) fn update(&mut self, update: Update, host: &Host) {
        self.savings = OnceLock::new();
        let mut largest_gap = 0;
        for (device, &free_bytes) in host.devices.iter().zip(&host.free(Horizon::Later).gpu_bytes) {
            if free_bytes < device.usable_bytes as i64 {
                largest_gap = largest_gap.max(free_bytes);
            } else if update == Update::Add {
                self.free_gpu_count += 1;
            } else {
                self.free_gpu_count -= 1;
            }
        }
        if largest_gap > 0 {
            self.by_largest_gap.update(update, host.id(), largest_gap as u64);
        }
        if host.residents.iter().any(|resident| resident.has_fraction) {
            update.apply_to_set(&mut self.with_fractions, host.id());
        }
    }
}

/// The gaps of a pool whose GPUs are all of one size.
#[derive(Clone, Copy)]
pub struct Gaps<'a> {
    pool: &'a Pool,
    gpu_bytes: u64,
    /// What the wholly free GPUs have together.
    whole_free_bytes: u64,
    largest_gap_bytes: u64,
}

impl Pool {
    /// Returns `None` if the pool's GPUs differ in size.
    pub fn gaps(&self) -> Option<Gaps<'_>> {
        if self.gpu_sizes_bytes.len() != 1 {
            return None;
        }
        let gpu_bytes = self.largest_gpu_bytes();
        Some(Gaps {
            pool: self,
            gpu_bytes,
            whole_free_bytes: self.gap_index.free_gpu_count.saturating_mul(gpu_bytes),
            largest_gap_bytes: self.gap_index.by_largest_gap.max_free(None),
        })
    }
}

impl<'a> Gaps<'a> {
    /// Whether the pool has a gap or enough free GPUs for the pod to move to.
    pub fn might_take(&self, resident: &Resident) -> bool {
        let taken = resident.occupies.gpu_bytes.iter().map(|bytes| *bytes as u64);
        saturating_sum(taken.filter(|bytes| *bytes > self.largest_gap_bytes))
            <= self.whole_free_bytes
    }

    /// Like [`Self::might_take`], from a pod's request.
    pub fn might_take_pod(&self, pod: &PodNeeds) -> bool {
        let bytes = gpu_bytes(pod, self.gpu_bytes);
        bytes <= self.largest_gap_bytes
            || bytes.saturating_mul(pod.gpu_devices.into()) <= self.whole_free_bytes
    }

    /// Whether moving pods might free this many whole GPUs on at most this many nodes.
    pub fn might_yield(&self, gpu_count: u64, node_count: usize) -> bool {
        let missing_bytes = self.missing_bytes(gpu_count);
        if missing_bytes == 0 {
            return true;
        }
        let best = self.savings().iter().take(node_count);
        saturating_sum(best.map(|(Reverse(bytes), _)| *bytes)) >= missing_bytes
    }

    /// Returns the nodes that might each yield this many whole GPUs, or `None` if any node might.
    pub fn nodes_that_might_yield(
        &self,
        gpu_count: u64,
    ) -> Option<impl Iterator<Item = NodeId> + use<'a>> {
        let missing_bytes = self.missing_bytes(gpu_count);
        if missing_bytes == 0 {
            return None;
        }
        let savings = self.savings().iter();
        let enough = savings.take_while(move |(Reverse(bytes), _)| *bytes >= missing_bytes);
        Some(enough.map(|(_, node)| *node))
    }

    fn missing_bytes(&self, gpu_count: u64) -> u64 {
        gpu_count.saturating_mul(self.gpu_bytes).saturating_sub(self.whole_free_bytes)
    }

    fn savings(&self) -> &'a [(Reverse<u64>, NodeId)] {
        let index = &self.pool.gap_index;
        index.savings.get_or_init(|| {
            let mut savings = Vec::new();
            for host in index.with_fractions.iter().filter_map(|id| self.pool.hosts.get(id)) {
                let bytes =
                    saturating_sum((0..host.devices.len()).map(|gpu| self.saving(host, gpu)));
                if bytes > 0 {
                    savings.push((Reverse(bytes), host.id()));
                }
            }
            savings.sort_unstable();
            savings
        })
    }

    fn saving(&self, host: &Host, gpu: usize) -> u64 {
        let is_whole = |horizon| host.free(horizon).gpu_bytes[gpu] == self.gpu_bytes as i64;
        if is_whole(Horizon::Later) || !is_whole(Horizon::AllPreempted) {
            return 0;
        }
        let taken = host.residents.iter().map(|resident| resident.occupies.gpu_bytes[gpu] as u64);
        // Memory that is neither free nor used by a resident (a running preemptible pod) is held
        // for a workload that is about to start, so it cannot be moved.
        let free_bytes = host.free(Horizon::Later).gpu_bytes[gpu];
        let is_all_residents =
            taken.clone().sum::<u64>() as i64 + free_bytes >= self.gpu_bytes as i64;
        let beyond_gaps: u64 = taken.filter(|bytes| *bytes > self.largest_gap_bytes).sum();
        if !is_all_residents || beyond_gaps > self.whole_free_bytes {
            return 0;
        }
        self.gpu_bytes.saturating_sub(beyond_gaps)
    }
}

/// A node reports the size of its GPUs itself, so sums over several GPUs may be of any size.
fn saturating_sum(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}
