//! What happens to a workload when its time comes. The state keeps each one's next deadline in order.

use std::ops::Range;

use allot_bus_schemas::{
    Limit, LimitReached, Word, WorkloadKind, change::Kind, codes, units::format_duration,
};

use super::{Stage, Workload, oversee::fail, steer::remove_or_stop};
use crate::{Corrupt, State, Time, Transaction, WorkloadId};

/// The next pass goes on from there.
const DUE_AT_ONCE: usize = 1_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    /// The user's own, which ends a job for good.
    OwnLimit,
    Limit,
    Initialization,
    EndOfPause,
    /// The node of a replica was drained, and no replacement has become ready in time.
    EndOfDrain,
    Deletion,
}

impl Workload {
    fn due(&self) -> Option<(Time, Due)> {
        let (spec, after) = (self.spec(), |since: Option<Time>, seconds: Option<u32>| {
            Some(since? + i64::from(seconds?) * 1000)
        });
        let patience =
            spec.serving_configuration.and_then(|own| own.initialization_timeout_seconds);
        let is_named = self.member_of.is_none() && self.stage != Stage::Deleting;
        let all = [
            (after(self.unready_since, patience), Due::Initialization),
            (self.held_until, Due::EndOfPause),
            (self.replace_by.filter(|_| self.stage == Stage::Placed), Due::EndOfDrain),
            (
                after(
                    self.finished_at.filter(|_| is_named),
                    spec.auto_deletion_time_after_completion_seconds,
                ),
                Due::Deletion,
            ),
        ];
        all.into_iter().filter_map(|(time, due)| Some((time?, due))).chain(self.limit_due()).min()
    }

    fn limit_due(&self) -> Option<(Time, Due)> {
        let is_job =
            matches!(self.submitted.kind(), WorkloadKind::Training | WorkloadKind::Distributed);
        let is_own = self.spec().time_limit_seconds.map(u64::from) == self.time_limit_seconds();
        let end = self.running_since? + self.time_limit_seconds()? as i64 * 1000 - self.ran;
        Some((end, if is_job && is_own { Due::OwnLimit } else { Due::Limit }))
    }

    /// Its own or that of the scheduling rules, whichever is shorter.
    pub fn time_limit_seconds(&self) -> Option<u64> {
        let of_rules = Some(self.submitted.time_limit_seconds).filter(|limit| *limit > 0);
        of_rules.into_iter().chain(self.spec().time_limit_seconds.map(u64::from)).min()
    }

    /// When it will have run for as long as it may, if it goes on running.
    pub fn runs_until(&self) -> Option<Time> {
        self.limit_due().map(|(time, _)| time)
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.due().map(|(time, _)| time)
    }
}

impl State {
    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.get_min().map(|(time, _)| *time)
    }

    pub fn due_between(&self, period: Range<Time>) -> impl Iterator<Item = &Workload> {
        let ids = self.deadlines.range((period.start, WorkloadId(0))..(period.end, WorkloadId(0)));
        ids.filter_map(|(_, id)| self.workloads.get(id)).map(|workload| &**workload)
    }

    /// Those that have one, soonest first.
    pub fn by_deadline(&self) -> impl Iterator<Item = &Workload> {
        self.deadlines
            .iter()
            .filter_map(|(_, id)| self.workloads.get(id))
            .map(|workload| &**workload)
    }
}

pub fn stop_overdue(tx: &mut Transaction) -> Result<(), Corrupt> {
    for _ in 0..DUE_AT_ONCE {
        let Some((_, id)) =
            tx.state.deadlines.get_min().copied().filter(|(time, _)| *time <= tx.time)
        else {
            break;
        };
        let workload = tx.state.workload(id)?.clone();
        let (time, due) =
            workload.due().ok_or(Corrupt::Missing("the deadline of workload", id.0))?;
        match due {
            Due::Limit => reach_limit(tx, id, Limit::Time)?,
            Due::OwnLimit => {
                let limit = format_duration(i64::from(workload.spec().time_limit_seconds()) * 1000);
                fail(
                    tx,
                    id,
                    codes::TIME_LIMIT,
                    format!("it has run for {limit}, which is its time limit"),
                )?
            }
            Due::Initialization => {
                let waited = format_duration(time - workload.unready_since.unwrap_or(time));
                fail(
                    tx,
                    id,
                    codes::INITIALIZATION_TIMEOUT,
                    format!("it was not ready after {waited}"),
                )?
            }
            Due::EndOfPause => tx.emit(Kind::WorkloadReleased(id.into()))?,
            Due::EndOfDrain | Due::Deletion => remove_or_stop(tx, &workload)?,
        }
    }
    Ok(())
}

/// Only a set can be resumed. So a replica takes its set with it, and a sweep's run fails, which stops no other.
pub(super) fn reach_limit(
    tx: &mut Transaction,
    id: WorkloadId,
    limit: Limit,
) -> Result<(), Corrupt> {
    let workload = tx.state.workload(id)?;
    let set = workload.member_of.map(|own| own.set);
    if set.is_some() && workload.submitted.kind() == WorkloadKind::Training {
        return fail(
            tx,
            id,
            limit.word(),
            format!("it has reached the {} of its scheduling rules", limit.word()),
        );
    }
    let set = set.filter(|set| {
        tx.state.workloads.get(set).is_some_and(|set| set.stage == Stage::Supervising)
    });
    let reached = |id: WorkloadId| {
        Kind::LimitReached(LimitReached { workload_id: id.0, limit: limit.into() })
    };
    [id].into_iter().chain(set).try_for_each(|id| tx.emit(reached(id)))
}
