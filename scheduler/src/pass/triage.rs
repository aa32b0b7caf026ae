//! Picking the waiting workloads that are worth serving in a round.
//!
//! On a busy site thousands of workloads wait, and one change helps few of them, if any. So each
//! round first rules out the groups (a project's waiting workloads with identical requests) whose
//! known [`Failures`] still hold, and only the others are put in order and served. Most groups are
//! not even looked at. A group that has too few slots (places for one of its pods) is left alone
//! until its project changes, or some node gains enough free GPU for one of its pods, or it can
//! repeat a search.
//!
//! A workload whose search for victims has failed could otherwise repeat a long search after every
//! change. So repeats are paid for from the pool's search allowance, the oldest failure first. A
//! first search is never put off, and neither is a start in free capacity.

use std::{collections::BTreeMap, mem};

use allot_bus_schemas::Reservation;
use allot_domain::{PoolId, Time};

use super::Pass;
use crate::{
    earliest,
    effort::Effort,
    eviction::might_consolidate,
    index::{
        Alertness, Cap, CapViolation, FailedSearch, Failures, GroupId, Groups, Horizon, Index,
        Pool, PoolChoice, Reach,
    },
    placement::{Outlook, Placer, Shortfall},
};

/// The two searches for victims, whose failures are remembered separately.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SearchKind {
    Consolidation,
    Eviction,
}

impl SearchKind {
    pub(super) fn failure_in(self, failures: &mut Failures) -> &mut Option<FailedSearch> {
        match self {
            Self::Consolidation => &mut failures.consolidation,
            Self::Eviction => &mut failures.eviction,
        }
    }
}

/// A failed search that might succeed now. The fields are compared in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Repeat {
    failed_at_version: u64,
    group: GroupId,
    pool: PoolId,
    kind: SearchKind,
}

struct Triage<'a> {
    effort: &'a Effort,
    now: Time,
    repeats: Vec<Repeat>,
    wake_at: Option<Time>,
}

impl Pass<'_> {
    /// Returns the groups that might start, or get capacity held, in one of their pools.
    ///
    /// If the pass's budget runs out first, none is returned, because serving only some would be
    /// out of order. What has been proved so far is kept, so the next pass gets further.
    pub(super) fn groups_worth_serving(&mut self) -> Vec<GroupId> {
        let repeats_searches = self.refill_allowances();
        let max_effort = self.max_effort();
        let Index { groups, pools, .. } = &mut *self.index;
        let mut triage =
            Triage { effort: &self.effort, now: self.now, repeats: Vec::new(), wake_at: None };
        let mut worth_serving = Vec::new();
        let changed = take_changed_groups(groups, pools, repeats_searches);
        let mut unsettled = Vec::new();
        for &id in &changed {
            if self.effort.units() >= max_effort || triage.examine_group(id, groups, pools) {
                unsettled.push(id);
            }
        }
        // Next come the groups that newly gained capacity might help. They need not be added to
        // `unsettled`, because every round finds them again for as long as that capacity is free.
        let mut alert = Vec::from_iter(groups.alert_up_to(alertness_to_gains(pools)));
        alert.retain(|id| changed.binary_search(id).is_err());
        for id in alert {
            if self.effort.units() < max_effort && triage.examine_group(id, groups, pools) {
                worth_serving.push(id);
            }
        }

        let Triage { mut repeats, wake_at, .. } = triage;
        self.index.wake_by(wake_at);
        if repeats_searches {
            repeats.sort_unstable();
            for repeat in repeats {
                if self.allow(&repeat) {
                    unsettled.push(repeat.group);
                }
            }
        }
        self.wake_when_allowance_returns();

        worth_serving.extend(&unsettled);
        self.index.groups.unsettled = unsettled;
        if self.has_budget() { worth_serving } else { Vec::new() }
    }

    /// Notes that no waiting workload can use what the nodes have gained so far.
    pub(super) fn pass_over_gains(&mut self) {
        for pool in self.index.pools.values_mut() {
            pool.gains_passed_over = pool.gains.position();
        }
    }

    /// Returns whether any pool in which work could wait can afford to repeat a search.
    fn refill_allowances(&mut self) -> bool {
        let mut can_afford = false;
        for pool in self.index.pools.values_mut().filter(|pool| !pool.hosts.is_empty()) {
            pool.search_allowance.refill(self.now, self.tx.state.inputs, pool.hosts.len());
            can_afford |= !pool.search_allowance.is_spent();
        }
        can_afford
    }

    fn wake_when_allowance_returns(&mut self) {
        let allowances = self
            .index
            .pools
            .values()
            .filter(|pool| !pool.hosts.is_empty())
            .map(|pool| &pool.search_allowance);
        let spent = allowances.filter(|allowance| allowance.is_spent());
        self.index.wake_by(spent.map(|allowance| allowance.next_refill_at()).min());
    }

    /// Forgets the failure if the pool can afford to repeat its search. Returns whether it could.
    fn allow(&mut self, repeat: &Repeat) -> bool {
        let Index { groups, pools, .. } = &mut *self.index;
        let Some(pool) = pools.get_mut(&repeat.pool) else { return false };
        if pool.search_allowance.is_spent() {
            return false;
        }
        if let Some(failures) = groups.failures_mut(repeat.group, repeat.pool)
            && let Some(failure) = repeat.kind.failure_in(failures).take()
        {
            pool.search_allowance.spend(failure.effort);
        }

        true
    }
}

