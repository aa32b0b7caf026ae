//! The node's runs: each has a folder, and a shepherd process that outlives the agent.

mod container;
pub mod enter;
pub mod folder;
pub mod launch;
mod mounts;
mod network;
mod output;
mod process;
mod readiness;
pub mod serve;
pub mod shepherd;
pub mod tree;
pub mod watch;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use folder::{Folder, PASSABLE, create_private};
use launch::Launch;
use tokio::{
    sync::{Notify, oneshot},
    time::sleep,
};

use crate::reconcile::RunKey;

const RUNS: &str = "pods";

/// How long, and for how many runs, the folders of finished runs are kept with their output.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3_600);
const MOST_KEPT: usize = 20_000;
const SWEEP_EVERY: Duration = Duration::from_secs(600);

/// The node's record of its runs: one folder for each.
#[derive(Clone)]
pub struct Pods {
    root: PathBuf,
    _lock: Arc<File>,
}

impl Pods {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let root = std::path::absolute(folder)?.join(RUNS);
        fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
        let lock =
            create_private(&folder.join("lock")).with_context(|| format!("cannot write in {}", folder.display()))?;
        lock.try_lock()
            .with_context(|| format!("another agent uses {}; give each its own folder", folder.display()))?;
        Ok(Self { root, _lock: Arc::new(lock) })
    }

    /// The agent's.
    pub fn home(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    /// So that a pod that has a UID of its own can reach its working directory.
    pub(crate) fn make_passable(&self) -> io::Result<()> {
        [self.home(), &self.root]
            .iter()
            .try_for_each(|path| fs::set_permissions(path, PermissionsExt::from_mode(PASSABLE)))
    }

    pub(crate) fn folder_in(home: &Path, key: RunKey) -> Folder {
        Folder::of(&home.join(RUNS), key)
    }

    pub(crate) fn folder(&self, key: RunKey) -> Folder {
        Folder::of(&self.root, key)
    }

    pub(crate) fn unfinished(&self) -> io::Result<Vec<RunKey>> {
        Ok(Folder::all(&self.root)?.filter(|(_, folder)| folder.ended_at().is_none()).map(|(key, _)| key).collect())
    }

    /// Stops every run, each with its grace period. The next agent reports them as interrupted.
    pub async fn stop_all(&self) -> io::Result<()> {
        let stop = async |key| {
            let (stop, stopped) = oneshot::channel();
            stop.send(()).ok();
            watch::see_through(&self.folder(key), None, stopped, &Notify::new(), &drop).await
        };
        futures_util::future::join_all(self.unfinished()?.into_iter().map(stop)).await;
        Ok(())
    }

    /// Tries again the detachments that failed, and removes the folders of long-finished runs. It never returns.
    pub(crate) async fn keep_tidy(self) {
        loop {
            let root = self.root.clone();
            match tokio::task::spawn_blocking(move || sweep(&root, SystemTime::now())).await {
                Ok(Ok(still_attached)) => {
                    for (launch, folder) in
                        still_attached.iter().filter_map(|folder| Some((folder.launch().ok()?, folder)))
                    {
                        network::detach(folder, &launch).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
                    }
                }
                failed => tracing::warn!("cannot look for old output: {:?}", failed.map(|outcome| outcome.err())),
            }
            sleep(SWEEP_EVERY).await;
        }
    }
}

/// Ends what is left of a run, and gives back all that it held. It may be repeated, and may follow a crash at any point.
pub async fn release(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let removed = match &launch.engine {
        Some(engine) => container::remove(launch, engine).await,
        None => Ok(()),
    };
    if let Some(cgroup) = &launch.cgroup {
        cgroup.destroy().await;
    }
    let detached = network::detach(folder, launch).await;
    fs::remove_dir_all(folder.path().join("home")).ok();
    mounts::unbind_all(launch).context("cannot remove its mount points").and(detached).and(removed)
}

/// Returns the finished runs that are kept, and that still have a network attached.
fn sweep(root: &Path, now: SystemTime) -> io::Result<Vec<Folder>> {
    let mut finished: Vec<_> =
        Folder::all(root)?.filter_map(|(_, folder)| Some((folder.ended_at()?, folder))).collect();
    finished.sort_by_key(|(ended_at, _)| std::cmp::Reverse(*ended_at));
    let young = finished.partition_point(|(ended_at, _)| *ended_at + KEPT_FOR >= now);
    for (_, folder) in finished.drain(young.min(MOST_KEPT)..) {
        fs::remove_dir_all(folder.path())
            .unwrap_or_else(|error| tracing::warn!("cannot remove {}: {error}", folder.path().display()));
    }
    Ok(finished.into_iter().map(|(_, folder)| folder).filter(network::is_attached).collect())
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::PodRun;

    use super::{folder::Exit, *};

    #[test]
    fn old_output_is_swept_but_a_running_pod_is_not() {
        let root = tempfile::tempdir().unwrap();
        let [finished, running] =
            [1, 2].map(|workload_id| Folder::of(root.path(), (1, PodRun { workload_id, index: 0, attempt: 1 })));
        for folder in [&finished, &running] {
            folder.create(&Launch::default()).unwrap();
        }
        finished.record_exit(&Exit::default()).unwrap();
        sweep(root.path(), SystemTime::now()).unwrap();
        assert!(finished.exists());
        sweep(root.path(), SystemTime::now() + 2 * KEPT_FOR).unwrap();
        assert_eq!((finished.exists(), running.exists()), (false, true));
    }
}
