//! Metrics over time, under Run:ai's names.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    EntityType, GetUsage, List,
    Measure::{self, *},
    Period, Refusal, UsageLevel as Level, UsageView, Word, question,
    units::{format_time, parse_time},
};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, list_of, only},
    table::{Outcome, Table},
};

const DEFAULT_POINTS: u32 = 20;
const PER_GPU: &str = "_PER_GPU";

/// How one of Run:ai's figures follows from Allot's.
#[derive(Clone, Copy)]
pub enum Figure {
    Is(Measure),
    Times(Measure, f64),
    PercentOf(Measure, Measure),
    Sum(Measure, Measure),
    Less(Measure, Measure),
}

use Figure::*;

/// Each is also known with [`PER_GPU`] after it, for nodes and pods.
const NAMES: &[(&str, Figure)] = &[
    ("GPU_UTILIZATION", Is(GpuUtilization)),
    ("GPU_MEMORY_USAGE_BYTES", Is(GpuMemoryUsedBytes)),
    ("GPU_MEMORY_UTILIZATION", PercentOf(GpuMemoryUsedBytes, GpuMemoryBytes)),
    ("GPU_MEMORY_REQUEST_BYTES", Is(GpuMemoryAllocatedBytes)),
    ("GPU_MEMORY_ALLOCATION_BYTES", Is(GpuMemoryAllocatedBytes)),
    ("GPU_SWAP_MEMORY_BYTES", Is(GpuMemorySwappedBytes)),
    ("GPU_OOMKILL_BURST_COUNT", Is(GpuReclaimKills)),
    ("GPU_IDLE_TIME_SECONDS", Is(GpuIdleSeconds)),
    ("IDLE_ALLOCATED_GPUS", Is(GpusIdle)),
    ("GPU_ALLOCATION", Is(GpusAllocated)),
    ("ALLOCATED_GPU", Is(GpusAllocated)),
    ("UNALLOCATED_GPU", Less(Gpus, GpusAllocated)),
    ("TOTAL_GPU", Is(Gpus)),
    ("TOTAL_GPU_NODES", Is(GpuNodes)),
    ("GPU_QUOTA", Is(GpuQuota)),
    ("GPU_GRAPHICS_ENGINE_ACTIVITY", Is(GraphicsActivity)),
    ("GPU_SM_ACTIVITY", Is(SmActivity)),
    ("GPU_SM_OCCUPANCY", Is(SmOccupancy)),
    ("GPU_TENSOR_ACTIVITY", Is(TensorActivity)),
    ("GPU_FP64_ENGINE_ACTIVITY", Is(Fp64Activity)),
    ("GPU_FP32_ENGINE_ACTIVITY", Is(Fp32Activity)),
    ("GPU_FP16_ENGINE_ACTIVITY", Is(Fp16Activity)),
    ("GPU_MEMORY_BANDWIDTH_UTILIZATION", Is(MemoryBandwidthUtilization)),
    ("GPU_NVLINK_TRANSMITTED_BANDWIDTH", Is(NvlinkSentBytesPerSecond)),
    ("GPU_NVLINK_RECEIVED_BANDWIDTH", Is(NvlinkReceivedBytesPerSecond)),
    ("NVLINK_BANDWIDTH_TOTAL", Sum(NvlinkSentBytesPerSecond, NvlinkReceivedBytesPerSecond)),
    ("GPU_PCIE_TRANSMITTED_BANDWIDTH", Is(PcieSentBytesPerSecond)),
    ("GPU_PCIE_RECEIVED_BANDWIDTH", Is(PcieReceivedBytesPerSecond)),
    ("CPU_USAGE_CORES", Is(CpuUsedCores)),
    ("CPU_UTILIZATION", PercentOf(CpuUsedCores, CpuCores)),
    ("CPU_REQUEST_CORES", Is(CpuAllocatedCores)),
    ("CPU_LIMIT_CORES", Is(CpuLimitCores)),
    ("CPU_ALLOCATION_MILLICORES", Times(CpuAllocatedCores, 1e3)),
    ("CPU_QUOTA_MILLICORES", Times(CpuQuotaCores, 1e3)),
    ("CPU_MEMORY_USAGE_BYTES", Is(MemoryUsedBytes)),
    ("CPU_MEMORY_UTILIZATION", PercentOf(MemoryUsedBytes, MemoryBytes)),
    ("CPU_MEMORY_REQUEST_BYTES", Is(MemoryAllocatedBytes)),
    ("CPU_MEMORY_LIMIT_BYTES", Is(MemoryLimitBytes)),
    ("CPU_MEMORY_ALLOCATION_MB", Times(MemoryAllocatedBytes, 1e-6)),
    ("CPU_MEMORY_QUOTA_MB", Times(MemoryQuotaBytes, 1e-6)),
    ("POD_COUNT", Is(Pods)),
    ("RUNNING_POD_COUNT", Is(PodsRunning)),
    ("AVG_WORKLOAD_WAIT_TIME", Is(WaitingSeconds)),
    ("THROUGHPUT", Is(RequestsPerSecond)),
    ("LATENCY", Is(LatencyMs)),
];

