//! What a workload does when it does not fit in free capacity.
//!
//! If pods that are already stopping will free enough, it waits for them and evicts nothing.
//! Otherwise it tries each of its pools in turn. It first tries consolidation, which restarts other
//! work on other nodes. It then tries reclaim, which evicts other projects' work on borrowed
//! capacity, and preemption of lower priorities in its own project. A plan is recorded as one
//! decision: capacity is held for the workload and the victims are evicted.
//! [`super::held_capacity`] starts the workload once they have stopped.
//!
//! Two workloads could evict each other in turn for ever. A [`Cooldown`] prevents that: a workload
//! preempts at most once between two inputs to the cluster, such as a submission or a node change.

use allot_bus_schemas::{Placement, RoomHeld, change::Kind};
use allot_domain::{Corrupt, PoolId, State, Time, WorkloadId, workloads::Workload};

use super::{
    FAIR_SHARE_TICK_MS, Pass,
    serve::place_in_free_capacity,
    triage::{SearchKind, might_fit_later},
};
use crate::{
    earliest,
    eviction::{Mode, Plan, Preemptor, RetryTime, might_consolidate},
    index::{Cap, FailedSearch, GroupId, Horizon, Index, PoolChoice, Reach},
    placement::{Outlook, Placer},
};

/// A workload that preempted and was then evicted waits this long before it preempts again. The
/// wait doubles each time that this happens, up to the maximum.
const FIRST_BACKOFF_MS: i64 = 60_000;
const MAX_BACKOFF_MS: i64 = 3_600_000;

/// This many doublings take the first backoff past the maximum.
const MAX_DOUBLINGS: u32 = 6;

/// Why a workload may not preempt for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cooldown {
    /// It preempted, and was then evicted itself.
    Until(Time),
    /// It has preempted already, and the cluster has had no input since.
    UntilNextInput,
}

pub fn cooldown_of(
    state: &State,
    index: &Index,
    workload: &Workload,
    now: Time,
) -> Option<Cooldown> {
    let history = workload.preemption_history;
    let (inputs_at_preemption, preempted_at) = history.last?;
    // `losses` counts the times that the workload preempted others and was then preempted itself.
    if let Some(doublings) = history.losses.checked_sub(1) {
        let backoff_ms = (FIRST_BACKOFF_MS << doublings.min(MAX_DOUBLINGS)).min(MAX_BACKOFF_MS);
        let until = history.last_loss_at + backoff_ms;
        if now < until {
            return Some(Cooldown::Until(until));
        }
    }
    // Time-based fair shares are recomputed every `FAIR_SHARE_TICK_MS`, which counts as an input.
    let has_ticked = index.has_time_based_fair_share()
        && now.div_euclid(FAIR_SHARE_TICK_MS) > preempted_at.div_euclid(FAIR_SHARE_TICK_MS);
    if inputs_at_preemption == state.inputs && !has_ticked {
        Some(Cooldown::UntilNextInput)
    } else {
        None
    }
}

/// A placement that becomes possible once the pods that are stopping have gone.
struct UpcomingPlacement {
    placement: Placement,
    /// Whether the workload's project stays within its fair share with it.
    is_entitled: bool,
}

/// The searches for victims that a group has yet to try in one pool.
struct DueSearches {
    pool: PoolId,
    reach: Reach,
    kinds: Vec<SearchKind>,
}

