//! Routes for node pools. A change keeps the settings that Run:ai has no field for.

use allot_bus_schemas::{
    DEFAULT, EntityType, NodePoolSettings, NodePoolView, Refusal, Strategies, action::Kind,
};
use allot_compat_runai::pools::{Optimization, Placement, PoolFields, Scheduling};
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, ClusterAnswer, Described, first, id_text, list_of},
    table::{ListRoute, Outcome, Table, UpdateMode},
};

/// A caller who may see only the pools' names gets no settings.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct NodePool {
    id: String,
    name: String,
    cluster_id: String,
    cluster_name: String,
    is_default: bool,
    /// `Ready`, `Unschedulable` or `Empty`.
    phase: Option<&'static str>,
    label_key: Option<String>,
    label_value: Option<String>,
    placement_strategy: Option<Placement>,
    scheduling_configuration: Option<Scheduling>,
    gpu_resource_optimization: Option<Optimization>,
    network_topology_id: Option<String>,
    network_topology_name: Option<String>,
    /// The value to send as `expectedVersion`.
    version: u64,
}

pub fn add_routes(table: &mut Table) {
    const ONE: &str = "/node-pools/{id}";
    table.list(ListRoute::new("/node-pools", "node pools").under("nodepools"), list);
    table.add(Method::GET, ONE, "Get a node pool", |call| async move { get(&call, call.id).await });
    table
        .with_body(Method::POST, "/node-pools", "Create a node pool", create)
        .status(StatusCode::CREATED);
    table
        .with_body(Method::PUT, ONE, "Replace a node pool's fields", |call, fields| {
            update(call, fields, UpdateMode::Replace)
        })
        .versioned();
    table
        .with_body(Method::PATCH, ONE, "Change a node pool", |call, fields| {
            update(call, fields, UpdateMode::Merge)
        })
        .versioned();
    table.add(Method::DELETE, ONE, "Delete a node pool", |call| {
        call.delete(EntityType::NodePool, Kind::DeleteNodePool)
    });
}

async fn list(call: Call) -> Outcome<Vec<NodePool>> {
    let answers = call.list_everywhere(list_of(EntityType::NodePool)).await?;
    let mut pools = Vec::new();
    for ClusterAnswer { cluster, answer } in answers {
        for view in answer.node_pools {
            pools.push(NodePool::new(cluster.id, &cluster.name, view));
        }
    }
    Ok(pools)
}

async fn get(call: &Call, id: u64) -> Outcome<NodePool> {
    let described = call.describe(EntityType::NodePool, id).await?;
    let cluster_id = described.cluster_id();
    let view = first(described.answer.node_pools)?;
    Ok(NodePool::new(cluster_id, &described.location.cluster, view))
}

async fn create(call: Call, mut fields: PoolFields) -> Outcome<NodePool> {
    let (Some(name), Some(cluster_id)) = (fields.name.take(), fields.cluster_id.take()) else {
        return Err(Refusal::invalid("a new pool needs a name and a clusterId; give both"));
    };
    let cluster = call.cluster_name(&cluster_id).await?;
    let mut settings = NodePoolSettings { name, ..NodePoolSettings::default() };
    apply_fields(&call, fields, &mut settings).await?;
    let id = call.create(&cluster, Kind::ApplyNodePool(settings)).await?;
    get(&call, id).await
}

async fn update(call: Call, fields: PoolFields, mode: UpdateMode) -> Outcome<NodePool> {
    if fields.name.is_some() || fields.cluster_id.is_some() {
        return Err(Refusal::invalid(
            "a pool's name and cluster cannot be changed; leave them out",
        ));
    }
    let Described { location, answer } = call.describe(EntityType::NodePool, call.id).await?;
    let view = first(answer.node_pools)?;
    let old =
        view.settings.unwrap_or(NodePoolSettings { name: location.name, ..Default::default() });

    let mut new = old.clone();
    if mode == UpdateMode::Replace {
        if let Some(strategies) = &mut new.placement {
            *strategies = Strategies { device: strategies.device, ..Strategies::default() };
        }
        new.topology.clear();
        new.min_runtime = None;
        new.swap = None;
    }
    apply_fields(&call, fields, &mut new).await?;
    // A reply spells out the default strategy, so a client that sends the reply back unchanged must
    // not cause a change.
    if Placement::of(&new) == Placement::of(&old) {
        new.placement = old.placement;
    }
    call.send_change(&location.cluster, vec![Kind::ApplyNodePool(new)], Some(view.version)).await?;
    get(&call, call.id).await
}

async fn apply_fields(
    call: &Call,
    mut fields: PoolFields,
    settings: &mut NodePoolSettings,
) -> Outcome<()> {
    let topology_id = fields.network_topology_id.take();
    fields.apply_to(settings)?;
    match topology_id.as_deref() {
        None => {}
        Some("") => settings.topology.clear(),
        Some(id) => {
            let topology = call.locate_field(EntityType::Topology, "networkTopologyId", id).await?;
            settings.topology = topology.name;
        }
    }
    Ok(())
}

impl NodePool {
    fn new(cluster_id: u64, cluster_name: &str, view: NodePoolView) -> Self {
        let settings = view.settings.as_ref();
        let label = settings.and_then(|settings| settings.label.as_ref());
        let topology = settings.map(|settings| settings.topology.clone());
        let phase = match (view.nodes, view.ready_nodes) {
            (None, _) | (_, None) => None,
            (Some(0), _) => Some("Empty"),
            (_, Some(0)) => Some("Unschedulable"),
            _ => Some("Ready"),
        };
        Self {
            id: view.id.to_string(),
            cluster_id: cluster_id.to_string(),
            cluster_name: cluster_name.to_owned(),
            is_default: view.name == DEFAULT,
            name: view.name,
            phase,
            label_key: label.map(|label| label.key.clone()),
            label_value: label.map(|label| label.value.clone()),
            placement_strategy: settings.map(Placement::of),
            scheduling_configuration: settings.map(Scheduling::of),
            gpu_resource_optimization: settings.map(Optimization::of),
            network_topology_id: id_text(view.topology_id),
            network_topology_name: topology.filter(|name| !name.is_empty()),
            version: view.version,
        }
    }
}
