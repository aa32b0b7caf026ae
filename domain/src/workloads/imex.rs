//! IMEX channels, through which a gang's pods share GPU memory across the nodes of an NVLink
//! domain.
//!
//! Pods with the same channel can map each other's memory, so within one domain each channel
//! belongs to one workload. Channels count from 1, and 0 means none. NVIDIA also calls a domain a
//! clique, and its nodes have the same value of the label `nvidia.com/gpu.clique`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus_schemas::{Placement, WorkloadKind, keys};

use crate::{NodeId, State, WorkloadId, nodes::Node};

/// Gives a channel to each GPU pod of a distributed workload's placement, where its node has one.
pub fn assign_imex_channels(state: &State, placement: &mut Placement) {
    let id = WorkloadId(placement.workload_id);
    let Some(workload) = state.workloads.get(&id) else { return };
    if workload.submitted.kind() != WorkloadKind::Distributed {
        return;
    }
    let mut by_clique = BTreeMap::new();
    for pod in placement.pods.iter_mut().filter(|pod| !pod.gpus.is_empty()) {
        let Some(node) = state.nodes.get(&NodeId(pod.node_id)) else { continue };
        let Some(clique) = node.label(keys::CLIQUE) else { continue };
        let channel = *by_clique.entry(clique).or_insert_with(|| channel_in(state, clique, id));
        pod.imex_channel = if channel <= node.inventory.imex_channels { channel } else { 0 };
    }
}

/// Returns the channel that the workload already has in a domain, or else the lowest free one.
fn channel_in(state: &State, clique: &str, workload: WorkloadId) -> u32 {
    let is_in_domain =
        |node: &&Arc<Node>| node.label(keys::CLIQUE).is_some_and(|label| label == clique);
    let nodes = state.nodes.values().filter(is_in_domain);
    let mut taken = BTreeSet::new();
    for (owner, pod) in nodes.flat_map(|node| state.pods_on(node)) {
        if owner.id() == workload && pod.imex_channel != 0 {
            return pod.imex_channel;
        }
        taken.insert(pod.imex_channel);
    }
    (1..).find(|channel| !taken.contains(channel)).unwrap_or(0)
}
