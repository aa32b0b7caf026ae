//! The node's runs: each has a folder, and a shim process that outlives the agent.

mod console;
mod container;
pub mod enter;
mod environment;
pub mod exec_socket;
pub mod firewall;
pub mod folder;
pub mod gang;
pub mod hook;
mod host_view;
pub mod host_volumes;
pub mod launch;
mod listeners;
mod mounts;
pub mod network;
pub mod output;
mod ports;
mod process;
mod readiness;
pub mod secrets;
pub mod serve;
pub mod shim;
mod starter;
pub mod storage;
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
};

use anyhow::Context;
use folder::{Folder, PASSABLE, create_private};
use launch::Launch;
pub use tidy::remove_tree;
use tokio::sync::{Notify, oneshot};

use crate::reconcile::RunKey;

const RUNS: &str = "pods";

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
        let lock = create_private(&folder.join("lock"))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        lock.try_lock().ok().with_context(|| {
            format!("another agent uses {}; give each its own folder", folder.display())
        })?;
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

    /// The folder of all runs, by the path that the kernel knows it by.
    pub(crate) fn runs_in(home: &Path) -> PathBuf {
        fs::canonicalize(home).unwrap_or_else(|_| home.to_owned()).join(RUNS)
    }

    pub(crate) fn folders_in(home: &Path) -> impl Iterator<Item = (RunKey, Folder)> + use<> {
        Folder::all(&home.join(RUNS)).into_iter().flatten()
    }

    pub(crate) fn folder_in(home: &Path, key: RunKey) -> Folder {
        Folder::of(&home.join(RUNS), key)
    }

    pub(crate) fn folder(&self, key: RunKey) -> Folder {
        Folder::of(&self.root, key)
    }

    pub(crate) fn unfinished(&self) -> io::Result<Vec<RunKey>> {
        Ok(Folder::all(&self.root)?
            .filter(|(_, folder)| folder.ended_at().is_none())
            .map(|(key, _)| key)
            .collect())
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

    /// Tries again to detach the networks of finished runs for which that failed.
    pub(crate) async fn retry_detachments(&self) {
        let folders = Self::folders_in(self.home()).map(|(_, folder)| folder);
        let attached =
            folders.filter(|folder| network::is_attached(folder) && folder.ended_at().is_some());
        for folder in
            tokio::task::spawn_blocking(|| attached.collect::<Vec<_>>()).await.unwrap_or_default()
        {
            let launch = folder.launch().unwrap_or_default();
            network::detach(&folder, &launch)
                .await
                .unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }
}

/// Gives back what a run held, as far as that can be known without its folder.
pub async fn release_unrecorded(launch: &Launch) -> anyhow::Result<()> {
    let removed = match &launch.engine {
        Some(engine) => container::remove(launch, engine).await,
        None => Ok(()),
    };
    if let Some(cgroup) = &launch.cgroup {
        cgroup.destroy().await;
    }
    let unguarded =
        if firewall::is_available() { firewall::on_node::remove(launch).await } else { Ok(()) };
    mounts::unbind_all(launch).context("cannot remove its mount points").and(unguarded).and(removed)
}

/// Ends what is left of a run, and gives back all that it held. It may be repeated, and may follow a crash at any point.
pub async fn release(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let removed = match &launch.engine {
        Some(engine) if folder.state().may_have_container => {
            container::remove(launch, engine).await
        }
        _ => Ok(()),
    };
    if let Some(cgroup) = &launch.cgroup {
        cgroup.destroy().await;
    }
    let unguarded = if firewall::on_node::is_needed(launch) {
        firewall::on_node::remove(launch).await
    } else {
        Ok(())
    };
    let detached = network::detach(folder, launch).await;
    let unbound = mounts::unbind_all(launch).context("cannot remove its mount points");
    for own in ["home", starter::FOLDER, storage::SCRATCH] {
        tidy::remove_tree(&folder.path().join(own)).await;
    }
    unbound.and(detached).and(unguarded).and(removed)
}
