//! Reading workloads of any kind, with their pods and their events.

use allot_bus_schemas::{
    AuditResult, EntityType, ErrorCode, History, HistoryEntry, List, Phase, PodView,
    Preemptibility, Word, WorkloadKind, WorkloadView, question, units::format_time,
};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, list_of, only},
    scopes::id_text,
    spec::line_of,
    table::{Outcome, Table},
};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    id: String,
    name: String,
    /// `Training`, `Workspace`, `Distributed` or `Inference`; or the kind of Kubernetes object that it was written as.
    r#type: String,
    cluster_id: Option<String>,
    department_id: Option<String>,
    department_name: String,
    project_id: Option<String>,
    project_name: String,
    phase: &'static str,
    phase_reason: Option<String>,
    phase_message: Option<String>,
    priority_class_name: &'static str,
    category: String,
    preemptible: bool,
    submitted_by: String,
    created_at: String,
    completed_at: Option<String>,
    running_pods: usize,
    #[serde(rename = "requestedGPU")]
    requested_gpu: f64,
    #[serde(rename = "allocatedGPU")]
    allocated_gpu: f64,
    allocated_resources: Allocated,
    requested_node_pools: Vec<String>,
    current_node_pools: Vec<String>,
    images: Vec<String>,
    command: String,
    arguments: String,
    distributed_framework: Option<&'static str>,
    urls: Vec<String>,
    external_connections: Vec<Connection>,
    total_pending_time_seconds: u64,
    preemptions: u32,
    exit_code: Option<i32>,
}

