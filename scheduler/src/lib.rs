//! Queues, fair share, placement, eviction and explanations: state and time in, events out.
//!
//! The scheduler's memory is all in the state. Its [`index`] only makes reading that quick, and can be rebuilt from it.
//! Like the domain, this crate does no I/O and has no clock. `docs/reference/scheduling.md` teaches the rules.

#![deny(clippy::float_arithmetic)]

mod eviction;
mod explain;
mod fair_share;
mod index;
mod pass;
mod placement;

use std::{collections::BTreeSet, mem};

use allot_bus_schemas::{ActionResult, ActorType, Command, Event, Refusal};
use allot_domain::{
    Context, Corrupt, State, Time, Touched, Transaction, WorkloadId, decide,
    workloads::{oversee, stop_overdue},
};
use eviction::needs_place_of;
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
    overseen: BTreeSet<WorkloadId>,
}

impl Engine {
    pub fn new(state: State) -> Self {
        let overseen =
            state.workloads.values().filter(|own| own.is_overseen()).map(|own| own.id()).collect();
        Self { index: Index::build(&state), state, touched: Touched::default(), overseen }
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
    pub fn accept(&mut self, mut transaction: Transaction) -> Vec<Event> {
        self.overseen.append(&mut transaction.touched.overseen);
        self.observe(transaction.state, transaction.touched);
        transaction.events
    }

    pub fn execute(
        &mut self,
        command: &Command,
        context: Context,
    ) -> Result<(Vec<Event>, Vec<ActionResult>), Refusal> {
        let decision = decide(&self.state, command, context)?;
        Ok((self.accept(decision.transaction), decision.results))
    }

    /// One pass. It starts no new decision once it has `budget` events, and has settled when it returns none.
    ///
    /// After an error the engine must be thrown away.
    pub fn schedule(&mut self, now: Time, budget: usize) -> Result<Vec<Event>, Corrupt> {
        if self.has_overseeing() {
            self.catch_up();
        }
        let mut tx = self.begin(now, Vec::new());
        stop_overdue(&mut tx)?;
        loop {
            // Each once, so that a new replica has had its chance of a place before its set is looked at again.
            self.overseen.append(&mut tx.touched.overseen);
            while let Some(id) =
                (tx.events.len() < budget).then(|| self.overseen.pop_first()).flatten()
            {
                oversee(&mut tx, id, &|waiting, running| {
                    needs_place_of(&self.index, waiting, running)
                })?;
            }
            let events = self.accept(tx);
            self.catch_up();
            tx = self.begin(now, events);
            Pass::new(&mut self.index, &mut tx, budget).run()?;
            if tx.events.len() >= budget
                || (self.overseen.is_empty() && tx.touched.overseen.is_empty())
            {
                return Ok(self.accept(tx));
            }
        }
    }

    fn begin(&mut self, now: Time, events: Vec<Event>) -> Transaction {
        Transaction {
            events,
            ..Transaction::by(ActorType::Scheduler, mem::take(&mut self.state), now)
        }
    }

    /// Whether the last pass ran out of budget.
    pub fn is_unsettled(&self) -> bool {
        self.index.unsettled || self.has_overseeing()
    }

    /// Whether the next pass may add or remove workloads, besides placing them.
    pub fn has_overseeing(&self) -> bool {
        !self.overseen.is_empty()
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