impl Figure {
    pub fn metrics(self) -> Vec<String> {
        let own = match self {
            Is(one) | Times(one, _) => vec![one],
            PercentOf(one, GpuMemoryBytes) => vec![one, GpuMemoryBytes, GpuMemoryAllocatedBytes],
            PercentOf(one, other) | Sum(one, other) | Less(one, other) => vec![one, other],
        };
        own.into_iter().map(|metric| metric.word().to_owned()).collect()
    }

    pub fn of(self, values: &BTreeMap<String, f64>) -> Option<f64> {
        let get = |metric: Measure| values.get(metric.word()).copied();
        // What is no node has only the memory that it was given.
        let whole = |metric| {
            get(metric)
                .or_else(|| get(GpuMemoryAllocatedBytes).filter(|_| metric == GpuMemoryBytes))
        };
        Some(match self {
            Is(one) => get(one)?,
            Times(one, factor) => get(one)? * factor,
            PercentOf(part, all) => 100.0 * get(part)? / whole(all).filter(|own| *own > 0.0)?,
            Sum(one, other) => get(one)? + get(other)?,
            Less(one, other) => (get(one)? - get(other)?).max(0.0),
        })
    }
}

/// The error lists the names.
pub fn named<T: Copy>(
    known: &[(&'static str, T)],
    parameter: &str,
    name: &str,
) -> Outcome<(&'static str, T)> {
    known.iter().copied().find(|(own, _)| own.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(|(own, _)| *own).collect();
        Refusal::invalid(format!("{name:?} is not known; use one of {}", names.join(", ")))
            .within(parameter)
    })
}

#[derive(Serialize, JsonSchema)]
struct Measurements {
    measurements: Vec<Measurement>,
}

#[derive(Serialize, JsonSchema)]
struct Measurement {
    r#type: String,
    /// `gpu`, for a metric of each GPU.
    labels: BTreeMap<&'static str, String>,
    /// Each is the mean from its time to the next. There is none where nothing is known.
    values: Vec<Point>,
}

#[derive(Serialize, JsonSchema)]
struct Point {
    value: String,
    timestamp: String,
}

pub fn add(table: &mut Table) {
    use EntityType::{Cluster, Department, Node, Project, Workload};
    for (path, what, kind) in [
        ("/clusters/{id}", "a cluster", Cluster),
        ("/clusters/{id}/nodepools/{nodepoolName}", "a node pool", Cluster),
        ("/nodes/{id}", "a node", Node),
        ("/org-unit/departments/{id}", "a department", Department),
        ("/org-unit/projects/{id}", "a project", Project),
        ("/workloads/{id}", "a workload", Workload),
        ("/workloads/{id}/pods/{podId}", "a pod", Workload),
        ("/workloads/inferences/{id}", "an inference workload", Workload),
    ] {
        let route = table.add(
            &format!("GET {path}/metrics"),
            &format!("Get the metrics of {what} over time"),
            move |call| measure(call, kind),
        );
        let by_pool = matches!(kind, Cluster | Department | Project) && !path.ends_with("Name}");
        route.takes(&["metricType", "start", "end", "numberOfSamples"]).takes(if by_pool {
            &["nodepoolName"]
        } else {
            &[]
        });
    }
}

fn period(call: &Call) -> Outcome<Period> {
    let time = |name| {
        parse_time(call.parameter(name).unwrap_or_default()).map_err(|refusal| refusal.within(name))
    };
    let points = call.listing.limit.map_or(DEFAULT_POINTS, |own| own as u32);
    Ok(Period { since: time("start")?, until: time("end")?, points })
}

async fn measure(call: Call, kind: EntityType) -> Outcome<Measurements> {
    let (cluster, pool) =
        (call.locate(kind, call.id).await?.cluster, call.parameter("nodepoolName"));
    let pod = call.parameter("podId").map(|id| {
        let number = id
            .strip_prefix(&format!("{}-", call.id))
            .and_then(|rest| rest.split('-').next()?.parse().ok());
        number.ok_or_else(|| {
            Refusal::not_found("this workload has no such pod; list its pods for their ids")
        })
    });
    let mut get = GetUsage {
        id: call.id,
        pod: pod.transpose()?,
        at: call.at,
        period: Some(period(&call)?),
        ..GetUsage::default()
    };
    if let Some(name) = pool {
        let pools = call
            .list(&cluster, List { name: name.to_owned(), ..list_of(EntityType::NodePool) })
            .await?
            .node_pools;
        get.id = if kind == EntityType::Cluster { only(pools)?.id } else { get.id };
    }
    let (whole, of_gpus) = match (kind, pool.is_some() || get.pod.is_some()) {
        (EntityType::Cluster, false) => (Level::Cluster, None),
        (EntityType::Cluster, true) => (Level::Pool, None),
        (EntityType::Department, false) => (Level::Department, None),
        (EntityType::Department, true) => (Level::DepartmentPool, None),
        (EntityType::Project, false) => (Level::Project, None),
        (EntityType::Project, true) => (Level::ProjectPool, None),
        (EntityType::Node, _) => (Level::Node, Some(Level::Gpu)),
        (_, false) => (Level::Workload, None),
        (_, true) => (Level::Pod, Some(Level::PodGpu)),
    };
    let mut wanted: BTreeMap<Level, BTreeMap<&str, Figure>> = BTreeMap::new();
    for name in call.parameter("metricType").unwrap_or_default().split(',') {
        let (own, level) = name.strip_suffix(PER_GPU).zip(of_gpus).unwrap_or((name, whole));
        wanted.entry(level).or_default().insert(name, named(NAMES, "metricType", own)?.1);
    }
    let (_turn, mut measurements) = (call.gateway.turns.for_heavy_work().await, Vec::new());
    for (level, figures) in wanted {
        let metrics = figures.values().flat_map(|figure| figure.metrics()).collect();
        let mut views = call
            .ask(
                &cluster,
                question::Kind::Usage(GetUsage { level: level.into(), metrics, ..get.clone() }),
            )
            .await?
            .usage;
        views.retain(|view| pool.is_none_or(|name| view.pool() == name));
        if views.is_empty() && level == whole {
            views.push(UsageView::default());
        }
        measurements.extend(
            figures.iter().flat_map(|(name, figure)| {
                views.iter().map(|view| measurement(name, *figure, view))
            }),
        );
    }
    Ok(Measurements { measurements })
}

fn measurement(name: &str, figure: Figure, view: &UsageView) -> Measurement {
    let points = view.points.iter().filter_map(|point| {
        Some(Point {
            value: figure.of(&point.values)?.to_string(),
            timestamp: format_time(point.time),
        })
    });
    let labels = view.gpu.map(|gpu| ("gpu", gpu.to_string())).into_iter().collect();
    Measurement { r#type: name.to_owned(), labels, values: points.collect() }
}
