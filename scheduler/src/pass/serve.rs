//! Serving the waiting workloads in order. One that cannot start steps aside for the rest of the round.

use std::{cmp::Reverse, collections::BTreeMap};

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Amounts, Corrupt, PoolId, WorkloadId};

use super::{
    Pass,
    order::{Line, Ticket},
};
use crate::{
    index::{Choice, Group, GroupId, Horizon, Pool},
    placement::{Draft, Placer},
};

/// Each pool has its own order. A workload stands in the line of every pool that it could run in.
#[derive(Default)]
struct Lines(BTreeMap<PoolId, Line>);

impl Lines {
    fn set(&mut self, group: &Group, ticket: Ticket, present: bool) {
        for choice in group.open_choices() {
            self.0.entry(choice.pool).or_default().set(
                group.project,
                ticket,
                present.then_some(choice.request),
            );
        }
    }

    fn next(&self) -> Option<(PoolId, Ticket)> {
        let heads = self
            .0
            .iter()
            .filter_map(|(pool, line)| line.next().map(|(turn, ticket)| (turn, *pool, ticket)));
        heads.min().map(|(_, pool, ticket)| (pool, ticket))
    }

    fn next_in(&self, pool: PoolId) -> Option<Ticket> {
        Some(self.0.get(&pool)?.next()?.1)
    }
}

impl Pass<'_> {
    pub(super) fn serve_queues(&mut self) -> Result<(), Corrupt> {
        if self.index.groups.all.is_empty() {
            return Ok(());
        }
        self.update_shares();
        let mut lines = Lines::default();
        for (id, group) in
            self.index.groups.all.iter().filter(|(_, group)| self.is_worth_trying(group))
        {
            ticket_of(*id, group).into_iter().for_each(|ticket| lines.set(group, ticket, true));
        }
        self.reorder_all(&mut lines);

        while let Some((pool, mut ticket)) = lines.next().filter(|_| self.has_budget()) {
            let mut found = self.find_room(ticket.group, ticket.workload);
            // Its turn here gives it no right to jump the line of the pool that it would run in.
            let elsewhere =
                found.as_ref().map(|room| PoolId(room.pool_id)).filter(|other| *other != pool);
            if let Some(first) =
                elsewhere.and_then(|other| lines.next_in(other)).filter(|first| *first != ticket)
            {
                ticket = first;
                found = self.find_room(ticket.group, ticket.workload);
            }
            self.serve(&mut lines, ticket, found)?;
        }
        Ok(())
    }

    fn serve(
        &mut self,
        lines: &mut Lines,
        ticket: Ticket,
        found: Option<Placement>,
    ) -> Result<(), Corrupt> {
        let group = self.group(ticket.group)?;
        let project = group.project;
        let pools: Vec<_> = group.open_choices().map(|choice| choice.pool).collect();
        lines.set(group, ticket, false);

        // Starting in its only pool turns waiting into holding, which moves the shares too little to reorder for.
        let others_affected = found.is_none() || pools.len() > 1;
        let served = match found {
            Some(placement) => self.start(Kind::WorkloadPlaced, placement).map(|()| true)?,
            None => self.make_room_for_group(ticket.group)?,
        };
        if served && let Some(group) = self.index.groups.all.get(&ticket.group) {
            ticket_of(ticket.group, group)
                .into_iter()
                .for_each(|next| lines.set(group, next, true));
        }
        if served && others_affected {
            self.update_shares();
            self.reorder_all(lines);
        } else {
            for (line, pool) in
                pools.iter().filter_map(|id| self.index.pools.get(id)).map(|pool| (pool.id, pool))
            {
                lines.0.entry(line).or_default().reorder(pool, project);
            }
        }
        Ok(())
    }

    fn reorder_all(&self, lines: &mut Lines) {
        for (id, line) in &mut lines.0 {
            self.index.pools.get(id).into_iter().for_each(|pool| line.reorder_all(pool));
        }
    }

    pub(super) fn group(&self, id: GroupId) -> Result<&Group, Corrupt> {
        self.index.groups.all.get(&id).ok_or(Corrupt::Missing("group of waiting workloads", id))
    }

    fn is_worth_trying(&self, group: &Group) -> bool {
        let untried = |choice: &Choice, pool: &Pool| {
            choice.no_room_at != Some(pool.freed) || choice.no_plan_at != Some(pool.version)
        };
        group.open_choices().any(|choice| {
            self.index.pools.get(&choice.pool).is_some_and(|pool| untried(choice, pool))
        })
    }

    /// A place where the workload can start now, in the first of its pools that has one.
    fn find_room(&mut self, id: GroupId, workload: WorkloadId) -> Option<Placement> {
        let group = self.index.groups.all.get_mut(&id)?;
        for place in 0..group.choices.len() {
            let choice = group.choices[place];
            let pool = self.index.pools.get(&choice.pool)?;
            if choice.barrier.is_none() && choice.no_room_at != Some(pool.freed) {
                let placer = group.placer(pool, workload);
                if let Some(best) = room_in(placer, &choice, Horizon::Now) {
                    let state = &self.tx.state;
                    let previous = state.nodes_with_files(state.workloads.get(&workload)?);
                    return placer.return_to(&previous, &best).or(Some(best));
                }
                group.choices[place].no_room_at = Some(pool.freed);
            }
        }
        None
    }
}

fn ticket_of(id: GroupId, group: &Group) -> Option<Ticket> {
    Some(Ticket {
        priority: Reverse(group.needs.priority),
        workload: *group.ready.first()?,
        group: id,
    })
}

/// A place for the workload's minimum that breaks no cap and evicts nobody.
pub(super) fn room_in(placer: Placer<'_>, choice: &Choice, horizon: Horizon) -> Option<Placement> {
    if placer
        .pool
        .capped(placer.project, &choice.request, placer.shape.0.preemptible, false)
        .is_some()
    {
        return None;
    }
    let placed = placer.place_within_caps(
        &mut Draft::new(horizon),
        &placer.minimum(),
        None,
        Amounts::ZERO,
    )?;
    Some(placer.placement(placed, [].into_iter()))
}
