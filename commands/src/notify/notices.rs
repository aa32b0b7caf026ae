//! Working out which notices a commit, or the passing of time, causes for each notification
//! channel.

use std::ops::Range;

use allot_bus_schemas::{
    Channel, Commit, GpuCondition, Notice, NoticeKind, Phase, Word, change::Kind,
    units::format_time,
};
use allot_domain::{
    State, Time, Touched, WorkloadId,
    access::Place,
    assets::channels::{wants, warning_ms},
    entity_of,
    nodes::Node,
    outcomes::{HIDDEN_WORKLOAD, eviction_sentence, failure_sentence},
    workloads::Workload,
};

/// Notices, each paired with the id of the channel that is to get it.
pub type Addressed = Vec<(u64, Notice)>;

fn channels(state: &State) -> impl Iterator<Item = (u64, Place, &Channel)> {
    let assets = state.channels.iter().filter_map(|id| state.assets.get(id));
    assets
        .filter_map(|asset| Some((asset.id, state.place(asset.scope_id)?, asset.channel.as_ref()?)))
}

/// Returns the notices for a commit. [`warnings`] has been called for all times before
/// `warned_until`.
pub fn of_commit(
    before: &State,
    after: &State,
    commit: &Commit,
    touched: &Touched,
    warned_until: Time,
) -> Addressed {
    let mut found = Vec::new();
    let mut addressed = Addressed::new();
    for kind in commit.events.iter().filter_map(|event| event.change.as_ref()?.kind.as_ref()) {
        let id = entity_of(kind).1;
        if matches!(kind, Kind::AssetCreated(_) | Kind::AssetUpdated(_))
            && after.channels.contains(&id)
        {
            let message = format!("This channel is set, as {}", after.assets[&id].name);
            addressed.push((
                id,
                Notice { kind: NoticeKind::ChannelSet.into(), message, ..Notice::default() },
            ));
        }
        let holder = [after, before]
            .into_iter()
            .find_map(|state| Some((state, state.workloads.get(&WorkloadId(id))?)));
        found.extend(holder.and_then(|(state, workload)| of_event(state, workload, kind)));
    }
    for workload in touched.workloads.iter().filter_map(|id| after.workloads.get(id)) {
        let old = before.workloads.get(&workload.id());
        let was_starting =
            old.is_none_or(|old| matches!(old.phase(), Phase::Pending | Phase::Initializing));
        if was_starting && workload.is_ready() && is_first_to_run(before, after, workload) {
            found.push(about(after, workload, NoticeKind::Running, "is running"));
        }
        // If the time limit is new and its warning would have been due already, it is sent now.
        if let Some(end) =
            workload.runs_until().filter(|end| old.and_then(|old| old.runs_until()) != Some(*end))
        {
            addressed.extend(warn(after, workload, end, Time::MIN..warned_until));
        }
    }
    for id in &touched.configured {
        found.extend(
            before
                .nodes
                .get(id)
                .zip(after.nodes.get(id))
                .into_iter()
                .flat_map(|(old, new)| of_node(after, old, new)),
        );
    }
    for (place, notice) in found {
        let recipients = channels(after)
            .filter(|(_, scope, channel)| scope.contains(place) && wants(channel, notice.kind()));
        addressed.extend(recipients.map(|(id, ..)| (id, notice.clone())));
    }
    for (number, (_, notice)) in
        addressed.iter_mut().enumerate().filter(|(_, (_, notice))| notice.id.is_empty())
    {
        notice.id = format!("{}-{number}", commit.position);
        notice.position = commit.position;
        notice.time = commit.time;
    }
    addressed
}

/// Whether a workload that has just started deserves a "running" notice. Of a sweep's runs or a
/// model's replicas, only the first to run does.
fn is_first_to_run(before: &State, after: &State, workload: &Workload) -> bool {
    let first_to_run = |state: &State| {
        let mut members = state.members(state.workloads.get(&workload.named_id())?);
        let first =
            members.find(|member| member.is_ready() || member.phase() == Phase::Completed)?;
        Some(first.id())
    };
    workload.member_of.is_none()
        || (first_to_run(before).is_none() && first_to_run(after) == Some(workload.id()))
}

/// Returns the warnings of time limits that fall due in the period. The state must not have changed
/// during it.
pub fn warnings(state: &State, period: Range<Time>) -> Addressed {
    let horizon =
        period.end + channels(state).map(|(.., channel)| warning_ms(channel)).max().unwrap_or(0);
    let limited = state
        .due_between(period.start..horizon)
        .filter_map(|workload| Some((workload, workload.runs_until()?)));
    limited.flat_map(|(workload, end)| warn(state, workload, end, period.clone())).collect()
}

