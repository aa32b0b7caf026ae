//! Converts a container's requests and limits.

use allot_bus_schemas::{Compute, ExtendedResource, Refusal};
use indexmap::IndexMap;

use crate::{
    metadata::GpuFraction,
    objects::{Resources, TextByKey},
    values::read_number,
};

const WHOLE_GPUS: &str = "nvidia.com/gpu";

/// As in Kubernetes, a limit without a request is also the request.
pub fn convert(resources: &mut Resources, gpu_fraction: &GpuFraction) -> Result<Compute, Refusal> {
    let cpu_core_limit = take_cores(&mut resources.limits, "limits.cpu")?;
    let cpu_core_request = take_cores(&mut resources.requests, "requests.cpu")?;
    let cpu_memory_limit = resources.limits.shift_remove("memory").flatten();
    let cpu_memory_request = resources.requests.shift_remove("memory").flatten();
    let mut compute = Compute {
        cpu_core_request: cpu_core_request.or(cpu_core_limit),
        cpu_core_limit,
        cpu_memory_request: cpu_memory_request.or_else(|| cpu_memory_limit.clone()),
        cpu_memory_limit,
        ..Compute::default()
    };

    let mut extended = IndexMap::new();
    take_extended(&mut resources.limits, &mut extended)
        .map_err(|refusal| refusal.within("limits"))?;
    take_extended(&mut resources.requests, &mut extended)
        .map_err(|refusal| refusal.within("requests"))?;
    set_gpus(&mut compute, extended.shift_remove(WHOLE_GPUS), gpu_fraction)?;
    for (resource, quantity) in extended {
        compute.extended_resources.push(ExtendedResource { resource, quantity, exclude: false });
    }
    Ok(compute)
}

/// Takes a number of cores. The suffix `m` means thousandths.
fn take_cores(amounts: &mut TextByKey, field: &str) -> Result<Option<f64>, Refusal> {
    let Some(amount) = amounts.shift_remove("cpu").flatten() else { return Ok(None) };
    if let Some(digits) = amount.trim().strip_suffix('m')
        && let Ok(millicores) = digits.parse::<u32>()
    {
        return Ok(Some(f64::from(millicores) / 1000.0));
    }
    read_number(&amount, field).map(Some)
}

/// Takes the extended resources, which are those with a slash in their names.
fn take_extended(
    amounts: &mut TextByKey,
    extended: &mut IndexMap<String, String>,
) -> Result<(), Refusal> {
    for (name, amount) in amounts.iter_mut().filter(|(name, _)| name.contains('/')) {
        let Some(amount) = amount.take() else { continue };
        if extended.get(name).is_some_and(|limit| *limit != amount) {
            let refusal = Refusal::invalid("its request and its limit differ; make them the same");
            return Err(refusal.within(name));
        }
        extended.insert(name.clone(), amount);
    }
    Ok(())
}

fn set_gpus(
    compute: &mut Compute,
    whole_gpus: Option<String>,
    fraction: &GpuFraction,
) -> Result<(), Refusal> {
    if whole_gpus.is_some() && (fraction.portion.is_some() || fraction.memory_mib.is_some()) {
        return Err(Refusal::invalid(
            "it asks for whole GPUs, and by annotation for a fraction; keep one",
        ));
    }
    if let Some(portion) = &fraction.portion {
        compute.gpu_portion_request = Some(read_number(portion, "gpuPortionRequest")?);
    }
    if let Some(mebibytes) = &fraction.memory_mib {
        compute.gpu_memory_request = Some(format!("{mebibytes}Mi"));
    }
    if let Some(devices) = whole_gpus.as_ref().or(fraction.devices.as_ref()) {
        compute.gpu_devices_request = Some(read_number(devices, "gpuDevicesRequest")?);
    }
    Ok(())
}
