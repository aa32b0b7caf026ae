//! Checks a spec's `compute` section, and turns its amounts into integers.
//!
//! A pod asks for GPUs in one of four ways: whole devices, a portion of each device, an amount of
//! each device's memory, or MIG devices of one profile. Portions are counted in millionths of a
//! GPU. The CPU and memory that a pod does not specify are computed from its GPUs, using the
//! cluster's default amounts per GPU.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Compute, GpuRequestType, GpuShare, PodLimits, PodNeeds, Refusal, WorkloadSpec, keys,
    limits::GPUS_PER_POD,
    units::{self, CORE, GPU},
};

use super::fault::{Fault, incomplete, invalid};
use crate::{
    names::{check_count, check_label_key, check_word},
    organization::Ratios,
    within::Within,
    workloads::shape::{gpu_bytes, is_fraction, mig_slices},
};

/// Nothing runs in less memory than this, so a smaller amount has probably lost its unit.
const MIN_MEMORY_BYTES: u64 = 1_000_000;

/// The kernel cannot enforce a lower CPU limit.
const MIN_CPU_LIMIT_MILLICORES: u64 = CORE / 100;

/// A pod that asks for GPU memory has no portion until it is placed. Its default CPU and memory are
/// worked out as if it had this portion.
const ASSUMED_PORTION: u64 = GPU / 10;

/// The limit on a pod's extended resources, on its match expressions and on its tolerations. The
/// scheduler tests each of them against many nodes.
pub(super) const MAX_CONSTRAINTS: usize = 64;

/// Returns the CPU and memory limits of a spec that has been checked, and so parses without error.
pub fn limits(spec: &WorkloadSpec) -> PodLimits {
    let Some(compute) = &spec.compute else { return PodLimits::default() };
    PodLimits {
        cpu_millicores: compute.cpu_core_limit.and_then(|cores| parse_cores(cores).ok()),
        memory_bytes: checked_bytes(compute.cpu_memory_limit.as_deref()),
    }
}

/// Returns how much a pod may use of a GPU that offers `offered_bytes`. The spec must have been
/// checked. For a whole GPU, the request and the limit are both left at zero.
pub fn gpu_share(
    spec: &WorkloadSpec,
    needs: &PodNeeds,
    uuid: &str,
    offered_bytes: u64,
) -> GpuShare {
    let mut share = GpuShare { uuid: uuid.to_owned(), ..GpuShare::default() };
    if let Some(compute) = &spec.compute
        && is_fraction(needs)
    {
        let portion_limit =
            compute.gpu_portion_limit.and_then(|portion| units::from_decimal(portion, GPU).ok());
        let limit_bytes = match portion_limit {
            Some(portion) => {
                let at_limit = PodNeeds { gpu_portion: portion as u32, ..PodNeeds::default() };
                gpu_bytes(&at_limit, offered_bytes)
            }
            None => checked_bytes(compute.gpu_memory_limit.as_deref()).unwrap_or(0),
        };
        share.request_bytes = gpu_bytes(needs, offered_bytes);
        share.limit_bytes = limit_bytes.min(offered_bytes).max(share.request_bytes);
    }
    share
}

fn checked_bytes(text: Option<&str>) -> Option<u64> {
    units::parse_bytes(text?).ok()
}

/// Returns the resources that a pod needs, and writes the default limits into `compute`.
pub(super) fn resources(
    compute: Option<&mut Compute>,
    [cpu_ratios, memory_ratios]: [Ratios; 2],
) -> Result<PodNeeds, Fault> {
    let mut unspecified = Compute::default();
    let compute = compute.unwrap_or(&mut unspecified);
    let Amounts { portion, gpu_memory, memory, cpu } = Amounts::parse(compute)?;
    let mut devices = gpu_devices(compute, &portion, &gpu_memory)?;
    let mut extended_resources = extended_resources(compute).within("extendedResources")?;

    // `migProfile` is another way to write the extended resource for that profile.
    if !compute.mig_profile.is_empty() {
        let is_fractional = portion.request.is_some() || gpu_memory.request.is_some();
        // A fractional request keeps its count in `devices`, so that `take_mig` below refuses it
        // for mixing MIG devices with other GPUs.
        let count = if is_fractional { 0 } else { std::mem::take(&mut devices) };
        let name = format!("{}{}", keys::MIG_PREFIX, compute.mig_profile);
        check_label_key(&name).within("migProfile")?;
        extended_resources.insert(name, count.max(1).into());
    }
    let mut mig_profile = String::new();
    if let Some(mig) = take_mig(&mut extended_resources, devices).within("extendedResources")? {
        mig_profile = mig.profile;
        devices = mig.count;
    }

    let has_portion = devices > 0 && gpu_memory.request.is_none();
    let gpu_portion = if has_portion { portion.request.unwrap_or(GPU) } else { 0 };
    let gpu_millionths =
        u64::from(devices) * if has_portion { gpu_portion } else { ASSUMED_PORTION };
    if let Some(limit) = cpu.default_limit(cpu_ratios, gpu_millionths) {
        compute.cpu_core_limit = Some(units::to_decimal(limit.max(MIN_CPU_LIMIT_MILLICORES), CORE));
    }
    if let Some(limit) = memory.default_limit(memory_ratios, gpu_millionths) {
        compute.cpu_memory_limit = Some(limit.max(MIN_MEMORY_BYTES).to_string());
    }
    Ok(PodNeeds {
        gpu_devices: devices,
        gpu_portion: gpu_portion as u32,
        gpu_memory_bytes: gpu_memory.request.unwrap_or(0),
        cpu_millicores: cpu.request_or_default(cpu_ratios, gpu_millionths),
        memory_bytes: memory.request_or_default(memory_ratios, gpu_millionths),
        extended_resources,
        mig_profile,
        ..PodNeeds::default()
    })
}

