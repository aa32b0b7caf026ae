//! The folder that holds one pod's files.
//!
//! | Entry | Holds |
//! |---|---|
//! | `work/`, `home/`, `upload/` | The pod's own files. See [`Part`] |
//! | `attempts.pb` | Which attempts have used the folder. Its mtime is when the last one ended |
//! | `mounts.pb` | Where a container saw each part |
//! | `copied` | Exists if another node has fetched the whole folder |

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use allot_bus_schemas::{PodRun, WorkloadSpec};
use prost::Message;

use crate::{pods::folder::write_whole, reconcile::RunKey};

const ATTEMPTS: &str = "attempts.pb";
const COPIED: &str = "copied";
pub const MOUNTS: &str = "mounts.pb";

/// One of the subfolders that hold the pod's own files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Work,
    Home,
    /// The files sent with `--upload`, if the pod's spec names its own working directory.
    Upload,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Work, Self::Home, Self::Upload];

    pub fn name(self) -> &'static str {
        match self {
            Self::Work => "work",
            Self::Home => "home",
            Self::Upload => "upload",
        }
    }

    /// The part into which the pod's upload is unpacked.
    pub fn of_upload(spec: &WorkloadSpec) -> Self {
        if spec.working_dir.is_empty() { Self::Work } else { Self::Upload }
    }
}

/// The range of attempts that have used a folder.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Attempts {
    /// The earliest attempt whose files this folder continues.
    #[prost(uint32, tag = 1)]
    pub first: u32,
    #[prost(message, required, tag = 2)]
    pub last: PodRun,
    #[prost(int64, tag = 3)]
    pub last_placed_at: i64,
}

impl Attempts {
    pub fn new(first: u32, (last_placed_at, last): RunKey) -> Self {
        Self { first, last, last_placed_at }
    }

    pub fn includes(self, attempt: u32) -> bool {
        (self.first..=self.last.attempt).contains(&attempt)
    }

    pub fn last_key(self) -> RunKey {
        (self.last_placed_at, self.last)
    }
}

/// Where a container saw its kept files. `allot cp` uses this to resolve paths after the pod has
/// ended.
#[derive(Clone, PartialEq, Message)]
pub struct Mounts {
    /// The path in the container at which each part was mounted, by the part's name.
    #[prost(btree_map = "string, string", tag = 1)]
    pub paths: BTreeMap<String, String>,
    #[prost(string, tag = 2)]
    pub working_dir: String,
    /// Empty if the container has no home that is kept.
    #[prost(string, tag = 3)]
    pub home: String,
}

#[derive(Clone)]
pub struct FilesFolder(PathBuf);

impl FilesFolder {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn part(&self, part: Part) -> PathBuf {
        self.0.join(part.name())
    }

    /// Returns an empty folder in which to fill a part. Renaming it to the part's path then
    /// publishes the complete part atomically.
    pub async fn stage(&self, part: Part) -> io::Result<PathBuf> {
        let staging = self.part(part).with_extension("new");
        crate::pods::remove_tree(&staging).await;
        fs::create_dir(&staging)?;
        Ok(staging)
    }

    pub fn attempts(&self) -> Option<Attempts> {
        Attempts::decode(fs::read(self.0.join(ATTEMPTS)).ok()?.as_slice()).ok()
    }

    pub fn record_attempts(&self, attempts: Attempts) -> io::Result<()> {
        write_whole(&self.0.join(ATTEMPTS), &attempts.encode_to_vec())
    }

    /// Returns `None` for a host process, which sees the parts where they are.
    pub fn mounts(&self) -> Option<Mounts> {
        Mounts::decode(fs::read(self.0.join(MOUNTS)).ok()?.as_slice()).ok()
    }

    pub fn record_mounts(&self, mounts: &Mounts) -> io::Result<()> {
        write_whole(&self.0.join(MOUNTS), &mounts.encode_to_vec())
    }

    pub fn last_used(&self) -> Option<SystemTime> {
        let metadata = fs::metadata(self.0.join(ATTEMPTS)).or_else(|_| fs::metadata(&self.0));
        metadata.and_then(|metadata| metadata.modified()).ok()
    }

    /// Restarts the period for which the folder is kept.
    pub fn mark_used(&self) -> io::Result<()> {
        File::open(self.0.join(ATTEMPTS))?.set_modified(SystemTime::now())
    }

    pub fn is_copied(&self) -> bool {
        self.0.join(COPIED).exists()
    }

    pub fn mark_copied(&self) -> io::Result<()> {
        write_whole(&self.0.join(COPIED), b"")
    }

    /// Removes the `copied` mark. Call this before the contents change, since they will then differ
    /// from the other node's copy.
    pub fn forget_copy(&self) -> io::Result<()> {
        if self.is_copied() { fs::remove_file(self.0.join(COPIED)) } else { Ok(()) }
    }

    /// Checks a folder that came from another node. A link in the place of a part would be mounted
    /// into a container.
    pub fn check_layout(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            let is_part = Part::ALL.iter().any(|part| entry.file_name() == part.name());
            let file_type = entry.file_type()?;
            let is_expected = (is_part && file_type.is_dir())
                || (entry.file_name() == MOUNTS && file_type.is_file());
            if !is_expected {
                return Err(io::Error::other(format!(
                    "{:?} does not belong in a pod's files",
                    entry.file_name()
                )));
            }
        }
        Ok(())
    }
}
