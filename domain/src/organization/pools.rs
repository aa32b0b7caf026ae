//! Creating, changing and deleting node pools, and which pool a node belongs in.

use allot_bus_schemas::{
    ActionResult, DEFAULT, EntityType, NodeMoved, NodePool, NodePoolSettings, Refusal, change::Kind,
};

use super::{PoolRules, deleted, name_some, save};
use crate::{
    ClusterId, PoolId, State, Transaction,
    access::Grants,
    names::{check_count, check_label, check_name},
    nodes::Node,
    outcome::result,
};

const MAX_POOLS: usize = 256;

/// The oldest pool whose label the node has, or else `default`.
pub fn pool_for(state: &State, node: &Node) -> PoolId {
    pool_other_than(state, node, None)
}

fn pool_other_than(state: &State, node: &Node, except: Option<PoolId>) -> PoolId {
    let takes = |pool: &NodePool| {
        let label = pool.settings.as_ref().and_then(|settings| settings.label.as_ref());
        pool.cluster_id == node.cluster.0
            && label.is_some_and(|label| node.label(&label.key) == Some(&label.value))
    };
    let found = state.pools.iter().find(|(id, pool)| Some(**id) != except && takes(pool));
    found.map_or_else(|| state.default_pool(node.cluster), |(id, _)| *id)
}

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
    let before = tx.state.clone();
    let id = PoolId(
        before
            .names
            .get(EntityType::NodePool, cluster.0, &settings.name)
            .unwrap_or(before.next_id()),
    );
    check_pool_label(&before, cluster, id, settings).map_err(|refusal| refusal.within("label"))?;
    let topology_id = match settings.topology.as_str() {
        "" => 0,
        name => before
            .find(EntityType::Topology, cluster.0, name)
            .map_err(|refusal| refusal.within("topology"))?,
    };

    // Running pods were sized and started for the old way of sharing.
    let old_rules = PoolRules::of(&before, id);
    let sharing = |rules: &PoolRules| rules.sharing.unwrap_or_default();
    let busy = before.nodes.values().filter(|node| node.pool == id && !node.pods.is_empty());
    if sharing(&rules) != sharing(&old_rules)
        && let Some(busy) = name_some(busy.map(|node| &node.name))
    {
        return Err(Refusal::conflict(format!(
            "swap and time slicing change only in an idle pool; drain {busy} first"
        )));
    }

    let pool =
        NodePool { id: id.0, cluster_id: cluster.0, topology_id, settings: Some(settings.clone()) };
    let outcome = save(
        tx,
        before.pools.get(&id).map(|old| &**old),
        pool,
        Kind::NodePoolCreated,
        Kind::NodePoolUpdated,
    )?;
    check_count(
        tx.state.names.children(EntityType::NodePool, cluster.0).count(),
        MAX_POOLS,
        "node pools in one cluster",
    )?;

    let staying = tx.state.nodes.values().filter(|node| {
        node.cluster == cluster && !node.pods.is_empty() && pool_for(&tx.state, node) != node.pool
    });
    let mut notes: Vec<_> = name_some(staying.map(|node| &node.name))
        .map(|names| format!("busy nodes ({names}) take no new work, and change pool once they are empty or drained"))
        .into_iter()
        .collect();
    notes.extend(
        rules
            .sharing_feature()
            .map(|feature| format!("its fractions run only on nodes whose agent has {feature}")),
    );
    Ok(ActionResult { notes, ..result("NodePool", &settings.name, id.0, outcome) })
}

fn check_pool_label(
    state: &State,
    cluster: ClusterId,
    id: PoolId,
    settings: &NodePoolSettings,
) -> Result<(), Refusal> {
    let label = match (&settings.label, settings.name == DEFAULT) {
        (None, true) => return Ok(()),
        (Some(label), false) => label,
        (Some(_), true) => {
            return Err(Refusal::invalid(
                "the pool `default` holds what no other takes; remove the label",
            ));
        }
        (None, false) => {
            return Err(Refusal::invalid(
                "it is missing; give the key and value that the pool's nodes have",
            ));
        }
    };
    check_label(&label.key, &label.value)?;
    let others =
        state.pools.values().filter(|pool| pool.cluster_id == cluster.0 && pool.id != id.0);
    match others
        .filter_map(|pool| pool.settings.as_ref())
        .find(|other| other.label == settings.label)
    {
        Some(other) => {
            Err(Refusal::conflict(format!("pool {} has that label; choose another", other.name)))
        }
        None => Ok(()),
    }
}

pub(crate) fn delete_pool(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let state = tx.state.clone();
    let id = PoolId(state.find(EntityType::NodePool, cluster.0, name)?);
    if name == DEFAULT {
        return Err(Refusal::conflict(
            "the pool `default` holds the nodes that no other takes, so it stays",
        ));
    }
    let depends = state.workloads.values().filter(|workload| {
        let elsewhere = workload.pools().any(|pool| pool != id && state.pools.contains_key(&pool));
        !workload.is_over()
            && (!elsewhere || (workload.pool == Some(id) && workload.has_live_pods()))
            && workload.pools().any(|pool| pool == id)
    });
    if let Some(names) = grants.name_workloads(&state, depends) {
        return Err(Refusal::conflict(format!(
            "workloads run in pool {name}, or can run nowhere else ({names}); let them finish, or delete them"
        )));
    }

    let nodes: Vec<_> = state.nodes.values().filter(|node| node.pool == id).collect();
    for node in &nodes {
        let pool_id = pool_other_than(&state, node, Some(id)).0;
        tx.emit(Kind::NodeMoved(NodeMoved { node_id: node.id.0, pool_id }))?;
    }
    tx.emit(Kind::NodePoolDeleted(id.into()))?;

    let departments =
        state.departments.values().filter(|d| d.quota.contains_key(&id.0)).map(|d| &d.name);
    let projects = state.projects.values().filter(|p| p.quota.contains_key(&id.0)).map(|p| &p.name);
    let defaulting =
        state.projects.values().filter(|p| p.default_pool_ids.contains(&id.0)).map(|p| &p.name);
    let notes = [
        name_some(nodes.iter().map(|node| &node.name))
            .map(|names| format!("its nodes ({names}) moved to other pools")),
        name_some(departments.chain(projects))
            .map(|names| format!("the quotas in it ({names}) are gone")),
        name_some(defaulting).map(|names| format!("it is no longer a default pool of {names}")),
    ];
    Ok(deleted("NodePool", name, id.0, notes.into_iter().flatten().collect()))
}
