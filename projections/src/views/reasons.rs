//! Why a workload is not simply running or complete, and what would change that.

use allot_bus_schemas::{Limit, Reason, Word, codes, units::format_duration};
use allot_domain::{
    WorkloadId,
    access::Grants,
    name_some,
    outcomes::failure_sentence,
    workloads::{Pod, Stage, Workload},
};
use allot_scheduler::Explainer;

use super::workloads::live_status;

pub(crate) fn reason(
    explainer: &Explainer<'_>,
    grants: Option<&Grants>,
    workload: &Workload,
) -> Option<Reason> {
    let reason = |code: &str, message: &str, remedy: &str| Reason {
        code: code.into(),
        message: message.into(),
        remedy: remedy.into(),
    };
    match workload.stage {
        Stage::Waiting => explainer.why_waiting(workload, grants),
        Stage::Held if workload.held_until.is_some() => {
            let pause = format_duration((workload.held_until? - explainer.now()).max(1_000));
            let message = format!(
                "{}; it starts again in {pause}",
                failure_sentence(workload.last_failure.as_ref()?)
            );
            Some(reason(
                "restarting",
                &message,
                &see_output(workload.pod_number(workload.last_failure.as_ref()?.pod)),
            ))
        }
        Stage::Held => {
            let awaited = workload
                .submitted
                .awaited
                .iter()
                .filter(|(_, id)| workload.awaited.contains(&WorkloadId(**id)));
            let message = format!("it runs after {}", name_some(awaited.map(|(name, _)| name))?);
            Some(reason(
                "dependency",
                &message,
                "nothing is needed; it queues when they have completed",
            ))
        }
        Stage::Supervising => of_set(explainer, grants, workload),
        Stage::Failed => {
            let failure = workload.last_failure.as_ref()?;
            let code = failure
                .reason
                .as_ref()
                .map(|own| &own.code)
                .or(failure.end.as_ref().map(|end| &end.code));
            let code = code.map(String::as_str).filter(|code| !code.is_empty()).unwrap_or("failed");
            Some(reason(
                code,
                &failure_sentence(failure),
                &remedy_for(code, workload.pod_number(failure.pod)),
            ))
        }
        Stage::Suspended | Stage::Deleting if workload.has_live_pods() => Some(reason(
            "stopping",
            "its pods have been told to stop",
            "nothing is needed; that takes at most the grace period",
        )),
        Stage::Suspended => {
            let (own, time) =
                (&workload.submitted, |seconds: u64| format_duration(seconds as i64 * 1000));
            let (code, message) = match workload.stopped_by() {
                Limit::Unspecified => ("suspended", "it was suspended".to_owned()),
                limit @ Limit::Time => (
                    limit.word(),
                    format!(
                        "it has run for {}, as long as it may",
                        time(workload.time_limit_seconds().unwrap_or(0))
                    ),
                ),
                limit @ Limit::IdleGpu => (
                    limit.word(),
                    format!("its GPUs did nothing for {}", time(own.idle_gpu_limit_seconds)),
                ),
            };
            Some(reason(code, &message, "`allot workload resume` queues it again"))
        }
        Stage::Placed => {
            let silent = |pod: &&Pod| {
                pod.is_live()
                    && explainer.state().nodes.get(&pod.node).is_some_and(|node| !node.ready)
            };
            if let Some(pod) = workload.pods.iter().find(silent) {
                let message = format!("the agent of {} is silent", pod.node_name);
                return Some(reason(
                    "node-not-ready",
                    &message,
                    "bring the node back, or wait until its work is queued again",
                ));
            }
            let (pod, notice) = workload
                .pods
                .iter()
                .find_map(|pod| Some((pod, live_status(pod)?.notice.as_ref()?)))?;
            Some(reason(
                &notice.code,
                &format!("pod {}: {}", workload.pod_number(pod.index), notice.message),
                &remedy_for(&notice.code, workload.pod_number(pod.index)),
            ))
        }
        Stage::Completed | Stage::Deleting => None,
    }
}

/// That of its first member that has one. A sweep's finished runs hold nothing up.
fn of_set(explainer: &Explainer<'_>, grants: Option<&Grants>, set: &Workload) -> Option<Reason> {
    let state = explainer.state();
    let is_service = state.services.contains(&set.id());
    if is_service && set.wanted_replicas() == 0 {
        let (message, remedy) = (
            "it has had no requests lately".into(),
            "nothing is needed; a request wakes it".into(),
        );
        return Some(Reason { code: "scaled-to-zero".into(), message, remedy });
    }
    let failed = state
        .members(set)
        .take_while(|_| is_service)
        .filter(|member| member.stage == Stage::Failed);
    failed
        .chain(state.active_members(set).filter(|member| member.stage != Stage::Deleting))
        .find_map(|member| {
            let own = reason(explainer, grants, member)?;
            Some(Reason {
                message: format!(
                    "{} {}: {}",
                    set.member_noun(),
                    member.member_of?.number,
                    own.message
                ),
                ..own
            })
        })
}

fn see_output(pod: u32) -> String {
    let which = if pod == 0 { String::new() } else { format!(" NAME --pod {pod}") };
    format!("`allot workload logs{which}` shows its output")
}

/// For what a node says of a pod, or why the rules have failed a workload.
fn remedy_for(code: &str, pod: u32) -> String {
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
            "wait, or check the probe's port and path, and that it listens on loopback too, at $PORT if it has that"
        }
        codes::DEPENDENCY_FAILED => "mend that one, and submit both again",
        codes::PREEMPTED => "submit it again, or as non-preemptible",
        codes::TIME_LIMIT => "submit it again with a longer --time-limit",
        codes::INITIALIZATION_TIMEOUT => {
            "look at its output, or raise initializationTimeoutSeconds"
        }
        codes::RUNS_FAILED => "`allot workload logs NAME --pod RUN` shows a run's output",
        codes::DISK_FULL => {
            "have it write less, or write to a volume; `allot cp` fetches the files that it has left"
        }
        codes::PULLING | codes::MOUNTING | codes::COPYING_FILES => "nothing is needed",
        codes::NOT_STARTED => {
            "check its command, storage and networks, and that its user may reach them; then submit it again"
        }
        _ => return see_output(pod),
    };
    remedy.to_owned()
}
