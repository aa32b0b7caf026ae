//! Checks a submission as a whole, fills in its defaults, and works out what it needs.

use allot_bus_schemas::{
    ClusterSettings, ErrorCode, NamedValue, Needs, Preemptibility, Priority, Refusal,
    SubmitWorkload, WorkloadKind, WorkloadSpec, WorkloadSubmitted, features,
    fields::SPEC,
    keys,
    limits::{GPUS_PER_WORKLOAD, PODS_PER_WORKLOAD},
};

use super::{
    Shape, container::normalise, gangs, lifecycle, networks::networks, pod_needs::pod_needs,
    serving,
};
use crate::{
    ClusterId, State,
    names::{check_count, check_label, check_label_key, check_name, check_word},
    organization::{kind_defaults, priority_value, ratios},
    policies::tree,
    secrets::holders,
};

pub(crate) const DEFAULT_GRACE_SECONDS: u32 = 30;

/// Whoever has a right to the GPUs waits this long for them. A policy can raise the first as far as the second.
pub(crate) const DEFAULT_LONGEST_GRACE_SECONDS: u32 = 300;
const MAX_GRACE_SECONDS: usize = 3_600;

const MAX_NAMED: usize = 256;

const LOWEST_PROTECTED_PRIORITY: u32 = 100;

/// What the cluster and the project give a workload that says nothing else.
#[derive(Default)]
pub(super) struct Usual {
    pools: Vec<String>,
    settings: ClusterSettings,
}

impl Usual {
    pub fn of(state: &State, cluster: ClusterId, pools: Vec<String>) -> Self {
        Self {
            pools,
            settings: state
                .clusters
                .get(&cluster)
                .and_then(|own| own.settings.clone())
                .unwrap_or_default(),
        }
    }
}

/// For a fault that a default or an asset could still mend. Nothing else here is `not-found`.
pub(super) fn incomplete(message: impl Into<String>) -> Refusal {
    Refusal::not_found(message)
}

/// Each is whether it is so, a field, and a message. Those that are `lacking` could be mended by a default.
pub(super) fn check_faults(
    wrong: &[(bool, &str, &str)],
    lacking: &[(bool, &str, &str)],
) -> Result<(), Refusal> {
    let first = |faults: &[(bool, &str, &str)], refuse: fn(String) -> Refusal| {
        let (_, field, message) = faults.iter().find(|(at_fault, ..)| *at_fault)?;
        Some(refuse((*message).to_owned()).within(field))
    };
    first(wrong, Refusal::invalid).or_else(|| first(lacking, incomplete)).map_or(Ok(()), Err)
}

/// Once there are no more defaults to come.
pub(super) fn as_final(mut refusal: Refusal) -> Refusal {
    if refusal.code() == ErrorCode::NotFound {
        refusal.set_code(ErrorCode::Invalid);
    }
    refusal
}

fn unless_incomplete<T>(outcome: Result<T, Refusal>) -> Result<(), Refusal> {
    outcome.map(drop).or_else(|refusal| {
        if refusal.code() == ErrorCode::NotFound { Ok(()) } else { Err(refusal) }
    })
}

fn without_excluded(spec: &WorkloadSpec) -> Result<WorkloadSpec, Refusal> {
    let mut stated = tree::of(spec)?;
    tree::drop_excluded(SPEC, &mut stated);
    tree::into_spec(stated)
}

/// Refuses what no policy or asset could make right.
pub(crate) fn check_submission(submit: &SubmitWorkload) -> Result<(), Refusal> {
    let mut own = submit.clone();
    for (holder, spec) in holders([&mut own.spec, &mut own.master_spec, &mut own.leader_spec]) {
        *spec = without_excluded(spec).map_err(|refusal| refusal.within(holder))?;
    }
    unless_incomplete(read(&own, &Usual::default()))
}

