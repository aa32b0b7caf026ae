//! What follows when a pod starts or ends: completion, a retry, failure, or a return to the queue.

use allot_bus_schemas::{
    CleanPodPolicy, EndCause, EvictionRule, Failure, Limit, PodEnd, PodEnded, PodReport, PodRun,
    PodStatus, PodUpdated, Refusal, RestartPolicy, change::Kind,
};

use super::{
    MAX_INTERRUPTIONS, Pod, Stage, Workload, container::MAX_PORTS, deadlines::reach_limit,
    displace::displace,
};
use crate::{
    NodeId, Transaction, WorkloadId,
    names::{tidy, tidy_finding},
};

const INTERRUPTION_WINDOW_MS: i64 = 60_000;

/// The pause before a retry doubles each time that the workload ends soon after it starts. A passing fault then costs
/// a second, the default six retries outlast an outage of a minute, and a crash loop costs the log next to nothing.
const FIRST_PAUSE_MS: u32 = 1_000;
const MAX_PAUSE_MS: u32 = 300_000;

pub(crate) fn report(
    tx: &mut Transaction,
    node: NodeId,
    report: &PodReport,
) -> Result<(), Refusal> {
    let plausible = |end: &PodEnd| match end.cause() {
        EndCause::Exited => end.exit_code.is_some(),
        EndCause::Interrupted => true,
        EndCause::Lost | EndCause::Unspecified => false,
    };
    if !report.end.as_ref().is_none_or(plausible) {
        return Err(
            Refusal::invalid("report `exited` with an exit code, or `interrupted`").within("end")
        );
    }
    record_report(tx, node, report)
}

/// A report on an old attempt, on another node's pod, or on what is already known changes nothing.
pub(crate) fn record_report(
    tx: &mut Transaction,
    node: NodeId,
    report: &PodReport,
) -> Result<(), Refusal> {
    let run = report.run.unwrap_or_default();
    let pod = tx
        .state
        .workloads
        .get(&WorkloadId(run.workload_id))
        .and_then(|workload| workload.pod(run.index));
    let pod = pod.filter(|pod| report.placed_at == 0 || report.placed_at == pod.placed_at);
    let Some(pod) =
        pod.filter(|pod| pod.attempt == run.attempt && pod.node == node && pod.is_live())
    else {
        return Ok(());
    };
    let expected = pod.stopping;
    let starts = report.started && !pod.started;
    let mut status = report.status.clone().filter(|status| *status != PodStatus::default());
    if let Some(status) = &mut status {
        status.notice.iter_mut().for_each(tidy_finding);
        tidy(&mut status.fresh_start);
        status.ports.truncate(MAX_PORTS);
        status.addresses.retain(|address| address.parse::<std::net::IpAddr>().is_ok());
        status.addresses.truncate(allot_bus_schemas::limits::OTHER_ADDRESSES);
    }
    // The history must tell of a fresh start even if the pod has ended by the time of its first report.
    let starts_afresh =
        starts && status.as_ref().is_some_and(|status| !status.fresh_start.is_empty());
    // Before the start, so that a pod with a probe never looks ready until it is.
    if (report.end.is_none() || starts_afresh) && status.as_ref() != pod.status.as_deref() {
        tx.emit(Kind::PodUpdated(PodUpdated { run: Some(run), status }))?;
    }
    if starts {
        tx.emit(Kind::PodStarted(run))?;
    }
    let Some(mut end) = report.end.clone() else {
        let is_idle = report.status.as_ref().is_some_and(|own| own.idle)
            && tx.state.workload(WorkloadId(run.workload_id))?.is_idle();
        return if is_idle {
            Ok(reach_limit(tx, WorkloadId(run.workload_id), Limit::IdleGpu)?)
        } else {
            Ok(())
        };
    };
    [&mut end.message, &mut end.code].into_iter().for_each(tidy);
    tx.emit(Kind::PodEnded(PodEnded { run: Some(run), end: Some(end.clone()) }))?;
    if !expected
        && (!end.is_success() || always_restarts(tx.state.workload(WorkloadId(run.workload_id))?))
    {
        recover(tx, node, run, end)?;
    }
    conclude(tx, WorkloadId(run.workload_id))
}

fn always_restarts(workload: &Workload) -> bool {
    workload.spec().restart_policy() == RestartPolicy::Always
}

fn recover(
    tx: &mut Transaction,
    node: NodeId,
    run: PodRun,
    mut end: PodEnd,
) -> Result<(), Refusal> {
    let id = WorkloadId(run.workload_id);
    let workload = tx.state.workload(id)?;
    if end.cause() != EndCause::Exited {
        // An interruption uses up no retry, so without this a pod that always causes one would fill the log.
        // Only pods that were placed after the first count: a node's restart interrupts many older ones at once.
        let is_fresh = workload.pod(run.index).is_some_and(|pod| {
            workload.interrupted_at.first().is_some_and(|first| pod.placed_at >= *first)
        });
        let lately = workload
            .interrupted_at
            .iter()
            .filter(|time| tx.time - **time < INTERRUPTION_WINDOW_MS)
            .count();
        if lately < MAX_INTERRUPTIONS || !is_fresh {
            return displace(tx, id, &[run.index], EvictionRule::Interrupted, node);
        }
        let last = if end.message.is_empty() { "look at its node" } else { &end.message };
        end.message =
            format!("that makes over {MAX_INTERRUPTIONS} interruptions in a minute; {last}");
    }
    let may_retry = workload.spec().backoff_limit.is_none_or(|limit| workload.retries < limit);
    let pause_ms = (FIRST_PAUSE_MS << workload.quick_retries_at(tx.time).min(16)).min(MAX_PAUSE_MS);
    let pause_ms = if may_retry { pause_ms } else { 0 };
    let failure =
        Failure { workload_id: id.0, pod: run.index, end: Some(end), reason: None, pause_ms };
    Ok(tx.emit(if may_retry {
        Kind::WorkloadRetried(failure)
    } else {
        Kind::WorkloadFailed(failure)
    })?)
}

/// Work that ended well by itself is complete, even if an eviction, a retry or a suspension was on its way.
pub(super) fn conclude(tx: &mut Transaction, id: WorkloadId) -> Result<(), Refusal> {
    let workload = tx.state.workload(id)?;
    let first_decides =
        matches!(workload.spec().clean_pod_policy(), CleanPodPolicy::Running | CleanPodPolicy::All);
    let succeeded = || match first_decides {
        _ if always_restarts(workload) => false,
        true => workload.pod(0).is_some_and(Pod::succeeded),
        false => workload.pods.iter().rev().filter(|pod| !pod.dropped).all(Pod::succeeded),
    };
    match workload.stage {
        Stage::Deleting if !workload.has_live_pods() => {
            tx.emit(Kind::WorkloadDeleted(id.into()))?
        }
        Stage::Placed | Stage::Waiting | Stage::Held | Stage::Suspended if succeeded() => {
            tx.emit(Kind::WorkloadCompleted(id.into()))?
        }
        _ => {}
    }
    Ok(())
}
