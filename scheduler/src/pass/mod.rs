//! One scheduling pass, which makes every decision that is possible at one moment.
//!
//! A pass runs rounds of the steps in [`Pass::run`] until a round decides nothing, or until it has
//! used up its budget of events or of searching. Each decision is applied to the state and the
//! index at once, so the next one sees its effect. A pass keeps nothing for the next one outside
//! the state and the index, so it can stop between any two decisions. The control service handles
//! commands between passes, so a long queue never keeps a command waiting.

mod grow;
mod held_capacity;
mod order;
mod preempt;
mod reservations;
mod serve;
mod triage;

use std::mem;

use allot_bus_schemas::{NodeMoved, Placement, change::Kind};
use allot_domain::{Corrupt, Time, Transaction, WorkloadId, workloads::assign_imex_channels};
pub use preempt::{Cooldown, cooldown_of};

use crate::{
    effort::Effort,
    index::{Group, GroupId, Index},
};

/// Under time-based fair share, the shares are reconsidered at every multiple of this.
const FAIR_SHARE_TICK_MS: i64 = 10 * 60_000;

/// For each event that a pass may emit, it may spend this many units of [`Effort`] on searches.
/// With the control service's limit of events for each pass, the total is about 10 ms, plus what
/// the owners of reservations take.
const EFFORT_PER_EVENT: u64 = 30;

pub struct Pass<'a> {
    index: &'a mut Index,
    tx: &'a mut Transaction,
    now: Time,
    /// No new decision starts once the transaction has this many events.
    max_events: usize,
    effort: Effort,
    /// What the pass may spend beyond [`EFFORT_PER_EVENT`].
    extra_effort: u64,
    /// What was spent on the owners of reservations, which does not count against the budget. They
    /// are served first in every round, and could otherwise leave nothing for the queues.
    owners_effort: u64,
}

impl<'a> Pass<'a> {
    pub fn new(index: &'a mut Index, tx: &'a mut Transaction, max_events: usize) -> Self {
        let effort = Effort::default();
        Self { index, now: tx.time, tx, max_events, effort, extra_effort: 0, owners_effort: 0 }
    }

    pub fn run(mut self) -> Result<(), Corrupt> {
        if self.index.wake_at.is_some_and(|due| due <= self.now) {
            // Clearing this loses nothing, because the round below requests every later wake-up
            // that is still needed.
            self.index.wake_at = None;
            self.index.needs_pass = true;
        }
        while self.index.needs_pass && self.has_budget() {
            // Any decision below sets this again, when it refreshes the index.
            self.index.needs_pass = false;
            self.move_empty_nodes()?;
            self.start_in_held_capacity()?;
            let effort_before = self.effort.units();
            self.serve_reservations()?;
            self.owners_effort += self.effort.units() - effort_before;
            self.serve_queues()?;
            // Reserving and growing take only what no waiting workload can use, so they wait for a
            // round in which nothing else was decided.
            if !self.index.needs_pass && self.has_budget() {
                self.reserve_nodes()?;
                self.grow()?;
            }
            // A round that ran out of budget may have left work undone without deciding anything.
            self.index.needs_pass |= !self.has_budget();
        }
        if self.index.has_time_based_fair_share() {
            let next_tick = (self.now.div_euclid(FAIR_SHARE_TICK_MS) + 1) * FAIR_SHARE_TICK_MS;
            self.index.wake_by(Some(next_tick));
        }
        Ok(())
    }

    fn has_budget(&self) -> bool {
        self.tx.events.len() < self.max_events && self.effort.units() < self.max_effort()
    }

    fn max_effort(&self) -> u64 {
        let for_events = (self.max_events as u64).saturating_mul(EFFORT_PER_EVENT);
        for_events.saturating_add(self.extra_effort + self.owners_effort)
    }

    /// Emits the events of one decision, and brings the index up to date with them.
    fn decide(&mut self, events: impl IntoIterator<Item = Kind>) -> Result<(), Corrupt> {
        for event in events {
            self.tx.emit(event)?;
        }
        let mut touched = mem::take(&mut self.tx.touched);
        // The engine reads these after the pass, so they stay in the transaction.
        self.tx.touched.to_reconcile = mem::take(&mut touched.to_reconcile);
        self.index.refresh(&self.tx.state, touched);
        Ok(())
    }

    /// Starts pods as the workload's next attempt. `event` makes the event from the placement.
    fn start_pods(
        &mut self,
        event: fn(Placement) -> Kind,
        mut placement: Placement,
    ) -> Result<(), Corrupt> {
        assign_imex_channels(&self.tx.state, &mut placement);
        let workload = self.tx.state.workload(WorkloadId(placement.workload_id))?;
        placement.attempt = workload.last_attempt + 1;
        self.decide([event(placement)])
    }

    fn update_shares(&mut self) {
        self.index.update_shares(&self.tx.state, self.now);
    }

    fn group(&self, id: GroupId) -> Result<&Group, Corrupt> {
        self.index.groups.by_id.get(&id).ok_or(Corrupt::Missing("group of waiting workloads", id))
    }

    /// Moves each node to the pool that its labels call for, once the node has no pods.
    fn move_empty_nodes(&mut self) -> Result<(), Corrupt> {
        let mut moves = Vec::new();
        for (id, pool) in &self.index.misplaced_nodes {
            if self.tx.state.nodes.get(id).is_some_and(|node| node.pods.is_empty()) {
                moves.push(Kind::NodeMoved(NodeMoved { node_id: id.0, pool_id: pool.0 }));
            }
        }
        self.decide(moves)
    }
}
