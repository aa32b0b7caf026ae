//! Running pods on this node.
//!
//! A *run* is one attempt of one pod. The agent decides everything about a run in a [`Launch`],
//! stores that in the run's [`folder`], and starts a [`shim`] process. The shim runs the pod as a
//! container or as host processes, and outlives the agent. The agent follows the shim with
//! [`watch`]. When the pod ends, [`release`] frees what it held. Everything that needs freeing is
//! recorded in the folder before it is created, so the agent can also free it after any crash.

mod console;
mod container;
pub mod enter;
mod environment;
pub mod exec_socket;
pub mod firewall;
pub mod folder;
pub mod forker;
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

use anyhow::{Context, ensure};
use folder::{Folder, PASSABLE, create_private};
use launch::Launch;
pub use tidy::remove_tree;
use tokio::sync::{Notify, oneshot};

use crate::reconcile::RunKey;

/// The subfolder of the agent's folder that holds the runs' folders.
const RUNS: &str = "pods";

/// The node's record of its runs: one folder for each.
#[derive(Clone)]
pub struct Pods {
    root: PathBuf,
    /// Keeps a second agent from using the same folder.
    _lock: Arc<File>,
}

impl Pods {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let root = std::path::absolute(folder)?.join(RUNS);
        fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
        let lock = create_private(&folder.join("lock"))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        ensure!(
            lock.try_lock().is_ok(),
            "another agent uses {}; give each its own folder",
            folder.display()
        );
        Ok(Self { root, _lock: Arc::new(lock) })
    }

    /// Returns the agent's folder.
    pub fn home(&self) -> &Path {
        self.root.parent().unwrap_or(&self.root)
    }

    /// Lets a pod that has its own UID pass through to its working directory.
    pub(crate) fn make_passable(&self) -> io::Result<()> {
        for path in [self.home(), &self.root] {
            fs::set_permissions(path, PermissionsExt::from_mode(PASSABLE))?;
        }
        Ok(())
    }

    /// Returns the folder of all runs with links resolved, which is how `/proc` shows it.
    pub(crate) fn runs_in(home: &Path) -> PathBuf {
        fs::canonicalize(home).unwrap_or_else(|_| home.to_owned()).join(RUNS)
    }

    /// Lists the runs in an agent's folder. A folder that cannot be read has none.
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
        let stop_run = async |key| {
            let (stop, stop_requested) = oneshot::channel();
            stop.send(()).ok();
            let folder = self.folder(key);
            watch::watch_until_end(&folder, None, stop_requested, &Notify::new(), &|_| {}).await
        };
        futures_util::future::join_all(self.unfinished()?.into_iter().map(stop_run)).await;
        Ok(())
    }

    /// Retries detaching the networks that are still attached to finished runs.
    pub(crate) async fn retry_detachments(&self) {
        let folders = Self::folders_in(self.home()).map(|(_, folder)| folder);
        let still_attached =
            folders.filter(|folder| network::is_attached(folder) && folder.ended_at().is_some());
        let listing = tokio::task::spawn_blocking(|| still_attached.collect::<Vec<_>>());
        let Ok(still_attached) = listing.await else { return };
        for folder in still_attached {
            // Without its launch, nothing says how to detach a run's networks.
            let Ok(launch) = folder.launch() else { continue };
            if let Err(error) = network::detach(&folder, &launch).await {
                tracing::warn!("{error:#}");
            }
        }
    }
}

/// Frees what a run held, as far as that can be known without its folder.
pub async fn release_unrecorded(launch: &Launch) -> anyhow::Result<()> {
    let container_removed = match &launch.engine {
        Some(engine) => container::remove(launch, engine).await,
        None => Ok(()),
    };
    if let Some(cgroup) = &launch.cgroup {
        cgroup.destroy().await;
    }
    let firewall_removed =
        if firewall::is_available() { firewall::on_node::remove(launch).await } else { Ok(()) };
    let unmounted = mounts::unbind_all(launch).context("cannot remove its mount points");
    unmounted.and(firewall_removed).and(container_removed)
}

/// Kills what is left of a run, and frees all that it held.
///
/// It may be repeated, and may follow a crash at any point. Every step is tried even if an earlier
/// one has failed.
pub async fn release(folder: &Folder, launch: &Launch) -> anyhow::Result<()> {
    let container_removed = match &launch.engine {
        Some(engine) if folder.state().may_have_container => {
            container::remove(launch, engine).await
        }
        _ => Ok(()),
    };
    if let Some(cgroup) = &launch.cgroup {
        cgroup.destroy().await;
    }
    let firewall_removed = if firewall::on_node::is_needed(launch) {
        firewall::on_node::remove(launch).await
    } else {
        Ok(())
    };
    let detached = network::detach(folder, launch).await;
    let unmounted = mounts::unbind_all(launch).context("cannot remove its mount points");
    for subfolder in ["home", starter::FOLDER, storage::SCRATCH] {
        remove_tree(&folder.path().join(subfolder)).await;
    }
    unmounted.and(detached).and(firewall_removed).and(container_removed)
}
