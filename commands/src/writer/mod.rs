//! Turning waiting requests into commits, one at a time, without I/O.
//!
//! Each [`Writer::step`] decides a batch of requests against the state in memory, runs a scheduling
//! pass, and returns the resulting commit with the replies. The state already includes that commit,
//! so the caller must store it, or else discard the writer or have it [`Writer::roll_back`] the
//! commit. Events that do not fit wait in a backlog. No request is taken until the backlog is
//! empty, so the log has the events in the order in which they were applied.

mod commands;
mod refusal_rate;
mod request;
mod sign_ins;

use std::{collections::VecDeque, sync::Arc};

use allot_bus::trace;
use allot_bus_schemas::{
    Actor, ActorType, Event, Origin, Refusal, Reply, WriterElected,
    change::Kind,
    limits::{COMMAND_MEMORY_MS, KIB},
};
use allot_domain::{
    KnownVersions, State, Time, Transaction, WorkloadId,
    access::{Sender, install_administrator},
    begin_log,
    secrets::reseal_some,
};
use allot_event_log::SeenHead;
use allot_scheduler::Engine;
use bytes::Bytes;
use prost::Message;
use refusal_rate::{RefusalRate, SignInFailureRate};
pub use request::{Admission, Request};
use tracing::Span;

use crate::{Sealer, pending_commit::PendingCommit};

/// A batch takes no further request beyond this size. Even with the largest command on top, the
/// commit then stays within the bus's limit of 1 MiB.
const MAX_BATCH_BYTES: usize = 384 * KIB;
const MAX_BATCH_REQUESTS: usize = 1_000;

/// The scheduler's events fill the commit up to this size, and the rest go in the next commit.
const MAX_COMMIT_BYTES: usize = 900 * KIB;

/// The most events that one scheduling pass makes, so that commands never wait long behind a large
/// backlog.
pub const EVENTS_PER_PASS: usize = 2_000;

/// After a fault in the scheduler, it is not run for this long. It would only fail again.
const PAUSE_AFTER_FAULT_MS: i64 = 5_000;

/// The settings of one term, which is a period in which one control service writes the log.
#[derive(Clone, Default)]
pub struct Term<'a> {
    /// The control service's name.
    pub name: &'a str,
    /// If the log is empty, this public key becomes the first administrator's login.
    pub admin_login: &'a str,
    /// If this is set and the log is not empty, the user `admin` is made an administrator again,
    /// and gets `admin_login` as a login.
    pub restore_admin: bool,
    pub sealer: Arc<Sealer>,
    /// A secret that all writers of the log share. It salts the digests of commands, which may hold
    /// secret values.
    pub salt: &'a str,
}

pub struct Step {
    /// The commit, which must be appended to the log before any reply is sent. If there is none,
    /// the caller must instead confirm that it still leads.
    pub commit: Option<Bytes>,
    /// There is one reply for each request that was taken, in order.
    pub replies: Vec<Reply>,
    /// The spans of traced workloads that were placed. They end when they are dropped.
    pub placements: Vec<Span>,
}

pub struct Writer {
    /// The log's version is not raised beyond what these services can read.
    pub known_versions: KnownVersions,
    /// What the host's clock shows, trusted or not. Clients may share that clock, so
    /// commands with that date are accepted.
    pub system_time: Time,
    name: String,
    engine: Engine,
    epoch: u64,
    /// These events are applied to the state, but are not yet in a commit.
    backlog: VecDeque<Event>,
    /// The log's time, which never goes back. It stands still while there is a backlog.
    time: Time,
    /// The last reading of the clock. Unlike `time`, it can go back.
    clock: Time,
    refusals: RefusalRate,
    sign_in_failures: SignInFailureRate,
    scheduler_paused_until: Time,
    is_retiring: bool,
    sealer: Arc<Sealer>,
    salt: String,
    /// A value in the state may still be sealed (encrypted) for a key that has been rotated out.
    is_resealing: bool,
}

