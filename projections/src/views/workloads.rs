//! The views of workloads and their pods.
//!
//! A set, such as an inference service or a sweep, has no pods itself. Its view adds up its members
//! (replicas or jobs), which the state calls its parts. Any other workload is its own only part.

use allot_bus_schemas::{
    Component, EvictionView, Phase, PodStatus, PodView, Tally, WorkloadView,
    sites::{self, SERVE_PATH},
    units::to_decimal,
};
use allot_domain::{
    State,
    access::{Grants, Noun},
    outcomes::{HIDDEN_WORKLOAD, eviction_sentence},
    workloads::{Pod, Stage, Workload},
};
use allot_scheduler::Explainer;

use super::{gpus, non_empty, non_zero, reasons::reason};

/// Returns the whole view, with all its pods and with nothing hidden.
pub fn workload(explainer: &Explainer<'_>, workload: &Workload) -> WorkloadView {
    WorkloadView {
        pods: pods(explainer.state(), workload).collect(),
        ..workload_without_pods(explainer, None, workload)
    }
}

/// Returns the view without its pods, which may not fit on one page. With `grants`, it hides the
/// names of other workloads that the caller may not see.
pub(crate) fn workload_without_pods(
    explainer: &Explainer<'_>,
    grants: Option<&Grants>,
    workload: &Workload,
) -> WorkloadView {
    let state = explainer.state();
    let submitted = &workload.submitted;
    let parts = || state.parts(workload);
    let placed_part = parts().find(|part| shown_pods(part).next().is_some());
    let members = if workload.set.is_some() { Some(count_members(state, workload)) } else { None };

    // What a request amounts to depends on the pool, so it is sized for the pool where the workload
    // runs, or else for the first that it asks for.
    let current_pool = placed_part.unwrap_or(workload).pool;
    let pool = current_pool
        .into_iter()
        .chain(workload.pools())
        .find(|pool| state.pools.contains_key(pool))
        .unwrap_or(state.default_pool(workload.cluster));
    let concurrent_parts = match members {
        Some(members) => members.wanted.min(workload.spec().parallelism.unwrap_or(u32::MAX)),
        None => 1,
    };
    let request_per_part = explainer.request_in(workload, pool);
    let requested = std::iter::repeat_n(request_per_part, concurrent_parts as usize).sum();

    let longest_wait_ms =
        parts().map(|part| part.waited_until(explainer.now()).unsigned_abs()).max().unwrap_or(0);
    let place = state.place_or_account(workload.project().0);
    WorkloadView {
        department: super::department_name(state, place.department),
        lineage: place.lineage(),
        id: submitted.id,
        name: submitted.name.clone(),
        project: state.project_name(workload.project()).to_owned(),
        kind: submitted.kind,
        phase: workload.phase().into(),
        reason: reason(explainer, grants, workload),
        preemptions: parts().map(|part| part.preemptions).sum(),
        retries: parts().map(|part| part.retries).sum(),
        exit_code: exit_code(workload),
        url: None,
        urls: Default::default(),
        members,
        traffic: None,
        estimated_start_at: None,
        spec: submitted.spec.clone(),
        master_spec: submitted.master_spec.clone(),
        leader_spec: submitted.leader_spec.clone(),
        pods: Vec::new(),
        node_pool: placed_part
            .and_then(|part| part.pool)
            .map(|pool| state.pool_name(pool).to_owned()),
        topology_level: placed_part
            .and_then(|part| part.topology_level.as_deref())
            .map(str::to_owned),
        gpus_requested: gpus(requested),
        gpus_held: gpus(parts().map(Workload::held).sum()),
        simulated: placed_part.is_some_and(|part| shown_pods(part).any(|pod| pod.simulated)),
        created_by: workload.creator_name.to_string(),
        submitted_at: workload.submitted_at,
        first_started_at: workload.first_started_at,
        finished_at: workload.finished_at,
        waited_seconds: to_decimal(longest_wait_ms, 1000),
        place_in_queue: None,
        source_kind: non_empty(submitted.source_kind.clone()),
        time_limit_seconds: workload.time_limit_seconds(),
        idle_gpu_limit_seconds: non_zero(submitted.idle_gpu_limit_seconds),
        fresh_start: parts()
            .filter_map(|part| part.fresh_start.as_ref())
            .max()
            .map(|(_, sentence)| sentence.to_string()),
        last_eviction: parts()
            .filter_map(|part| last_eviction(state, grants, part))
            .max_by_key(|eviction| eviction.time),
    }
}

