//! Creating, changing and deleting node pools, and which pool a node belongs in.

use allot_bus_schemas::{
    ActionResult, DEFAULT, EntityType, NodeMoved, NodePool, NodePoolSettings, Refusal, change::Kind,
};

use super::{PoolRules, deleted};
use crate::{
    ClusterId, PoolId, State, Transaction,
    access::Grants,
    names::{check_count, check_label, check_name, list_first_names},
    nodes::Node,
    outcome::{result, save},
    workloads::Workload,
};

const MAX_POOLS: usize = 256;

/// Returns the oldest pool whose label the node has, or else the pool `default`.
pub fn pool_for(state: &State, node: &Node) -> PoolId {
    pool_other_than(state, node, None)
}

fn pool_other_than(state: &State, node: &Node, excluded: Option<PoolId>) -> PoolId {
    let selects_node = |pool: &NodePool| {
        let label = pool.settings.as_ref().and_then(|settings| settings.label.as_ref());
        pool.cluster_id == node.cluster.0
            && label.is_some_and(|label| node.label(&label.key) == Some(&label.value))
    };
    match state.pools.iter().find(|(id, pool)| Some(**id) != excluded && selects_node(pool)) {
        Some((id, _)) => *id,
        None => state.default_pool(node.cluster),
    }
}

/// Returns the ids of the named pools, in the same order.
pub(crate) fn find_pools(
    state: &State,
    cluster: ClusterId,
    names: &[String],
) -> Result<Vec<u64>, Refusal> {
    let mut ids = Vec::new();
    for name in names {
        let id = state.find(EntityType::NodePool, cluster.0, name)?;
        if ids.contains(&id) {
            return Err(Refusal::invalid(format!("pool {name} is listed twice; list it once")));
        }
        ids.push(id);
    }
    Ok(ids)
}

pub(crate) fn apply_pool(
    tx: &mut Transaction,
    cluster: ClusterId,
    settings: &NodePoolSettings,
) -> Result<ActionResult, Refusal> {
    check_name(&settings.name)?;
    let rules = PoolRules::read(settings)?;
    let state = &tx.state;
    let existing_id = state.names.get(EntityType::NodePool, cluster.0, &settings.name);
    let id = PoolId(existing_id.unwrap_or(state.next_id()));
    check_pool_label(state, cluster, id, settings).map_err(|refusal| refusal.within("label"))?;
    let topology_id = match settings.topology.as_str() {
        "" => 0,
        name => state
            .find(EntityType::Topology, cluster.0, name)
            .map_err(|refusal| refusal.within("topology"))?,
    };
    check_sharing_change(state, id, &rules)?;

    let old = state.pools.get(&id).cloned();
    let new =
        NodePool { id: id.0, cluster_id: cluster.0, topology_id, settings: Some(settings.clone()) };
    let outcome = save(tx, old.as_deref(), new, Kind::NodePoolCreated, Kind::NodePoolUpdated)?;
    let pool_count = tx.state.names.children(EntityType::NodePool, cluster.0).count();
    check_count(pool_count, MAX_POOLS, "node pools in one cluster")?;

    let mut notes = Vec::new();
    let waiting_to_move = tx.state.nodes.values().filter(|node| {
        node.cluster == cluster && !node.pods.is_empty() && pool_for(&tx.state, node) != node.pool
    });
    if let Some(names) = list_first_names(waiting_to_move.map(|node| &node.name)) {
        notes.push(format!(
            "busy nodes ({names}) take no new work, and change pool once they are empty or drained"
        ));
    }
    if let Some(feature) = rules.sharing_feature() {
        notes.push(format!(
            "its fractional GPU workloads run only on nodes whose agent has \
                            {feature}"
        ));
    }
    Ok(ActionResult { notes, ..result("NodePool", &settings.name, id.0, outcome) })
}

