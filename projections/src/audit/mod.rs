//! The audit history: one short entry for each event, indexed in sled. The events themselves stay in the log.
//!
//! Keys start with a letter:
//!
//! | Key | Value |
//! |---|---|
//! | `h` | The layout's version, and the last commit that is indexed |
//! | `b` number | A block of consecutive entries |
//! | `p` volume, term | A page of the volume's terms, up to this one, each with the blocks that have it |
//! | `n` number | The names, places and last values of a group of objects with consecutive ids |

mod changes;
mod entries;
mod index;
mod names;
mod record;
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
use record::Record;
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

pub(crate) use record::redacted;
pub(crate) use search::just_before;

/// Change it whenever keys, values or sentences do, and the index is built again.
const LAYOUT: u32 = 6;

const ENTRIES_PER_WRITE: usize = 4_096;

/// A commit waits this long for others unless a query wants it, so that blocks are seldom rewritten and a burst is not slowed.
const LINGER_MS: i64 = 1_000;
const LOOK_FOR_QUERIES: Duration = Duration::from_millis(10);
const WAIT_FOR_THE_BUS: Duration = Duration::from_millis(200);

pub struct Audit {
    /// Sled reads all that was written since it was last opened, and only the history waits for that.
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
    /// Once it has this position.
    pub(crate) async fn index_at(&self, position: u64) -> Result<&Index, Refusal> {
        let reached = self.progress.reach(position).await;
        let index = self.index.get().ok_or_else(|| no_space::not_open("the audit index"))?;
        reached.map(|()| index)
    }

    /// Has the service start again, and so inspect the index.
    pub(crate) fn report_unreadable(&self, error: &anyhow::Error) -> Refusal {
        self.unreadable.notify_one();
        Refusal::unavailable(format!(
            "the audit index cannot be read ({error}), and will be rebuilt; try again"
        ))
    }

    /// Returns only if sled fails. At damage in the log it stays where it is, and says so to every query.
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
            let mut next = Some(reader.next().await);
            let (mut entries, mut is_first) = (Vec::new(), true);
            while let Some(stored) = next {
                if let Err(damage) =
                    stored.and_then(|stored| describe(&mut head, &stored, &mut names, &mut entries))
                {
                    self.progress.set(Err(damage));
                    return std::future::pending().await;
                }
                if std::mem::take(&mut is_first) {
                    self.linger(head.time).await;
                }
                let more = tokio::task::unconstrained(reader.next());
                next = if entries.len() < ENTRIES_PER_WRITE { more.now_or_never() } else { None };
            }
            block_in_place(|| write(index, entries, &mut names, &head))?;
            self.progress.set(Ok(head.position));
        }
    }

    /// What is not on disk is indexed again at the next start.
    pub fn flush(&self) {
        if let Some(index) = self.index.get() {
            index.db.flush().ok();
        }
    }

    /// Old commits are not waited for, so catching up loses no time.
    async fn linger(&self, committed_at: Time) {
        let left = (committed_at + LINGER_MS - wall_clock()).clamp(0, LINGER_MS);
        let until = Instant::now() + Duration::from_millis(left.unsigned_abs());
        while Instant::now() < until && !self.progress.is_awaited() {
            sleep(LOOK_FOR_QUERIES).await;
        }
    }
}

/// An index that is damaged, or is of another layout or another log, is thrown away.
async fn open(folder: &Path, log: &Log) -> anyhow::Result<(Index, Head)> {
    let open = || block_in_place(|| Index::open(CheckedDb::open(folder)?));
    if inspect(folder)? != Condition::Whole {
        tracing::warn!("the audit index in {} is damaged, and is being rebuilt", folder.display());
    } else if let Ok(index) = open()
        && let Some(head) = indexed_head(&index.db)
    {
        loop {
            match log.holds(head.position, head.hash).await {
                Ok(true) => return Ok((index, head)),
                Ok(false) => break,
                Err(_) => sleep(WAIT_FOR_THE_BUS).await,
            }
        }
    }
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot clear {}", folder.display()))?;
    }
    Ok((
        open().with_context(|| format!("cannot create the audit index in {}", folder.display()))?,
        Head::default(),
    ))
}

/// In one batch with the head, so that a crash leaves the index at some commit and never between two.
fn write(
    index: &Index,
    entries: Vec<Record>,
    names: &mut Names,
    head: &Head,
) -> anyhow::Result<()> {
    let mut batch = Batch::default();
    names.flush(&mut batch)?;
    batch.insert(b"h", rmp_serde::to_vec(&(LAYOUT, head))?);
    index.add(entries, batch)
}

fn describe(
    head: &mut Head,
    stored: &Stored,
    names: &mut Names,
    entries: &mut Vec<Record>,
) -> Result<(), Damage> {
    let (commit, hash) = verify(head, stored)?;
    let Commit { position, epoch, time, .. } = commit;
    for event in &commit.events {
        let mut record = entries::record(event, names)
            .ok_or_else(|| Damage::inconsistent(position, &Corrupt::UnknownKind))?;
        record.entry.iter_mut().for_each(|entry| (entry.position, entry.time) = (position, time));
        entries.push(record);
    }
    *head = Head { position, epoch, time, hash };
    Ok(())
}

fn indexed_head(db: &CheckedDb) -> Option<Head> {
    let (layout, head): (u32, Head) = rmp_serde::from_slice(&db.get(b"h").ok()??).ok()?;
    (layout == LAYOUT).then_some(head)
}

fn key(prefix: &[u8], id: u64) -> Vec<u8> {
    [prefix, &id.to_be_bytes()].concat()
}
