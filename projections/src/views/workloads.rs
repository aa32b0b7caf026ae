//! The views of workloads and their pods.

use allot_bus_schemas::{
    EvictionView, Limit, PodStatus, PodView, Reason, Word, WorkloadView, codes,
    units::{format_duration, to_decimal},
};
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
        source_kind: Some(submitted.source_kind.clone()).filter(|kind| !kind.is_empty()),
        time_limit_seconds: Some(submitted.time_limit_seconds).filter(|limit| *limit > 0),
        idle_gpu_limit_seconds: Some(submitted.idle_gpu_limit_seconds).filter(|limit| *limit > 0),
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
        phase: pod.phase().into(),
        stopping: pod.stopping && pod.is_live(),
        gpus: pod.gpu_uuids.iter().map(ToString::to_string).collect(),
        exit_code: pod.end.as_ref().and_then(|end| end.exit_code),
        readiness: live_status(pod).map_or(0, |status| status.readiness),
        ports: live_status(pod).map(|status| status.ports.clone()).unwrap_or_default(),
        gpu_memory_enforcement: pod.status.as_ref().map_or(0, |status| status.gpu_memory_enforcement),
        uid: workload.user_of(pod).uid.filter(|_| !pod.shares_user),
    })
}

fn live_status(pod: &Pod) -> Option<&PodStatus> {
    pod.status.as_deref().filter(|_| pod.is_live())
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
            let failure = workload.last_failure.as_ref()?;
            let code =
                failure.end.as_ref().map(|end| end.code.as_str()).filter(|code| !code.is_empty()).unwrap_or("failed");
            Some(reason(code, &failure_sentence(failure), remedy_for(code)))
        }
        Stage::Suspended | Stage::Deleting if workload.has_live_pods() => Some(reason(
            "stopping",
            "its pods have been told to stop",
            "nothing is needed; that takes at most the grace period",
        )),
        Stage::Suspended => {
            let (own, time) = (&workload.submitted, |seconds: u64| format_duration(seconds as i64 * 1000));
            let (code, message) = match workload.stopped_by() {
                Limit::Unspecified => ("suspended", "it was suspended".to_owned()),
                limit @ Limit::Time => {
                    (limit.word(), format!("it has run for {}, as long as it may", time(own.time_limit_seconds)))
                }
                limit @ Limit::IdleGpu => {
                    (limit.word(), format!("its GPUs did nothing for {}", time(own.idle_gpu_limit_seconds)))
                }
            };
            Some(reason(code, &message, "`allot workload resume` queues it again"))
        }
        Stage::Placed => {
            let silent =
                |pod: &&Pod| pod.is_live() && explainer.state().nodes.get(&pod.node).is_some_and(|node| !node.ready);
            if let Some(pod) = workload.pods.iter().find(silent) {
                let message = format!("the agent of {} is silent", pod.node_name);
                return Some(reason(
                    "node-not-ready",
                    &message,
                    "bring the node back, or wait until its work is queued again",
                ));
            }
            let (pod, notice) = workload.pods.iter().find_map(|pod| Some((pod, live_status(pod)?.notice.as_ref()?)))?;
            Some(reason(&notice.code, &format!("pod {}: {}", pod.index, notice.message), remedy_for(&notice.code)))
        }
        Stage::Completed | Stage::Deleting => None,
    }
}

/// For what a node says of a pod.
fn remedy_for(code: &str) -> &'static str {
    match code {
        codes::OUT_OF_MEMORY => "raise its cpuMemoryLimit, or have it use less",
        codes::GPU_MEMORY_LIMIT => "raise its GPU request or limit, or have it use less",
        codes::GPU_MEMORY_RECLAIMED => "raise its GPU request to what it needs; only that much is guaranteed",
        codes::IMAGE_PULL => "check the image's name and pull policy, and that the node can reach its registry",
        codes::NOT_READY => "wait, or check the probe's port and path, and that it listens on loopback too",
        codes::PULLING | codes::MOUNTING => "nothing is needed",
        codes::NOT_STARTED => {
            "check its command, storage and networks, and that its user may reach them; then submit it again"
        }
        _ => "`allot workload logs` shows its output",
    }
}
