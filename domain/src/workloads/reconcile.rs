//! Decides what follows for a workload from earlier events, without any command.
//!
//! Applying an event adds the workloads that it may affect to [`crate::Touched::to_reconcile`], and
//! [`reconcile`] is then called for each. It looks only at the current state, so an extra call at
//! any time does no harm. Its own events mark the workload again, until nothing is left to do.

use allot_bus_schemas::{WorkloadKind, change::Kind, codes};

use super::{
    Stage, Workload, WouldFitInsteadOf,
    dependencies::broken_dependency,
    ending::{fail, remove_or_stop},
    replicas, sweeps,
};
use crate::{Corrupt, Transaction, WorkloadId};

pub fn reconcile(
    tx: &mut Transaction,
    id: WorkloadId,
    would_fit_instead_of: WouldFitInsteadOf<'_>,
) -> Result<(), Corrupt> {
    let Some(workload) = tx.state.workloads.get(&id).cloned() else { return Ok(()) };
    if workload.stage == Stage::Held {
        return release_or_fail(tx, &workload);
    }
    let was_preempted = workload.stage == Stage::Waiting && workload.preemptions > 0;
    if was_preempted && workload.spec().terminate_after_preemption() {
        let message = "it was preempted, and has terminateAfterPreemption";
        return fail(tx, id, codes::PREEMPTED, message.into());
    }
    if workload.set.is_none() {
        Ok(())
    } else if workload.stage == Stage::Deleting {
        delete_set(tx, &workload)
    } else if workload.submitted.kind() == WorkloadKind::Inference {
        replicas::reconcile(tx, &workload, would_fit_instead_of)
    } else {
        sweeps::reconcile(tx, &workload)
    }
}

fn release_or_fail(tx: &mut Transaction, workload: &Workload) -> Result<(), Corrupt> {
    if let Some(message) = broken_dependency(&tx.state, workload) {
        return fail(tx, workload.id(), codes::DEPENDENCY_FAILED, message);
    }
    if workload.awaited.is_empty() && workload.held_until.is_none() {
        tx.emit(Kind::WorkloadReleased(workload.id().into()))?;
    }
    Ok(())
}

/// Stops the members of a set (a sweep's runs, or an inference workload's replicas), and removes
/// the set once none of their pods is left.
fn delete_set(tx: &mut Transaction, set: &Workload) -> Result<(), Corrupt> {
    if !set.has_live_pods() {
        return tx.emit(Kind::WorkloadDeleted(set.id().into()));
    }
    let active: Vec<_> = tx.state.active_members(set).cloned().collect();
    active.iter().try_for_each(|member| remove_or_stop(tx, member))
}

impl Workload {
    /// Returns whether [`reconcile`] could have anything to do for this workload.
    pub fn needs_reconciling(&self) -> bool {
        self.set.is_some() || self.stage == Stage::Held || self.spec().terminate_after_preemption()
    }
}
