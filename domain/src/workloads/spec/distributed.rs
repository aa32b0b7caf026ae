//! Checks the fields about pods that work together: their number, framework and network.

use allot_bus_schemas::{CleanPodPolicy, Framework, Needs, WorkloadKind, WorkloadSpec, features};

use super::fault::{Fault, incomplete, invalid};
use crate::{
    names::{check_count, check_word},
    role,
    within::Within,
    workloads::Shape,
};

/// The most pods in a gang (a group of pods that start together) where each pod is told the address
/// of every other. The total number of addresses sent grows with the square of the number of pods.
const MAX_PEERS: usize = 2_048;

const MAX_SLOTS_PER_WORKER: u32 = 1_024;

/// How many workers a workload has. A replica is the unit by which it grows and shrinks: one
/// worker, or a leader with all its workers.
pub(super) struct Size {
    pub workers_per_replica: u32,
    pub min_replicas: u32,
    pub max_replicas: u32,
}

pub(super) fn size(
    spec: &WorkloadSpec,
    kind: WorkloadKind,
    has_leader: bool,
) -> Result<Size, Fault> {
    if kind != WorkloadKind::Distributed && !has_leader {
        return Ok(Size { workers_per_replica: 1, min_replicas: 1, max_replicas: 1 });
    }
    const GIVE_WORKERS: &str = "give a number of workers, from 1";
    let workers = match (spec.num_workers, spec.min_replicas) {
        (Some(0), _) => return invalid("numWorkers", GIVE_WORKERS),
        (Some(workers), _) => workers,
        (None, Some(replicas)) if replicas > 0 && !has_leader => replicas,
        (None, _) => return incomplete("numWorkers", GIVE_WORKERS),
    };
    let workers_per_replica = if has_leader { workers } else { 1 };
    let replicas = if has_leader { 1 } else { workers };

    let min = spec.min_replicas.unwrap_or(replicas.min(spec.max_replicas.unwrap_or(replicas)));
    let max = spec.max_replicas.unwrap_or(replicas.max(min));
    if min == 0 || max < min {
        return invalid("minReplicas", format!("it is {min}; give a number from 1 to maxReplicas"));
    }
    let has_both_bounds = spec.min_replicas.is_some() && spec.max_replicas.is_some();
    if has_both_bounds && !has_leader && !(min..=max).contains(&replicas) {
        let remedy = "give a number from minReplicas to maxReplicas, or leave it out";
        return invalid("numWorkers", remedy);
    }
    Ok(Size { workers_per_replica, min_replicas: min, max_replicas: max })
}

/// Checks the framework's fields. `master` must already have the fields that it inherits.
pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    master: Option<&WorkloadSpec>,
) -> Result<(), Fault> {
    let framework: Framework = check_word(spec.distributed_framework, "distributedFramework")?;
    let clean_pod_policy: CleanPodPolicy = check_word(spec.clean_pod_policy, "cleanPodPolicy")?;
    if framework == Framework::Mpi {
        match clean_pod_policy {
            CleanPodPolicy::Unspecified => spec.set_clean_pod_policy(CleanPodPolicy::Running),
            CleanPodPolicy::None => {
                let problem = "MPI's workers never end by themselves; use Running";
                return invalid("cleanPodPolicy", problem);
            }
            _ => {}
        }
        // Workers that have the launcher's command do not run it. They wait for the launcher.
        if let Some(launcher) = master
            && spec.command.is_empty()
            && spec.image.is_empty()
        {
            spec.command.clone_from(&launcher.command);
            spec.args.clone_from(&launcher.args);
        }
    }
    if spec.slots_per_worker.is_some_and(|slots| !(1..=MAX_SLOTS_PER_WORKER).contains(&slots)) {
        return invalid("slotsPerWorker", format!("give from 1 to {MAX_SLOTS_PER_WORKER}"));
    }
    Ok(())
}

/// Gives the pods of a gang a network in common, unless they are all on their nodes' networks.
pub(super) fn require_shared_network(
    needs: &mut Needs,
    workers: &WorkloadSpec,
    master_and_leader: [Option<&WorkloadSpec>; 2],
) -> Result<(), Fault> {
    let specs: Vec<_> = master_and_leader.into_iter().flatten().chain([workers]).collect();
    let pods = Shape(needs).pods_with(needs.max_replicas);
    let some_are_isolated = specs.iter().any(|spec| has_isolated_network(spec));
    let has_attachments = needs.worker.as_ref().is_some_and(|pod| !pod.networks.is_empty());
    let needs_network = pods > 1 && (some_are_isolated || has_attachments);

    // A gang on the host's network may have additional networks (attachments) only if all its pods
    // are host processes.
    let is_cut_off = |spec: &&WorkloadSpec| {
        !has_isolated_network(spec) && (some_are_isolated || !spec.image.is_empty())
    };
    if needs_network && specs.iter().any(is_cut_off) {
        return incomplete(
            "security.hostNetwork",
            "its pods could not reach each other; put all of them on the host's network, or none",
        );
    }
    if needs_network || lists_all_peers(workers.distributed_framework()) {
        check_count(pods as usize, MAX_PEERS, "pods that each know the others")
            .within("numWorkers")?;
    }
    if needs_network {
        for pod in role::all_needs_mut(needs) {
            pod.features.push(features::GANG_NETWORK.into());
        }
    }
    Ok(())
}

/// Returns whether the pod is a container that is not on its node's network.
fn has_isolated_network(spec: &WorkloadSpec) -> bool {
    !spec.image.is_empty() && !super::security::uses_host_network(spec)
}

/// Returns whether the framework needs the address of every pod, and not just of the first.
pub(crate) fn lists_all_peers(framework: Framework) -> bool {
    matches!(framework, Framework::Tf | Framework::Mpi | Framework::Xgboost)
}
