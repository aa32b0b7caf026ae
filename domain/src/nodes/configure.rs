//! What administrators do to a node: cordon, drain, label and taint.

use allot_bus_schemas::{
    ActionResult, EvictionRule, LabelNode, NodeLabelled, NodeTainted, Outcome, Refusal,
    TaintEffect, TaintNode, change::Kind,
};

use super::{Node, matching::tolerates};
use crate::{
    ClusterId, Transaction,
    names::{check_count, check_label},
    organization::pool_for,
    outcome::result,
    workloads::{displace_from, replace_replicas_on},
};

pub(super) const MAX_LABELS: usize = 256;
const MAX_TAINTS: usize = 64;

/// Closes a node to new pods. The pods that are already there keep running.
pub(crate) fn cordon(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, name)?;
    if node.cordoned {
        return Ok(result_for(&node, Outcome::Unchanged));
    }
    tx.emit(Kind::NodeCordoned(node.id.into()))?;
    Ok(result_for(&node, Outcome::Updated))
}

pub(crate) fn uncordon(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, name)?;
    if !node.cordoned {
        return Ok(result_for(&node, Outcome::Unchanged));
    }
    tx.emit(Kind::NodeUncordoned(node.id.into()))?;
    Ok(result_for(&node, Outcome::Updated))
}

/// Cordons a node and evicts its workloads. Non-preemptible workloads are evicted too, because the
/// machine is about to be worked on.
pub(crate) fn drain(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, name)?;
    let mut result = cordon(tx, cluster, name)?;
    let replaced = replace_replicas_on(tx, &node)?;
    // An inference replica keeps serving until it is replaced, unless its node is down anyway.
    let evicted = displace_from(tx, node.id, EvictionRule::NodeDrained, |workload, _| {
        workload.replace_by.is_none() || !node.ready
    })?;
    if evicted + replaced > 0 {
        result.set_result(Outcome::Updated);
    }
    note_evictions(&mut result, evicted);
    if replaced > 0 {
        result.notes.push(format!(
            "inference replicas to be replaced: {replaced}; each serves until its replacement is \
             ready, and then finishes its open requests"
        ));
    }
    Ok(result)
}

pub(crate) fn label(
    tx: &mut Transaction,
    cluster: ClusterId,
    change: &LabelNode,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, &change.name)?;
    let mut labels = (*node.set_labels).clone();
    for key in &change.remove {
        if labels.remove(key).is_none() && node.label(key).is_some() {
            let message = format!(
                "the label {key} comes from the node itself; it can be overridden, but not removed"
            );
            return Err(Refusal::invalid(message));
        }
    }
    for (key, value) in &change.set {
        check_label(key, value)?;
        labels.insert(key.clone(), value.clone());
    }
    check_count(labels.len(), MAX_LABELS, "labels on one node")?;
    let mut result = result_for(&node, Outcome::Unchanged);
    if labels != *node.set_labels {
        tx.emit(Kind::NodeLabelled(NodeLabelled { node_id: node.id.0, labels }))?;
        result.set_result(Outcome::Updated);
    }
    let pool = pool_for(&tx.state, tx.state.node(node.id)?);
    if pool != node.pool && !node.pods.is_empty() {
        result.notes.push(format!(
            "it takes no new work, and moves to pool {} once it is empty or drained",
            tx.state.pool_name(pool)
        ));
    }
    Ok(result)
}

/// Adds and removes taints, and evicts the pods that do not tolerate a `NoExecute` taint.
pub(crate) fn taint(
    tx: &mut Transaction,
    cluster: ClusterId,
    change: &TaintNode,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, &change.name)?;
    check_count(change.set.len(), MAX_TAINTS, "taints on one node")?;
    let mut taints = (*node.taints).clone();
    taints.retain(|taint| !change.remove.contains(&taint.key));
    for taint in &change.set {
        check_label(&taint.key, &taint.value)?;
        if matches!(taint.effect(), TaintEffect::Unspecified | TaintEffect::Any) {
            return Err(
                Refusal::invalid("use NoSchedule, PreferNoSchedule or NoExecute").within("effect")
            );
        }
        taints.retain(|old| (&old.key, old.effect) != (&taint.key, taint.effect));
        taints.push(taint.clone());
    }
    taints.sort_by(|a, b| (&a.key, a.effect).cmp(&(&b.key, b.effect)));
    check_count(taints.len(), MAX_TAINTS, "taints on one node")?;
    if taints == *node.taints {
        return Ok(result_for(&node, Outcome::Unchanged));
    }
    tx.emit(Kind::NodeTainted(NodeTainted { node_id: node.id.0, taints: taints.clone() }))?;
    taints.retain(|taint| taint.effect() == TaintEffect::NoExecute);
    let evicted = displace_from(tx, node.id, EvictionRule::NodeTainted, |workload, pod| {
        taints.iter().any(|taint| !tolerates(workload.shape().pod(pod.index), taint))
    })?;
    let mut result = result_for(&node, Outcome::Updated);
    note_evictions(&mut result, evicted);
    Ok(result)
}

fn note_evictions(result: &mut ActionResult, count: usize) {
    if count > 0 {
        let note =
            format!("workloads told to leave it: {count}; each has its grace period to stop");
        result.notes.push(note);
    }
}

fn result_for(node: &Node, outcome: Outcome) -> ActionResult {
    result("Node", &node.name, node.id.0, outcome)
}
