//! Choosing GPUs inside a node.

use std::{collections::BTreeMap, num::NonZero};

use allot_bus_schemas::{PodNeeds, Strategy};
use allot_domain::workloads::gpu_bytes;

use super::Placer;
use crate::index::{Capacity, GpuIndexes, Host};

impl Placer<'_> {
    /// Returns the indexes of the GPUs that the pod may use and that have enough memory free.
    pub(super) fn fitting_gpus(
        &self,
        host: &Host,
        free: &Capacity,
        pod: &PodNeeds,
    ) -> impl Iterator<Item = usize> {
        (0..host.devices.len()).filter(move |&gpu| {
            let usable_bytes = host.devices[gpu].usable_bytes;
            free.gpu_bytes[gpu] > 0
                && free.gpu_bytes[gpu] >= gpu_bytes(pod, usable_bytes) as i64
                && (pod.gpu_memory_bytes == 0 || usable_bytes >= self.min_gpu_bytes)
                && host.is_right_kind(gpu, pod)
        })
    }

    /// Chooses the fullest GPUs that fit, or the emptiest under the spread strategy, from the
    /// best-connected set that has enough of them.
    pub(super) fn choose_gpus(&self, host: &Host, free: &Capacity, pod: &PodNeeds) -> GpuIndexes {
        let wanted = pod.gpu_devices as usize;
        let mut gpus: GpuIndexes = self.fitting_gpus(host, free, pod).collect();
        if self.pool.rules.device == Strategy::Spread && self.pool.request_mix.is_none() {
            gpus.sort_by_key(|&gpu| -free.gpu_bytes[gpu]);
        } else {
            gpus.sort_by_key(|&gpu| free.gpu_bytes[gpu]);
        }
        if wanted > 1
            && gpus.len() > wanted
            && let Some(connected) = self.best_connected_set(host, &gpus, wanted)
        {
            gpus = connected;
        }
        gpus.truncate(wanted);
        gpus.sort_unstable();
        gpus
    }

    /// GPUs that share both a link group (such as NVLink) and a NUMA node are best. After those, a
    /// NUMA-aware pool prefers a shared PCIe switch or NUMA node, and other pools prefer a shared
    /// link group.
    fn best_connected_set(&self, host: &Host, gpus: &[usize], wanted: usize) -> Option<GpuIndexes> {
        let link_group = |gpu: usize| NonZero::new(host.devices[gpu].link_group);
        let pcie_group = |gpu: usize| NonZero::new(host.devices[gpu].pcie_group);
        let numa_node = |gpu: usize| Some(host.devices[gpu].numa_node);

        let linked = || smallest_set(gpus, wanted, link_group);
        let nearby = || {
            smallest_set(gpus, wanted, pcie_group).or_else(|| smallest_set(gpus, wanted, numa_node))
        };
        let both = smallest_set(gpus, wanted, |gpu| link_group(gpu).zip(numa_node(gpu)));
        if self.pool.rules.numa_aware {
            both.or_else(nearby).or_else(linked)
        } else {
            both.or_else(linked).or_else(nearby)
        }
    }

    pub(super) fn fits_one_numa_node(&self, host: &Host, free: &Capacity, pod: &PodNeeds) -> bool {
        let wanted = pod.gpu_devices as usize;
        if wanted <= 1 {
            return true;
        }
        let gpus: GpuIndexes = self.fitting_gpus(host, free, pod).collect();
        smallest_set(&gpus, wanted, |gpu| Some(host.devices[gpu].numa_node)).is_some()
    }
}

/// Groups the GPUs by `set_of`, and returns the smallest set that has enough of them. That leaves
/// the larger sets whole for larger pods.
fn smallest_set<K: Ord>(
    gpus: &[usize],
    wanted: usize,
    set_of: impl Fn(usize) -> Option<K>,
) -> Option<GpuIndexes> {
    let mut sets: BTreeMap<K, GpuIndexes> = BTreeMap::new();
    for &gpu in gpus {
        if let Some(set) = set_of(gpu) {
            sets.entry(set).or_default().push(gpu);
        }
    }
    sets.into_values().filter(|set| set.len() >= wanted).min_by_key(|set| set.len())
}
