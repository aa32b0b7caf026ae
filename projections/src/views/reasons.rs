//! Explains why a workload is not simply running or complete, and what would change that.
//!
//! The scheduler explains workloads that wait in a queue. This module explains every other stage.

use allot_bus_schemas::{Limit, Reason, Word, codes, units::format_duration};
use allot_domain::{
    State, Time, WorkloadId,
    access::Grants,
    list_first_names,
    outcomes::failure_sentence,
    workloads::{Stage, Workload},
};
use allot_scheduler::Explainer;

use super::workloads::live_status;

/// Returns `None` if there is nothing to explain.
///
/// If `grants`, the caller's permissions, are given, the reason names only those other workloads
/// that the caller may see.
pub(crate) fn reason(
    explainer: &Explainer<'_>,
    grants: Option<&Grants>,
    workload: &Workload,
) -> Option<Reason> {
    match workload.stage {
        Stage::Waiting => explainer.why_waiting(workload, grants),
        Stage::Held => match workload.held_until {
            Some(restart_at) => why_restarting(workload, restart_at - explainer.now()),
            None => why_awaiting_dependencies(workload),
        },
        Stage::Supervising => why_set_is_incomplete(explainer, grants, workload),
        Stage::Failed => why_failed(workload),
        Stage::Suspended | Stage::Deleting if workload.has_live_pods() => Some(new_reason(
            "stopping",
            "its pods have been told to stop",
            "nothing is needed; that takes at most the grace period",
        )),
        Stage::Suspended => Some(why_suspended(workload)),
        Stage::Placed => silent_node(explainer.state(), workload).or_else(|| pod_notice(workload)),
        Stage::Completed | Stage::Deleting => None,
    }
}

fn new_reason(code: &str, message: impl Into<String>, remedy: impl Into<String>) -> Reason {
    Reason { code: code.to_owned(), message: message.into(), remedy: remedy.into() }
}

fn why_restarting(workload: &Workload, remaining_ms: Time) -> Option<Reason> {
    let failure = workload.last_failure.as_ref()?;
    // A restart that is already due is shown as a second away.
    let delay = format_duration(remaining_ms.max(1_000));
    let message = format!("{}; it starts again in {delay}", failure_sentence(failure));
    Some(new_reason("restarting", message, see_output(workload.pod_number(failure.pod))))
}

fn why_awaiting_dependencies(workload: &Workload) -> Option<Reason> {
    // `submitted.awaited` has the dependencies that were incomplete at submission, with their
    // names. `workload.awaited` has the ids of those that still are.
    let unfinished = workload
        .submitted
        .awaited
        .iter()
        .filter(|(_, id)| workload.awaited.contains(&WorkloadId(**id)))
        .map(|(name, _)| name);
    let message = format!("it runs after {}", list_first_names(unfinished)?);
    Some(new_reason("dependency", message, "nothing is needed; it queues when they have completed"))
}

fn why_failed(workload: &Workload) -> Option<Reason> {
    let failure = workload.last_failure.as_ref()?;
    let code = match (&failure.reason, &failure.end) {
        (Some(reason), _) => reason.code.as_str(),
        (None, Some(end)) => end.code.as_str(),
        (None, None) => "",
    };
    let code = if code.is_empty() { "failed" } else { code };
    let remedy = remedy_for(code, workload.pod_number(failure.pod));
    Some(new_reason(code, failure_sentence(failure), remedy))
}

fn why_suspended(workload: &Workload) -> Reason {
    let duration = |seconds: u64| format_duration(seconds as i64 * 1000);
    let remedy = "`allot workload resume` queues it again";
    let limit = workload.stopped_by();
    match limit {
        Limit::Unspecified => new_reason("suspended", "it was suspended", remedy),
        Limit::Time => {
            let allowed = duration(workload.time_limit_seconds().unwrap_or(0));
            new_reason(
                limit.word(),
                format!("it has run for {allowed}, which is its time limit"),
                remedy,
            )
        }
        Limit::IdleGpu => {
            let allowed = duration(workload.submitted.idle_gpu_limit_seconds);
            new_reason(limit.word(), format!("its GPUs did nothing for {allowed}"), remedy)
        }
    }
}

