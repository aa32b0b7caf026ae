//! Creating, changing and deleting network topologies.
//!
//! A topology lists the node labels that describe a network, from the widest level (such as a zone)
//! to the narrowest (such as a rack). A node pool that has a topology keeps a workload's pods close
//! together.

use allot_bus_schemas::{ActionResult, ApplyTopology, EntityType, Refusal, Topology, change::Kind};

use super::deleted;
use crate::{
    ClusterId, TopologyId, Transaction,
    names::{check_count, check_label_key, check_name, list_first_names},
    outcome::{result, save},
};

const MAX_LEVELS: usize = 8;
const MAX_TOPOLOGIES: usize = 256;

pub(crate) fn apply_topology(
    tx: &mut Transaction,
    cluster: ClusterId,
    apply: &ApplyTopology,
) -> Result<ActionResult, Refusal> {
    check_name(&apply.name)?;
    check_levels(&apply.levels).map_err(|refusal| refusal.within("levels"))?;
    let existing_id = tx.state.names.get(EntityType::Topology, cluster.0, &apply.name);
    let id = existing_id.unwrap_or(tx.state.next_id());
    let old = tx.state.topologies.get(&TopologyId(id)).cloned();
    let new = Topology {
        id,
        name: apply.name.clone(),
        cluster_id: cluster.0,
        levels: apply.levels.clone(),
    };
    let outcome = save(tx, old.as_deref(), new, Kind::TopologyCreated, Kind::TopologyUpdated)?;
    check_count(tx.state.topologies.len(), MAX_TOPOLOGIES, "topologies")?;
    Ok(result("Topology", &apply.name, id, outcome))
}

pub(crate) fn check_levels(levels: &[String]) -> Result<(), Refusal> {
    if levels.is_empty() {
        return Err(Refusal::invalid("there are none; list node label keys, farthest first"));
    }
    check_count(levels.len(), MAX_LEVELS, "levels")?;
    for (index, level) in levels.iter().enumerate() {
        check_label_key(level)?;
        if levels[..index].contains(level) {
            return Err(Refusal::invalid(format!("{level} is listed twice; list it once")));
        }
    }
    Ok(())
}

pub(crate) fn delete_topology(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &str,
) -> Result<ActionResult, Refusal> {
    check_name(name)?;
    let id = TopologyId(tx.state.find(EntityType::Topology, cluster.0, name)?);
    let pools = tx.state.pools.iter().filter(|(_, pool)| pool.topology_id == id.0);
    if let Some(pools) = list_first_names(pools.map(|(pool_id, _)| tx.state.pool_name(*pool_id))) {
        return Err(Refusal::conflict(format!(
            "topology {name} is used by pool {pools}; remove it from the pool's settings first"
        )));
    }
    tx.emit(Kind::TopologyDeleted(id.into()))?;
    Ok(deleted("Topology", name, id.0, Vec::new()))
}
