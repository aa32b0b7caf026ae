//! The part of the fold that carries a workload's news to its set and to its dependants, and marks them for overseeing.

use std::sync::Arc;

use allot_bus_schemas::WorkloadKind;

use super::{Stage, Workload};
use crate::{Corrupt, State, Touched, WorkloadId};

pub(super) fn enlist(state: &mut State, workload: &Workload) {
    state.dependants.extend(workload.awaited.iter().map(|other| (*other, workload.id())));
    if workload.set.is_some() && workload.submitted.kind() == WorkloadKind::Inference {
        state.services.insert(workload.id());
    }
}

pub(super) fn tell(
    state: &mut State,
    id: WorkloadId,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    let workload = state.workload(id)?.clone();
    touched.overseen.extend(workload.is_overseen().then_some(id));
    tell_set(state, &workload, true, touched);
    if matches!(workload.stage, Stage::Completed | Stage::Failed | Stage::Deleting) {
        tell_dependants(state, &workload, touched);
    }
    Ok(())
}

pub(super) fn part_from(state: &mut State, gone: &Workload, touched: &mut Touched) {
    tell_set(state, gone, false, touched);
    tell_dependants(state, gone, touched);
    state.services.remove(&gone.id());
    for other in &gone.awaited {
        state.dependants.remove(&(*other, gone.id()));
    }
}

fn tell_set(state: &mut State, member: &Workload, is_present: bool, touched: &mut Touched) {
    let Some(own) = member.member_of else { return };
    let Some(set) = state.workloads.get_mut(&own.set).map(Arc::make_mut) else { return };
    set.set.iter_mut().for_each(|set| set.note(own.number, is_present.then_some(member)));
    set.first_started_at = set.first_started_at.or(member.first_started_at);
    touched.overseen.insert(own.set);
}

fn tell_dependants(state: &mut State, ended: &Workload, touched: &mut Touched) {
    let all = (ended.id(), WorkloadId(0))..=(ended.id(), WorkloadId(u64::MAX));
    for pair @ (_, id) in state.dependants.range(all).copied().collect::<Vec<_>>() {
        state.dependants.remove(&pair);
        touched.overseen.insert(id);
        if let Some(dependant) =
            state.workloads.get_mut(&id).filter(|_| ended.stage == Stage::Completed)
        {
            Arc::make_mut(dependant).awaited.retain(|other| *other != ended.id());
        }
    }
}