fn count_members(state: &State, set: &Workload) -> Tally {
    let mut tally = Tally {
        wanted: set.spec().completions.unwrap_or_else(|| set.wanted_replicas()),
        ..Tally::default()
    };
    for member in state.members(set).filter(|member| member.stage != Stage::Deleting) {
        if member.submitted.revision != set.submitted.revision {
            tally.outdated += 1;
        }
        match member.phase() {
            Phase::Completed => tally.completed += 1,
            Phase::Failed => tally.failed += 1,
            Phase::Running => tally.running += 1,
            _ => tally.waiting += 1,
        }
    }
    tally
}

/// Fills in the URLs at which the gateway serves the workload's ports.
pub(crate) fn add_urls(view: &mut WorkloadView, cluster: &str, gateway: &Component) {
    let Some(spec) = &view.spec else { return };
    let Some((scheme, authority)) = gateway.url().split_once("://") else { return };
    let gateway_port = authority.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    let port_suffix = gateway_port.map(|port| format!(":{port}")).unwrap_or_default();

    // With a workload domain, each port has a host name of its own.
    if let Some(domain) = &gateway.workload_domain {
        for port in spec.served_ports() {
            let label = sites::label(&view.name, port, view.id);
            view.urls.insert(port, format!("{scheme}://{label}.{domain}{port_suffix}/"));
        }
    }
    view.url = if spec.serving_port.is_some() {
        Some(format!("{}{SERVE_PATH}{cluster}/{}/{}/", gateway.url(), view.project, view.name))
    } else {
        spec.served_ports().next().and_then(|first| view.urls.get(&first).cloned())
    };
}

/// Between two attempts, a workload shows only those pods of the last attempt that have not ended
/// yet.
fn shown_pods(workload: &Workload) -> impl Iterator<Item = &Pod> {
    let between_attempts =
        matches!(workload.stage, Stage::Waiting | Stage::Held | Stage::Suspended);
    workload.pods.iter().filter(move |pod| pod.is_live() || !between_attempts)
}

pub(crate) fn pods<'a>(state: &'a State, workload: &'a Workload) -> impl Iterator<Item = PodView> {
    state.parts(workload).flat_map(|part| shown_pods(part).map(move |pod| pod_view(part, pod)))
}

fn pod_view(workload: &Workload, pod: &Pod) -> PodView {
    let number = workload.pod_number(pod.index);
    PodView {
        name: format!("{}-{number}", workload.name()),
        index: number,
        attempt: pod.attempt,
        node: pod.node_name.to_string(),
        phase: pod.phase().into(),
        stopping: pod.stopping && pod.is_live(),
        gpus: pod.gpu_uuids.iter().map(ToString::to_string).collect(),
        exit_code: pod.end.as_ref().and_then(|end| end.exit_code),
        readiness: live_status(pod).map_or(0, |status| status.readiness),
        ports: live_status(pod).map(|status| status.ports.clone()).unwrap_or_default(),
        gpu_memory_enforcement: pod
            .status
            .as_ref()
            .map_or(0, |status| status.gpu_memory_enforcement),
        uid: if pod.shares_user { None } else { workload.user_of(pod).uid },
    }
}

/// Returns what the agent last reported of the pod, unless the pod has ended.
pub(super) fn live_status(pod: &Pod) -> Option<&PodStatus> {
    if pod.is_live() { pod.status.as_deref() } else { None }
}

pub(crate) fn exit_code(workload: &Workload) -> Option<i32> {
    match workload.stage {
        Stage::Completed => Some(0),
        Stage::Failed => workload.last_failure.as_ref()?.end.as_ref()?.exit_code,
        _ => None,
    }
}

/// With `grants`, the preempting workload is named only if the caller may see it.
pub(crate) fn last_eviction(
    state: &State,
    grants: Option<&Grants>,
    workload: &Workload,
) -> Option<EvictionView> {
    let last = workload.last_eviction.as_ref()?;
    let is_cause_hidden = match (last.for_project, grants) {
        (Some(project), Some(grants)) => !grants.reads(Noun::Workloads, state, project.0),
        _ => false,
    };
    let cause = if is_cause_hidden { HIDDEN_WORKLOAD } else { &last.cause };
    let names_preemptor = last.eviction.rule().is_preemption() && !is_cause_hidden;
    Some(EvictionView {
        time: last.time,
        rule: last.eviction.rule,
        victim: state.full_name(workload),
        by: if names_preemptor { Some(last.cause.clone()) } else { None },
        message: eviction_sentence(&last.eviction, cause, &last.queue),
    })
}
