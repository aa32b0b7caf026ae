//! Carries the usage history from the projections services to a backup, and back.
//!
//! In both directions the history travels as length-delimited [`Entry`] messages, cut into chunks
//! that fit the bus. An empty chunk marks the end.
//!
//! - For a backup, each service offers an inbox, and answers each request there with a chunk.
//! - A restore may run while the services are down, so it leaves the chunks in a stream. Each
//!   service reads that stream when it starts, and whenever a restore publishes its empty last
//!   chunk.
//!
//! Two histories are merged by keeping whichever entry covers more time. Merging twice therefore
//! changes nothing, and a service that has lost its history cannot erase anything from a backup.

use std::{collections::BTreeMap, time::Duration};

use allot_bus_schemas::limits::KIB;
use allot_domain::Time;
use allot_event_log::{Log, is_stream_not_found};
use anyhow::Context;
use async_nats::{Client, jetstream::stream::Config};
use futures_util::StreamExt;
use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::{
    task::block_in_place,
    time::{sleep, timeout},
};

use super::Usage;
use crate::lock;

pub use super::store::{Entry, spans_kept};

const OFFERS_SUBJECT: &str = "allot.usage.offer";
const STREAM: &str = "ALLOT_USAGE";
const RESTORED_SUBJECT: &str = "allot.usage.restored";

/// JetStream returns a stored chunk in base64, which makes it a third larger. A chunk of this size
/// then still fits in the bus's limit of 1 MiB for a message.
const CHUNK_BYTES: usize = 512 * KIB;

/// An offer is a service's reply to a backup. A service that is up sends it from memory.
const FIRST_OFFER_TIMEOUT: Duration = Duration::from_secs(3);

/// After the first offer, the others are only a network hop behind.
const NEXT_OFFER_TIMEOUT: Duration = Duration::from_millis(300);

/// The stream stores a chunk a moment after subscribers get it.
const STORE_DELAY: Duration = Duration::from_millis(300);

/// A backup reads one service after another, each of which may have 3 GiB of history.
const OFFER_LIFETIME: Duration = Duration::from_secs(600);

/// A waiting offer costs only a subscription, so this allows for many interrupted backups.
const MAX_OPEN_OFFERS: usize = 256;

/// This is long enough to start every host after a restore. Meanwhile the stream uses storage that
/// the log could have.
const RESTORED_KEPT_FOR: Duration = Duration::from_secs(24 * 3_600);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// For each service's name, the time up to which a backup has its history.
pub type Progress = BTreeMap<String, Time>;

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub service: String,
    /// The history is complete up to this time.
    pub until: Time,
    inbox: String,
}

/// Cuts encoded entries into chunks. The last chunk is empty.
struct Packer<I> {
    entries: I,
    buffer: Vec<u8>,
}

impl<I: Iterator<Item = anyhow::Result<Entry>>> Packer<I> {
    fn new(entries: I) -> Self {
        Self { entries, buffer: Vec::new() }
    }

    fn next_chunk(&mut self) -> anyhow::Result<Vec<u8>> {
        while self.buffer.len() < CHUNK_BYTES
            && let Some(entry) = self.entries.next()
        {
            entry?.encode_length_delimited(&mut self.buffer)?;
        }
        Ok(self.buffer.drain(..self.buffer.len().min(CHUNK_BYTES)).collect())
    }
}

/// Joins chunks into entries again. It keeps the bytes of an entry that is not yet complete.
#[derive(Default)]
pub struct Unpacker(Vec<u8>);

impl Unpacker {
    /// Returns the entries that this chunk completes.
    pub fn add(&mut self, chunk: &[u8]) -> anyhow::Result<Vec<Entry>> {
        self.0.extend(chunk);
        let mut rest = self.0.as_slice();
        let mut entries = Vec::new();
        while let Ok(length) = prost::decode_length_delimiter(rest)
            && prost::length_delimiter_len(length) + length <= rest.len()
        {
            entries.push(Entry::decode_length_delimited(&mut rest)?);
        }
        self.0 = rest.to_vec();
        Ok(entries)
    }
}

/// Asks every projections service for what it has recorded since the backup last read it.
pub async fn offers(internal: &Client, progress: &Progress) -> anyhow::Result<Vec<Offer>> {
    let inbox = internal.new_inbox();
    let mut answers = internal.subscribe(inbox.clone()).await?;
    let request = serde_json::to_vec(progress)?;
    internal.publish_with_reply(OFFERS_SUBJECT, inbox, request.into()).await?;
    let mut offers = Vec::new();
    let mut wait = FIRST_OFFER_TIMEOUT;
    // An answer with a status comes from the bus itself, and says that nobody is listening.
    while let Ok(Some(answer)) = timeout(wait, answers.next()).await
        && answer.status.is_none()
    {
        offers.push(serde_json::from_slice(&answer.payload)?);
        wait = NEXT_OFFER_TIMEOUT;
    }
    Ok(offers)
}

impl Offer {
    /// Calls `each` with every entry, in order of tier (minutes, hours, days) and time.
    pub async fn read(
        &self,
        internal: &Client,
        mut each: impl FnMut(Entry) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut unpacker = Unpacker::default();
        loop {
            let chunk = internal.request(self.inbox.clone(), "".into()).await?.payload;
            if chunk.is_empty() {
                return Ok(());
            }
            for entry in unpacker.add(&chunk)? {
                each(entry)?;
            }
        }
    }
}

