//! Keeping the node's disk from staying full.
//!
//! When the disk runs short, the guard looks for a pod that is filling it: one whose recently written files account for
//! much of the room that has lately gone. If that pod takes more than all the finished results together, their owners
//! lose nothing for its sake. It is left to run until the disk is full, and is then killed, and the files that it wrote
//! last are deleted. Otherwise the oldest finished results are deleted, each with an event that says so.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    process::Stdio,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use allot_bus_schemas::{EndCause, PodEnd, codes};
use allot_client::Client;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{task::spawn_blocking, time::sleep};

use super::{Node, Run, interrupted};
use crate::{
    files::{
        retention::Leftover,
        uploads,
        usage::{RECENT, Usage},
        worker::{self, Job, Task},
    },
    lock,
    machine::disk::Space,
    pods::{storage::SCRATCH, tree::Table},
    reconcile::RunKey,
};

/// Reading a disk's free space is one system call.
const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Measuring folders is slow, so a disk that is short but not yet full is examined only this often.
const EXAMINE_EVERY: Duration = Duration::from_secs(30);

/// A pod is blamed if it wrote at least one part in so many of what was lately written. Several may be at it together.
const BLAME_DIVISOR: u64 = 4;

/// A pod that fails this soon after another was blamed for a full disk is taken to have failed because of that.
const BLAME_LASTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct DiskHistory {
    /// The free space at each recent check, oldest first.
    free_bytes: VecDeque<(Instant, u64)>,
    last_blamed_at: Option<Instant>,
}

impl DiskHistory {
    fn record(&mut self, space: Space) {
        while self.free_bytes.front().is_some_and(|(time, _)| time.elapsed() > RECENT) {
            self.free_bytes.pop_front();
        }
        self.free_bytes.push_back((Instant::now(), space.free_bytes));
    }

    fn lately_consumed_bytes(&self, now: Space) -> u64 {
        let most_free = self.free_bytes.iter().map(|(_, bytes)| *bytes).max().unwrap_or(0);
        most_free.saturating_sub(now.free_bytes)
    }
}

struct Filler {
    key: RunKey,
    run: Arc<Run>,
    usage: Usage,
}

impl Node {
    /// Never returns.
    pub(super) async fn guard_disk(&self, client: &Client) {
        let mut was_short = false;
        let mut examined_at: Option<Instant> = None;
        let mut examination_took = Duration::ZERO;
        loop {
            sleep(CHECK_EVERY).await;
            let Some(space) = Space::of(&self.identity.folder) else { continue };
            lock(&self.disk_history).record(space);
            if std::mem::replace(&mut was_short, space.is_short()) != space.is_short() {
                self.publish();
                examined_at = None;
            }
            let pause = if space.is_full() { examination_took } else { EXAMINE_EVERY };
            if space.is_short() && examined_at.is_none_or(|time| time.elapsed() >= pause) {
                let began = Instant::now();
                self.relieve_disk(client).await;
                examination_took = began.elapsed();
                examined_at = Some(Instant::now());
            }
        }
    }

    async fn relieve_disk(&self, client: &Client) {
        self.uploads.forget_unused(uploads::KEPT_AT_LEAST);
        let sweeper = self.sweeper(client);
        let filler = self.find_filler().await;
        // Without the cluster nothing may be deleted early, but a pod can still be stopped.
        let deletable = sweeper
            .deletable(self.storage_classes.on_disk_of(&self.identity.folder))
            .await
            .unwrap_or_default();
        let deletable_bytes: u64 = deletable.iter().map(Leftover::bytes).sum();
        let Some(space) = Space::of(&self.identity.folder).filter(|space| space.is_short()) else {
            return;
        };

        let would_help = deletable_bytes > space.lacking_bytes();
        if would_help && filler.as_ref().is_none_or(|filler| filler.usage.bytes < deletable_bytes) {
            let mut freed_bytes = 0;
            let is_needed = |leftover: &Leftover| {
                let is_needed = freed_bytes <= space.lacking_bytes() + space.full_below_bytes();
                freed_bytes += leftover.bytes();
                is_needed
            };
            let chosen = deletable.into_iter().take_while(is_needed).collect();
            if let Err(error) = sweeper.delete_early(chosen, "its disk was nearly full").await {
                tracing::warn!("cannot make room on the disk: {error:#}");
            }
        } else if let Some(filler) = filler.filter(|_| space.is_full()) {
            self.blame(&filler.run);
            for process in filler.run.processes(&mut Table::read(&mut HashSet::new())) {
                kill(process.pid, Signal::SIGKILL).ok();
            }
        }
    }

