//! Checks what a spec says of one pod, and turns it into integers.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Compute, GpuRequestType, MatchExpression, MatchOperator, NodeSelectorTerm, PodNeeds, Refusal, TaintEffect,
    Toleration, TolerationOperator, WorkloadSpec, features, keys,
    limits::GPUS_PER_POD,
    units::{self, CORE, GPU},
};

use crate::names::{check_count, check_label, check_label_key, check_word};

const DEFAULT_MEMORY_BYTES: u64 = 100 << 20;

/// Stands for the portion, in the defaults, of a slice that is given in bytes.
const ASSUMED_PORTION: u64 = GPU / 10;

/// The scheduler tests each of these against many nodes.
const MOST_CONSTRAINTS: usize = 64;

pub(super) fn pod_needs(spec: &WorkloadSpec) -> Result<PodNeeds, Refusal> {
    check_program(spec)?;
    let none = Compute::default();
    let (mut needs, limited) = resources(spec.compute.as_ref().unwrap_or(&none)).map_err(|r| r.within("compute"))?;
    needs.affinity = affinity(spec)?;
    needs.tolerations = tolerations(&spec.tolerations).map_err(|refusal| refusal.within("tolerations"))?;
    needs.features = vec![if spec.image.is_empty() { features::HOST_PROCESSES } else { features::CONTAINERS }.into()];
    if limited {
        needs.features.push(features::LIMITS.into());
    }
    Ok(needs)
}

fn check_program(spec: &WorkloadSpec) -> Result<(), Refusal> {
    if spec.image.is_empty() && spec.command.first().is_none_or(String::is_empty) {
        return Err(Refusal::invalid("there is nothing to run; give a command or an image").within("command"));
    }
    if spec.command.iter().chain(&spec.args).chain([&spec.working_dir]).any(|word| word.contains('\0')) {
        return Err(Refusal::invalid("a program cannot be given a NUL character; remove it").within("command"));
    }
    if spec.image.starts_with('-') || !spec.image.chars().all(|c| c.is_ascii_graphic()) {
        return Err(Refusal::invalid("it is not an image's name; write it like registry/name:tag").within("image"));
    }
    if !spec.working_dir.is_empty() && !spec.working_dir.starts_with('/') {
        return Err(Refusal::invalid("it is a path on the node, so start it with /").within("workingDir"));
    }
    Ok(())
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

    /// A default never exceeds the stated limit.
    fn or_default(&self, default: u64) -> u64 {
        self.request.unwrap_or(self.limit.map_or(default, |limit| limit.min(default)))
    }
}

/// The resources, and whether any has a limit to enforce.
fn resources(compute: &Compute) -> Result<(PodNeeds, bool), Refusal> {
    let portion = Pair::read("gpuPortion", compute.gpu_portion_request, compute.gpu_portion_limit, |number| {
        let portion = units::from_decimal(number, GPU).ok().filter(|portion| (1..=GPU).contains(portion));
        portion.ok_or_else(|| Refusal::invalid(format!("{number} is not a portion; give more than 0 and at most 1")))
    })?;
    let bytes = |field, request: &Option<String>, limit: &Option<String>| {
        Pair::read(field, request.as_deref(), limit.as_deref(), units::parse_bytes)
    };
    let gpu_memory = bytes("gpuMemory", &compute.gpu_memory_request, &compute.gpu_memory_limit)?;
    let memory = bytes("cpuMemory", &compute.cpu_memory_request, &compute.cpu_memory_limit)?;
    let cpu =
        Pair::read("cpuCore", compute.cpu_core_request, compute.cpu_core_limit, |n| units::from_decimal(n, CORE))?;
    let devices = devices(compute, &portion, &gpu_memory)?;

    let gpu_portion = if devices == 0 || gpu_memory.request.is_some() { 0 } else { portion.request.unwrap_or(GPU) };
    let scale = u64::from(devices) * if gpu_portion == 0 { ASSUMED_PORTION } else { gpu_portion };
    let (default_cpu, default_memory) = match devices {
        0 => (CORE / 10, DEFAULT_MEMORY_BYTES),
        _ => ((CORE * scale).div_ceil(GPU), DEFAULT_MEMORY_BYTES * scale / GPU),
    };
    let needs = PodNeeds {
        gpu_devices: devices,
        gpu_portion: gpu_portion as u32,
        gpu_memory_bytes: gpu_memory.request.unwrap_or(0),
        cpu_millicores: cpu.or_default(default_cpu),
        memory_bytes: memory.or_default(default_memory),
        extended_resources: extended(compute).map_err(|refusal| refusal.within("extendedResources"))?,
        ..PodNeeds::default()
    };
    Ok((needs, [portion, gpu_memory, memory, cpu].iter().any(|pair| pair.limit.is_some())))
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
        (portion.limit.is_some() && portion.request.is_none(), "gpuPortionLimit", "give gpuPortionRequest too"),
        (memory.limit.is_some() && memory.request.is_none(), "gpuMemoryLimit", "give gpuMemoryRequest too"),
        (memory.request == Some(0), "gpuMemoryRequest", "it is zero; ask for some memory, or leave it out"),
        (sliced && devices == 0, "gpuDevicesRequest", "a slice needs a GPU to be a slice of; ask for at least 1"),
        (kind == GpuRequestType::Memory && memory.request.is_none(), "gpuRequestType", "give gpuMemoryRequest too"),
        (
            kind == GpuRequestType::Portion && memory.request.is_some(),
            "gpuRequestType",
            "make it `memory`, or ask by portion",
        ),
    ];
    if let Some((_, field, message)) = faults.into_iter().find(|(at_fault, ..)| *at_fault) {
        return Err(Refusal::invalid(message).within(field));
    }
    check_count(devices as usize, GPUS_PER_POD as usize, "GPU devices in one pod")
        .map_err(|refusal| refusal.within("gpuDevicesRequest"))?;
    Ok(devices)
}

