//! Appending to the log. [`Appender`] holds the protocol, and this module does its I/O.

mod appender;

use std::time::Duration;

use allot_bus::full_disk::Sign;
pub use appender::{Appender, Failure, Full, Progress, StreamAnswer, StreamRequest};
use async_nats::jetstream::{context::PublishErrorKind, message::PublishMessage};
use bytes::Bytes;
use tokio::time::{sleep, timeout};

use crate::{HASH_HEADER, Log, RESTORING_HEADER, STREAM, SUBJECT, hash};

/// An fsync takes milliseconds, so a stream that is silent for this long has lost the request.
pub const ACK_TIMEOUT: Duration = Duration::from_secs(2);

/// Another writer has already stored a commit at this position in the log.
#[derive(Debug, PartialEq, Eq)]
pub struct Fenced;

/// Why a commit was not stored.
pub enum Halt {
    Fenced,
    Full(Full),
}

/// Where a commit comes from. The log records this, to tell a half-restored log from a whole one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Provenance {
    Writer,
    Backup,
}

/// Stores a commit. Keeps trying while the outcome is unknown or the bus is full.
pub async fn append(log: &Log, position: u64, commit: &Bytes) -> Result<(), Fenced> {
    let appender = Appender::new(position, commit.clone()).waiting_for_space();
    log.store(appender, Provenance::Writer).await.map_err(|_| Fenced)
}

impl Log {
    /// Runs the appender until its commit is stored, or cannot be.
    pub async fn store(&self, mut appender: Appender, provenance: Provenance) -> Result<(), Halt> {
        let mut request = appender.publish();
        loop {
            match appender.handle_answer(self.ask(request, provenance).await) {
                Progress::Ask { request: next, delay } => {
                    request = next;
                    sleep(delay).await;
                }
                Progress::Stored => return Ok(()),
                Progress::Fenced => return Err(Halt::Fenced),
                Progress::Full(full) => return Err(Halt::Full(full)),
            }
        }
    }

    /// Sends one of a writer's requests to the stream.
    pub async fn ask(&self, request: StreamRequest, provenance: Provenance) -> StreamAnswer {
        match &request {
            StreamRequest::Publish { position, commit } => {
                let publish = self.publish(*position, commit, provenance);
                match timeout(ACK_TIMEOUT, publish).await {
                    Ok(Some(answer)) => answer,
                    Ok(None) | Err(_) => request.timed_out(),
                }
            }
            StreamRequest::ReadCommit { position } => {
                self.commit_at(*position).await.map_or_else(failed, StreamAnswer::Commit)
            }
            StreamRequest::ReadHead => self.head().await.map_or_else(failed, StreamAnswer::Head),
            StreamRequest::ReadInfo => match self.jetstream.get_stream(STREAM).await {
                Ok(stream) => {
                    let info = stream.cached_info();
                    let replicas = info.config.num_replicas.max(1);
                    StreamAnswer::Info { head: info.state.last_sequence, replicas }
                }
                Err(error) => failed(error),
            },
        }
    }

    /// Returns `None` if the NATS client has given up waiting for the acknowledgement.
    async fn publish(
        &self,
        position: u64,
        commit: &Bytes,
        provenance: Provenance,
    ) -> Option<StreamAnswer> {
        let mut message = PublishMessage::build()
            .payload(commit.clone())
            .header(HASH_HEADER, hex::encode(hash(commit)));
        if provenance == Provenance::Backup {
            message = message.header(RESTORING_HEADER, "true");
        }
        let message = message.expected_last_sequence(position - 1);
        let acknowledged = async { self.jetstream.send_publish(SUBJECT, message).await?.await };
        let Err(error) = acknowledged.await else { return Some(StreamAnswer::Stored) };
        match error.kind() {
            PublishErrorKind::WrongLastSequence => Some(StreamAnswer::PositionTaken),
            PublishErrorKind::TimedOut => None,
            _ => {
                let sign = Sign::in_answer(&error);
                Some(StreamAnswer::Failed(Failure { sign, problem: error.to_string() }))
            }
        }
    }
}

fn failed(problem: impl ToString) -> StreamAnswer {
    StreamAnswer::Failed(Failure { sign: None, problem: problem.to_string() })
}
