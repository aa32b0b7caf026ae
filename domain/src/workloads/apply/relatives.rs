//! Passes a change to a workload on to the set that it belongs to (a sweep, or an inference
//! workload with replicas) and to the workloads that wait for it, and marks them so that
//! [`crate::workloads::reconcile`] looks at them.

use std::sync::Arc;

use allot_bus_schemas::WorkloadKind;

use crate::{
    Corrupt, State, Touched, WorkloadId,
    workloads::{Set, Stage, Workload},
};

/// Adds a new workload to the state's indexes of dependants and of services (inference workloads
/// with replicas).
pub(super) fn register(state: &mut State, workload: &Workload) {
    for dependency in &workload.awaited {
        state.dependants.insert((*dependency, workload.id()));
    }
    if workload.set.is_some() && workload.submitted.kind() == WorkloadKind::Inference {
        state.services.insert(workload.id());
    }
}

pub(super) fn propagate_change(
    state: &mut State,
    id: WorkloadId,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    let workload = state.workload(id)?.clone();
    if workload.needs_reconciling() {
        touched.to_reconcile.insert(id);
    }
    update_set(state, &workload, touched, |set, number| set.update_member(number, &workload));
    if matches!(workload.stage, Stage::Completed | Stage::Failed | Stage::Deleting) {
        wake_dependants(state, &workload, touched);
    }
    Ok(())
}

pub(super) fn propagate_removal(state: &mut State, removed: &Workload, touched: &mut Touched) {
    update_set(state, removed, touched, Set::remove_member);
    wake_dependants(state, removed, touched);
    state.services.remove(&removed.id());
    for dependency in &removed.awaited {
        state.dependants.remove(&(*dependency, removed.id()));
    }
}

/// Calls `update` with the member's set and the member's number in that set. Does nothing if the
/// workload is not a member, or if its set has been removed.
fn update_set(
    state: &mut State,
    member: &Workload,
    touched: &mut Touched,
    update: impl FnOnce(&mut Set, u32),
) {
    let Some(membership) = member.member_of else { return };
    let Some(parent) = state.workloads.get_mut(&membership.set) else { return };
    let parent = Arc::make_mut(parent);
    if let Some(set) = &mut parent.set {
        update(set, membership.number);
    }
    parent.first_started_at = parent.first_started_at.or(member.first_started_at);
    touched.to_reconcile.insert(membership.set);
}

/// Marks the workloads that wait for `ended` for reconciling. If `ended` did not complete, it stays
/// in its dependants' `awaited`, and `reconcile` fails them.
fn wake_dependants(state: &mut State, ended: &Workload, touched: &mut Touched) {
    let range = (ended.id(), WorkloadId(0))..=(ended.id(), WorkloadId(u64::MAX));
    let dependant_ids: Vec<_> = state.dependants.range(range).map(|(_, id)| *id).collect();
    for id in dependant_ids {
        state.dependants.remove(&(ended.id(), id));
        touched.to_reconcile.insert(id);
        if ended.stage == Stage::Completed
            && let Some(dependant) = state.workloads.get_mut(&id)
        {
            Arc::make_mut(dependant).awaited.retain(|awaited| *awaited != ended.id());
        }
    }
}
