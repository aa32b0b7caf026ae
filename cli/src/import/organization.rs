//! Clusters, topologies, node pools, departments and projects.

use allot_bus_schemas::{ApplyProject, DEFAULT, EntityType, NodePoolSettings, Refusal};
use allot_gateway::bodies::{
    OrgUnitFields, PoolFields, PoolIds, pool_settings, queue_action, schema_of,
};
use serde_json::{Value, json};

use super::{
    draft::{Draft, fields, items, read, take, text},
    export::Sort,
    importer::{Importer, Made, Outcome, document},
    report::Status,
};

pub fn cluster(_: &mut Importer, draft: &mut Draft) -> Outcome {
    let own = document(Sort::Cluster, None, &json!({"name": draft.name()}));
    // Its manifest would put the settings of the one that is there back to their defaults.
    Ok(if own["name"] == DEFAULT { Made::Known(own) } else { Made::Document(own) })
}

pub fn topology(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let cluster = all.cluster_of(draft)?;
    // Each pool names its own.
    draft.take("nodePools");
    let own = json!({"name": draft.name(), "levels": draft.take("levels")});
    Ok(Made::Document(document(Sort::Topology, Some(&cluster), &own)))
}

pub fn pool(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let (cluster, name) = (all.cluster_of(draft)?, draft.name());
    draft.aliases.push(format!("{cluster}/{}", draft.object.name));
    let mut settings = NodePoolSettings { name, ..NodePoolSettings::default() };
    let (topology, topology_name) =
        (draft.take("networkTopologyId"), draft.take("networkTopologyName"));
    match all.name_of(Sort::Topology, &topology) {
        Ok(name) => settings.topology = name,
        Err(_) if topology.is_null() && topology_name.is_null() => {}
        Err(refusal) => draft.note(Status::LeftOut, "networkTopologyId", &refusal.message),
    }
    let stated = read(&draft.take_known(&schema_of::<PoolFields>()))?;
    let mut settings = pool_settings(settings, stated)?;
    if settings.label.take_if(|_| settings.name == DEFAULT).is_some() {
        draft.note(
            Status::LeftOut,
            "labelKey",
            "the default pool holds the nodes that no other takes; nothing is needed",
        );
    }
    if settings.swap.is_some() {
        let message = "swap is experimental; keep it only if `allot agent self-test` passes on the pool's nodes";
        draft.note(Status::ToDo, "swap", message);
    }
    Ok(Made::Document(document(Sort::NodePool, Some(&cluster), &settings)))
}

/// `reference` has its id or its name.
fn pool_name(all: &Importer, cluster: &str, reference: &Value) -> Result<String, Refusal> {
    match text(&reference["name"]) {
        name if name == DEFAULT || reference.is_null() => Ok(DEFAULT.into()),
        name if name.is_empty() => all.name_of(Sort::NodePool, &reference["id"]),
        name => all.name_of(Sort::NodePool, &format!("{cluster}/{name}").into()),
    }
}

/// A department or a project.
pub fn queue(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let cluster = all.cluster_of(draft)?;
    let mut own = ApplyProject { name: draft.name(), ..ApplyProject::default() };
    let mut usual_pools = draft.take("defaultNodePools");
    if draft.sort == Sort::Project {
        let parent = Some(draft.take("parentId")).filter(|id| !id.is_null());
        let parent = parent.unwrap_or_else(|| draft.body["parent"]["id"].clone());
        if !parent.is_null() {
            own.department = all.name_of(Sort::Department, &parent)?;
        }
        if usual_pools.is_null() {
            let inherited = all.handed_on.get(&(Sort::Department, text(&parent)));
            usual_pools = inherited.unwrap_or(&draft.body["effective"]["defaultNodePools"]).clone();
        }
    } else if !usual_pools.is_null() {
        all.handed_on.insert((draft.sort, draft.id.clone()), usual_pools.take());
        let message = "only projects have them here, so its projects without their own get them; give them to new ones";
        draft.note(Status::LeftOut, "defaultNodePools", message);
    }

    let resources = items(draft.take("resources"));
    let mut known = |field, reference: &Value| {
        let found = pool_name(all, &cluster, reference);
        found.map_err(|refusal| draft.note(Status::LeftOut, field, &refusal.message)).ok()
    };
    let usual_pools = items(usual_pools)
        .into_iter()
        .filter_map(|name| known("defaultNodePools", &json!({"name": name})));
    let usual_pools: Vec<_> = usual_pools.collect();
    let in_known_pool = |mut quota: Value| {
        quota["nodePool"] = json!({"name": known("resources", &quota["nodePool"])?});
        Some(quota)
    };
    draft.body["resources"] = resources.into_iter().map(fields).filter_map(in_known_pool).collect();
    draft.body["defaultNodePools"] = usual_pools.into();
    name_node_types(&mut draft.body["nodeTypes"]);

    let stated: OrgUnitFields = read(&draft.take_known(&schema_of::<OrgUnitFields>()))?;
    let kind =
        if draft.sort == Sort::Project { EntityType::Project } else { EntityType::Department };
    let action = json!(queue_action(kind, stated.lay_over(own, &PoolIds::default())?)?);
    let own = action.as_object().and_then(|only| only.values().next());
    Ok(Made::Document(document(draft.sort, Some(&cluster), &own)))
}

/// Run:ai lists them by id, with their `names` beside them.
fn name_node_types(types: &mut Value) {
    let names = take(types, "names");
    let lists = types
        .as_object_mut()
        .into_iter()
        .flat_map(|all| all.values_mut())
        .filter_map(Value::as_array_mut);
    for id in lists.flatten() {
        *id = names.get(text(id)).unwrap_or(id).clone();
    }
}