/// The amounts that a `compute` section specifies.
struct Amounts {
    portion: Amount,
    gpu_memory: Amount,
    memory: Amount,
    cpu: Amount,
}

impl Amounts {
    fn parse(compute: &Compute) -> Result<Self, Fault> {
        let bytes = |prefix, request: &Option<String>, limit: &Option<String>| {
            Amount::parse(prefix, request.as_deref(), limit.as_deref(), units::parse_bytes)
        };
        let portion = Amount::parse(
            "gpuPortion",
            compute.gpu_portion_request,
            compute.gpu_portion_limit,
            parse_portion,
        )?;
        let gpu_memory =
            bytes("gpuMemory", &compute.gpu_memory_request, &compute.gpu_memory_limit)?;
        let memory = bytes("cpuMemory", &compute.cpu_memory_request, &compute.cpu_memory_limit)?;
        let cpu = Amount::parse(
            "cpuCore",
            compute.cpu_core_request,
            compute.cpu_core_limit,
            parse_cores,
        )?;
        if cpu.limit.is_some_and(|limit| limit < MIN_CPU_LIMIT_MILLICORES) {
            let problem = "the kernel cannot hold a limit so low; give at least 0.01";
            return invalid("cpuCoreLimit", problem);
        }
        check_usable_memory(memory.limit).within("cpuMemoryLimit")?;
        check_usable_memory(gpu_memory.request).within("gpuMemoryRequest")?;
        Ok(Self { portion, gpu_memory, memory, cpu })
    }
}

/// The request and the limit for one resource. Either may be unspecified.
struct Amount {
    request: Option<u64>,
    limit: Option<u64>,
}

impl Amount {
    /// Parses the fields whose names are `prefix` followed by `Request` and `Limit`.
    fn parse<T>(
        prefix: &str,
        request: Option<T>,
        limit: Option<T>,
        parse: impl Fn(T) -> Result<u64, Refusal>,
    ) -> Result<Self, Refusal> {
        let in_request = |refusal: Refusal| refusal.within(&format!("{prefix}Request"));
        let in_limit = |refusal: Refusal| refusal.within(&format!("{prefix}Limit"));
        let request = request.map(&parse).transpose().map_err(in_request)?;
        let limit = limit.map(&parse).transpose().map_err(in_limit)?;
        if limit.is_some_and(|limit| limit == 0 || limit < request.unwrap_or(0)) {
            let problem = "it is zero or below the request; raise it, or lower the request";
            return Err(in_limit(Refusal::invalid(problem)));
        }
        Ok(Self { request, limit })
    }

    /// A default request never exceeds the specified limit.
    fn request_or_default(&self, ratios: Ratios, gpu_millionths: u64) -> u64 {
        if let Some(request) = self.request {
            return request;
        }
        if gpu_millionths > 0 {
            let default = scale(ratios.request_per_gpu, gpu_millionths);
            return default.min(self.limit.unwrap_or(u64::MAX));
        }
        match self.limit {
            Some(limit) => scale(limit, ratios.request_per_limit),
            None => ratios.plain_request,
        }
    }

    /// Returns the limit that the cluster gives a pod with GPUs that specifies none. It is never
    /// below the request.
    fn default_limit(&self, ratios: Ratios, gpu_millionths: u64) -> Option<u64> {
        if gpu_millionths == 0 || self.limit.is_some() {
            return None;
        }
        let limit = scale(ratios.limit_per_gpu?, gpu_millionths);
        Some(limit.max(self.request_or_default(ratios, gpu_millionths)))
    }
}

/// Multiplies an amount by a factor that is given in millionths, and rounds up.
fn scale(amount: u64, millionths: u64) -> u64 {
    let scaled = (u128::from(amount) * u128::from(millionths)).div_ceil(GPU.into());
    scaled.min(units::MAX_BYTES.into()) as u64
}

