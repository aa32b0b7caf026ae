//! One scheduling pass: rounds of the steps below, until a round decides nothing or the budget is spent.

mod grow;
mod held_room;
mod make_room;
mod order;
mod reservations;
mod serve;

use std::mem;

use allot_bus_schemas::{NodeMoved, Placement, change::Kind};
use allot_domain::{Corrupt, Time, Transaction, WorkloadId, workloads::assign_imex_channels};
pub use make_room::{Pause, pause_of};

use crate::index::Index;

/// While time-based fair share is on, shares are looked at again this often.
const TICK_MS: i64 = 10 * 60_000;

pub struct Pass<'a> {
    index: &'a mut Index,
    tx: &'a mut Transaction,
    now: Time,
    budget: usize,
}

impl<'a> Pass<'a> {
    pub fn new(index: &'a mut Index, tx: &'a mut Transaction, budget: usize) -> Self {
        Self { index, now: tx.time, tx, budget }
    }

    pub fn run(mut self) -> Result<(), Corrupt> {
        if self.index.wake_at.take_if(|due| *due <= self.now).is_some() {
            self.index.unsettled = true;
            self.index.pools.values_mut().for_each(|pool| pool.retry_everything());
        }
        while self.index.unsettled && self.has_budget() {
            self.index.unsettled = false;
            self.move_nodes()?;
            self.start_in_held_room()?;
            self.serve_reservations()?;
            self.serve_queues()?;
            // These two take only what the queues have no use for, so they wait for a round in which none had.
            if !self.index.unsettled {
                self.reserve()?;
                self.grow()?;
            }
        }
        if self.index.pools.values().any(|pool| pool.rules.time_fairness.is_some()) {
            self.index.wake(Some((self.now.div_euclid(TICK_MS) + 1) * TICK_MS));
        }
        Ok(())
    }

    fn has_budget(&self) -> bool {
        self.tx.events.len() < self.budget
    }

    /// Emits one decision's events, and brings the index up to date with them.
    fn decide(&mut self, events: impl IntoIterator<Item = Kind>) -> Result<(), Corrupt> {
        events.into_iter().try_for_each(|event| self.tx.emit(event))?;
        let mut touched = mem::take(&mut self.tx.touched);
        self.tx.touched.overseen = mem::take(&mut touched.overseen);
        self.index.refresh(&self.tx.state, touched);
        Ok(())
    }

    fn update_shares(&mut self) {
        self.index.update_shares(&self.tx.state, self.now);
    }

    /// Emits a placement as the workload's next attempt.
    fn start(
        &mut self,
        event: fn(Placement) -> Kind,
        mut placement: Placement,
    ) -> Result<(), Corrupt> {
        assign_imex_channels(&self.tx.state, &mut placement);
        let attempt = self.tx.state.workload(WorkloadId(placement.workload_id))?.last_attempt + 1;
        self.decide([event(Placement { attempt, ..placement })])
    }

    fn move_nodes(&mut self) -> Result<(), Corrupt> {
        let empty = |id| self.tx.state.nodes.get(id).is_some_and(|node| node.pods.is_empty());
        let ready = self.index.misplaced.iter().filter(|(node, _)| empty(*node));
        let moves: Vec<_> = ready
            .map(|(node, pool)| Kind::NodeMoved(NodeMoved { node_id: node.0, pool_id: pool.0 }))
            .collect();
        self.decide(moves)
    }
}
