//! The scheduler: state and time go in, and events come out.
//!
//! [`Engine::schedule`] runs a [`pass`] over the waiting workloads. The pass orders them by
//! [`fair_share`], asks [`placement`] for nodes and GPUs, and asks [`eviction`] whom to preempt for
//! a workload that does not fit. [`explain`] tells users why a workload waits.
//!
//! Everything that the scheduler must remember is in the domain's [`State`]. The [`index`] only
//! makes that quick to read, and can be rebuilt from it. Like the domain, this crate does no I/O,
//! has no clock and uses no floating point, so the same inputs give the same decisions on every
//! machine. `docs/reference/scheduling.md` describes the rules for users.

#![deny(clippy::float_arithmetic)]

mod effort;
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
    workloads::{reconcile, stop_overdue},
};
use eviction::needs_capacity_of;
pub use explain::{Explainer, QueueFigures};
use index::Index;
use pass::Pass;

/// A state and its scheduler. The leading control service, the simulator and dry runs all drive one
/// of these.
#[derive(Clone)]
pub struct Engine {
    state: State,
    index: Index,
    /// What has changed in the state since the index was last refreshed.
    touched: Touched,
    /// The workloads that the domain's [`reconcile`] has yet to look at, such as a sweep or an
    /// inference workload that may need more or fewer jobs or replicas.
    to_reconcile: BTreeSet<WorkloadId>,
}

impl Engine {
    pub fn new(state: State) -> Self {
        let to_reconcile = state.workloads.values().filter(|workload| workload.needs_reconciling());
        let to_reconcile = to_reconcile.map(|workload| workload.id()).collect();
        Self { index: Index::build(&state), state, touched: Touched::default(), to_reconcile }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Lets the caller change the receipts of commands and the log's head (its newest commit). The
    /// index does not learn of changes made this way, so they must be to fields that the scheduler
    /// does not read.
    pub fn unindexed_state(&mut self) -> &mut State {
        &mut self.state
    }

    /// Moves on to a later state. `touched` must cover everything that changed in between.
    pub fn observe(&mut self, state: State, touched: Touched) {
        self.state = state;
        self.touched.absorb(touched);
    }

    /// Adopts the result of a transaction that began from this engine's state.
    pub fn accept(&mut self, mut transaction: Transaction) -> Vec<Event> {
        self.to_reconcile.append(&mut transaction.touched.to_reconcile);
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

    /// Makes the decisions that are due, and returns their events. No new decision starts once
    /// there are `max_events`, or once searches have taken as long as that many decisions would. So
    /// the caller repeats the call while [`Self::has_more_to_do`].
    ///
    /// After an error the engine must be thrown away, because its state has been moved out.
    pub fn schedule(&mut self, now: Time, max_events: usize) -> Result<Vec<Event>, Corrupt> {
        if self.has_workloads_to_reconcile() {
            self.refresh_index();
        }
        let mut tx = self.begin(now, Vec::new());
        stop_overdue(&mut tx)?;
        loop {
            self.reconcile_each_once(&mut tx, max_events)?;
            let events = self.accept(tx);
            self.refresh_index();

            tx = self.begin(now, events);
            Pass::new(&mut self.index, &mut tx, max_events).run()?;
            let is_done = self.to_reconcile.is_empty() && tx.touched.to_reconcile.is_empty();
            if is_done || self.index.needs_pass || tx.events.len() >= max_events {
                return Ok(self.accept(tx));
            }
        }
    }

    /// Reconciles each workload in `to_reconcile`. One that needs it again as a result waits for
    /// the next call, so that a new replica has a chance to be placed before its inference workload
    /// is looked at again.
    fn reconcile_each_once(
        &mut self,
        tx: &mut Transaction,
        max_events: usize,
    ) -> Result<(), Corrupt> {
        self.to_reconcile.append(&mut tx.touched.to_reconcile);
        while tx.events.len() < max_events
            && let Some(id) = self.to_reconcile.pop_first()
        {
            reconcile(tx, id, &|waiting, running| {
                needs_capacity_of(&self.index, waiting, running)
            })?;
        }
        Ok(())
    }

    /// Moves the state into a transaction that continues after `events`.
    fn begin(&mut self, now: Time, events: Vec<Event>) -> Transaction {
        let state = mem::take(&mut self.state);
        Transaction { events, ..Transaction::by(ActorType::Scheduler, state, now) }
    }

    /// Whether the last call of [`Self::schedule`] used up its budget with work left to do.
    pub fn has_more_to_do(&self) -> bool {
        self.index.needs_pass || self.has_workloads_to_reconcile()
    }

    /// Whether the next pass may add or remove workloads, besides placing them.
    pub fn has_workloads_to_reconcile(&self) -> bool {
        !self.to_reconcile.is_empty()
    }

    /// When a pass is next worth running, even if nothing happens before then.
    pub fn wake_at(&self) -> Option<Time> {
        earliest(self.index.wake_at, self.state.next_deadline())
    }

    pub fn explainer(&mut self, now: Time) -> Explainer<'_> {
        self.refresh_index();
        self.index.update_shares(&self.state, now);
        Explainer::new(&self.state, &self.index, now)
    }

    fn refresh_index(&mut self) {
        self.index.refresh(&self.state, mem::take(&mut self.touched));
    }
}

/// Returns the earlier of two times, where `None` means never.
fn earliest(a: Option<Time>, b: Option<Time>) -> Option<Time> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.min(b)),
        _ => a.or(b),
    }
}
