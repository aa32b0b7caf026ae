//! Retires finished workloads, which means removing them from the live state, oldest first. They
//! stay in the history.

use allot_bus_schemas::{Refusal, change::Kind};

use crate::{State, Time, Transaction, WorkloadId, organization::ClusterRules};

/// This limit keeps one command's events small. The next command continues with the rest.
const MAX_RETIRED_PER_COMMAND: usize = 1_000;

pub(crate) fn retire(tx: &mut Transaction) -> Result<(), Refusal> {
    let before = tx.state.clone();
    for id in due_to_retire(&before, tx.time).take(MAX_RETIRED_PER_COMMAND) {
        tx.emit(Kind::WorkloadRetired(id.into()))?;
    }
    Ok(())
}

/// Returns whether at least as many workloads are due as one command can retire. The next command
/// should then be sent at once, or workloads could finish faster than they are retired.
pub fn is_behind_in_retiring(state: &State) -> bool {
    due_to_retire(state, state.head.time).nth(MAX_RETIRED_PER_COMMAND - 1).is_some()
}

/// Returns the finished workloads that are too old or too many for their cluster to keep, and whose
/// pods have all ended.
fn due_to_retire(state: &State, now: Time) -> impl Iterator<Item = WorkloadId> {
    let expired = state.finished.iter().flat_map(move |(cluster, finished)| {
        let rules = ClusterRules::of(state, *cluster);
        let surplus = finished.len().saturating_sub(rules.keep_finished_at_most);
        finished.iter().enumerate().map_while(move |(rank, &(finished_at, id))| {
            let is_too_old = finished_at + rules.keep_finished_for <= now;
            if rank < surplus || is_too_old { Some(id) } else { None }
        })
    });
    expired.filter(|id| state.workloads.get(id).is_some_and(|workload| workload.is_over()))
}
