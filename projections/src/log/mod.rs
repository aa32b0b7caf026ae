//! The JetStream stream that holds the log.

mod chain;
mod reader;
mod restoring;
mod witness;

use std::time::Duration;

use allot_bus_schemas::Refusal;
use anyhow::{Context, ensure};
use async_nats::jetstream::{
    self,
    stream::{Config, DiscardPolicy, RawMessageErrorKind, RetentionPolicy, StorageType, Stream},
};
use bytes::Bytes;
pub use chain::{Damage, Stored, advance, hash, verify};
pub use reader::Reader;
pub use restoring::RESTORING_HEADER;
pub use witness::Witness;

pub const STREAM: &str = "ALLOT";
pub const SUBJECT: &str = "allot.log";

/// Carries a commit's own hash, so that damage shows at once and not only when the next commit disagrees.
pub const HASH_HEADER: &str = "Allot-Sha256";

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Log {
    pub jetstream: jetstream::Context,
    stream: Stream<()>,
}

impl Log {
    pub async fn open(internal: async_nats::Client) -> anyhow::Result<Self> {
        let jetstream = jetstream::ContextBuilder::new().timeout(REQUEST_TIMEOUT).build(internal);
        let stream = jetstream.get_stream_no_info(STREAM).await?;
        Ok(Self { jetstream, stream })
    }

    /// Creates the stream if there is none, and makes sure that nobody has set it to drop commits.
    pub async fn ensure(&self) -> anyhow::Result<()> {
        let wanted = Config {
            name: STREAM.into(),
            subjects: vec![SUBJECT.into()],
            storage: StorageType::File,
            discard: DiscardPolicy::New,
            deny_delete: true,
            deny_purge: true,
            ..Config::default()
        };
        let stream = self.jetstream.get_or_create_stream(wanted).await.context("cannot create the log's stream")?;
        let config = &stream.cached_info().config;
        let unlimited =
            [config.max_messages, config.max_bytes, config.max_messages_per_subject].iter().all(|most| *most <= 0);
        ensure!(
            unlimited
                && config.max_age.is_zero()
                && config.storage == StorageType::File
                && config.retention == RetentionPolicy::Limits,
            "the stream {STREAM} is set to drop messages; give it file storage, the `limits` policy and no limits"
        );
        Ok(())
    }

    /// The position of the last commit, and the server that leads the stream if it is replicated.
    pub async fn head_and_leader(&self) -> Result<(u64, Option<String>), Refusal> {
        let info = self.stream.get_info().await.map_err(unreachable)?;
        Ok((info.state.last_sequence, info.cluster.and_then(|cluster| cluster.leader)))
    }

    pub async fn head(&self) -> Result<u64, Refusal> {
        Ok(self.head_and_leader().await?.0)
    }

    /// Asks the stream's leader, never a replica that may lag.
    pub async fn commit_at(&self, position: u64) -> Result<Option<Bytes>, Refusal> {
        match self.stream.get_raw_message(position).await {
            Ok(message) => Ok(Some(message.payload)),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(unreachable(error)),
        }
    }

    /// Whether the log has this very commit.
    pub async fn holds(&self, position: u64, commit_hash: [u8; 32]) -> Result<bool, Refusal> {
        Ok(position == 0 || self.commit_at(position).await?.is_some_and(|bytes| hash(&bytes) == commit_hash))
    }

    pub fn read_after(&self, position: u64) -> Reader {
        Reader::new(self.clone(), position + 1)
    }
}

fn unreachable(error: impl std::fmt::Display) -> Refusal {
    Refusal::unavailable(format!("the log cannot be read ({error}); check that the bus is up, and try again"))
}
