//! Takes one run (one attempt of a pod) from its start to its end, and decides whose fault that end
//! was.
//!
//! A run's folder is created before anything else, and its shim (the process that supervises the
//! pod) records there what happens. A run that already has a folder is therefore never started
//! again, but followed from its record. An end that is the node's fault is reported as an
//! interruption, which requeues the pod.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use allot_bus_schemas::{Assignment, EndCause, Enforcement, Gang, PodEnd, codes};
use tokio::{
    sync::{Notify, oneshot},
    task::spawn_blocking,
    time::sleep,
};

use super::{Node, PodFault, Run, Supplies, strays};
use crate::{
    Pods,
    files::FilesFolder,
    lock,
    pods::{
        self,
        folder::{Exit, Folder, PASSABLE},
        gang::overlay,
        hook,
        launch::Launch,
        network,
        watch::{Progress, Shim},
    },
    reconcile::RunKey,
};

/// A pod that is still there this long after its grace period counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

/// How often a live run is checked for still having its folder.
const RECORDS_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// How often an update of a run's peers checks whether the run has started.
const START_POLL_INTERVAL: Duration = Duration::from_millis(200);

impl Node {
    pub(super) fn should_start(&self, key: RunKey, assignment: &Assignment) -> bool {
        !assignment.stop && !assignment.started && !self.folder(key).exists()
    }

    /// Starts a run unless it has a record already, and follows it until it has ended. A run that
    /// was adopted from an earlier agent has no assignment. The last call of `on_progress` is
    /// always for the end.
    pub(crate) async fn run(
        &self,
        key: RunKey,
        assignment: Option<Assignment>,
        supplies: anyhow::Result<Supplies>,
        stop: oneshot::Receiver<()>,
        on_progress: impl Fn(Progress),
    ) {
        let folder = self.folder(key);
        let mut gpu_uuids = assignment.as_ref().map_or(Vec::new(), gpu_uuids_of);
        let shim = match assignment {
            Some(assignment) if self.should_start(key, &assignment) => {
                self.start(key, assignment, supplies).await.map(Some)
            }
            _ => Ok(None),
        };
        let run = lock(&self.runs).get(&key).cloned();
        let mut end = match shim {
            Ok(shim) => self.await_end(&folder, run.as_deref(), shim, stop, &on_progress).await,
            Err(error) => record_failed_start(&folder, run.as_deref(), &error).await,
        };
        if let Some(run) = &run {
            end = self.stop_if_unrecorded(run, end).await;
            end = self.attribute_disk_failure(key, run, end).await;
            gpu_uuids = gpu_uuids_of(&run.launch.assignment);
        }
        mark_files_used(&folder, run.as_deref());
        self.arbiter.remove_run(key);
        end = attribute_swap_failure(&folder, end);
        end = self.attribute_gpu_fault(&gpu_uuids, end).await;

        lock(&self.runs).remove(&key);
        self.counters.forget(key);
        // The inventory is published first, so that the cluster hears of a fault before the end.
        self.publish_inventory();
        on_progress(Progress::Ended(end));
    }

    async fn start(
        &self,
        key: RunKey,
        assignment: Assignment,
        supplies: anyhow::Result<Supplies>,
    ) -> anyhow::Result<Shim> {
        let Supplies { secrets, files, upload } = supplies?;
        let folder = self.folder(key);
        let mut launch = self.plan(key, assignment)?;
        if let Some(archive) = upload {
            launch.upload_archive = archive.to_string_lossy().into_owned();
        }
        if let Some(files) = files {
            launch.files = files.folder.path().to_string_lossy().into_owned();
            launch.fresh_start = files.fresh_start;
            if launch.switch_user {
                let mode = fs::Permissions::from_mode(PASSABLE);
                spawn_blocking(move || fs::set_permissions(files.folder.path(), mode)).await??;
            }
        }

        // The record is written before anything else is created, so that whatever is created can be
        // found again after a crash.
        let folder_lock = folder.create(&launch)?;
        let run = Run::new(launch.clone(), folder.clone());
        lock(&self.runs).insert(key, run.clone());
        if let Some(cgroup) = &launch.cgroup {
            cgroup.create()?;
        }
        if run.has_fraction() && self.has_real_gpus() {
            let mut enforcement = self.prepare_fraction(&launch).await;
            let is_hooked = hook::install(&folder, &launch)?;
            if is_hooked && enforcement == Enforcement::Watched {
                enforcement = Enforcement::Cooperative;
            }
            launch.set_enforcement(enforcement);
            self.arbiter.add_run(key, &run)?;
            folder.record_launch(&launch)?;
        }
        Ok(pods::watch::spawn(&self.forker, &folder, folder_lock, &secrets).await?)
    }

    async fn await_end(
        &self,
        folder: &Folder,
        run: Option<&Run>,
        shim: Option<Shim>,
        stop: oneshot::Receiver<()>,
        on_progress: &impl Fn(Progress),
    ) -> PodEnd {
        let (stop_shim, shim_stop) = oneshot::channel();
        let never_notified = Notify::new();
        let changed = run.map_or(&never_notified, |run| &run.record_changed);
        tokio::select! {
            end = pods::watch::watch_until_end(folder, shim, shim_stop, changed, on_progress) => {
                end
            }
            end = self.forward_stop(run, stop, stop_shim) => end,
            () = await_lost_records(folder) => Exit::interrupted(true).end,
        }
    }

