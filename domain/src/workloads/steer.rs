//! Suspending, resuming and deleting a workload.

use allot_bus_schemas::{ActionResult, Outcome, Refusal, Word, WorkloadName, change::Kind};

use super::{Stage, Workload};
use crate::{ClusterId, Transaction, decide::result};

pub(crate) fn suspend(tx: &mut Transaction, cluster: ClusterId, name: &WorkloadName) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    match workload.stage {
        Stage::Suspended => Ok(result_for(&workload, Outcome::Unchanged)),
        Stage::Waiting | Stage::Placed => {
            tx.emit(Kind::WorkloadSuspended(workload.id().into()))?;
            Ok(result_for(&workload, Outcome::Updated))
        }
        Stage::Completed | Stage::Failed | Stage::Deleting => Err(too_late(&workload, "suspended")),
    }
}

pub(crate) fn resume(tx: &mut Transaction, cluster: ClusterId, name: &WorkloadName) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    match workload.stage {
        Stage::Waiting | Stage::Placed => Ok(result_for(&workload, Outcome::Unchanged)),
        Stage::Suspended => {
            tx.emit(Kind::WorkloadResumed(workload.id().into()))?;
            Ok(result_for(&workload, Outcome::Updated))
        }
        Stage::Completed | Stage::Failed | Stage::Deleting => Err(too_late(&workload, "resumed")),
    }
}

pub(crate) fn delete(tx: &mut Transaction, cluster: ClusterId, name: &WorkloadName) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    let mut result = result_for(&workload, Outcome::Deleted);
    if !workload.has_live_pods() {
        tx.emit(Kind::WorkloadDeleted(workload.id().into()))?;
        return Ok(result);
    }
    if workload.stage != Stage::Deleting {
        tx.emit(Kind::WorkloadDeleting(workload.id().into()))?;
    }
    result.notes.push("it stays listed until its processes have ended".into());
    Ok(result)
}

fn too_late(workload: &Workload, verb: &str) -> Refusal {
    let (name, phase) = (workload.name(), workload.phase().word());
    Refusal::conflict(format!("workload {name} is {phase}, so it cannot be {verb}; to run it again, submit it again"))
}

fn result_for(workload: &Workload, outcome: Outcome) -> ActionResult {
    result(workload.submitted.kind().word(), workload.name(), workload.id().0, outcome)
}
