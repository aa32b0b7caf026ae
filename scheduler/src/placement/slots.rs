//! Counting slots, which is a quick way to see that a workload cannot fit.
//!
//! A node has a *slot* for each pod of one role that it could take. A workload needs as many slots
//! as it has pods in each role, all in one domain if it requires a topology level. Having them is
//! not enough, because the roles compete for the same nodes.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::PodNeeds;
use allot_domain::{NodeId, workloads::gpu_bytes};

use super::Placer;
use crate::index::{Capacity, Horizon, Host, Resident};

/// The pods of one role that a workload needs to start.
#[derive(Clone, Copy)]
pub struct RolePods<'a> {
    pub needs: &'a PodNeeds,
    pub count: usize,
}

/// The outcome of looking for one role's slots.
pub struct FoundSlots {
    pub are_enough: bool,
    /// The nodes that have slots. The search stops when it has enough.
    pub nodes: BTreeSet<NodeId>,
    pub nodes_counted: usize,
}

impl<'a> Placer<'a> {
    pub fn roles(&self) -> impl Iterator<Item = RolePods<'a>> + use<'a> {
        let counts = self.shape.counts(self.shape.0.min_replicas);
        counts.map(|(needs, count)| RolePods { needs, count: count as usize })
    }

    /// Returns the least GPU that a node must have free to have a slot for any of the roles.
    pub fn smallest_pod_gpu(&self) -> u64 {
        self.roles().map(|role| self.min_free_gpu(role.needs)).min().unwrap_or(0)
    }

    /// Returns how many such pods the node admits and has capacity for at `horizon`.
    pub fn slots(&self, host: &Host, pod: &PodNeeds, horizon: Horizon) -> usize {
        self.slots_in(host, host.free(horizon), pod, horizon)
    }

    /// Returns the slots that the node would have if the residents that `is_evictable` accepts were
    /// gone, along with the pods that are stopping.
    pub fn slots_after_evicting(
        &self,
        host: &Host,
        pod: &PodNeeds,
        is_evictable: impl Fn(&Resident) -> bool,
    ) -> usize {
        let mut evictable = host.residents.iter().filter(|resident| is_evictable(resident));
        let Some(first) = evictable.next() else { return self.slots(host, pod, Horizon::Later) };
        let mut free = host.free(Horizon::Later).clone();
        free.add(&first.occupies);
        for resident in evictable {
            free.add(&resident.occupies);
        }
        self.slots_in(host, &free, pod, Horizon::Later)
    }

    /// The count is exact, except that it can be too high for fractions of several GPUs.
    pub(super) fn slots_in(
        &self,
        host: &Host,
        free: &Capacity,
        pod: &PodNeeds,
        horizon: Horizon,
    ) -> usize {
        if !self.fits(host, free, pod) || !self.admits(host, pod, horizon) {
            return 0;
        }
        let times = |free: i64, needed: u64| (free as u64).checked_div(needed).unwrap_or(u64::MAX);
        let mut slots = times(free.cpu_millicores, pod.cpu_millicores)
            .min(times(free.memory_bytes, pod.memory_bytes));
        for (name, amount) in &pod.extended_resources {
            if let Some(index) = host.extended_index(name) {
                slots = slots.min(times(free.extended[index], *amount));
            }
        }
        if pod.gpu_devices > 0 {
            let shares = self.fitting_gpus(host, free, pod).map(|gpu| {
                times(free.gpu_bytes[gpu], gpu_bytes(pod, host.devices[gpu].usable_bytes))
            });
            slots = slots.min(shares.fold(0, u64::saturating_add) / u64::from(pod.gpu_devices));
        }
        // A pod may ask for nothing, and the bound keeps sums of slots from overflowing.
        slots.min(u32::MAX.into()) as usize
    }

    /// Looks for a role's slots on these nodes, which may repeat. `slots_on` counts one node's.
    pub fn find_slots(
        &self,
        role: RolePods<'_>,
        nodes: impl IntoIterator<Item = NodeId>,
        slots_on: impl Fn(&Host) -> usize,
    ) -> FoundSlots {
        let mut found = FoundSlots { are_enough: false, nodes: BTreeSet::new(), nodes_counted: 0 };
        let Some(depth) = self.required_depth() else { return found };
        let mut slots_by_domain: BTreeMap<u32, usize> = BTreeMap::new();
        for host in self.pool.hosts_of(nodes) {
            let slots = slots_on(host);
            found.nodes_counted += 1;
            if slots == 0 || !host.is_labelled_at(depth) || !found.nodes.insert(host.id()) {
                continue;
            }
            let in_domain = slots_by_domain.entry(host.domain_at(depth)).or_default();
            *in_domain += slots;
            if *in_domain >= role.count {
                found.are_enough = true;
                break;
            }
        }
        found
    }
}
