//! The node's runs: each has a folder, and a shepherd process that outlives the agent.

mod console;
mod container;
pub mod door;
pub mod enter;
mod environment;
pub mod folder;
pub mod forker;
pub mod gang;
pub mod hook;
pub mod launch;
mod mounts;
pub mod network;
mod output;
mod ports;
mod process;
mod readiness;
pub mod secrets;
pub mod serve;
pub mod shepherd;
mod starter;
mod storage;
mod tidy;
pub mod tree;
mod upload;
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
    time::timeout,
};

use crate::reconcile::RunKey;

const RUNS: &str = "pods";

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
            .ok()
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

    /// Sweeps from time to time, and at once when `needed` is notified. It never returns.
    pub(crate) async fn keep_tidy(&self, needed: &Notify) {
        loop {
            if let Err(error) = tidy::sweep(&self.root, SystemTime::now()).await {
                tracing::warn!("cannot look for old output: {error}");
            }
            timeout(SWEEP_EVERY, needed.notified()).await.ok();
        }
    }
}

/// Ends what is left of a run, and gives back all that it held. It may be repeated, and may follow a crash at any point.
pub async fn release(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let removed = match &launch.engine {
        Some(engine) if folder.state().may_have_container => container::remove(launch, engine).await,
        _ => Ok(()),
    };
    if let Some(cgroup) = &launch.cgroup {
        cgroup.destroy().await;
    }
    let detached = network::detach(folder, launch).await;
    let unbound = mounts::unbind_all(launch).context("cannot remove its mount points");
    for own in ["home", starter::FOLDER, storage::SCRATCH] {
        tidy::remove_tree(&folder.path().join(own)).await;
    }
    unbound.and(detached).and(removed)
}