fn warn(state: &State, workload: &Workload, end: Time, period: Range<Time>) -> Addressed {
    let kind = NoticeKind::TimeLimitNear;
    let place = state.place_or_account(workload.project().0);
    let is_due = |channel| wants(channel, kind) && period.contains(&(end - warning_ms(channel)));
    let notice = |channel| Notice {
        id: format!("{}-{end}", workload.id().0),
        position: state.head.position,
        time: state.head.time.max(end - warning_ms(channel)),
        ends_at: Some(end),
        ..about(state, workload, kind, &format!("reaches its time limit at {}", format_time(end))).1
    };
    let recipients =
        channels(state).filter(|(_, scope, channel)| scope.contains(place) && is_due(channel));
    recipients.map(|(id, _, channel)| (id, notice(channel))).collect()
}

fn of_event(state: &State, workload: &Workload, event: &Kind) -> Option<(Place, Notice)> {
    let (kind, news) = match event {
        Kind::WorkloadEvicted(eviction) => {
            let past = workload.last_eviction.as_ref()?;
            let is_for_another_project =
                past.for_project.is_some_and(|project| project != workload.project());
            let cause = if is_for_another_project { HIDDEN_WORKLOAD } else { &past.cause };
            (
                NoticeKind::Evicted,
                format!("was {}", eviction_sentence(eviction, cause, &past.queue)),
            )
        }
        _ if workload.member_of.is_some() => return None,
        Kind::WorkloadSubmitted(_) => {
            (NoticeKind::Submitted, format!("was submitted by {}", workload.creator_name))
        }
        Kind::WorkloadCompleted(_) => (NoticeKind::Completed, "has completed".into()),
        Kind::WorkloadFailed(failure) => {
            (NoticeKind::Failed, format!("has failed: {}", failure_sentence(failure)))
        }
        Kind::WorkloadSuspended(_) => (NoticeKind::Stopped, "was stopped".into()),
        Kind::LimitReached(reached) => {
            (NoticeKind::Stopped, format!("was stopped at its {}", reached.limit().word()))
        }
        Kind::WorkloadDeleted(_) => (NoticeKind::Deleted, "was deleted".into()),
        _ => return None,
    };
    Some(about(state, workload, kind, &news))
}

fn about(state: &State, workload: &Workload, kind: NoticeKind, news: &str) -> (Place, Notice) {
    let member =
        workload.member_of.map(|member| format!(", {} {},", workload.member_noun(), member.number));
    let notice = Notice {
        kind: kind.into(),
        message: format!(
            "Workload {}{} {news}",
            state.full_name(workload),
            member.unwrap_or_default()
        ),
        cluster: state.cluster_name(workload.cluster.0).to_owned(),
        project: state.project_name(workload.project()).to_owned(),
        workload: workload.name().to_owned(),
        workload_id: workload.named_id().0,
        user: workload.creator_name.to_string(),
        ..Notice::default()
    };
    (state.place_or_account(workload.project().0), notice)
}

fn of_node(state: &State, old: &Node, new: &Node) -> Vec<(Place, Notice)> {
    let about = |kind: NoticeKind, gpu: &str, news: &str| {
        let cluster = state.cluster_name(new.cluster.0).to_owned();
        let node = new.name.to_string();
        let message = format!("Node {node} {news}");
        (
            Place::of_cluster(new.cluster.0),
            Notice {
                kind: kind.into(),
                message,
                cluster,
                node,
                gpu: gpu.to_owned(),
                ..Notice::default()
            },
        )
    };
    let has_reported = old.inventory.cpu_millicores > 0;
    let contact = match (old.ready, new.ready) {
        (true, false) => Some(about(NoticeKind::NodeLost, "", "has stopped answering")),
        (false, true) if has_reported => Some(about(NoticeKind::NodeBack, "", "answers again")),
        _ => None,
    };
    let faults = new.inventory.gpus.iter().filter_map(|gpu| {
        let fault = gpu.withheld.as_ref().filter(|withheld| {
            matches!(withheld.condition(), GpuCondition::Faulty | GpuCondition::DriverSilent)
        })?;
        let was =
            old.gpu(gpu.number).and_then(|old| old.withheld.as_ref()).map(|old| old.condition);
        let news = format!("has a fault in GPU {}: {}", gpu.number, fault.message);
        (was != Some(fault.condition)).then(|| about(NoticeKind::GpuFault, &gpu.uuid, &news))
    });
    contact.into_iter().chain(faults).collect()
}
