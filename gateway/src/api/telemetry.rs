//! Present figures of nodes, queues and workloads, added up in groups.

use std::{
    collections::BTreeMap,
    time::{SystemTime, UNIX_EPOCH},
};

use allot_bus_schemas::{
    Answer, ClusterView, EntityType, GetUsage, Measure::*, Phase, Refusal, UsageLevel as Level,
    UsageView, Word, question, units::format_time,
};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, list_of},
    table::{Outcome, Table},
    usage::{
        Figure::{self, *},
        named,
    },
};

const OF_NODES: &[(&str, Figure)] = &[
    ("READY_GPU_NODES", Is(GpuNodesReady)),
    ("TOTAL_GPU_NODES", Is(GpuNodes)),
    ("FULLY_FREE_GPU_NODES", Is(GpuNodesFree)),
    ("READY_GPUS", Is(GpusReady)),
    ("TOTAL_GPUS", Is(Gpus)),
    ("FREE_GPUS", Is(GpusFree)),
    ("ALLOCATED_GPUS", Is(GpusAllocated)),
    ("IDLE_ALLOCATED_GPUS", Is(GpusIdle)),
    ("TOTAL_CPU_CORES", Is(CpuCores)),
    ("USED_CPU_CORES", Is(CpuUsedCores)),
    ("ALLOCATED_CPU_CORES", Is(CpuAllocatedCores)),
    ("TOTAL_GPU_MEMORY_BYTES", Is(GpuMemoryBytes)),
    ("USED_GPU_MEMORY_BYTES", Is(GpuMemoryUsedBytes)),
    ("TOTAL_CPU_MEMORY_BYTES", Is(MemoryBytes)),
    ("USED_CPU_MEMORY_BYTES", Is(MemoryUsedBytes)),
    ("ALLOCATED_CPU_MEMORY_BYTES", Is(MemoryAllocatedBytes)),
];

