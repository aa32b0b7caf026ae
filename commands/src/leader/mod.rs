//! One term of a control service as the leader, which alone writes the log. This module is a state
//! machine without I/O.
//!
//! The caller passes in requests and the answers of the NATS stream that stores the log, and
//! carries out the [`Output`]s that [`Leader::poll`] returns. `shell` does that on the real bus,
//! and the fault simulator on a simulated one.
//!
//! A term begins with a commit that announces the new leader, which fences the previous one: its
//! writes fail from then on. After that the leader repeats one cycle. It decides all waiting
//! requests as a batch, stores the batch's commit, and only then replies. A batch without a commit
//! was decided on a state that a newer leader may have overtaken, so its replies wait until the
//! stream confirms that the log's head, its newest commit, is still this leader's. The term ends
//! when the leader is fenced or asked to stop. No reply is therefore ever based on something that
//! is not in the log.
//!
//! `full_bus` handles what happens while the bus has no space.

mod full_bus;
pub(crate) mod shell;

use std::{collections::VecDeque, mem, time::Duration};

use allot_bus_schemas::{Action, Command, Expire, Refusal, Reply, action};
use allot_domain::{KnownVersions, State, Time, workloads::is_behind_in_retiring};
use allot_event_log::append::{Appender, Progress, StreamAnswer, StreamRequest};
use tracing::Span;

use crate::{
    liveness::SharedWatch,
    writer::{Request, Term, Writer, refused},
};

/// Silent nodes, and workloads and logins whose time is up, are looked for at this interval. All
/// their timeouts are set in whole seconds.
const HOUSEKEEPING_EVERY_MS: i64 = 1_000;

/// The readings of the caller's clocks.
#[derive(Clone, Copy)]
pub struct Now {
    pub monotonic_ms: i64,
    /// The date that the service trusts.
    pub date: Time,
    /// The date that the host's clock shows, trusted or not.
    pub system_date: Time,
}

/// What the caller must do. `R` identifies the recipient of a reply.
pub enum Output<R> {
    /// Wait for the delay, send the request, and pass its answer to [`Leader::handle_answer`].
    Ask {
        request: StreamRequest,
        delay: Duration,
    },
    Reply(R, Reply),
    /// A batch of requests has been decided, and its commit is about to be stored.
    Decided,
    /// A commit has been stored, so [`Leader::committed`] may have changed.
    Stored,
    /// Start passing requests and heartbeats on. This comes once in a term.
    Listen,
    /// The term's first commit has been stored.
    Elected,
    /// Commands are refused from now on, for this reason.
    BusFull(Refusal),
    BusHasSpace,
    /// The term is over.
    End,
}

pub struct Leader<R> {
    writer: Writer,
    watch: SharedWatch,
    committed: State,
    phase: Phase<R>,
    requests: VecDeque<(Request, R)>,
    /// The actions of the current round of housekeeping that are not yet decided.
    chores: VecDeque<Action>,
    housekeeping_at_ms: i64,
    is_listening: bool,
    is_elected: bool,
    is_stopping: bool,
    outputs: VecDeque<Output<R>>,
}

enum Phase<R> {
    Idle,
    Storing(Appender, Batch<R>),
    /// The batch has no commit, and the stream is being asked for its head.
    Confirming(Batch<R>),
    /// The bus has no space for the appender's commit, for this reason.
    WaitingForSpace(Appender, Refusal),
    Ended,
}

/// What is held back until a commit is stored.
struct Batch<R> {
    replies: Vec<(R, Reply)>,
    /// The tracing spans of the batch's placements. They are held here so that they end only when
    /// the commit is stored.
    _placements: Vec<Span>,
    /// The leader is stopping, and this is its last commit.
    is_last: bool,
}

impl<R> Leader<R> {
    /// Begins a term. The caller holds the lease that entitles it to lead, and `state` is at the
    /// log's head.
    pub fn take_over(
        state: State,
        term: Term<'_>,
        watch: SharedWatch,
        now: Now,
    ) -> Result<Self, Refusal> {
        let mut leader = Self {
            writer: Writer::take_over(state.clone(), term, now.date)?,
            watch,
            committed: state,
            phase: Phase::Idle,
            requests: VecDeque::new(),
            chores: VecDeque::new(),
            housekeeping_at_ms: now.monotonic_ms,
            is_listening: false,
            is_elected: false,
            is_stopping: false,
            outputs: VecDeque::new(),
        };
        leader.decide_batch(now, false);
        Ok(leader)
    }

    pub fn writer(&self) -> &Writer {
        &self.writer
    }

