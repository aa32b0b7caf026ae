//! Decides what follows from an agent's report about a pod.
//!
//! A report states the pod's whole condition, so it can be repeated or arrive late without harm.
//! Only what is new in it becomes an event. When a pod has ended, its workload may complete, be
//! retried, fail, or return to the queue.

use std::net::IpAddr;

use allot_bus_schemas::{
    EndCause, EvictionRule, Failure, Limit, PodEnd, PodEnded, PodReport, PodRun, PodStatus,
    PodUpdated, Refusal, change::Kind, limits::OTHER_ADDRESSES,
};

use super::{
    MAX_INTERRUPTIONS, Pod, Stage, Workload, deadlines::stop_at_limit, displace::displace,
    ending::finish_if_done, spec::MAX_PORTS,
};
use crate::{
    Corrupt, NodeId, State, Time, Transaction, WorkloadId,
    names::{shorten_to_line, tidy_finding},
};

const INTERRUPTION_WINDOW_MS: i64 = 60_000;

/// The pause before a retry doubles each time that the workload fails soon after it starts. A
/// transient fault then costs one second, the default six retries outlast an outage of a minute,
/// and a crash loop adds next to nothing to the log.
const FIRST_PAUSE_MS: u32 = 1_000;
const MAX_PAUSE_MS: u32 = 300_000;

/// Decides a report from an agent. Only the control service may declare that a pod was lost.
pub(crate) fn report(
    tx: &mut Transaction,
    node: NodeId,
    report: &PodReport,
) -> Result<(), Refusal> {
    let agent_may_report = |end: &PodEnd| match end.cause() {
        EndCause::Exited => end.exit_code.is_some(),
        EndCause::Interrupted => true,
        EndCause::Lost | EndCause::Unspecified => false,
    };
    if !report.end.as_ref().is_none_or(agent_may_report) {
        let remedy = "report `exited` with an exit code, or `interrupted`";
        return Err(Refusal::invalid(remedy).within("end"));
    }
    record_report(tx, node, report)
}

/// Records what is new in a report. A report about an old attempt, about another node's pod, or
/// about a pod that has already ended changes nothing.
pub(crate) fn record_report(
    tx: &mut Transaction,
    node: NodeId,
    report: &PodReport,
) -> Result<(), Refusal> {
    let run = report.run.unwrap_or_default();
    let id = WorkloadId(run.workload_id);
    let Some(pod) = reported_pod(&tx.state, node, report) else { return Ok(()) };
    let was_told_to_stop = pod.stopping;
    let has_just_started = report.started && !pod.started;
    let status = sanitized_status(report);

    // The status of a pod that has ended is of no use, except that the history must record when a
    // pod started without the files of its previous attempt.
    let started_afresh =
        has_just_started && status.as_ref().is_some_and(|status| !status.fresh_start.is_empty());
    let status_matters = report.end.is_none() || started_afresh;
    // The status is recorded before the start, so that a pod with a probe never looks ready early.
    if status_matters && status.as_ref() != pod.status.as_deref() {
        tx.emit(Kind::PodUpdated(PodUpdated { run: Some(run), status }))?;
    }
    if has_just_started {
        tx.emit(Kind::PodStarted(run))?;
    }

    let Some(mut end) = report.end.clone() else {
        let pod_is_idle = report.status.as_ref().is_some_and(|status| status.idle);
        if pod_is_idle && has_reached_idle_limit(tx.state.workload(id)?) {
            stop_at_limit(tx, id, Limit::IdleGpu)?;
        }
        return Ok(());
    };
    shorten_to_line(&mut end.message);
    shorten_to_line(&mut end.code);
    tx.emit(Kind::PodEnded(PodEnded { run: Some(run), end: Some(end.clone()) }))?;
    if !was_told_to_stop && (!end.is_success() || tx.state.workload(id)?.always_restarts()) {
        recover(tx, node, run, end)?;
    }
    Ok(finish_if_done(tx, id)?)
}

