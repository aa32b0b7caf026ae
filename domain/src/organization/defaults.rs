//! The CPU, memory, priority and category that a cluster gives a workload when neither its
//! submitter nor a policy specifies them.

use allot_bus_schemas::{
    ClusterSettings, LimitRange, Priority, Refusal, Word, WorkloadKind,
    units::{self, CORE},
};

use crate::names::{check_label, check_word};

/// A ratio of 1, in millionths.
const WHOLE: u64 = 1_000_000;

const DEFAULT_MEMORY_BYTES: u64 = 100 << 20;

/// The built-in defaults for one kind of workload.
#[derive(Clone, Copy)]
struct BuiltIn {
    kind: &'static str,
    priority: Priority,
    category: &'static str,
}

const fn built_in(kind: &'static str, priority: Priority, category: &'static str) -> BuiltIn {
    BuiltIn { kind, priority, category }
}

const BUILT_INS: [BuiltIn; 13] = [
    built_in("Training", Priority::Low, "Train"),
    built_in("Distributed", Priority::Low, "Train"),
    built_in("Workspace", Priority::High, "Build"),
    built_in("Inference", Priority::VeryHigh, "Deploy"),
    // The rest are the kinds of Kubernetes object that can be submitted as a workload.
    built_in("Job", Priority::High, "Build"),
    built_in("Pod", Priority::VeryHigh, "Deploy"),
    built_in("Deployment", Priority::VeryHigh, "Deploy"),
    built_in("LeaderWorkerSet", Priority::VeryHigh, "Deploy"),
    built_in("PyTorchJob", Priority::Low, "Train"),
    built_in("TFJob", Priority::Low, "Train"),
    built_in("MPIJob", Priority::Low, "Train"),
    built_in("XGBoostJob", Priority::Low, "Train"),
    built_in("JAXJob", Priority::Low, "Train"),
];

/// How a pod's default request and limit of one resource are derived. Amounts are in millicores for
/// CPU, and in bytes for memory.
#[derive(Clone, Copy)]
pub struct Ratios {
    pub request_per_gpu: u64,
    pub limit_per_gpu: Option<u64>,
    /// The request of a pod that has a limit but no GPUs, in millionths of that limit.
    pub request_per_limit: u64,
    /// The request of a pod that has neither a limit nor GPUs.
    pub plain_request: u64,
}

/// Returns the cluster's ratios for CPU and for memory, in that order.
pub fn ratios(settings: &ClusterSettings) -> Result<[Ratios; 2], Refusal> {
    let empty = LimitRange::default();
    let range = settings.limit_range.as_ref().unwrap_or(&empty);
    read_limit_range(range).map_err(|refusal| refusal.within("limitRange"))
}

fn read_limit_range(range: &LimitRange) -> Result<[Ratios; 2], Refusal> {
    let cpu_and_memory = [cpu_ratios(range)?, memory_ratios(range)?];
    for ratios in cpu_and_memory {
        if ratios.limit_per_gpu.is_some_and(|limit| limit < ratios.request_per_gpu.max(1)) {
            return Err(Refusal::invalid("a default limit is below its default request; raise it"));
        }
    }
    Ok(cpu_and_memory)
}

fn cpu_ratios(range: &LimitRange) -> Result<Ratios, Refusal> {
    let request =
        read_decimal(range.cpu_default_request_gpu_factor, CORE, "cpuDefaultRequestGpuFactor")?;
    let limit = read_decimal(range.cpu_default_limit_gpu_factor, CORE, "cpuDefaultLimitGpuFactor")?;
    Ok(Ratios {
        request_per_gpu: request.unwrap_or(CORE),
        limit_per_gpu: limit,
        request_per_limit: read_request_per_limit(
            range.cpu_default_request_cpu_limit_factor_no_gpu,
            "cpuDefaultRequestCpuLimitFactorNoGpu",
        )?,
        plain_request: CORE / 10,
    })
}

fn memory_ratios(range: &LimitRange) -> Result<Ratios, Refusal> {
    let request =
        read_bytes(&range.memory_default_request_gpu_factor, "memoryDefaultRequestGpuFactor")?;
    let limit = read_bytes(&range.memory_default_limit_gpu_factor, "memoryDefaultLimitGpuFactor")?;
    Ok(Ratios {
        request_per_gpu: request.unwrap_or(DEFAULT_MEMORY_BYTES),
        limit_per_gpu: limit,
        request_per_limit: read_request_per_limit(
            range.memory_default_request_memory_limit_factor_no_gpu,
            "memoryDefaultRequestMemoryLimitFactorNoGpu",
        )?,
        plain_request: DEFAULT_MEMORY_BYTES,
    })
}

fn read_decimal(number: Option<f64>, unit: u64, field: &str) -> Result<Option<u64>, Refusal> {
    let Some(number) = number else { return Ok(None) };
    units::from_decimal(number, unit).map(Some).map_err(|refusal| refusal.within(field))
}

fn read_bytes(text: &Option<String>, field: &str) -> Result<Option<u64>, Refusal> {
    let Some(text) = text else { return Ok(None) };
    units::parse_bytes(text).map(Some).map_err(|refusal| refusal.within(field))
}

fn read_request_per_limit(number: Option<f64>, field: &str) -> Result<u64, Refusal> {
    let millionths = read_decimal(number, WHOLE, field)?.unwrap_or(WHOLE / 10);
    if millionths > WHOLE {
        let problem = "a request cannot be above its limit; give at most 1";
        return Err(Refusal::invalid(problem).within(field));
    }
    Ok(millionths)
}

fn find_built_in(kind: &str) -> Result<BuiltIn, Refusal> {
    let found = BUILT_INS.into_iter().find(|entry| entry.kind.eq_ignore_ascii_case(kind));
    found.ok_or_else(|| {
        let kinds = BUILT_INS.map(|entry| entry.kind).join(", ");
        Refusal::invalid(format!("{kind:?} is not known; use one of {kinds}"))
    })
}

/// Returns a workload's default priority and category. If it was submitted as a Kubernetes object,
/// `source_kind` is that object's kind, and is used in place of `kind`.
pub fn kind_defaults(
    settings: &ClusterSettings,
    kind: WorkloadKind,
    source_kind: &str,
) -> Result<(Priority, String), Refusal> {
    let built_in = find_built_in(if source_kind.is_empty() { kind.word() } else { source_kind })?;
    let mut priority = built_in.priority;
    let mut category = built_in.category;
    let configured =
        settings.kinds.iter().find(|(kind, _)| kind.eq_ignore_ascii_case(built_in.kind));
    if let Some((_, configured)) = configured {
        if configured.priority() != Priority::Unspecified {
            priority = configured.priority();
        }
        if !configured.category.is_empty() {
            category = &configured.category;
        }
    }
    Ok((priority, category.to_owned()))
}

pub(super) fn check_defaults(settings: &ClusterSettings) -> Result<(), Refusal> {
    for (kind, defaults) in &settings.kinds {
        let locate = |refusal: Refusal| refusal.within(kind).within("kinds");
        find_built_in(kind).map_err(locate)?;
        check_word::<Priority>(defaults.priority, "priority").map_err(locate)?;
        check_label("category", &defaults.category).map_err(locate)?;
    }
    ratios(settings)?;
    Ok(())
}