/// Leaves the entries on the bus for the projections services, replacing any earlier restore's.
pub async fn restore(
    log: &Log,
    entries: impl Iterator<Item = anyhow::Result<Entry>>,
) -> anyhow::Result<()> {
    let config = Config {
        name: STREAM.into(),
        subjects: vec![RESTORED_SUBJECT.into()],
        max_age: RESTORED_KEPT_FOR,
        num_replicas: log.replicas,
        ..Config::default()
    };
    // There is usually no stream to delete. If deleting fails, `create_stream` either fails too or
    // returns the old stream. Readers ignore a stream whose first chunks are gone.
    log.jetstream.delete_stream(STREAM).await.ok();
    log.jetstream.create_stream(config).await?;
    let mut packer = Packer::new(entries);
    let publish_all = async {
        loop {
            let chunk = packer.next_chunk()?;
            let is_last = chunk.is_empty();
            log.jetstream.publish(RESTORED_SUBJECT, chunk.into()).await?.await?;
            if is_last {
                return anyhow::Ok(());
            }
        }
    };
    let published = publish_all.await;
    if published.is_err() {
        // The chunks that were published may be what has filled the bus.
        log.jetstream.delete_stream(STREAM).await.ok();
    }
    published
}

impl Usage {
    pub(super) async fn serve_backups(&self, internal: &Client, name: &str) -> anyhow::Result<()> {
        let serve = async |request| {
            if let Err(error) = self.serve_backup(internal, name, request).await {
                tracing::warn!("a backup did not get the usage history: {error:#}");
            }
        };
        let requests = internal.subscribe(OFFERS_SUBJECT).await?;
        requests.for_each_concurrent(MAX_OPEN_OFFERS, serve).await;
        Ok(())
    }

    async fn serve_backup(
        &self,
        internal: &Client,
        name: &str,
        request: async_nats::Message,
    ) -> anyhow::Result<()> {
        let progress: Progress = serde_json::from_slice(&request.payload)?;
        let (store, until) = block_in_place(|| {
            let mut recorder = lock(self.recorder()?);
            recorder.flush();
            anyhow::Ok((recorder.store.clone(), recorder.span.end))
        })?;
        let since = match progress.get(name) {
            Some(since) if *since <= until => *since,
            // The backup has nothing of this service, or the clock has gone back since it was made.
            _ => 0,
        };
        let mut packer = Packer::new(store.entries_since(since));

        let offer = Offer { service: name.to_owned(), until, inbox: internal.new_inbox() };
        let mut requests = internal.subscribe(offer.inbox.clone()).await?;
        let backup_inbox = request.reply.context("it named no inbox")?;
        internal.publish(backup_inbox, serde_json::to_vec(&offer)?.into()).await?;
        loop {
            let request = timeout(OFFER_LIFETIME, requests.next()).await.ok().flatten();
            let reply = request.and_then(|request| request.reply).context("it stopped asking")?;
            let chunk = block_in_place(|| packer.next_chunk())?;
            let is_last = chunk.is_empty();
            internal.publish(reply, chunk.into()).await?;
            if is_last {
                return Ok(());
            }
        }
    }

    pub(super) async fn follow_restores(&self, internal: &Client, log: &Log) -> anyhow::Result<()> {
        let mut chunks = internal.subscribe(RESTORED_SUBJECT).await?;
        loop {
            while let Err(error) = self.merge_restored(log).await {
                tracing::warn!("cannot read the restored usage history yet: {error:#}");
                sleep(RETRY_DELAY).await;
            }
            // The next restore is complete when its empty chunk arrives.
            loop {
                let chunk = chunks.next().await.context("the bus closed the subscription")?;
                if chunk.payload.is_empty() {
                    break;
                }
            }
            sleep(STORE_DELAY).await;
        }
    }

    async fn merge_restored(&self, log: &Log) -> anyhow::Result<()> {
        let stream = match log.jetstream.get_stream(STREAM).await {
            Err(error) if is_stream_not_found(&error) => return Ok(()),
            stream => stream?,
        };
        let state = &stream.cached_info().state;
        // If the first chunks have expired, the rest starts in the middle of an entry.
        if state.first_sequence != 1 {
            return Ok(());
        }
        let mut unpacker = Unpacker::default();
        for sequence in 1..=state.last_sequence {
            let entries = unpacker.add(&stream.get_raw_message(sequence).await?.payload)?;
            block_in_place(|| lock(self.recorder()?).store.merge(entries))?;
        }
        block_in_place(|| lock(self.recorder()?).store.finish_merging())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_of_any_size_survive_being_cut_into_chunks() {
        let sizes = [0, 1, CHUNK_BYTES - 20, 200, 3 * CHUNK_BYTES, 5];
        let entries =
            sizes.map(|size| Entry { tier: 1, start: 2, group: 3, records: vec![7; size] });
        let mut packer = Packer::new(entries.iter().cloned().map(Ok));
        let mut unpacker = Unpacker::default();
        let mut unpacked = Vec::new();
        while let Some(chunk) = packer.next_chunk().ok().filter(|chunk| !chunk.is_empty()) {
            assert!(chunk.len() <= CHUNK_BYTES);
            unpacked.extend(unpacker.add(&chunk).unwrap());
        }
        assert!(unpacked == entries);
    }
}
