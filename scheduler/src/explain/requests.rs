//! Putting a request into words.

use allot_bus_schemas::{PodNeeds, Resource, units};
use allot_domain::{
    format_amount,
    workloads::{Shape, is_fraction},
};

/// Describes the pods that a workload needs to start, as in "2 GPUs" or "1 pod of 1 core and 4 pods
/// of 8 GPUs".
pub fn describe_request(shape: Shape<'_>) -> String {
    let is_single_pod = shape.minimum().len() == 1;
    let parts = shape.counts(shape.0.min_replicas).map(|(pod, count)| {
        let size = match pod.gpu_devices {
            0 => format_amount(Resource::Cpu, pod.cpu_millicores),
            _ => describe_gpus(pod),
        };
        match count {
            1 if is_single_pod => size,
            1 => format!("1 pod of {size}"),
            _ => format!("{count} pods of {size}"),
        }
    });
    parts.collect::<Vec<_>>().join(" and ")
}

/// Describes one pod's GPUs, as in "2 GPUs", "0.5 of 1 GPU" or "20Gi of each of 2 GPUs".
pub fn describe_gpus(pod: &PodNeeds) -> String {
    if !pod.mig_profile.is_empty() {
        return format!("{} of the MIG profile {}", pod.gpu_devices, pod.mig_profile);
    }
    let gpus = format_amount(Resource::Gpu, u64::from(pod.gpu_devices) * units::GPU);
    if !is_fraction(pod) {
        return gpus;
    }
    let each_of = if pod.gpu_devices > 1 { "each of " } else { "" };
    match pod.gpu_portion {
        0 => format!("{} of {each_of}{gpus}", units::format_bytes(pod.gpu_memory_bytes)),
        portion => format!("{} of {each_of}{gpus}", units::to_decimal(portion, units::GPU)),
    }
}
