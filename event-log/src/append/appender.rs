//! Storing one commit exactly once, as a state machine without I/O.
//!
//! The log is a JetStream stream, and a commit's position is its sequence number there. The commit
//! is published with the expected last sequence, so the stream stores it only at its position. That
//! fences a stale writer, provided that only one publish is in flight. If the position is taken, an
//! earlier attempt of ours may be what took it, so the commit there is read and compared. Any other
//! failure leaves the outcome unknown, and the publish is repeated.
//!
//! No message id is sent for deduplication. On a replicated stream, the retry of a rejected id is
//! acknowledged without being stored.

use std::{mem, time::Duration};

use allot_bus::full_disk::Sign;
use allot_bus_schemas::Refusal;
use bytes::Bytes;

/// Commands wait for the commit, so a failed attempt is repeated soon.
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// A full bus needs an operator, so there is no hurry.
const RETRY_DELAY_WHEN_FULL: Duration = Duration::from_millis(500);

/// How many failures in a row show that the bus is full. One is not enough, because a server that
/// is stopping or starting fails one attempt in the same ways as a full one.
const FAILURES_THAT_SHOW_FULL: u32 = 2;

/// What a writer asks of the stream.
#[derive(Clone, Debug)]
pub enum StreamRequest {
    Publish { position: u64, commit: Bytes },
    ReadCommit { position: u64 },
    ReadInfo,
    ReadHead,
}

/// Every request has exactly one answer. A request that times out is answered with `Failed`.
#[derive(Clone, Debug)]
pub enum StreamAnswer {
    Stored,
    PositionTaken,
    Commit(Option<Bytes>),
    Info { head: u64, replicas: usize },
    Head(u64),
    Failed(Failure),
}

#[derive(Clone, Debug)]
pub struct Failure {
    /// The symptom of a full bus that this failure matches, if any.
    pub sign: Option<Sign>,
    pub problem: String,
}

impl StreamRequest {
    /// Returns the answer for when the stream has said nothing in time.
    pub fn timed_out(&self) -> StreamAnswer {
        let sign = match self {
            Self::Publish { .. } => Some(Sign::Silence),
            Self::ReadCommit { .. } | Self::ReadInfo | Self::ReadHead => None,
        };
        StreamAnswer::Failed(Failure { sign, problem: "no acknowledgement came".into() })
    }
}

/// The bus has no space for the commit.
pub struct Full {
    pub refusal: Refusal,
    /// Unless the bus refused every attempt outright, the commit may yet turn out to be in the log.
    pub may_be_stored: bool,
}

pub enum Progress {
    /// The caller waits for the delay, sends the request, and passes the answer on.
    Ask {
        request: StreamRequest,
        delay: Duration,
    },
    Stored,
    /// Another writer has the position, so everything that this writer decided since its last
    /// commit is void.
    Fenced,
    Full(Full),
}

pub struct Appender {
    position: u64,
    commit: Bytes,
    /// The last failure's sign of a full bus, while the stream is being asked to confirm it.
    suspected: Option<Sign>,
    failures: u64,
    /// How many failures in a row have looked like a full bus.
    signs_of_full: u32,
    may_be_stored: bool,
    waits_for_space: bool,
}

impl Appender {
    pub fn new(position: u64, commit: Bytes) -> Self {
        Self {
            position,
            commit,
            suspected: None,
            failures: 0,
            signs_of_full: 0,
            may_be_stored: false,
            waits_for_space: false,
        }
    }

    /// Makes the appender keep trying while the bus is full, so that it never reports `Full`.
    pub fn waiting_for_space(self) -> Self {
        Self { waits_for_space: true, ..self }
    }

    /// Returns the first request to send.
    pub fn publish(&self) -> StreamRequest {
        StreamRequest::Publish { position: self.position, commit: self.commit.clone() }
    }

    pub fn commit(&self) -> &Bytes {
        &self.commit
    }

    /// Takes the stream's answer to the last request, and returns what to do next.
    pub fn handle_answer(&mut self, answer: StreamAnswer) -> Progress {
        if let Some(sign) = mem::take(&mut self.suspected) {
            return self.judge_suspicion(sign, &answer);
        }
        match answer {
            StreamAnswer::Stored => Progress::Stored,
            StreamAnswer::PositionTaken => {
                ask_now(StreamRequest::ReadCommit { position: self.position })
            }
            StreamAnswer::Commit(Some(found)) if found == self.commit => Progress::Stored,
            StreamAnswer::Commit(_) => Progress::Fenced,
            StreamAnswer::Failed(failure) => self.handle_failure(&failure),
            // These answers match no request that was sent, so they leave the outcome unknown.
            StreamAnswer::Info { .. } | StreamAnswer::Head(_) => self.retry(RETRY_DELAY),
        }
    }

    fn handle_failure(&mut self, failure: &Failure) -> Progress {
        self.failures += 1;
        if !self.waits_for_space && self.failures.is_power_of_two() {
            tracing::warn!("cannot store commit {} yet: {}", self.position, failure.problem);
        }
        if matches!(failure.sign, None | Some(Sign::Silence)) {
            self.may_be_stored = true;
        }
        if failure.sign.is_some() {
            self.suspected = failure.sign;
            return ask_now(StreamRequest::ReadInfo);
        }
        self.signs_of_full = 0;
        self.retry(RETRY_DELAY)
    }

    /// Decides whether the bus is full. A sign of a full bus counts only if the stream answers
    /// other requests, and still ends before our commit.
    fn judge_suspicion(&mut self, sign: Sign, answer: &StreamAnswer) -> Progress {
        let replicas = match *answer {
            StreamAnswer::Info { head, replicas } if head + 1 == self.position => Some(replicas),
            _ => None,
        };
        // Silence counts only on a stream with one replica, because several replicas are also
        // silent while they elect a leader or lack a majority.
        let replicas = replicas.filter(|replicas| sign != Sign::Silence || *replicas == 1);
        let Some(replicas) = replicas else {
            self.signs_of_full = 0;
            return self.retry(RETRY_DELAY);
        };
        self.signs_of_full += 1;
        // One `AtLimit` is enough. A NATS server reports only once that it has reached its storage
        // limit, and then stops being the stream's leader.
        let is_full = sign == Sign::AtLimit || self.signs_of_full >= FAILURES_THAT_SHOW_FULL;
        if !is_full {
            return self.retry(RETRY_DELAY);
        }
        if self.waits_for_space {
            self.signs_of_full = 0;
            return self.retry(RETRY_DELAY_WHEN_FULL);
        }
        // The other replicas may have stored what the stream's leader could not.
        let may_be_stored = self.may_be_stored || replicas > 1;
        Progress::Full(Full { refusal: sign.refusal(), may_be_stored })
    }

    fn retry(&self, delay: Duration) -> Progress {
        Progress::Ask { request: self.publish(), delay }
    }
}

fn ask_now(request: StreamRequest) -> Progress {
    Progress::Ask { request, delay: Duration::ZERO }
}
