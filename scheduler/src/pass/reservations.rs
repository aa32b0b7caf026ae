//! Reservations and backfill, which keep large workloads from starving.
//!
//! A stream of small workloads could keep every node partly busy for ever. So a workload that has
//! waited for the pool's `reserveAfter` reserves enough nodes for itself, and becomes their
//! *owner*. The work that is already there runs on. New work may *backfill* the free capacity on
//! those nodes, but only if it is preemptible; in events, such a pod is called a guest. As soon as
//! evicting the backfill would let the owner start, the backfill is evicted, whatever its quota.
//!
//! Reserved capacity thus never idles, and the owner waits only for the work that was there first.
//! A project has one reservation at a time, and only for a request within its fair share. The
//! reservation ends when the owner is placed, no longer qualifies, or no longer fits those nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    mem,
};

use allot_bus_schemas::{Reservation, change::Kind};
use allot_domain::{Amounts, Corrupt, NodeId, PoolId, ProjectId, WorkloadId};

use super::{Pass, preempt::hold_without_evicting, serve::place_in_free_capacity};
use crate::{
    earliest,
    eviction::{Mode, RetryTime},
    index::{Group, GroupId, Horizon, Host, Pool, PoolChoice},
    placement::{Outlook, Overlay, Placer},
};

/// Whether a reservation's nodes take new backfill.
#[derive(PartialEq, Eq)]
enum Backfill {
    Open,
    /// Only the minimum runtime of the present backfill keeps the owner waiting. New backfill would
    /// bring a new minimum runtime, and could prolong that for ever.
    Closed,
}

/// What can be said quickly about the owner of a reservation.
struct OwnerProspects {
    /// This is false only if the owner would fit nowhere even without its backfill.
    might_start: bool,
    /// Whether the reservation should last.
    is_useful: bool,
}

/// A workload that has waited long enough to reserve nodes in one of its pools. The fields are
/// compared in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Overdue {
    project: ProjectId,
    priority: Reverse<u32>,
    workload: WorkloadId,
    group: GroupId,
    /// The pool's position among the group's choices.
    preference: usize,
    pool: PoolId,
}

