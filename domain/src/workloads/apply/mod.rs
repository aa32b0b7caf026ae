//! Applies the events about workloads to the state.
//!
//! This file adds and removes workloads. Every other event edits an existing workload through a
//! [`Change`], whose methods are in `stages.rs` and `pods.rs`.
//!
//! A *set* is a workload that has no pods of its own: a sweep (many runs of one command), or an
//! inference workload with replicas. Each run or replica is a workload too, called a *member*.

mod pods;
mod relatives;
mod stages;

use std::sync::{Arc, LazyLock};

use allot_bus_schemas::{Actor, EntityType, MemberAdded, WorkloadSubmitted};

use super::{Membership, Stage, Workload};
use crate::{ClusterId, Corrupt, ProjectId, State, Time, Touched, WorkloadId};

/// Fills a workload's slot in the state while the workload is being changed. New workloads start as
/// a clone of it, which saves allocating the defaults that they replace at once.
static EMPTY: LazyLock<Arc<Workload>> = LazyLock::new(Arc::default);

/// A workload that an event is changing, together with the rest of the state.
pub(crate) struct Change<'a> {
    state: &'a mut State,
    workload: &'a mut Workload,
    time: Time,
    touched: &'a mut Touched,
}

/// Changes an existing workload, and keeps its deadline, its set and its dependants up to date.
pub(crate) fn change(
    state: &mut State,
    id: WorkloadId,
    time: Time,
    touched: &mut Touched,
    apply: impl FnOnce(&mut Change<'_>) -> Result<(), Corrupt>,
) -> Result<(), Corrupt> {
    touched.workloads.insert(id);
    // The workload is taken out of the state, so that both can be borrowed mutably at once.
    let slot = state.workloads.get_mut(&id).ok_or(Corrupt::Missing("workload", id.0))?;
    let mut taken_out = std::mem::replace(slot, EMPTY.clone());
    let workload = Arc::make_mut(&mut taken_out);
    if let Some(deadline) = workload.deadline() {
        state.deadlines.remove(&(deadline, id));
    }

    let applied = apply(&mut Change { state, workload, time, touched });

    // Only a replica has a deadline for becoming ready. Membership is tested first because finding
    // the phase of a workload with many pods is slow.
    if workload.member_of.is_none() || workload.is_ready() {
        workload.unready_since = None;
    }
    if let Some(deadline) = workload.deadline() {
        state.deadlines.insert((deadline, id));
    }
    state.workloads.insert(id, taken_out);
    applied?;
    relatives::propagate_change(state, id, touched)
}

pub(crate) fn add(
    state: &mut State,
    submitted: &WorkloadSubmitted,
    creator: Actor,
    trace_parent: &str,
    time: Time,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    let project_id = ProjectId(submitted.project_id);
    let project =
        state.projects.get(&project_id).ok_or(Corrupt::Missing("project", project_id.0))?;
    let mut workload = Workload {
        id: WorkloadId(submitted.id),
        project: project_id,
        cluster: ClusterId(project.cluster_id),
        submitted: Arc::new(submitted.clone()),
        creator,
        creator_name: state.name_of(creator),
        submitted_at: time,
        waiting_since: time,
        set: if submitted.is_set { Some(Box::default()) } else { None },
        awaited: submitted.awaited.values().copied().map(WorkloadId).collect(),
        ..Workload::clone(&EMPTY)
    };
    workload.stage = workload.starting_stage();
    workload.set_trace_parent(trace_parent);
    relatives::register(state, &workload);
    state.claim_name(EntityType::Workload, submitted.project_id, &submitted.name, submitted.id);
    insert(state, workload, touched)
}

/// Adds a run to a sweep, or a replica to an inference workload. The new member copies the set's
/// current spec.
pub(crate) fn add_member(
    state: &mut State,
    added: MemberAdded,
    time: Time,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    let set = state.workload(WorkloadId(added.set_id))?;
    let member = Workload {
        id: WorkloadId(added.id),
        project: set.project,
        cluster: set.cluster,
        submitted: Arc::new(WorkloadSubmitted {
            id: added.id,
            is_set: false,
            ..WorkloadSubmitted::clone(&set.submitted)
        }),
        creator: set.creator,
        creator_name: set.creator_name.clone(),
        member_of: Some(Membership { set: set.id, number: added.number }),
        submitted_at: time,
        waiting_since: time,
        ..Workload::clone(&EMPTY)
    };
    state.claim_id(added.id);
    insert(state, member, touched)
}

fn insert(state: &mut State, workload: Workload, touched: &mut Touched) -> Result<(), Corrupt> {
    let id = workload.id();
    touched.workloads.insert(id);
    state.inputs += 1;
    state.workloads.insert(id, Arc::new(workload));
    relatives::propagate_change(state, id, touched)
}

/// Removes a workload that was deleted. Unlike one that is retired (dropped some time after it
/// finished), it may have been in a queue, so its removal counts as a change for the scheduler.
pub(crate) fn delete(
    state: &mut State,
    id: WorkloadId,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    state.inputs += 1;
    remove(state, id, touched)
}

/// Removes a workload from the state, together with its members if it is a set.
pub(crate) fn remove(
    state: &mut State,
    id: WorkloadId,
    touched: &mut Touched,
) -> Result<(), Corrupt> {
    touched.workloads.insert(id);
    let workload = state.workloads.remove(&id).ok_or(Corrupt::Missing("workload", id.0))?;
    if workload.member_of.is_none() {
        state.names.remove(EntityType::Workload, workload.project().0, workload.name());
    }
    if let Some(deadline) = workload.deadline() {
        state.deadlines.remove(&(deadline, id));
    }
    if let Some(finished_at) = workload.finished_at
        && let Some(finished) = state.finished.get_mut(&workload.cluster)
    {
        finished.remove(&(finished_at, id));
    }
    relatives::propagate_removal(state, &workload, touched);
    if let Some(set) = &workload.set {
        for member in set.members.values() {
            remove(state, *member, touched)?;
        }
    }
    Ok(())
}

impl Workload {
    /// Returns the stage that the workload enters when it is submitted, resumed or released from
    /// the stage `Held`.
    fn starting_stage(&self) -> Stage {
        if !self.awaited.is_empty() {
            Stage::Held
        } else if self.set.is_some() {
            Stage::Supervising
        } else {
            Stage::Waiting
        }
    }

    fn set_trace_parent(&mut self, trace_parent: &str) {
        self.trace_parent = if trace_parent.is_empty() { None } else { Some(trace_parent.into()) };
    }
}

/// Appends `new` to `list`, and drops the oldest items beyond `max`.
fn append_keeping_last<T>(list: &mut Vec<T>, new: impl IntoIterator<Item = T>, max: usize) {
    list.extend(new);
    list.drain(..list.len().saturating_sub(max));
}
