//! The placement feed, which tells each node's agent what pods it should run.
//!
//! An [`Assignment`] has all that an agent needs to run one pod. After each commit, [`change`]
//! finds the assignments of a node that were added, changed or removed. The message has the node's
//! generation, which identifies its set of pods, both before and after the commit, so an agent can
//! tell that it has missed a message. The agent then asks for all of its assignments, which makes
//! it safe to lose or repeat a message.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Assignment, Placements, PodNeeds, PodRun, WorkloadSpec, limits::UNIT_BYTES,
};
use allot_domain::{
    NodeId, State,
    heartbeats::generation,
    organization::PoolRules,
    workloads::{
        Pod, Stage, Workload, gang_of, gpu_share, is_fraction, limits, request_timeout_seconds,
    },
};
use prost::Message;

/// Bounds how long a replica may finish its requests, because another workload may be waiting for
/// its resources. The replica's grace period comes on top of this.
const MAX_DRAIN_SECONDS: u32 = 300;

pub fn assignment(state: &State, workload: &Workload, pod: &Pod) -> Assignment {
    let submitted = &workload.submitted;
    let spec = spec_for_agent(workload, pod);
    let needs = workload.shape().pod(pod.index);
    let pool_settings = workload.pool.and_then(|pool| state.pools.get(&pool)?.settings.as_ref());
    let pool_rules = pool_settings.and_then(|settings| PoolRules::read(settings).ok());

    let node = state.nodes.get(&pod.node);
    let swap_bytes =
        pool_rules.as_ref().map_or(0, |rules| rules.kept_for_swap().reserved_gpu_bytes);
    let mut gpus = Vec::new();
    for (number, uuid) in pod.gpus.iter().zip(&pod.gpu_uuids) {
        let memory_bytes =
            node.and_then(|node| node.gpu(*number)).map_or(0, |gpu| gpu.memory_bytes);
        gpus.push(gpu_share(&spec, needs, uuid, memory_bytes.saturating_sub(swap_bytes)));
    }
    let sharing = match &pool_rules {
        Some(rules) if is_fraction(needs) => rules.sharing,
        _ => None,
    };

    let is_first_pod = pod.index == 0;
    let served_ports =
        if is_first_pod { workload.spec().served_ports().collect() } else { Vec::new() };
    let volumes = submitted
        .references
        .iter()
        .filter_map(|reference| Some((reference.name.clone(), reference.volume.clone()?)))
        .collect();
    Assignment {
        pod_number: workload.pod_number(pod.index),
        member_number: workload.member_of.map(|membership| membership.number),
        served_ports,
        awaits_port: is_first_pod && workload.spec().serving_port.is_some(),
        drain_seconds: drain_seconds(state, workload),
        gang: gang_of(state, workload, pod),
        run: Some(workload.run_of(pod)),
        workload: workload.name().to_owned(),
        project: state.project_name(workload.project()).to_owned(),
        gpus,
        sharing,
        priority: workload.shape().0.priority,
        needs: Some(PodNeeds { affinity: Vec::new(), tolerations: Vec::new(), ..needs.clone() }),
        limits: Some(limits(&spec)),
        user: Some(workload.user_of(pod)),
        volumes,
        idle_gpu_limit_seconds: submitted.idle_gpu_limit_seconds,
        spec: Some(Box::new(spec)),
        allowed: submitted.allowed.clone(),
        numa_aware: pool_settings.is_some_and(|settings| settings.numa_aware),
        imex_channel: pod.imex_channel,
        grace_seconds: submitted
            .spec
            .as_ref()
            .map_or(0, |spec| spec.termination_grace_period_seconds()),
        stop: pod.stopping,
        started: pod.started,
        node: pod.node_name.to_string(),
        placed_at: pod.placed_at,
        files: workload.files_of(state, pod),
        creator: workload.creator_name.to_string(),
        creator_uid: submitted.user.as_ref().map_or(0, |user| user.uid()),
        trace_parent: state.trace_parent(workload).unwrap_or_default().to_owned(),
    }
}

fn spec_for_agent(workload: &Workload, pod: &Pod) -> WorkloadSpec {
    let mut spec = workload.spec_of(pod.index).cloned().unwrap_or_default();
    // The agent has no use for these, and they may be large.
    spec.annotations = Default::default();
    spec.labels = Default::default();
    spec.node_affinity_required = Default::default();

    // Only the first pod of each role gets a fixed external port.
    let role = workload.shape().role(pod.index);
    if (0..pod.index).any(|earlier| workload.shape().role(earlier) == role) {
        for port in &mut spec.ports {
            port.external = None;
        }
    }
    spec
}

/// A replica gets time to finish its requests only if its set (the inference workload that it
/// belongs to) keeps running without it.
fn drain_seconds(state: &State, workload: &Workload) -> u32 {
    let set = workload.member_of.and_then(|membership| state.workloads.get(&membership.set));
    let set_goes_on = set.is_some_and(|set| set.stage == Stage::Supervising);
    if workload.stage == Stage::Deleting && set_goes_on {
        request_timeout_seconds(workload.spec()).min(MAX_DRAIN_SECONDS)
    } else {
        0
    }
}

/// What decides whether an assignment is sent again: its pod is to stop, or its gang has grown.
#[derive(PartialEq)]
struct AssignmentVersion {
    stopping: bool,
    gang_attempt: Option<u32>,
}

impl AssignmentVersion {
    fn of(workload: &Workload, pod: &Pod) -> Self {
        let gang_attempt = if workload.has_overlay() { Some(workload.last_attempt) } else { None };
        Self { stopping: pod.stopping, gang_attempt }
    }
}

/// Returns the login (public key) of the node's agent and the message to send it, unless the node
/// is deleted.
pub fn change<'a>(before: &State, after: &'a State, id: NodeId) -> Option<(&'a str, Placements)> {
    let node = after.nodes.get(&id)?;
    let node_before = before.nodes.get(&id);
    let mut versions_before: BTreeMap<PodRun, AssignmentVersion> = BTreeMap::new();
    if let Some(node_before) = node_before {
        for (workload, pod) in before.pods_on(node_before) {
            versions_before.insert(workload.run_of(pod), AssignmentVersion::of(workload, pod));
        }
    }

    let mut placements =
        Placements { generation: Some(generation(after, node)), ..Placements::default() };
    let mut changed = Vec::new();
    let mut changed_bytes = 0;
    for (workload, pod) in after.pods_on(node) {
        let version_before = versions_before.remove(&workload.run_of(pod));
        if version_before == Some(AssignmentVersion::of(workload, pod)) {
            continue;
        }
        let assignment = assignment(after, workload, pod);
        changed_bytes += assignment.encoded_len();
        if changed_bytes > UNIT_BYTES {
            // The change does not fit in a message. A message without `previous_number` makes the
            // agent ask for its assignments, which come in pages.
            return Some((&node.login, placements));
        }
        changed.push(assignment);
    }
    placements.previous_number = Some(node_before.map_or(0, |node| node.generation));
    placements.changed = changed;
    placements.removed = versions_before.into_keys().collect();
    Some((&node.login, placements))
}
