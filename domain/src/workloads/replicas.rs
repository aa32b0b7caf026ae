//! Keeps an inference workload at its number of replicas, and replaces them without a gap in
//! service. The inference workload is called the *set*, and each replica is a workload of its own,
//! a *member*.
//!
//! A replica is *outgoing* when an update has outdated it, or when its node has been drained. Its
//! replacement is added first, and the outgoing replica is removed once enough others are ready. A
//! removed replica leaves the gateway's route at once, and its agent lets its open requests finish.
//! If there is no capacity for a replacement, one outgoing replica at a time is removed early.
//! Requests that then find no ready replica wait at the gateway.

use std::{cmp::Reverse, sync::Arc};

use allot_bus_schemas::{Refusal, Scale, change::Kind};

use super::{
    Stage, Workload,
    ending::{failure_for_set, remove_or_stop},
    set::add_members,
};
use crate::{Corrupt, Transaction, WorkloadId};

/// An update adds a quarter of the replicas at a time, as a Kubernetes Deployment does by default.
const SURGE_DIVISOR: usize = 4;

/// Asks the scheduler whether a waiting replica (the first argument) does not fit now, but would
/// fit if a running one (the second) left.
pub type WouldFitInsteadOf<'a> = &'a dyn Fn(&Workload, &Workload) -> bool;

impl Workload {
    pub fn wanted_replicas(&self) -> u32 {
        let autoscaling = self.spec().autoscaling.unwrap_or_default();
        let scaled_to = self.set.as_ref().and_then(|set| set.scaled_to);
        let wanted = scaled_to.or(autoscaling.initial_replicas).unwrap_or(1);
        wanted.min(autoscaling.max_replicas()).max(autoscaling.min_replicas())
    }
}

/// Decides the autoscaler's request. The state may have moved on since the autoscaler read it, so a
/// request that no longer applies is ignored.
pub(crate) fn scale(tx: &mut Transaction, scale: &Scale) -> Result<(), Refusal> {
    if let Some(set) = tx.state.workloads.get(&WorkloadId(scale.workload_id))
        && set.stage == Stage::Supervising
        && set.wanted_replicas() != scale.replicas
    {
        tx.emit(Kind::WorkloadScaled(scale.clone()))?;
    }
    Ok(())
}

pub(super) fn reconcile(
    tx: &mut Transaction,
    set: &Workload,
    would_fit_instead_of: WouldFitInsteadOf<'_>,
) -> Result<(), Corrupt> {
    let (deleting, members): (Vec<_>, Vec<_>) =
        tx.state.members(set).cloned().partition(|member| member.stage == Stage::Deleting);
    if set.stage != Stage::Supervising {
        for member in &members {
            // A finished set keeps its finished replicas, whose output shows why it ended.
            if set.stage == Stage::Suspended || member.finished_at.is_none() {
                remove_or_stop(tx, member)?;
            }
        }
        return Ok(());
    }

    let mut replicas = Replicas::new(set, members);
    let mut removable = replicas.removable_outgoing();
    // A replica that is already stopping will free capacity, so no other has to go early yet.
    if deleting.is_empty() && replicas.must_remove_one_early(would_fit_instead_of) {
        removable += 1;
    }
    for replica in replicas.take_surplus(removable) {
        remove_or_stop(tx, &replica)?;
    }

    let count = replicas.count_to_add();
    if count > 0 || !replicas.all_are_over() {
        return add_members(tx, set, count);
    }
    match replicas.current.iter().rfind(|replica| replica.stage == Stage::Failed) {
        Some(failed) => tx.emit(Kind::WorkloadFailed(failure_for_set(failed))),
        None => tx.emit(Kind::WorkloadCompleted(set.id().into())),
    }
}

/// The replicas of one set. Each list has the least useful replica first.
struct Replicas {
    wanted: usize,
    current: Vec<Arc<Workload>>,
    outgoing: Vec<Arc<Workload>>,
}

impl Replicas {
    fn new(set: &Workload, mut members: Vec<Arc<Workload>>) -> Self {
        members.sort_by_key(|member| {
            let is_placed = member.stage == Stage::Placed;
            let is_unfinished = member.finished_at.is_none();
            let may_stay = member.replace_by.is_none();
            let newest_first = Reverse(member.id());
            (member.is_ready(), is_placed, is_unfinished, may_stay, newest_first)
        });
        let (current, outgoing) = members.into_iter().partition(|member| {
            member.submitted.revision == set.submitted.revision && member.replace_by.is_none()
        });
        Self { wanted: set.wanted_replicas() as usize, current, outgoing }
    }

    fn ready_count(&self) -> usize {
        self.current.iter().chain(&self.outgoing).filter(|replica| replica.is_ready()).count()
    }

    /// Counts the outgoing replicas that can go without leaving fewer ready than are wanted.
    fn removable_outgoing(&self) -> usize {
        let unready = self.outgoing.iter().filter(|replica| !replica.is_ready()).count();
        unready + self.ready_count().saturating_sub(self.wanted)
    }

    /// Returns whether an outgoing replica has to go before its replacement is ready, because there
    /// is no capacity for the replacement.
    fn must_remove_one_early(&self, would_fit_instead_of: WouldFitInsteadOf<'_>) -> bool {
        let is_stuck = |replica: &Workload| {
            replica.stage == Stage::Waiting && replica.held_placement.is_none()
        };
        let Some(stuck) = self.current.iter().find(|replica| is_stuck(replica)) else {
            return false;
        };
        let Some(leaving) = self.outgoing.iter().find(|replica| replica.is_ready()) else {
            return false;
        };
        if leaving.replace_by.is_some() {
            // The drained node has to be emptied in any case, so only a replacement that is on its
            // way is worth waiting for.
            let is_on_its_way = |replica: &Workload| {
                !replica.is_ready() && !replica.is_over() && !is_stuck(replica)
            };
            return !self.current.iter().any(|replica| is_on_its_way(replica));
        }
        let new_revision_fails =
            self.current.iter().any(|replica| replica.retries > 0 && !replica.is_ready());
        if new_revision_fails || self.ready_count() < self.wanted {
            return false;
        }
        // If there is just one replica, it is removed only when that is sure to let the new one
        // start.
        self.wanted > 1 || would_fit_instead_of(stuck, leaving)
    }

    /// Takes out up to `outgoing_count` outgoing replicas, and any current ones beyond the wanted
    /// number.
    fn take_surplus(&mut self, outgoing_count: usize) -> Vec<Arc<Workload>> {
        let outgoing = self.outgoing.drain(..outgoing_count.min(self.outgoing.len()));
        let too_many = self.current.drain(..self.current.len().saturating_sub(self.wanted));
        outgoing.chain(too_many).collect()
    }

    /// Counts the replicas to add now. Call it after the surplus has been taken out.
    fn count_to_add(&self) -> usize {
        // A drain should take no longer than one replica's start, so all its replacements start at
        // once.
        let drained = self.outgoing.iter().filter(|replica| replica.replace_by.is_some()).count();
        let surge = (self.wanted / SURGE_DIVISOR).max(1).max(drained);
        let allowed =
            (self.wanted + surge).saturating_sub(self.current.len() + self.outgoing.len());
        (self.wanted - self.current.len()).min(allowed)
    }

    fn all_are_over(&self) -> bool {
        self.outgoing.is_empty()
            && !self.current.is_empty()
            && self.current.iter().all(|replica| replica.is_over())
    }
}