impl Pass<'_> {
    /// Tries to get capacity held for one workload of a group that does not fit at present. Returns
    /// whether it did. A group is the waiting workloads of one project that have the same needs.
    pub(super) fn try_to_hold_capacity(&mut self, id: GroupId) -> Result<bool, Corrupt> {
        self.update_shares();

        // Nothing is evicted while capacity is about to be free. That capacity is held only for a
        // workload within its project's fair share. Other workloads compete for it once it is free.
        if let Some(upcoming) = self.upcoming_placement(id) {
            if upcoming.is_entitled {
                self.decide([hold_without_evicting(upcoming.placement)])?;
            } else {
                self.index.groups.unsettled.push(id);
            }
            return Ok(upcoming.is_entitled);
        }

        // A failure that is due to a cooldown is not remembered, because an input anywhere in the
        // cluster can end the cooldown.
        let cooldown_end = RetryTime::default();
        let ready = &self.group(id)?.ready;
        let preemptor = ready.iter().copied().find(|id| self.may_preempt(*id, &cooldown_end));
        self.index.wake_by(cooldown_end.get());
        let Some(preemptor) = preemptor else {
            self.index.groups.unsettled.push(id);
            return Ok(false);
        };

        for searches in self.due_searches(id) {
            if let Some(plan) = self.plan_in_pool(id, preemptor, &searches, cooldown_end.get())? {
                self.carry_out(plan)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn upcoming_placement(&mut self, id: GroupId) -> Option<UpcomingPlacement> {
        let group = self.index.groups.by_id.get_mut(&id)?;
        let workload = *group.ready.first()?;
        group.feasible_choices_mut(&self.index.pools).find_map(|(placer, choice, _)| {
            let pool = placer.pool;
            if pool.hosts_with_stopping_pods == 0
                || !might_fit_later(placer, &mut choice.failures, &self.effort)
            {
                return None;
            }
            let placer = placer.for_workload(workload);
            let placement = place_in_free_capacity(placer, choice, Horizon::Later)?;
            let is_entitled = pool.projects.get(&placer.project)?.is_entitled_to(&choice.request);
            Some(UpcomingPlacement { placement, is_entitled })
        })
    }

    /// Returns the searches that are not known to fail, for each of the group's pools in turn.
    fn due_searches(&mut self, id: GroupId) -> Vec<DueSearches> {
        let Some(group) = self.index.groups.by_id.get_mut(&id) else { return Vec::new() };
        let mut due = Vec::new();
        for (placer, choice, reservation) in group.feasible_choices_mut(&self.index.pools) {
            let Some(queues) = placer.pool.queues(placer.project) else { continue };
            let PoolChoice { request, failures, .. } = choice;
            let reach = Reach::of(queues, request);

            let mut kinds = Vec::new();
            if reach.is_entitled()
                && failures.consolidation.is_none()
                && might_consolidate(placer, request)
            {
                kinds.push(SearchKind::Consolidation);
            }
            let outlook = Outlook::AfterPreemption(reservation);
            if failures.eviction.is_none()
                && (reach.is_entitled()
                    || placer.might_fit(outlook, &mut failures.after_preemption, &self.effort))
            {
                kinds.push(SearchKind::Eviction);
            }
            due.push(DueSearches { pool: placer.pool.id, reach, kinds });
        }
        due
    }

    /// Whether the workload has no cooldown. If it has one that ends at a known time, a retry is
    /// requested for then.
    pub(super) fn may_preempt(&self, id: WorkloadId, retry_at: &RetryTime) -> bool {
        let state = &self.tx.state;
        let Some(workload) = state.workloads.get(&id) else { return true };
        let cooldown = cooldown_of(state, self.index, workload, self.now);
        if let Some(Cooldown::Until(time)) = cooldown {
            retry_at.lower_to(time);
        }
        cooldown.is_none()
    }

    /// Runs the searches until one finds a plan. If none does, their failures are remembered.
    /// `cooldown_end` is when the cooldown of a workload further ahead in the group ends. The
    /// searches are due again then.
    fn plan_in_pool(
        &mut self,
        id: GroupId,
        workload: WorkloadId,
        due: &DueSearches,
        cooldown_end: Option<Time>,
    ) -> Result<Option<Plan>, Corrupt> {
        let group = self.group(id)?;
        let Some(pool) = self.index.pools.get(&due.pool) else { return Ok(None) };
        let Some(choice) = group.feasible_choice_in(pool.id) else { return Ok(None) };
        let placer = group.placer(pool, workload);
        // Backfilling a node that is reserved for another waiting workload could delay that
        // workload, so it is the last resort.
        let mut placers = vec![placer.without_backfill()];
        if group.needs.preemptible && self.index.with_reservation.iter().any(|id| *id != workload) {
            placers.push(placer);
        }

        let retry_at = RetryTime::default();
        let mut efforts = vec![0; due.kinds.len()];
        for placer in placers {
            for (kind, effort) in due.kinds.iter().zip(&mut efforts) {
                let effort_before = self.effort.units();
                let plan = self.find_plan(placer, choice, &retry_at, |preemptor| match kind {
                    SearchKind::Consolidation => preemptor.plan_consolidation(),
                    SearchKind::Eviction => preemptor.plan(Mode::ReclaimAndPriority),
                });
                if plan.is_some() {
                    return Ok(plan);
                }
                *effort += self.effort.units() - effort_before;
            }
        }

        let version = pool.version;
        let gains_seen = pool.gains.position();
        let retry_at = earliest(retry_at.get(), cooldown_end);
        self.index.wake_by(retry_at);
        self.index.groups.unsettled.push(id);
        if let Some(failures) = self.index.groups.failures_mut(id, due.pool) {
            for (kind, effort) in due.kinds.iter().zip(efforts) {
                let reach = match kind {
                    SearchKind::Consolidation => Reach::Pool,
                    SearchKind::Eviction => due.reach,
                };
                *kind.failure_in(failures) =
                    Some(FailedSearch { reach, version, gains_seen, retry_at, effort });
            }
        }
        Ok(None)
    }

    /// Returns the first plan that `plan` finds. The first try may use any of the pool's GPUs.
    ///
    /// A request for an amount of GPU memory is a smaller fraction of a larger GPU, and so is
    /// charged less there. For such a request, each further try leaves out the smallest remaining
    /// size of GPU.
    pub(super) fn find_plan(
        &self,
        placer: Placer<'_>,
        choice: &PoolChoice,
        retry_at: &RetryTime,
        plan: impl Fn(&Preemptor<'_>) -> Option<Plan>,
    ) -> Option<Plan> {
        // The quota caps only non-preemptible work, which cannot be evicted. So if the workload
        // would exceed that cap, no eviction can help.
        let violation = placer.cap_violation(&choice.request);
        if violation.is_some_and(|violation| violation.cap == Cap::Quota) {
            return None;
        }
        placer.with_ever_larger_gpus().find_map(|placer| {
            plan(&Preemptor {
                state: &self.tx.state,
                index: self.index,
                placer,
                request: choice.request,
                gaps: placer.pool.gaps(),
                now: self.now,
                retry_at,
                effort: &self.effort,
            })
        })
    }

    pub(super) fn carry_out(&mut self, plan: Plan) -> Result<(), Corrupt> {
        let hold = Kind::RoomHeld(RoomHeld { placement: Some(plan.placement), evicts: true });
        let evictions = plan.evictions.into_iter().map(|eviction| {
            if eviction.pods.is_empty() {
                Kind::WorkloadEvicted(eviction)
            } else {
                Kind::WorkloadShrunk(eviction)
            }
        });
        let relocations = plan.relocations.into_iter().map(hold_without_evicting);
        self.decide([hold].into_iter().chain(evictions).chain(relocations))
    }
}

/// Makes the event that holds capacity for a workload which evicts nothing to get it.
pub(super) fn hold_without_evicting(placement: Placement) -> Kind {
    Kind::RoomHeld(RoomHeld { placement: Some(placement), evicts: false })
}
