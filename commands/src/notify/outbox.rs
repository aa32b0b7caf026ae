//! The stream of notices that have yet to be sent, and the bucket that says how far the log has
//! been read for them.

use std::time::Duration;

use allot_bus_schemas::Notice;
use allot_domain::Time;
use allot_event_log::Log;
use async_nats::jetstream::{
    self, kv,
    message::PublishMessage,
    stream::{Config, RawMessageErrorKind, Stream},
};
use prost::Message;

const STREAM: &str = "ALLOT_NOTICES";
const BUCKET: &str = "allot-notified";
const KEY: &str = "cursor";

/// A channel's oldest notices are dropped beyond this number, or beyond this age.
const MAX_FOR_A_CHANNEL: i64 = 10_000;
const KEPT_FOR: Duration = Duration::from_secs(3 * 24 * 3_600);

/// A new leader may process its predecessor's last commits again. Within this time, the stream
/// discards the duplicate notices.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

const ADDED_AT_ONCE: usize = 256;

/// How far the notifier has got: `position` is the number of the last commit that it has read, and
/// every time-limit warning that was due before `warned_until` has been made.
#[derive(Message)]
pub struct Cursor {
    #[prost(uint64, tag = 1)]
    pub position: u64,
    #[prost(int64, tag = 2)]
    pub warned_until: Time,
}

#[derive(Clone)]
pub struct Outbox {
    jetstream: jetstream::Context,
    replicas: usize,
}

fn subject(channel: impl ToString) -> String {
    format!("allot.notice.{}", channel.to_string())
}

impl Outbox {
    pub fn new(log: &Log) -> Self {
        Self { jetstream: log.jetstream.clone(), replicas: log.replicas }
    }

    async fn stream(&self) -> anyhow::Result<Stream> {
        let config = Config {
            name: STREAM.into(),
            subjects: vec![subject("*")],
            max_messages_per_subject: MAX_FOR_A_CHANNEL,
            max_age: KEPT_FOR,
            num_replicas: self.replicas,
            duplicate_window: REMEMBERED_FOR,
            ..Config::default()
        };
        Ok(self.jetstream.get_or_create_stream(config).await?)
    }

    pub async fn add(&self, notices: &[(u64, Notice)]) -> anyhow::Result<()> {
        for some in notices.chunks(ADDED_AT_ONCE) {
            // This creates the stream if there is none.
            self.stream().await?;
            let mut receipts = Vec::new();
            for (channel, notice) in some {
                let message = PublishMessage::build()
                    .payload(notice.encode_to_vec().into())
                    .message_id(format!("{channel}-{}", notice.id));
                receipts.push(
                    self.jetstream.send_publish(subject(channel), message).await?.into_future(),
                );
            }
            futures_util::future::try_join_all(receipts).await?;
        }
        Ok(())
    }

    /// Returns the channel's oldest notice, and its sequence in the stream.
    pub async fn first(&self, channel: u64) -> anyhow::Result<Option<(u64, Notice)>> {
        match self.stream().await?.get_first_raw_message_by_subject(subject(channel), 1).await {
            Ok(message) => Ok(Some((message.sequence, Notice::decode(message.payload)?))),
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn remove(&self, sequence: u64) -> anyhow::Result<()> {
        self.jetstream.get_stream_no_info(STREAM).await?.delete_message(sequence).await?;
        Ok(())
    }

    async fn bucket(&self) -> anyhow::Result<kv::Store> {
        match self.jetstream.get_key_value(BUCKET).await {
            Ok(bucket) => Ok(bucket),
            Err(_) => {
                let config = kv::Config {
                    bucket: BUCKET.into(),
                    num_replicas: self.replicas,
                    ..kv::Config::default()
                };
                Ok(self.jetstream.create_key_value(config).await?)
            }
        }
    }

    pub async fn cursor(&self) -> anyhow::Result<Option<Cursor>> {
        Ok(self.bucket().await?.get(KEY).await?.map(Cursor::decode).transpose()?)
    }

    pub async fn save_cursor(&self, cursor: Cursor) -> anyhow::Result<()> {
        self.bucket().await?.put(KEY, cursor.encode_to_vec().into()).await?;
        Ok(())
    }

    pub async fn forget_cursor(&self) -> anyhow::Result<()> {
        if let Ok(bucket) = self.jetstream.get_key_value(BUCKET).await {
            bucket.delete(KEY).await?;
        }
        Ok(())
    }
}
