//! What each node's agent should be doing, and how that changes from one commit to the next.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{Assignment, Placements, PodNeeds, PodRun, limits::UNIT_BYTES};
use allot_domain::{
    NodeId, State,
    heartbeats::generation,
    organization::PoolRules,
    workloads::{
        Pod, Stage, Workload, gang_of, gpu_share, is_fraction, limits, request_timeout_seconds,
    },
};
use prost::Message;

/// Whoever is to have the replica's place waits this long at most, and then for its grace period.
const MAX_DRAIN_SECONDS: u32 = 300;

pub fn assignment(state: &State, workload: &Workload, pod: &Pod) -> Assignment {
    let mut spec = workload.spec_of(pod.index).cloned().unwrap_or_default();
    // The agent has no use for these, and they may be large.
    (spec.annotations, spec.labels, spec.node_affinity_required) = Default::default();
    // A fixed port is for the first pod of its role.
    if (0..pod.index).any(|other| workload.shape().role(other) == workload.shape().role(pod.index))
    {
        spec.ports.iter_mut().for_each(|port| port.external = None);
    }
    let (needs, node) = (workload.shape().pod(pod.index), state.nodes.get(&pod.node));
    let pool = workload.pool.and_then(|pool| state.pools.get(&pool)?.settings.as_ref());
    let rules = pool.and_then(|settings| PoolRules::read(settings).ok());
    let share = |(number, uuid): (&u32, &Arc<str>)| {
        let memory = node.and_then(|node| node.gpu(*number)).map_or(0, |gpu| gpu.memory_bytes);
        gpu_share(
            &spec,
            needs,
            uuid,
            memory.saturating_sub(
                rules.as_ref().map_or(0, |rules| rules.kept_for_swap().reserved_gpu_bytes),
            ),
        )
    };
    let is_first = pod.index == 0;
    let set = workload.member_of.and_then(|own| state.workloads.get(&own.set));
    let is_retired =
        workload.stage == Stage::Deleting && set.is_some_and(|set| set.stage == Stage::Supervising);
    Assignment {
        pod_number: workload.pod_number(pod.index),
        member_number: workload.member_of.map(|own| own.number),
        served_ports: workload.spec().served_ports().filter(|_| is_first).collect(),
        awaits_port: is_first && workload.spec().serving_port.is_some(),
        drain_seconds: if is_retired {
            request_timeout_seconds(workload.spec()).min(MAX_DRAIN_SECONDS)
        } else {
            0
        },
        gang: gang_of(state, workload, pod),
        run: Some(workload.run_of(pod)),
        workload: workload.name().to_owned(),
        project: state.project_name(workload.project()).to_owned(),
        gpus: pod.gpus.iter().zip(&pod.gpu_uuids).map(share).collect(),
        sharing: rules.as_ref().and_then(|rules| rules.sharing).filter(|_| is_fraction(needs)),
        priority: workload.shape().0.priority,
        needs: Some(PodNeeds { affinity: Vec::new(), tolerations: Vec::new(), ..needs.clone() }),
        limits: Some(limits(&spec)),
        user: Some(workload.user_of(pod)),
        volumes: (workload.submitted.references.iter())
            .filter_map(|own| Some((own.name.clone(), own.volume.clone()?)))
            .collect(),
        idle_gpu_limit_seconds: workload.submitted.idle_gpu_limit_seconds,
        spec: Some(Box::new(spec)),
        allowed: workload.submitted.allowed.clone(),
        numa_aware: pool.is_some_and(|settings| settings.numa_aware),
        imex_channel: pod.imex_channel,
        grace_seconds: workload
            .submitted
            .spec
            .as_ref()
            .map_or(0, |spec| spec.termination_grace_period_seconds()),
        stop: pod.stopping,
        started: pod.started,
        node: pod.node_name.to_string(),
        placed_at: pod.placed_at,
        files: workload.files_of(state, pod),
        creator: workload.creator_name.to_string(),
        creator_uid: workload.submitted.user.as_ref().map_or(0, |user| user.uid()),
        trace_parent: state.trace_parent(workload).unwrap_or_default().to_owned(),
    }
}

/// The login of the node's agent, and the placement event to send it.
pub fn change<'a>(before: &State, after: &'a State, id: NodeId) -> Option<(&'a str, Placements)> {
    let node = after.nodes.get(&id)?;
    let earlier = before.nodes.get(&id);
    let pods = earlier.into_iter().flat_map(|node| before.pods_on(node));
    // An assignment changes only when the pod is to stop, or its gang has grown.
    let version = |workload: &Workload, pod: &Pod| {
        (pod.stopping, workload.has_overlay().then_some(workload.last_attempt))
    };
    let mut known: BTreeMap<PodRun, _> =
        pods.map(|(workload, pod)| (workload.run_of(pod), version(workload, pod))).collect();

    let mut placements =
        Placements { generation: Some(generation(after, node)), ..Placements::default() };
    let (mut changed, mut bytes) = (Vec::new(), 0);
    for (workload, pod) in after.pods_on(node) {
        if known.remove(&workload.run_of(pod)) != Some(version(workload, pod)) {
            let assignment = assignment(after, workload, pod);
            bytes += assignment.encoded_len();
            if bytes > UNIT_BYTES {
                return Some((&node.login, placements));
            }
            changed.push(assignment);
        }
    }
    placements.previous_number = Some(earlier.map_or(0, |node| node.generation));
    placements.changed = changed;
    placements.removed = known.into_keys().collect();
    Some((&node.login, placements))
}
