//! What happens to a workload at a set time, such as when it reaches its time limit.
//!
//! A workload's next deadline is worked out from its fields, and the state keeps all of them in a
//! sorted index. Handling a deadline always emits an event that removes that deadline.
//!
//! A *set* is a sweep (many runs of one command) or an inference workload with replicas. Each run
//! or replica is a workload of its own, called a *member*.

use std::ops::Range;

use allot_bus_schemas::{
    Limit, LimitReached, Word, WorkloadKind, change::Kind, codes, units::format_duration,
};

use super::{
    Stage, Workload,
    ending::{fail, remove_or_stop},
};
use crate::{Corrupt, State, Time, Transaction, WorkloadId};

/// How many deadlines one call handles. The next call continues with the rest.
const MAX_DEADLINES_PER_CALL: usize = 1_000;

/// Deadlines are ordered by time, and then by the order of [`Due`]'s variants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Deadline {
    time: Time,
    due: Due,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    /// A job has reached the time limit in its own spec, which fails it for good.
    JobTimeLimit,
    /// Any other time limit has been reached. The workload is suspended, and can be resumed.
    TimeLimit,
    /// A replica has not become ready in time.
    InitializationTimeout,
    /// The pause before a retry is over.
    EndOfPause,
    /// A replica's node was drained, and no replacement has become ready in time.
    EndOfDrain,
    /// A finished workload asked to be deleted after this long.
    AutoDeletion,
}

impl Workload {
    pub(super) fn deadline(&self) -> Option<Time> {
        self.next_deadline().map(|deadline| deadline.time)
    }

    fn next_deadline(&self) -> Option<Deadline> {
        let at = |time: Option<Time>, due| Some(Deadline { time: time?, due });
        let end_of_drain = if self.stage == Stage::Placed { self.replace_by } else { None };
        let deadlines = [
            at(self.runs_until(), self.kind_of_time_limit()),
            at(self.must_be_ready_by(), Due::InitializationTimeout),
            at(self.held_until, Due::EndOfPause),
            at(end_of_drain, Due::EndOfDrain),
            at(self.auto_deletion_time(), Due::AutoDeletion),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn must_be_ready_by(&self) -> Option<Time> {
        let timeout_seconds = self.spec().serving_configuration?.initialization_timeout_seconds?;
        Some(self.unready_since? + i64::from(timeout_seconds) * 1000)
    }

    fn auto_deletion_time(&self) -> Option<Time> {
        // A member is deleted with its set.
        if self.member_of.is_some() || self.stage == Stage::Deleting {
            return None;
        }
        let delay_seconds = self.spec().auto_deletion_time_after_completion_seconds?;
        Some(self.finished_at? + i64::from(delay_seconds) * 1000)
    }

    fn kind_of_time_limit(&self) -> Due {
        let is_job =
            matches!(self.submitted.kind(), WorkloadKind::Training | WorkloadKind::Distributed);
        let is_from_spec =
            self.spec().time_limit_seconds.map(u64::from) == self.time_limit_seconds();
        if is_job && is_from_spec { Due::JobTimeLimit } else { Due::TimeLimit }
    }

    /// Returns the time limit of the spec or of the scheduling rules, whichever is shorter.
    pub fn time_limit_seconds(&self) -> Option<u64> {
        let from_spec = self.spec().time_limit_seconds.map(u64::from);
        match self.submitted.time_limit_seconds {
            0 => from_spec,
            from_rules => Some(from_rules.min(from_spec.unwrap_or(u64::MAX))),
        }
    }

    /// Returns when a running workload will reach its time limit, if it has one.
    pub fn runs_until(&self) -> Option<Time> {
        let limit_ms = self.time_limit_seconds()? as i64 * 1000;
        Some(self.running_since? + limit_ms - self.ran_ms)
    }
}

impl State {
    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.get_min().map(|(time, _)| *time)
    }

    /// Returns the workloads whose next deadline falls in the period.
    pub fn due_between(&self, period: Range<Time>) -> impl Iterator<Item = &Workload> {
        let range = (period.start, WorkloadId(0))..(period.end, WorkloadId(0));
        self.deadlines.range(range).filter_map(|(_, id)| Some(&**self.workloads.get(id)?))
    }

    /// Returns the workloads that have a deadline, soonest first.
    pub fn by_deadline(&self) -> impl Iterator<Item = &Workload> {
        self.deadlines.iter().filter_map(|(_, id)| Some(&**self.workloads.get(id)?))
    }
}

/// Handles the deadlines that have passed.
pub fn stop_overdue(tx: &mut Transaction) -> Result<(), Corrupt> {
    for _ in 0..MAX_DEADLINES_PER_CALL {
        match tx.state.deadlines.get_min() {
            Some(&(time, id)) if time <= tx.time => handle_deadline(tx, id)?,
            _ => break,
        }
    }
    Ok(())
}

fn handle_deadline(tx: &mut Transaction, id: WorkloadId) -> Result<(), Corrupt> {
    let workload = tx.state.workload(id)?.clone();
    let Deadline { time, due } =
        workload.next_deadline().ok_or(Corrupt::Missing("the deadline of workload", id.0))?;
    match due {
        Due::JobTimeLimit => {
            let limit = format_duration(i64::from(workload.spec().time_limit_seconds()) * 1000);
            let message = format!("it has run for {limit}, which is its time limit");
            fail(tx, id, codes::TIME_LIMIT, message)
        }
        Due::TimeLimit => stop_at_limit(tx, id, Limit::Time),
        Due::InitializationTimeout => {
            let waited = format_duration(time - workload.unready_since.unwrap_or(time));
            fail(tx, id, codes::INITIALIZATION_TIMEOUT, format!("it was not ready after {waited}"))
        }
        Due::EndOfPause => tx.emit(Kind::WorkloadReleased(id.into())),
        Due::EndOfDrain | Due::AutoDeletion => remove_or_stop(tx, &workload),
    }
}

/// Suspends a workload that has reached a limit.
///
/// Users can resume a set, but not one of its members. So a replica suspends its whole set, and a
/// run of a sweep fails instead, which does not stop the other runs.
pub(super) fn stop_at_limit(
    tx: &mut Transaction,
    id: WorkloadId,
    limit: Limit,
) -> Result<(), Corrupt> {
    let reached = |id: WorkloadId| {
        Kind::LimitReached(LimitReached { workload_id: id.0, limit: limit.into() })
    };
    let workload = tx.state.workload(id)?;
    let Some(membership) = workload.member_of else { return tx.emit(reached(id)) };
    if workload.submitted.kind() == WorkloadKind::Training {
        let message = format!("it has reached the {} of its scheduling rules", limit.word());
        return fail(tx, id, limit.word(), message);
    }
    tx.emit(reached(id))?;
    if tx.state.workloads.get(&membership.set).is_some_and(|set| set.stage == Stage::Supervising) {
        tx.emit(reached(membership.set))?;
    }
    Ok(())
}
