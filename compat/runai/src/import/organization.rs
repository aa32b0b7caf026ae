//! Converts clusters, topologies, node pools, departments and projects.

use allot_bus_schemas::{ApplyProject, DEFAULT, NodePoolSettings, Refusal};
use serde_json::{Value, json};

use super::{
    importer::{Conversion, Converted, Importer, manifest},
    json::{fields_mut, into_items, into_object, read, take, text},
    object::{ObjectKind, RunaiObject},
    report::Status,
};
use crate::{
    inline_schema,
    org_units::{OrgUnitFields, PoolNames, into_department},
    pools::PoolFields,
};

pub fn cluster(_: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let name = object.allot_name();
    let cluster = manifest(ObjectKind::Cluster, None, &json!({"name": name}));
    // The default cluster always exists, and a manifest would reset its settings.
    if name == DEFAULT {
        return Ok(Converted::ReferenceOnly(cluster));
    }
    Ok(Converted::Manifest(cluster))
}

pub fn topology(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let cluster = importer.take_cluster(object)?;
    // Each pool names its topology, so this list adds nothing.
    object.take("nodePools");
    let topology = json!({"name": object.allot_name(), "levels": object.take("levels")});
    Ok(Converted::Manifest(manifest(ObjectKind::Topology, Some(&cluster), &topology)))
}

pub fn pool(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let cluster = importer.take_cluster(object)?;
    let mut settings = NodePoolSettings { name: object.allot_name(), ..Default::default() };
    object.aliases.push(pool_alias(&cluster, &object.reported_as.name));

    let topology_id = object.take("networkTopologyId");
    let topology_name = object.take("networkTopologyName");
    match importer.name_of(ObjectKind::Topology, &topology_id) {
        Ok(name) => settings.topology = name,
        Err(_) if topology_id.is_null() && topology_name.is_null() => {}
        Err(refusal) => object.note(Status::LeftOut, "networkTopologyId", &refusal.message),
    }

    let fields: PoolFields = read(&object.take_known(&inline_schema::<PoolFields>()))?;
    fields.apply_to(&mut settings)?;
    if settings.name == DEFAULT && settings.label.is_some() {
        settings.label = None;
        let message = "the default pool holds the nodes that no other takes; nothing is needed";
        object.note(Status::LeftOut, "labelKey", message);
    }
    if settings.swap.is_some() {
        let message = "swap is experimental; keep it only if `allot agent self-test` passes on \
            the pool's nodes";
        object.note(Status::ToDo, "swap", message);
    }
    Ok(Converted::Manifest(manifest(ObjectKind::NodePool, Some(&cluster), &settings)))
}

/// Departments and projects refer to a pool by its name in Run:ai, which is unique in its cluster.
fn pool_alias(cluster: &str, runai_name: &str) -> String {
    format!("{cluster}/{runai_name}")
}

/// Returns Allot's name for a pool. `reference` has the pool's `name` or `id`, or is null.
fn pool_name(importer: &Importer, cluster: &str, reference: &Value) -> Result<String, Refusal> {
    let name = text(&reference["name"]);
    if name == DEFAULT || reference.is_null() {
        Ok(DEFAULT.into())
    } else if name.is_empty() {
        importer.name_of(ObjectKind::NodePool, &reference["id"])
    } else {
        importer.name_of(ObjectKind::NodePool, &pool_alias(cluster, &name).into())
    }
}

pub fn department(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let cluster = importer.take_cluster(object)?;
    let mut unit = ApplyProject { name: object.allot_name(), ..ApplyProject::default() };

    let default_pools = object.take("defaultNodePools");
    if !default_pools.is_null() {
        importer.department_pools.insert(object.id.clone(), default_pools);
        let message = "only projects have them here, so its projects without their own get them; \
            give them to new ones";
        object.note(Status::LeftOut, "defaultNodePools", message);
    }

    take_quotas_and_rules(importer, object, &cluster, &mut unit)?;
    let department = into_department(unit)?;
    Ok(Converted::Manifest(manifest(ObjectKind::Department, Some(&cluster), &department)))
}

pub fn project(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let cluster = importer.take_cluster(object)?;
    let mut project = ApplyProject { name: object.allot_name(), ..ApplyProject::default() };

    let mut department_id = object.take("parentId");
    if department_id.is_null() {
        department_id = object.body["parent"]["id"].clone();
    }
    if !department_id.is_null() {
        project.department = importer.name_of(ObjectKind::Department, &department_id)?;
    }

    let mut default_pools = object.take("defaultNodePools");
    if default_pools.is_null() {
        let inherited = importer.department_pools.get(&text(&department_id));
        default_pools = inherited.unwrap_or(&object.body["effective"]["defaultNodePools"]).clone();
    }
    let mut pool_names = Vec::new();
    for name in into_items(default_pools) {
        match pool_name(importer, &cluster, &json!({"name": name})) {
            Ok(name) => pool_names.push(name),
            Err(refusal) => object.note(Status::LeftOut, "defaultNodePools", &refusal.message),
        }
    }

    take_quotas_and_rules(importer, object, &cluster, &mut project)?;
    project.default_node_pools = pool_names;
    Ok(Converted::Manifest(manifest(ObjectKind::Project, Some(&cluster), &project)))
}

/// Takes what departments and projects have in common, and puts it in `unit`.
fn take_quotas_and_rules(
    importer: &Importer,
    object: &mut RunaiObject,
    cluster: &str,
    unit: &mut ApplyProject,
) -> Result<(), Refusal> {
    let mut quotas = Vec::new();
    for mut quota in into_items(object.take("resources")).into_iter().map(into_object) {
        match pool_name(importer, cluster, &quota["nodePool"]) {
            Ok(name) => {
                quota["nodePool"] = json!({"name": name});
                quotas.push(quota);
            }
            Err(refusal) => object.note(Status::LeftOut, "resources", &refusal.message),
        }
    }
    object.body["resources"] = quotas.into();
    replace_node_type_ids(&mut object.body["nodeTypes"]);

    let fields: OrgUnitFields = read(&object.take_known(&inline_schema::<OrgUnitFields>()))?;
    // Every quota names its pool by now, so no id needs looking up.
    fields.apply_to(unit, &PoolNames::new())
}

/// Run:ai lists node types by id, and has a table of their `names` beside the lists.
fn replace_node_type_ids(node_types: &mut Value) {
    let names = take(node_types, "names");
    for (_, list) in fields_mut(node_types) {
        let Value::Array(ids) = list else { continue };
        for id in ids {
            if let Some(name) = names.get(text(id)) {
                *id = name.clone();
            }
        }
    }
}
