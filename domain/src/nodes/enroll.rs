//! Enrolling a node with its agent's login (the agent's NATS public key), and deleting a node.

use allot_bus_schemas::{
    ActionResult, ActorType, EnrollNode, EntityType, Login, NodeEnrolled, Outcome, Refusal,
    SignInMethod, change::Kind,
};

use super::{Node, liveness::give_up_pods};
use crate::{
    ClusterId, NodeId, Transaction,
    access::{Sender, logins},
    names::{check_count, check_node_name},
    outcome::result,
};

/// The most nodes in all clusters together.
const MAX_NODES: usize = 50_000;

/// Creates a node with this login, or replaces the login of the node that has the name.
pub(crate) fn enroll(
    tx: &mut Transaction,
    cluster: ClusterId,
    enroll: &EnrollNode,
) -> Result<ActionResult, Refusal> {
    check_node_name(&enroll.name)?;
    let result = match tx.state.names.get(EntityType::Node, cluster.0, &enroll.name) {
        Some(id) => {
            let node = tx.state.node(NodeId(id))?.clone();
            if *node.login == enroll.login {
                return Ok(result("Node", &enroll.name, id, Outcome::Unchanged));
            }
            check_idle(&node)?;
            revoke_login(tx, &node)?;
            let note =
                "its earlier login is revoked; it is not ready until an agent has the new one";
            let result = result("Node", &enroll.name, id, Outcome::Updated);
            ActionResult { notes: vec![note.into()], ..result }
        }
        None => {
            let id = add_node(tx, cluster, &enroll.name)?;
            result("Node", &enroll.name, id, Outcome::Created)
        }
    };
    logins::check_new(tx, &enroll.login)?;
    tx.emit(Kind::LoginCreated(Login {
        login: enroll.login.clone(),
        actor: Some(Sender::new(ActorType::Node, result.id).actor),
        method: SignInMethod::Key.into(),
        ..Login::default()
    }))?;
    Ok(result)
}

/// Creates a node in the pool `default`, and returns its id.
pub(super) fn add_node(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<u64, Refusal> {
    check_count(tx.state.nodes.len() + 1, MAX_NODES, "nodes")?;
    let id = tx.state.next_id();
    tx.emit(Kind::NodeEnrolled(NodeEnrolled {
        id,
        name: name.to_owned(),
        cluster_id: cluster.0,
        pool_id: tx.state.default_pool(cluster).0,
    }))?;
    Ok(id)
}

/// Refuses a ready node that has pods. Once the node's login is revoked, its agent could no longer
/// be told to stop those pods.
fn check_idle(node: &Node) -> Result<(), Refusal> {
    if node.ready && !node.pods.is_empty() {
        let name = &node.name;
        return Err(Refusal::conflict(format!(
            "node {name} still runs pods; `allot node drain {name}` first"
        )));
    }
    Ok(())
}

fn revoke_login(tx: &mut Transaction, node: &Node) -> Result<(), Refusal> {
    if node.ready {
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
    // It is enough that the pods have been told to leave. A node that cannot be trusted must be
    // removable even if it never reports that they have stopped.
    let is_drained = tx
        .state
        .pods_on(&node)
        .all(|(workload, pod)| pod.stopping || workload.replace_by.is_some());
    if !is_drained {
        check_idle(&node)?;
    }
    revoke_login(tx, &node)?;
    give_up_pods(tx, node.id)?;
    tx.emit(Kind::NodeDeleted(node.id.into()))?;
    let mut result = result("Node", name, node.id.0, Outcome::Deleted);
    if !node.pods.is_empty() {
        result.notes.push("its work is queued again, but may still run on the machine".into());
    }
    Ok(result)
}
