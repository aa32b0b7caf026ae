//! Checks a submission as a whole, fills in its defaults, and works out what it needs.

use allot_bus_schemas::{
    ErrorCode, Framework, NamedValue, Needs, Preemptibility, Priority, Refusal, SubmitWorkload, WorkloadKind,
    WorkloadSpec, WorkloadSubmitted, keys,
    limits::{GPUS_PER_WORKLOAD, PODS_PER_WORKLOAD},
};

use super::{Shape, container::normalise, networks::networks, pod_needs::pod_needs};
use crate::{
    ClusterId, ProjectId, State, WorkloadId,
    names::{check_count, check_label, check_label_key, check_name, check_word},
    organization::{find_pools, priority_value},
};

const DEFAULT_GRACE_SECONDS: u32 = 30;

/// Whoever has a right to the GPUs waits this long for them.
const LONGEST_GRACE_SECONDS: u32 = 300;

/// Each retry writes to the log, and a program that fails at once retries at once.
const MOST_RETRIES: usize = 1_000;

const LOWEST_PROTECTED_PRIORITY: u32 = 100;

pub(super) fn resolve(
    state: &State,
    cluster: ClusterId,
    id: WorkloadId,
    project: ProjectId,
    submit: &SubmitWorkload,
    default_pools: Vec<String>,
) -> Result<WorkloadSubmitted, Refusal> {
    let mut submitted = WorkloadSubmitted { id: id.0, project_id: project.0, ..read(submit, default_pools)? };
    if let Some((needs, spec)) = submitted.needs.as_mut().zip(submitted.spec.as_ref()) {
        needs.pool_ids = find_pools(state, cluster, &spec.node_pools).map_err(|r| r.within("spec.nodePools"))?;
    }
    Ok(submitted)
}

/// All of the event but its ids.
pub(crate) fn read(submit: &SubmitWorkload, default_pools: Vec<String>) -> Result<WorkloadSubmitted, Refusal> {
    check_name(&submit.name)?;
    let kind = match check_word(submit.kind, "kind")? {
        WorkloadKind::Unspecified => WorkloadKind::Training,
        kind => kind,
    };
    let mut spec = submit.spec.clone().unwrap_or_default();
    let in_spec = |refusal: Refusal| refusal.within("spec");
    fill_defaults(&mut spec, kind, default_pools).map_err(in_spec)?;
    normalise(&mut spec).map_err(in_spec)?;
    let master_spec = companion(submit.master_spec.as_ref(), &spec, kind, "masterSpec")?;
    let leader_spec = companion(submit.leader_spec.as_ref(), &spec, kind, "leaderSpec")?;
    let networks = networks(&spec).map_err(in_spec)?;
    let has_nics = |spec: &WorkloadSpec| spec.compute.as_ref().is_some_and(|own| !own.extended_resources.is_empty());
    let pod = |own: &Option<WorkloadSpec>, field| {
        // A master that goes without the workers' NICs goes without their networks.
        let needs = |own| pod_needs(own, if has_nics(own) || !has_nics(&spec) { &networks } else { &[] });
        own.as_ref().map(needs).transpose().map_err(|refusal| refusal.within(field))
    };

    let (workers_per_replica, min_replicas, max_replicas) =
        gang(&spec, kind, leader_spec.is_some()).map_err(in_spec)?;
    let needs = Needs {
        priority: priority_value(spec.priority_class()),
        preemptible: spec.preemptibility() == Preemptibility::Preemptible,
        pool_ids: Vec::new(),
        worker: Some(pod_needs(&spec, &networks).map_err(in_spec)?),
        master: pod(&master_spec, "masterSpec")?,
        leader: pod(&leader_spec, "leaderSpec")?,
        workers_per_replica,
        min_replicas,
        max_replicas,
        required_level: level(&spec.annotations, keys::REQUIRED_LEVEL)?,
        preferred_level: level(&spec.annotations, keys::PREFERRED_LEVEL)?,
    };
    check_size(Shape(&needs)).map_err(in_spec)?;
    Ok(WorkloadSubmitted {
        name: submit.name.clone(),
        kind: kind.into(),
        spec: Some(spec),
        master_spec,
        leader_spec,
        needs: Some(needs),
        ..WorkloadSubmitted::default()
    })
}

