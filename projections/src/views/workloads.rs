//! The views of workloads and their pods.

use allot_bus_schemas::{EndCause, EvictionView, Phase, PodView, Reason, WorkloadView, units::to_decimal};
use allot_domain::{
    State,
    access::{Grants, Noun},
    workloads::{Pod, Stage, Workload},
};
use allot_scheduler::Explainer;

use super::gpus;
use crate::audit::{HIDDEN_WORKLOAD, eviction_sentence, failure_sentence};

/// With nothing hidden.
pub fn workload(explainer: &Explainer<'_>, workload: &Workload) -> WorkloadView {
    WorkloadView { pods: pods(workload).collect(), ..workload_without_pods(explainer, None, workload) }
}

pub(crate) fn workload_without_pods(
    explainer: &Explainer<'_>,
    grants: Option<&Grants>,
    workload: &Workload,
) -> WorkloadView {
    let (state, submitted) = (explainer.state(), &workload.submitted);
    let has_pods = shown_pods(workload).next().is_some();
    let mut pools = workload.pool.into_iter().chain(workload.pools());
    let sized_in = pools.find(|pool| state.pools.contains_key(pool)).unwrap_or(state.default_pool(workload.cluster));
    WorkloadView {
        id: submitted.id,
        name: submitted.name.clone(),
        project: state.project_name(workload.project()).to_owned(),
        kind: submitted.kind,
        phase: workload.phase().into(),
        reason: reason(explainer, workload),
        preemptions: workload.preemptions,
        retries: workload.retries,
        exit_code: exit_code(workload),
        url: None,
        spec: submitted.spec.clone(),
        master_spec: submitted.master_spec.clone(),
        leader_spec: submitted.leader_spec.clone(),
        pods: Vec::new(),
        node_pool: workload.pool.filter(|_| has_pods).map(|pool| state.pool_name(pool).to_owned()),
        topology_level: workload.topology_level.as_deref().filter(|_| has_pods).map(str::to_owned),
        gpus_requested: gpus(explainer.request_in(workload, sized_in)),
        gpus_held: gpus(workload.held()),
        simulated: shown_pods(workload).any(|pod| pod.simulated),
        created_by: workload.creator_name.to_string(),
        submitted_at: workload.submitted_at,
        first_started_at: workload.first_started_at,
        finished_at: workload.finished_at,
        waited_seconds: to_decimal(workload.waited_until(explainer.now()).unsigned_abs(), 1000),
        place_in_queue: None,
        last_eviction: last_eviction(state, grants, workload),
    }
}

/// A workload that is between attempts has no pods, once those of the last one have gone.
fn shown_pods(workload: &Workload) -> impl Iterator<Item = &Pod> {
    let between_attempts = matches!(workload.stage, Stage::Waiting | Stage::Suspended);
    workload.pods.iter().filter(move |pod| pod.is_live() || !between_attempts)
}

pub(crate) fn pods(workload: &Workload) -> impl Iterator<Item = PodView> {
    shown_pods(workload).map(|pod| PodView {
        name: format!("{}-{}", workload.name(), pod.index),
        index: pod.index,
        attempt: pod.attempt,
        node: pod.node_name.to_string(),
        phase: pod_phase(pod).into(),
        stopping: pod.stopping && pod.is_live(),
        gpus: pod.gpu_uuids.iter().map(ToString::to_string).collect(),
        exit_code: pod.end.as_ref().and_then(|end| end.exit_code),
    })
}

fn pod_phase(pod: &Pod) -> Phase {
    match &pod.end {
        None if pod.started => Phase::Running,
        None => Phase::Initializing,
        Some(end) if end.is_success() => Phase::Completed,
        Some(end) if end.cause() == EndCause::Exited => Phase::Failed,
        Some(_) => Phase::Stopped,
    }
}

pub(crate) fn exit_code(workload: &Workload) -> Option<i32> {
    match workload.stage {
        Stage::Completed => Some(0),
        Stage::Failed => workload.last_failure.as_ref()?.end.as_ref()?.exit_code,
        _ => None,
    }
}

pub(crate) fn last_eviction(state: &State, grants: Option<&Grants>, workload: &Workload) -> Option<EvictionView> {
    let past = workload.last_eviction.as_ref()?;
    let hidden =
        past.for_project.zip(grants).is_some_and(|(project, grants)| !grants.reads(Noun::Workloads, state, project.0));
    Some(EvictionView {
        time: past.time,
        rule: past.eviction.rule,
        victim: state.full_name(workload),
        by: (past.eviction.rule().is_preemption() && !hidden).then(|| past.cause.clone()),
        message: eviction_sentence(&past.eviction, if hidden { HIDDEN_WORKLOAD } else { &past.cause }, &past.queue),
    })
}

fn reason(explainer: &Explainer<'_>, workload: &Workload) -> Option<Reason> {
    let reason = |code: &str, message: &str, remedy: &str| Reason {
        code: code.into(),
        message: message.into(),
        remedy: remedy.into(),
    };
    match workload.stage {
        Stage::Waiting => explainer.why_waiting(workload),
        Stage::Failed => {
            let message = failure_sentence(workload.last_failure.as_ref()?);
            Some(reason("failed", &message, "`allot workload logs` shows its output"))
        }
        Stage::Suspended | Stage::Deleting if workload.has_live_pods() => Some(reason(
            "stopping",
            "its pods have been told to stop",
            "nothing is needed; that takes at most the grace period",
        )),
        Stage::Suspended => Some(reason("suspended", "it was suspended", "`allot workload resume` queues it again")),
        Stage::Placed => {
            let silent =
                |pod: &&Pod| pod.is_live() && explainer.state().nodes.get(&pod.node).is_some_and(|node| !node.ready);
            let message = format!("the agent of {} is silent", workload.pods.iter().find(silent)?.node_name);
            Some(reason("node-not-ready", &message, "bring the node back, or wait until its work is queued again"))
        }
        Stage::Completed | Stage::Deleting => None,
    }
}