    /// Returns the newest state that is known to be in the log.
    pub fn committed(&self) -> &State {
        &self.committed
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    pub fn waiting_requests(&self) -> usize {
        self.requests.len()
    }

    pub fn set_known_versions(&mut self, versions: KnownVersions) {
        self.writer.known_versions = versions;
    }

    /// Queues a request for the next batch. The caller must limit how many requests wait.
    pub fn submit(&mut self, request: Request, recipient: R) {
        self.requests.push_back((request, recipient));
    }

    /// Ends the term after one last commit, which records the refusals and failed sign-ins that
    /// have so far only been counted.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// Returns how long the caller may wait before it polls again, if no input comes.
    /// `None` means that the leader is waiting for the stream.
    pub fn due_in_ms(&self, now: Now) -> Option<u64> {
        if !self.is_idle() {
            return None;
        }
        if self.is_stopping || !self.requests.is_empty() || !self.chores.is_empty() {
            return Some(0);
        }
        let mut due_in_ms = self.housekeeping_at_ms - now.monotonic_ms;
        if let Some(writer_due_at) = self.writer.due_at() {
            due_in_ms = due_in_ms.min(writer_due_at - now.date);
        }
        Some(due_in_ms.max(0).unsigned_abs())
    }

    /// Returns the next thing to do. Replies are all handed out before another batch is decided.
    pub fn poll(&mut self, now: Now) -> Option<Output<R>> {
        if self.outputs.is_empty() {
            self.refuse_requests_while_full();
        }
        if self.outputs.is_empty() && self.due_in_ms(now) == Some(0) {
            if self.is_stopping {
                self.requests.clear();
                self.chores.clear();
                self.writer.retire();
            } else {
                self.plan_housekeeping(now);
            }
            self.decide_batch(now, self.is_stopping);
        }
        self.outputs.pop_front()
    }

    /// Takes the answer to the last [`Output::Ask`]. An error is fatal to the service.
    pub fn handle_answer(&mut self, answer: StreamAnswer, now: Now) -> Result<(), Refusal> {
        match mem::replace(&mut self.phase, Phase::Idle) {
            Phase::Storing(mut appender, batch) => match appender.handle_answer(answer) {
                Progress::Ask { request, delay } => {
                    self.outputs.push_back(Output::Ask { request, delay });
                    self.phase = Phase::Storing(appender, batch);
                }
                Progress::Stored | Progress::Full(_) if batch.is_last => self.end(),
                Progress::Stored => {
                    self.on_stored(now);
                    self.reply(batch.replies);
                }
                Progress::Fenced => self.end(),
                Progress::Full(full) => self.wait_for_space(&appender, batch.replies, full, now)?,
            },
            Phase::Confirming(batch) => self.handle_head(answer, batch),
            Phase::WaitingForSpace(appender, reason) => {
                self.handle_answer_while_full(answer, appender, reason, now);
            }
            unasked @ (Phase::Idle | Phase::Ended) => self.phase = unasked,
        }
        Ok(())
    }

    fn plan_housekeeping(&mut self, now: Now) {
        let now_ms = now.monotonic_ms;
        if !self.chores.is_empty() || now_ms < self.housekeeping_at_ms {
            return;
        }
        self.housekeeping_at_ms = now_ms + HOUSEKEEPING_EVERY_MS;
        let mut watch = self.watch.lock();
        if watch.is_bus_up(now_ms) {
            self.chores.extend(watch.transitions(&self.committed, now_ms));
        }
        self.chores.push_back(action::Kind::Expire(Expire {}).into());
    }

    /// Has the writer decide the chores and then the requests, as many as fit in one commit.
    fn decide_batch(&mut self, now: Now, is_last: bool) {
        self.writer.system_time = now.system_date;
        let mut recipients = Vec::new();
        let step = self.writer.step(now.date, || {
            if let Some(chore) = self.chores.pop_front() {
                recipients.push(None);
                return Some(Request::Internal(Command {
                    actions: vec![chore],
                    ..Command::default()
                }));
            }
            let (request, recipient) = self.requests.pop_front()?;
            recipients.push(Some(recipient));
            Some(request)
        });

        let mut replies = Vec::new();
        for (recipient, reply) in recipients.into_iter().zip(step.replies) {
            if let Some(recipient) = recipient {
                replies.push((recipient, reply));
            } else if let Some(refusal) = reply.refusal {
                tracing::error!("the leader's own command was refused: {refusal}");
            }
        }
        let batch = Batch { replies, _placements: step.placements, is_last };

        if let Some(commit) = step.commit {
            let appender = Appender::new(self.writer.position(), commit);
            self.outputs.push_back(Output::Decided);
            self.ask(appender.publish());
            self.phase = Phase::Storing(appender, batch);
        } else if is_last {
            self.end();
        } else if !batch.replies.is_empty() {
            self.ask(StreamRequest::ReadHead);
            self.phase = Phase::Confirming(batch);
        }
    }

    fn handle_head(&mut self, answer: StreamAnswer, batch: Batch<R>) {
        match answer {
            StreamAnswer::Head(head) if head == self.writer.position() => self.reply(batch.replies),
            StreamAnswer::Failed(failure) => {
                for (recipient, _) in batch.replies {
                    let reply = refused(Refusal::unavailable(&failure.problem));
                    self.outputs.push_back(Output::Reply(recipient, reply));
                }
            }
            _ => self.end(),
        }
    }

    fn on_stored(&mut self, now: Now) {
        if let Some(state) = self.writer.committed_state() {
            self.committed = state.clone();
            if is_behind_in_retiring(state) {
                self.housekeeping_at_ms = now.monotonic_ms;
            }
        }
        self.outputs.push_back(Output::Stored);
        self.start_listening(now);
        if !mem::replace(&mut self.is_elected, true) {
            self.outputs.push_back(Output::Elected);
        }
    }

    fn start_listening(&mut self, now: Now) {
        if !mem::replace(&mut self.is_listening, true) {
            // Taking over may have been slow, and nobody has listened to the agents so far.
            self.watch.lock().restart_clocks(now.monotonic_ms);
            self.outputs.push_back(Output::Listen);
        }
    }

    fn ask(&mut self, request: StreamRequest) {
        self.outputs.push_back(Output::Ask { request, delay: Duration::ZERO });
    }

    fn reply(&mut self, replies: Vec<(R, Reply)>) {
        for (recipient, reply) in replies {
            self.outputs.push_back(Output::Reply(recipient, reply));
        }
    }

    fn end(&mut self) {
        self.phase = Phase::Ended;
        self.outputs.push_back(Output::End);
    }
}
