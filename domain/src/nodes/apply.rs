//! Applies the events about nodes to the state.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    EntityType, GpuChange, Inventory, NodeEnrolled, NodeInventoried, NodeLabelled, NodeMoved,
    NodeTainted, keys,
};

use super::Node;
use crate::{ClusterId, Corrupt, NodeId, PoolId, State, Time, Touched};

/// Does the bookkeeping that every change to a node needs.
pub(crate) fn note_change(state: &mut State, id: NodeId, touched: &mut Touched) {
    touched.configured.insert(id);
    state.inputs += 1;
}

pub(crate) fn add(state: &mut State, enrolled: &NodeEnrolled) -> Result<(), Corrupt> {
    state.claim_name(EntityType::Node, enrolled.cluster_id, &enrolled.name, enrolled.id);
    let mut node = Node {
        id: NodeId(enrolled.id),
        name: enrolled.name.as_str().into(),
        cluster: ClusterId(enrolled.cluster_id),
        pool: PoolId(enrolled.pool_id),
        ..Node::default()
    };
    merge_labels(&mut node);
    state.nodes.insert(node.id, Arc::new(node));
    Ok(())
}

pub(crate) fn remove(state: &mut State, id: NodeId) -> Result<(), Corrupt> {
    let node = state.nodes.remove(&id).ok_or(Corrupt::Missing("node", id.0))?;
    state.names.remove(EntityType::Node, node.cluster.0, &node.name);
    recount_file_systems(state, &node.inventory, &Inventory::default());
    Ok(())
}

pub(crate) fn set_inventory(state: &mut State, change: &NodeInventoried) -> Result<(), Corrupt> {
    let id = NodeId(change.node_id);
    let old = state.node(id)?.inventory.clone();
    let new = change.inventory.clone().unwrap_or_default();
    recount_file_systems(state, &old, &new);

    let node = state.node_mut(id)?;
    // The event gives GPUs that are new to the node the next unused numbers, in order.
    for gpu in &new.gpus {
        if gpu.number as usize == node.gpu_uuids.len() {
            Arc::make_mut(&mut node.gpu_uuids).push(gpu.uuid.as_str().into());
        }
    }
    node.inventory = Arc::new(new);
    node.report_revision += 1;
    merge_labels(node);
    Ok(())
}

/// Records that a GPU is withheld from scheduling, or that it no longer is.
pub(crate) fn set_withheld(state: &mut State, change: &GpuChange) -> Result<(), Corrupt> {
    let node = state.node_mut(NodeId(change.node_id))?;
    node.report_revision += 1;
    let gpus = &mut Arc::make_mut(&mut node.inventory).gpus;
    let gpu = gpus.iter_mut().find(|gpu| gpu.uuid == change.uuid);
    let gpu = gpu.ok_or(Corrupt::Missing("a GPU of node", change.node_id))?;
    gpu.withheld.clone_from(&change.withheld);
    Ok(())
}

pub(crate) fn set_labels(state: &mut State, change: &NodeLabelled) -> Result<(), Corrupt> {
    let node = state.node_mut(NodeId(change.node_id))?;
    node.set_labels = Arc::new(change.labels.clone());
    merge_labels(node);
    Ok(())
}

pub(crate) fn set_taints(state: &mut State, change: &NodeTainted) -> Result<(), Corrupt> {
    state.node_mut(NodeId(change.node_id))?.taints = Arc::new(change.taints.clone());
    Ok(())
}

pub(crate) fn set_pool(state: &mut State, change: &NodeMoved) -> Result<(), Corrupt> {
    state.node_mut(NodeId(change.node_id))?.pool = PoolId(change.pool_id);
    Ok(())
}

pub(crate) fn mark_ready(state: &mut State, id: NodeId, time: Time) -> Result<(), Corrupt> {
    state.node_mut(id)?.ready = true;
    state.last_contact.insert(state.node(id)?.cluster, time);
    Ok(())
}

pub(crate) fn mark_not_ready(state: &mut State, id: NodeId, time: Time) -> Result<(), Corrupt> {
    state.node_mut(id)?.ready = false;
    state.last_contact.insert(state.node(id)?.cluster, time);
    Ok(())
}

pub(crate) fn cordon(state: &mut State, id: NodeId) -> Result<(), Corrupt> {
    state.node_mut(id)?.cordoned = true;
    Ok(())
}

pub(crate) fn uncordon(state: &mut State, id: NodeId) -> Result<(), Corrupt> {
    state.node_mut(id)?.cordoned = false;
    Ok(())
}

/// Updates the count of nodes with each file system, when one node's inventory changes.
fn recount_file_systems(state: &mut State, old: &Inventory, new: &Inventory) {
    let old: BTreeSet<_> = old.storage_classes.values().collect();
    let new: BTreeSet<_> = new.storage_classes.values().collect();
    for &id in new.difference(&old) {
        *state.nodes_with_file_system.entry(id.clone()).or_default() += 1;
    }
    for &id in old.difference(&new) {
        if let Some(count) = state.nodes_with_file_system.remove(id)
            && count > 1
        {
            state.nodes_with_file_system.insert(id.clone(), count - 1);
        }
    }
}

/// Works out the node's labels. Those that an administrator set override those that its agent
/// reported.
fn merge_labels(node: &mut Node) {
    let mut labels = node.inventory.labels.clone();
    labels.insert(keys::HOSTNAME.to_owned(), node.name.to_string());
    labels.extend(node.set_labels.iter().map(|(key, value)| (key.clone(), value.clone())));
    node.labels = Arc::new(labels);
}