fn extended(compute: &Compute) -> Result<BTreeMap<String, u64>, Refusal> {
    check_count(compute.extended_resources.len(), MOST_CONSTRAINTS, "extended resources")?;
    let mut amounts = BTreeMap::new();
    for wanted in &compute.extended_resources {
        let name = &wanted.resource;
        check_label_key(name)?;
        let whole = wanted.quantity.trim().parse::<u64>().is_ok() || wanted.quantity.ends_with(char::is_alphabetic);
        let quantity = units::parse_bytes(&wanted.quantity).ok().filter(|_| whole);
        let quantity =
            quantity.ok_or_else(|| Refusal::invalid(format!("give {name} a whole quantity, such as 1 or 2Gi")))?;
        if amounts.insert(name.clone(), quantity).is_some() {
            return Err(Refusal::invalid(format!("{name} is listed twice; list it once")));
        }
    }
    amounts.retain(|_, quantity| *quantity > 0);
    Ok(amounts)
}

fn affinity(spec: &WorkloadSpec) -> Result<Vec<NodeSelectorTerm>, Refusal> {
    let mut terms = spec.node_affinity_required.clone().unwrap_or_default().node_selector_terms;
    check_terms(&terms).map_err(|refusal| refusal.within("nodeAffinityRequired"))?;
    if !spec.node_type.is_empty() {
        check_label(keys::NODE_TYPE, &spec.node_type).map_err(|refusal| refusal.within("nodeType"))?;
        let values = vec![spec.node_type.clone()];
        let of_type = MatchExpression { key: keys::NODE_TYPE.into(), operator: MatchOperator::In.into(), values };
        terms.resize(terms.len().max(1), NodeSelectorTerm::default());
        terms.iter_mut().for_each(|term| term.match_expressions.push(of_type.clone()));
    }
    Ok(terms)
}

fn check_terms(terms: &[NodeSelectorTerm]) -> Result<(), Refusal> {
    if terms.iter().any(|term| term.match_expressions.is_empty()) {
        return Err(Refusal::invalid("a term has no matchExpressions; give it some, or remove it"));
    }
    let expressions = || terms.iter().flat_map(|term| &term.match_expressions);
    check_count(expressions().count(), MOST_CONSTRAINTS, "match expressions")?;
    for expression in expressions() {
        check_label_key(&expression.key)?;
        let (fits, wanted) = match (check_word(expression.operator, "operator")?, expression.values.as_slice()) {
            (MatchOperator::In | MatchOperator::NotIn, values) => (!values.is_empty(), "at least one value"),
            (MatchOperator::Exists | MatchOperator::DoesNotExist, values) => (values.is_empty(), "no values"),
            (MatchOperator::Gt | MatchOperator::Lt, values) => {
                (matches!(values, [value] if value.parse::<i64>().is_ok()), "one whole number as its value")
            }
            (MatchOperator::Unspecified, _) => (false, "an operator"),
        };
        if !fits {
            return Err(Refusal::invalid(format!("give the expression on {} {wanted}", expression.key)));
        }
    }
    Ok(())
}

/// Without their names, which would keep equal requests apart.
fn tolerations(stated: &[Toleration]) -> Result<Vec<Toleration>, Refusal> {
    check_count(stated.len(), MOST_CONSTRAINTS, "tolerations")?;
    for toleration in stated {
        check_word::<TaintEffect>(toleration.effect, "effect")?;
        let exists = check_word::<TolerationOperator>(toleration.operator, "operator")? == TolerationOperator::Exists;
        if exists && !toleration.value.is_empty() {
            return Err(Refusal::invalid("the operator Exists takes no value; remove it, or use Equal"));
        }
        if !(exists && toleration.key.is_empty()) {
            check_label(&toleration.key, &toleration.value)?;
        }
    }
    Ok(stated.iter().map(|toleration| Toleration { name: String::new(), ..toleration.clone() }).collect())
}
