//! The pods that work together: how many a spec asks for, and what each is told of the others.

use allot_bus_schemas::{
    CleanPodPolicy, Framework, Gang, GangNetwork, Needs, Refusal, WorkloadKind, WorkloadSpec,
    WorkloadSubmitted, features,
};
use sha2::{Digest, Sha256};

use super::{
    Pod, Role, Shape, Workload,
    needs::{check_faults, incomplete},
};
use crate::{
    State,
    names::{check_count, check_word},
};

/// Where each pod is told of every other, that grows with the square of this.
const MAX_ACQUAINTED: usize = 2_048;
const MAX_SLOTS: u32 = 1_024;

/// The workers in a replica, and the least and the most replicas.
pub(super) fn counts(
    spec: &WorkloadSpec,
    kind: WorkloadKind,
    nested: bool,
) -> Result<(u32, u32, u32), Refusal> {
    if kind != WorkloadKind::Distributed && !nested {
        return Ok((1, 1, 1));
    }
    let workers =
        spec.num_workers.or(spec.min_replicas.filter(|_| !nested)).filter(|workers| *workers > 0);
    let workers = workers.ok_or_else(|| {
        let refuse = if spec.num_workers.is_some() { Refusal::invalid } else { incomplete };
        refuse("give a number of workers, from 1").within("numWorkers")
    })?;
    let (workers_per_replica, replicas) = if nested { (workers, 1) } else { (1, workers) };
    let least = spec.min_replicas.unwrap_or(replicas.min(spec.max_replicas.unwrap_or(replicas)));
    let most = spec.max_replicas.unwrap_or(replicas.max(least));
    if least == 0 || most < least {
        return Err(Refusal::invalid(format!(
            "it is {least}; give a number from 1 to maxReplicas"
        ))
        .within("minReplicas"));
    }
    if !(least..=most).contains(&replicas)
        && !nested
        && spec.min_replicas.is_some()
        && spec.max_replicas.is_some()
    {
        return Err(Refusal::invalid(
            "give a number from minReplicas to maxReplicas, or leave it out",
        )
        .within("numWorkers"));
    }
    Ok((workers_per_replica, least, most))
}

/// `master` has had what it inherits.
pub(super) fn normalise(
    spec: &mut WorkloadSpec,
    master: Option<&WorkloadSpec>,
) -> Result<(), Refusal> {
    let is_mpi = check_word::<Framework>(spec.distributed_framework, "distributedFramework")?
        == Framework::Mpi;
    if check_word::<CleanPodPolicy>(spec.clean_pod_policy, "cleanPodPolicy")?
        == CleanPodPolicy::Unspecified
        && is_mpi
    {
        spec.set_clean_pod_policy(CleanPodPolicy::Running);
    }
    if let Some(launcher) =
        master.filter(|_| is_mpi && spec.command.is_empty() && spec.image.is_empty())
    {
        (spec.command, spec.args) = (launcher.command.clone(), launcher.args.clone());
    }
    let faults = [
        (
            is_mpi && spec.clean_pod_policy() == CleanPodPolicy::None,
            "cleanPodPolicy",
            "MPI's workers never end by themselves; use Running",
        ),
        (
            spec.slots_per_worker.is_some_and(|slots| !(1..=MAX_SLOTS).contains(&slots)),
            "slotsPerWorker",
            "give from 1 to 1024",
        ),
    ];
    check_faults(&faults, &[])
}

/// Pods that are not on their nodes' networks need one in common.
pub(super) fn require_network(
    needs: &mut Needs,
    specs: [Option<&WorkloadSpec>; 3],
) -> Result<(), Refusal> {
    let pods = Shape(needs).pods_with(needs.max_replicas);
    let is_apart = |spec: &&WorkloadSpec| {
        !spec.image.is_empty() && !spec.security.as_ref().is_some_and(|own| own.host_network())
    };
    let has_networks = needs.worker.as_ref().is_some_and(|pod| !pod.networks.is_empty());
    let (apart, on_nodes): (Vec<_>, Vec<_>) = specs.into_iter().flatten().partition(is_apart);
    let has_own = pods > 1 && (has_networks || !apart.is_empty());
    if has_own && on_nodes.iter().any(|spec| !spec.image.is_empty() || !apart.is_empty()) {
        let problem =
            "its pods could not reach each other; put all of them on the host's network, or none";
        return Err(incomplete(problem).within("security.hostNetwork"));
    }
    if has_own || specs[0].is_some_and(|spec| lists_peers(spec.distributed_framework())) {
        check_count(pods as usize, MAX_ACQUAINTED, "pods that each know the others")
            .map_err(|r| r.within("numWorkers"))?;
    }
    for pod in [&mut needs.worker, &mut needs.master, &mut needs.leader]
        .into_iter()
        .flatten()
        .filter(|_| has_own)
    {
        pod.features.push(features::GANG_NETWORK.into());
    }
    Ok(())
}

