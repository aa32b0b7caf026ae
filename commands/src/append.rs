//! Storing one commit, exactly once.
//!
//! The expected last sequence is the fence, and it holds only with one publish in flight. No message id is sent: on a
//! replicated stream the retry of a rejected id is acknowledged without being stored.

use std::time::Duration;

use allot_projections::log::{HASH_HEADER, Log, SUBJECT, hash};
use async_nats::jetstream::{context::PublishErrorKind, message::PublishMessage};
use bytes::Bytes;

const ACK_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// Another writer has the position, so all that this one has decided since its last commit is void.
#[derive(Debug, PartialEq, Eq)]
pub struct Fenced;

/// Keeps trying for as long as the outcome is unknown.
pub async fn append(log: &Log, position: u64, commit: &Bytes) -> Result<(), Fenced> {
    let commit_hash = hex::encode(hash(commit));
    for tries in 1_u64.. {
        let message = PublishMessage::build().payload(commit.clone()).header(HASH_HEADER, commit_hash.as_str());
        let publish =
            async { log.jetstream.send_publish(SUBJECT, message.expected_last_sequence(position - 1)).await?.await };
        let problem = match tokio::time::timeout(ACK_TIMEOUT, publish).await {
            Ok(Ok(_)) => break,
            // An earlier try of ours may be what took the position.
            Ok(Err(error)) if error.kind() == PublishErrorKind::WrongLastSequence => {
                match log.commit_at(position).await {
                    Ok(stored) if stored.as_ref() == Some(commit) => break,
                    Ok(_) => return Err(Fenced),
                    Err(refusal) => refusal.message,
                }
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => "no acknowledgement came".to_owned(),
        };
        if tries.is_power_of_two() {
            tracing::warn!("cannot store commit {position} yet, and will keep trying: {problem}");
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
    Ok(())
}
