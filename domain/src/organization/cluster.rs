//! Creating, changing and deleting clusters.

use allot_bus_schemas::{
    ActionResult, ApplyCluster, Cluster, ClusterSettings, DEFAULT, Department, EntityType, Id,
    NodePool, NodePoolSettings, Outcome, Refusal, change::Kind,
};

use super::{ClusterRules, defaults::check_defaults, deleted};
use crate::{
    Corrupt, State, Transaction,
    access::rules,
    names::{check_count, check_name},
    outcome::{result, save},
};

const MAX_CLUSTERS: usize = 100;

/// Makes the checks that need no state. An empty name stands for the cluster `default`.
pub(crate) fn check_cluster(apply: &ApplyCluster) -> Result<(), Refusal> {
    if !apply.name.is_empty() {
        check_name(&apply.name)?;
    }
    if let Some(settings) = &apply.settings {
        ClusterRules::read(settings).map_err(|refusal| refusal.within("settings"))?;
        check_defaults(settings).map_err(|refusal| refusal.within("settings"))?;
    }
    Ok(())
}

pub(crate) fn apply_cluster(
    tx: &mut Transaction,
    apply: &ApplyCluster,
) -> Result<ActionResult, Refusal> {
    check_cluster(apply)?;
    let settings =
        apply.settings.clone().filter(|settings| *settings != ClusterSettings::default());
    let Some(old) = cluster_named(&tx.state, &apply.name) else {
        check_count(tx.state.clusters.len() + 1, MAX_CLUSTERS, "clusters")?;
        let id = add_cluster(tx, &apply.name, settings)?;
        return Ok(result("Cluster", &apply.name, id, Outcome::Created));
    };
    if apply.create_only {
        return Err(Refusal::conflict(format!("cluster {} exists; choose another name", old.name)));
    }
    // Queries show the settings with the defaults filled in, so applying what a query showed must
    // count as no change.
    if normalised(&settings) == normalised(&old.settings) {
        return Ok(result("Cluster", &old.name, old.id, Outcome::Unchanged));
    }
    let new = Cluster { settings, ..old.clone() };
    let outcome = save(tx, Some(&old), new, Kind::ClusterCreated, Kind::ClusterUpdated)?;
    Ok(result("Cluster", &old.name, old.id, outcome))
}

fn cluster_named(state: &State, name: &str) -> Option<Cluster> {
    let id = state.find_cluster(name).ok()?;
    state.clusters.get(&id).map(|cluster| Cluster::clone(cluster))
}

fn normalised(settings: &Option<ClusterSettings>) -> Result<ClusterSettings, Refusal> {
    let settings = settings.clone().unwrap_or_default();
    Ok(ClusterRules::read(&settings)?.normalised(settings))
}

/// Creates a cluster with a pool and a department, both named `default`, and returns its id.
pub(crate) fn add_cluster(
    tx: &mut Transaction,
    name: &str,
    settings: Option<ClusterSettings>,
) -> Result<u64, Corrupt> {
    let cluster_id = tx.state.next_id();
    tx.emit(Kind::ClusterCreated(Cluster { id: cluster_id, name: name.into(), settings }))?;
    tx.emit(Kind::NodePoolCreated(NodePool {
        id: tx.state.next_id(),
        cluster_id,
        topology_id: 0,
        settings: Some(NodePoolSettings { name: DEFAULT.into(), ..NodePoolSettings::default() }),
    }))?;
    tx.emit(Kind::DepartmentCreated(Department {
        id: tx.state.next_id(),
        name: DEFAULT.into(),
        cluster_id,
        ..Department::default()
    }))?;
    Ok(cluster_id)
}

/// Deletes a cluster that has no projects or nodes, along with everything else that belongs to it.
pub(crate) fn delete_cluster(tx: &mut Transaction, name: &str) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let before = tx.state.clone();
    let id = before.find_cluster(name)?.0;
    if name == DEFAULT {
        return Err(Refusal::conflict(
            "the cluster `default` cannot be deleted, because commands that name no cluster go to \
             it",
        ));
    }
    let children = |kind| before.names.children(kind, id).map(|id| Id { id });
    let has_any = |kind| children(kind).next().is_some();
    if has_any(EntityType::Project) || has_any(EntityType::Node) {
        return Err(Refusal::conflict(format!(
            "cluster {name} still has projects or nodes; delete those first"
        )));
    }
    for department in children(EntityType::Department) {
        rules::leave_scope(tx, department.id)?;
        tx.emit(Kind::DepartmentDeleted(department))?;
    }
    for pool in children(EntityType::NodePool) {
        tx.emit(Kind::NodePoolDeleted(pool))?;
    }
    for topology in children(EntityType::Topology) {
        tx.emit(Kind::TopologyDeleted(topology))?;
    }
    for token in before.access.join_tokens.values().filter(|token| token.cluster_id == id) {
        tx.emit(Kind::JoinTokenDeleted(Id { id: token.id }))?;
    }
    rules::leave_scope(tx, id)?;
    tx.emit(Kind::ClusterDeleted(Id { id }))?;
    let note =
        "its departments, pools, topologies, join tokens and access rules are deleted with it";
    Ok(deleted("Cluster", name, id, vec![note.into()]))
}
