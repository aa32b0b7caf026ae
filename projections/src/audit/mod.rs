//! The audit history: one short entry for each event, indexed in sled.
//!
//! One task reads the log, turns each event into an entry, and writes the entries in batches. Each
//! batch also stores the last commit that it covers, so after a crash indexing resumes from there.
//! The events themselves stay in the log, so an index that is damaged or outdated is just rebuilt.
//! [`index`] explains the blocks, volumes, pages, postings and terms in this table.
//!
//! | Key | Value |
//! |---|---|
//! | `h` | The layout's version, and the last commit that is indexed |
//! | `b` number | A block of consecutive entries |
//! | `p` volume, term | A page of the volume's postings, up to this term |
//! | `n` number | The names, places and last values of a group of objects with consecutive ids |

mod changes;
mod entries;
mod index;
mod names;
mod record;
mod redaction;
mod search;
mod sentences;
mod terms;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{Commit, Refusal};
use allot_domain::{Corrupt, Head, Time};
use allot_event_log::{Damage, Log, Stored, verify};
use anyhow::Context;
use futures_util::FutureExt;
use index::Index;
use names::Names;
use tokio::{
    sync::Notify,
    task::block_in_place,
    time::{Instant, sleep},
};

use crate::{
    checked_db::{
        Batch, CheckedDb,
        inspection::{Condition, inspect},
    },
    live::Progress,
    no_space,
};

pub(crate) use record::Record;
pub(crate) use redaction::redacted;
pub(crate) use search::just_before;

/// Raise this whenever keys, values or sentences change. Existing indexes are then rebuilt.
const LAYOUT: u32 = 6;

const HEAD_KEY: &[u8] = b"h";
const BLOCK_PREFIX: &[u8] = b"b";
const PAGE_PREFIX: &[u8] = b"p";
const NAMES_PREFIX: &[u8] = b"n";

/// A batch takes no further commit once it has this many entries.
const ENTRIES_PER_WRITE: usize = 4_096;

/// A commit waits this long for others to join its batch, unless a query needs it. Blocks are then
/// seldom rewritten, and a burst of commits is not slowed down.
const LINGER_MS: i64 = 1_000;
const LINGER_POLL_INTERVAL: Duration = Duration::from_millis(10);
const BUS_RETRY_DELAY: Duration = Duration::from_millis(200);

pub struct Audit {
    /// The index is opened in the background, because sled first reads all that was written since
    /// it was last opened. Only queries of the history need to wait for that.
    index: OnceLock<Index>,
    pub progress: Progress,
    unreadable: Notify,
}

impl Default for Audit {
    fn default() -> Self {
        Self {
            index: OnceLock::new(),
            progress: Progress::new("audit history", 0),
            unreadable: Notify::new(),
        }
    }
}

impl Audit {
    /// Returns the index once it covers the log up to the commit numbered `position`.
    pub(crate) async fn index_at(&self, position: u64) -> Result<&Index, Refusal> {
        let reached = self.progress.reach(position).await;
        let index = self.index.get().ok_or_else(|| no_space::not_open("the audit index"))?;
        reached.map(|()| index)
    }

    /// Makes the service restart, so that it checks the index for damage. Returns the refusal for
    /// the query.
    pub(crate) fn report_unreadable(&self, error: &anyhow::Error) -> Refusal {
        self.unreadable.notify_one();
        Refusal::unavailable(format!(
            "the audit index cannot be read ({error}), and will be rebuilt; try again"
        ))
    }

    /// Indexes the log, and returns only if sled fails.
    ///
    /// If the log is damaged, indexing stops there, and every query is told why.
    pub async fn follow(self: Arc<Self>, folder: PathBuf, log: Log) -> anyhow::Result<()> {
        tokio::select! {
            failed = self.index_commits(&folder, &log) => failed,
            () = self.unreadable.notified() => anyhow::bail!("a search could not read it"),
        }
    }

