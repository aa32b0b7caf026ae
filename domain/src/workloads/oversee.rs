//! What follows for a workload from what has happened to others, or to it without a command.

use allot_bus_schemas::{Failure, Finding, WorkloadKind, change::Kind, codes};

use super::{NeedsPlaceOf, Stage, Workload, replicas, steer::remove_or_stop, sweeps};
use crate::{Corrupt, Transaction, WorkloadId};

/// It may be repeated at any time. Its own events call for it again, until there is nothing left to do.
pub fn oversee(
    tx: &mut Transaction,
    id: WorkloadId,
    needs_place_of: NeedsPlaceOf<'_>,
) -> Result<(), Corrupt> {
    let Some(workload) = tx.state.workloads.get(&id).cloned() else { return Ok(()) };
    match workload.stage {
        Stage::Held => release_or_fail(tx, &workload),
        Stage::Waiting
            if workload.preemptions > 0 && workload.spec().terminate_after_preemption() =>
        {
            fail(
                tx,
                id,
                codes::PREEMPTED,
                "it was preempted, and has terminateAfterPreemption".into(),
            )
        }
        _ if workload.set.is_none() => Ok(()),
        Stage::Deleting if !workload.has_live_pods() => tx.emit(Kind::WorkloadDeleted(id.into())),
        Stage::Deleting => {
            let active: Vec<_> = tx.state.active_members(&workload).cloned().collect();
            active.iter().try_for_each(|member| remove_or_stop(tx, member))
        }
        _ if workload.submitted.kind() == WorkloadKind::Inference => {
            replicas::oversee(tx, &workload, needs_place_of)
        }
        _ => sweeps::oversee(tx, &workload),
    }
}

fn release_or_fail(tx: &mut Transaction, workload: &Workload) -> Result<(), Corrupt> {
    let broken = workload.submitted.awaited.iter().find_map(|(name, id)| {
        let id = Some(WorkloadId(*id)).filter(|id| workload.awaited.contains(id))?;
        match tx.state.workloads.get(&id).map(|other| other.stage) {
            Some(Stage::Failed) => Some(format!("it was to run after {name}, which failed")),
            None | Some(Stage::Deleting) => {
                Some(format!("it was to run after {name}, which was deleted"))
            }
            Some(_) => None,
        }
    });
    match broken {
        Some(message) => fail(tx, workload.id(), codes::DEPENDENCY_FAILED, message),
        None if workload.awaited.is_empty() && workload.held_until.is_none() => {
            tx.emit(Kind::WorkloadReleased(workload.id().into()))
        }
        None => Ok(()),
    }
}

pub(super) fn fail(
    tx: &mut Transaction,
    id: WorkloadId,
    code: &str,
    message: String,
) -> Result<(), Corrupt> {
    let reason = Some(Finding::new(code, message, ""));
    tx.emit(Kind::WorkloadFailed(Failure { workload_id: id.0, reason, ..Failure::default() }))
}

/// The member's failure, as its set's.
pub(super) fn failure_of(member: &Workload) -> Failure {
    let own = member.last_failure.as_deref().cloned().unwrap_or_default();
    Failure { workload_id: member.named_id().0, pod: member.pod_number(own.pod), ..own }
}

impl Workload {
    /// Whether [`oversee`] could have anything to do for it.
    pub fn is_overseen(&self) -> bool {
        self.set.is_some() || self.stage == Stage::Held || self.spec().terminate_after_preemption()
    }
}
