//! The ways to end a workload. Users' commands, agents' reports, deadlines and sets all use them. A
//! *set* is a sweep or an inference workload, and its *members* are its runs or replicas.

use allot_bus_schemas::{CleanPodPolicy, Failure, Finding, RestartPolicy, change::Kind};

use super::{Pod, Stage, Workload};
use crate::{Corrupt, Transaction, WorkloadId};

/// Deletes a workload. If it still has live pods, it is only told to stop, and is removed when the
/// last of them ends.
pub(super) fn remove_or_stop(tx: &mut Transaction, workload: &Workload) -> Result<(), Corrupt> {
    if !workload.has_live_pods() {
        tx.emit(Kind::WorkloadDeleted(workload.id().into()))?;
    } else if workload.stage != Stage::Deleting {
        tx.emit(Kind::WorkloadDeleting(workload.id().into()))?;
    }
    Ok(())
}

/// Fails a workload for a reason other than the end of one of its pods.
pub(super) fn fail(
    tx: &mut Transaction,
    id: WorkloadId,
    code: &str,
    message: String,
) -> Result<(), Corrupt> {
    let reason = Some(Finding::new(code, message, ""));
    tx.emit(Kind::WorkloadFailed(Failure { workload_id: id.0, reason, ..Failure::default() }))
}

/// Restates a member's failure as a failure of its set.
pub(super) fn failure_for_set(member: &Workload) -> Failure {
    let failure = member.last_failure.as_deref().cloned().unwrap_or_default();
    Failure { workload_id: member.named_id().0, pod: member.pod_number(failure.pod), ..failure }
}

/// Completes or removes a workload if the pods that have ended leave it nothing more to do.
///
/// A workload whose pods all succeeded is complete, even if it had just been evicted, retried or
/// suspended. Running it again would repeat work that is done.
pub(super) fn finish_if_done(tx: &mut Transaction, id: WorkloadId) -> Result<(), Corrupt> {
    let workload = tx.state.workload(id)?;
    match workload.stage {
        Stage::Deleting if !workload.has_live_pods() => tx.emit(Kind::WorkloadDeleted(id.into())),
        Stage::Placed | Stage::Waiting | Stage::Held | Stage::Suspended
            if workload.has_succeeded() =>
        {
            tx.emit(Kind::WorkloadCompleted(id.into()))
        }
        _ => Ok(()),
    }
}

impl Workload {
    pub(super) fn always_restarts(&self) -> bool {
        self.spec().restart_policy() == RestartPolicy::Always
    }

    fn has_succeeded(&self) -> bool {
        if self.always_restarts() {
            return false;
        }
        // With these values of `cleanPodPolicy`, the workload succeeds when its first pod does, and
        // the other pods are then stopped.
        if matches!(self.spec().clean_pod_policy(), CleanPodPolicy::Running | CleanPodPolicy::All) {
            return self.pod(0).is_some_and(Pod::succeeded);
        }
        // Pods mostly end in order of index, so a search from the back finds a live one soonest.
        self.pods.iter().rev().filter(|pod| !pod.dropped).all(Pod::succeeded)
    }
}
