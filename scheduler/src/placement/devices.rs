//! Choosing GPUs inside a node.

use std::collections::BTreeMap;

use allot_bus_schemas::{PodNeeds, Strategy};
use allot_domain::workloads::gpu_bytes;

use super::Placer;
use crate::index::{Gpus, Host, Room};

impl Placer<'_> {
    /// The places of the GPUs that have room for the pod's slice.
    pub(super) fn fitting_gpus(
        &self,
        host: &Host,
        room: &Room,
        pod: &PodNeeds,
    ) -> impl Iterator<Item = usize> {
        let affordable = move |offered| pod.gpu_memory_bytes == 0 || offered >= self.smallest_gpu;
        (0..host.devices.len()).filter(move |&place| {
            let offered = host.devices[place].offered;
            room.gpus[place] > 0
                && room.gpus[place] >= gpu_bytes(pod, offered) as i64
                && affordable(offered)
                && host.suits(place, pod)
        })
    }

    /// The fullest or emptiest GPUs that fit, from the best-connected set that has enough of them.
    pub(super) fn choose_gpus(&self, host: &Host, room: &Room, pod: &PodNeeds) -> Gpus {
        let wanted = pod.gpu_devices as usize;
        let mut fitting: Gpus = self.fitting_gpus(host, room, pod).collect();
        let spread = self.pool.rules.device == Strategy::Spread && self.pool.mix.is_none();
        fitting.sort_by_key(|&place| if spread { -room.gpus[place] } else { room.gpus[place] });
        if wanted > 1 && fitting.len() > wanted {
            let link =
                |place: usize| Some(host.devices[place].link_group).filter(|group| *group != 0);
            let numa = |place: usize| Some(host.devices[place].numa_node);
            let both = tightest_set(&fitting, wanted, |place| link(place).zip(numa(place)));
            let linked = || tightest_set(&fitting, wanted, link);
            let switch =
                |place: usize| Some(host.devices[place].pcie_group).filter(|group| *group != 0);
            let near = || {
                tightest_set(&fitting, wanted, switch)
                    .or_else(|| tightest_set(&fitting, wanted, numa))
            };
            let set = if self.pool.rules.numa_aware {
                both.or_else(near).or_else(linked)
            } else {
                both.or_else(linked).or_else(near)
            };
            fitting = set.unwrap_or(fitting);
        }
        fitting.truncate(wanted);
        fitting.sort_unstable();
        fitting
    }

    pub(super) fn fits_one_numa_node(&self, host: &Host, room: &Room, pod: &PodNeeds) -> bool {
        let fitting: Gpus = self.fitting_gpus(host, room, pod).collect();
        let wanted = pod.gpu_devices as usize;
        wanted <= 1
            || tightest_set(&fitting, wanted, |place| Some(host.devices[place].numa_node)).is_some()
    }
}

/// The smallest set that suffices, which leaves the larger sets whole for larger pods.
fn tightest_set<K: Ord>(
    places: &[usize],
    wanted: usize,
    set_of: impl Fn(usize) -> Option<K>,
) -> Option<Gpus> {
    let mut sets: BTreeMap<K, Gpus> = BTreeMap::new();
    for &place in places {
        if let Some(set) = set_of(place) {
            sets.entry(set).or_default().push(place);
        }
    }
    sets.into_values().filter(|set| set.len() >= wanted).min_by_key(|set| set.len())
}
