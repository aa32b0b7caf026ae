//! Taking pods off a node that cannot keep them. It is no preemption, and uses up no retry.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Eviction, EvictionRule, Refusal, change::Kind};

use super::{Pod, Workload, report::conclude};
use crate::{NodeId, Transaction, WorkloadId, nodes::Node};

/// How long a drain waits for a replica's replacement. A large model needs some ten minutes to be fetched and loaded.
const REPLACEMENT_TIMEOUT_SECONDS: u32 = 15 * 60;

/// Marks the inference replicas on a drained node for replacement, and returns how many it marked. They go on serving
/// until their set retires them.
pub(crate) fn replace_replicas_on(tx: &mut Transaction, node: &Node) -> Result<usize, Refusal> {
    // A replica on a silent node gets no requests, so nothing is gained by keeping it.
    if !node.ready {
        return Ok(0);
    }
    let mut replicas = BTreeSet::new();
    for (workload, pod) in tx.state.pods_on(node) {
        let is_replica =
            workload.member_of.is_some_and(|member| tx.state.services.contains(&member.set));
        if is_replica && pod.is_held() && pod.started && workload.replace_by.is_none() {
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

/// Displaces the chosen pods of the node, and returns how many workloads they belong to.
pub(crate) fn displace_from(
    tx: &mut Transaction,
    node: NodeId,
    rule: EvictionRule,
    chosen: impl Fn(&Workload, &Pod) -> bool,
) -> Result<usize, Refusal> {
    let mut leaving: BTreeMap<WorkloadId, Vec<u32>> = BTreeMap::new();
    for (workload, pod) in tx.state.pods_on(tx.state.node(node)?) {
        if pod.is_held() && chosen(workload, pod) {
            leaving.entry(workload.id()).or_default().push(pod.index);
        }
    }
    for (id, pods) in &leaving {
        displace(tx, *id, pods, rule, node)?;
    }
    Ok(leaving.len())
}

/// A replica goes whole. If that leaves the workload below its minimum, all of it stops and queues again.
pub(super) fn displace(
    tx: &mut Transaction,
    id: WorkloadId,
    pods: &[u32],
    rule: EvictionRule,
    node: NodeId,
) -> Result<(), Refusal> {
    let workload = tx.state.workload(id)?;
    let shape = workload.shape();
    let eviction =
        Eviction { workload_id: id.0, rule: rule.into(), node_id: node.0, ..Eviction::default() };
    let replicas: Option<BTreeSet<u32>> =
        pods.iter().map(|index| shape.replica_of(*index)).collect();
    // The others meet at the first pod, unless each replica has a leader of its own.
    let is_meeting_place =
        shape.0.leader.is_none() && workload.spec().distributed_framework != 0 && pods.contains(&0);
    match replicas.filter(|lost| {
        !is_meeting_place && workload.replicas() >= shape.0.min_replicas + lost.len() as u32
    }) {
        Some(lost) => {
            let pods = lost.into_iter().flat_map(|replica| shape.pods_of(replica)).collect();
            tx.emit(Kind::WorkloadShrunk(Eviction { pods, ..eviction }))?;
            conclude(tx, id)
        }
        None => Ok(tx.emit(Kind::WorkloadEvicted(eviction))?),
    }
}
