//! Deleting what finished runs (attempts of pods) have left on the node: their output, and their
//! pods' files.
//!
//! Both are kept for the agent's `--keep-results-for` after the run has ended. Files are also kept
//! for as long as their workload could run again, so the cluster is asked before anything is
//! deleted. Anything that is deleted early is first recorded as an event in the cluster's log.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use allot_bus_schemas::{
    GetRetention, PlacedRun, ResultsDeleted, RunRetention, action, limits::RETENTION_RUNS, question,
};
use allot_client::{Client, new_command};
use tokio::task::spawn_blocking;

use super::{
    FilesFolder, Part, Store,
    store::{DELETED, INCOMING},
    usage::Usage,
};
use crate::{
    Pods,
    pods::{folder::Folder, output, remove_tree},
    reconcile::RunKey,
};

/// A node keeps the output of this many runs, and as many folders of files. Listing them then takes
/// about a second.
const MAX_KEPT: usize = 100_000;

/// A fetch of files from another node that has not ended after this long counts as abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3_600);

/// Keeps one command's events well within the size of a commit.
const DELETIONS_PER_COMMAND: usize = 200;

#[derive(Clone)]
enum Content {
    /// A run's folder. If Allot 0.1.0 created it, it also holds the run's working directory.
    Run {
        folder: Folder,
        has_files: bool,
    },
    Files {
        folder: FilesFolder,
        is_copied: bool,
    },
}

/// What one run has left.
#[derive(Clone)]
pub struct Leftover {
    key: RunKey,
    since: SystemTime,
    content: Content,
    /// Both sizes are zero until [`Self::measure`] has run.
    output_bytes: u64,
    files_bytes: u64,
}

impl Leftover {
    pub fn bytes(&self) -> u64 {
        self.output_bytes + self.files_bytes
    }

    fn has_files(&self) -> bool {
        matches!(self.content, Content::Files { .. } | Content::Run { has_files: true, .. })
    }

    fn is_copied(&self) -> bool {
        matches!(self.content, Content::Files { is_copied: true, .. })
    }

    fn may_be_deleted(&self, retention: RunRetention) -> bool {
        !(retention.is_live || (retention.is_needed && self.has_files()))
    }

    fn measure(&mut self) {
        let files = match &self.content {
            Content::Run { folder, .. } => {
                self.output_bytes = output::stored_bytes(folder.path());
                FilesFolder::at(folder.path())
            }
            Content::Files { folder, .. } => folder.clone(),
        };
        self.files_bytes =
            Part::ALL.iter().map(|part| Usage::of_tree(&files.part(*part)).bytes).sum();
    }
}

/// What a node has on disk from finished runs.
struct Listing {
    /// The oldest comes first.
    leftovers: Vec<Leftover>,
    /// What interrupted moves and deletions have left. These paths hold no data that anyone needs.
    garbage: Vec<PathBuf>,
}

/// What the cluster says about some leftovers.
#[derive(Default)]
struct Answers {
    retentions: Vec<(Leftover, RunRetention)>,
    /// Whether the log's format can record an early deletion.
    can_record_deletions: bool,
}

pub struct Sweeper<'a> {
    pub client: &'a Client,
    pub store: Store,
    pub keep_for: Duration,
}

