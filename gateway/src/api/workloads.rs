//! Routes that read workloads of any kind, with their pods and their events.

use allot_bus_schemas::{
    AuditResult, EntityType, Framework, History, HistoryEntry, Phase, Preemptibility, Word,
    WorkloadKind, WorkloadView, question, units::format_time,
};
use allot_compat_runai::spec::command_line;
use axum::http::Method;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, id_text, not_found},
    listing::Fetched,
    table::{ListRoute, Outcome, Table},
    workload_pages,
};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Workload {
    id: String,
    name: String,
    /// `Training`, `Workspace`, `Distributed` or `Inference`. For a workload that was submitted as
    /// a Kubernetes object, it is the kind of that object.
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
    /// The workload's id, the pod's number and its attempt, joined by hyphens.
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
    /// The kind of event, such as `workload-placed`.
    reason: String,
    message: String,
    /// Who caused the event.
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

pub fn add_routes(table: &mut Table) {
    table.list(ListRoute::new("/workloads", "workloads").under("workloads"), list);
    let all_pods = ListRoute::new("/workloads/pods", "the pods of all workloads");
    table.list(all_pods.under("pods"), list_all_pods);
    for path in ["/workloads/{id}", "/api/v2/workloads/{id}"] {
        table.add(Method::GET, path, "Get a workload", |call| async move {
            find_workload(&call, call.id).await.map(Workload::new)
        });
    }
    let pods = ListRoute::new("/workloads/{id}/pods", "a workload's pods");
    table.list(pods.under("pods"), list_pods);
    let events = ListRoute::new("/workloads/{id}/events", "a workload's events");
    table.list(events.under("events"), list_events);
    let history = ListRoute::new("/workloads/{id}/history", "a workload's history");
    table.list(history.under("records"), list_history);
}

pub async fn find_workload(call: &Call, id: u64) -> Outcome<WorkloadView> {
    let views = call.describe(EntityType::Workload, id).await?.answer.workloads;
    views.into_iter().find(|view| view.id == id).ok_or_else(not_found)
}

async fn list(call: Call) -> Outcome<Fetched<Workload>> {
    let workloads_of = |views: Vec<WorkloadView>| views.into_iter().map(Workload::new).collect();
    Ok(match workload_pages::fetch_for_listing(&call).await? {
        Fetched::All(views) => Fetched::All(workloads_of(views)),
        Fetched::Page { items, total } => Fetched::Page { items: workloads_of(items), total },
    })
}

async fn list_all_pods(call: Call) -> Outcome<Vec<Pod>> {
    let views = workload_pages::fetch_all(&call).await?;
    Ok(views.iter().flat_map(pods_of).collect())
}

async fn list_pods(call: Call) -> Outcome<Vec<Pod>> {
    Ok(pods_of(&find_workload(&call, call.id).await?))
}

async fn list_events(call: Call) -> Outcome<Vec<Event>> {
    let location = call.describe(EntityType::Workload, call.id).await?.location;
    let history = History {
        entity_type: EntityType::Workload.into(),
        entity_name: location.name,
        project: location.project,
        cluster: location.cluster.clone(),
        until: call.at,
        ..History::default()
    };
    let entries = call.ask(&location.cluster, question::Kind::History(history)).await?.history;
    // The history is by name, and earlier workloads may have had the same one.
    let entries = entries.into_iter().skip_while(|entry| entry.entity_id != Some(call.id));
    Ok(entries.map(Event::new).collect())
}

async fn list_history(call: Call) -> Outcome<Vec<HistoryRecord>> {
    let mut records = Vec::new();
    for event in list_events(call).await? {
        let meta = RecordMeta { creation_timestamp: event.created_at.clone(), r#type: "Event" };
        records.push(HistoryRecord { meta, spec: RecordSpec { event } });
    }
    Ok(records)
}

impl Workload {
    fn new(view: WorkloadView) -> Self {
        let kind = view.kind();
        let phase = view.phase().word();
        let lineage = view.lineage.unwrap_or_default();
        let images = images_of(&view);
        let mut urls: Vec<_> = view.url.iter().chain(view.urls.values()).cloned().collect();
        urls.dedup();

        let spec = view.spec.unwrap_or_default();
        let connections = spec.exposed_urls.iter().map(|exposed| Connection {
            name: exposed.tool_name.clone(),
            tool_type: exposed.tool_type.clone(),
            container_port: exposed.container,
            url: view.urls.get(&exposed.container).cloned(),
            authorized_users: exposed.authorized_users.clone(),
            authorized_groups: exposed.authorized_groups.clone(),
        });
        let framework = spec.distributed_framework();
        let has_framework =
            kind == WorkloadKind::Distributed && framework != Framework::Unspecified;
        Self {
            id: view.id.to_string(),
            name: view.name,
            r#type: view.source_kind.unwrap_or_else(|| kind.word().to_owned()),
            cluster_id: id_text(lineage.cluster_id),
            department_id: id_text(lineage.department_id),
            department_name: view.department,
            project_id: id_text(lineage.project_id),
            project_name: view.project,
            phase,
            phase_reason: view.reason.as_ref().map(|reason| reason.code.clone()),
            phase_message: view.reason.map(|reason| reason.message),
            priority_class_name: spec.priority_class().word(),
            preemptible: spec.preemptibility() == Preemptibility::Preemptible,
            submitted_by: view.created_by,
            created_at: format_time(view.submitted_at),
            completed_at: view.finished_at.map(format_time),
            running_pods: view.pods.iter().filter(|pod| pod.phase() == Phase::Running).count(),
            requested_gpu: view.gpus_requested,
            allocated_gpu: view.gpus_held,
            allocated_resources: Allocated { gpu: view.gpus_held },
            current_node_pools: Vec::from_iter(view.node_pool),
            images,
            command: command_line(&spec.command),
            arguments: command_line(&spec.args),
            distributed_framework: if has_framework { Some(framework.word()) } else { None },
            urls,
            external_connections: connections.collect(),
            total_pending_time_seconds: view.waited_seconds as u64,
            preemptions: view.preemptions,
            exit_code: view.exit_code,
            category: spec.category,
            requested_node_pools: spec.node_pools,
        }
    }
}

fn images_of(view: &WorkloadView) -> Vec<String> {
    let specs = [&view.spec, &view.master_spec, &view.leader_spec].into_iter().flatten();
    let mut images: Vec<_> = specs.map(|spec| spec.image.clone()).collect();
    images.retain(|image| !image.is_empty());
    images.dedup();
    images
}

fn pods_of(workload: &WorkloadView) -> Vec<Pod> {
    let lineage = workload.lineage.unwrap_or_default();
    let pods = workload.pods.iter().map(|pod| Pod {
        id: format!("{}-{}-{}", workload.id, pod.index, pod.attempt),
        name: pod.name.clone(),
        workload_id: workload.id.to_string(),
        cluster_id: id_text(lineage.cluster_id),
        project_id: id_text(lineage.project_id),
        node_name: pod.node.clone(),
        status: pod.phase().word(),
        gpus: pod.gpus.clone(),
        exit_code: pod.exit_code,
    });
    pods.collect()
}

impl Event {
    fn new(entry: HistoryEntry) -> Self {
        let is_warning = entry.result() == AuditResult::Failed
            || entry.r#type.ends_with("failed")
            || entry.r#type.ends_with("evicted");
        Self {
            id: entry.id.to_string(),
            created_at: format_time(entry.time),
            r#type: if is_warning { "Warning" } else { "Normal" },
            reason: entry.r#type,
            message: entry.message,
            source: entry.subject,
        }
    }
}
