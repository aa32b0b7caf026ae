//! Node pools. The settings that Run:ai has no field for stay as they are.

use allot_bus_schemas::{
    Answer, EntityType, Label, NodePoolSettings, NodePoolView, Refusal, Strategies, Strategy, Swap,
    Word, action::Kind,
};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, list_of, only},
    scopes::id_text,
    table::{Outcome, Table},
};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PoolFields {
    /// It and the cluster are only for a new pool.
    name: Option<String>,
    cluster_id: Option<String>,
    label_key: Option<String>,
    label_value: Option<String>,
    placement_strategy: Option<Placement>,
    scheduling_configuration: Option<Scheduling>,
    gpu_resource_optimization: Option<Optimization>,
    network_topology_id: Option<String>,
}

/// Each is `binpack` or `spread`. For GPUs there is also `least-waste`.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Placement {
    cpu: Option<String>,
    gpu: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Scheduling {
    placement_strategy: Option<Placement>,
    min_guaranteed_runtime: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Optimization {
    swap_enabled: Option<bool>,
    cpu_swap_memory_size: Option<String>,
    reserved_gpu_memory_for_swap_operations: Option<String>,
}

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
    /// For `expectedVersion`.
    version: u64,
}

pub fn add(table: &mut Table) {
    table.list("/node-pools", "nodepools", ("node pools", &[]), |call| async move {
        let all = call.list_everywhere(list_of(EntityType::NodePool)).await?.into_iter();
        Ok(all.flat_map(|(cluster, own)| pools(cluster.id, &cluster.name, own)).collect())
    });
    table.add("GET /node-pools/{id}", "Get a node pool", |call| async move {
        get(&call, call.id).await
    });
    table.with_body("POST /node-pools", "Create a node pool", post).status(StatusCode::CREATED);
    table
        .with_body("PUT /node-pools/{id}", "Replace a node pool's fields", |call, fields| {
            update(call, fields, true)
        })
        .versioned();
    table
        .with_body("PATCH /node-pools/{id}", "Change a node pool", |call, fields| {
            update(call, fields, false)
        })
        .versioned();
    table.add("DELETE /node-pools/{id}", "Delete a node pool", |call| {
        call.delete(EntityType::NodePool, Kind::DeleteNodePool)
    });
}

fn shown_placement(settings: &NodePoolSettings) -> Placement {
    let strategies = settings.placement.unwrap_or_default();
    let word = |strategy| match strategy {
        Strategy::Unspecified => Some(Strategy::Binpack.word().to_owned()),
        strategy => Some(strategy.word().to_owned()),
    };
    Placement { cpu: word(strategies.cpu()), gpu: word(strategies.gpu()) }
}

fn pools(cluster_id: u64, cluster_name: &str, answer: Answer) -> Vec<NodePool> {
    let pool = |view: NodePoolView| {
        let settings = view.settings.as_ref();
        let placement = settings.map(shown_placement);
        let (label_key, label_value) =
            settings.and_then(|own| own.label.clone()).map(|own| (own.key, own.value)).unzip();
        NodePool {
            id: view.id.to_string(),
            cluster_id: cluster_id.to_string(),
            cluster_name: cluster_name.to_owned(),
            is_default: view.name == allot_bus_schemas::DEFAULT,
            phase: view.nodes.zip(view.ready_nodes).map(|counts| match counts {
                (0, _) => "Empty",
                (_, 0) => "Unschedulable",
                _ => "Ready",
            }),
            label_key,
            label_value,
            scheduling_configuration: settings.map(|own| Scheduling {
                placement_strategy: placement.clone(),
                min_guaranteed_runtime: own.min_runtime.clone(),
            }),
            placement_strategy: placement,
            gpu_resource_optimization: settings.map(|own| Optimization {
                swap_enabled: Some(own.swap.is_some()),
                cpu_swap_memory_size: own.swap.clone().and_then(|swap| swap.cpu_memory),
                reserved_gpu_memory_for_swap_operations: own
                    .swap
                    .clone()
                    .and_then(|swap| swap.reserved_gpu_memory),
            }),
            network_topology_name: settings
                .map(|own| own.topology.clone())
                .filter(|name| !name.is_empty()),
            network_topology_id: id_text(view.topology_id),
            version: view.version,
            name: view.name,
        }
    };
    answer.node_pools.into_iter().map(pool).collect()
}

