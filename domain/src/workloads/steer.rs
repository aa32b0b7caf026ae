//! Suspending, resuming and deleting a workload.

use allot_bus_schemas::{ActionResult, Outcome, Refusal, Word, WorkloadName, change::Kind};

use super::{Stage, Workload};
use crate::{ClusterId, Corrupt, Transaction, outcome::result};

pub(crate) fn suspend(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &WorkloadName,
) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    match workload.stage {
        Stage::Suspended => Ok(result_for(&workload, Outcome::Unchanged)),
        Stage::Waiting | Stage::Held | Stage::Placed | Stage::Supervising => {
            tx.emit(Kind::WorkloadSuspended(workload.id().into()))?;
            Ok(result_for(&workload, Outcome::Updated))
        }
        Stage::Completed | Stage::Failed | Stage::Deleting => Err(too_late(&workload, "suspended")),
    }
}

pub(crate) fn resume(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &WorkloadName,
) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    match workload.stage {
        Stage::Waiting | Stage::Held | Stage::Placed | Stage::Supervising => {
            Ok(result_for(&workload, Outcome::Unchanged))
        }
        Stage::Suspended => {
            tx.emit(Kind::WorkloadResumed(workload.id().into()))?;
            Ok(result_for(&workload, Outcome::Updated))
        }
        Stage::Completed | Stage::Failed | Stage::Deleting => Err(too_late(&workload, "resumed")),
    }
}

pub(crate) fn delete(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &WorkloadName,
) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    let mut result = result_for(&workload, Outcome::Deleted);
    remove_or_stop(tx, &workload)?;
    result.notes.extend(
        workload.has_live_pods().then(|| "it stays listed until its processes have ended".into()),
    );
    Ok(result)
}

pub(super) fn remove_or_stop(tx: &mut Transaction, workload: &Workload) -> Result<(), Corrupt> {
    match workload.stage {
        _ if !workload.has_live_pods() => tx.emit(Kind::WorkloadDeleted(workload.id().into())),
        Stage::Deleting => Ok(()),
        _ => tx.emit(Kind::WorkloadDeleting(workload.id().into())),
    }
}

fn too_late(workload: &Workload, verb: &str) -> Refusal {
    let (name, phase) = (workload.name(), workload.phase().word());
    Refusal::conflict(format!(
        "workload {name} is {phase}, so it cannot be {verb}; to run it again, submit it again"
    ))
}

fn result_for(workload: &Workload, outcome: Outcome) -> ActionResult {
    result(workload.submitted.kind().word(), workload.name(), workload.id().0, outcome)
}
