//! Routes for clusters, their nodes and their topologies.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ApplyCluster, ApplyTopology, ClusterView, Connection, EntityType, NodeView, TopologyView, Word,
    action::Kind, units::format_time,
};
use allot_compat_runai::access::TENANT_ID;
use axum::http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, ClusterAnswer, NO_CLUSTER, first, list_of},
    table::{ListRoute, Outcome, Table},
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OnlyName {
    pub name: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Cluster {
    uuid: String,
    tenant_id: u64,
    name: String,
    created_at: String,
    status: ClusterStatus,
    /// When the cluster was last connected. It is set only while it is disconnected.
    last_liveness: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct ClusterStatus {
    /// `WaitingToConnect`, `Connected` or `Disconnected`.
    state: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Node {
    id: String,
    name: String,
    cluster_uuid: String,
    /// `Ready`, `NotReady` or `SchedulingDisabled`.
    status: &'static str,
    node_pool: String,
    /// The problems that the node's agent has found.
    conditions: Vec<Condition>,
    taints: Vec<Taint>,
    labels: BTreeMap<String, String>,
    gpu_info: Option<GpuInfo>,
    allocated_gpus: f64,
}

#[derive(Serialize, JsonSchema)]
struct Condition {
    r#type: String,
    reason: String,
    message: String,
}

#[derive(Serialize, JsonSchema)]
struct Taint {
    key: String,
    value: String,
    effect: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct GpuInfo {
    gpu_type: String,
    gpu_count: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NewTopology {
    name: String,
    cluster_id: String,
    /// The keys of node labels, from the widest level to the narrowest.
    levels: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Topology {
    id: String,
    name: String,
    cluster_id: String,
    levels: Vec<String>,
    node_pools: Vec<String>,
}

pub fn add_routes(table: &mut Table) {
    table.list(ListRoute::new("/clusters", "clusters"), list_clusters);
    table.add(Method::GET, "/clusters/{id}", "Get a cluster", |call| async move {
        get_cluster(&call, call.id).await
    });
    table
        .with_body(Method::POST, "/clusters", "Create a cluster", create_cluster)
        .status(StatusCode::CREATED);
    table.add(Method::DELETE, "/clusters/{id}", "Delete a cluster", |call| {
        call.delete(EntityType::Cluster, Kind::DeleteCluster)
    });

    table.list(ListRoute::new("/nodes", "nodes").under("nodes"), list_nodes);
    let cluster_nodes = ListRoute::new("/clusters/{id}/nodes", "a cluster's nodes");
    table.list(cluster_nodes.under("nodes").takes(&["nodeName"]), list_cluster_nodes);

    let topologies = ListRoute::new("/network-topologies", "topologies");
    table.list(topologies.under("networkTopologies"), list_topologies);
    table.add(Method::GET, "/network-topologies/{id}", "Get a topology", |call| async move {
        get_topology(&call, call.id).await
    });
    table
        .with_body(Method::POST, "/network-topologies", "Create a topology", create_topology)
        .status(StatusCode::CREATED);
    table.add(Method::DELETE, "/network-topologies/{id}", "Delete a topology", |call| {
        call.delete(EntityType::Topology, Kind::DeleteTopology)
    });
}

async fn list_clusters(call: Call) -> Outcome<Vec<Cluster>> {
    let views = call.list_in_account(EntityType::Cluster).await?.clusters;
    Ok(views.into_iter().map(Cluster::new).collect())
}

async fn get_cluster(call: &Call, id: u64) -> Outcome<Cluster> {
    let answer = call.describe(EntityType::Cluster, id).await?.answer;
    first(answer.clusters).map(Cluster::new)
}

async fn create_cluster(call: Call, OnlyName { name }: OnlyName) -> Outcome<Cluster> {
    let action = Kind::ApplyCluster(ApplyCluster { name, settings: None, create_only: true });
    let result = call.send(NO_CLUSTER, action).await?;
    get_cluster(&call, result.id).await
}

async fn list_nodes(call: Call) -> Outcome<Vec<Node>> {
    let mut nodes = Vec::new();
    for ClusterAnswer { cluster, answer } in call.list_everywhere(list_of(EntityType::Node)).await?
    {
        nodes.extend(answer.nodes.into_iter().map(|view| Node::new(cluster.id, view)));
    }
    Ok(nodes)
}

async fn list_cluster_nodes(call: Call) -> Outcome<Vec<Node>> {
    let cluster = call.locate(EntityType::Cluster, call.id).await?.name;
    let mut views = call.list(&cluster, list_of(EntityType::Node)).await?.nodes;
    if let Some(name) = call.parameter("nodeName") {
        views.retain(|view| view.name == name);
    }
    Ok(views.into_iter().map(|view| Node::new(call.id, view)).collect())
}

async fn list_topologies(call: Call) -> Outcome<Vec<Topology>> {
    let answers = call.list_everywhere(list_of(EntityType::Topology)).await?;
    let mut topologies = Vec::new();
    for ClusterAnswer { cluster, answer } in answers {
        topologies
            .extend(answer.topologies.into_iter().map(|view| Topology::new(cluster.id, view)));
    }
    Ok(topologies)
}

async fn get_topology(call: &Call, id: u64) -> Outcome<Topology> {
    let described = call.describe(EntityType::Topology, id).await?;
    Ok(Topology::new(described.cluster_id(), first(described.answer.topologies)?))
}

async fn create_topology(call: Call, new: NewTopology) -> Outcome<Topology> {
    let cluster = call.cluster_name(&new.cluster_id).await?;
    let action = Kind::ApplyTopology(ApplyTopology { name: new.name, levels: new.levels });
    let id = call.create(&cluster, action).await?;
    get_topology(&call, id).await
}

impl Cluster {
    fn new(view: ClusterView) -> Self {
        let state = match view.status() {
            Connection::Connected => "Connected",
            Connection::Disconnected => "Disconnected",
            Connection::WaitingToConnect | Connection::Unspecified => "WaitingToConnect",
        };
        Self {
            uuid: view.id.to_string(),
            tenant_id: TENANT_ID,
            name: view.name,
            created_at: format_time(view.created_at),
            status: ClusterStatus { state },
            last_liveness: view.last_connected_at.map(format_time),
        }
    }
}

impl Node {
    fn new(cluster_id: u64, view: NodeView) -> Self {
        let status = if !view.ready {
            "NotReady"
        } else if view.cordoned || view.takes_no_work {
            "SchedulingDisabled"
        } else {
            "Ready"
        };
        let conditions = view.findings.into_iter().map(|finding| Condition {
            r#type: finding.code,
            reason: finding.message,
            message: finding.remedy,
        });
        let taints = view.taints.into_iter().map(|taint| Taint {
            effect: taint.effect().word(),
            key: taint.key,
            value: taint.value,
        });
        let gpus = &view.gpus;
        let gpu_info =
            gpus.first().map(|gpu| GpuInfo { gpu_type: gpu.model.clone(), gpu_count: gpus.len() });
        Self {
            id: view.id.to_string(),
            name: view.name,
            cluster_uuid: cluster_id.to_string(),
            status,
            node_pool: view.pool,
            conditions: conditions.collect(),
            taints: taints.collect(),
            labels: view.labels,
            gpu_info,
            // `sum` would give -0.0 for a node without GPUs.
            allocated_gpus: gpus.iter().fold(0.0, |sum, gpu| sum + gpu.allocated),
        }
    }
}

impl Topology {
    fn new(cluster_id: u64, view: TopologyView) -> Self {
        Self {
            id: view.id.to_string(),
            name: view.name,
            cluster_id: cluster_id.to_string(),
            levels: view.levels,
            node_pools: view.node_pools,
        }
    }
}