fn fill_defaults(spec: &mut WorkloadSpec, kind: WorkloadKind, default_pools: Vec<String>) -> Result<(), Refusal> {
    if check_word::<Priority>(spec.priority_class, "priorityClass")? == Priority::Unspecified {
        spec.set_priority_class(match kind {
            WorkloadKind::Workspace => Priority::High,
            WorkloadKind::Inference => Priority::VeryHigh,
            WorkloadKind::Training | WorkloadKind::Distributed | WorkloadKind::Unspecified => Priority::Low,
        });
    }
    if check_word::<Preemptibility>(spec.preemptibility, "preemptibility")? == Preemptibility::Unspecified {
        let protected = priority_value(spec.priority_class()) >= LOWEST_PROTECTED_PRIORITY;
        spec.set_preemptibility(if protected { Preemptibility::NonPreemptible } else { Preemptibility::Preemptible });
    }
    if spec.node_pools.is_empty() {
        spec.node_pools = default_pools;
    }
    check_count(*spec.backoff_limit.get_or_insert(0) as usize, MOST_RETRIES, "retries")
        .map_err(|refusal| refusal.within("backoffLimit"))?;
    if *spec.termination_grace_period_seconds.get_or_insert(DEFAULT_GRACE_SECONDS) > LONGEST_GRACE_SECONDS {
        let refusal = Refusal::new(ErrorCode::Policy, format!("it is too long; give at most {LONGEST_GRACE_SECONDS}"));
        return Err(refusal.within("terminationGracePeriodSeconds"));
    }
    spec.labels.iter().try_for_each(|label| check_label(&label.name, &label.value)).map_err(|r| r.within("labels"))?;
    spec.annotations.iter().try_for_each(|note| check_label_key(&note.name)).map_err(|r| r.within("annotations"))
}

/// A master's or leader's spec. It runs the workers' program, as they do, unless it says otherwise. Its resources,
/// ports and probes are its own.
fn companion(
    own: Option<&WorkloadSpec>,
    workers: &WorkloadSpec,
    kind: WorkloadKind,
    field: &str,
) -> Result<Option<WorkloadSpec>, Refusal> {
    let Some(own) = own else { return Ok(None) };
    if kind != WorkloadKind::Distributed {
        return Err(Refusal::invalid("only the kind Distributed has one; change the kind, or remove it").within(field));
    }
    let mut pod = WorkloadSpec {
        command: own.command.clone(),
        args: own.args.clone(),
        image: own.image.clone(),
        working_dir: own.working_dir.clone(),
        compute: own.compute.clone(),
        node_affinity_required: own.node_affinity_required.clone(),
        node_type: own.node_type.clone(),
        tolerations: own.tolerations.clone(),
        image_pull_policy: own.image_pull_policy,
        security: own.security.clone(),
        storage: own.storage.clone(),
        ports: own.ports.clone(),
        probes: own.probes.clone(),
        create_home_dir: own.create_home_dir,
        ..WorkloadSpec::default()
    };
    if pod != *own {
        return Err(Refusal::invalid(
            "it may set only what describes one pod, such as command, image and compute; move its other fields to `spec`",
        )
        .within(field));
    }
    if pod.command.is_empty() && pod.image.is_empty() {
        pod.command.clone_from(&workers.command);
        if pod.args.is_empty() {
            pod.args.clone_from(&workers.args);
        }
    }
    if pod.image.is_empty() && pod.image_pull_policy == 0 {
        pod.image_pull_policy = workers.image_pull_policy;
    }
    pod.security = pod.security.or_else(|| workers.security.clone());
    pod.storage = pod.storage.or_else(|| workers.storage.clone());
    pod.create_home_dir |= workers.create_home_dir;
    for (own, workers) in [(&mut pod.image, &workers.image), (&mut pod.working_dir, &workers.working_dir)] {
        if own.is_empty() {
            own.clone_from(workers);
        }
    }
    normalise(&mut pod).map_err(|refusal| refusal.within(field))?;
    Ok(Some(pod))
}

/// The workers in a replica, and the least and the most replicas.
fn gang(spec: &WorkloadSpec, kind: WorkloadKind, nested: bool) -> Result<(u32, u32, u32), Refusal> {
    let framework = check_word::<Framework>(spec.distributed_framework, "distributedFramework")?;
    if kind != WorkloadKind::Distributed {
        let stated = [
            ("distributedFramework", framework != Framework::Unspecified),
            ("numWorkers", spec.num_workers.is_some()),
            ("minReplicas", spec.min_replicas.is_some()),
            ("maxReplicas", spec.max_replicas.is_some()),
        ];
        return match stated.into_iter().find(|(_, stated)| *stated) {
            Some((field, _)) => {
                Err(Refusal::invalid("it is for the kind Distributed; change the kind, or remove it").within(field))
            }
            None => Ok((1, 1, 1)),
        };
    }
    let workers = spec.num_workers.or(spec.min_replicas.filter(|_| !nested)).filter(|workers| *workers > 0);
    let workers = workers.ok_or_else(|| Refusal::invalid("give a number of workers, from 1").within("numWorkers"))?;
    let (workers_per_replica, replicas) = if nested { (workers, 1) } else { (1, workers) };
    let least = spec.min_replicas.unwrap_or(replicas.min(spec.max_replicas.unwrap_or(replicas)));
    let most = spec.max_replicas.unwrap_or(replicas.max(least));
    if least == 0 || most < least {
        return Err(
            Refusal::invalid(format!("it is {least}; give a number from 1 to maxReplicas")).within("minReplicas")
        );
    }
    Ok((workers_per_replica, least, most))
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
    let Some(found) = annotations.iter().rfind(|annotation| annotation.name == name) else { return Ok(String::new()) };
    check_label_key(&found.value).map_err(|refusal| refusal.within("spec.annotations"))?;
    Ok(found.value.clone())
}
