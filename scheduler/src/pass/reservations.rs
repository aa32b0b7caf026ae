//! Keeping big jobs from starving: one that has waited long enough reserves nodes, where others are then only guests.

use std::{
    cell::Cell,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use allot_bus_schemas::{Reservation, RoomHeld, change::Kind};
use allot_domain::{Amounts, Corrupt, NodeId, PoolId, ProjectId, Time, WorkloadId};

use super::{Pass, serve::room_in};
use crate::{
    eviction::Grounds,
    index::{Choice, Group, GroupId, Horizon, Host, Pool, Queue},
    placement::{Draft, Placer},
};

impl Pass<'_> {
    /// Holders go before every queue, or what their nodes free would be taken from under them.
    pub(super) fn serve_reservations(&mut self) -> Result<(), Corrupt> {
        let mut closed: BTreeMap<PoolId, BTreeSet<WorkloadId>> = BTreeMap::new();
        for id in self.index.reservers.clone() {
            let reservation = self.tx.state.workload(id)?.reservation.clone();
            let group = self.index.entries.get(&id).and_then(|entry| entry.group);
            if let Some((reservation, group)) = reservation.zip(group).filter(|_| self.has_budget())
            {
                self.update_shares();
                if self.serve_holder(id, group, &reservation)? {
                    closed.entry(PoolId(reservation.pool_id)).or_default().insert(id);
                }
            }
        }
        for pool in self.index.pools.values_mut() {
            let closed = closed.remove(&pool.id).unwrap_or_default();
            if closed != pool.closed_to_guests {
                pool.closed_to_guests = closed;
                pool.retry_everything();
            }
        }
        Ok(())
    }

    /// Returns whether only its guests' minimum runtime keeps it waiting. New guests would prolong that for ever.
    fn serve_holder(
        &mut self,
        id: WorkloadId,
        group: GroupId,
        reservation: &Reservation,
    ) -> Result<bool, Corrupt> {
        let group = self.group(group)?;
        let pools = &self.index.pools;
        // Going first gives it no right to another holder's nodes. For those it takes its turn in the queues.
        let room = |horizon| {
            group.open_choices().find_map(|choice| {
                room_in(
                    group.placer(pools.get(&choice.pool)?, id).off_reserved_nodes(),
                    choice,
                    horizon,
                )
            })
        };
        // What would preempt it at once goes first, in the queues' turn.
        let goes_first = |rival: &Group| {
            rival
                .ready
                .first()
                .zip(rival.open_choices().find(|choice| choice.pool.0 == reservation.pool_id))
                .is_some_and(|(first, choice)| {
                    pools.get(&choice.pool).is_some_and(|pool| {
                        group.placer(pool, id).yields_at_once_to(rival.needs.priority)
                            && room_in(rival.placer(pool, *first), choice, Horizon::Now).is_some()
                    })
                })
        };
        if self.index.groups.of_project(group.project).any(goes_first) {
            return Ok(false);
        }
        if let Some(placement) = room(Horizon::Now) {
            return self.start(Kind::WorkloadPlaced, placement).map(|()| false);
        }

        let standing = group
            .open_choices()
            .find(|choice| choice.pool.0 == reservation.pool_id)
            .filter(|choice| {
                pools.get(&choice.pool).is_some_and(|pool| {
                    let hosts: Vec<_> = reservation
                        .node_ids
                        .iter()
                        .filter_map(|id| pool.hosts.get(&NodeId(*id)))
                        .collect();
                    let placer = group.placer(pool, id);
                    qualifies(pool, group, choice)
                        && hosts.len() == reservation.node_ids.len()
                        && first_fit(placer, &hosts).is_some()
                })
            });
        let Some(choice) = standing else {
            return self.decide([Kind::ReservationEnded(id.into())]).map(|()| false);
        };
        if let Some(placement) = room(Horizon::Later) {
            let held = RoomHeld { placement: Some(placement), evicts: false };
            return self.decide([Kind::RoomHeld(held)]).map(|()| false);
        }

        let retry_at = Cell::new(None);
        let evict = |grounds| {
            self.with_case(group, choice, id, false, &retry_at, |case| case.evict(grounds))
        };
        let may = self.may_make_room(id, &retry_at);
        let plan = may.then(|| evict(Grounds::Guests)).flatten();
        let closed = may
            && plan.is_none()
            && retry_at.get().is_some()
            && evict(Grounds::GuestsOfAnyAge).is_some();
        self.index.wake(retry_at.get());
        plan.map_or(Ok(()), |plan| self.carry_out(plan)).map(|()| closed)
    }

    pub(super) fn reserve(&mut self) -> Result<(), Corrupt> {
        let holding = self.index.reservers.iter().filter_map(|id| self.index.entries.get(id));
        let mut served: BTreeSet<ProjectId> = holding.map(|entry| entry.project).collect();
        let mut overdue = Vec::new();
        let mut next_due: Option<Time> = None;
        for (id, group) in
            self.index.groups.all.iter().filter(|(_, group)| !served.contains(&group.project))
        {
            let Some(&(since, workload)) = group.by_wait.first() else { continue };
            for (place, choice) in
                group.choices.iter().enumerate().filter(|(_, choice)| choice.barrier.is_none())
            {
                let Some(pool) = self.index.pools.get(&choice.pool) else { continue };
                let Some(due) = pool.rules.reserve_after.map(|wait| since + wait) else { continue };
                if due > self.now {
                    next_due = next_due.into_iter().chain([due]).min();
                } else if choice.no_reservation_at != Some(pool.freed)
                    && qualifies(pool, group, choice)
                {
                    overdue.push((
                        group.project,
                        Reverse(group.needs.priority),
                        workload,
                        *id,
                        place,
                    ));
                }
            }
        }
        self.index.wake(next_due);

        // Within a project, by priority and submission; between projects, the oldest of those first.
        overdue.sort();
        let mut by_project: Vec<_> = overdue.chunk_by(|a, b| a.0 == b.0).collect();
        by_project.sort_by_key(|candidates| candidates[0].2);
        for &(project, _, workload, id, place) in by_project.into_iter().flatten() {
            if !served.contains(&project) && self.try_to_reserve(workload, id, place)? {
                served.insert(project);
            }
        }
        Ok(())
    }

    fn try_to_reserve(
        &mut self,
        workload: WorkloadId,
        id: GroupId,
        place: usize,
    ) -> Result<bool, Corrupt> {
        let Some(group) = self.index.groups.all.get_mut(&id) else { return Ok(false) };
        let Some(pool) = self.index.pools.get(&group.choices[place].pool) else { return Ok(false) };
        let placer = group.placer(pool, workload);
        let free = |host: &Host| host.free_gpu(host.room(Horizon::Later));
        let sets = placer
            .required_depth()
            .into_iter()
            .flat_map(|depth| placer.domains_at(depth))
            .filter_map(|mut hosts| {
                hosts.retain(|host| host.reserved_by.is_none());
                hosts.sort_by_cached_key(|host| {
                    Reverse((free(host), host.room(Horizon::Later).cpu))
                });
                first_fit(placer, &hosts)
            });
        let Some(hosts) =
            sets.min_by_key(|hosts| Reverse(hosts.iter().map(|host| free(host)).sum::<u64>()))
        else {
            group.choices[place].no_reservation_at = Some(pool.freed);
            return Ok(false);
        };
        let node_ids = hosts.iter().map(|host| host.id().0).collect();
        let reservation = Reservation { workload_id: workload.0, pool_id: pool.id.0, node_ids };
        self.decide([Kind::NodesReserved(reservation)]).map(|()| true)
    }
}

/// Nodes are no help to a workload that a cap keeps waiting.
fn qualifies(pool: &Pool, group: &Group, choice: &Choice) -> bool {
    let fair = |project: &Queue| Amounts::ZERO.stays_within(&choice.request, &project.share);
    pool.rules.reserve_after.is_some()
        && pool.projects.get(&group.project).is_some_and(fair)
        && pool.capped(group.project, &choice.request, group.needs.preemptible, false).is_none()
}

/// The first of these nodes that would hold the workload if all their preemptible work left, in the same order.
fn first_fit<'a>(placer: Placer<'a>, hosts: &[&'a Host]) -> Option<Vec<&'a Host>> {
    let mut draft = Draft::new(Horizon::Unprotected);
    for batch in placer.batches(&placer.minimum()) {
        let mut usable = hosts
            .iter()
            .filter(|host| placer.admits(host, batch.needs, Horizon::Unprotected))
            .peekable();
        for index in batch.pods {
            while placer.put(&mut draft, usable.peek()?, index).is_none() {
                usable.next();
            }
        }
    }
    Some(hosts.iter().copied().filter(|host| draft.has_changed(host.id())).collect())
}
