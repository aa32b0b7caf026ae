//! Checks the fields that say when and how often a workload runs, and which kinds of workload may
//! have which fields.

use allot_bus_schemas::{RestartPolicy, Word, WorkloadKind, WorkloadSpec, limits::MIB};
use prost::Message;

use super::{
    fault::{Fault, invalid},
    serving,
};
use crate::{
    names::{check_count, check_name, check_word},
    within::Within,
};

/// Bounds a workload's retries, because every retry adds events to the log. At the longest pause
/// between retries, a workload reaches this bound after more than three days.
const MAX_RETRIES: usize = 1_000;

/// The default number of retries under the restart policy `OnFailure`, as for a Kubernetes Job.
const DEFAULT_RETRIES: u32 = 6;

const MAX_DEPENDENCIES: usize = 256;
const MAX_RUNS: usize = 10_000;
const MAX_PARALLEL_RUNS: usize = 1_000;

/// Each run of a sweep has a copy of the spec in memory, so a large spec is allowed fewer runs.
const MAX_BYTES_OF_ALL_RUNS: usize = 64 * MIB;

/// Checks these fields and fills in their defaults. Returns whether the workload is a set: a sweep
/// (many runs of one command), or an inference workload with replicas.
pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    kind: WorkloadKind,
    has_leader: bool,
) -> Result<bool, Fault> {
    check_fields_fit_kind(spec, kind, has_leader)?;
    serving::normalise_exposed_urls(spec).within("exposedUrls")?;
    let has_replicas = kind == WorkloadKind::Inference && serving::has_replicas(spec, has_leader);
    if has_replicas {
        serving::normalise(spec)?;
    }
    let is_sweep = spec.completions.is_some() || spec.parallelism.is_some();
    if is_sweep {
        normalise_sweep(spec)?;
    }
    let is_set = has_replicas || is_sweep;

    let restart_policy: RestartPolicy = check_word(spec.restart_policy, "restartPolicy")?;
    if has_replicas && restart_policy == RestartPolicy::Unspecified {
        spec.set_restart_policy(RestartPolicy::Always);
    }
    if spec.backoff_limit.is_none() {
        spec.backoff_limit = match spec.restart_policy() {
            RestartPolicy::Unspecified | RestartPolicy::Never => Some(0),
            RestartPolicy::OnFailure => Some(DEFAULT_RETRIES),
            RestartPolicy::Always => None,
        };
    }
    check_count(spec.backoff_limit() as usize, MAX_RETRIES, "retries").within("backoffLimit")?;
    check_count(spec.after.len(), MAX_DEPENDENCIES, "dependencies").within("after")?;
    for name in &spec.after {
        check_name(name).within("after")?;
    }

    if spec.time_limit_seconds == Some(0) {
        return invalid("timeLimitSeconds", "give at least 1, or leave it out for no limit");
    }
    if is_sweep && spec.restart_policy() == RestartPolicy::Always {
        return invalid("restartPolicy", "a sweep's runs must end; use OnFailure");
    }
    if is_set && spec.ports.iter().any(|port| port.external.is_some()) {
        let problem = "several runs or replicas cannot share a fixed port; leave out `external`";
        return invalid("ports", problem);
    }
    if has_replicas && spec.terminate_after_preemption() {
        return invalid("terminateAfterPreemption", "a replica is always replaced; remove it");
    }
    Ok(is_set)
}

fn normalise_sweep(spec: &mut WorkloadSpec) -> Result<(), Fault> {
    let parallelism = *spec.parallelism.get_or_insert(1);
    let runs = *spec.completions.get_or_insert(parallelism);
    if parallelism == 0 {
        return invalid("parallelism", "give a number from 1");
    }
    if runs == 0 {
        return invalid("completions", "give a number from 1");
    }
    check_count(parallelism as usize, MAX_PARALLEL_RUNS, "runs at once").within("parallelism")?;
    let max_runs = MAX_RUNS.min(MAX_BYTES_OF_ALL_RUNS / spec.encoded_len());
    check_count(runs as usize, max_runs, "runs of a spec of this size").within("completions")?;
    Ok(())
}

fn check_fields_fit_kind(
    spec: &WorkloadSpec,
    kind: WorkloadKind,
    has_leader: bool,
) -> Result<(), Fault> {
    use WorkloadKind::{Distributed, Inference, Training};
    let only_for = |owner: WorkloadKind, field: &str, is_specified: bool| {
        if !is_specified || kind == owner {
            return Ok(());
        }
        invalid(
            field,
            format!("it is for the kind {}; change the kind, or remove it", owner.word()),
        )
    };
    only_for(Distributed, "distributedFramework", spec.distributed_framework != 0)?;
    // An inference workload with a leader uses `numWorkers` for the workers of each replica.
    if !(kind == Inference && has_leader) {
        only_for(Distributed, "numWorkers", spec.num_workers.is_some())?;
    }
    only_for(Distributed, "minReplicas", spec.min_replicas.is_some())?;
    only_for(Distributed, "maxReplicas", spec.max_replicas.is_some())?;
    only_for(Distributed, "cleanPodPolicy", spec.clean_pod_policy != 0)?;
    only_for(Distributed, "slotsPerWorker", spec.slots_per_worker.is_some())?;
    only_for(Training, "completions", spec.completions.is_some())?;
    only_for(Training, "parallelism", spec.parallelism.is_some())?;
    only_for(Inference, "autoscaling", spec.autoscaling.is_some())?;
    only_for(Inference, "servingPort", spec.serving_port.is_some())?;
    only_for(Inference, "servingConfiguration", spec.serving_configuration.is_some())
}
