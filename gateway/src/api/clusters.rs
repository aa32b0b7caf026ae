//! Clusters, their nodes and their topologies.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ApplyCluster, ApplyTopology, ClusterView, Connection, EntityType, NodeView, TopologyView, Word,
    action::Kind, units::format_time,
};
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    call::{Call, list_of, only},
    scopes::TENANT_ID,
    table::{Outcome, Table},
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
    /// While it is disconnected.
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
    /// The agent's findings.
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
    /// Node label keys, farthest first.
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

pub fn add(table: &mut Table) {
    table.list("/clusters", "", ("clusters", &[]), |call| async move {
        Ok(call
            .list("", list_of(EntityType::Cluster))
            .await?
            .clusters
            .into_iter()
            .map(cluster)
            .collect())
    });
    table.add("GET /clusters/{id}", "Get a cluster", |call| async move {
        get_cluster(&call, call.id).await
    });
    table
        .with_body("POST /clusters", "Create a cluster", create_cluster)
        .status(StatusCode::CREATED);
    table.add("DELETE /clusters/{id}", "Delete a cluster", |call| {
        call.delete(EntityType::Cluster, Kind::DeleteCluster)
    });

    table.list("/nodes", "nodes", ("nodes", &[]), |call| async move {
        let all = call.list_everywhere(list_of(EntityType::Node)).await?.into_iter();
        Ok(all
            .flat_map(|(cluster, own)| own.nodes.into_iter().map(move |own| node(cluster.id, own)))
            .collect())
    });
    table.list(
        "/clusters/{id}/nodes",
        "nodes",
        ("a cluster's nodes", &["nodeName"]),
        |call| async move {
            let nodes = call
                .list(
                    &call.locate(EntityType::Cluster, call.id).await?.name,
                    list_of(EntityType::Node),
                )
                .await?
                .nodes;
            let named = nodes
                .into_iter()
                .filter(|own| call.parameter("nodeName").is_none_or(|name| name == own.name));
            Ok(named.map(|own| node(call.id, own)).collect())
        },
    );

    table.list(
        "/network-topologies",
        "networkTopologies",
        ("topologies", &[]),
        |call| async move {
            let all = call.list_everywhere(list_of(EntityType::Topology)).await?.into_iter();
            Ok(all
                .flat_map(|(cluster, own)| {
                    own.topologies.into_iter().map(move |own| topology(cluster.id, own))
                })
                .collect())
        },
    );
    table.add("GET /network-topologies/{id}", "Get a topology", |call| async move {
        get_topology(&call, call.id).await
    });
    table
        .with_body("POST /network-topologies", "Create a topology", create_topology)
        .status(StatusCode::CREATED);
    table.add("DELETE /network-topologies/{id}", "Delete a topology", |call| {
        call.delete(EntityType::Topology, Kind::DeleteTopology)
    });
}

fn cluster(view: ClusterView) -> Cluster {
    let state = match view.status() {
        Connection::Connected => "Connected",
        Connection::Disconnected => "Disconnected",
        Connection::WaitingToConnect | Connection::Unspecified => "WaitingToConnect",
    };
    Cluster {
        uuid: view.id.to_string(),
        tenant_id: TENANT_ID,
        name: view.name,
        created_at: format_time(view.created_at),
        status: ClusterStatus { state },
        last_liveness: view.last_connected_at.map(format_time),
    }
}

async fn get_cluster(call: &Call, id: u64) -> Outcome<Cluster> {
    only(call.describe(EntityType::Cluster, id).await?.1.clusters).map(cluster)
}

async fn create_cluster(call: Call, OnlyName { name }: OnlyName) -> Outcome<Cluster> {
    let created = call
        .send("", Kind::ApplyCluster(ApplyCluster { name, settings: None, create_only: true }))
        .await?;
    get_cluster(&call, created.id).await
}

fn node(cluster_id: u64, view: NodeView) -> Node {
    let condition = |own: allot_bus_schemas::Finding| Condition {
        r#type: own.code,
        reason: own.message,
        message: own.remedy,
    };
    let taint = |own: allot_bus_schemas::Taint| Taint {
        effect: own.effect().word(),
        key: own.key,
        value: own.value,
    };
    Node {
        id: view.id.to_string(),
        name: view.name,
        cluster_uuid: cluster_id.to_string(),
        status: match (view.ready, view.cordoned || view.takes_no_work) {
            (false, _) => "NotReady",
            (true, true) => "SchedulingDisabled",
            (true, false) => "Ready",
        },
        node_pool: view.pool,
        conditions: view.findings.into_iter().map(condition).collect(),
        taints: view.taints.into_iter().map(taint).collect(),
        labels: view.labels,
        gpu_info: view
            .gpus
            .first()
            .map(|gpu| GpuInfo { gpu_type: gpu.model.clone(), gpu_count: view.gpus.len() }),
        allocated_gpus: view.gpus.iter().fold(0.0, |sum, gpu| sum + gpu.allocated),
    }
}

fn topology(
    cluster_id: u64,
    TopologyView { id, name, levels, node_pools, .. }: TopologyView,
) -> Topology {
    Topology { id: id.to_string(), name, cluster_id: cluster_id.to_string(), levels, node_pools }
}

async fn get_topology(call: &Call, id: u64) -> Outcome<Topology> {
    let (found, answer) = call.describe(EntityType::Topology, id).await?;
    only(answer.topologies)
        .map(|own| topology(found.lineage.and_then(|own| own.cluster_id).unwrap_or(0), own))
}

async fn create_topology(
    call: Call,
    NewTopology { name, cluster_id, levels }: NewTopology,
) -> Outcome<Topology> {
    let cluster = call.locate_stated(EntityType::Cluster, "clusterId", &cluster_id).await?.name;
    get_topology(
        &call,
        call.create(&cluster, Kind::ApplyTopology(ApplyTopology { name, levels })).await?,
    )
    .await
}
