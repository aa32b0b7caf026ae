//! The folders in which the operator keeps named volumes.
//!
//! Each has a file with a random id. Nodes that read the same one share their files, and nobody has to say so.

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

use allot_bus_schemas::{Finding, Volume, posix::ASSIGNED_IDS};
use anyhow::{Context, ensure};
use nix::libc;
use tokio::{sync::watch, time::timeout};

/// Only root may enter it, so a volume can be reached only by mounting it.
const VOLUMES: &str = "allot-volumes";
const ID: &str = "id";

/// The extension of an empty file beside a volume's folder, which says that its files need no migration.
const SHARED_MARKER: &str = "shared";

const TRY_AGAIN: Duration = Duration::from_secs(30);
const TIMEOUT_AT_START: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct FileSystem {
    id: String,
    folder: PathBuf,
    device: u64,
}

/// By class: its file system, or why it has none. Shared storage can hang, so each is looked at by a thread of its own.
pub struct StorageClasses(BTreeMap<String, watch::Receiver<Result<FileSystem, String>>>);

impl StorageClasses {
    pub fn watch(declared: &[(String, PathBuf)]) -> Self {
        let watch = |(class, folder): &(String, PathBuf)| {
            let folder = folder.clone();
            let (found, heard) =
                watch::channel(Err(format!("{} does not answer", folder.display())));
            let look = move || {
                let file_system = identify(&folder).and_then(|id| {
                    Ok(FileSystem {
                        id,
                        folder: folder.clone(),
                        device: fs::metadata(&folder)?.dev(),
                    })
                });
                file_system.map_err(|error| format!("{}: {error:#}", folder.display()))
            };
            thread::spawn(move || {
                while found.send(look()).is_ok() {
                    thread::sleep(TRY_AGAIN);
                }
            });
            (class.clone(), heard)
        };
        Self(declared.iter().map(watch).collect())
    }

    fn usable(&self) -> impl Iterator<Item = FileSystem> {
        self.0.values().filter_map(|heard| heard.borrow().clone().ok())
    }

    /// The folders of those that work, by the ids of their file systems.
    pub fn by_file_system(&self) -> BTreeMap<String, PathBuf> {
        self.usable().map(|file_system| (file_system.id, file_system.folder)).collect()
    }

    /// The folders of those that are on the same disk as this path.
    pub fn on_disk_of(&self, path: &Path) -> Vec<PathBuf> {
        let device = fs::metadata(path).map(|metadata| metadata.dev()).ok();
        let on_disk = self.usable().filter(|file_system| Some(file_system.device) == device);
        on_disk.map(|file_system| file_system.folder).collect()
    }

    pub async fn first_look(&self) {
        let all = self.0.values().map(async |own| own.clone().changed().await.ok());
        timeout(TIMEOUT_AT_START, futures_util::future::join_all(all)).await.ok();
    }

    pub fn describe(&self) -> (BTreeMap<String, String>, Vec<Finding>) {
        let (mut ids, mut findings) = (BTreeMap::new(), Vec::new());
        for (class, heard) in &self.0 {
            match heard.borrow().clone() {
                Ok(file_system) => drop(ids.insert(class.clone(), file_system.id)),
                Err(problem) => findings.push(Finding::new(
                    "storage-class-unusable",
                    format!("the storage class {class} cannot be used: {problem}"),
                    "mount or create that folder, for the agent's user alone to write in",
                )),
            }
        }
        (ids, findings)
    }
}

pub fn volumes_in(class: &Path) -> PathBuf {
    class.join(VOLUMES)
}

fn identify(folder: &Path) -> anyhow::Result<String> {
    ensure!(fs::metadata(folder)?.permissions().mode() & 0o022 == 0, "other users can write in it");
    let (volumes, id) = (volumes_in(folder), uuid::Uuid::new_v4().to_string());
    if !volumes.join(ID).exists() {
        DirBuilder::new().recursive(true).mode(0o700).create(&volumes)?;
        // Of several nodes that do this at once, one link wins, and it is whole.
        fs::write(volumes.join(&id), &id)?;
        fs::hard_link(volumes.join(&id), volumes.join(ID)).ok();
        fs::remove_file(volumes.join(&id))?;
    }
    Ok(uuid::Uuid::try_parse(fs::read_to_string(volumes.join(ID))?.trim())
        .context("its file `id` is damaged")?
        .to_string())
}

/// It is made on first use. Whoever may mount it may write in it.
pub fn folder_of(class: &Path, volume: &Volume) -> anyhow::Result<PathBuf> {
    let id = fs::read_to_string(volumes_in(class).join(ID)).unwrap_or_default();
    ensure!(id.trim() == volume.file_system, "its file system is no longer at {}", class.display());
    let folder = volumes_in(class).join(&volume.folder);
    match fs::create_dir(&folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        made => {
            made.and_then(|()| fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)))?
        }
    }
    let marker = folder.with_added_extension(SHARED_MARKER);
    if nix::unistd::geteuid().is_root() && !marker.exists() {
        share_with_project_groups(&folder);
        fs::write(marker, "")?;
    }
    Ok(folder)
}

/// Format version 1 ran all of a project's members under the project's id, as both UID and GID. They now have only the
/// GID in common, so the group gets the rights that the owner has.
fn share_with_project_groups(volume: &Path) {
    let share = |path: &Path| {
        // A pod may be replacing names with links, so the very file that is looked at is the one that is changed.
        let file =
            File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_symlink()
            && metadata.uid() == metadata.gid()
            && ASSIGNED_IDS.contains(&metadata.uid())
        {
            let mode = metadata.mode() | ((metadata.mode() & 0o700) >> 3);
            fs::set_permissions(
                format!("/proc/self/fd/{}", file.as_raw_fd()),
                PermissionsExt::from_mode(mode),
            )?;
        }
        io::Result::Ok(())
    };
    for entry in walkdir::WalkDir::new(volume).into_iter().flatten() {
        // A file that has just been deleted needs nothing.
        share(entry.path()).ok();
    }
}