async fn get(call: &Call, id: u64) -> Outcome<NodePool> {
    let (found, answer) = call.describe(EntityType::NodePool, id).await?;
    only(pools(found.lineage.and_then(|own| own.cluster_id).unwrap_or(0), &found.cluster, answer))
}

async fn post(call: Call, mut fields: PoolFields) -> Outcome<NodePool> {
    let missing = || Refusal::invalid("a new pool needs a name and a clusterId; give both");
    let (name, cluster_id) =
        fields.name.take().zip(fields.cluster_id.take()).ok_or_else(missing)?;
    let cluster = call.locate_stated(EntityType::Cluster, "clusterId", &cluster_id).await?.name;
    let settings =
        lay_over(&call, NodePoolSettings { name, ..NodePoolSettings::default() }, fields).await?;
    get(&call, call.create(&cluster, Kind::ApplyNodePool(settings)).await?).await
}

async fn update(call: Call, fields: PoolFields, is_whole: bool) -> Outcome<NodePool> {
    if fields.name.is_some() || fields.cluster_id.is_some() {
        return Err(Refusal::invalid(
            "a pool's name and cluster cannot be changed; leave them out",
        ));
    }
    let (found, answer) = call.describe(EntityType::NodePool, call.id).await?;
    let view = only(answer.node_pools)?;
    let old = view
        .settings
        .unwrap_or(NodePoolSettings { name: found.name, ..NodePoolSettings::default() });
    let mut base = old.clone();
    if is_whole {
        base.placement =
            base.placement.map(|own| Strategies { device: own.device, ..Strategies::default() });
        (base.topology, base.min_runtime, base.swap) = Default::default();
    }
    let mut new = lay_over(&call, base, fields).await?;
    // Replies name the default strategy, so that must count as no change when it comes back.
    if shown_placement(&new) == shown_placement(&old) {
        new.placement = old.placement;
    }
    call.send_change(&found.cluster, vec![Kind::ApplyNodePool(new)], Some(view.version)).await?;
    get(&call, call.id).await
}

async fn lay_over(
    call: &Call,
    old: NodePoolSettings,
    mut fields: PoolFields,
) -> Outcome<NodePoolSettings> {
    let topology_id = fields.network_topology_id.take();
    let mut all = pool_settings(old, fields)?;
    match topology_id.as_deref() {
        None => {}
        Some("") => all.topology.clear(),
        Some(id) => {
            all.topology =
                call.locate_stated(EntityType::Topology, "networkTopologyId", id).await?.name
        }
    }
    Ok(all)
}

/// Lays all the fields but the name and the ids over the settings.
pub fn pool_settings(mut all: NodePoolSettings, fields: PoolFields) -> Outcome<NodePoolSettings> {
    if fields.label_key.is_some() || fields.label_value.is_some() {
        let old = all.label.take().unwrap_or_default();
        all.label = Some(Label {
            key: fields.label_key.unwrap_or(old.key),
            value: fields.label_value.unwrap_or(old.value),
        });
    }
    let scheduling = fields.scheduling_configuration.unwrap_or_default();
    if scheduling
        .placement_strategy
        .as_ref()
        .zip(fields.placement_strategy.as_ref())
        .is_some_and(|(one, other)| one != other)
    {
        return Err(Refusal::invalid(
            "it differs from that in schedulingConfiguration; give only one",
        )
        .within("placementStrategy"));
    }
    if let Some(Placement { cpu, gpu }) =
        scheduling.placement_strategy.or(fields.placement_strategy)
    {
        let strategies = all.placement.get_or_insert_default();
        for (word, own) in [(cpu, &mut strategies.cpu), (gpu, &mut strategies.gpu)] {
            let read = word.map(|word| Strategy::from_word(&word)).transpose();
            *own = read
                .map_err(|problem| Refusal::invalid(problem).within("placementStrategy"))?
                .map_or(*own, Into::into);
        }
    }
    all.min_runtime = scheduling.min_guaranteed_runtime.or(all.min_runtime);
    let stated = fields.gpu_resource_optimization.unwrap_or_default();
    let has_swap = stated.swap_enabled.unwrap_or(all.swap.is_some());
    let old = all.swap.take().unwrap_or_default();
    all.swap = has_swap.then(|| Swap {
        cpu_memory: stated.cpu_swap_memory_size.or(old.cpu_memory),
        reserved_gpu_memory: stated
            .reserved_gpu_memory_for_swap_operations
            .or(old.reserved_gpu_memory),
    });
    Ok(all)
}