    async fn index_commits(&self, folder: &Path, log: &Log) -> anyhow::Result<()> {
        let (index, mut head) = open(folder, log).await?;
        let index = self.index.get_or_init(|| index);
        self.progress.set(Ok(head.position));
        let mut reader = log.read_after(head.position);
        let mut names = Names::new(&index.db);
        loop {
            let mut records = Vec::new();
            let mut stored = reader.next().await;
            let mut is_first_of_batch = true;
            loop {
                let added = stored
                    .and_then(|stored| add_commit(&mut head, &stored, &mut names, &mut records));
                if let Err(damage) = added {
                    self.progress.set(Err(damage));
                    return std::future::pending().await;
                }
                if is_first_of_batch {
                    self.linger(head.time).await;
                    is_first_of_batch = false;
                }
                if records.len() >= ENTRIES_PER_WRITE {
                    break;
                }
                // Only commits that have already arrived join the batch. Without `unconstrained`,
                // tokio's fairness budget would make some of those look as if they had not.
                match tokio::task::unconstrained(reader.next()).now_or_never() {
                    Some(next) => stored = next,
                    None => break,
                }
            }
            block_in_place(|| write(index, records, &mut names, &head))?;
            self.progress.set(Ok(head.position));
        }
    }

    /// Writes the index to disk. A failure is harmless, since what is not on disk is indexed again
    /// at the next start.
    pub fn flush(&self) {
        if let Some(index) = self.index.get() {
            index.db.flush().ok();
        }
    }

    /// Waits for more commits to batch. An old commit does not wait, so catching up loses no time.
    async fn linger(&self, committed_at: Time) {
        let remaining_ms = (committed_at + LINGER_MS - wall_clock()).clamp(0, LINGER_MS);
        let until = Instant::now() + Duration::from_millis(remaining_ms.unsigned_abs());
        while Instant::now() < until && !self.progress.is_awaited() {
            sleep(LINGER_POLL_INTERVAL).await;
        }
    }
}

/// Opens the index, and returns it with the last commit that it has.
///
/// An index that is damaged, or is of another layout or another log, is replaced by an empty one.
async fn open(folder: &Path, log: &Log) -> anyhow::Result<(Index, Head)> {
    let open_index = || block_in_place(|| Index::open(CheckedDb::open(folder)?));
    if inspect(folder)? != Condition::Whole {
        tracing::warn!("the audit index in {} is damaged, and is being rebuilt", folder.display());
    } else if let Ok(index) = open_index()
        && let Some(head) = indexed_head(&index.db)
        && log_holds(log, &head).await
    {
        return Ok((index, head));
    }
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    let index = open_index()
        .with_context(|| format!("cannot create the audit index in {}", folder.display()))?;
    Ok((index, Head::default()))
}

/// Whether the log has the commit `head`. This asks until the bus answers, since an outage is no
/// reason to throw an index away.
async fn log_holds(log: &Log, head: &Head) -> bool {
    loop {
        match log.holds(head.position, head.hash).await {
            Ok(holds) => return holds,
            Err(_) => sleep(BUS_RETRY_DELAY).await,
        }
    }
}

/// Writes the records, the names and `head` (the last commit indexed) in one batch, so a crash
/// never leaves part of a commit indexed.
fn write(
    index: &Index,
    records: Vec<Record>,
    names: &mut Names,
    head: &Head,
) -> anyhow::Result<()> {
    let mut batch = Batch::default();
    names.flush(&mut batch)?;
    batch.insert(HEAD_KEY, rmp_serde::to_vec(&(LAYOUT, head))?);
    index.add(records, batch)
}

/// Checks that the commit follows `head`, adds a record for each event, and advances `head`.
fn add_commit(
    head: &mut Head,
    stored: &Stored,
    names: &mut Names,
    records: &mut Vec<Record>,
) -> Result<(), Damage> {
    let (commit, hash) = verify(head, stored)?;
    let Commit { position, epoch, time, .. } = commit;
    for event in &commit.events {
        let mut record = entries::record(event, names)
            .ok_or_else(|| Damage::inconsistent(position, &Corrupt::UnknownKind))?;
        if let Some(entry) = &mut record.entry {
            entry.position = position;
            entry.time = time;
        }
        records.push(record);
    }
    *head = Head { position, epoch, time, hash };
    Ok(())
}

/// Returns the last commit indexed, or `None` if the index is empty, unreadable or of another
/// layout.
fn indexed_head(db: &CheckedDb) -> Option<Head> {
    let bytes = db.get(HEAD_KEY).ok()??;
    let (layout, head): (u32, Head) = rmp_serde::from_slice(&bytes).ok()?;
    if layout == LAYOUT { Some(head) } else { None }
}

fn key(prefix: &[u8], id: u64) -> Vec<u8> {
    [prefix, &id.to_be_bytes()].concat()
}