/// The same, for the part of a spec that an asset has.
pub(crate) fn check_part_of_spec(spec: &WorkloadSpec) -> Result<(), Refusal> {
    let mut spec = without_excluded(spec)?;
    if spec.image.is_empty() {
        spec.image = "any".into();
    }
    unless_incomplete(fill_defaults(&mut spec, (Priority::Low, String::new()), &[]))?;
    unless_incomplete(pod_needs(&mut spec, &[], ratios(&ClusterSettings::default())?))?;
    unless_incomplete(normalise(&mut spec, &mut Vec::new()))
}

pub(super) fn kind_of(submit: &SubmitWorkload) -> Result<WorkloadKind, Refusal> {
    Ok(match check_word(submit.kind, "kind")? {
        WorkloadKind::Unspecified => WorkloadKind::Training,
        kind => kind,
    })
}

/// Of specs that have had their policies' defaults. Returns the event without its ids, and warnings.
pub(super) fn read(
    submit: &SubmitWorkload,
    usual: &Usual,
) -> Result<(WorkloadSubmitted, Vec<String>), Refusal> {
    check_name(&submit.name)?;
    check_count(submit.data_sources.len(), MAX_NAMED, "data sources")?;
    let (kind, ratios, mut warnings) = (kind_of(submit)?, ratios(&usual.settings)?, Vec::new());
    let of_kind = kind_defaults(&usual.settings, kind, &submit.source_kind)
        .map_err(|r| r.within("sourceKind"))?;
    let mut spec = submit.spec.clone().unwrap_or_default();
    let in_spec = |refusal: Refusal| refusal.within("spec");
    fill_defaults(&mut spec, of_kind, &usual.pools).map_err(in_spec)?;
    let networks = networks(&spec).map_err(in_spec)?;
    // First, since a spec that names no program may be whole in the end, and its amounts are to be checked all the same.
    let worker = Some(Box::new(pod_needs(&mut spec, &networks, ratios).map_err(in_spec)?));
    let has_leader = submit.leader_spec.is_some();
    let is_set = lifecycle::normalise(&mut spec, kind, has_leader).map_err(in_spec)?;
    warnings.extend(spec.autoscaling.iter().flat_map(serving::without_effect));
    gangs::normalise(&mut spec, submit.master_spec.as_deref()).map_err(in_spec)?;
    normalise(&mut spec, &mut warnings).map_err(in_spec)?;
    let has_nics = |spec: &WorkloadSpec| {
        spec.compute.as_ref().is_some_and(|own| !own.extended_resources.is_empty())
    };
    let mut companion = |own: &Option<Box<WorkloadSpec>>, field| {
        let Some(mut own) = own.clone() else { return Ok((None, None)) };
        // A master that goes without the workers' NICs goes without their networks.
        let networks = if has_nics(&own) || !has_nics(&spec) { networks.as_slice() } else { &[] };
        let needs =
            check_companion(&own, kind, field).and_then(|()| pod_needs(&mut own, networks, ratios));
        let needs = needs.and_then(|needs| normalise(&mut own, &mut warnings).map(|()| needs));
        needs
            .map(|needs| (Some(own), Some(Box::new(needs))))
            .map_err(|refusal| refusal.within(field))
    };
    let (master_spec, master) = companion(&submit.master_spec, "masterSpec")?;
    let (leader_spec, leader) = companion(&submit.leader_spec, "leaderSpec")?;

    let (workers_per_replica, min_replicas, max_replicas) =
        gangs::counts(&spec, kind, has_leader).map_err(in_spec)?;
    let mut needs = Needs {
        priority: priority_value(spec.priority_class()),
        preemptible: spec.preemptibility() == Preemptibility::Preemptible,
        pool_ids: Vec::new(),
        worker,
        master,
        leader,
        workers_per_replica,
        min_replicas,
        max_replicas,
        required_level: level(&spec.annotations, keys::REQUIRED_LEVEL)?,
        preferred_level: level(&spec.annotations, keys::PREFERRED_LEVEL)?,
    };
    check_size(Shape(&needs)).map_err(in_spec)?;
    let specs = [Some(&*spec), master_spec.as_deref(), leader_spec.as_deref()];
    gangs::require_network(&mut needs, specs).map_err(in_spec)?;
    if spec.served_ports().next().is_some() {
        // It takes what a probe takes: a way into the container's network.
        let first =
            [&mut needs.master, &mut needs.leader, &mut needs.worker].into_iter().flatten().next();
        let features = first
            .map(|pod| &mut pod.features)
            .filter(|own| own.iter().any(|own| own == features::CONTAINERS));
        features.into_iter().for_each(|own| own.push(features::CONTAINER_PROBES.into()));
    }
    warnings.sort();
    warnings.dedup();
    let submitted = WorkloadSubmitted {
        name: submit.name.clone(),
        kind: kind.into(),
        spec: Some(spec),
        master_spec,
        leader_spec,
        needs: Some(needs),
        source_kind: submit.source_kind.clone(),
        is_set,
        ..WorkloadSubmitted::default()
    };
    Ok((submitted, warnings))
}

