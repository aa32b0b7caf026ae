//! What a cluster gives a workload that neither its submitter nor a policy has: CPU, memory, priority and category.

use allot_bus_schemas::{
    ClusterSettings, KindDefaults, LimitRange, Priority, Refusal, Word, WorkloadKind,
    units::{self, CORE, GPU},
};

use crate::names::{check_label, check_word};

/// The kinds of workload, and then those of Kubernetes object that one can be written as.
const KINDS: [(&str, Priority, &str); 13] = [
    ("Training", Priority::Low, "Train"),
    ("Distributed", Priority::Low, "Train"),
    ("Workspace", Priority::High, "Build"),
    ("Inference", Priority::VeryHigh, "Deploy"),
    ("Job", Priority::High, "Build"),
    ("Pod", Priority::VeryHigh, "Deploy"),
    ("Deployment", Priority::VeryHigh, "Deploy"),
    ("LeaderWorkerSet", Priority::VeryHigh, "Deploy"),
    ("PyTorchJob", Priority::Low, "Train"),
    ("TFJob", Priority::Low, "Train"),
    ("MPIJob", Priority::Low, "Train"),
    ("XGBoostJob", Priority::Low, "Train"),
    ("JAXJob", Priority::Low, "Train"),
];

/// Of one resource, in millicores or bytes.
#[derive(Clone, Copy)]
pub struct Ratios {
    pub request_per_gpu: u64,
    pub limit_per_gpu: Option<u64>,
    /// For a pod without GPUs: millionths of its limit, or else this amount.
    pub request_per_limit: u64,
    pub plain_request: u64,
}

/// For CPU and for memory.
pub fn ratios(settings: &ClusterSettings) -> Result<[Ratios; 2], Refusal> {
    let none = LimitRange::default();
    let range = settings.limit_range.as_ref().unwrap_or(&none);
    let at =
        |field: &'static str| move |refusal: Refusal| refusal.within(field).within("limitRange");
    let decimal = |number: Option<f64>, unit, field| {
        number.map(|own| units::from_decimal(own, unit)).transpose().map_err(at(field))
    };
    let bytes = |text: &Option<String>, field| {
        text.as_deref().map(units::parse_bytes).transpose().map_err(at(field))
    };
    let part = |number, field| {
        let part =
            Some(decimal(number, GPU, field)?.unwrap_or(GPU / 10)).filter(|part| *part <= GPU);
        part.ok_or_else(|| {
            at(field)(Refusal::invalid("a request cannot be above its limit; give at most 1"))
        })
    };
    let cpu = Ratios {
        request_per_gpu: decimal(
            range.cpu_default_request_gpu_factor,
            CORE,
            "cpuDefaultRequestGpuFactor",
        )?
        .unwrap_or(CORE),
        limit_per_gpu: decimal(
            range.cpu_default_limit_gpu_factor,
            CORE,
            "cpuDefaultLimitGpuFactor",
        )?,
        request_per_limit: part(
            range.cpu_default_request_cpu_limit_factor_no_gpu,
            "cpuDefaultRequestCpuLimitFactorNoGpu",
        )?,
        plain_request: CORE / 10,
    };
    let memory = Ratios {
        request_per_gpu: bytes(
            &range.memory_default_request_gpu_factor,
            "memoryDefaultRequestGpuFactor",
        )?
        .unwrap_or(100 << 20),
        limit_per_gpu: bytes(
            &range.memory_default_limit_gpu_factor,
            "memoryDefaultLimitGpuFactor",
        )?,
        request_per_limit: part(
            range.memory_default_request_memory_limit_factor_no_gpu,
            "memoryDefaultRequestMemoryLimitFactorNoGpu",
        )?,
        plain_request: 100 << 20,
    };
    if [cpu, memory]
        .iter()
        .any(|own| own.limit_per_gpu.is_some_and(|limit| limit < own.request_per_gpu.max(1)))
    {
        return Err(Refusal::invalid("a default limit is below its default request; raise it")
            .within("limitRange"));
    }
    Ok([cpu, memory])
}

fn known(kind: &str) -> Result<(&'static str, Priority, &'static str), Refusal> {
    KINDS.into_iter().find(|(own, ..)| own.eq_ignore_ascii_case(kind)).ok_or_else(|| {
        Refusal::invalid(format!(
            "{kind:?} is not known; use one of {}",
            KINDS.map(|(own, ..)| own).join(", ")
        ))
    })
}

/// `source_kind` counts if there is one.
pub fn kind_defaults(
    settings: &ClusterSettings,
    kind: WorkloadKind,
    source_kind: &str,
) -> Result<(Priority, String), Refusal> {
    let (kind, priority, category) =
        known(if source_kind.is_empty() { kind.word() } else { source_kind })?;
    let stated = settings
        .kinds
        .iter()
        .find(|(own, _)| own.eq_ignore_ascii_case(kind))
        .map(|(_, stated)| stated);
    Ok((
        stated
            .map(KindDefaults::priority)
            .filter(|own| *own != Priority::Unspecified)
            .unwrap_or(priority),
        stated
            .map(|own| own.category.as_str())
            .filter(|own| !own.is_empty())
            .unwrap_or(category)
            .to_owned(),
    ))
}

pub(super) fn check_defaults(settings: &ClusterSettings) -> Result<(), Refusal> {
    for (kind, stated) in &settings.kinds {
        let checked = known(kind).and_then(|_| check_word::<Priority>(stated.priority, "priority"));
        checked
            .and_then(|_| check_label("category", &stated.category))
            .map_err(|refusal| refusal.within(kind).within("kinds"))?;
    }
    ratios(settings).map(drop)
}
