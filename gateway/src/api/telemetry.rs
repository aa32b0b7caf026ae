//! Routes for telemetry: one current figure of nodes, departments, projects or workloads, added up
//! over the groups that the request asks for.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ClusterView, EntityType, GetUsage, Measure::*, Phase, Refusal, UsageLevel, Word, question,
    units::format_time,
};
use axum::http::Method;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, ClusterAnswer, list_of},
    table::{Outcome, Table},
    usage::{
        Figure::{self, Is, Times},
        look_up,
    },
};
use crate::now_ms;

const NODE_FIGURES: &[(&str, Figure)] = &[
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

/// CPU is in millicores and memory in megabytes, as in the quotas of departments and projects.
const ORG_UNIT_FIGURES: &[(&str, Figure)] = &[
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

#[derive(Clone, Copy)]
enum WorkloadFigure {
    Count,
    AllocatedGpus,
}

const WORKLOAD_FIGURES: &[(&str, WorkloadFigure)] = &[
    ("WORKLOADS_COUNT", WorkloadFigure::Count),
    ("GPU_ALLOCATION", WorkloadFigure::AllocatedGpus),
];

/// A property by which objects can be grouped or filtered.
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

// The values that `groupBy` takes on each route.
const NODE_GROUPS: &[(&str, Facet)] =
    &[("ClusterId", Facet::Cluster), ("Nodepool", Facet::Pool), ("Node", Facet::Node)];
const ORG_UNIT_GROUPS: &[(&str, Facet)] = &[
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

/// The query parameters that filter, each with the facet that it looks at.
const FILTERS: [(&str, Facet); 5] = [
    ("clusterId", Facet::Cluster),
    ("nodepoolName", Facet::Pool),
    ("nodepoolId", Facet::PoolId),
    ("departmentId", Facet::Department),
    ("filterByPhases", Facet::Phase),
];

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

/// One object's contribution to a total.
struct Sample {
    amount: f64,
    facets: BTreeMap<Facet, FacetValue>,
}

#[derive(Clone, Default)]
struct FacetValue {
    /// An id, or the name again if the facet has no ids.
    value: String,
    name: String,
}

impl Sample {
    fn new(amount: f64, cluster: &ClusterView) -> Self {
        let mut sample = Self { amount, facets: BTreeMap::new() };
        sample.set_id(Facet::Cluster, Some(cluster.id), &cluster.name);
        sample
    }

    fn set_id(&mut self, facet: Facet, id: Option<u64>, name: &str) {
        if let Some(id) = id {
            self.facets.insert(facet, FacetValue { value: id.to_string(), name: name.into() });
        }
    }

    fn set_name(&mut self, facet: Facet, name: &str) {
        if !name.is_empty() {
            self.facets.insert(facet, FacetValue { value: name.into(), name: name.into() });
        }
    }

    /// Each filter is a list of values, separated by commas, of which the sample must have one.
    fn passes_filters(&self, call: &Call) -> bool {
        FILTERS.iter().all(|(parameter, facet)| {
            let Some(wanted) = call.parameter(parameter) else { return true };
            let Some(actual) = self.facets.get(facet) else { return false };
            wanted.split(',').any(|value| actual.value.eq_ignore_ascii_case(value))
        })
    }
}

pub fn add_routes(table: &mut Table) {
    const COMMON_PARAMETERS: &[&str] = &["telemetryType", "groupBy", "clusterId", "nodepoolName"];
    const ORG_UNIT_FILTERS: &[&str] = &["nodepoolId", "departmentId"];
    for (path, noun, level, filters) in [
        ("/nodes", "nodes", UsageLevel::Node, [].as_slice()),
        ("/org-unit/departments", "departments", UsageLevel::DepartmentPool, ORG_UNIT_FILTERS),
        ("/org-unit/projects", "projects", UsageLevel::ProjectPool, ORG_UNIT_FILTERS),
    ] {
        let summary = format!("Add up a figure of the {noun}");
        let handler = move |call| usage_telemetry(call, level);
        table
            .add(Method::GET, &format!("{path}/telemetry"), &summary, handler)
            .takes(COMMON_PARAMETERS)
            .takes(filters);
    }
    let summary = "Count workloads, or add up their GPUs";
    table
        .add(Method::GET, "/workloads/telemetry", summary, workload_telemetry)
        .takes(COMMON_PARAMETERS)
        .takes(&["departmentId", "filterByPhases"]);
}

async fn usage_telemetry(call: Call, level: UsageLevel) -> Outcome<Telemetry> {
    let (figures, groups) = match level {
        UsageLevel::Node => (NODE_FIGURES, NODE_GROUPS),
        _ => (ORG_UNIT_FIGURES, ORG_UNIT_GROUPS),
    };
    let (name, figure) = requested_figure(&call, figures)?;
    let query = GetUsage {
        level: level.into(),
        at: call.at,
        metrics: figure.measure_names(),
        ..GetUsage::default()
    };
    let _permit = call.gateway.throttle.wait_for_heavy_permit().await;
    let answers = call.ask_everywhere(question::Kind::Usage(query)).await?;

    let mut totals = Totals::new(&call, groups)?;
    for ClusterAnswer { cluster, answer } in &answers {
        for view in &answer.usage {
            let Some(amount) = figure.compute(&view.values) else { continue };
            let mut sample = Sample::new(amount, cluster);
            sample.set_name(Facet::Pool, view.pool());
            sample.set_id(Facet::PoolId, view.pool_id, view.pool());
            sample.set_name(Facet::Node, view.node());
            sample.set_id(Facet::Department, view.department_id, view.department());
            if let Some(project) = &view.project {
                sample.set_id(Facet::Project, Some(view.id), project);
            }
            totals.add(&sample);
        }
    }
    Ok(totals.into_reply(name, &answers))
}

async fn workload_telemetry(call: Call) -> Outcome<Telemetry> {
    let (name, figure) = requested_figure(&call, WORKLOAD_FIGURES)?;
    if let Some(phases) = call.parameter("filterByPhases") {
        for phase in phases.split(',') {
            Phase::from_word(phase)
                .map_err(|message| Refusal::invalid(message).within("filterByPhases"))?;
        }
    }
    let _permit = call.gateway.throttle.wait_for_heavy_permit().await;
    let answers = call.list_everywhere(list_of(EntityType::Workload)).await?;

    let mut totals = Totals::new(&call, WORKLOAD_GROUPS)?;
    for ClusterAnswer { cluster, answer } in &answers {
        for view in &answer.workloads {
            let amount = match figure {
                WorkloadFigure::Count => 1.0,
                WorkloadFigure::AllocatedGpus => view.gpus_held,
            };
            let lineage = view.lineage.unwrap_or_default();
            let mut sample = Sample::new(amount, cluster);
            sample.set_name(Facet::Pool, view.node_pool());
            sample.set_id(Facet::Department, lineage.department_id, &view.department);
            sample.set_id(Facet::Project, lineage.project_id, &view.project);
            sample.set_name(Facet::Kind, view.kind().word());
            sample.set_name(Facet::Phase, view.phase().word());
            totals.add(&sample);
        }
    }
    Ok(totals.into_reply(name, &answers))
}

fn requested_figure<T: Copy>(
    call: &Call,
    figures: &[(&'static str, T)],
) -> Outcome<(&'static str, T)> {
    look_up(figures, "telemetryType", call.parameter("telemetryType").unwrap_or_default())
}

/// Adds up the samples that pass a request's filters, by the groups that it asks for.
struct Totals<'a> {
    call: &'a Call,
    group_by: Vec<(&'static str, Facet)>,
    sums: BTreeMap<Vec<Group>, f64>,
}

impl<'a> Totals<'a> {
    fn new(call: &'a Call, known_groups: &[(&'static str, Facet)]) -> Outcome<Self> {
        let mut group_by = Vec::new();
        if let Some(names) = call.parameter("groupBy") {
            for name in names.split(',') {
                group_by.push(look_up(known_groups, "groupBy", name)?);
            }
        }
        Ok(Self { call, group_by, sums: BTreeMap::new() })
    }

    fn add(&mut self, sample: &Sample) {
        if !sample.passes_filters(self.call) {
            return;
        }
        let mut groups = Vec::new();
        for &(key, facet) in &self.group_by {
            // Samples that lack the facet make up a group with an empty value.
            let FacetValue { value, name } = sample.facets.get(&facet).cloned().unwrap_or_default();
            groups.push(Group { key, value, name });
        }
        *self.sums.entry(groups).or_default() += sample.amount;
    }

    fn into_reply(self, figure_name: &'static str, answers: &[ClusterAnswer]) -> Telemetry {
        let time = match answers.first() {
            Some(first) if self.call.at.is_some() => first.answer.time,
            _ => now_ms(),
        };
        let mut values = Vec::new();
        for (groups, sum) in self.sums {
            // Rounding hides the error that adding up fractions of GPUs leaves.
            let rounded = (sum * 1e6).round() / 1e6;
            values.push(Total { value: rounded.to_string(), groups });
        }
        Telemetry { r#type: figure_name, timestamp: format_time(time), values }
    }
}
