//! What each node's agent should be doing, and how that changes from one commit to the next.

use std::collections::BTreeMap;

use allot_bus_schemas::{Assignment, Generation, Placements, PodRun, limits::UNIT_BYTES};
use allot_domain::{
    NodeId, State,
    nodes::Node,
    workloads::{Pod, Workload},
};
use prost::Message;

pub fn generation(state: &State, node: &Node) -> Generation {
    Generation { incarnation: state.incarnation, number: node.generation }
}

pub fn assignment(state: &State, workload: &Workload, pod: &Pod) -> Assignment {
    let none = Default::default();
    let spec = workload.spec_of(pod.index).unwrap_or(&none);
    Assignment {
        run: Some(workload.run_of(pod)),
        workload: workload.name().to_owned(),
        project: state.project_name(workload.project()).to_owned(),
        gpu_uuids: pod.gpu_uuids.iter().map(ToString::to_string).collect(),
        command: spec.command.clone(),
        args: spec.args.clone(),
        image: spec.image.clone(),
        working_dir: spec.working_dir.clone(),
        grace_seconds: workload.submitted.spec.as_ref().map_or(0, |spec| spec.termination_grace_period_seconds()),
        stop: pod.stopping,
        started: pod.started,
        node: pod.node_name.to_string(),
        placed_at: pod.placed_at,
    }
}

/// The login of the node's agent, and the placement event to send it.
pub fn change<'a>(before: &State, after: &'a State, id: NodeId) -> Option<(&'a str, Placements)> {
    let node = after.nodes.get(&id)?;
    let earlier = before.nodes.get(&id);
    let pods = earlier.into_iter().flat_map(|node| before.pods_on(node));
    let mut stopping: BTreeMap<PodRun, bool> =
        pods.map(|(workload, pod)| (workload.run_of(pod), pod.stopping)).collect();

    let mut placements = Placements { generation: Some(generation(after, node)), ..Placements::default() };
    let (mut changed, mut bytes) = (Vec::new(), 0);
    for (workload, pod) in after.pods_on(node) {
        if stopping.remove(&workload.run_of(pod)) != Some(pod.stopping) {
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
    placements.removed = stopping.into_keys().collect();
    Some((&node.login, placements))
}
