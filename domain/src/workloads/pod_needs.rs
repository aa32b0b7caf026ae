//! Checks what a spec says of one pod, and turns it into integers.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Compute, GpuRequestType, GpuShare, MatchExpression, MatchOperator, NetworkAttachment,
    NodeSelectorTerm, PodLimits, PodNeeds, Refusal, Source, TaintEffect, Toleration,
    TolerationOperator, WorkloadSpec, features, keys,
    limits::GPUS_PER_POD,
    units::{self, CORE, GPU},
};

use super::{
    needs::{check_faults, incomplete},
    shape::{gpu_bytes, is_fraction, slices_in},
};
use crate::{
    names::{check_count, check_label, check_label_key, check_word},
    organization::Ratios,
};

const MIN_BYTES: u64 = 1_000_000;
const MIN_CPU_LIMIT: u64 = CORE / 100;

/// Stands for the portion, in the defaults, of a slice that is given in bytes.
const ASSUMED_PORTION: u64 = GPU / 10;

/// The scheduler tests each of these against many nodes.
const MAX_CONSTRAINTS: usize = 64;

/// It writes the cluster's default limits into the spec. `ratios` are for CPU and for memory.
pub(super) fn pod_needs(
    spec: &mut WorkloadSpec,
    networks: &[NetworkAttachment],
    ratios: [Ratios; 2],
) -> Result<PodNeeds, Refusal> {
    let mut none = Compute::default();
    let mut needs = resources(spec.compute.as_mut().unwrap_or(&mut none), ratios)
        .map_err(|r| r.within("compute"))?;
    let (spec, mounts) = (&*spec, spec.mounts());
    let has = |wanted: fn(&Source<'_>) -> bool| mounts.iter().any(|mount| wanted(&mount.source));
    needs.affinity = affinity(spec)?;
    needs.tolerations =
        tolerations(&spec.tolerations).map_err(|refusal| refusal.within("tolerations"))?;
    needs.networks = networks.to_vec();
    if !networks.is_empty()
        && spec.security.as_ref().is_some_and(|security| security.host_network())
    {
        let problem =
            "a pod on the host's network cannot have further ones; remove this, or the annotation";
        return Err(Refusal::invalid(problem).within("security.hostNetwork"));
    }
    let contained = !spec.image.is_empty();
    let wanted = [
        (features::HOST_PROCESSES, !contained),
        (features::CONTAINERS, contained),
        (features::CONTAINER_GPUS, contained && needs.gpu_devices > 0),
        (features::HOST_VOLUMES, !contained && !mounts.is_empty()),
        (features::CONTAINER_MOUNTS, contained && !mounts.is_empty()),
        (features::GIT, has(|source| matches!(source, Source::Git(_)))),
        (features::S3, has(|source| matches!(source, Source::S3(_)))),
        (features::NFS, has(|source| matches!(source, Source::Nfs(_)))),
        (features::CONTAINER_PROBES, contained && spec.readiness_probe().is_some()),
        (features::CONTAINER_PORTS, !spec.ports.is_empty()),
        (features::CONTAINER_NETWORKS, contained && !networks.is_empty()),
        (features::LIMITS, limits(spec) != PodLimits::default()),
    ];
    needs.features = wanted
        .into_iter()
        .filter(|(_, wanted)| *wanted)
        .map(|(feature, _)| feature.to_owned())
        .collect();
    Ok(needs)
}

/// Of a spec that has been checked.
pub fn limits(spec: &WorkloadSpec) -> PodLimits {
    let compute = spec.compute.as_ref();
    PodLimits {
        cpu_millicores: compute
            .and_then(|compute| units::from_decimal(compute.cpu_core_limit?, CORE).ok()),
        memory_bytes: compute
            .and_then(|compute| units::parse_bytes(compute.cpu_memory_limit.as_ref()?).ok()),
    }
}

/// What a pod of a spec that has been checked gets of a GPU that offers this many bytes.
pub fn gpu_share(spec: &WorkloadSpec, needs: &PodNeeds, uuid: &str, offered: u64) -> GpuShare {
    let whole = GpuShare { uuid: uuid.to_owned(), ..GpuShare::default() };
    let Some(compute) = spec.compute.as_ref().filter(|_| is_fraction(needs)) else { return whole };
    let portion =
        compute.gpu_portion_limit.and_then(|portion| units::from_decimal(portion, GPU).ok());
    let by_portion = portion.map(|portion| {
        gpu_bytes(&PodNeeds { gpu_portion: portion as u32, ..PodNeeds::default() }, offered)
    });
    let limit = by_portion.or_else(|| units::parse_bytes(compute.gpu_memory_limit.as_ref()?).ok());
    let request_bytes = gpu_bytes(needs, offered);
    GpuShare {
        request_bytes,
        limit_bytes: limit.unwrap_or(0).min(offered).max(request_bytes),
        ..whole
    }
}

/// A request and its limit, either of which may be unstated.
struct Pair {
    request: Option<u64>,
    limit: Option<u64>,
}

impl Pair {
    fn read<T>(
        field: &str,
        request: Option<T>,
        limit: Option<T>,
        parse: impl Fn(T) -> Result<u64, Refusal>,
    ) -> Result<Self, Refusal> {
        let at = |suffix: &str, refusal: Refusal| refusal.within(&format!("{field}{suffix}"));
        let request = request.map(&parse).transpose().map_err(|refusal| at("Request", refusal))?;
        let limit = limit.map(&parse).transpose().map_err(|refusal| at("Limit", refusal))?;
        if limit.is_some_and(|limit| limit == 0 || request.is_some_and(|request| limit < request)) {
            return Err(at(
                "Limit",
                Refusal::invalid("it is zero or below the request; raise it, or lower the request"),
            ));
        }
        Ok(Self { request, limit })
    }

    /// The request, and the limit if that comes from the cluster. `gpus` are millionths.
    ///
    /// A default request never exceeds the limit, and a default limit is never below the request.
    fn with_defaults(&self, ratios: Ratios, gpus: u64, least_limit: u64) -> (u64, Option<u64>) {
        let times = |amount: u64, millionths: u64| {
            (u128::from(amount) * u128::from(millionths))
                .div_ceil(GPU.into())
                .min(units::MAX_BYTES.into()) as u64
        };
        let usual = match (gpus, self.limit) {
            (0, None) => ratios.plain_request,
            (0, Some(limit)) => times(limit, ratios.request_per_limit),
            (_, limit) => times(ratios.request_per_gpu, gpus).min(limit.unwrap_or(u64::MAX)),
        };
        let request = self.request.unwrap_or(usual);
        let limit = ratios.limit_per_gpu.filter(|_| gpus > 0 && self.limit.is_none());
        (request, limit.map(|limit| times(limit, gpus).max(request).max(least_limit)))
    }
}

fn resources(compute: &mut Compute, ratios: [Ratios; 2]) -> Result<PodNeeds, Refusal> {
    let portion = Pair::read(
        "gpuPortion",
        compute.gpu_portion_request,
        compute.gpu_portion_limit,
        |number| {
            let portion =
                units::from_decimal(number, GPU).ok().filter(|portion| (1..=GPU).contains(portion));
            portion.ok_or_else(|| {
                Refusal::invalid(format!(
                    "{number} is not a portion; give more than 0 and at most 1"
                ))
            })
        },
    )?;
    let bytes = |field, request: &Option<String>, limit: &Option<String>| {
        Pair::read(field, request.as_deref(), limit.as_deref(), units::parse_bytes)
    };
    let gpu_memory = bytes("gpuMemory", &compute.gpu_memory_request, &compute.gpu_memory_limit)?;
    let memory = bytes("cpuMemory", &compute.cpu_memory_request, &compute.cpu_memory_limit)?;
    let cpu = Pair::read("cpuCore", compute.cpu_core_request, compute.cpu_core_limit, |n| {
        units::from_decimal(n, CORE)
    })?;
    if cpu.limit.is_some_and(|limit| limit < MIN_CPU_LIMIT) {
        return Err(Refusal::invalid("the kernel cannot hold a limit so low; give at least 0.01")
            .within("cpuCoreLimit"));
    }
    for (field, bytes) in
        [("cpuMemoryLimit", memory.limit), ("gpuMemoryRequest", gpu_memory.request)]
    {
        if let Some(bytes) = bytes.filter(|bytes| *bytes < MIN_BYTES) {
            return Err(Refusal::invalid(format!(
                "nothing runs in {bytes} bytes; give a unit, as in 512Mi"
            ))
            .within(field));
        }
    }
    let mut devices = devices(compute, &portion, &gpu_memory)?;
    let in_extended = |refusal: Refusal| refusal.within("extendedResources");
    let mut extended_resources = extended(compute).map_err(in_extended)?;
    let is_whole = portion.request.is_none() && gpu_memory.request.is_none();
    if !compute.mig_profile.is_empty() {
        let count = if is_whole { std::mem::take(&mut devices) } else { 0 };
        let name = format!("{}{}", keys::MIG_PREFIX, compute.mig_profile);
        check_label_key(&name).map_err(|refusal| refusal.within("migProfile"))?;
        extended_resources.insert(name, count.max(1).into());
    }
    let (mig_profile, devices) =
        take_mig_devices(&mut extended_resources, devices).map_err(in_extended)?;

    let gpu_portion = if devices == 0 || gpu_memory.request.is_some() {
        0
    } else {
        portion.request.unwrap_or(GPU)
    };
    let scale = u64::from(devices) * if gpu_portion == 0 { ASSUMED_PORTION } else { gpu_portion };
    let (cpu_millicores, cpu_limit) = cpu.with_defaults(ratios[0], scale, MIN_CPU_LIMIT);
    let (memory_bytes, memory_limit) = memory.with_defaults(ratios[1], scale, MIN_BYTES);
    compute.cpu_core_limit =
        compute.cpu_core_limit.or(cpu_limit.map(|limit| units::to_decimal(limit, CORE)));
    compute.cpu_memory_limit =
        compute.cpu_memory_limit.take().or(memory_limit.map(|limit| limit.to_string()));
    Ok(PodNeeds {
        gpu_devices: devices,
        gpu_portion: gpu_portion as u32,
        gpu_memory_bytes: gpu_memory.request.unwrap_or(0),
        cpu_millicores,
        memory_bytes,
        extended_resources,
        mig_profile,
        ..PodNeeds::default()
    })
}

/// MIG devices of the mixed strategy are asked for as an extended resource, but are placed and charged as GPUs.
fn take_mig_devices(
    extended: &mut BTreeMap<String, u64>,
    devices: u32,
) -> Result<(String, u32), Refusal> {
    let asked: Vec<_> =
        extended.extract_if(.., |name, _| name.starts_with(keys::MIG_PREFIX)).collect();
    match asked.as_slice() {
        [] => Ok((String::new(), devices)),
        [(name, count)] if devices == 0 => {
            let profile = name.trim_start_matches(keys::MIG_PREFIX);
            let example = || {
                Refusal::invalid(format!(
                    "{name} names no MIG profile; write it like {}3g.40gb",
                    keys::MIG_PREFIX
                ))
            };
            slices_in(profile).ok_or_else(example)?;
            check_count(*count as usize, GPUS_PER_POD as usize, "MIG devices in one pod")?;
            Ok((profile.to_owned(), *count as u32))
        }
        _ => Err(Refusal::invalid(
            "a pod with MIG devices has one profile, and no other GPU; ask for just that",
        )),
    }
}

fn devices(compute: &Compute, portion: &Pair, memory: &Pair) -> Result<u32, Refusal> {
    let sliced = portion.request.is_some() || memory.request.is_some();
    let devices = compute.gpu_devices_request.unwrap_or(sliced.into());
    let kind: GpuRequestType = check_word(compute.gpu_request_type, "gpuRequestType")?;
    let faults = [
        (
            portion.request.is_some() && memory.request.is_some(),
            "gpuMemoryRequest",
            "ask by portion or by memory, not both",
        ),
        (
            sliced && devices == 0,
            "gpuDevicesRequest",
            "a slice needs a GPU to be a slice of; ask for at least 1",
        ),
        (
            kind == GpuRequestType::Portion && memory.request.is_some(),
            "gpuRequestType",
            "make it `memory`, or ask by portion",
        ),
    ];
    let lacking = [
        (
            portion.limit.is_some() && portion.request.is_none(),
            "gpuPortionLimit",
            "give gpuPortionRequest too",
        ),
        (
            memory.limit.is_some() && memory.request.is_none(),
            "gpuMemoryLimit",
            "give gpuMemoryRequest too",
        ),
        (
            kind == GpuRequestType::Memory && memory.request.is_none(),
            "gpuRequestType",
            "give gpuMemoryRequest too",
        ),
    ];
    check_faults(&faults, &lacking)?;
    check_count(devices as usize, GPUS_PER_POD as usize, "GPU devices in one pod")
        .map_err(|refusal| refusal.within("gpuDevicesRequest"))?;
    Ok(devices)
}

fn extended(compute: &Compute) -> Result<BTreeMap<String, u64>, Refusal> {
    check_count(compute.extended_resources.len(), MAX_CONSTRAINTS, "extended resources")?;
    let mut amounts = BTreeMap::new();
    for wanted in &compute.extended_resources {
        let name = &wanted.resource;
        check_label_key(name)?;
        if wanted.quantity.is_empty() {
            return Err(incomplete(format!("give {name} a quantity, such as 1")));
        }
        let whole = wanted.quantity.trim().parse::<u64>().is_ok()
            || wanted.quantity.ends_with(char::is_alphabetic);
        let quantity = units::parse_bytes(&wanted.quantity).ok().filter(|_| whole);
        let quantity = quantity.ok_or_else(|| {
            Refusal::invalid(format!("give {name} a whole quantity, such as 1 or 2Gi"))
        })?;
        amounts.insert(name.clone(), quantity);
    }
    amounts.retain(|_, quantity| *quantity > 0);
    Ok(amounts)
}

fn affinity(spec: &WorkloadSpec) -> Result<Vec<NodeSelectorTerm>, Refusal> {
    let mut terms = spec.node_affinity_required.clone().unwrap_or_default().node_selector_terms;
    check_terms(&terms).map_err(|refusal| refusal.within("nodeAffinityRequired"))?;
    if !spec.node_type.is_empty() {
        check_label(keys::NODE_TYPE, &spec.node_type)
            .map_err(|refusal| refusal.within("nodeType"))?;
        require_node_types(&mut terms, std::slice::from_ref(&spec.node_type));
    }
    Ok(terms)
}

pub(super) fn require_node_types(terms: &mut Vec<NodeSelectorTerm>, types: &[String]) {
    let of_type = MatchExpression {
        key: keys::NODE_TYPE.into(),
        operator: MatchOperator::In.into(),
        values: types.to_vec(),
    };
    terms.resize(terms.len().max(1), NodeSelectorTerm::default());
    terms.iter_mut().for_each(|term| term.match_expressions.push(of_type.clone()));
}

fn check_terms(terms: &[NodeSelectorTerm]) -> Result<(), Refusal> {
    if terms.iter().any(|term| term.match_expressions.is_empty()) {
        return Err(Refusal::invalid("a term has no matchExpressions; give it some, or remove it"));
    }
    let expressions = || terms.iter().flat_map(|term| &term.match_expressions);
    check_count(expressions().count(), MAX_CONSTRAINTS, "match expressions")?;
    for expression in expressions() {
        check_label_key(&expression.key)?;
        let (fits, wanted) =
            match (check_word(expression.operator, "operator")?, expression.values.as_slice()) {
                (MatchOperator::In | MatchOperator::NotIn, values) => {
                    (!values.is_empty(), "at least one value")
                }
                (MatchOperator::Exists | MatchOperator::DoesNotExist, values) => {
                    (values.is_empty(), "no values")
                }
                (MatchOperator::Gt | MatchOperator::Lt, values) => (
                    matches!(values, [value] if value.parse::<i64>().is_ok()),
                    "one whole number as its value",
                ),
                (MatchOperator::Unspecified, _) => (false, "an operator"),
            };
        if !fits {
            return Err(Refusal::invalid(format!(
                "give the expression on {} {wanted}",
                expression.key
            )));
        }
    }
    Ok(())
}

/// Without their names, which would keep equal requests apart.
fn tolerations(stated: &[Toleration]) -> Result<Vec<Toleration>, Refusal> {
    check_count(stated.len(), MAX_CONSTRAINTS, "tolerations")?;
    for toleration in stated {
        check_word::<TaintEffect>(toleration.effect, "effect")?;
        let exists = check_word::<TolerationOperator>(toleration.operator, "operator")?
            == TolerationOperator::Exists;
        if exists && !toleration.value.is_empty() {
            return Err(Refusal::invalid(
                "the operator Exists takes no value; remove it, or use Equal",
            ));
        }
        if !(exists && toleration.key.is_empty()) {
            check_label(&toleration.key, &toleration.value)?;
        }
    }
    Ok(stated
        .iter()
        .map(|toleration| Toleration { name: String::new(), ..toleration.clone() })
        .collect())
}
