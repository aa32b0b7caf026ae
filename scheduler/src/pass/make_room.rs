//! When a workload that does not fit may make room, and by which means in which order.

use std::cell::Cell;

use allot_bus_schemas::{Placement, RoomHeld, change::Kind};
use allot_domain::{Corrupt, State, Time, WorkloadId, workloads::Workload};

use super::{Pass, TICK_MS, serve::room_in};
use crate::{
    eviction::{Case, Grounds, Plan},
    index::{Cap, Choice, Group, GroupId, Horizon, Index},
    placement::Placer,
};

const FIRST_BACKOFF_MS: i64 = 60_000;
const MAX_BACKOFF_MS: i64 = 3_600_000;

/// Why a workload may not make room just now. Without these, the rules can take turns for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// It made room and was then evicted itself.
    Until(Time),
    /// It has made room already, and nothing has happened since.
    UntilNextInput,
}

pub fn pause_of(state: &State, index: &Index, workload: &Workload, now: Time) -> Option<Pause> {
    let making = workload.room_making;
    let (inputs, made_at) = making.last?;
    let backoff = making
        .losses
        .checked_sub(1)
        .map(|doublings| (FIRST_BACKOFF_MS << doublings.min(6)).min(MAX_BACKOFF_MS));
    if let Some(until) =
        backoff.map(|backoff| making.last_loss_at + backoff).filter(|until| now < *until)
    {
        return Some(Pause::Until(until));
    }
    let ticks = index.pools.values().any(|pool| pool.rules.time_fairness.is_some());
    let ticked = ticks && now.div_euclid(TICK_MS) > made_at.div_euclid(TICK_MS);
    (inputs == state.inputs && !ticked).then_some(Pause::UntilNextInput)
}

impl Pass<'_> {
    /// Makes room for the first of the group that may. Returns whether it did.
    pub(super) fn make_room_for_group(&mut self, id: GroupId) -> Result<bool, Corrupt> {
        self.update_shares();
        let group = self.group(id)?;
        if let Some(room) =
            group.ready.first().and_then(|first| self.room_being_vacated(group, *first))
        {
            // Nobody is evicted while there is about to be room, but only an entitled workload has it kept.
            let Some(room) = room else { return Ok(false) };
            return self
                .decide([Kind::RoomHeld(RoomHeld { placement: Some(room), evicts: false })])
                .map(|()| true);
        }

        let retry_at = Cell::new(None);
        let mut paused = false;
        let taker = group.ready.iter().copied().find(|workload| {
            let may = self.may_make_room(*workload, &retry_at);
            paused |= !may;
            may
        });
        let untried = |choice: &&Choice| {
            self.index
                .pools
                .get(&choice.pool)
                .is_some_and(|pool| choice.no_plan_at != Some(pool.version))
        };
        let plan = taker.and_then(|taker| {
            group.open_choices().filter(untried).find_map(|choice| {
                self.with_case(group, choice, taker, true, &retry_at, |case| {
                    let entitled = case
                        .placer
                        .pool
                        .projects
                        .get(&group.project)?
                        .is_entitled_to(&case.request);
                    entitled
                        .then(|| case.consolidate())
                        .flatten()
                        .or_else(|| case.evict(Grounds::Rules))
                })
            })
        });
        self.index.wake(retry_at.get());
        if let Some(plan) = plan {
            return self.carry_out(plan).map(|()| true);
        }

        // An input anywhere ends a pause, and need not change this pool's version.
        if let Some(group) =
            self.index.groups.all.get_mut(&id).filter(|_| taker.is_some() || !paused)
        {
            for choice in &mut group.choices {
                choice.no_plan_at = self.index.pools.get(&choice.pool).map(|pool| pool.version);
            }
        }
        Ok(false)
    }

    /// `Some` if one of its pools will have room once its stopping pods have gone, with the place if it is entitled.
    fn room_being_vacated(&self, group: &Group, workload: WorkloadId) -> Option<Option<Placement>> {
        group.open_choices().find_map(|choice| {
            let pool = self
                .index
                .pools
                .get(&choice.pool)
                .filter(|pool| pool.hosts_with_stopping_pods > 0)?;
            let room = room_in(group.placer(pool, workload), choice, Horizon::Later)?;
            Some(pool.projects.get(&group.project)?.is_entitled_to(&choice.request).then_some(room))
        })
    }

    pub(super) fn may_make_room(&self, id: WorkloadId, retry_at: &Cell<Option<Time>>) -> bool {
        let pause = self
            .tx
            .state
            .workloads
            .get(&id)
            .and_then(|workload| pause_of(&self.tx.state, self.index, workload, self.now));
        if let Some(Pause::Until(time)) = pause {
            retry_at.set(retry_at.get().into_iter().chain([time]).min());
        }
        pause.is_none()
    }

    /// `None` at once if the workload is non-preemptible and beyond its quota, which no eviction changes.
    pub(super) fn with_case(
        &self,
        group: &Group,
        choice: &Choice,
        workload: WorkloadId,
        may_use_reserved: bool,
        retry_at: &Cell<Option<Time>>,
        plan: impl Fn(&Case<'_>) -> Option<Plan>,
    ) -> Option<Plan> {
        let pool = self.index.pools.get(&choice.pool)?;
        let capped = pool.capped(group.project, &choice.request, group.needs.preemptible, false);
        if capped.is_some_and(|capped| capped.cap == Cap::Quota) {
            return None;
        }
        let placer = group.placer(pool, workload);
        let (state, entries) = (&self.tx.state, &self.index.entries);
        let try_with = |placer| {
            let case = Case {
                state,
                entries,
                placer,
                request: choice.request,
                now: self.now,
                retry_at: retry_at.clone(),
            };
            let plan = plan(&case);
            retry_at.set(case.retry_at.get());
            plan
        };
        // Room on a node that another has reserved sets that one back, so it is the last resort.
        let last_resort = may_use_reserved
            && group.needs.preemptible
            && self.index.reservers.iter().any(|other| *other != workload);
        let placers =
            [placer.off_reserved_nodes()].into_iter().chain(last_resort.then_some(placer));
        placers.flat_map(Placer::ever_cheaper).find_map(try_with)
    }

    pub(super) fn carry_out(&mut self, plan: Plan) -> Result<(), Corrupt> {
        let held =
            |placement, evicts| Kind::RoomHeld(RoomHeld { placement: Some(placement), evicts });
        let evictions = plan.evictions.into_iter().map(|eviction| match eviction.pods.is_empty() {
            true => Kind::WorkloadEvicted(eviction),
            false => Kind::WorkloadShrunk(eviction),
        });
        let moves = plan.moves.into_iter().map(|placement| held(placement, false));
        self.decide([held(plan.room, true)].into_iter().chain(evictions).chain(moves))
    }
}
