//! Serving the waiting workloads in order.
//!
//! The first workload starts in free capacity if it can, and otherwise tries to preempt. If either
//! works, the next workload of its group (those in its project with the same request) takes its
//! place in the order. If neither does, the whole group steps aside for the rest of the round, so
//! that it does not block the workloads behind it.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, change::Kind};
use allot_domain::{Amounts, Corrupt, PoolId, ProjectId};

use super::{
    Pass,
    order::{GroupHead, PoolOrder},
};
use crate::{
    index::{Group, Horizon, Index, PoolChoice},
    placement::{Overlay, Placer},
};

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
        for (id, group) in &self.index.groups.by_id {
            if self.is_worth_trying(group)
                && let Some(head) = GroupHead::of(*id, group)
            {
                orders.insert(group, head);
            }
        }
        orders.reorder_all(self.index);

        while self.has_budget()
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
            self.serve(&mut orders, head, placement)?;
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

        // When a workload starts in its only pool, its demand merely turns from waiting into held.
        // That moves the shares too little to be worth reordering the other projects.
        let affects_other_projects = placement.is_none() || pools.len() > 1;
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
        if is_served && affects_other_projects {
            self.update_shares();
            orders.reorder_all(self.index);
        } else {
            orders.reorder(self.index, &pools, project);
        }
        Ok(())
    }

    /// Whether one of the group's pools has changed since the group last failed there.
    fn is_worth_trying(&self, group: &Group) -> bool {
        group.feasible_choices().any(|choice| {
            self.index.pools.get(&choice.pool).is_some_and(|pool| {
                choice.is_placement_worth_trying(pool) || choice.is_preemption_worth_trying(pool)
            })
        })
    }

    /// Finds a placement where the workload can start at once, in the first of its pools that has
    /// one. The failures in the pools before that one are cached.
    fn find_placement(&mut self, head: GroupHead) -> Option<Placement> {
        let state = &self.tx.state;
        let group = self.index.groups.by_id.get_mut(&head.group)?;
        for position in 0..group.choices.len() {
            let choice = &group.choices[position];
            let pool = self.index.pools.get(&choice.pool)?;
            if choice.barrier.is_some() || !choice.is_placement_worth_trying(pool) {
                continue;
            }
            let placer = group.placer(pool, head.workload);
            if let Some(preferred) = place_in_free_capacity(placer, choice, Horizon::Now) {
                let previous_nodes = state.nodes_with_files(state.workloads.get(&head.workload)?);
                let returning = placer.place_on_previous_nodes(&previous_nodes, &preferred);
                return Some(returning.unwrap_or(preferred));
            }
            group.choices[position].placement_failed_at = Some(pool.capacity_version);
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
