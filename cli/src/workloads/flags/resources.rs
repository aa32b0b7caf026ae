//! The flags that say what each pod asks for.

use allot_bus_schemas::{Compute, ExtendedResource, GpuRequestType, WorkloadSpec};
use clap::Args;

use super::{Flags, stated};
use crate::arguments::{key_value, word};

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub struct Resources {
    /// How many GPUs [default: 0, or 1 with a portion or memory]
    #[arg(short, long, alias = "gpu", value_name = "COUNT", value_parser = whole_gpus)]
    gpu_devices_request: Option<u32>,
    /// portion or memory. The flags below imply it
    #[arg(long, value_name = "TYPE", value_parser = word::<GpuRequestType>)]
    gpu_request_type: Option<GpuRequestType>,
    /// Only this much of each GPU, from 0 to 1
    #[arg(long, alias = "gpu-memory-portion-request", value_name = "PORTION", value_parser = decimal)]
    gpu_portion_request: Option<f64>,
    /// Only this much of each GPU's memory, such as 20G
    #[arg(long, value_name = "SIZE")]
    gpu_memory_request: Option<String>,
    /// How much of each GPU it may use while that is spare [default: its request]
    #[arg(long, alias = "gpu-memory-portion-limit", value_name = "PORTION", value_parser = decimal)]
    gpu_portion_limit: Option<f64>,
    /// The same, as a size
    #[arg(long, value_name = "SIZE")]
    gpu_memory_limit: Option<String>,
    /// Only time-slicing, which is how the pods on a GPU always share its cores
    #[arg(long, value_name = "MODE", value_parser = time_slicing)]
    gpu_compute_mode: Option<()>,
    /// Cores that each pod is sure of [default: the cluster's, usually 1 for each GPU]
    #[arg(long, value_name = "CORES", value_parser = decimal)]
    cpu_core_request: Option<f64>,
    /// Memory that each pod is sure of [default: the cluster's, usually 100Mi for each GPU]
    #[arg(long, value_name = "SIZE")]
    cpu_memory_request: Option<String>,
    /// It is slowed to this
    #[arg(long, value_name = "CORES", value_parser = decimal)]
    cpu_core_limit: Option<f64>,
    /// It is killed beyond this
    #[arg(long, value_name = "SIZE")]
    cpu_memory_limit: Option<String>,
    /// Let a container's /dev/shm be as large as its memory, rather than 64Mi
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    large_shm: Option<bool>,
    /// Something else that nodes offer, such as a NIC
    #[arg(long, value_name = "NAME=QUANTITY", value_parser = key_value)]
    extended_resource: Vec<(String, String)>,
    /// Its GPUs are MIG devices of this profile, such as 3g.40gb
    #[arg(long, value_name = "PROFILE")]
    mig_profile: Option<String>,
}

fn whole_gpus(text: &str) -> Result<u32, &'static str> {
    text.parse().map_err(|_| "give a whole number; --gpu-portion-request asks for part of one")
}

fn time_slicing(text: &str) -> Result<(), &'static str> {
    let refusal = "pods take turns on a GPU's cores; give time-slicing, or use --mig-profile for cores of their own";
    text.eq_ignore_ascii_case("time-slicing").then_some(()).ok_or(refusal)
}

fn decimal(text: &str) -> Result<f64, &'static str> {
    text.parse().map_err(|_| "give a number, such as 0.5")
}

impl Flags for Resources {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        let extended =
            |(resource, quantity)| ExtendedResource { resource, quantity, exclude: false };
        spec.compute = stated(Compute {
            gpu_devices_request: self.gpu_devices_request,
            gpu_request_type: self.gpu_request_type.unwrap_or_default().into(),
            gpu_portion_request: self.gpu_portion_request,
            gpu_memory_request: self.gpu_memory_request,
            cpu_core_request: self.cpu_core_request,
            cpu_memory_request: self.cpu_memory_request,
            gpu_portion_limit: self.gpu_portion_limit,
            gpu_memory_limit: self.gpu_memory_limit,
            cpu_core_limit: self.cpu_core_limit,
            cpu_memory_limit: self.cpu_memory_limit,
            large_shm_request: self.large_shm,
            extended_resources: self.extended_resource.into_iter().map(extended).collect(),
            mig_profile: self.mig_profile.unwrap_or_default(),
        });
        Ok(())
    }
}
