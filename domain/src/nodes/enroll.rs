//! Giving a node an identity, and taking it away.

use allot_bus_schemas::{
    ActionResult, ActorType, EnrollNode, EntityType, Login, NodeEnrolled, Outcome, Refusal,
    SignInMethod, change::Kind,
};

use super::{Node, report::give_up_pods};
use crate::{
    ClusterId, NodeId, Transaction,
    access::{Sender, logins},
    names::{check_count, check_node_name},
    outcome::result,
};

const MAX_NODES: usize = 50_000;

pub(crate) fn enroll(
    tx: &mut Transaction,
    cluster: ClusterId,
    enroll: &EnrollNode,
) -> Result<ActionResult, Refusal> {
    check_node_name(&enroll.name)?;
    let known = tx.state.names.get(EntityType::Node, cluster.0, &enroll.name);
    let id = known.unwrap_or(tx.state.next_id());
    let outcome = match tx.state.nodes.get(&NodeId(id)).cloned() {
        Some(node) if *node.login == enroll.login => {
            return Ok(result("Node", &enroll.name, id, Outcome::Unchanged));
        }
        Some(node) => {
            revoke(tx, &node, false)?;
            Outcome::Updated
        }
        None => {
            add_node(tx, cluster, &enroll.name)?;
            Outcome::Created
        }
    };
    logins::check_new(tx, &enroll.login)?;
    let (actor, method) = (Some(Sender::new(ActorType::Node, id).actor), SignInMethod::Key.into());
    tx.emit(Kind::LoginCreated(Login {
        login: enroll.login.clone(),
        actor,
        method,
        ..Login::default()
    }))?;
    let notes = known.map(|_| {
        "its earlier login is revoked; it is not ready until an agent has the new one".to_owned()
    });
    Ok(ActionResult {
        notes: notes.into_iter().collect(),
        ..result("Node", &enroll.name, id, outcome)
    })
}

pub(super) fn add_node(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<u64, Refusal> {
    check_count(tx.state.nodes.len() + 1, MAX_NODES, "nodes")?;
    let (id, pool_id) = (tx.state.next_id(), tx.state.default_pool(cluster).0);
    tx.emit(Kind::NodeEnrolled(NodeEnrolled {
        id,
        name: name.to_owned(),
        cluster_id: cluster.0,
        pool_id,
    }))?;
    Ok(id)
}

/// Once its login is gone the agent can no longer be told to stop anything.
fn revoke(tx: &mut Transaction, node: &Node, even_if_busy: bool) -> Result<(), Refusal> {
    if node.ready {
        if !node.pods.is_empty() && !even_if_busy {
            return Err(Refusal::conflict(format!(
                "node {0} still runs pods; `allot node drain {0}` first",
                node.name
            )));
        }
        tx.emit(Kind::NodeNotReady(node.id.into()))?;
    }
    logins::end(tx, &node.login)
}

pub(crate) fn delete(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let node = tx.state.find_node(cluster, name)?;
    // A node that cannot be trusted must be removable, even if it never reports that its pods have stopped.
    let is_drained = tx
        .state
        .pods_on(&node)
        .all(|(workload, pod)| pod.stopping || workload.replace_by.is_some());
    revoke(tx, &node, is_drained)?;
    give_up_pods(tx, node.id)?;
    tx.emit(Kind::NodeDeleted(node.id.into()))?;
    let notes = (!node.pods.is_empty())
        .then(|| "its work is queued again, but may still run on the machine".to_owned());
    Ok(ActionResult {
        notes: notes.into_iter().collect(),
        ..result("Node", name, node.id.0, Outcome::Deleted)
    })
}
