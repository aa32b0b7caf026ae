//! Queues, fair share, placement, eviction and explanations: state and time in, events out.
//!
//! The scheduler's memory is all in the state. Its [`index`] only makes reading that quick, and can be rebuilt from it.
//! Like the domain, this crate does no I/O and has no clock. `docs/scheduling.md` teaches the rules.

#![deny(clippy::float_arithmetic)]

mod eviction;
mod explain;
mod fair_share;
mod index;
mod pass;
mod placement;

use std::mem;

use allot_bus_schemas::{ActionResult, ActorType, Command, Event, Refusal};
use allot_domain::{Context, Corrupt, State, Time, Touched, Transaction, decide, workloads::stop_overdue};
pub use explain::{Explainer, Standing};
use index::Index;
use pass::Pass;

/// A state and its scheduler. The writer, the simulator and dry runs all drive one of these.
#[derive(Clone)]
pub struct Engine {
    state: State,
    index: Index,
    /// What the index has yet to catch up with.
    touched: Touched,
}

impl Engine {
    pub fn new(state: State) -> Self {
        Self { index: Index::build(&state), state, touched: Touched::default() }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// For receipts and the log's head, which the scheduler does not read.
    pub fn bookkeeping(&mut self) -> &mut State {
        &mut self.state
    }

    /// Moves on to a later state. `touched` must cover everything in between.
    pub fn observe(&mut self, state: State, touched: Touched) {
        self.state = state;
        self.touched.absorb(touched);
    }

    /// Takes over what a transaction on this engine's state did.
    pub fn accept(&mut self, transaction: Transaction) -> Vec<Event> {
        self.observe(transaction.state, transaction.touched);
        transaction.events
    }

    pub fn execute(&mut self, command: &Command, context: Context) -> Result<(Vec<Event>, Vec<ActionResult>), Refusal> {
        let decision = decide(&self.state, command, context)?;
        Ok((self.accept(decision.transaction), decision.results))
    }

    /// One pass. It starts no new decision once it has `budget` events, and has settled when it returns none.
    ///
    /// After an error the engine must be thrown away.
    pub fn schedule(&mut self, now: Time, budget: usize) -> Result<Vec<Event>, Corrupt> {
        let mut overdue = Transaction::by(ActorType::Scheduler, mem::take(&mut self.state), now);
        stop_overdue(&mut overdue)?;
        let stopped = self.accept(overdue);
        self.catch_up();
        let mut transaction = Transaction::by(ActorType::Scheduler, mem::take(&mut self.state), now);
        transaction.events = stopped;
        Pass::new(&mut self.index, &mut transaction, budget).run()?;
        Ok(self.accept(transaction))
    }

    /// Whether the last pass ran out of budget.
    pub fn is_unsettled(&self) -> bool {
        self.index.unsettled
    }

    /// When a pass is next worth running, even if nothing happens before.
    pub fn wake_at(&self) -> Option<Time> {
        self.index.wake_at.into_iter().chain(self.state.next_deadline()).min()
    }

    pub fn explainer(&mut self, now: Time) -> Explainer<'_> {
        self.catch_up();
        self.index.update_shares(&self.state, now);
        Explainer::new(&self.state, &self.index, now)
    }

    fn catch_up(&mut self) {
        self.index.refresh(&self.state, mem::take(&mut self.touched));
    }
}
