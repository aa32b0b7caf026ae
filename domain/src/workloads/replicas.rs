//! Keeping an inference workload at its number of replicas, and replacing them after an update without a gap.

use std::{cmp::Reverse, sync::Arc};

use allot_bus_schemas::{Refusal, Scale, change::Kind};

use super::{Stage, Workload, oversee::failure_of, set::add_members, steer::remove_or_stop};
use crate::{Corrupt, Transaction, WorkloadId};

/// An update adds this fraction of the replicas at a time, and at least one.
const SURGE_DIVISOR: usize = 4;

impl Workload {
    pub fn wanted_replicas(&self) -> u32 {
        let bounds = self.spec().autoscaling.unwrap_or_default();
        let stated = self.set.as_ref().and_then(|set| set.scaled_to).or(bounds.initial_replicas).unwrap_or(1);
        stated.min(bounds.max_replicas()).max(bounds.min_replicas())
    }
}

/// The autoscaler decides on a state that may have moved on, so what no longer applies changes nothing.
pub(crate) fn scale(tx: &mut Transaction, scale: &Scale) -> Result<(), Refusal> {
    let applies = |set: &Arc<Workload>| set.stage == Stage::Supervising && set.wanted_replicas() != scale.replicas;
    if tx.state.workloads.get(&WorkloadId(scale.workload_id)).is_some_and(applies) {
        tx.emit(Kind::WorkloadScaled(scale.clone()))?;
    }
    Ok(())
}

pub(super) fn oversee(tx: &mut Transaction, set: &Workload) -> Result<(), Corrupt> {
    let members = tx.state.members(set).filter(|member| member.stage != Stage::Deleting).cloned();
    if set.stage != Stage::Supervising {
        // Those that made it fail stay, for their output.
        let leaving: Vec<_> =
            members.filter(|member| set.stage == Stage::Suspended || member.finished_at.is_none()).collect();
        return leaving.iter().try_for_each(|member| remove_or_stop(tx, member));
    }
    let (mut new, mut old): (Vec<_>, Vec<_>) =
        members.partition(|member| member.submitted.revision == set.submitted.revision);
    let (wanted, ready) = (set.wanted_replicas() as usize, new.iter().chain(&old).filter(|own| own.is_ready()).count());

    // Of those that are to go, the least useful go first.
    for members in [&mut new, &mut old] {
        members.sort_by_key(|own| {
            (own.is_ready(), own.stage == Stage::Placed, own.finished_at.is_none(), Reverse(own.id()))
        });
    }
    let unready = old.iter().filter(|member| !member.is_ready()).count();
    // With no room for one more, an old replica gives up its own, unless it is the last, or a new one keeps failing.
    let is_stuck = new.iter().any(|member| member.stage == Stage::Waiting && member.room.is_none())
        && new.iter().all(|member| member.retries == 0 || member.is_ready())
        && tx.state.members(set).all(|member| member.stage != Stage::Deleting);
    let kept = if is_stuck && wanted > 1 { wanted - 1 } else { wanted };
    let leaving: Vec<_> = (old.drain(..old.len().min(unready + ready.saturating_sub(kept))))
        .chain(new.drain(..new.len().saturating_sub(wanted)))
        .collect();
    leaving.iter().try_for_each(|member| remove_or_stop(tx, member))?;

    let room = (wanted + (wanted / SURGE_DIVISOR).max(1)).saturating_sub(new.len() + old.len());
    match (wanted - new.len()).min(room) {
        0 if old.is_empty() && !new.is_empty() && new.iter().all(|member| member.is_over()) => {
            let failed = new.iter().rfind(|member| member.stage == Stage::Failed);
            let failure = failed.map(|member| Kind::WorkloadFailed(failure_of(member)));
            tx.emit(failure.unwrap_or(Kind::WorkloadCompleted(set.id().into())))
        }
        count => add_members(tx, set, count),
    }
}