fn parse_portion(number: f64) -> Result<u64, Refusal> {
    match units::from_decimal(number, GPU) {
        Ok(portion) if (1..=GPU).contains(&portion) => Ok(portion),
        _ => Err(Refusal::invalid(format!(
            "{number} is not a portion; give more than 0 and at most 1"
        ))),
    }
}

fn parse_cores(cores: f64) -> Result<u64, Refusal> {
    units::from_decimal(cores, CORE)
}

fn check_usable_memory(bytes: Option<u64>) -> Result<(), Refusal> {
    match bytes {
        Some(bytes) if bytes < MIN_MEMORY_BYTES => Err(Refusal::invalid(format!(
            "nothing runs in {bytes} bytes; give a unit, as in 512Mi"
        ))),
        _ => Ok(()),
    }
}

/// Checks that the fields about GPUs agree with each other, and returns the number of devices.
fn gpu_devices(compute: &Compute, portion: &Amount, memory: &Amount) -> Result<u32, Fault> {
    let by_portion = portion.request.is_some();
    let by_memory = memory.request.is_some();
    let is_fractional = by_portion || by_memory;
    let devices = compute.gpu_devices_request.unwrap_or(if is_fractional { 1 } else { 0 });
    let request_type: GpuRequestType = check_word(compute.gpu_request_type, "gpuRequestType")?;
    if by_portion && by_memory {
        return invalid("gpuMemoryRequest", "ask by portion or by memory, not both");
    }
    if is_fractional && devices == 0 {
        let problem = "a slice needs a GPU to be a slice of; ask for at least 1";
        return invalid("gpuDevicesRequest", problem);
    }
    if request_type == GpuRequestType::Portion && by_memory {
        return invalid("gpuRequestType", "make it `memory`, or ask by portion");
    }
    if portion.limit.is_some() && !by_portion {
        return incomplete("gpuPortionLimit", "give gpuPortionRequest too");
    }
    if memory.limit.is_some() && !by_memory {
        return incomplete("gpuMemoryLimit", "give gpuMemoryRequest too");
    }
    if request_type == GpuRequestType::Memory && !by_memory {
        return incomplete("gpuRequestType", "give gpuMemoryRequest too");
    }
    check_count(devices as usize, GPUS_PER_POD as usize, "GPU devices in one pod")
        .within("gpuDevicesRequest")?;
    Ok(devices)
}

/// Returns the quantity of each extended resource, by name. A quantity of zero is left out.
fn extended_resources(compute: &Compute) -> Result<BTreeMap<String, u64>, Fault> {
    check_count(compute.extended_resources.len(), MAX_CONSTRAINTS, "extended resources")?;
    let mut quantities = BTreeMap::new();
    for wanted in &compute.extended_resources {
        let name = &wanted.resource;
        let text = &wanted.quantity;
        check_label_key(name)?;
        if text.is_empty() {
            return Err(Fault::incomplete(format!("give {name} a quantity, such as 1")));
        }
        let is_whole = text.trim().parse::<u64>().is_ok() || text.ends_with(char::is_alphabetic);
        match units::parse_bytes(text) {
            Ok(quantity) if is_whole => quantities.insert(name.clone(), quantity),
            _ => {
                let remedy = format!("give {name} a whole quantity, such as 1 or 2Gi");
                return Err(Fault::invalid(remedy));
            }
        };
    }
    quantities.retain(|_, quantity| *quantity > 0);
    Ok(quantities)
}

struct MigDevices {
    profile: String,
    count: u32,
}

/// Takes the MIG devices out of the extended resources. Under MIG's mixed strategy a pod asks for
/// them as an extended resource, but they are placed and charged as GPUs.
fn take_mig(
    extended_resources: &mut BTreeMap<String, u64>,
    other_gpus: u32,
) -> Result<Option<MigDevices>, Refusal> {
    let requests: Vec<_> =
        extended_resources.extract_if(.., |name, _| name.starts_with(keys::MIG_PREFIX)).collect();
    let Some((name, count)) = requests.first() else { return Ok(None) };
    if requests.len() > 1 || other_gpus > 0 {
        return Err(Refusal::invalid(
            "a pod with MIG devices has one profile, and no other GPU; ask for just that",
        ));
    }
    let profile = name.trim_start_matches(keys::MIG_PREFIX);
    if mig_slices(profile).is_none() {
        return Err(Refusal::invalid(format!(
            "{name} names no MIG profile; write it like {}3g.40gb",
            keys::MIG_PREFIX
        )));
    }
    check_count(*count as usize, GPUS_PER_POD as usize, "MIG devices in one pod")?;
    Ok(Some(MigDevices { profile: profile.to_owned(), count: *count as u32 }))
}