/// RoCE works only on a node's own interfaces. So where every node of its pools offers that, a gang takes it.
pub(super) fn prefer_host_network(state: &State, submitted: &mut WorkloadSubmitted) {
    let Some(needs) =
        submitted.needs.as_mut().filter(|needs| network_of(needs) == GangNetwork::Overlay)
    else {
        return;
    };
    let mut nodes =
        state.nodes.values().filter(|node| needs.pool_ids.contains(&node.pool.0)).peekable();
    let is_offered =
        nodes.peek().is_some() && nodes.all(|node| node.has_feature(features::GANG_HOST_NETWORK));
    let mut pods: Vec<_> =
        [&mut needs.worker, &mut needs.master, &mut needs.leader].into_iter().flatten().collect();
    let is_plain =
        |features: &[String]| features.iter().all(|own| own != features::CONTAINER_PORTS);
    // Ports that it serves would be open to all who can reach the node.
    let serves = submitted.spec.as_ref().is_some_and(|spec| spec.served_ports().next().is_some());
    if is_offered
        && !serves
        && pods.iter().all(|pod| pod.networks.is_empty() && is_plain(&pod.features))
    {
        for feature in pods
            .iter_mut()
            .flat_map(|pod| &mut pod.features)
            .filter(|own| *own == features::GANG_NETWORK)
        {
            *feature = features::GANG_HOST_NETWORK.into();
        }
    }
}

fn network_of(needs: &Needs) -> GangNetwork {
    let of = |feature: &String| match feature.as_str() {
        features::GANG_NETWORK => Some(GangNetwork::Overlay),
        features::GANG_HOST_NETWORK => Some(GangNetwork::Host),
        _ => None,
    };
    needs.worker.iter().flat_map(|pod| &pod.features).find_map(of).unwrap_or_default()
}

fn lists_peers(framework: Framework) -> bool {
    matches!(framework, Framework::Tf | Framework::Mpi | Framework::Xgboost)
}

impl Workload {
    /// Its pods must hear of those that it grows by.
    pub fn has_overlay(&self) -> bool {
        network_of(self.shape().0) == GangNetwork::Overlay
    }
}

/// Each replica that has a leader is a gang of its own.
pub fn gang_of(state: &State, workload: &Workload, pod: &Pod) -> Option<Gang> {
    let (spec, shape, network) =
        (workload.spec(), workload.shape(), network_of(workload.shape().0));
    let is_led = shape.0.leader.is_some();
    if workload.submitted.kind() != WorkloadKind::Distributed && !is_led {
        return None;
    }
    let (least, most) =
        match shape.replica_of(pod.index).filter(|_| is_led && shape.0.master.is_none()) {
            Some(replica) => (shape.pods_of(replica), shape.pods_of(replica)),
            None => (shape.minimum(), 0..shape.pods_with(shape.0.max_replicas)),
        };
    let framework = spec.distributed_framework();
    let known = if network == GangNetwork::Overlay || lists_peers(framework) {
        most.clone()
    } else {
        most.start..most.start + 1
    };
    let address = |index| {
        Some((index, state.nodes.get(&workload.pod(index)?.node)?.inventory.address.clone()))
    };
    let seed =
        Sha256::digest(format!("{} {} {}", workload.id().0, workload.placed_at, workload.retries));
    Some(Gang {
        framework: framework.into(),
        first: most.start,
        least_pods: least.len() as u32,
        most_pods: most.len() as u32,
        has_head: shape.role(most.start) != Role::Worker,
        slots: spec.slots_per_worker.unwrap_or(shape.needs_of(Role::Worker).gpu_devices.max(1)),
        seed: u32::from_be_bytes([0, seed[0], seed[1], seed[2]]),
        network: network.into(),
        nodes: known.filter_map(address).collect(),
        only_waits: framework == Framework::Mpi && pod.index > 0 && !has_own_program(workload),
    })
}

/// A worker's `sshd` is no program of its own: the launcher has another way in.
fn has_own_program(workload: &Workload) -> bool {
    let words = |spec: &WorkloadSpec| [spec.command.clone(), spec.args.clone()].concat();
    let own = words(workload.spec());
    let is_launchers =
        workload.submitted.master_spec.as_ref().is_none_or(|master| words(master) == own);
    !(is_launchers || own.first().is_none_or(|program| program.rsplit('/').next() == Some("sshd")))
}
