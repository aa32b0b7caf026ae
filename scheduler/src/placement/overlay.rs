//! Tentative changes to a pool's free capacity.

use std::collections::BTreeMap;

use allot_domain::{
    NodeId,
    workloads::{Pod, Workload},
};

use crate::index::{Capacity, Horizon, Host, Pool};

/// A pool's free capacity as it would be after placements and evictions that are only being
/// considered. It copies a node's capacity when that is first changed, and never alters the pool
/// itself.
#[derive(Clone)]
pub struct Overlay {
    /// Which pods count as occupying the nodes before any change is made.
    pub horizon: Horizon,
    changed: BTreeMap<NodeId, Capacity>,
}

impl Overlay {
    pub fn new(horizon: Horizon) -> Self {
        Self { horizon, changed: BTreeMap::new() }
    }

    pub fn free<'a>(&'a self, host: &'a Host) -> &'a Capacity {
        self.changed.get(&host.id()).unwrap_or(host.free(self.horizon))
    }

    pub fn free_mut(&mut self, host: &Host) -> &mut Capacity {
        self.changed.entry(host.id()).or_insert_with(|| host.free(self.horizon).clone())
    }

    /// Frees what a running pod occupies.
    pub fn remove_pod(&mut self, pool: &Pool, workload: &Workload, pod: &Pod) {
        if let Some(host) = pool.hosts.get(&pod.node) {
            host.release(self.free_mut(host), workload.shape().pod(pod.index), &pod.gpus);
        }
    }

    /// Undoes [`Self::remove_pod`].
    pub fn restore_pod(&mut self, pool: &Pool, workload: &Workload, pod: &Pod) {
        if let Some(host) = pool.hosts.get(&pod.node) {
            host.allocate(self.free_mut(host), workload.shape().pod(pod.index), &pod.gpus);
        }
    }

    /// Frees everything that a running workload holds.
    pub fn remove_workload(&mut self, pool: &Pool, workload: &Workload) {
        for pod in workload.pods.iter().filter(|pod| pod.is_charged()) {
            self.remove_pod(pool, workload, pod);
        }
    }

    pub fn changed_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.changed.keys().copied()
    }

    pub fn has_changed(&self, node: NodeId) -> bool {
        self.changed.contains_key(&node)
    }
}
