//! The flags that say which resources each pod requests.

use allot_bus_schemas::{Compute, ExtendedResource, GpuRequestType, WorkloadSpec};
use clap::Args;

use super::traits::SpecFlags;
use crate::{
    parsers::{if_specified, key_value, word},
    switch::Switch,
};

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub struct Resources {
    /// The number of GPUs for each pod [default: 1 if part of a GPU is requested, and 0 otherwise]
    #[arg(short, long, alias = "gpu", value_name = "COUNT", value_parser = whole_gpus)]
    gpu_devices_request: Option<u32>,
    /// How part of a GPU is requested: portion or memory. --gpu-portion-request and
    /// --gpu-memory-request imply it
    #[arg(long, value_name = "TYPE", value_parser = word::<GpuRequestType>)]
    gpu_request_type: Option<GpuRequestType>,
    /// Request only this fraction of each GPU, from 0 to 1
    #[arg(
        long,
        alias = "gpu-memory-portion-request",
        value_name = "PORTION",
        value_parser = decimal
    )]
    gpu_portion_request: Option<f64>,
    /// Request only this much of each GPU's memory, such as 20G
    #[arg(long, value_name = "SIZE")]
    gpu_memory_request: Option<String>,
    /// Let the pod use up to this fraction of each GPU while nobody else needs it [default: its
    /// request]
    #[arg(long, alias = "gpu-memory-portion-limit", value_name = "PORTION", value_parser = decimal)]
    gpu_portion_limit: Option<f64>,
    /// Let the pod use up to this much of each GPU's memory while nobody else needs it, such as 40G
    /// [default: its request]
    #[arg(long, value_name = "SIZE")]
    gpu_memory_limit: Option<String>,
    /// How the pods on one GPU share its cores. The only mode is time-slicing
    #[arg(long, value_name = "MODE", value_parser = time_slicing)]
    gpu_compute_mode: Option<()>,
    /// The CPU cores that each pod is guaranteed [default: the cluster's setting, usually 1 for
    /// each GPU]
    #[arg(long, value_name = "CORES", value_parser = decimal)]
    cpu_core_request: Option<f64>,
    /// The memory that each pod is guaranteed, such as 16Gi [default: the cluster's setting,
    /// usually 100Mi for each GPU]
    #[arg(long, value_name = "SIZE")]
    cpu_memory_request: Option<String>,
    /// Throttle a pod that uses more than this many CPU cores
    #[arg(long, value_name = "CORES", value_parser = decimal)]
    cpu_core_limit: Option<f64>,
    /// Kill a pod that uses more than this much memory, such as 32Gi
    #[arg(long, value_name = "SIZE")]
    cpu_memory_limit: Option<String>,
    /// Let a container's /dev/shm be as large as its memory, instead of 64Mi
    #[arg(long, switch())]
    large_shm: Option<bool>,
    /// Request another resource that nodes offer, such as a network card
    #[arg(long, value_name = "NAME=QUANTITY", value_parser = key_value)]
    extended_resource: Vec<(String, String)>,
    /// Request MIG devices of this profile, such as 3g.40gb, instead of whole GPUs
    #[arg(long, value_name = "PROFILE")]
    mig_profile: Option<String>,
}

fn whole_gpus(text: &str) -> Result<u32, &'static str> {
    text.parse().map_err(|_| "give a whole number; --gpu-portion-request asks for part of one")
}

fn time_slicing(text: &str) -> Result<(), &'static str> {
    if text.eq_ignore_ascii_case("time-slicing") {
        return Ok(());
    }
    Err("pods take turns on a GPU's cores; give time-slicing, or use --mig-profile for cores of \
         their own")
}

fn decimal(text: &str) -> Result<f64, &'static str> {
    text.parse().map_err(|_| "give a number, such as 0.5")
}

pub(super) fn extended_resources(quantities: Vec<(String, String)>) -> Vec<ExtendedResource> {
    quantities
        .into_iter()
        .map(|(resource, quantity)| ExtendedResource { resource, quantity, exclude: false })
        .collect()
}

impl SpecFlags for Resources {
    fn fill(self, spec: &mut WorkloadSpec) -> anyhow::Result<()> {
        spec.compute = if_specified(Compute {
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
            extended_resources: extended_resources(self.extended_resource),
            mig_profile: self.mig_profile.unwrap_or_default(),
        });
        Ok(())
    }
}
