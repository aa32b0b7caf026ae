//! Checks what a spec says of when a workload starts, runs again and goes, and which kinds may say what.

use std::collections::BTreeMap;

use allot_bus_schemas::{EntityType, Refusal, RestartPolicy, Word, WorkloadKind, WorkloadSpec};

use super::{Stage, needs::check_faults, serving, sweeps};
use crate::{
    ProjectId, State, WorkloadId,
    names::{check_count, check_name, check_word},
};

/// Each retry writes to the log. At the longest pause, this many last for more than three days.
const MAX_RETRIES: usize = 1_000;
const RETRIES_ON_FAILURE: u32 = 6;
const MAX_DEPENDENCIES: usize = 256;

/// Returns whether the workload is a set.
pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    kind: WorkloadKind,
    has_leader: bool,
) -> Result<bool, Refusal> {
    check_kind(spec, kind, has_leader)?;
    serving::normalise_exposed(spec)?;
    let has_replicas = kind == WorkloadKind::Inference && serving::normalise(spec, has_leader)?;
    let is_sweep = sweeps::normalise(spec)?;

    if check_word::<RestartPolicy>(spec.restart_policy, "restartPolicy")?
        == RestartPolicy::Unspecified
        && has_replicas
    {
        spec.set_restart_policy(RestartPolicy::Always);
    }
    spec.backoff_limit = spec.backoff_limit.or(match spec.restart_policy() {
        RestartPolicy::Unspecified | RestartPolicy::Never => Some(0),
        RestartPolicy::OnFailure => Some(RETRIES_ON_FAILURE),
        RestartPolicy::Always => None,
    });
    check_count(spec.backoff_limit() as usize, MAX_RETRIES, "retries")
        .map_err(|r| r.within("backoffLimit"))?;
    check_count(spec.after.len(), MAX_DEPENDENCIES, "dependencies")
        .and_then(|()| spec.after.iter().try_for_each(|name| check_name(name)))
        .map_err(|refusal| refusal.within("after"))?;

    let (is_set, has_fixed_port) =
        (has_replicas || is_sweep, spec.ports.iter().any(|port| port.external.is_some()));
    let faults = [
        (
            spec.time_limit_seconds == Some(0),
            "timeLimitSeconds",
            "give at least 1, or leave it out for no limit",
        ),
        (
            is_sweep && spec.restart_policy() == RestartPolicy::Always,
            "restartPolicy",
            "a sweep's runs must end; use OnFailure",
        ),
        (
            is_set && has_fixed_port,
            "ports",
            "several runs or replicas cannot share a fixed port; leave out `external`",
        ),
        (
            has_replicas && spec.terminate_after_preemption(),
            "terminateAfterPreemption",
            "a replica is always replaced; remove it",
        ),
    ];
    check_faults(&faults, &[]).map(|()| is_set)
}

fn check_kind(spec: &WorkloadSpec, kind: WorkloadKind, has_leader: bool) -> Result<(), Refusal> {
    use WorkloadKind::{Distributed, Inference, Training};
    let stated = [
        ("distributedFramework", spec.distributed_framework != 0, Distributed),
        (
            "numWorkers",
            spec.num_workers.is_some() && !(has_leader && kind == Inference),
            Distributed,
        ),
        ("minReplicas", spec.min_replicas.is_some(), Distributed),
        ("maxReplicas", spec.max_replicas.is_some(), Distributed),
        ("cleanPodPolicy", spec.clean_pod_policy != 0, Distributed),
        ("slotsPerWorker", spec.slots_per_worker.is_some(), Distributed),
        ("completions", spec.completions.is_some(), Training),
        ("parallelism", spec.parallelism.is_some(), Training),
        ("autoscaling", spec.autoscaling.is_some(), Inference),
        ("servingPort", spec.serving_port.is_some(), Inference),
        ("servingConfiguration", spec.serving_configuration.is_some(), Inference),
    ];
    stated.into_iter().find(|(_, stated, own)| *stated && *own != kind).map_or(
        Ok(()),
        |(field, _, own)| {
            Err(Refusal::invalid(format!(
                "it is for the kind {}; change the kind, or remove it",
                own.word()
            ))
            .within(field))
        },
    )
}

/// Its dependencies that have yet to complete. They exist before it does, so there can be no circle.
pub(super) fn awaited(
    state: &State,
    project: ProjectId,
    spec: &WorkloadSpec,
) -> Result<BTreeMap<String, u64>, Refusal> {
    let mut all = BTreeMap::new();
    for name in &spec.after {
        let id = state.names.get(EntityType::Workload, project.0, name).ok_or_else(|| {
            Refusal::not_found(format!("its project has no workload {name}; submit that first"))
                .within("spec.after")
        })?;
        if state.workload(WorkloadId(id))?.stage != Stage::Completed {
            all.insert(name.clone(), id);
        }
    }
    Ok(all)
}
