//! From waiting commands to one commit at a time.

use std::{collections::VecDeque, sync::Arc};

use allot_bus_schemas::{
    Actor, ActorType, Command, CommandRefused, EntityType, Event, Login, Origin, Receipt, Refusal,
    Reply, WriterElected, action,
    change::Kind,
    limits::{COMMAND_MEMORY_MS, KIB},
};
use allot_client::trace;
use allot_domain::{
    Context, KnownVersions, State, Time, Transaction, WorkloadId,
    access::{
        Sender, authenticate, install_administrator,
        sign_in::{self, Denial, Proven, Vouched},
    },
    attempted, begin_log,
    receipts::{canonical_id, needs_receipt},
    refusal_record,
    secrets::reseal_some,
};
use allot_event_log::{SeenHead, hash};
use allot_scheduler::Engine;
use bytes::Bytes;
use prost::Message;
use tracing::Span;

use crate::{
    Sealer,
    draft::Draft,
    refusal_rate::{RefusalRate, SignInFailureRate},
};

/// No further command is taken beyond this. With the largest command on top, the commit is still within 1 MiB.
const ENOUGH_BYTES: usize = 384 * KIB;
const ENOUGH_COMMANDS: usize = 1_000;

/// The scheduler's events fill the commit up to here, and the rest go in the next.
const FULL_BYTES: usize = 900 * KIB;

/// Bounds one pass, so that commands never wait long behind a large backlog.
pub const EVENTS_PER_PASS: usize = 2_000;

const PAUSE_AFTER_FAULT_MS: i64 = 5_000;

pub enum Request {
    /// `command` is an error if the payload could not be read.
    Client { login: String, command: Result<Command, Refusal>, trace_parent: Option<String> },
    /// From the leader's own timers.
    Own(Command),
    /// From someone who is signing in or renewing.
    Door { origin: Origin, admission: Box<Admission> },
    /// A query was turned away, or gave a tunnel.
    Witnessed { actor: Actor, origin: Option<Origin>, kind: Box<Kind> },
}

pub enum Admission {
    SignIn {
        login: String,
        proven: Proven,
    },
    Recheck {
        login: String,
        vouched: Box<Vouched>,
    },
    /// The provider has rotated a session's refresh token, and then failed to say more.
    Rotated {
        login: String,
        refresh_token: allot_bus_schemas::Sealed,
    },
    /// With the login of a session that ends with it.
    Denied {
        denial: Box<Denial>,
        session: Option<String>,
    },
}

/// Who takes over the log.
#[derive(Clone, Default)]
pub struct Term<'a> {
    pub name: &'a str,
    /// An empty log is begun for this login.
    pub admin_login: &'a str,
    /// Make it an administrator's again, in a log that has been begun.
    pub restore_admin: bool,
    pub sealer: Arc<Sealer>,
    /// A secret that every writer of the log has. It goes into the digests of commands.
    pub salt: &'a str,
}

pub struct Step {
    /// It must be stored at the next position before any reply is sent. If there is none, the writer must confirm that
    /// it still leads instead.
    pub commit: Option<Bytes>,
    /// One for each request that was taken, in order.
    pub replies: Vec<Reply>,
    /// Of the traced workloads that it places. They end when they are dropped.
    pub placements: Vec<Span>,
}

pub struct Writer {
    /// The log's version is not raised beyond these.
    pub known_versions: KnownVersions,
    /// What the host's clock shows, trusted or not. Clients may have the same clock, so commands of that date are taken.
    pub system_time: Time,
    name: String,
    engine: Engine,
    epoch: u64,
    /// Events that are applied but did not fit in the last commit, and the time at which they were decided.
    backlog: VecDeque<Event>,
    time: Time,
    /// As it was last read. Unlike `time` it can go back.
    clock: Time,
    refusals: RefusalRate,
    sign_in_failures: SignInFailureRate,
    scheduler_rests_until: Time,
    retiring: bool,
    sealer: Arc<Sealer>,
    salt: String,
    /// Something live may still be sealed for an earlier key.
    resealing: bool,
}

impl Writer {
    /// Its first commit says that it leads, which fences the last writer.
    pub fn take_over(state: State, term: Term<'_>, now: Time) -> Result<Self, Refusal> {
        let (epoch, time) = (state.head.epoch + 1, now.max(state.head.time));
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
        let (engine, backlog, (refusals, sign_in_failures)) =
            (Engine::new(tx.state), tx.events.into(), Default::default());
        Ok(Self {
            known_versions: KnownVersions::default(),
            system_time: now,
            name: term.name.into(),
            engine,
            epoch,
            backlog,
            time,
            clock: now,
            refusals,
            sign_in_failures,
            scheduler_rests_until: 0,
            retiring: false,
            resealing: term.sealer.has_earlier_keys(),
            sealer: term.sealer,
            salt: term.salt.into(),
        })
    }