fn fill_defaults(
    spec: &mut WorkloadSpec,
    (priority, category): (Priority, String),
    pools: &[String],
) -> Result<(), Refusal> {
    if check_word::<Priority>(spec.priority_class, "priorityClass")? == Priority::Unspecified {
        spec.set_priority_class(priority);
    }
    if spec.category.is_empty() {
        spec.category = category;
    }
    check_label("category", &spec.category).map_err(|refusal| refusal.within("category"))?;
    if check_word::<Preemptibility>(spec.preemptibility, "preemptibility")?
        == Preemptibility::Unspecified
    {
        let protected = priority_value(spec.priority_class()) >= LOWEST_PROTECTED_PRIORITY;
        spec.set_preemptibility(if protected {
            Preemptibility::NonPreemptible
        } else {
            Preemptibility::Preemptible
        });
    }
    if spec.node_pools.is_empty() {
        spec.node_pools = pools.to_vec();
    }
    check_count(
        spec.termination_grace_period_seconds() as usize,
        MAX_GRACE_SECONDS,
        "seconds of grace",
    )
    .map_err(|refusal| refusal.within("terminationGracePeriodSeconds"))?;
    check_count(spec.labels.len().max(spec.annotations.len()), MAX_NAMED, "labels or annotations")?;
    spec.labels
        .iter()
        .try_for_each(|label| check_label(&label.name, &label.value))
        .map_err(|r| r.within("labels"))?;
    spec.annotations
        .iter()
        .try_for_each(|note| check_label_key(&note.name))
        .map_err(|r| r.within("annotations"))
}

fn check_companion(own: &WorkloadSpec, kind: WorkloadKind, field: &str) -> Result<(), Refusal> {
    if kind != WorkloadKind::Distributed && (kind, field) != (WorkloadKind::Inference, "leaderSpec")
    {
        return Err(Refusal::invalid(
            "only the kind Distributed has one; change the kind, or remove it",
        ));
    }
    let stated = tree::of(own)?;
    if SPEC.iter().any(|field| !field.describes_pod && stated.get(field.name).is_some()) {
        return Err(Refusal::invalid(
            "it may set only what describes one pod, such as command, image and compute; move its other fields to `spec`",
        ));
    }
    Ok(())
}

fn check_size(shape: Shape<'_>) -> Result<(), Refusal> {
    let counts = || shape.counts(shape.0.max_replicas);
    let pods = counts().fold(0_u64, |sum, (_, count)| sum.saturating_add(count));
    check_count(pods as usize, PODS_PER_WORKLOAD as usize, "pods in one workload")
        .map_err(|r| r.within("numWorkers"))?;
    let gpus: u64 = counts().map(|(pod, count)| u64::from(pod.gpu_devices) * count).sum();
    check_count(gpus as usize, GPUS_PER_WORKLOAD as usize, "GPU devices in one workload")
}

fn level(annotations: &[NamedValue], name: &str) -> Result<String, Refusal> {
    let Some(found) = annotations.iter().rfind(|annotation| annotation.name == name) else {
        return Ok(String::new());
    };
    check_label_key(&found.value).map_err(|refusal| refusal.within("spec.annotations"))?;
    Ok(found.value.clone())
}
