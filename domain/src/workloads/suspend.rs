//! The commands that suspend, resume and delete a workload.

use allot_bus_schemas::{ActionResult, Outcome, Refusal, Word, WorkloadName, change::Kind};

use super::{Stage, Workload, ending::remove_or_stop, result_for};
use crate::{ClusterId, Transaction};

pub(crate) fn suspend(
    tx: &mut Transaction,
    cluster: ClusterId,
    name: &WorkloadName,
) -> Result<ActionResult, Refusal> {
    let workload = tx.state.find_workload(cluster, name)?;
    match workload.stage {
        Stage::Suspended => Ok(result_for(&workload.submitted, Outcome::Unchanged)),
        Stage::Waiting | Stage::Held | Stage::Placed | Stage::Supervising => {
            tx.emit(Kind::WorkloadSuspended(workload.id().into()))?;
            Ok(result_for(&workload.submitted, Outcome::Updated))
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
            Ok(result_for(&workload.submitted, Outcome::Unchanged))
        }
        Stage::Suspended => {
            tx.emit(Kind::WorkloadResumed(workload.id().into()))?;
            Ok(result_for(&workload.submitted, Outcome::Updated))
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
    remove_or_stop(tx, &workload)?;
    let mut result = result_for(&workload.submitted, Outcome::Deleted);
    if workload.has_live_pods() {
        result.notes.push("it stays listed until its processes have ended".into());
    }
    Ok(result)
}

fn too_late(workload: &Workload, participle: &str) -> Refusal {
    Refusal::conflict(format!(
        "workload {} is {}, so it cannot be {participle}; to run it again, submit it again",
        workload.name(),
        workload.phase().word()
    ))
}