    /// Undoes a commit that is known not to be stored, by taking over again from the state before it.
    pub fn take_back(&mut self, before: State, now: Time) -> Result<(), Refusal> {
        let term = Term {
            name: &self.name,
            sealer: self.sealer.clone(),
            salt: &self.salt,
            ..Term::default()
        };
        let Self { engine, epoch, backlog, time, resealing, .. } =
            Self::take_over(before, term, now)?;
        (self.engine, self.epoch, self.backlog, self.time, self.resealing) =
            (engine, epoch, backlog, time, resealing);
        Ok(())
    }

    /// The first answer, if the request is a command that is sent again.
    pub fn recall(&self, request: &Request) -> Option<Reply> {
        let Request::Client { login, command: Ok(command), .. } = request else { return None };
        let (state, command) = (
            self.engine.state(),
            Command { id: canonical_id(&command.id).ok()?, ..command.clone() },
        );
        let actor = authenticate(state, login, self.time).ok()?.actor.id;
        let reply = state
            .receipts
            .recall(
                login,
                actor,
                &command.id,
                &self.digest(&command),
                self.clock,
                self.latest_date(),
            )
            .ok()??;
        Some(self.with_specs(&command, reply))
    }

    fn latest_date(&self) -> Time {
        self.time.max(self.system_time)
    }

    fn digest(&self, command: &Command) -> [u8; 32] {
        hash(&[self.salt.as_bytes(), &command.encode_to_vec()].concat())
    }

    /// The state as of the last commit that was handed out, unless it is ahead of that.
    pub fn committed_state(&self) -> Option<&State> {
        self.backlog.is_empty().then(|| self.engine.state())
    }

    /// From now on each step also records what has only been counted, without waiting for its minute to end.
    pub fn retire(&mut self) {
        self.retiring = true;
    }

    pub fn position(&self) -> u64 {
        self.engine.state().head.position
    }

    /// Of the last commit that was handed out.
    pub fn head(&self) -> SeenHead {
        SeenHead::of(self.engine.state())
    }

    /// When a step is next needed even without a request.
    pub fn due_at(&self) -> Option<Time> {
        if !self.backlog.is_empty() || self.resealing {
            return Some(0);
        }
        let scheduler = if self.engine.is_unsettled() { Some(0) } else { self.engine.wake_at() };
        scheduler.map(|due| due.max(self.scheduler_rests_until))
    }

    pub fn step(&mut self, now: Time, mut next_request: impl FnMut() -> Option<Request>) -> Step {
        let (mut draft, mut replies, mut placements) = (Draft::default(), Vec::new(), Vec::new());
        if self.backlog.is_empty() {
            (self.time, self.clock) = (self.time.max(now), now);
            while draft.bytes < ENOUGH_BYTES && replies.len() < ENOUGH_COMMANDS {
                let Some(request) = next_request() else { break };
                replies.push(self.handle(request, &mut draft));
            }
            let closing = if self.retiring { Time::MAX } else { self.time };
            for (actor, summary) in self.refusals.summaries(closing) {
                self.record(self.begin(actor, None), Kind::RefusalsSummarised(summary), &mut draft);
            }
            if let Some(summary) = self.sign_in_failures.summary(closing) {
                self.record(
                    self.begin(Actor::default(), None),
                    Kind::SignInFailuresSummarised(summary),
                    &mut draft,
                );
            }
            self.reseal();
            self.schedule();
            placements.extend(
                self.backlog
                    .iter_mut()
                    .filter_map(|event| trace_placement(self.engine.state(), event)),
            );
        }
        let fits = |draft: &Draft, event: &Event| {
            draft.events.is_empty() || draft.bytes + event.encoded_len() <= FULL_BYTES
        };
        while let Some(event) = self.backlog.pop_front_if(|event| fits(&draft, event)) {
            draft.add([event]);
        }

        // Receipts are forgotten only by a commit, and a writer that is busy for lack of room for them makes no other.
        let forget_before = self.clock - COMMAND_MEMORY_MS;
        let busy =
            replies.iter().any(|reply| reply.refusal.as_ref().is_some_and(Refusal::is_transient));
        let must_forget = busy && self.engine.state().receipts.has_older_than(forget_before);
        let commit = (draft.bytes > 0 || must_forget)
            .then(|| draft.seal(self.engine.bookkeeping(), self.epoch, self.time, forget_before));
        for reply in replies.iter_mut().filter(|reply| reply.position == 0) {
            reply.position = self.position();
        }
        Step { commit, replies, placements }
    }

