//! The views of workloads and their pods.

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

use super::{gpus, reasons::reason};

/// With nothing hidden.
pub fn workload(explainer: &Explainer<'_>, workload: &Workload) -> WorkloadView {
    WorkloadView {
        pods: pods(explainer.state(), workload).collect(),
        ..workload_without_pods(explainer, None, workload)
    }
}

pub(crate) fn workload_without_pods(
    explainer: &Explainer<'_>,
    grants: Option<&Grants>,
    workload: &Workload,
) -> WorkloadView {
    let (state, submitted) = (explainer.state(), &workload.submitted);
    let parts = || state.parts(workload);
    let placed = parts().find(|part| shown_pods(part).next().is_some());
    let members = workload.set.is_some().then(|| tally(state, workload));
    let at_once =
        members.map_or(1, |own| own.wanted.min(workload.spec().parallelism.unwrap_or(u32::MAX)));
    let mut pools = placed.unwrap_or(workload).pool.into_iter().chain(workload.pools());
    let sized_in = pools
        .find(|pool| state.pools.contains_key(pool))
        .unwrap_or(state.default_pool(workload.cluster));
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
        node_pool: placed.and_then(|part| part.pool).map(|pool| state.pool_name(pool).to_owned()),
        topology_level: placed.and_then(|part| part.topology_level.as_deref()).map(str::to_owned),
        gpus_requested: gpus(
            std::iter::repeat_n(explainer.request_in(workload, sized_in), at_once as usize).sum(),
        ),
        gpus_held: gpus(parts().map(Workload::held).sum()),
        simulated: placed.is_some_and(|part| shown_pods(part).any(|pod| pod.simulated)),
        created_by: workload.creator_name.to_string(),
        submitted_at: workload.submitted_at,
        first_started_at: workload.first_started_at,
        finished_at: workload.finished_at,
        waited_seconds: to_decimal(
            parts()
                .map(|part| part.waited_until(explainer.now()).unsigned_abs())
                .max()
                .unwrap_or(0),
            1000,
        ),
        place_in_queue: None,
        source_kind: Some(submitted.source_kind.clone()).filter(|kind| !kind.is_empty()),
        time_limit_seconds: workload.time_limit_seconds(),
        idle_gpu_limit_seconds: Some(submitted.idle_gpu_limit_seconds).filter(|limit| *limit > 0),
        fresh_start: parts()
            .filter_map(|part| part.fresh_start.as_ref())
            .max()
            .map(|(_, sentence)| sentence.to_string()),
        last_eviction: parts()
            .filter_map(|part| last_eviction(state, grants, part))
            .max_by_key(|own| own.time),
    }
}

fn tally(state: &State, set: &Workload) -> Tally {
    let mut tally = Tally {
        wanted: set.spec().completions.unwrap_or_else(|| set.wanted_replicas()),
        ..Tally::default()
    };
    for member in state.members(set).filter(|member| member.stage != Stage::Deleting) {
        tally.outdated += u32::from(member.submitted.revision != set.submitted.revision);
        *match member.phase() {
            Phase::Completed => &mut tally.completed,
            Phase::Failed => &mut tally.failed,
            Phase::Running => &mut tally.running,
            _ => &mut tally.waiting,
        } += 1;
    }
    tally
}

pub(crate) fn add_urls(view: &mut WorkloadView, cluster: &str, gateway: &Component) {
    let Some((spec, (scheme, authority))) = view.spec.as_ref().zip(gateway.url().split_once("://"))
    else {
        return;
    };
    let port = authority
        .rsplit_once(':')
        .and_then(|(_, port)| port.parse::<u16>().ok())
        .map(|port| format!(":{port}"));
    let at_own_host = |own| {
        let (label, domain) =
            (sites::label(&view.name, own, view.id), gateway.workload_domain.as_ref()?);
        Some((own, format!("{scheme}://{label}.{domain}{}/", port.as_deref().unwrap_or_default())))
    };
    view.urls = spec.served_ports().filter_map(at_own_host).collect();
    view.url = match spec.serving_port {
        Some(_) => {
            Some(format!("{}{SERVE_PATH}{cluster}/{}/{}/", gateway.url(), view.project, view.name))
        }
        None => spec.served_ports().next().and_then(|first| view.urls.get(&first).cloned()),
    };
}

/// A workload that is between attempts has no pods, once those of the last one have gone.
fn shown_pods(workload: &Workload) -> impl Iterator<Item = &Pod> {
    let between_attempts =
        matches!(workload.stage, Stage::Waiting | Stage::Held | Stage::Suspended);
    workload.pods.iter().filter(move |pod| pod.is_live() || !between_attempts)
}

pub(crate) fn pods<'a>(state: &'a State, workload: &'a Workload) -> impl Iterator<Item = PodView> {
    state.parts(workload).flat_map(|part| shown_pods(part).map(move |pod| (part, pod))).map(
        |(workload, pod)| PodView {
            name: format!("{}-{}", workload.name(), workload.pod_number(pod.index)),
            index: workload.pod_number(pod.index),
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
            uid: workload.user_of(pod).uid.filter(|_| !pod.shares_user),
        },
    )
}

pub(super) fn live_status(pod: &Pod) -> Option<&PodStatus> {
    pod.status.as_deref().filter(|_| pod.is_live())
}

pub(crate) fn exit_code(workload: &Workload) -> Option<i32> {
    match workload.stage {
        Stage::Completed => Some(0),
        Stage::Failed => workload.last_failure.as_ref()?.end.as_ref()?.exit_code,
        _ => None,
    }
}

pub(crate) fn last_eviction(
    state: &State,
    grants: Option<&Grants>,
    workload: &Workload,
) -> Option<EvictionView> {
    let past = workload.last_eviction.as_ref()?;
    let hidden = past
        .for_project
        .zip(grants)
        .is_some_and(|(project, grants)| !grants.reads(Noun::Workloads, state, project.0));
    Some(EvictionView {
        time: past.time,
        rule: past.eviction.rule,
        victim: state.full_name(workload),
        by: (past.eviction.rule().is_preemption() && !hidden).then(|| past.cause.clone()),
        message: eviction_sentence(
            &past.eviction,
            if hidden { HIDDEN_WORKLOAD } else { &past.cause },
            &past.queue,
        ),
    })
}