    fn blame(&self, run: &Run) {
        run.has_filled_disk.store(true, Ordering::Relaxed);
        lock(&self.disk_history).last_blamed_at = Some(Instant::now());
    }

    /// Decides what a failure on a full disk means: the pod either filled the disk, or is another pod's victim.
    pub(super) async fn judge_disk_failure(&self, key: RunKey, run: &Run, end: PodEnd) -> PodEnd {
        let has_failed = end.cause() == EndCause::Exited && !end.is_success();
        let is_blamed = || run.has_filled_disk.load(Ordering::Relaxed);
        if !has_failed || !(end.code == codes::DISK_FULL || is_blamed()) {
            return end;
        }
        let mut is_victim = lock(&self.disk_history)
            .last_blamed_at
            .is_some_and(|time| time.elapsed() < BLAME_LASTS);
        match self.find_filler().await {
            Some(filler) if filler.key == key => self.blame(run),
            Some(_) => is_victim = true,
            None => {}
        }
        let end = if is_blamed() {
            let message = match self.trim_files(run).await {
                Some(deleted) => {
                    format!("it filled its node's disk; to make room, the node deleted {deleted}")
                }
                None => "it filled its node's disk".to_owned(),
            };
            PodEnd { code: codes::DISK_FULL.into(), message, ..end }
        } else if is_victim {
            interrupted(end, "another pod filled the node's disk".into())
        } else {
            end
        };
        run.folder.revise_end(&end);
        end
    }

    /// Returns what it has deleted, in words.
    async fn trim_files(&self, run: &Run) -> Option<String> {
        let folder = run.launch.files_folder(&run.folder);
        let trim = async {
            worker::finish(Job::new(folder.path(), Task::Trim).spawn(Stdio::null())?).await
        };
        match trim.await {
            Ok(deleted) if deleted.is_empty() => None,
            Ok(deleted) => Some(deleted),
            Err(error) => Some(format!("some of its newest files, and then failed: {error:#}")),
        }
    }

    async fn find_filler(&self) -> Option<Filler> {
        let home = self.identity.folder.clone();
        let space = Space::of(&home).filter(|space| space.is_short())?;
        let mut local_roots = self.storage_classes.on_disk_of(&home);
        local_roots.push(home.clone());
        let runs = lock(&self.runs).clone();
        let measure = move || {
            let device = fs::metadata(&home).ok()?.dev();
            let mut table = Table::read(&mut HashSet::new());
            let measured = runs.into_iter().map(|(key, run)| {
                let usage = measure(&run, device, &local_roots, &mut table);
                Filler { key, run, usage }
            });
            measured.max_by_key(|filler| filler.usage.recent_bytes)
        };
        let filler = spawn_blocking(measure).await.ok()??;
        let consumed_bytes = lock(&self.disk_history).lately_consumed_bytes(space);
        let is_to_blame = filler.usage.recent_bytes
            >= space.full_below_bytes().max(consumed_bytes / BLAME_DIVISOR);
        if is_to_blame { Some(filler) } else { None }
    }
}

/// What a run takes of the disk with this device number: its folders, and whatever else it has open for writing.
fn measure(run: &Run, device: u64, local_roots: &[impl AsRef<Path>], table: &mut Table) -> Usage {
    let files = run.launch.files_folder(&run.folder).path().to_owned();
    let mut folders = vec![run.folder.path().join(SCRATCH), run.folder.path().join("home")];
    // Looking at storage on another disk could hang.
    if local_roots.iter().any(|root| files.starts_with(root)) {
        folders.push(files);
    }
    let layer = run.folder.state().container_layer;
    if fs::metadata(&layer).is_ok_and(|metadata| metadata.dev() == device) {
        folders.push(layer.into());
    }
    let in_folders: Usage = folders.iter().map(|folder| Usage::of_tree(folder)).sum();
    let open_files: BTreeMap<_, _> = run
        .processes(table)
        .iter()
        .flat_map(|process| files_being_written(process.pid, device))
        .collect();
    // An open file may also be in one of the folders, so the two are not added up.
    let open: Usage = open_files.into_values().sum();
    if open.recent_bytes > in_folders.recent_bytes { open } else { in_folders }
}

/// By inode number.
fn files_being_written(process: Pid, device: u64) -> impl Iterator<Item = (u64, Usage)> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    descriptors.filter_map(move |descriptor| {
        // The mode of the link itself says how the file was opened.
        let is_for_writing = descriptor.metadata().ok()?.permissions().mode() & 0o200 != 0;
        if !is_for_writing {
            return None;
        }
        let file = fs::metadata(descriptor.path())
            .ok()
            .filter(|file| file.is_file() && file.dev() == device)?;
        Some((file.ino(), Usage::of_file(&file)))
    })
}