/// In millicores and megabytes, as their quotas are.
const OF_QUEUES: &[(&str, Figure)] = &[
    ("GPU_QUOTA", Is(GpuQuota)),
    ("CPU_QUOTA", Times(CpuQuotaCores, 1e3)),
    ("MEMORY_QUOTA", Times(MemoryQuotaBytes, 1e-6)),
    ("GPU_ALLOCATION", Is(GpusAllocated)),
    ("CPU_ALLOCATION", Times(CpuAllocatedCores, 1e3)),
    ("MEMORY_ALLOCATION", Times(MemoryAllocatedBytes, 1e-6)),
    ("GPU_ALLOCATION_NON_PREEMPTIBLE", Is(GpusNonPreemptible)),
    ("CPU_ALLOCATION_NON_PREEMPTIBLE", Times(CpuNonPreemptibleCores, 1e3)),
    ("MEMORY_ALLOCATION_NON_PREEMPTIBLE", Times(MemoryNonPreemptibleBytes, 1e-6)),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Facet {
    Cluster,
    Pool,
    PoolId,
    Node,
    Department,
    Project,
    Kind,
    Phase,
}

const NODE_GROUPS: &[(&str, Facet)] =
    &[("ClusterId", Facet::Cluster), ("Nodepool", Facet::Pool), ("Node", Facet::Node)];
const QUEUE_GROUPS: &[(&str, Facet)] = &[
    ("ClusterId", Facet::Cluster),
    ("NodepoolId", Facet::PoolId),
    ("DepartmentId", Facet::Department),
    ("ParentId", Facet::Department),
    ("ProjectId", Facet::Project),
];
const WORKLOAD_GROUPS: &[(&str, Facet)] = &[
    ("ClusterId", Facet::Cluster),
    ("DepartmentId", Facet::Department),
    ("ProjectId", Facet::Project),
    ("Type", Facet::Kind),
    ("CurrentNodepools", Facet::Pool),
    ("Phase", Facet::Phase),
];

const FILTERS: [(&str, Facet); 5] = [
    ("clusterId", Facet::Cluster),
    ("nodepoolName", Facet::Pool),
    ("nodepoolId", Facet::PoolId),
    ("departmentId", Facet::Department),
    ("filterByPhases", Facet::Phase),
];

/// An object's figure, and each of its facets' value and name.
type Item = (f64, BTreeMap<Facet, (String, String)>);

#[derive(Serialize, JsonSchema)]
struct Telemetry {
    r#type: &'static str,
    timestamp: String,
    values: Vec<Total>,
}

#[derive(Serialize, JsonSchema)]
struct Total {
    value: String,
    groups: Vec<Group>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
struct Group {
    key: &'static str,
    value: String,
    name: String,
}

pub fn add(table: &mut Table) {
    const ALL: [&str; 4] = ["telemetryType", "groupBy", "clusterId", "nodepoolName"];
    let queues = ["nodepoolId", "departmentId"].as_slice();
    for (path, what, level, filters) in [
        ("/nodes", "nodes", Level::Node, [].as_slice()),
        ("/org-unit/departments", "departments", Level::DepartmentPool, queues),
        ("/org-unit/projects", "projects", Level::ProjectPool, queues),
    ] {
        let summary = format!("Add up a figure of the {what}");
        table
            .add(&format!("GET {path}/telemetry"), &summary, move |call| of_usage(call, level))
            .takes(&ALL)
            .takes(filters);
    }
    let route = table.add(
        "GET /workloads/telemetry",
        "Count workloads, or add up their GPUs",
        of_workloads,
    );
    route.takes(&ALL).takes(&["departmentId", "filterByPhases"]);
}

fn facets(
    cluster: &ClusterView,
    more: impl IntoIterator<Item = (Facet, Option<(String, String)>)>,
) -> BTreeMap<Facet, (String, String)> {
    let known = more.into_iter().filter_map(|(facet, own)| Some((facet, own?)));
    known.chain([(Facet::Cluster, (cluster.id.to_string(), cluster.name.clone()))]).collect()
}

fn by_id(id: Option<u64>, name: &str) -> Option<(String, String)> {
    Some((id?.to_string(), name.to_owned()))
}

fn by_name(name: &str) -> Option<(String, String)> {
    Some((name.to_owned(), name.to_owned())).filter(|_| !name.is_empty())
}

async fn of_usage(call: Call, level: Level) -> Outcome<Telemetry> {
    let (figures, groups) =
        if level == Level::Node { (OF_NODES, NODE_GROUPS) } else { (OF_QUEUES, QUEUE_GROUPS) };
    let (name, figure) =
        named(figures, "telemetryType", call.parameter("telemetryType").unwrap_or_default())?;
    let get = GetUsage {
        level: level.into(),
        at: call.at,
        metrics: figure.metrics(),
        ..GetUsage::default()
    };
    let _turn = call.gateway.turns.for_heavy_work().await;
    let answers = call.ask_everywhere(question::Kind::Usage(get)).await?;
    let item = |cluster, view: &UsageView| {
        let own = [
            (Facet::Pool, by_name(view.pool())),
            (Facet::PoolId, by_id(view.pool_id, view.pool())),
            (Facet::Node, by_name(view.node())),
            (Facet::Department, by_id(view.department_id, view.department())),
            (Facet::Project, by_id(view.project.as_ref().map(|_| view.id), view.project())),
        ];
        Some((figure.of(&view.values)?, facets(cluster, own)))
    };
    let items = answers.iter().flat_map(|(cluster, answer)| {
        answer.usage.iter().filter_map(move |view| item(cluster, view))
    });
    add_up(&call, (name, &answers), groups, items)
}

async fn of_workloads(call: Call) -> Outcome<Telemetry> {
    let kinds = [("WORKLOADS_COUNT", true), ("GPU_ALLOCATION", false)];
    let (name, counts) =
        named(&kinds, "telemetryType", call.parameter("telemetryType").unwrap_or_default())?;
    for phase in call.parameter("filterByPhases").iter().flat_map(|all| all.split(',')) {
        Phase::from_word(phase)
            .map_err(|problem| Refusal::invalid(problem).within("filterByPhases"))?;
    }
    let _turn = call.gateway.turns.for_heavy_work().await;
    let answers = call.list_everywhere(list_of(EntityType::Workload)).await?;
    let items = answers.iter().flat_map(|(cluster, answer)| {
        answer.workloads.iter().map(move |view| {
            let lineage = view.lineage.unwrap_or_default();
            let own = [
                (Facet::Pool, by_name(view.node_pool())),
                (Facet::Department, by_id(lineage.department_id, &view.department)),
                (Facet::Project, by_id(lineage.project_id, &view.project)),
                (Facet::Kind, by_name(view.kind().word())),
                (Facet::Phase, by_name(view.phase().word())),
            ];
            (if counts { 1.0 } else { view.gpus_held }, facets(cluster, own))
        })
    });
    add_up(&call, (name, &answers), WORKLOAD_GROUPS, items)
}

fn add_up(
    call: &Call,
    (name, answers): (&'static str, &[(ClusterView, Answer)]),
    known: &[(&'static str, Facet)],
    items: impl Iterator<Item = Item>,
) -> Outcome<Telemetry> {
    let by = call
        .parameter("groupBy")
        .into_iter()
        .flat_map(|all| all.split(','))
        .map(|own| named(known, "groupBy", own));
    let (by, mut totals) = (by.collect::<Outcome<Vec<_>>>()?, BTreeMap::<Vec<Group>, f64>::new());
    for (figure, facets) in items {
        let passes = |(parameter, facet): &(&str, Facet)| {
            let is_its = |wanted: &str| {
                facets.get(facet).is_some_and(|(own, _)| own.eq_ignore_ascii_case(wanted))
            };
            call.parameter(parameter).is_none_or(|wanted| wanted.split(',').any(is_its))
        };
        let group = |(key, facet): &(&'static str, Facet)| {
            let (value, name) = facets.get(facet).cloned().unwrap_or_default();
            Group { key, value, name }
        };
        if FILTERS.iter().all(passes) {
            *totals.entry(by.iter().map(group).collect()).or_default() += figure;
        }
    }
    let values = totals
        .into_iter()
        .map(|(groups, total)| Total { value: ((total * 1e6).round() / 1e6).to_string(), groups });
    let now =
        || SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
    let time =
        answers.first().filter(|_| call.at.is_some()).map_or_else(now, |(_, answer)| answer.time);
    Ok(Telemetry { r#type: name, timestamp: format_time(time), values: values.collect() })
}
