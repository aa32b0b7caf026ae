//! Gangs, which are groups of pods that start and work together: which network the pods share, and
//! what each is told of the others.

use allot_bus_schemas::{
    Framework, Gang, GangNetwork, Needs, PodNeeds, WorkloadKind, WorkloadSpec, WorkloadSubmitted,
    features,
};
use sha2::{Digest, Sha256};

use super::{Pod, Role, Workload, spec::lists_all_peers};
use crate::{State, role};

/// Moves a new gang from an overlay network to its nodes' own network, if every node of its pools
/// offers that. RoCE works only on a node's own interfaces.
pub(super) fn prefer_host_network(state: &State, submitted: &mut WorkloadSubmitted) {
    // On a node's network, a port that the gateway serves would be open to all who reach the node.
    if submitted.spec.as_ref().is_some_and(|spec| spec.served_ports().next().is_some()) {
        return;
    }
    let Some(needs) = &mut submitted.needs else { return };
    if network_of(needs) != GangNetwork::Overlay
        || !all_nodes_offer_host_network(state, &needs.pool_ids)
        || role::all_needs_mut(needs).any(|pod| needs_own_network(pod))
    {
        return;
    }
    for feature in role::all_needs_mut(needs).flat_map(|pod| &mut pod.features) {
        if feature == features::GANG_NETWORK {
            *feature = features::GANG_HOST_NETWORK.into();
        }
    }
}

fn all_nodes_offer_host_network(state: &State, pool_ids: &[u64]) -> bool {
    let mut nodes = state.nodes.values().filter(|node| pool_ids.contains(&node.pool.0)).peekable();
    nodes.peek().is_some() && nodes.all(|node| node.has_feature(features::GANG_HOST_NETWORK))
}

/// Additional networks and published ports both need a network namespace of the pod's own.
fn needs_own_network(pod: &PodNeeds) -> bool {
    let publishes_ports = pod.features.iter().any(|feature| feature == features::CONTAINER_PORTS);
    publishes_ports || !pod.networks.is_empty()
}

/// A gang's network is recorded as a node feature that its pods need.
fn network_of(needs: &Needs) -> GangNetwork {
    let Some(worker) = &needs.worker else { return GangNetwork::default() };
    for feature in &worker.features {
        match feature.as_str() {
            features::GANG_NETWORK => return GangNetwork::Overlay,
            features::GANG_HOST_NETWORK => return GangNetwork::Host,
            _ => {}
        }
    }
    GangNetwork::default()
}

impl Workload {
    /// Returns whether the workload's pods share an overlay network.
    pub fn has_overlay(&self) -> bool {
        network_of(self.shape().0) == GangNetwork::Overlay
    }
}

/// Describes a pod's gang to its agent, or returns `None` if the pod works alone. In a workload
/// with leaders and no master, each replica is a gang of its own.
pub fn gang_of(state: &State, workload: &Workload, pod: &Pod) -> Option<Gang> {
    let spec = workload.spec();
    let shape = workload.shape();
    let needs = shape.0;
    if workload.submitted.kind() != WorkloadKind::Distributed && needs.leader.is_none() {
        return None;
    }
    let (min_pods, max_pods) = match shape.replica_of(pod.index) {
        Some(replica) if needs.leader.is_some() && needs.master.is_none() => {
            (shape.pods_of(replica), shape.pods_of(replica))
        }
        _ => (shape.minimum(), 0..shape.pods_with(needs.max_replicas)),
    };
    let first = max_pods.start;
    let framework = spec.distributed_framework();
    let network = network_of(needs);

    // Most frameworks need only the address of the first pod, to which the others connect.
    let needs_every_address = network == GangNetwork::Overlay || lists_all_peers(framework);
    let peers = if needs_every_address { max_pods.clone() } else { first..first + 1 };
    let with_address = |index| {
        let node = state.nodes.get(&workload.pod(index)?.node)?;
        Some((index, node.inventory.address.clone()))
    };
    Some(Gang {
        framework: framework.into(),
        first,
        least_pods: min_pods.len() as u32,
        most_pods: max_pods.len() as u32,
        has_head: shape.role(first) != Role::Worker,
        slots: spec.slots_per_worker.unwrap_or(shape.needs_of(Role::Worker).gpu_devices.max(1)),
        seed: seed_of(workload),
        network: network.into(),
        nodes: peers.filter_map(with_address).collect(),
        only_waits: framework == Framework::Mpi && pod.index > 0 && !workers_have_program(workload),
    })
}

/// Returns a 24-bit number that all pods of an attempt share, and that changes with each attempt.
fn seed_of(workload: &Workload) -> u32 {
    let attempt = format!("{} {} {}", workload.id().0, workload.placed_at, workload.retries);
    let hash = Sha256::digest(attempt);
    u32::from_be_bytes([0, hash[0], hash[1], hash[2]])
}

/// Returns whether MPI's workers run a program of their own, instead of just waiting for the
/// launcher. `sshd` does not count as such a program, because the launcher starts processes in the
/// workers through a program that Allot provides, and not through SSH.
fn workers_have_program(workload: &Workload) -> bool {
    let command_line = |spec: &WorkloadSpec| [spec.command.clone(), spec.args.clone()].concat();
    let Some(launcher) = &workload.submitted.master_spec else { return false };
    let workers_line = command_line(workload.spec());
    let Some(program) = workers_line.first() else { return false };
    workers_line != command_line(launcher) && program.rsplit('/').next() != Some("sshd")
}