/// Finds the live pod on this node that a report is about.
fn reported_pod<'a>(state: &'a State, node: NodeId, report: &PodReport) -> Option<&'a Pod> {
    let run = report.run.unwrap_or_default();
    let pod = state.workloads.get(&WorkloadId(run.workload_id))?.pod(run.index)?;
    // Ids and attempts can recur after a restore, so the time of placement is compared too.
    let is_same_placement = report.placed_at == 0 || report.placed_at == pod.placed_at;
    let is_same_run = is_same_placement && pod.attempt == run.attempt && pod.node == node;
    if is_same_run && pod.is_live() { Some(pod) } else { None }
}

/// Cuts a reported status down to what may be stored. An empty status counts as none.
fn sanitized_status(report: &PodReport) -> Option<PodStatus> {
    let mut status = report.status.clone()?;
    if status == PodStatus::default() {
        return None;
    }
    if let Some(notice) = &mut status.notice {
        tidy_finding(notice);
    }
    shorten_to_line(&mut status.fresh_start);
    status.ports.truncate(MAX_PORTS);
    status.addresses.retain(|address| address.parse::<IpAddr>().is_ok());
    status.addresses.truncate(OTHER_ADDRESSES);
    Some(status)
}

/// Returns whether every pod of the workload that has GPUs has been idle for the workload's limit.
/// The agent on a pod's node measures that time, and reports when the limit is reached.
fn has_reached_idle_limit(workload: &Workload) -> bool {
    let mut gpu_pods =
        workload.pods.iter().filter(|pod| pod.is_charged() && !pod.gpus.is_empty()).peekable();
    workload.submitted.idle_gpu_limit_seconds > 0
        && workload.stage == Stage::Placed
        && gpu_pods.peek().is_some()
        && gpu_pods.all(|pod| pod.status.as_ref().is_some_and(|status| status.idle))
}

/// Requeues, retries or fails a workload, one of whose pods has ended when it should not have.
fn recover(
    tx: &mut Transaction,
    node: NodeId,
    run: PodRun,
    mut end: PodEnd,
) -> Result<(), Corrupt> {
    let id = WorkloadId(run.workload_id);
    let workload = tx.state.workload(id)?;
    if end.cause() != EndCause::Exited {
        if !is_interrupted_too_often(workload, run.index, tx.time) {
            return displace(tx, id, &[run.index], EvictionRule::Interrupted, node);
        }
        let detail = if end.message.is_empty() { "look at its node" } else { &end.message };
        end.message =
            format!("that makes over {MAX_INTERRUPTIONS} interruptions in a minute; {detail}");
    }
    let failure =
        Failure { workload_id: id.0, pod: run.index, end: Some(end), reason: None, pause_ms: 0 };
    if workload.spec().backoff_limit.is_some_and(|limit| workload.retries >= limit) {
        return tx.emit(Kind::WorkloadFailed(failure));
    }
    // Capping the doublings keeps the shift from overflowing.
    let doublings = workload.quick_retries_at(tx.time).min(16);
    let pause_ms = (FIRST_PAUSE_MS << doublings).min(MAX_PAUSE_MS);
    tx.emit(Kind::WorkloadRetried(Failure { pause_ms, ..failure }))
}

/// An interruption (an end without an exit status, as when the node restarts) uses up no retry, so
/// a pod that always causes one would restart for ever and fill the log. Too many in a short time
/// therefore count as a failure.
fn is_interrupted_too_often(workload: &Workload, index: u32, now: Time) -> bool {
    let times = &workload.interrupted_at;
    let recent = times.iter().filter(|time| now - **time < INTERRUPTION_WINDOW_MS).count();
    // A node's restart interrupts many pods at once, which is not a crash loop. So only a pod that
    // was placed after the first of these interruptions can exceed the limit.
    let was_placed_since = match (workload.pod(index), times.first()) {
        (Some(pod), Some(first)) => pod.placed_at >= *first,
        _ => false,
    };
    recent >= MAX_INTERRUPTIONS && was_placed_since
}