impl Writer {
    /// The new writer's first commit announces that it leads, which makes any later write by the
    /// previous writer fail.
    pub fn take_over(state: State, term: Term<'_>, now: Time) -> Result<Self, Refusal> {
        let epoch = state.head.epoch + 1;
        let time = now.max(state.head.time);
        let mut tx = Transaction::by(ActorType::Control, state, time);
        if tx.state.head.position == 0 {
            begin_log(&mut tx, term.admin_login)?;
        } else if term.restore_admin {
            install_administrator(&mut tx, term.admin_login)?;
        }
        tx.emit(Kind::WriterElected(WriterElected {
            name: term.name.into(),
            sealing_key: term.sealer.public_key(),
        }))?;
        Ok(Self {
            known_versions: KnownVersions::default(),
            system_time: now,
            name: term.name.into(),
            engine: Engine::new(tx.state),
            epoch,
            backlog: tx.events.into(),
            time,
            clock: now,
            refusals: RefusalRate::default(),
            sign_in_failures: SignInFailureRate::default(),
            scheduler_paused_until: 0,
            is_retiring: false,
            is_resealing: term.sealer.has_earlier_keys(),
            sealer: term.sealer,
            salt: term.salt.into(),
        })
    }

    /// Undoes a commit that is known not to be stored, by taking over again from the state before
    /// it.
    pub fn roll_back(&mut self, before: State, now: Time) -> Result<(), Refusal> {
        let term = Term {
            name: &self.name,
            sealer: self.sealer.clone(),
            salt: &self.salt,
            ..Term::default()
        };
        let fresh = Self::take_over(before, term, now)?;
        self.engine = fresh.engine;
        self.epoch = fresh.epoch;
        self.backlog = fresh.backlog;
        self.time = fresh.time;
        self.is_resealing = fresh.is_resealing;
        Ok(())
    }

    /// Returns the state as of the last commit, unless a backlog puts the state ahead of that.
    pub fn committed_state(&self) -> Option<&State> {
        if self.backlog.is_empty() { Some(self.engine.state()) } else { None }
    }

    /// Makes each later step record the refusals that have only been counted, without waiting for
    /// the one-minute counting window to end.
    pub fn retire(&mut self) {
        self.is_retiring = true;
    }

    /// Returns the position, or number in the log, of the last commit that a step returned.
    pub fn position(&self) -> u64 {
        self.engine.state().head.position
    }

    pub fn head(&self) -> SeenHead {
        SeenHead::of(self.engine.state())
    }

    /// Returns when a step is next needed even without a request. A time of 0 means at once.
    pub fn due_at(&self) -> Option<Time> {
        if !self.backlog.is_empty() || self.is_resealing {
            return Some(0);
        }
        let scheduler_due_at =
            if self.engine.has_more_to_do() { 0 } else { self.engine.wake_at()? };
        Some(scheduler_due_at.max(self.scheduler_paused_until))
    }

    /// Takes requests from `next_request` until it has none or the batch is full.
    pub fn step(&mut self, now: Time, mut next_request: impl FnMut() -> Option<Request>) -> Step {
        let mut pending = PendingCommit::default();
        let mut replies = Vec::new();
        let mut placements = Vec::new();
        if self.backlog.is_empty() {
            self.time = self.time.max(now);
            self.clock = now;
            while pending.bytes() < MAX_BATCH_BYTES && replies.len() < MAX_BATCH_REQUESTS {
                let Some(request) = next_request() else { break };
                replies.push(self.handle(request, &mut pending));
            }
            self.record_summaries(&mut pending);
            self.reseal();
            self.schedule();
            for reply in &mut replies {
                self.add_placements(reply);
            }
            let state = self.engine.state();
            placements
                .extend(self.backlog.iter_mut().filter_map(|event| trace_placement(state, event)));
        }
        while let Some(event) = self.backlog.pop_front_if(|event| fits(&pending, event)) {
            pending.add([event]);
        }

        // Only a commit can forget receipts, the stored replies to commands. A writer that refuses
        // commands because it has too many receipts would otherwise make no commit, and so would
        // never recover.
        let forget_before = self.clock - COMMAND_MEMORY_MS;
        let was_busy =
            replies.iter().any(|reply| reply.refusal.as_ref().is_some_and(Refusal::is_transient));
        let must_forget = was_busy && self.engine.state().receipts.has_older_than(forget_before);
        let mut commit = None;
        if pending.bytes() > 0 || must_forget {
            let state = self.engine.unindexed_state();
            commit = Some(pending.finalize(state, self.epoch, self.time, forget_before));
        }
        for reply in replies.iter_mut().filter(|reply| reply.position == 0) {
            reply.position = self.position();
        }
        Step { commit, replies, placements }
    }

