//! IMEX channels, through which a gang's pods share GPU memory across the nodes of one NVLink domain.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Placement, WorkloadKind, keys};

use crate::{NodeId, State, WorkloadId, nodes::Node};

/// In each domain, gives the pods their workload's channel there, or else the lowest that nobody holds.
pub fn assign_imex_channels(state: &State, placement: &mut Placement) {
    let workload = state.workloads.get(&WorkloadId(placement.workload_id));
    let Some(workload) =
        workload.filter(|workload| workload.submitted.kind() == WorkloadKind::Distributed)
    else {
        return;
    };
    let mut chosen = BTreeMap::new();
    for pod in placement.pods.iter_mut().filter(|pod| !pod.gpus.is_empty()) {
        let Some(node) = state.nodes.get(&NodeId(pod.node_id)) else { continue };
        let Some(clique) = node.label(keys::CLIQUE) else { continue };
        let channel =
            *chosen.entry(clique).or_insert_with(|| channel_for(state, workload.id(), node));
        pod.imex_channel = if channel <= node.inventory.imex_channels { channel } else { 0 };
    }
}

fn channel_for(state: &State, workload: WorkloadId, member: &Node) -> u32 {
    let domain =
        state.nodes.values().filter(|node| node.label(keys::CLIQUE) == member.label(keys::CLIQUE));
    let mut taken = BTreeSet::new();
    for (holder, pod) in
        domain.flat_map(|node| state.pods_on(node)).filter(|(_, pod)| pod.imex_channel != 0)
    {
        if holder.id() == workload {
            return pod.imex_channel;
        }
        taken.insert(pod.imex_channel);
    }
    (1..).find(|channel| !taken.contains(channel)).unwrap_or(0)
}