    /// Passes a request to stop on to the shim, and marks the run as stuck if it outlasts its grace
    /// period by too long. This never returns; it is dropped when the run ends.
    async fn forward_stop<T>(
        &self,
        run: Option<&Run>,
        stop: oneshot::Receiver<()>,
        stop_shim: oneshot::Sender<()>,
    ) -> T {
        if stop.await.is_ok()
            && stop_shim.send(()).is_ok()
            && let Some(run) = run
        {
            sleep(grace_period(run) + STUCK_AFTER).await;
            run.is_stuck.store(true, Ordering::Relaxed);
            self.publish_inventory();
        }
        std::future::pending().await
    }

    /// Stops a run whose folder was removed, because it cannot be followed any further. Its GPUs
    /// stay taken until it has stopped.
    async fn stop_if_unrecorded(&self, run: &Run, end: PodEnd) -> PodEnd {
        if run.folder.has_records() {
            return end;
        }
        let path = run.folder.path();
        let name = path.file_name().unwrap_or_default();
        let records = Pods::runs_in(&self.identity.folder).join(name);
        strays::stop(&records, std::slice::from_ref(&run.launch), grace_period(run)).await;
        let end = interrupted(end, format!("its folder {} was removed", path.display()));
        run.folder.record_exit(&Exit { started: true, end: end.clone() }).ok();
        end
    }

    /// Turns a failure into an interruption if one of the run's GPUs has a fault. The GPUs are
    /// polled afresh, because a program usually dies of a fault before the next regular poll.
    async fn attribute_gpu_fault(&self, gpu_uuids: &[String], end: PodEnd) -> PodEnd {
        if !has_failed(&end) || gpu_uuids.is_empty() {
            return end;
        }
        self.poll_gpus().await;
        let gpus = lock(&self.gpus);
        match gpu_uuids.iter().find_map(|uuid| gpus.fault_of(uuid)) {
            Some(fault) => interrupted(end, format!("its GPU failed: {fault}")),
            None => end,
        }
    }

    /// Waits until a run has started, and then tells it which nodes its gang is on. The wait ends
    /// early if `is_over` says that the run has ended or is stopping.
    pub(crate) async fn update_peers(&self, key: RunKey, gang: Gang, is_over: impl Fn() -> bool) {
        let run = loop {
            if let Some(run) = self.started_run(key) {
                break run;
            }
            if is_over() {
                return;
            }
            sleep(START_POLL_INTERVAL).await;
        };
        let _updating = run.peer_update.lock().await;
        let Some(namespace) = network::namespace(&run.launch) else { return };
        if let Err(error) = overlay::introduce(&gang, key.1.index, &namespace).await {
            tracing::warn!("{} cannot be told of its peers: {error:#}", run.launch.pod_name());
        }
    }

    fn started_run(&self, key: RunKey) -> Option<Arc<Run>> {
        lock(&self.runs).get(&key).filter(|run| run.folder.state().started).cloned()
    }
}

fn gpu_uuids_of(assignment: &Assignment) -> Vec<String> {
    assignment.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()
}

fn grace_period(run: &Run) -> Duration {
    Duration::from_secs(run.launch.assignment.grace_seconds.into())
}

async fn await_lost_records(folder: &Folder) {
    loop {
        sleep(RECORDS_CHECK_INTERVAL).await;
        if !folder.has_records() {
            return;
        }
    }
}

/// Restarts the retention period of a run's files, which counts from the end of their last run.
/// The work is left to another thread, because shared storage can hang.
fn mark_files_used(folder: &Folder, run: Option<&Run>) {
    let files = match run {
        Some(run) => run.launch.files.clone(),
        // A run without a readable record has no files that could be found.
        None => folder.launch().unwrap_or_default().files,
    };
    if !files.is_empty() {
        spawn_blocking(move || FilesFolder::at(files).mark_used());
    }
}

/// Turns the end into an interruption if the run was killed because swapping its GPU memory failed.
fn attribute_swap_failure(folder: &Folder, end: PodEnd) -> PodEnd {
    match folder.last_kill() {
        Some((reason, _)) if reason.code == codes::SWAP_FAILED && !end.is_success() => {
            interrupted(end, reason.message)
        }
        _ => end,
    }
}

/// Whether the pod's program ended by itself, without success.
pub(super) fn has_failed(end: &PodEnd) -> bool {
    end.cause() == EndCause::Exited && !end.is_success()
}

/// Rewrites an end to say that it was not the pod's fault, so that the pod is requeued.
pub(super) fn interrupted(end: PodEnd, message: String) -> PodEnd {
    PodEnd { cause: EndCause::Interrupted.into(), message, code: String::new(), ..end }
}

/// Releases what a failed start has created, and records the end. Failures here are ignored,
/// because the end is reported to the cluster in any case.
async fn record_failed_start(folder: &Folder, run: Option<&Run>, error: &anyhow::Error) -> PodEnd {
    let exit =
        if error.is::<PodFault>() { Exit::not_started(error) } else { Exit::failed_on_node(error) };
    if let Some(run) = run {
        pods::release(folder, &run.launch).await.ok();
    } else {
        folder.create(&Launch::default()).ok();
    }
    folder.record_exit(&exit).ok();
    exit.end
}