#[derive(Serialize, JsonSchema)]
struct Allocated {
    gpu: f64,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Connection {
    name: String,
    tool_type: String,
    container_port: u32,
    url: Option<String>,
    authorized_users: Vec<String>,
    authorized_groups: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Pod {
    /// The workload's id, the pod's number and its attempt.
    id: String,
    name: String,
    workload_id: String,
    cluster_id: Option<String>,
    project_id: Option<String>,
    node_name: String,
    status: &'static str,
    gpus: Vec<String>,
    exit_code: Option<i32>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Event {
    id: String,
    created_at: String,
    /// `Normal` or `Warning`.
    r#type: &'static str,
    /// Such as `workload-placed`.
    reason: String,
    message: String,
    /// Who caused it.
    source: String,
}

#[derive(Serialize, JsonSchema)]
struct HistoryRecord {
    meta: RecordMeta,
    spec: RecordSpec,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct RecordMeta {
    creation_timestamp: String,
    /// Always `Event`.
    r#type: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct RecordSpec {
    event: Event,
}

pub fn add(table: &mut Table) {
    table.list("/workloads", "workloads", ("workloads", &[]), |call| async move {
        Ok(all(&call, true).await?.into_iter().map(workload).collect())
    });
    table.list("/workloads/pods", "pods", ("the pods of all workloads", &[]), |call| async move {
        Ok(all(&call, false).await?.iter().flat_map(pods).collect())
    });
    for line in ["GET /workloads/{id}", "GET /api/v2/workloads/{id}"] {
        table.add(line, "Get a workload", |call| async move {
            view(&call, call.id).await.map(workload)
        });
    }
    table.list("/workloads/{id}/pods", "pods", ("a workload's pods", &[]), |call| async move {
        Ok(pods(&view(&call, call.id).await?))
    });
    table.list("/workloads/{id}/events", "events", ("a workload's events", &[]), events);
    table.list(
        "/workloads/{id}/history",
        "records",
        ("a workload's history", &[]),
        |call| async move {
            let record = |event: Event| HistoryRecord {
                meta: RecordMeta { creation_timestamp: event.created_at.clone(), r#type: "Event" },
                spec: RecordSpec { event },
            };
            Ok(events(call).await?.into_iter().map(record).collect())
        },
    );
}

pub async fn view(call: &Call, id: u64) -> Outcome<WorkloadView> {
    only(
        call.describe(EntityType::Workload, id)
            .await?
            .1
            .workloads
            .into_iter()
            .filter(|own| own.id == id),
    )
}

/// The filters on the project and the phase spare the projections the rest.
async fn all(call: &Call, has_phase: bool) -> Outcome<Vec<WorkloadView>> {
    let phase = call
        .listing
        .equal("phase")
        .filter(|_| has_phase)
        .and_then(|word| Phase::from_word(word).ok());
    let list = List { phase: phase.unwrap_or_default().into(), ..list_of(EntityType::Workload) };
    let Some(id) = call.listing.equal("projectId") else {
        return Ok(call
            .list_everywhere(list)
            .await?
            .into_iter()
            .flat_map(|(_, own)| own.workloads)
            .collect());
    };
    match call.locate_stated(EntityType::Project, "filterBy", id).await {
        Ok(project) => {
            Ok(call.list(&project.cluster, List { project: project.name, ..list }).await?.workloads)
        }
        Err(refusal) if refusal.code() == ErrorCode::NotFound => Ok(Vec::new()),
        Err(refusal) => Err(refusal),
    }
}

pub fn workload(view: WorkloadView) -> Workload {
    let (kind, phase, lineage) =
        (view.kind(), view.phase().word(), view.lineage.unwrap_or_default());
    let specs = [&view.spec, &view.master_spec, &view.leader_spec].into_iter().flatten();
    let mut images: Vec<_> =
        specs.map(|own| own.image.clone()).filter(|own| !own.is_empty()).collect();
    images.dedup();
    let mut urls: Vec<_> = view.url.iter().chain(view.urls.values()).cloned().collect();
    urls.dedup();
    let (spec, (phase_reason, phase_message)) =
        (view.spec.unwrap_or_default(), view.reason.map(|own| (own.code, own.message)).unzip());
    let connection = |own: &allot_bus_schemas::ExposedUrl| Connection {
        name: own.tool_name.clone(),
        tool_type: own.tool_type.clone(),
        container_port: own.container,
        url: view.urls.get(&own.container).cloned(),
        authorized_users: own.authorized_users.clone(),
        authorized_groups: own.authorized_groups.clone(),
    };
    Workload {
        external_connections: spec.exposed_urls.iter().map(connection).collect(),
        id: view.id.to_string(),
        name: view.name,
        r#type: view.source_kind.unwrap_or_else(|| kind.word().to_owned()),
        cluster_id: id_text(lineage.cluster_id),
        department_id: id_text(lineage.department_id),
        department_name: view.department,
        project_id: id_text(lineage.project_id),
        project_name: view.project,
        phase,
        phase_reason,
        phase_message,
        priority_class_name: spec.priority_class().word(),
        preemptible: spec.preemptibility() == Preemptibility::Preemptible,
        submitted_by: view.created_by,
        created_at: format_time(view.submitted_at),
        completed_at: view.finished_at.map(format_time),
        running_pods: view.pods.iter().filter(|pod| pod.phase() == Phase::Running).count(),
        requested_gpu: view.gpus_requested,
        allocated_gpu: view.gpus_held,
        allocated_resources: Allocated { gpu: view.gpus_held },
        current_node_pools: view.node_pool.into_iter().collect(),
        images,
        command: line_of(&spec.command),
        arguments: line_of(&spec.args),
        distributed_framework: (kind == WorkloadKind::Distributed
            && spec.distributed_framework != 0)
            .then(|| spec.distributed_framework().word()),
        urls,
        total_pending_time_seconds: view.waited_seconds as u64,
        preemptions: view.preemptions,
        exit_code: view.exit_code,
        category: spec.category,
        requested_node_pools: spec.node_pools,
    }
}

fn pods(view: &WorkloadView) -> Vec<Pod> {
    let lineage = view.lineage.unwrap_or_default();
    let pod = |own: &PodView| Pod {
        id: format!("{}-{}-{}", view.id, own.index, own.attempt),
        name: own.name.clone(),
        workload_id: view.id.to_string(),
        cluster_id: id_text(lineage.cluster_id),
        project_id: id_text(lineage.project_id),
        node_name: own.node.clone(),
        status: own.phase().word(),
        gpus: own.gpus.clone(),
        exit_code: own.exit_code,
    };
    view.pods.iter().map(pod).collect()
}

async fn events(call: Call) -> Outcome<Vec<Event>> {
    let (found, _) = call.describe(EntityType::Workload, call.id).await?;
    let history = History {
        entity_type: EntityType::Workload.into(),
        entity_name: found.name,
        project: found.project,
        cluster: found.cluster.clone(),
        until: call.at,
        ..History::default()
    };
    let event = |own: HistoryEntry| {
        let is_trouble = own.result() == AuditResult::Failed
            || ["failed", "evicted"].iter().any(|word| own.r#type.ends_with(word));
        Event {
            id: own.id.to_string(),
            created_at: format_time(own.time),
            r#type: if is_trouble { "Warning" } else { "Normal" },
            reason: own.r#type,
            message: own.message,
            source: own.subject,
        }
    };
    let entries = call.ask(&found.cluster, question::Kind::History(history)).await?.history;
    // Earlier workloads may have had its name.
    Ok(entries.into_iter().skip_while(|own| own.entity_id != Some(call.id)).map(event).collect())
}