/// Returns the groups for which something besides free capacity has changed, in order.
fn take_changed_groups(
    groups: &mut Groups,
    pools: &mut BTreeMap<PoolId, Pool>,
    repeats_searches: bool,
) -> Vec<GroupId> {
    let mut ids = mem::take(&mut groups.unsettled);
    if repeats_searches {
        ids.extend(&groups.searchers);
    }
    for pool in pools.values_mut() {
        let changed_projects = mem::take(&mut pool.changed_projects);
        ids.extend(changed_projects.into_iter().flat_map(|project| groups.ids_in(project)));
    }
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// Returns the bound for the groups that newly gained capacity could help: the most GPU that any
/// node which has gained capacity still has free, as an [`Alertness`].
fn alertness_to_gains(pools: &BTreeMap<PoolId, Pool>) -> Alertness {
    let most_free_in = |pool: &Pool| {
        let Some(gains) = pool.gains.since(pool.gains_passed_over) else { return Some(u64::MAX) };
        let hosts = pool.hosts_of(gains.map(|gain| gain.node)).filter(|host| host.is_schedulable);
        hosts.map(|host| host.free_gpu(host.free(Horizon::Later))).max()
    };
    pools.values().filter_map(most_free_in).max().map_or(Alertness::Always, Alertness::ToFreeGpu)
}

enum Verdict {
    Serve,
    Wait(Alertness),
}

impl Triage<'_> {
    /// Returns whether the group is worth serving. If it is not, notes what could change that.
    fn examine_group(
        &mut self,
        id: GroupId,
        groups: &mut Groups,
        pools: &BTreeMap<PoolId, Pool>,
    ) -> bool {
        let Some(group) = groups.by_id.get_mut(&id) else { return false };
        let mut alertness = Alertness::Never;
        let mut is_searcher = false;
        let mut is_worth_serving = false;
        if !group.ready.is_empty() {
            for (placer, choice, reservation) in group.feasible_choices_mut(pools) {
                match self.examine(id, placer, choice, reservation) {
                    Verdict::Serve => is_worth_serving = true,
                    Verdict::Wait(in_pool) => alertness = alertness.min(in_pool),
                }
                is_searcher |= choice.failures.eviction.is_some();
            }
        }
        if !is_worth_serving && (alertness, is_searcher) != (group.alertness, group.is_searcher) {
            groups.set_alertness(id, alertness);
            groups.set_searcher(id, is_searcher);
        }
        is_worth_serving
    }

    /// Decides whether the group is worth serving in one pool, leaving aside the searches that it
    /// may repeat. Those are added to `repeats`.
    fn examine(
        &mut self,
        group: GroupId,
        placer: Placer<'_>,
        choice: &mut PoolChoice,
        reservation: Option<&Reservation>,
    ) -> Verdict {
        let stay_alert = Verdict::Wait(Alertness::Always);
        let pool = placer.pool;
        let Some(queues) = pool.queues(placer.project) else { return stay_alert };
        let PoolChoice { request, failures, .. } = choice;
        let reach = Reach::of(queues, request);

        // Most groups stop here, because they would not fit even after preempting in their own
        // project. That test counts the free capacity too, so they cannot start at once either.
        if !reach.is_entitled()
            && failures.eviction.is_none()
            && !placer.might_fit(
                Outlook::AfterPreemption(reservation),
                &mut failures.after_preemption,
                self.effort,
            )
            && let Some(shortfall) = &failures.after_preemption
        {
            return Verdict::Wait(Alertness::ToFreeGpu(shortfall.needed_gpu()));
        }

        let mut alertness = Alertness::Always;
        let mut might_be_placed = false;
        match placer.cap_violation(request) {
            Some(CapViolation { cap: Cap::Quota, queue, .. }) if queue == queues.project.id => {
                return Verdict::Wait(Alertness::Never);
            }
            Some(CapViolation { cap: Cap::Quota, .. }) => return stay_alert,
            Some(_) => {}
            None if !might_fit_later(placer, failures, self.effort) => {
                let needed_gpu = failures.later.as_ref().map_or(0, Shortfall::needed_gpu);
                alertness = Alertness::ToFreeGpu(needed_gpu);
            }
            // Placement has failed although there are enough slots, and nothing has changed since.
            None if failures.placement_at == Some(pool.capacity_version)
                && might_fit_now(placer, failures, self.effort) => {}
            None if might_fit_now(placer, failures, self.effort) || reach.is_entitled() => {
                if placer.is_single_pod() {
                    return Verdict::Serve;
                }
                // A gang may have enough slots and still no placement. It then needs its searches in
                // the same turn, before the workloads behind it take the capacity.
                might_be_placed = true;
            }
            // The pod waits for the capacity that is about to be free, and evicts nothing.
            None if placer.is_single_pod() => return stay_alert,
            None => {}
        }

        let mut has_untried_search = false;
        let mut consider = |kind: SearchKind, reach| {
            let Some(failure) = kind.failure_in(failures) else {
                has_untried_search = true;
                return;
            };
            if failure.is_stale(placer, queues, reach, self.now) {
                let failed_at_version = failure.version;
                self.repeats.push(Repeat { failed_at_version, group, pool: pool.id, kind });
            } else {
                self.wake_at = earliest(self.wake_at, failure.retry_at);
            }
        };
        if reach.is_entitled() && might_consolidate(placer, request) {
            consider(SearchKind::Consolidation, Reach::Pool);
        }
        consider(SearchKind::Eviction, reach);
        if might_be_placed || has_untried_search {
            Verdict::Serve
        } else {
            Verdict::Wait(alertness)
        }
    }
}

pub(super) fn might_fit_later(
    placer: Placer<'_>,
    failures: &mut Failures,
    effort: &Effort,
) -> bool {
    Shortfall::inherit(&mut failures.later, &failures.after_preemption);
    placer.might_fit(Outlook::Later, &mut failures.later, effort)
}

pub(super) fn might_fit_now(placer: Placer<'_>, failures: &mut Failures, effort: &Effort) -> bool {
    Shortfall::inherit(&mut failures.now, &failures.after_preemption);
    Shortfall::inherit(&mut failures.now, &failures.later);
    placer.might_fit(Outlook::Now, &mut failures.now, effort)
}
