//! Where a node keeps pods' files, and how it finds those of one attempt.
//!
//! A root is `files/` in the agent's folder, or `allot-work/` in a storage class. Each has these
//! entries:
//!
//! | Entry | Holds |
//! |---|---|
//! | `NAME` | The folder that the pod's attempts use |
//! | `NAME.N` | A folder that was set aside after attempt N |
//! | `NAME.incoming`, `NAME.deleted` | A folder that is being fetched, or removed |
//! | `NAME.shared` | A link on the node to a folder in a storage class, for the cleanup to find |

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use super::{FilesFolder, Part, folder::Attempts};
use crate::{Pods, lock, pods::folder::PASSABLE, reconcile::RunKey};

pub const INCOMING: &str = "incoming";
pub const DELETED: &str = "deleted";

pub fn shared_root(class: &Path) -> PathBuf {
    class.join("allot-work")
}

/// The places where a node keeps pods' files. Any method may block for as long as shared storage
/// hangs.
#[derive(Clone)]
pub struct Store {
    /// The agent's folder.
    pub home: PathBuf,
    /// The folders of the storage classes that work, by the ids of their file systems.
    pub classes: BTreeMap<String, PathBuf>,
    /// Held while a folder changes its name, so that the periodic cleanup never deletes a folder
    /// that an attempt has just taken over.
    pub renaming: Arc<Mutex<()>>,
}

impl Store {
    pub fn local_root(&self) -> PathBuf {
        self.home.join("files")
    }

    /// Returns the root for a new folder: in the storage class with this file system id if the node
    /// has that class, and otherwise on the node's disk.
    pub fn root_on(&self, file_system: &str) -> io::Result<PathBuf> {
        let root = self
            .classes
            .get(file_system)
            .map_or_else(|| self.local_root(), |class| shared_root(class));
        create_root(&root)?;
        Ok(root)
    }

    /// Returns the folder that holds the files of this run (one attempt of a pod).
    pub fn find(&self, name: &str, key: RunKey) -> io::Result<Option<FilesFolder>> {
        let holds_run = |folder: &FilesFolder| {
            folder.attempts().is_some_and(|used| used.includes(key.1.attempt))
        };
        let roots: Vec<_> = [self.local_root()]
            .into_iter()
            .chain(self.classes.values().map(|class| shared_root(class)))
            .collect();
        let in_use = roots.iter().map(|root| FilesFolder::at(root.join(name)));
        let set_aside = roots.iter().flat_map(|root| set_aside_in(root, name));
        match in_use.chain(set_aside).find(holds_run) {
            Some(folder) => Ok(Some(folder)),
            None => self.migrate_from_run_folder(name, key),
        }
    }

    /// Allot 0.1.0 kept a run's working directory or upload as `work/` in the run's own folder.
    fn migrate_from_run_folder(&self, name: &str, key: RunKey) -> io::Result<Option<FilesFolder>> {
        let run_folder = Pods::folder_in(&self.home, key);
        let old = FilesFolder::at(run_folder.path()).part(Part::Work);
        let _renaming = lock(&self.renaming);
        if run_folder.ended_at().is_none() || !old.is_dir() {
            return Ok(None);
        }
        let folder = FilesFolder::at(self.root_on("")?.join(format!("{name}.{}", key.1.attempt)));
        DirBuilder::new().recursive(true).mode(0o700).create(folder.path())?;
        fs::rename(old, folder.part(Part::of_upload(&run_folder.launch()?.spec())))?;
        folder.record_attempts(Attempts::new(key.1.attempt, key))?;
        Ok(Some(folder))
    }

    /// Gives a folder the name that attempts use. Whatever had that name is set aside.
    pub fn put_in_use(
        &self,
        folder: &FilesFolder,
        name: &str,
        attempts: Attempts,
    ) -> io::Result<FilesFolder> {
        let in_use = FilesFolder::at(folder.path().with_file_name(name));
        let _renaming = lock(&self.renaming);
        folder.forget_copy()?;
        folder.record_attempts(attempts)?;
        if folder.path() != in_use.path() {
            self.set_aside(&in_use)?;
            fs::rename(folder.path(), in_use.path())?;
        }
        self.link_if_shared(in_use.path())?;
        Ok(in_use)
    }

    /// Creates the folder of a pod that has never run. The folder may already exist, if the attempt
    /// that used it was never recorded in the cluster's log.
    pub fn create(&self, root: &Path, name: &str, key: RunKey) -> io::Result<FilesFolder> {
        let folder = FilesFolder::at(root.join(name));
        DirBuilder::new().recursive(true).mode(0o700).create(folder.path())?;
        folder.record_attempts(Attempts::new(key.1.attempt, key))?;
        self.link_if_shared(folder.path())?;
        Ok(folder)
    }

    fn set_aside(&self, folder: &FilesFolder) -> io::Result<()> {
        if !folder.path().exists() {
            return Ok(());
        }
        let last_attempt = folder.attempts().map_or(0, |attempts| attempts.last.attempt);
        let mut new_path = folder.path().with_added_extension(last_attempt.to_string());
        while new_path.exists() {
            new_path.add_extension("0");
        }
        fs::rename(folder.path(), &new_path)?;
        self.link_if_shared(&new_path)
    }

    fn link_if_shared(&self, path: &Path) -> io::Result<()> {
        if path.starts_with(self.local_root()) {
            return Ok(());
        }
        let link = self
            .root_on("")?
            .join(path.file_name().unwrap_or_default())
            .with_added_extension("shared");
        if link.is_symlink() { Ok(()) } else { symlink(path, link) }
    }

    /// Renames a folder for removal, unless an attempt other than the one with this key has taken
    /// it over meanwhile.
    pub fn withdraw(&self, folder: &FilesFolder, key: RunKey) -> Option<PathBuf> {
        let _renaming = lock(&self.renaming);
        if folder.attempts().unwrap_or_default().last_key() != key {
            return None;
        }
        let withdrawn = folder.path().with_added_extension(DELETED);
        fs::rename(folder.path(), &withdrawn).ok()?;
        Some(withdrawn)
    }
}

/// Creates a root with a mode that lets a pod with its own UID traverse it.
fn create_root(root: &Path) -> io::Result<()> {
    if root.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(root)?;
    fs::set_permissions(root, PermissionsExt::from_mode(PASSABLE))
}

fn set_aside_in(root: &Path, name: &str) -> impl Iterator<Item = FilesFolder> + use<> {
    let prefix = format!("{name}.");
    let is_set_aside = move |entry: &fs::DirEntry| {
        let file_name = entry.file_name();
        let suffix = file_name.to_str().and_then(|file_name| file_name.strip_prefix(&prefix));
        suffix.is_some_and(|suffix| suffix.chars().all(|c| c.is_ascii_digit() || c == '.'))
    };
    fs::read_dir(root)
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_set_aside)
        .map(|entry| FilesFolder::at(entry.path()))
}