    fn handle(&mut self, request: Request, pending: &mut PendingCommit) -> Reply {
        match request {
            Request::Client { login, command, trace_parent } => {
                self.handle_command(login, command, trace_parent, pending)
            }
            Request::Internal(command) => {
                self.execute(&Sender::CONTROL, &command, pending).unwrap_or_else(refused)
            }
            Request::Auth { origin, admission } => match self.admit(origin, *admission, pending) {
                Ok(()) => Reply::default(),
                Err(refusal) => refused(refusal),
            },
            Request::AuditReport { actor, origin, kind } => {
                let is_refusal = matches!(*kind, Kind::CommandRefused(_));
                if !is_refusal || self.refusals.admit(actor, self.time) {
                    self.record(self.begin(actor, origin), *kind, pending);
                }
                Reply::default()
            }
        }
    }

    /// Records the counts of refusals and failed sign-ins that were too frequent to get an event
    /// each.
    fn record_summaries(&mut self, pending: &mut PendingCommit) {
        let until = if self.is_retiring { Time::MAX } else { self.time };
        for (actor, summary) in self.refusals.summaries(until) {
            self.record(self.begin(actor, None), Kind::RefusalsSummarised(summary), pending);
        }
        if let Some(summary) = self.sign_in_failures.summary(until) {
            let tx = self.begin(Actor::default(), None);
            self.record(tx, Kind::SignInFailuresSummarised(summary), pending);
        }
    }

    /// After a key rotation, seals some of the state's values again for the current key.
    fn reseal(&mut self) {
        if !self.is_resealing {
            return;
        }
        let mut tx = self.begin(Sender::CONTROL.actor, None);
        let has_more = reseal_some(&mut tx, self.sealer.resealer());
        self.is_resealing = has_more == Ok(true);
        if has_more.is_ok() {
            self.backlog.extend(self.engine.accept(tx));
        }
    }

    /// Runs a scheduling pass. A fault in the scheduler must not stop commands, since a command may
    /// be the way around it.
    fn schedule(&mut self) {
        if self.time < self.scheduler_paused_until {
            return;
        }
        let before = self.engine.state().clone();
        match self.engine.schedule(self.time, EVENTS_PER_PASS) {
            Ok(events) => self.backlog.extend(events),
            Err(fault) => {
                tracing::error!(
                    "a scheduling pass was abandoned, which is a fault in Allot: {fault}"
                );
                self.engine = Engine::new(before);
                self.scheduler_paused_until = self.time + PAUSE_AFTER_FAULT_MS;
            }
        }
    }

    fn begin(&self, actor: Actor, origin: Option<Origin>) -> Transaction {
        Transaction { origin, ..Transaction::new(self.engine.state().clone(), self.time, actor) }
    }

    /// Adds an event that is only for the audit trail. Such an event cannot fail to apply.
    fn record(&mut self, mut tx: Transaction, kind: Kind, pending: &mut PendingCommit) {
        if tx.emit(kind).is_ok() {
            pending.add(self.engine.accept(tx));
        }
    }
}

/// A commit's first event always fits, so that the backlog always shrinks.
fn fits(pending: &PendingCommit, event: &Event) -> bool {
    !pending.has_events() || pending.bytes() + event.encoded_len() <= MAX_COMMIT_BYTES
}

/// If the event places a traced workload, starts a span for that and puts its context in the event.
///
/// The event has been applied already. Changing it is safe, because the state keeps no trace
/// context from a placement.
fn trace_placement(state: &State, event: &mut Event) -> Option<Span> {
    let kind = event.change.as_ref()?.kind.as_ref()?;
    let (Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement)) = kind else {
        return None;
    };
    let workload = state.workloads.get(&WorkloadId(placement.workload_id))?;
    let parent = state.trace_parent(workload)?;
    let span = tracing::info_span!(
        "place",
        workload = state.full_name(workload),
        attempt = placement.attempt,
        pods = placement.pods.len()
    );
    event.trace_parent = trace::adopt(&span, Some(parent)).unwrap_or_default();
    Some(span)
}

pub(crate) fn refused(refusal: Refusal) -> Reply {
    Reply { refusal: Some(refusal), ..Reply::default() }
}
