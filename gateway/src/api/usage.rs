//! Routes for metrics over time, under Run:ai's names for them.

use std::collections::BTreeMap;

use Figure::{Difference, Is, PercentOf, Sum, Times};
use allot_bus_schemas::{
    EntityType, GetUsage, List,
    Measure::{self, *},
    Period, Refusal, UsageLevel, UsageView, Word, question,
    units::{format_time, parse_time},
};
use axum::http::Method;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    call::{Call, first, list_of},
    table::{Outcome, Table},
};

const DEFAULT_POINTS: u32 = 20;

/// For a node or a pod, a metric's name with this suffix asks for one series for each GPU.
const PER_GPU_SUFFIX: &str = "_PER_GPU";

/// How one of Run:ai's figures is computed from Allot's measures.
#[derive(Clone, Copy)]
pub enum Figure {
    Is(Measure),
    /// A measure in another unit.
    Times(Measure, f64),
    /// The first measure as a percentage of the second.
    PercentOf(Measure, Measure),
    Sum(Measure, Measure),
    /// The first measure less the second, but not below zero.
    Difference(Measure, Measure),
}

const METRICS: &[(&str, Figure)] = &[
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
    ("UNALLOCATED_GPU", Difference(Gpus, GpusAllocated)),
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

#[derive(Serialize, JsonSchema)]
struct Measurements {
    measurements: Vec<Measurement>,
}

#[derive(Serialize, JsonSchema)]
struct Measurement {
    r#type: String,
    /// A per-GPU metric has the label `gpu`. Other metrics have no labels.
    labels: BTreeMap<&'static str, String>,
    /// Each value is the mean from its time to the next. Times without data are left out.
    values: Vec<Point>,
}

#[derive(Serialize, JsonSchema)]
struct Point {
    value: String,
    timestamp: String,
}

impl Figure {
    /// Returns the names of the measures that are needed to compute the figure.
    pub fn measure_names(self) -> Vec<String> {
        let measures = match self {
            Is(measure) | Times(measure, _) => vec![measure],
            PercentOf(part, GpuMemoryBytes) => vec![part, GpuMemoryBytes, GpuMemoryAllocatedBytes],
            PercentOf(a, b) | Sum(a, b) | Difference(a, b) => vec![a, b],
        };
        measures.into_iter().map(|measure| measure.word().to_owned()).collect()
    }

    /// Computes the figure from values by measure name. Returns `None` if a measure is missing.
    pub fn compute(self, values: &BTreeMap<String, f64>) -> Option<f64> {
        let get = |measure: Measure| values.get(measure.word()).copied();
        match self {
            Is(measure) => get(measure),
            Times(measure, factor) => Some(get(measure)? * factor),
            Sum(a, b) => Some(get(a)? + get(b)?),
            Difference(a, b) => Some((get(a)? - get(b)?).max(0.0)),
            PercentOf(part, whole) => {
                let total = match get(whole) {
                    // A workload or a project has no GPUs of its own, only the memory it was given.
                    None if whole == GpuMemoryBytes => get(GpuMemoryAllocatedBytes)?,
                    total => total?,
                };
                if total > 0.0 { Some(100.0 * get(part)? / total) } else { None }
            }
        }
    }
}

/// Finds the entry of a table by its name, in any letter case. `name` is the value of the request's
/// `parameter`, and a refusal lists the names that there are.
pub fn look_up<T: Copy>(
    table: &[(&'static str, T)],
    parameter: &str,
    name: &str,
) -> Outcome<(&'static str, T)> {
    if let Some(entry) = table.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        return Ok(*entry);
    }
    let names: Vec<_> = table.iter().map(|(known, _)| *known).collect();
    let message = format!("{name:?} is not known; use one of {}", names.join(", "));
    Err(Refusal::invalid(message).within(parameter))
}

pub fn add_routes(table: &mut Table) {
    use EntityType::{Cluster, Department, Node, Project, Workload};
    const BY_POOL: &[&str] = &["nodepoolName"];
    // Each path's `{id}` is that of an object of the given kind.
    for (path, noun, kind, further_parameters) in [
        ("/clusters/{id}", "a cluster", Cluster, BY_POOL),
        ("/clusters/{id}/nodepools/{nodepoolName}", "a node pool", Cluster, &[]),
        ("/nodes/{id}", "a node", Node, &[]),
        ("/org-unit/departments/{id}", "a department", Department, BY_POOL),
        ("/org-unit/projects/{id}", "a project", Project, BY_POOL),
        ("/workloads/{id}", "a workload", Workload, &[]),
        ("/workloads/{id}/pods/{podId}", "a pod", Workload, &[]),
        ("/workloads/inferences/{id}", "an inference workload", Workload, &[]),
    ] {
        let summary = format!("Get the metrics of {noun} over time");
        table
            .add(Method::GET, &format!("{path}/metrics"), &summary, move |call| measure(call, kind))
            .takes(&["metricType", "start", "end", "numberOfSamples"])
            .takes(further_parameters);
    }
}

async fn measure(call: Call, kind: EntityType) -> Outcome<Measurements> {
    let cluster = call.locate(kind, call.id).await?.cluster;
    let mut query = GetUsage {
        id: call.id,
        pod: pod_index(&call)?,
        at: call.at,
        period: Some(period(&call)?),
        ..GetUsage::default()
    };
    let pool = call.parameter("nodepoolName");
    if let Some(name) = pool {
        // This also refuses a pool that does not exist.
        let list = List { name: name.to_owned(), ..list_of(EntityType::NodePool) };
        let pools = call.list(&cluster, list).await?.node_pools;
        if kind == EntityType::Cluster {
            query.id = first(pools)?.id;
        }
    }
    let object_level = match kind {
        EntityType::Cluster if pool.is_some() => UsageLevel::Pool,
        EntityType::Cluster => UsageLevel::Cluster,
        EntityType::Department if pool.is_some() => UsageLevel::DepartmentPool,
        EntityType::Department => UsageLevel::Department,
        EntityType::Project if pool.is_some() => UsageLevel::ProjectPool,
        EntityType::Project => UsageLevel::Project,
        EntityType::Node => UsageLevel::Node,
        _ if query.pod.is_some() => UsageLevel::Pod,
        _ => UsageLevel::Workload,
    };
    let figures_by_level = requested_figures(&call, object_level)?;

    let _permit = call.gateway.throttle.wait_for_heavy_permit().await;
    let mut measurements = Vec::new();
    for (level, figures) in figures_by_level {
        let metrics = figures.values().flat_map(|figure| figure.measure_names()).collect();
        let query = GetUsage { level: level.into(), metrics, ..query.clone() };
        let mut views = call.ask(&cluster, question::Kind::Usage(query)).await?.usage;
        if let Some(name) = pool {
            views.retain(|view| view.pool() == name);
        }
        // An object without data still gets each metric, with no values.
        if views.is_empty() && level == object_level {
            views.push(UsageView::default());
        }
        for (name, figure) in figures {
            measurements.extend(views.iter().map(|view| Measurement::new(name, figure, view)));
        }
    }
    Ok(Measurements { measurements })
}

/// Reads `metricType`, and groups its figures by the level at which each must be queried.
fn requested_figures(
    call: &Call,
    object_level: UsageLevel,
) -> Outcome<BTreeMap<UsageLevel, BTreeMap<&str, Figure>>> {
    let mut figures_by_level = BTreeMap::<_, BTreeMap<_, _>>::new();
    for name in call.parameter("metricType").unwrap_or_default().split(',') {
        let (base_name, level) = match (name.strip_suffix(PER_GPU_SUFFIX), object_level) {
            (Some(base_name), UsageLevel::Node) => (base_name, UsageLevel::Gpu),
            (Some(base_name), UsageLevel::Pod) => (base_name, UsageLevel::PodGpu),
            _ => (name, object_level),
        };
        let (_, figure) = look_up(METRICS, "metricType", base_name)?;
        figures_by_level.entry(level).or_default().insert(name, figure);
    }
    Ok(figures_by_level)
}

/// Reads the pod's number from the path's `podId`, which is `WORKLOAD-NUMBER-ATTEMPT`.
fn pod_index(call: &Call) -> Outcome<Option<u32>> {
    let Some(pod_id) = call.parameter("podId") else { return Ok(None) };
    if let Some(rest) = pod_id.strip_prefix(&format!("{}-", call.id))
        && let Some(number) = rest.split('-').next()
        && let Ok(index) = number.parse()
    {
        return Ok(Some(index));
    }
    Err(Refusal::not_found("this workload has no such pod; list its pods for their ids"))
}

fn period(call: &Call) -> Outcome<Period> {
    // A missing time is parsed as an empty string, which is refused.
    let time = |name| {
        parse_time(call.parameter(name).unwrap_or_default()).map_err(|refusal| refusal.within(name))
    };
    let points = call.listing.limit.map_or(DEFAULT_POINTS, |limit| limit as u32);
    Ok(Period { since: time("start")?, until: time("end")?, points })
}

impl Measurement {
    fn new(name: &str, figure: Figure, view: &UsageView) -> Self {
        let mut labels = BTreeMap::new();
        if let Some(gpu) = view.gpu {
            labels.insert("gpu", gpu.to_string());
        }
        let mut values = Vec::new();
        for point in &view.points {
            if let Some(value) = figure.compute(&point.values) {
                values.push(Point { value: value.to_string(), timestamp: format_time(point.time) });
            }
        }
        Self { r#type: name.to_owned(), labels, values }
    }
}