impl Sweeper<'_> {
    /// Deletes what has expired, stale copies of files that have moved on, and the oldest beyond
    /// [`MAX_KEPT`].
    pub async fn sweep(&self) -> anyhow::Result<()> {
        let store = self.store.clone();
        let Listing { leftovers, garbage } = spawn_blocking(move || list(&store, |_| true)).await?;
        for path in garbage {
            remove_tree(&path).await;
        }
        let is_expired =
            |leftover: &Leftover| leftover.since.elapsed().unwrap_or_default() >= self.keep_for;
        let (due, young): (Vec<_>, Vec<_>) = leftovers
            .into_iter()
            .partition(|leftover| is_expired(leftover) || leftover.is_copied());
        for (leftover, retention) in self.ask_cluster(due).await?.retentions {
            if leftover.may_be_deleted(retention)
                && (is_expired(&leftover) || retention.is_superseded)
            {
                self.delete(leftover).await;
            } else if retention.is_needed
                && let Content::Files { folder, .. } = leftover.content
            {
                // Otherwise the files of a workload that was suspended for months would expire the
                // moment the workload is deleted.
                spawn_blocking(move || folder.mark_used()).await?.ok();
            }
        }

        let (files, runs): (Vec<_>, Vec<_>) = young.into_iter().partition(Leftover::has_files);
        for mut surplus in [files, runs] {
            surplus.truncate(surplus.len().saturating_sub(MAX_KEPT));
            let reason = format!("the node keeps the results of {MAX_KEPT} runs at most");
            self.delete_early(self.measure_deletable(surplus).await?, &reason).await?;
        }
        Ok(())
    }

    /// Returns what could be deleted early from the node's disk, in the order in which it should
    /// go: files first, oldest first.
    ///
    /// `local_classes` are the folders of the storage classes that are on that disk too.
    pub async fn deletable(&self, local_classes: Vec<PathBuf>) -> anyhow::Result<Vec<Leftover>> {
        let store = self.store.clone();
        let is_local =
            move |target: &Path| local_classes.iter().any(|class| target.starts_with(class));
        let Listing { leftovers, .. } = spawn_blocking(move || list(&store, is_local)).await?;
        let mut deletable = self.measure_deletable(leftovers).await?;
        deletable.retain(|leftover| leftover.bytes() > 0);
        deletable.sort_by_key(|leftover| (!leftover.is_copied(), leftover.files_bytes == 0));
        Ok(deletable)
    }

    /// Records each deletion in the history, and only then carries it out.
    pub async fn delete_early(&self, leftovers: Vec<Leftover>, reason: &str) -> anyhow::Result<()> {
        for batch in leftovers.chunks(DELETIONS_PER_COMMAND) {
            let report = |leftover: &Leftover| {
                action::Kind::ReportDeletion(ResultsDeleted {
                    run: Some(leftover.key.1),
                    placed_at: leftover.key.0,
                    output: leftover.output_bytes > 0,
                    files: leftover.files_bytes > 0,
                    bytes: leftover.bytes(),
                    reason: reason.to_owned(),
                })
            };
            let reports: Vec<_> =
                batch.iter().filter(|leftover| leftover.bytes() > 0).map(report).collect();
            if !reports.is_empty() {
                self.client.send(&new_command(reports)).await?;
            }
            for leftover in batch {
                self.delete(leftover.clone()).await;
            }
        }
        Ok(())
    }

    async fn measure_deletable(&self, leftovers: Vec<Leftover>) -> anyhow::Result<Vec<Leftover>> {
        let answers = self.ask_cluster(leftovers).await?;
        if !answers.can_record_deletions {
            return Ok(Vec::new());
        }
        let mut deletable = Vec::new();
        for (leftover, retention) in answers.retentions {
            if leftover.may_be_deleted(retention) {
                deletable.push(leftover);
            }
        }
        let measure = move || {
            deletable.iter_mut().for_each(Leftover::measure);
            deletable
        };
        Ok(spawn_blocking(measure).await?)
    }

    async fn ask_cluster(&self, leftovers: Vec<Leftover>) -> anyhow::Result<Answers> {
        let mut answers = Answers::default();
        for batch in leftovers.chunks(RETENTION_RUNS) {
            let placed = |leftover: &Leftover| PlacedRun {
                run: Some(leftover.key.1),
                placed_at: leftover.key.0,
            };
            let question = question::Kind::Retention(GetRetention {
                runs: batch.iter().map(placed).collect(),
            });
            let retention = self.client.ask_all(question).await?.retention.unwrap_or_default();
            answers.can_record_deletions = retention.can_record_deletions;
            answers.retentions.extend(batch.iter().cloned().zip(retention.runs));
        }
        Ok(answers)
    }

    async fn delete(&self, leftover: Leftover) {
        let store = self.store.clone();
        let withdraw = move || match leftover.content {
            Content::Run { folder, .. } => Some(folder.path().to_owned()),
            Content::Files { folder, .. } => store.withdraw(&folder, leftover.key),
        };
        if let Ok(Some(path)) = spawn_blocking(withdraw).await {
            remove_tree(&path).await;
        }
    }
}

/// Lists what finished runs have left. A link to shared storage is followed only if `follows`
/// accepts its target.
fn list(store: &Store, follows: impl Fn(&Path) -> bool) -> Listing {
    let leftover =
        |key, since, content| Leftover { key, since, content, output_bytes: 0, files_bytes: 0 };
    let mut leftovers = Vec::new();
    let mut garbage = Vec::new();
    for (key, folder) in Pods::folders_in(&store.home) {
        if let Some(ended_at) = folder.ended_at() {
            let has_files = FilesFolder::at(folder.path()).part(Part::Work).exists();
            leftovers.push(leftover(key, ended_at, Content::Run { folder, has_files }));
        }
    }
    for entry in fs::read_dir(store.local_root()).into_iter().flatten().flatten() {
        let path = entry.path();
        let folder = match fs::read_link(&path) {
            Ok(target) if follows(&target) => FilesFolder::at(target),
            Ok(_) => continue,
            Err(_) => FilesFolder::at(&path),
        };
        let Some(since) = folder.last_used() else {
            // The link is dead, unless its storage is merely unmounted at the moment.
            if folder.path().parent().is_some_and(Path::exists) {
                fs::remove_file(path).ok();
            }
            continue;
        };
        match path.extension().and_then(|extension| extension.to_str()) {
            Some(DELETED) => garbage.push(path),
            Some(INCOMING) if since.elapsed().unwrap_or_default() >= ABANDONED_AFTER => {
                garbage.push(path)
            }
            Some(INCOMING) => {}
            _ => {
                let key = folder.attempts().unwrap_or_default().last_key();
                leftovers.push(leftover(
                    key,
                    since,
                    Content::Files { is_copied: folder.is_copied(), folder },
                ));
            }
        }
    }
    leftovers.sort_by_key(|leftover| leftover.since);
    Listing { leftovers, garbage }
}
