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

pub(crate) fn cordon(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
    on: bool,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, name)?;
    if node.cordoned != on {
        tx.emit(if on {
            Kind::NodeCordoned(node.id.into())
        } else {
            Kind::NodeUncordoned(node.id.into())
        })?;
    }
    Ok(updated(&node, node.cordoned != on, None))
}

/// Non-preemptible work leaves too: the machine is about to be worked on.
pub(crate) fn drain(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, name)?;
    cordon(tx, cluster, name, true)?;
    let replaced = replace_replicas_on(tx, &node)?;
    let displaced = displace_from(tx, node.id, EvictionRule::NodeDrained, |workload, _| {
        workload.replace_by.is_none() || !node.ready
    })?;
    let mut result = updated(&node, !node.cordoned || displaced + replaced > 0, leaving(displaced));
    if replaced > 0 {
        result.notes.push(format!(
            "inference replicas to be replaced: {replaced}; each serves until its replacement is ready, and then \
             finishes its open requests"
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
    let changed = labels != *node.set_labels;
    if changed {
        tx.emit(Kind::NodeLabelled(NodeLabelled { node_id: node.id.0, labels }))?;
    }
    let pool = pool_for(&tx.state, tx.state.node(node.id)?);
    let note = (pool != node.pool && !node.pods.is_empty()).then(|| {
        format!(
            "it takes no new work, and moves to pool {} once it is empty or drained",
            tx.state.pool_name(pool)
        )
    });
    Ok(updated(&node, changed, note))
}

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
        return Ok(updated(&node, false, None));
    }
    tx.emit(Kind::NodeTainted(NodeTainted { node_id: node.id.0, taints: taints.clone() }))?;
    taints.retain(|taint| taint.effect() == TaintEffect::NoExecute);
    let displaced = displace_from(tx, node.id, EvictionRule::NodeTainted, |workload, pod| {
        taints.iter().any(|taint| !tolerates(workload.shape().pod(pod.index), taint))
    })?;
    Ok(updated(&node, true, leaving(displaced)))
}

fn leaving(workloads: usize) -> Option<String> {
    (workloads > 0).then(|| {
        format!("workloads told to leave it: {workloads}; each has its grace period to stop")
    })
}

fn updated(node: &Node, changed: bool, note: Option<String>) -> ActionResult {
    let outcome = if changed { Outcome::Updated } else { Outcome::Unchanged };
    ActionResult {
        notes: note.into_iter().collect(),
        ..result("Node", &node.name, node.id.0, outcome)
    }
}
