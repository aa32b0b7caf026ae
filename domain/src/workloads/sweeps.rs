//! Running a sweep: a number of runs of one spec, each with its own index. Each run is a workload
//! of its own, called a member of the sweep.
//!
//! A run that fails does not stop the others. When all have ended, the sweep fails if any run did.

use allot_bus_schemas::{Failure, Finding, change::Kind, codes};

use super::{Stage, Workload, ending::failure_for_set, set::add_members};
use crate::{Corrupt, Transaction};

pub(super) fn reconcile(tx: &mut Transaction, sweep: &Workload) -> Result<(), Corrupt> {
    let active: Vec<_> = tx.state.active_members(sweep).cloned().collect();
    for run in &active {
        match (sweep.stage, run.stage) {
            (Stage::Suspended, Stage::Waiting | Stage::Held | Stage::Placed) => {
                tx.emit(Kind::WorkloadSuspended(run.id().into()))?;
            }
            (Stage::Supervising, Stage::Suspended) => {
                tx.emit(Kind::WorkloadResumed(run.id().into()))?;
            }
            _ => {}
        }
    }
    let spec = sweep.spec();
    let not_started = spec.completions().saturating_sub(sweep.members_ever_added()) as usize;
    match sweep.stage {
        Stage::Supervising if not_started > 0 => {
            let free_slots = (spec.parallelism() as usize).saturating_sub(active.len());
            add_members(tx, sweep, not_started.min(free_slots))
        }
        Stage::Supervising | Stage::Suspended if not_started == 0 && active.is_empty() => {
            finish(tx, sweep)
        }
        _ => Ok(()),
    }
}

fn finish(tx: &mut Transaction, sweep: &Workload) -> Result<(), Corrupt> {
    let failed: Vec<_> = tx.state.members(sweep).filter(|run| run.stage == Stage::Failed).collect();
    let Some(first_failed) = failed.first() else {
        return tx.emit(Kind::WorkloadCompleted(sweep.id().into()));
    };
    let failure = failure_for_set(first_failed);
    let message = format!(
        "{} of its {} runs failed, the first being {}",
        failed.len(),
        sweep.spec().completions(),
        failure.pod
    );
    let reason = Some(Finding::new(codes::RUNS_FAILED, message, ""));
    tx.emit(Kind::WorkloadFailed(Failure { reason, ..failure }))
}