impl Pass<'_> {
    /// Serves the owners of reservations. They go before every queue, because other workloads would
    /// otherwise take the capacity that becomes free on the reserved nodes.
    pub(super) fn serve_reservations(&mut self) -> Result<(), Corrupt> {
        let mut closed: BTreeMap<PoolId, BTreeSet<WorkloadId>> = BTreeMap::new();
        for owner in self.index.with_reservation.clone() {
            // Only the budget of events is checked here, not the budget of searching. An owner's
            // failed search is not remembered, so the first owners could use up that budget in
            // every pass, and the later owners would never be served.
            if self.tx.events.len() < self.max_events
                && let Some(group) = self.index.entries.get(&owner).and_then(|entry| entry.group)
                && let Some(reservation) = self.group(group)?.reservation.clone()
            {
                self.update_shares();
                if self.serve_owner(owner, group, &reservation)? == Backfill::Closed {
                    closed.entry(PoolId(reservation.pool_id)).or_default().insert(owner);
                }
            }
        }
        for pool in self.index.pools.values_mut() {
            let closed = closed.remove(&pool.id).unwrap_or_default();
            let closed_before = mem::replace(&mut pool.closed_to_backfill, closed);
            let reopened: Vec<_> =
                closed_before.difference(&pool.closed_to_backfill).copied().collect();
            for owner in reopened.iter().filter_map(|id| self.tx.state.workloads.get(id)) {
                for node in owner.reservation.iter().flat_map(|reservation| &reservation.node_ids) {
                    pool.record_gain(NodeId(*node));
                }
            }
        }
        Ok(())
    }

    fn serve_owner(
        &mut self,
        owner: WorkloadId,
        group: GroupId,
        reservation: &Reservation,
    ) -> Result<Backfill, Corrupt> {
        let Some(OwnerProspects { might_start, is_useful }) = self.prospects_of_owner(group) else {
            return Ok(Backfill::Open);
        };
        if is_useful && !might_start {
            return Ok(Backfill::Open);
        }
        let group = self.group(group)?;
        let pools = &self.index.pools;
        let reserved_pool = pools.get(&PoolId(reservation.pool_id));
        if reserved_pool.is_some_and(|pool| self.would_be_preempted_at_once(owner, group, pool)) {
            return Ok(Backfill::Open);
        }

        // Going first gives the owner no right to backfill the nodes of another reservation. To use
        // such nodes, it must wait for its turn like any other workload.
        let placer_in = |pool| group.placer(pool, owner).without_backfill();
        let find_placement = |horizon| {
            group.feasible_choices().find_map(|choice| {
                place_in_free_capacity(placer_in(pools.get(&choice.pool)?), choice, horizon)
            })
        };
        if let Some(placement) = find_placement(Horizon::Now) {
            self.start_pods(Kind::WorkloadPlaced, placement)?;
            return Ok(Backfill::Open);
        }

        if is_useful
            && let Some(pool) = reserved_pool
            && let Some(choice) = group.feasible_choice_in(pool.id)
        {
            if let Some(placement) = find_placement(Horizon::Later) {
                self.decide([hold_without_evicting(placement)])?;
                return Ok(Backfill::Open);
            }

            let retry_at = RetryTime::default();
            let find_plan = |mode| {
                self.find_plan(placer_in(pool), choice, &retry_at, |preemptor| preemptor.plan(mode))
            };
            let mut plan = None;
            let mut backfill = Backfill::Open;
            if self.may_preempt(owner, &retry_at) {
                plan = find_plan(Mode::Backfill);
                let awaits_min_runtime = plan.is_none() && retry_at.get().is_some();
                if awaits_min_runtime && find_plan(Mode::BackfillOfAnyAge).is_some() {
                    backfill = Backfill::Closed;
                }
            }
            self.index.wake_by(retry_at.get());
            if let Some(plan) = plan {
                self.carry_out(plan)?;
            }
            return Ok(backfill);
        }

        self.decide([Kind::ReservationEnded(owner.into())])?;
        Ok(Backfill::Open)
    }

    fn prospects_of_owner(&mut self, group: GroupId) -> Option<OwnerProspects> {
        let group = self.index.groups.by_id.get_mut(&group)?;
        let mut prospects = OwnerProspects { might_start: false, is_useful: false };
        for (placer, choice, reservation) in group.feasible_choices_mut(&self.index.pools) {
            let reservation = reservation?;
            let known = &mut choice.failures.after_backfill;
            prospects.might_start |= placer.without_backfill().might_fit(
                Outlook::AfterBackfill(reservation),
                known,
                &self.effort,
            );
            prospects.is_useful |= placer.pool.id.0 == reservation.pool_id
                && is_still_useful(reservation, placer, choice);
        }
        Some(prospects)
    }

    /// Whether the owner's project has a waiting workload that can start in this pool, and that
    /// would preempt the owner as soon as it started. If so, that workload goes first, when the
    /// queues are served.
    fn would_be_preempted_at_once(&self, owner: WorkloadId, group: &Group, pool: &Pool) -> bool {
        let placer = group.placer(pool, owner);
        self.index.groups.of_project(group.project).any(|rival| {
            let Some(&first) = rival.ready.first() else { return false };
            let Some(choice) = rival.feasible_choice_in(pool.id) else { return false };
            placer.is_preemptible_at_once_by(rival.needs.priority)
                && place_in_free_capacity(rival.placer(pool, first), choice, Horizon::Now).is_some()
        })
    }

    /// Reserves nodes for one overdue workload of each project that has no reservation.
    pub(super) fn reserve_nodes(&mut self) -> Result<(), Corrupt> {
        // Within a project the order is by priority and submission. The projects then go by the age
        // of their first workload.
        let mut overdue = self.find_overdue();
        overdue.sort();
        let mut projects: Vec<_> = overdue.chunk_by(|a, b| a.project == b.project).collect();
        projects.sort_by_key(|candidates| candidates[0].workload);
        for candidates in projects {
            if !self.has_budget() {
                break;
            }
            for candidate in candidates {
                if let Some(reservation) = self.find_reservation(candidate) {
                    self.decide([Kind::NodesReserved(reservation)])?;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Lists the workloads that may reserve nodes, and asks for a pass at the time when the next
    /// workload becomes overdue.
    fn find_overdue(&mut self) -> Vec<Overdue> {
        let index = &*self.index;
        let owners = index.with_reservation.iter().filter_map(|id| index.entries.get(id));
        let projects_with_one: BTreeSet<ProjectId> = owners.map(|entry| entry.project).collect();

        let mut overdue = Vec::new();
        let mut next_due = None;
        for (id, group) in &index.groups.by_id {
            if projects_with_one.contains(&group.project) {
                continue;
            }
            let Some(&(waiting_since, workload)) = group.ready_by_wait.first() else { continue };
            for (preference, choice) in group.feasible_choices().enumerate() {
                let Some(pool) = index.pools.get(&choice.pool) else { continue };
                let Some(reserve_after_ms) = pool.rules.reserve_after else { continue };
                let due = waiting_since + reserve_after_ms;
                if due > self.now {
                    next_due = earliest(next_due, Some(due));
                } else if choice.failures.reservation_at != Some(pool.capacity_version)
                    && may_reserve(group.placer(pool, workload), choice)
                {
                    overdue.push(Overdue {
                        project: group.project,
                        priority: Reverse(group.needs.priority),
                        workload,
                        group: *id,
                        preference,
                        pool: pool.id,
                    });
                }
            }
        }
        self.index.wake_by(next_due);
        overdue
    }

    /// Chooses the unreserved nodes that suffice and have the most GPU free. A failure is cached.
    fn find_reservation(&mut self, overdue: &Overdue) -> Option<Reservation> {
        let group = self.index.groups.by_id.get_mut(&overdue.group)?;
        let (placer, choice, _) = group
            .feasible_choices_mut(&self.index.pools)
            .find(|(placer, ..)| placer.pool.id == overdue.pool)?;
        let pool = placer.pool;
        let mut hosts = None;
        if placer.might_fit(Outlook::Reservable, &mut choice.failures.reservable, &self.effort) {
            self.effort.add_slot_counts(pool.hosts.len());
            let is_unreserved = |host: &Host| host.reserved_by.is_none();
            hosts = placer.emptiest_nodes_that_suffice(Horizon::AllPreempted, is_unreserved);
        }
        let Some(hosts) = hosts else {
            choice.failures.reservation_at = Some(pool.capacity_version);
            return None;
        };
        Some(Reservation {
            workload_id: overdue.workload.0,
            pool_id: pool.id.0,
            node_ids: hosts.iter().map(|host| host.id().0).collect(),
        })
    }
}

/// Whether the workload qualifies for a reservation. Its request alone must be within its project's
/// fair share, and no quota or limit may keep it waiting, because nodes would not help with that.
fn may_reserve(placer: Placer<'_>, choice: &PoolChoice) -> bool {
    let Some(project) = placer.pool.projects.get(&placer.project) else { return false };
    placer.pool.rules.reserve_after.is_some()
        && Amounts::ZERO.stays_within(&choice.request, &project.share)
        && placer.cap_violation(&choice.request).is_none()
}

/// Whether the owner still qualifies, and would fit on its nodes without their preemptible work.
fn is_still_useful(reservation: &Reservation, placer: Placer<'_>, choice: &mut PoolChoice) -> bool {
    if !may_reserve(placer, choice) {
        return false;
    }
    let pool = placer.pool;
    if choice.failures.reservation_checked_at == Some(pool.reserved_nodes_version) {
        return true;
    }
    let hosts = || pool.hosts_of(reservation.node_ids.iter().copied().map(NodeId));
    let fits = hosts().count() == reservation.node_ids.len()
        && placer.first_fit(&mut Overlay::new(Horizon::AllPreempted), hosts);
    if fits {
        choice.failures.reservation_checked_at = Some(pool.reserved_nodes_version);
    }
    fits
}
