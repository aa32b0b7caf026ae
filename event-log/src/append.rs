//! Storing one commit, exactly once.
//!
//! The expected last sequence is the fence, and it holds only with one publish in flight. No message id is sent: on a
//! replicated stream the retry of a rejected id is acknowledged without being stored.

use std::time::Duration;

use allot_bus::full_disk::Sign;
use allot_bus_schemas::Refusal;
use async_nats::jetstream::{context::PublishErrorKind, message::PublishMessage};
use bytes::Bytes;

use crate::{HASH_HEADER, Log, RESTORING_HEADER, STREAM, SUBJECT, hash};

const ACK_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(50);
const RETRY_DELAY_WHEN_FULL: Duration = Duration::from_millis(500);

/// A server that is stopping or starting fails one try in the same ways as a full one.
const TRIES_THAT_SHOW_FULL: u32 = 2;

/// Another writer has the position, so all that this one has decided since its last commit is void.
#[derive(Debug, PartialEq, Eq)]
pub struct Fenced;

pub enum Halt {
    Fenced,
    Full(Full),
}

pub struct Full {
    pub refusal: Refusal,
    /// Unless the bus has refused every try outright, the commit may yet turn out to be in the log.
    pub may_be_stored: bool,
}

pub struct Append<'a> {
    pub log: &'a Log,
    pub position: u64,
    pub commit: &'a Bytes,
    /// It comes from a backup.
    pub is_copy: bool,
}

/// Keeps trying for as long as the outcome is unknown, or the bus is full.
pub async fn append(log: &Log, position: u64, commit: &Bytes) -> Result<(), Fenced> {
    loop {
        match (Append { log, position, commit, is_copy: false }).run(false).await {
            Ok(()) => return Ok(()),
            Err(Halt::Fenced) => return Err(Fenced),
            Err(Halt::Full(_)) => tokio::time::sleep(RETRY_DELAY_WHEN_FULL).await,
        }
    }
}

impl Append<'_> {
    /// Keeps trying until the commit is stored, another has its place, or the bus is found to be full.
    pub async fn run(&self, warns: bool) -> Result<(), Halt> {
        let (mut may_be_stored, mut signs_of_full) = (false, 0);
        for tries in 1_u64.. {
            let Some((sign, problem)) = self.try_once().await.map_err(|Fenced| Halt::Fenced)?
            else {
                break;
            };
            if warns && tries.is_power_of_two() {
                tracing::warn!("cannot store commit {} yet: {problem}", self.position);
            }
            may_be_stored |= sign.is_none_or(|sign| sign == Sign::Silence);
            let replicas = if sign.is_some() { self.replicas().await } else { None };
            // Replicas are silent too while they choose a leader, or lack a majority.
            let sign = sign
                .zip(replicas)
                .filter(|(sign, replicas)| *sign != Sign::Silence || *replicas == 1);
            signs_of_full = if sign.is_some() { signs_of_full + 1 } else { 0 };
            // A replica says only once that it is at its limit, and then stops leading.
            if let Some((sign, replicas)) =
                sign.filter(|own| own.0 == Sign::AtLimit || signs_of_full >= TRIES_THAT_SHOW_FULL)
            {
                // The other replicas may have stored what the leader could not.
                return Err(Halt::Full(Full {
                    refusal: sign.refusal(),
                    may_be_stored: may_be_stored || replicas > 1,
                }));
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
        Ok(())
    }

    /// What went wrong, unless the commit is stored.
    async fn try_once(&self) -> Result<Option<(Option<Sign>, String)>, Fenced> {
        let Self { log, position, commit, is_copy } = *self;
        let message = PublishMessage::build()
            .payload(commit.clone())
            .header(HASH_HEADER, hex::encode(hash(commit)));
        let message = if is_copy { message.header(RESTORING_HEADER, "true") } else { message };
        let publish = async {
            log.jetstream
                .send_publish(SUBJECT, message.expected_last_sequence(position - 1))
                .await?
                .await
        };
        Ok(match tokio::time::timeout(ACK_TIMEOUT, publish).await {
            Ok(Ok(_)) => None,
            // An earlier try of ours may be what took the position.
            Ok(Err(error)) if error.kind() == PublishErrorKind::WrongLastSequence => {
                match log.commit_at(position).await {
                    Ok(stored) if stored.as_ref() == Some(commit) => None,
                    Ok(_) => return Err(Fenced),
                    Err(refusal) => Some((None, refusal.message)),
                }
            }
            Ok(Err(error)) if error.kind() != PublishErrorKind::TimedOut => {
                Some((Sign::in_answer(&error), error.to_string()))
            }
            _ => Some((Some(Sign::Silence), "no acknowledgement came".to_owned())),
        })
    }

    /// Of the stream, if that answers and still ends just before this commit.
    async fn replicas(&self) -> Option<usize> {
        let stream = self.log.jetstream.get_stream(STREAM).await.ok()?;
        let info = stream.cached_info();
        (info.state.last_sequence + 1 == self.position).then_some(info.config.num_replicas.max(1))
    }
}
