//! Keeping an inference workload at its number of replicas, and replacing them without a gap.
//!
//! A replica is outgoing when an update has outdated it, or when its node has been drained. Its replacement is added
//! first, and it is retired once enough others are ready. A retired replica leaves the gateway's route at once, and
//! its agent lets its open requests finish. Where a replacement finds no room, one outgoing replica at a time is
//! retired early, and requests that find no ready replica wait at the gateway.

use std::{cmp::Reverse, sync::Arc};

use allot_bus_schemas::{Refusal, Scale, change::Kind};

use super::{Stage, Workload, oversee::failure_of, set::add_members, steer::remove_or_stop};
use crate::{Corrupt, Transaction, WorkloadId};

/// An update adds this fraction of the replicas at a time, and at least one.
const SURGE_DIVISOR: usize = 4;

/// The scheduler's answer to whether a waiting replica does not fit now, but would if a running one left.
pub type NeedsPlaceOf<'a> = &'a dyn Fn(&Workload, &Workload) -> bool;

impl Workload {
    pub fn wanted_replicas(&self) -> u32 {
        let bounds = self.spec().autoscaling.unwrap_or_default();
        let stated = self
            .set
            .as_ref()
            .and_then(|set| set.scaled_to)
            .or(bounds.initial_replicas)
            .unwrap_or(1);
        stated.min(bounds.max_replicas()).max(bounds.min_replicas())
    }
}

/// The autoscaler decides on a state that may have moved on, so what no longer applies changes nothing.
pub(crate) fn scale(tx: &mut Transaction, scale: &Scale) -> Result<(), Refusal> {
    let applies = |set: &Arc<Workload>| {
        set.stage == Stage::Supervising && set.wanted_replicas() != scale.replicas
    };
    if tx.state.workloads.get(&WorkloadId(scale.workload_id)).is_some_and(applies) {
        tx.emit(Kind::WorkloadScaled(scale.clone()))?;
    }
    Ok(())
}

pub(super) fn oversee(
    tx: &mut Transaction,
    set: &Workload,
    needs_place_of: NeedsPlaceOf<'_>,
) -> Result<(), Corrupt> {
    let members = tx.state.members(set).filter(|member| member.stage != Stage::Deleting).cloned();
    if set.stage != Stage::Supervising {
        // Those that made it fail stay, for their output.
        let leaving: Vec<_> = members
            .filter(|member| set.stage == Stage::Suspended || member.finished_at.is_none())
            .collect();
        return leaving.iter().try_for_each(|member| remove_or_stop(tx, member));
    }
    let mut replicas = Replicas::of(set, members);
    let is_one_leaving = tx.state.members(set).any(|member| member.stage == Stage::Deleting);
    let gives_way = !is_one_leaving && replicas.must_give_way(needs_place_of);
    for replica in replicas.take_surplus(gives_way) {
        remove_or_stop(tx, &replica)?;
    }

    let Replicas { wanted, current, outgoing } = replicas;
    // A drain should not take longer than one replica's start, so all of its replacements start at once.
    let drained = outgoing.iter().filter(|replica| replica.replace_by.is_some()).count();
    let surge = (wanted / SURGE_DIVISOR).max(1).max(drained);
    let may_add = (wanted + surge).saturating_sub(current.len() + outgoing.len());
    match (wanted - current.len()).min(may_add) {
        0 if outgoing.is_empty()
            && !current.is_empty()
            && current.iter().all(|member| member.is_over()) =>
        {
            let failed = current.iter().rfind(|member| member.stage == Stage::Failed);
            let failure = failed.map(|member| Kind::WorkloadFailed(failure_of(member)));
            tx.emit(failure.unwrap_or(Kind::WorkloadCompleted(set.id().into())))
        }
        count => add_members(tx, set, count),
    }
}

/// The members of one set. Each list has the least useful replica first.
struct Replicas {
    wanted: usize,
    current: Vec<Arc<Workload>>,
    outgoing: Vec<Arc<Workload>>,
}

impl Replicas {
    fn of(set: &Workload, members: impl Iterator<Item = Arc<Workload>>) -> Self {
        let mut members: Vec<_> = members.collect();
        members.sort_by_key(|member| {
            let is_placed = member.stage == Stage::Placed;
            let may_stay = member.replace_by.is_none();
            (
                member.is_ready(),
                is_placed,
                member.finished_at.is_none(),
                may_stay,
                Reverse(member.id()),
            )
        });
        let (current, outgoing) = members.into_iter().partition(|member| {
            member.submitted.revision == set.submitted.revision && member.replace_by.is_none()
        });
        Self { wanted: set.wanted_replicas() as usize, current, outgoing }
    }

    /// Whether an outgoing replica has to go before its replacement is ready, because that has found no room.
    fn must_give_way(&self, needs_place_of: NeedsPlaceOf<'_>) -> bool {
        let has_no_room =
            |replica: &Workload| replica.stage == Stage::Waiting && replica.room.is_none();
        let Some(waiting) = self.current.iter().find(|replica| has_no_room(replica)) else {
            return false;
        };
        let Some(leaving) = self.outgoing.iter().find(|replica| replica.is_ready()) else {
            return false;
        };
        if leaving.replace_by.is_some() {
            // The node has to be emptied in any case, so only a replacement that is on its way is worth waiting for.
            return self
                .current
                .iter()
                .all(|replica| replica.is_ready() || replica.is_over() || has_no_room(replica));
        }
        let keeps_failing =
            self.current.iter().any(|replica| replica.retries > 0 && !replica.is_ready());
        if keeps_failing || self.ready() < self.wanted {
            return false;
        }
        // The last replica goes only if that is sure to let the new one start.
        self.wanted > 1 || needs_place_of(waiting, leaving)
    }

    /// Takes out the replicas that are to be retired now.
    fn take_surplus(&mut self, gives_way: bool) -> Vec<Arc<Workload>> {
        let unready = self.outgoing.iter().filter(|replica| !replica.is_ready()).count();
        let retired = unready + self.ready().saturating_sub(self.wanted) + usize::from(gives_way);
        let outgoing = self.outgoing.drain(..retired.min(self.outgoing.len()));
        let beyond_wanted = self.current.drain(..self.current.len().saturating_sub(self.wanted));
        outgoing.chain(beyond_wanted).collect()
    }

    fn ready(&self) -> usize {
        self.current.iter().chain(&self.outgoing).filter(|replica| replica.is_ready()).count()
    }
}
