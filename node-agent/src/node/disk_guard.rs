//! Keeps the node's disk from staying full.
//!
//! When the disk runs short, the guard looks for a pod that is filling it: one whose recently
//! written files account for much of the space that was recently used up. If that pod takes more
//! space than the results (the output and files) of all finished pods together, those results are
//! kept. The pod is left to run until the disk is full, and is then killed, and the files that it
//! wrote last are deleted. Otherwise the oldest finished results are deleted, each with an event
//! that says so.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use allot_bus_schemas::{PodEnd, codes};
use allot_client::Client;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{task::spawn_blocking, time::sleep};

use super::{
    Node, Run,
    lifecycle::{has_failed, interrupted},
};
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

/// Free space is checked this often, because that takes only one system call.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Measuring folders is slow, so a disk that is short but not yet full is examined only this often.
const EXAMINE_INTERVAL: Duration = Duration::from_secs(30);

/// A pod is blamed if it wrote at least the recently used-up space divided by this number.
/// That is well under the whole, because several pods may be filling the disk together.
const BLAME_DIVISOR: u64 = 4;

/// A pod that fails because of a full disk this soon after another was blamed counts as that pod's
/// victim.
const VICTIM_WINDOW: Duration = Duration::from_secs(60);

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

    fn recently_consumed_bytes(&self, current: Space) -> u64 {
        let max_free_bytes = self.free_bytes.iter().map(|(_, bytes)| *bytes).max().unwrap_or(0);
        max_free_bytes.saturating_sub(current.free_bytes)
    }
}

/// The run (one attempt of a pod) that is filling the disk.
struct Culprit {
    key: RunKey,
    run: Arc<Run>,
    usage: Usage,
}

impl Node {
    /// Runs for as long as the agent does.
    pub(super) async fn guard_disk(&self, client: &Client) {
        let mut was_short = false;
        let mut examined_at: Option<Instant> = None;
        let mut examination_took = Duration::ZERO;
        loop {
            sleep(CHECK_INTERVAL).await;
            let Some(space) = Space::of(&self.identity.folder) else { continue };
            lock(&self.disk_history).record(space);
            if space.is_short() != was_short {
                was_short = space.is_short();
                self.publish_inventory();
                examined_at = None;
            }
            // A full disk is examined sooner, but the pause lasts as long as the last examination
            // did, so that examining takes at most half of the time.
            let pause = if space.is_full() { examination_took } else { EXAMINE_INTERVAL };
            if space.is_short() && examined_at.is_none_or(|time| time.elapsed() >= pause) {
                let began_at = Instant::now();
                self.free_disk_space(client).await;
                examination_took = began_at.elapsed();
                examined_at = Some(Instant::now());
            }
        }
    }

    /// Returns the state of the agent's disk, if it is short of space.
    fn space_if_short(&self) -> Option<Space> {
        Space::of(&self.identity.folder).filter(|space| space.is_short())
    }

    async fn free_disk_space(&self, client: &Client) {
        self.uploads.forget_unused(uploads::KEPT_AT_LEAST);
        let sweeper = self.sweeper(client);
        let culprit = self.find_culprit().await;
        // If the cluster does not answer, nothing may be deleted early, but a pod can be stopped.
        let local_classes = self.storage_classes.on_disk_of(&self.identity.folder);
        let deletable = sweeper.deletable(local_classes).await.unwrap_or_default();
        let deletable_bytes: u64 = deletable.iter().map(Leftover::bytes).sum();
        let Some(space) = self.space_if_short() else { return };

        let deleting_helps = deletable_bytes > space.lacking_bytes();
        let culprit_takes_more =
            culprit.as_ref().is_some_and(|culprit| culprit.usage.bytes >= deletable_bytes);
        if deleting_helps && !culprit_takes_more {
            let chosen =
                take_more_than(space.lacking_bytes() + space.full_below_bytes(), deletable);
            if let Err(error) = sweeper.delete_early(chosen, "its disk was nearly full").await {
                tracing::warn!("cannot make room on the disk: {error:#}");
            }
        } else if space.is_full()
            && let Some(culprit) = culprit
        {
            self.blame(&culprit.run);
            for process in culprit.run.processes(&mut Table::read(&mut HashSet::new())) {
                kill(process.pid, Signal::SIGKILL).ok();
            }
        }
    }

    fn blame(&self, run: &Run) {
        run.has_filled_disk.store(true, Ordering::Relaxed);
        lock(&self.disk_history).last_blamed_at = Some(Instant::now());
    }