fn silent_node(state: &State, workload: &Workload) -> Option<Reason> {
    let pod = workload
        .pods
        .iter()
        .find(|pod| pod.is_live() && state.nodes.get(&pod.node).is_some_and(|node| !node.ready))?;
    Some(new_reason(
        "node-not-ready",
        format!("the agent of {} is silent", pod.node_name),
        "bring the node back, or wait until its work is queued again",
    ))
}

/// Passes on the first notice that an agent has reported of a pod, such as a slow image pull.
fn pod_notice(workload: &Workload) -> Option<Reason> {
    workload.pods.iter().find_map(|pod| {
        let notice = live_status(pod)?.notice.as_ref()?;
        let number = workload.pod_number(pod.index);
        let message = format!("pod {number}: {}", notice.message);
        Some(new_reason(&notice.code, message, remedy_for(&notice.code, number)))
    })
}

/// Explains a set, which is a sweep or an inference workload, by the first of its members that has
/// a reason. The members are the sweep's runs or the inference workload's replicas.
fn why_set_is_incomplete(
    explainer: &Explainer<'_>,
    grants: Option<&Grants>,
    set: &Workload,
) -> Option<Reason> {
    let state = explainer.state();
    let reason_of_member = |member: &Workload| {
        let mut reason = reason(explainer, grants, member)?;
        let number = member.member_of?.number;
        reason.message = format!("{} {number}: {}", set.member_noun(), reason.message);
        Some(reason)
    };
    // `services` holds the inference workloads, for which a failed replica is reported first. A
    // sweep's failed runs are not reported, because the sweep continues without them.
    if state.services.contains(&set.id()) {
        if set.wanted_replicas() == 0 {
            return Some(new_reason(
                "scaled-to-zero",
                "it has had no requests lately",
                "nothing is needed; a request wakes it",
            ));
        }
        let mut failed = state.members(set).filter(|member| member.stage == Stage::Failed);
        if let Some(reason) = failed.find_map(|member| reason_of_member(member)) {
            return Some(reason);
        }
    }
    state
        .active_members(set)
        .filter(|member| member.stage != Stage::Deleting)
        .find_map(|member| reason_of_member(member))
}

fn see_output(pod_number: u32) -> String {
    match pod_number {
        0 => "`allot workload logs` shows its output".to_owned(),
        _ => format!("`allot workload logs NAME --pod {pod_number}` shows its output"),
    }
}

/// Returns the advice for a code from a pod's notice or a workload's failure.
fn remedy_for(code: &str, pod_number: u32) -> String {
    let remedy = match code {
        codes::OUT_OF_MEMORY => "raise its cpuMemoryLimit, or have it use less",
        codes::GPU_MEMORY_LIMIT => "raise its GPU request or limit, or have it use less",
        codes::GPU_MEMORY_RECLAIMED => {
            "raise its GPU request to what it needs; only that much is guaranteed"
        }
        codes::IMAGE_PULL => {
            "check the image's name and pull policy, and that the node can reach its registry"
        }
        codes::NOT_READY => {
            "wait, or check the probe's port and path, and that the program listens on loopback \
             too, at $PORT if that variable is set"
        }
        codes::DEPENDENCY_FAILED => "fix the workload that it depends on, and submit both again",
        codes::PREEMPTED => "submit it again, or make it non-preemptible",
        codes::TIME_LIMIT => "submit it again with a longer --time-limit",
        codes::INITIALIZATION_TIMEOUT => {
            "look at its output, or raise initializationTimeoutSeconds"
        }
        codes::RUNS_FAILED => "`allot workload logs NAME --pod RUN` shows a run's output",
        codes::DISK_FULL => {
            "have it write less, or write to a volume; `allot cp` fetches the files that it has \
             left"
        }
        codes::PULLING | codes::MOUNTING | codes::COPYING_FILES => "nothing is needed",
        codes::NOT_STARTED => {
            "check its command, storage and networks, and that its user may reach them; then \
             submit it again"
        }
        _ => return see_output(pod_number),
    };
    remedy.to_owned()
}
