//! Takes pods off a node that cannot keep them, such as one that is drained or lost.
//!
//! Displacement is not the workload's fault, so it counts neither as a preemption nor as a retry.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Eviction, EvictionRule, Refusal, change::Kind};

use super::{Pod, Workload, ending::finish_if_done};
use crate::{Corrupt, NodeId, Transaction, WorkloadId, nodes::Node};

/// How long a drain waits for a replica's replacement. A large model needs about ten minutes to be
/// fetched and loaded.
const REPLACEMENT_TIMEOUT_SECONDS: u32 = 15 * 60;

/// Marks the inference replicas on a drained node for replacement, and returns how many it marked.
/// They go on serving until the inference workload that they belong to removes them.
pub(crate) fn replace_replicas_on(tx: &mut Transaction, node: &Node) -> Result<usize, Refusal> {
    // A replica on a silent node gets no requests, so nothing is gained by keeping it.
    if !node.ready {
        return Ok(0);
    }
    let mut replicas = BTreeSet::new();
    for (workload, pod) in tx.state.pods_on(node) {
        let is_replica =
            workload.member_of.is_some_and(|member| tx.state.services.contains(&member.set));
        if is_replica && pod.is_charged() && pod.started && workload.replace_by.is_none() {
            replicas.insert(workload.id());
        }
    }
    for replica in &replicas {
        tx.emit(Kind::WorkloadShrunk(Eviction {
            workload_id: replica.0,
            rule: EvictionRule::NodeDrained.into(),
            node_id: node.id.0,
            replace_within_seconds: REPLACEMENT_TIMEOUT_SECONDS,
            ..Eviction::default()
        }))?;
    }
    Ok(replicas.len())
}

/// Displaces the chosen pods of a node, and returns how many workloads they belong to.
pub(crate) fn displace_from(
    tx: &mut Transaction,
    node: NodeId,
    rule: EvictionRule,
    is_chosen: impl Fn(&Workload, &Pod) -> bool,
) -> Result<usize, Refusal> {
    let mut pods_by_workload: BTreeMap<WorkloadId, Vec<u32>> = BTreeMap::new();
    for (workload, pod) in tx.state.pods_on(tx.state.node(node)?) {
        if pod.is_charged() && is_chosen(workload, pod) {
            pods_by_workload.entry(workload.id()).or_default().push(pod.index);
        }
    }
    for (id, pods) in &pods_by_workload {
        displace(tx, *id, pods, rule, node)?;
    }
    Ok(pods_by_workload.len())
}

/// Displaces some pods of one workload. The workload shrinks if it can go on without them.
/// Otherwise all its pods stop, and it returns to the queue.
pub(super) fn displace(
    tx: &mut Transaction,
    id: WorkloadId,
    pods: &[u32],
    rule: EvictionRule,
    node: NodeId,
) -> Result<(), Corrupt> {
    let eviction =
        Eviction { workload_id: id.0, rule: rule.into(), node_id: node.0, ..Eviction::default() };
    match pods_to_drop(tx.state.workload(id)?, pods) {
        Some(pods) => {
            tx.emit(Kind::WorkloadShrunk(Eviction { pods, ..eviction }))?;
            finish_if_done(tx, id)
        }
        None => tx.emit(Kind::WorkloadEvicted(eviction)),
    }
}

/// Returns all pods of the replicas that the displaced pods belong to, or `None` if the workload
/// cannot go on without those replicas.
fn pods_to_drop(workload: &Workload, displaced: &[u32]) -> Option<Vec<u32>> {
    let shape = workload.shape();
    // The pods of a distributed framework all connect to the first pod to find each other, unless
    // each replica has a leader of its own.
    let meets_at_first_pod = shape.0.leader.is_none() && workload.spec().distributed_framework != 0;
    if meets_at_first_pod && displaced.contains(&0) {
        return None;
    }
    let mut replicas = BTreeSet::new();
    for index in displaced {
        // The master belongs to no replica, and the workload cannot do without it.
        replicas.insert(shape.replica_of(*index)?);
    }
    if workload.replicas() < shape.0.min_replicas + replicas.len() as u32 {
        return None;
    }
    Some(replicas.into_iter().flat_map(|replica| shape.pods_of(replica)).collect())
}