    /// Decides whether a pod that failed on a full disk filled it, or is another pod's victim.
    pub(super) async fn attribute_disk_failure(
        &self,
        key: RunKey,
        run: &Run,
        end: PodEnd,
    ) -> PodEnd {
        let is_blamed = || run.has_filled_disk.load(Ordering::Relaxed);
        let is_about_disk = end.code == codes::DISK_FULL || is_blamed();
        if !has_failed(&end) || !is_about_disk {
            return end;
        }
        let last_blamed_at = lock(&self.disk_history).last_blamed_at;
        let mut is_victim = last_blamed_at.is_some_and(|time| time.elapsed() < VICTIM_WINDOW);
        match self.find_culprit().await {
            Some(culprit) if culprit.key == key => self.blame(run),
            Some(_) => is_victim = true,
            None => {}
        }
        let end = if is_blamed() {
            let message = match trim_files(run).await {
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

    async fn find_culprit(&self) -> Option<Culprit> {
        let space = self.space_if_short()?;
        let home = self.identity.folder.clone();
        let mut local_roots = self.storage_classes.on_disk_of(&home);
        local_roots.push(home.clone());
        let runs = lock(&self.runs).clone();
        let find_heaviest_writer = move || {
            let device = fs::metadata(&home).ok()?.dev();
            let mut table = Table::read(&mut HashSet::new());
            let suspects = runs.into_iter().map(|(key, run)| {
                let usage = measure(&run, device, &local_roots, &mut table);
                Culprit { key, run, usage }
            });
            suspects.max_by_key(|suspect| suspect.usage.recent_bytes)
        };
        let suspect = spawn_blocking(find_heaviest_writer).await.ok()??;
        let consumed_bytes = lock(&self.disk_history).recently_consumed_bytes(space);
        let threshold_bytes = space.full_below_bytes().max(consumed_bytes / BLAME_DIVISOR);
        if suspect.usage.recent_bytes >= threshold_bytes { Some(suspect) } else { None }
    }
}

/// Takes leftovers from the front until they add up to more than `target_bytes`.
fn take_more_than(target_bytes: u64, leftovers: Vec<Leftover>) -> Vec<Leftover> {
    let mut chosen = Vec::new();
    let mut chosen_bytes = 0;
    for leftover in leftovers {
        if chosen_bytes > target_bytes {
            break;
        }
        chosen_bytes += leftover.bytes();
        chosen.push(leftover);
    }
    chosen
}

/// Deletes the files that a run wrote last, and describes what was deleted, if anything.
async fn trim_files(run: &Run) -> Option<String> {
    let folder = run.launch.files_folder(&run.folder);
    let trim =
        async { worker::finish(Job::new(folder.path(), Task::Trim).spawn(Stdio::null())?).await };
    match trim.await {
        Ok(deleted) if deleted.is_empty() => None,
        Ok(deleted) => Some(deleted),
        Err(error) => Some(format!("some of its newest files, and then failed: {error:#}")),
    }
}

/// Measures what a run takes of the disk with this device number, both in its folders and in
/// whatever else it has open for writing.
fn measure(run: &Run, device: u64, local_roots: &[PathBuf], table: &mut Table) -> Usage {
    let files = run.launch.files_folder(&run.folder).path().to_owned();
    let mut folders = vec![run.folder.path().join(SCRATCH), run.folder.path().join("home")];
    // Files on another disk are left out, also because reading that storage could hang.
    if local_roots.iter().any(|root| files.starts_with(root)) {
        folders.push(files);
    }
    let layer = run.folder.state().container_layer;
    if fs::metadata(&layer).is_ok_and(|metadata| metadata.dev() == device) {
        folders.push(layer.into());
    }
    let in_folders: Usage = folders.iter().map(|folder| Usage::of_tree(folder)).sum();

    let mut open_files = BTreeMap::new();
    for process in run.processes(table) {
        open_files.extend(files_being_written(process.pid, device));
    }
    // An open file may also be in one of the folders, so the two are not added up.
    let in_open_files: Usage = open_files.into_values().sum();
    if in_open_files.recent_bytes > in_folders.recent_bytes { in_open_files } else { in_folders }
}

/// Returns the usage of each file on this device that a process has open for writing, by inode.
fn files_being_written(process: Pid, device: u64) -> BTreeMap<u64, Usage> {
    let mut files = BTreeMap::new();
    let Ok(descriptors) = fs::read_dir(format!("/proc/{process}/fd")) else { return files };
    for descriptor in descriptors.flatten() {
        let link = descriptor.path();
        if is_open_for_writing(&link)
            && let Ok(file) = fs::metadata(&link)
            && file.is_file()
            && file.dev() == device
        {
            files.insert(file.ino(), Usage::of_file(&file));
        }
    }
    files
}

/// The mode of a link in `/proc/PID/fd` says how the file was opened.
fn is_open_for_writing(link: &Path) -> bool {
    fs::symlink_metadata(link).is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
}