    fn reseal(&mut self) {
        if self.resealing {
            let mut tx = self.begin(Sender::CONTROL.actor, None);
            let outcome = reseal_some(&mut tx, self.sealer.resealer());
            self.resealing = outcome == Ok(true);
            if outcome.is_ok() {
                self.backlog.extend(self.engine.accept(tx));
            }
        }
    }

    /// A fault in the scheduler must not stop commands, since a command may be what gets around it.
    fn schedule(&mut self) {
        if self.time < self.scheduler_rests_until {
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
                self.scheduler_rests_until = self.time + PAUSE_AFTER_FAULT_MS;
            }
        }
    }

    fn handle(&mut self, request: Request, draft: &mut Draft) -> Reply {
        match request {
            Request::Client { login, command, trace_parent } => {
                self.handle_command(login, command, trace_parent, draft)
            }
            Request::Own(command) => {
                self.execute(&Sender::CONTROL, &command, draft).unwrap_or_else(refused)
            }
            Request::Door { origin, admission } => {
                self.admit(origin, *admission, draft).map_or_else(refused, |()| Reply::default())
            }
            Request::Witnessed { actor, origin, kind } => {
                if !matches!(*kind, Kind::CommandRefused(_))
                    || self.refusals.admit(actor, self.time)
                {
                    self.record(self.begin(actor, origin), *kind, draft);
                }
                Reply::default()
            }
        }
    }

    fn admit(
        &mut self,
        origin: Origin,
        admission: Admission,
        draft: &mut Draft,
    ) -> Result<(), Refusal> {
        let mut tx = self.begin(Actor::default(), Some(origin.clone()));
        let (outcome, session) = match admission {
            Admission::SignIn { login, proven } => {
                (sign_in::sign_in(&mut tx, &login, proven), None)
            }
            Admission::Recheck { login, vouched } => {
                (sign_in::recheck(&mut tx, &login, *vouched), Some(login))
            }
            Admission::Rotated { login, refresh_token } => {
                (sign_in::keep_refresh_token(&mut tx, &login, refresh_token), None)
            }
            Admission::Denied { denial, session } => (Err(denial), session),
        };
        let Err(denial) = outcome else {
            draft.add(self.engine.accept(tx));
            return Ok(());
        };
        let Some(failure) = denial.failure else { return Err(denial.refusal) };
        if self.sign_in_failures.admit(failure.target, &origin.address, self.time) {
            self.record(
                self.begin(Actor::default(), Some(origin)),
                Kind::SignInFailed(failure),
                draft,
            );
        }
        if let Some(login) = session {
            let mut tx = self.begin(Sender::CONTROL.actor, None);
            sign_in::disown(&mut tx, &login)?;
            draft.add(self.engine.accept(tx));
        }
        Err(denial.refusal)
    }

    fn handle_command(
        &mut self,
        login: String,
        command: Result<Command, Refusal>,
        trace_parent: Option<String>,
        draft: &mut Draft,
    ) -> Reply {
        let command =
            command.and_then(|command| Ok(Command { id: canonical_id(&command.id)?, ..command }));
        let (sender, command) =
            match (authenticate(self.engine.state(), &login, self.time), command) {
                (Ok(sender), Ok(command)) => (sender, command),
                (Err(refusal), command) => {
                    let login = Some(Arc::new(Login { login, ..Login::default() }));
                    let unknown = Sender { login, ..Sender::new(ActorType::Unspecified, 0) };
                    return self.refuse(&unknown, &command.unwrap_or_default(), refusal, draft).0;
                }
                (Ok(sender), Err(refusal)) => {
                    // The parser's message may quote the payload, which must stay out of the log.
                    self.refuse(
                        &sender,
                        &Command::default(),
                        Refusal::invalid("it could not be read"),
                        draft,
                    );
                    return refused(refusal);
                }
            };
        let sender = &Sender { trace_parent: trace_parent.map(Arc::from), ..sender };
        if !needs_receipt(&command) {
            let reply = self.execute(sender, &command, draft);
            return reply.unwrap_or_else(|refusal| self.refuse(sender, &command, refusal, draft).0);
        }

        let digest = self.digest(&command);
        let receipts = &self.engine.state().receipts;
        let reply = match receipts.recall(
            &login,
            sender.actor.id,
            &command.id,
            &digest,
            self.clock,
            self.latest_date(),
        ) {
            Ok(Some(first_answer)) => first_answer,
            Err(refusal) if refusal.is_transient() => refused(refusal),
            Err(refusal) => self.refuse(sender, &command, refusal, draft).0,
            Ok(None) => {
                let (mut reply, recorded) = match self.execute(sender, &command, draft) {
                    Ok(reply) => (reply, true),
                    Err(refusal) => self.refuse(sender, &command, refusal, draft),
                };
                if recorded {
                    reply.position = self.position() + 1;
                    let receipt = Receipt {
                        command_id: command.id.clone(),
                        login,
                        digest: digest.into(),
                        reply: Some(reply.clone()),
                        actor_id: sender.actor.id,
                    };
                    self.engine.bookkeeping().receipts.remember(&receipt);
                    draft.bytes += receipt.encoded_len() + 4;
                    draft.receipts.push(receipt);
                }
                reply
            }
        };
        self.with_specs(&command, reply)
    }

    fn execute(
        &mut self,
        sender: &Sender,
        command: &Command,
        draft: &mut Draft,
    ) -> Result<Reply, Refusal> {
        let (vault, known_versions) = (self.sealer.clone(), self.known_versions.clone());
        let context = Context { time: self.time, sender: sender.clone(), vault, known_versions };
        let (events, results) = self.engine.execute(command, context)?;
        draft.add(events);
        Ok(Reply { results, ..Reply::default() })
    }

    /// Also returns whether the refusal got an event of its own.
    fn refuse(
        &mut self,
        sender: &Sender,
        command: &Command,
        refusal: Refusal,
        draft: &mut Draft,
    ) -> (Reply, bool) {
        let recorded = self.refusals.admit(sender.actor, self.time);
        if recorded {
            let action = command
                .actions
                .get(refusal.action() as usize)
                .and_then(|action| action.kind.as_ref());
            let unread = || CommandRefused {
                action: "command".into(),
                entity_type: EntityType::Account.into(),
                ..Default::default()
            };
            let mut attempt = action.map_or_else(unread, attempted);
            if let Some(ended) = sender.login.as_ref().filter(|login| login.actor.is_none()) {
                attempt.login.clone_from(&ended.login);
            }
            let event =
                refusal_record(self.engine.state(), &command.cluster, attempt, refusal.clone());
            let tx = Transaction {
                command_id: command.id.clone(),
                ..self.begin(sender.actor, sender.origin())
            };
            self.record(tx, Kind::CommandRefused(event), draft);
        }
        (refused(refusal), recorded)
    }

    fn begin(&self, actor: Actor, origin: Option<Origin>) -> Transaction {
        Transaction { origin, ..Transaction::new(self.engine.state().clone(), self.time, actor) }
    }

    /// For events that are only for the audit trail, and so cannot fail to apply.
    fn record(&mut self, mut tx: Transaction, kind: Kind, draft: &mut Draft) {
        if tx.emit(kind).is_ok() {
            draft.add(self.engine.accept(tx));
        }
    }

    fn with_specs(&self, command: &Command, mut reply: Reply) -> Reply {
        for (action, result) in command.actions.iter().zip(&mut reply.results) {
            if matches!(
                action.kind,
                Some(action::Kind::SubmitWorkload(_) | action::Kind::UpdateWorkload(_))
            ) {
                let workload = self.engine.state().workloads.get(&WorkloadId(result.id));
                result.spec = workload.and_then(|workload| workload.submitted.spec.clone());
            }
        }
        reply
    }
}

/// The event has been applied, but the state takes no context from a placement.
fn trace_placement(state: &State, event: &mut Event) -> Option<Span> {
    let (Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement)) =
        event.change.as_ref()?.kind.as_ref()?
    else {
        return None;
    };
    let workload = state.workloads.get(&WorkloadId(placement.workload_id))?;
    let (parent, pods) = (state.trace_parent(workload)?, placement.pods.len());
    let span = tracing::info_span!(
        "place",
        workload = state.full_name(workload),
        attempt = placement.attempt,
        pods
    );
    event.trace_parent = trace::adopt(&span, Some(parent)).unwrap_or_default();
    Some(span)
}

pub(crate) fn refused(refusal: Refusal) -> Reply {
    Reply { refusal: Some(refusal), ..Reply::default() }
}