/// Refuses to change how GPUs are shared while the pool has pods, because those were sized and
/// started for the current way of sharing.
fn check_sharing_change(state: &State, pool: PoolId, new: &PoolRules) -> Result<(), Refusal> {
    let old = PoolRules::of(state, pool);
    if new.sharing.unwrap_or_default() == old.sharing.unwrap_or_default() {
        return Ok(());
    }
    let busy = state.nodes.values().filter(|node| node.pool == pool && !node.pods.is_empty());
    if let Some(busy) = list_first_names(busy.map(|node| &node.name)) {
        return Err(Refusal::conflict(format!(
            "swap and time slicing change only in an idle pool; drain {busy} first"
        )));
    }
    Ok(())
}

/// Checks the node label by which a pool selects its nodes. The pool `default` must have none, and
/// any other pool must have a unique one.
fn check_pool_label(
    state: &State,
    cluster: ClusterId,
    id: PoolId,
    settings: &NodePoolSettings,
) -> Result<(), Refusal> {
    if settings.name == DEFAULT {
        if settings.label.is_some() {
            return Err(Refusal::invalid(
                "the pool `default` holds the nodes that match no other pool, so it has no label; \
                 remove the label",
            ));
        }
        return Ok(());
    }
    let Some(label) = &settings.label else {
        return Err(Refusal::invalid(
            "it is missing; give the key and value that the pool's nodes have",
        ));
    };
    check_label(&label.key, &label.value)?;
    let mut others = state
        .pools
        .values()
        .filter(|pool| pool.cluster_id == cluster.0 && pool.id != id.0)
        .filter_map(|pool| pool.settings.as_ref());
    if let Some(other) = others.find(|other| other.label == settings.label) {
        let problem = format!("pool {} has that label; choose another", other.name);
        return Err(Refusal::conflict(problem));
    }
    Ok(())
}

pub(crate) fn delete_pool(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let before = tx.state.clone();
    let id = PoolId(before.find(EntityType::NodePool, cluster.0, name)?);
    if name == DEFAULT {
        return Err(Refusal::conflict(
            "the pool `default` cannot be deleted, because it holds the nodes that match no other \
             pool",
        ));
    }
    let dependent = before.workloads.values().filter(|workload| needs_pool(&before, workload, id));
    if let Some(names) = grants.name_workloads(&before, dependent) {
        return Err(Refusal::conflict(format!(
            "workloads run in pool {name}, or can run nowhere else ({names}); let them finish, or \
             delete them"
        )));
    }

    for node in before.nodes.values().filter(|node| node.pool == id) {
        let pool_id = pool_other_than(&before, node, Some(id)).0;
        tx.emit(Kind::NodeMoved(NodeMoved { node_id: node.id.0, pool_id }))?;
    }
    tx.emit(Kind::NodePoolDeleted(id.into()))?;
    Ok(deleted("NodePool", name, id.0, deletion_notes(&before, id)))
}

/// Whether an unfinished workload is running in the pool, or lists no other pool that exists.
fn needs_pool(state: &State, workload: &Workload, pool: PoolId) -> bool {
    if workload.is_over() || !workload.pools().any(|listed| listed == pool) {
        return false;
    }
    let runs_in_it = workload.pool == Some(pool) && workload.has_live_pods();
    let has_alternative =
        workload.pools().any(|listed| listed != pool && state.pools.contains_key(&listed));
    runs_in_it || !has_alternative
}

/// Describes what else changes when the pool is deleted from the state `before`.
fn deletion_notes(before: &State, pool: PoolId) -> Vec<String> {
    let mut notes = Vec::new();
    let nodes = before.nodes.values().filter(|node| node.pool == pool);
    if let Some(names) = list_first_names(nodes.map(|node| &node.name)) {
        notes.push(format!("its nodes ({names}) moved to other pools"));
    }
    let departments = before
        .departments
        .values()
        .filter(|department| department.quota.contains_key(&pool.0))
        .map(|department| &department.name);
    let projects = before
        .projects
        .values()
        .filter(|project| project.quota.contains_key(&pool.0))
        .map(|project| &project.name);
    if let Some(names) = list_first_names(departments.chain(projects)) {
        notes.push(format!("the quotas in it ({names}) are gone"));
    }
    let with_default =
        before.projects.values().filter(|project| project.default_pool_ids.contains(&pool.0));
    if let Some(names) = list_first_names(with_default.map(|project| &project.name)) {
        notes.push(format!("it is no longer a default pool of {names}"));
    }
    notes
}
