//! Folds the events of nodes into the state.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{EntityType, Inventory, change::Kind, keys};

use super::Node;
use crate::{ClusterId, Corrupt, NodeId, PoolId, State, Time, Touched, entity_of};

pub(crate) fn apply(
    state: &mut State,
    kind: &Kind,
    time: Time,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    let id = NodeId(entity_of(kind).1);
    touched.configured.insert(id);
    state.inputs += 1;
    match kind {
        Kind::NodeEnrolled(enrolled) => {
            state.claim_name(EntityType::Node, enrolled.cluster_id, &enrolled.name, id.0);
            let (cluster, pool) = (ClusterId(enrolled.cluster_id), PoolId(enrolled.pool_id));
            let mut node =
                Node { id, name: enrolled.name.as_str().into(), cluster, pool, ..Node::default() };
            merge_labels(&mut node);
            state.nodes.insert(id, Arc::new(node));
        }
        Kind::NodeDeleted(_) => {
            let gone = state.nodes.remove(&id).ok_or(Corrupt::Missing("node", id.0))?;
            state.names.remove(EntityType::Node, gone.cluster.0, &gone.name);
            recount_file_systems(state, &gone.inventory, &Inventory::default());
        }
        Kind::NodeInventoried(change) => {
            let old = state.node(id)?.inventory.clone();
            let new = change.inventory.clone().unwrap_or_default();
            recount_file_systems(state, &old, &new);
            take_inventory(state.node_mut(id)?, new)
        }
        Kind::GpuWithheld(change) | Kind::GpuRestored(change) => {
            let node = state.node_mut(id)?;
            node.report_revision += 1;
            let gpus = &mut Arc::make_mut(&mut node.inventory).gpus;
            let gpu = gpus.iter_mut().find(|gpu| gpu.uuid == change.uuid);
            gpu.ok_or(Corrupt::Missing("a GPU of node", id.0))?
                .withheld
                .clone_from(&change.withheld);
        }
        Kind::NodeLabelled(change) => {
            let node = state.node_mut(id)?;
            node.set_labels = Arc::new(change.labels.clone());
            merge_labels(node);
        }
        Kind::NodeTainted(change) => state.node_mut(id)?.taints = Arc::new(change.taints.clone()),
        Kind::NodeMoved(change) => state.node_mut(id)?.pool = PoolId(change.pool_id),
        Kind::NodeReady(_) | Kind::NodeNotReady(_) => {
            state.node_mut(id)?.ready = matches!(kind, Kind::NodeReady(_));
            state.last_contact.insert(state.node(id)?.cluster, time);
        }
        Kind::NodeCordoned(_) => state.node_mut(id)?.cordoned = true,
        Kind::NodeUncordoned(_) => state.node_mut(id)?.cordoned = false,
        _ => return Err(Corrupt::UnknownKind),
    }
    Ok(())
}

/// Takes in that one node's inventory has changed from `old` to `new`.
fn recount_file_systems(state: &mut State, old: &Inventory, new: &Inventory) {
    let [old, new] =
        [old, new].map(|inventory| inventory.storage_classes.values().collect::<BTreeSet<_>>());
    for id in new.difference(&old) {
        *state.nodes_with_file_system.entry((*id).clone()).or_default() += 1;
    }
    for id in old.difference(&new) {
        if let Some(count @ 2..) = state.nodes_with_file_system.remove(*id) {
            state.nodes_with_file_system.insert((*id).clone(), count - 1);
        }
    }
}

/// GPUs that are new to the node come with the next numbers, in order.
fn take_inventory(node: &mut Node, inventory: Inventory) {
    for gpu in &inventory.gpus {
        if gpu.number as usize == node.gpu_uuids.len() {
            Arc::make_mut(&mut node.gpu_uuids).push(gpu.uuid.as_str().into());
        }
    }
    node.inventory = Arc::new(inventory);
    node.report_revision += 1;
    merge_labels(node);
}

fn merge_labels(node: &mut Node) {
    let mut labels = node.inventory.labels.clone();
    labels.insert(keys::HOSTNAME.to_owned(), node.name.to_string());
    labels.extend(node.set_labels.iter().map(|(key, value)| (key.clone(), value.clone())));
    node.labels = Arc::new(labels);
}
