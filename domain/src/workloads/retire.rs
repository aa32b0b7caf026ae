//! Finished workloads leave the live state, oldest first. They stay in the history.

use allot_bus_schemas::{Refusal, change::Kind};

use crate::{State, Time, Transaction, WorkloadId, organization::ClusterRules};

/// Keeps one command's events small. The next command goes on from there.
const RETIRED_AT_ONCE: usize = 1_000;

pub(crate) fn retire(tx: &mut Transaction) -> Result<(), Refusal> {
    let state = tx.state.clone();
    Ok(due(&state, tx.time)
        .take(RETIRED_AT_ONCE)
        .try_for_each(|id| tx.emit(Kind::WorkloadRetired(id.into())))?)
}

/// Then the next command should not wait for its usual time, or work that finishes faster would pile up.
pub fn is_behind_in_retiring(state: &State) -> bool {
    due(state, state.head.time).nth(RETIRED_AT_ONCE - 1).is_some()
}

fn due(state: &State, now: Time) -> impl Iterator<Item = WorkloadId> {
    let due = state.finished.iter().flat_map(move |(cluster, finished)| {
        let rules = ClusterRules::of(state, *cluster);
        let surplus = finished.len().saturating_sub(rules.keep_finished_at_most);
        let expired = move |(place, (time, _)): &(usize, &(i64, _))| {
            *place < surplus || time + rules.keep_finished_for <= now
        };
        finished.iter().enumerate().take_while(expired).map(|(_, (_, id))| *id)
    });
    due.filter(|id| state.workloads.get(id).is_some_and(|workload| workload.is_over()))
}
