//! The folders in which the operator keeps named volumes, one for each `--storage-class`.
//!
//! Each folder holds a file with a random id, which the first node to see the folder creates. Nodes
//! that read the same id share a file system, so nobody has to configure which nodes do.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use allot_bus_schemas::{Finding, Inventory, Volume, posix::ASSIGNED_IDS};
use anyhow::{Context, ensure};
use nix::libc;
use tokio::{sync::watch, time::timeout};
use uuid::Uuid;

/// Only root may enter this folder, so a pod can reach a volume only by having it mounted.
const VOLUMES_FOLDER: &str = "allot-volumes";
const ID_FILE: &str = "id";

/// The extension of an empty file beside a volume's folder. It says that the volume does not need
/// [`share_with_project_groups`].
const SHARED_MARKER: &str = "shared";

const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// How long the agent's start waits for storage that may be hanging.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct FileSystem {
    id: String,
    folder: PathBuf,
    device: u64,
}

/// For each class, its file system or why it has none. Shared storage can hang, so each class is
/// checked by a thread of its own.
pub struct StorageClasses(BTreeMap<String, watch::Receiver<Result<FileSystem, String>>>);

impl StorageClasses {
    /// Starts the threads. Each ends after this value has been dropped.
    pub fn watch(declared: &[(String, PathBuf)]) -> Self {
        let mut classes = BTreeMap::new();
        for (class, folder) in declared {
            let folder = folder.clone();
            let (sender, receiver) =
                watch::channel(Err(format!("{} does not answer", folder.display())));
            thread::spawn(move || {
                let explain = |error| format!("{}: {error:#}", folder.display());
                while sender.send(identify(&folder).map_err(explain)).is_ok() {
                    thread::sleep(CHECK_INTERVAL);
                }
            });
            classes.insert(class.clone(), receiver);
        }
        Self(classes)
    }

    fn usable(&self) -> impl Iterator<Item = FileSystem> {
        self.0.values().filter_map(|latest| latest.borrow().clone().ok())
    }

    /// Returns the folders of the classes that work, by the ids of their file systems.
    pub fn by_file_system(&self) -> BTreeMap<String, PathBuf> {
        self.usable().map(|file_system| (file_system.id, file_system.folder)).collect()
    }

    /// Returns the folders of the classes that are on the same disk as this path.
    pub fn on_disk_of(&self, path: &Path) -> Vec<PathBuf> {
        let Ok(metadata) = fs::metadata(path) else { return Vec::new() };
        let on_disk = self.usable().filter(|file_system| file_system.device == metadata.dev());
        on_disk.map(|file_system| file_system.folder).collect()
    }

    /// Waits a short while for every class to have been checked once.
    pub async fn await_first_check(&self) {
        let checks = self.0.values().map(async |latest| latest.clone().changed().await.ok());
        timeout(FIRST_CHECK_TIMEOUT, futures_util::future::join_all(checks)).await.ok();
    }

    /// Adds the usable classes to the inventory, and a finding for each of the others.
    pub fn describe(&self, inventory: &mut Inventory) {
        for (class, latest) in &self.0 {
            match latest.borrow().clone() {
                Ok(file_system) => {
                    inventory.storage_classes.insert(class.clone(), file_system.id);
                }
                Err(problem) => inventory.findings.push(Finding::new(
                    "storage-class-unusable",
                    format!("the storage class {class} cannot be used: {problem}"),
                    "mount or create that folder, for the agent's user alone to write in",
                )),
            }
        }
    }
}

pub fn volumes_in(class: &Path) -> PathBuf {
    class.join(VOLUMES_FOLDER)
}

/// Reads the id of the file system at a class's folder, and creates one if there is none.
fn identify(folder: &Path) -> anyhow::Result<FileSystem> {
    ensure!(fs::metadata(folder)?.permissions().mode() & 0o022 == 0, "other users can write in it");
    let volumes = volumes_in(folder);
    let id_file = volumes.join(ID_FILE);
    if !id_file.exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(&volumes)?;
        // Several nodes may do this at once. Only one link succeeds, and its file is complete.
        let new_id = Uuid::new_v4().to_string();
        let temporary = volumes.join(&new_id);
        fs::write(&temporary, &new_id)?;
        fs::hard_link(&temporary, &id_file).ok();
        fs::remove_file(&temporary)?;
    }
    let id =
        Uuid::try_parse(fs::read_to_string(id_file)?.trim()).context("its file `id` is damaged")?;
    let device = fs::metadata(folder)?.dev();
    Ok(FileSystem { id: id.to_string(), folder: folder.to_owned(), device })
}

/// Returns a volume's folder, and creates it on first use. Whoever may mount it may write in it.
pub fn folder_of(class: &Path, volume: &Volume) -> anyhow::Result<PathBuf> {
    // A missing id, such as when the storage is not mounted, is reported like a different one.
    let id = fs::read_to_string(volumes_in(class).join(ID_FILE)).unwrap_or_default();
    ensure!(id.trim() == volume.file_system, "its file system is no longer at {}", class.display());
    let folder = volumes_in(class).join(&volume.folder);
    match fs::create_dir(&folder) {
        Ok(()) => fs::set_permissions(&folder, PermissionsExt::from_mode(0o777))?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error.into()),
    }
    let marker = folder.with_added_extension(SHARED_MARKER);
    if nix::unistd::geteuid().is_root() && !marker.exists() {
        share_with_project_groups(&folder);
        fs::write(marker, "")?;
    }
    Ok(folder)
}

/// Migrates a volume from Allot 0.1.0, which ran all members of a project under the project's
/// id as both UID and GID. In later versions members have only the GID in common, so the group gets
/// the rights that the owner has.
fn share_with_project_groups(volume: &Path) {
    for entry in walkdir::WalkDir::new(volume).into_iter().flatten() {
        // A file that has just been deleted needs nothing.
        share_with_group(entry.path()).ok();
    }
}

fn share_with_group(path: &Path) -> io::Result<()> {
    // A pod may be replacing names with links. Going through one descriptor ensures that the file
    // which is changed is the one that was examined.
    let file =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
    let metadata = file.metadata()?;
    let is_owned_by_project =
        metadata.uid() == metadata.gid() && ASSIGNED_IDS.contains(&metadata.uid());
    if is_owned_by_project && !metadata.is_symlink() {
        let owner_rights_as_group = (metadata.mode() & 0o700) >> 3;
        let mode = PermissionsExt::from_mode(metadata.mode() | owner_rights_as_group);
        fs::set_permissions(format!("/proc/self/fd/{}", file.as_raw_fd()), mode)?;
    }
    Ok(())
}
