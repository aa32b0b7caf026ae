//! Serving the waiting workloads in order.
//!
//! The first workload starts in free capacity if it can, and otherwise tries to preempt. If either
//! works, the next workload of its group (those in its project with the same request) takes its
//! place in the order. If neither does, the whole group steps aside for the rest of the round, so
//! that it does not block the workloads behind it. A round is one run through the scheduler's
//! steps, and a [`Pass`] consists of one or more rounds.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Amounts, Corrupt, PoolId, ProjectId};

use super::{
    Pass,
    order::{GroupHead, PoolOrder},
    triage::might_fit_now,
};
use crate::{
    index::{Group, Horizon, Index, PoolChoice},
    placement::{Overlay, Placer},
};

/// The round ends when this many groups in a row find that earlier groups have taken the capacity
/// that they could have used. The next round's triage rules out the remaining groups more cheaply
/// than serving each of them would.
const MAX_MISSES: usize = 16;

/// A pass gets this much extra search budget for each group that it has to sort, which is about
/// four times the cost of the sorting. Otherwise, with a long queue, each pass would spend most of
/// its time on sorting and serve only a few groups.
const EFFORT_PER_ORDERED_GROUP: u64 = 40;

/// The order of each pool. A group is in the order of every pool that it could run in.
#[derive(Default)]
struct Orders(BTreeMap<PoolId, PoolOrder>);

impl Orders {
    fn insert(&mut self, group: &Group, head: GroupHead) {
        for choice in group.feasible_choices() {
            self.0.entry(choice.pool).or_default().insert(group.project, head, choice.request);
        }
    }

    fn remove(&mut self, group: &Group, head: GroupHead) {
        for choice in group.feasible_choices() {
            self.0.entry(choice.pool).or_default().remove(group.project, head);
        }
    }

    /// Returns the workload with the best precedence in any pool, and that pool.
    fn first(&self) -> Option<(PoolId, GroupHead)> {
        let firsts = self.0.iter().filter_map(|(pool, order)| {
            let (precedence, head) = order.first()?;
            Some((precedence, *pool, head))
        });
        firsts.min().map(|(_, pool, head)| (pool, head))
    }

    fn first_in(&self, pool: PoolId) -> Option<GroupHead> {
        let (_, head) = self.0.get(&pool)?.first()?;
        Some(head)
    }

    fn reorder(&mut self, index: &Index, pools: &[PoolId], project: ProjectId) {
        for pool in pools.iter().filter_map(|id| index.pools.get(id)) {
            self.0.entry(pool.id).or_default().reorder(pool, project);
        }
    }

    fn reorder_all(&mut self, index: &Index) {
        for (id, order) in &mut self.0 {
            if let Some(pool) = index.pools.get(id) {
                order.reorder_all(pool);
            }
        }
    }
}

impl Pass<'_> {
    pub(super) fn serve_queues(&mut self) -> Result<(), Corrupt> {
        if self.index.groups.by_id.is_empty() {
            return Ok(());
        }
        self.update_shares();
        let mut orders = Orders::default();
        let groups = self.groups_worth_serving();
        self.extra_effort = self.extra_effort.max(EFFORT_PER_ORDERED_GROUP * groups.len() as u64);
        for id in groups {
            let group = self.group(id)?;
            if let Some(head) = GroupHead::of(id, group) {
                orders.insert(group, head);
            }
        }
        orders.reorder_all(self.index);

        let mut misses = 0;
        while self.has_budget()
            && misses < MAX_MISSES
            && let Some((pool, mut head)) = orders.first()
        {
            let mut placement = self.find_placement(head);
            // Being first in one pool gives a workload no right to go first in another. If it would
            // run in another pool, the workload that is first there is served instead.
            if let Some(chosen_pool) = placement.as_ref().map(|found| PoolId(found.pool_id))
                && chosen_pool != pool
                && let Some(first_there) = orders.first_in(chosen_pool)
                && first_there != head
            {
                head = first_there;
                placement = self.find_placement(head);
            }
            let work_before = (self.tx.events.len(), self.effort.units());
            self.serve(&mut orders, head, placement)?;
            let has_done_nothing = work_before == (self.tx.events.len(), self.effort.units());
            // `needs_pass` says that this round has decided something, so another will follow.
            misses = if has_done_nothing && self.index.needs_pass { misses + 1 } else { 0 };
        }
        if !self.index.needs_pass && self.has_budget() {
            self.pass_over_gains();
        }
        Ok(())
    }

    /// Starts the workload if it has a placement, or else tries to preempt for it. Then it brings
    /// the orders up to date.
    fn serve(
        &mut self,
        orders: &mut Orders,
        head: GroupHead,
        placement: Option<Placement>,
    ) -> Result<(), Corrupt> {
        let group = self.group(head.group)?;
        let project = group.project;
        let pools: Vec<_> = group.feasible_choices().map(|choice| choice.pool).collect();
        orders.remove(group, head);

        let events_before = self.tx.events.len();
        let is_served = match placement {
            Some(placement) => {
                self.start_pods(Kind::WorkloadPlaced, placement)?;
                true
            }
            None => self.try_to_hold_capacity(head.group)?,
        };

        if is_served
            && let Some(group) = self.index.groups.by_id.get(&head.group)
            && let Some(next_head) = GroupHead::of(head.group, group)
        {
            orders.insert(group, next_head);
        }
        // When a workload gets capacity in its only pool and evicts nothing, its demand merely
        // turns from waiting into held. That moves the shares too little to be worth reordering the
        // other projects.
        let has_evicted = self.tx.events.len() > events_before + 1;
        if has_evicted || (is_served && pools.len() > 1) {
            self.update_shares();
            orders.reorder_all(self.index);
        } else {
            orders.reorder(self.index, &pools, project);
        }
        Ok(())
    }

    /// Finds a placement where the workload can start at once, in the first of its pools that has
    /// one. The failures in the pools before that one are cached.
    fn find_placement(&mut self, head: GroupHead) -> Option<Placement> {
        let state = &self.tx.state;
        let group = self.index.groups.by_id.get_mut(&head.group)?;
        for (placer, choice, _) in group.feasible_choices_mut(&self.index.pools) {
            let capacity_version = Some(placer.pool.capacity_version);
            if choice.failures.placement_at == capacity_version
                || !might_fit_now(placer, &mut choice.failures, &self.effort)
            {
                continue;
            }
            let placer = placer.for_workload(head.workload);
            self.effort.add_slot_counts(placer.placement_effort());
            if let Some(preferred) = place_in_free_capacity(placer, choice, Horizon::Now) {
                let previous_nodes = state.nodes_with_files(state.workloads.get(&head.workload)?);
                let returning = placer.place_on_previous_nodes(&previous_nodes, &preferred);
                return Some(returning.unwrap_or(preferred));
            }
            choice.failures.placement_at = capacity_version;
            // Triage expected the group to fit, and so did not check whether its failed searches
            // for victims should be repeated. Another round does that.
            self.index.needs_pass = true;
        }
        None
    }
}

/// Finds a placement for the workload's minimum of pods that exceeds no quota or limit and evicts
/// nothing.
pub(super) fn place_in_free_capacity(
    placer: Placer<'_>,
    choice: &PoolChoice,
    horizon: Horizon,
) -> Option<Placement> {
    if placer.cap_violation(&choice.request).is_some() {
        return None;
    }
    let mut overlay = Overlay::new(horizon);
    let pods = placer.place_within_caps(&mut overlay, &placer.min_pods(), None, Amounts::ZERO)?;
    Some(placer.placement(pods))
}
