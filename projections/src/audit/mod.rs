//! The audit history: one short entry for each event, indexed in sled. The events themselves stay in the log.
//!
//! Keys start with a letter:
//!
//! | Key | Value |
//! |---|---|
//! | `h` | The layout's version, and the last commit that is indexed |
//! | `b` id | A block of consecutive entries, the last of which has this id |
//! | `p` filter, value, 0, id | Nothing: the block with this id has an entry with this value |
//! | `n` id | The name, place and last values of the object with this id |

mod changes;
mod entries;
mod names;
mod record;
mod search;
mod sentences;

use std::{collections::BTreeSet, fs, path::Path, sync::Arc, time::Duration};

use allot_bus_schemas::{Commit, limits::MIB};
use allot_domain::{Corrupt, Head, Time};
use anyhow::Context;
use futures_util::FutureExt;
use names::Names;
use prost::Message;
pub(crate) use record::redacted;
use record::{Block, Record};
pub(crate) use search::just_before;
pub(crate) use sentences::{HIDDEN_WORKLOAD, eviction_sentence, failure_sentence};
use tokio::{
    task::block_in_place,
    time::{Instant, sleep},
};

use crate::{
    live::Progress,
    log::{Damage, Log, Stored, verify},
    wall_clock,
};

/// Change it whenever keys, values or sentences do, and the index is built again.
const LAYOUT: u32 = 4;

const CACHE_BYTES: u64 = 16 * MIB as u64;
const ENTRIES_PER_BLOCK: usize = 64;
const ENTRIES_PER_WRITE: usize = 4_096;

/// A commit waits this long for others unless a query wants it, so that blocks are full and a burst is not slowed.
const LINGER_MS: i64 = 1_000;
const LOOK_FOR_QUERIES: Duration = Duration::from_millis(10);

pub struct Audit {
    db: sled::Db,
    pub progress: Progress,
}

impl Audit {
    /// An index that cannot be opened, or is of another layout or another log, is thrown away.
    pub async fn open(folder: &Path, log: &Log) -> anyhow::Result<Self> {
        let open = || sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).open();
        if let Ok(db) = open()
            && let Some(head) = indexed_head(&db)
        {
            if log.holds(head.position, head.hash).await? {
                return Ok(Self { db, progress: Progress::new("audit history", head.position) });
            }
            // After a crash the bus cuts its store off at the first damaged message, and what is left looks sound.
            tracing::warn!(
                "the log no longer has the commit that this service read at position {}. Unless it has been restored, \
                 the bus has lost commits; `allot replay --head` compares it with a backup",
                head.position
            );
        }
        if folder.exists() {
            fs::remove_dir_all(folder).with_context(|| format!("cannot clear {}", folder.display()))?;
        }
        let db = open().with_context(|| format!("cannot create the audit index in {}", folder.display()))?;
        Ok(Self { db, progress: Progress::new("audit history", 0) })
    }

    /// Returns only if sled fails. At damage in the log it stays where it is, and says so to every query.
    pub async fn follow(self: Arc<Self>, log: Log) -> anyhow::Result<()> {
        let mut head = indexed_head(&self.db).unwrap_or_default();
        let mut reader = log.read_after(head.position);
        let mut names = Names::new(&self.db);
        loop {
            let mut next = Some(reader.next().await);
            let (mut entries, mut is_first) = (Vec::new(), true);
            while let Some(stored) = next {
                if let Err(damage) = stored.and_then(|stored| describe(&mut head, &stored, &mut names, &mut entries)) {
                    self.progress.set(Err(damage));
                    return std::future::pending().await;
                }
                if std::mem::take(&mut is_first) {
                    self.linger(head.time).await;
                }
                let more = tokio::task::unconstrained(reader.next());
                next = if entries.len() < ENTRIES_PER_WRITE { more.now_or_never() } else { None };
            }
            block_in_place(|| self.write(&entries, &mut names, &head))?;
            self.progress.set(Ok(head.position));
        }
    }

    /// What is not on disk is indexed again at the next start.
    pub fn flush(&self) {
        self.db.flush().ok();
    }

    /// Old commits are not waited for, so catching up loses no time.
    async fn linger(&self, committed_at: Time) {
        let left = (committed_at + LINGER_MS - wall_clock()).clamp(0, LINGER_MS);
        let until = Instant::now() + Duration::from_millis(left.unsigned_abs());
        while Instant::now() < until && !self.progress.is_awaited() {
            sleep(LOOK_FOR_QUERIES).await;
        }
    }

    /// In one batch with the head, so that a crash leaves the index at some commit and never between two.
    fn write(&self, entries: &[Record], names: &mut Names, head: &Head) -> anyhow::Result<()> {
        let mut batch = sled::Batch::default();
        for block in entries.chunks(ENTRIES_PER_BLOCK) {
            let entries = || block.iter().filter_map(|record| record.entry.as_ref());
            let id = entries().next_back().map_or(0, |entry| entry.id);
            let postings: BTreeSet<_> = entries().flat_map(search::postings).collect();
            postings.into_iter().for_each(|prefix| batch.insert(key(&prefix, id), &[]));
            batch.insert(key(b"b", id), Block { records: block.to_vec() }.encode_to_vec());
        }
        names.flush(&mut batch)?;
        batch.insert(b"h", rmp_serde::to_vec(&(LAYOUT, head))?);
        Ok(self.db.apply_batch(batch)?)
    }
}

fn describe(head: &mut Head, stored: &Stored, names: &mut Names, entries: &mut Vec<Record>) -> Result<(), Damage> {
    let (commit, hash) = verify(head, stored)?;
    let Commit { position, epoch, time, .. } = commit;
    for event in &commit.events {
        let mut record =
            entries::record(event, names).ok_or_else(|| Damage::inconsistent(position, &Corrupt::UnknownKind))?;
        record.entry.iter_mut().for_each(|entry| (entry.position, entry.time) = (position, time));
        entries.push(record);
    }
    *head = Head { position, epoch, time, hash };
    Ok(())
}

fn indexed_head(db: &sled::Db) -> Option<Head> {
    let (layout, head): (u32, Head) = rmp_serde::from_slice(&db.get(b"h").ok()??).ok()?;
    (layout == LAYOUT).then_some(head)
}

fn key(prefix: &[u8], id: u64) -> Vec<u8> {
    [prefix, &id.to_be_bytes()].concat()
}
