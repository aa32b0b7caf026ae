//! The folder that holds a backup. `docs/operators/backups.md` describes its format.
//!
//! A file counts as part of the backup only when the manifest, `backup.json`, covers it. The
//! manifest is replaced atomically, after everything else is on disk. So an interrupted backup is
//! still a complete copy of its previous position.

pub mod segments;
pub mod uploads;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use allot_bus_schemas::{Moment, Refusal, moment};
use allot_client::write_private;
use allot_domain::{Head, State, Time, Touched};
use anyhow::{Context, bail, ensure};
use segments::{Place, Reader};
use serde::{Deserialize, Serialize};

use crate::{Damage, verify};

/// The version of the backup's format. Raise it for any change that an older reader would misread.
const FORMAT: u32 = 1;

/// This maps each projections service to the time up to which its usage history has been copied.
pub type UsageProgress = BTreeMap<String, Time>;

const MANIFEST: &str = "backup.json";
const LOCK: &str = "lock";

/// A file that is still being written has a name with this prefix.
const UNFINISHED: &str = ".tmp";

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    format: u32,
    pub position: u64,
    commit_hash: String,
    /// The uploads that workloads refer to at `position`, but that the backup lacks because they
    /// were missing or incomplete on the bus.
    pub absent_uploads: BTreeSet<String>,
    #[serde(default)]
    pub usage_until: UsageProgress,
}

pub struct Folder {
    pub path: PathBuf,
    pub manifest: Manifest,
    /// Only a writer takes the lock, because what the manifest covers never changes.
    _lock: Option<File>,
}

fn private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// A new file's name is durable only once its folder has been synced.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

impl Folder {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file = path.join(MANIFEST);
        let text = fs::read(&file).with_context(|| {
            format!("{} is not a backup; give the folder that `allot backup` wrote", path.display())
        })?;
        let damaged = || {
            format!("{} is damaged; take that file from another copy of the backup", file.display())
        };
        let json: serde_json::Value = serde_json::from_slice(&text).with_context(damaged)?;
        let format = json["format"].as_u64().with_context(damaged)?;
        ensure!(
            format == u64::from(FORMAT),
            "the backup has format {format}, and this is {FORMAT}; upgrade Allot"
        );
        Ok(Self {
            path: path.to_owned(),
            manifest: serde_json::from_value(json).with_context(damaged)?,
            _lock: None,
        })
    }

    /// Begins a backup if the folder is new or empty.
    pub fn open_to_add(path: &Path) -> anyhow::Result<Self> {
        let unwritable = || format!("cannot write in {}; choose another folder", path.display());
        let create = |path: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unwritable)
        };
        create(path)?;
        let is_new = || !path.join(MANIFEST).exists();
        let is_ours = |entry: &fs::DirEntry| entry.file_name() == LOCK || is_unfinished(entry);
        if is_new() && !fs::read_dir(path)?.flatten().all(|entry| is_ours(&entry)) {
            bail!(
                "{} has other files, and no {MANIFEST}; choose a new or an empty folder",
                path.display()
            );
        }
        let lock = private_file(&path.join(LOCK)).with_context(unwritable)?;
        if lock.try_lock().is_err() {
            bail!(Refusal::busy(format!(
                "another backup is writing in {}; wait for it",
                path.display()
            )));
        }
        if is_new() {
            fs::set_permissions(path, Permissions::from_mode(0o700)).with_context(unwritable)?;
            write_manifest(path, &Manifest { format: FORMAT, ..Manifest::default() })
                .with_context(unwritable)?;
        }
        let folder = Self { _lock: Some(lock), ..Self::open(path)? };
        create(&folder.log())?;
        create(&folder.uploads())?;
        create(&folder.usage())?;
        let entries = fs::read_dir(path)?
            .chain(fs::read_dir(folder.uploads())?)
            .chain(fs::read_dir(folder.usage())?)
            .flatten();
        entries.filter(is_unfinished).try_for_each(|entry| fs::remove_file(entry.path()))?;
        Ok(folder)
    }

    pub fn log(&self) -> PathBuf {
        self.path.join("log")
    }

    pub fn uploads(&self) -> PathBuf {
        self.path.join("uploads")
    }

    pub fn usage(&self) -> PathBuf {
        self.path.join("usage")
    }

    /// Records that the backup now ends at the commit `head`. The log's files and the uploads must
    /// have been synced.
    pub fn save(&mut self, head: &Head, absent_uploads: BTreeSet<String>) -> io::Result<()> {
        self.manifest.position = head.position;
        self.manifest.commit_hash = hex::encode(head.hash);
        self.manifest.absent_uploads = absent_uploads;
        write_manifest(&self.path, &self.manifest)
    }

    /// Records how far the usage history has been copied. Its files must have been synced.
    pub fn save_usage_progress(&mut self, progress: UsageProgress) -> io::Result<()> {
        self.manifest.usage_until = progress;
        write_manifest(&self.path, &self.manifest)
    }

    /// Verifies and applies the commits up to `to`, a position or a time, or else all of them.
    /// After each commit it calls `each` with that commit's position and hash. Returns the state,
    /// and the offset at which the last commit that was read ends.
    pub fn replay(
        &self,
        to: Option<Moment>,
        mut each: impl FnMut(&Head),
    ) -> anyhow::Result<(State, Place)> {
        let end = self.manifest.position;
        let (last, max_time) = match to.and_then(|moment| moment.kind) {
            Some(moment::Kind::Position(position)) => (position, i64::MAX),
            Some(moment::Kind::Time(time)) => (end, time),
            None => (end, i64::MAX),
        };
        ensure!(
            last <= end,
            "there is no position {last} in the backup, which ends at {end}; give an earlier one"
        );
        let mut state = State::default();
        let mut reader = Reader::new(self.log());
        while state.head.position < last {
            let stored = reader.next_commit()?.ok_or(Damage::Missing(state.head.position + 1));
            let (commit, hash) = stored
                .and_then(|stored| verify(&state.head, &stored))
                .map_err(|damage| self.damaged(&damage))?;
            if commit.time > max_time {
                break;
            }
            let applied = state.apply_commit(&commit, hash, &mut Touched::default());
            applied.map_err(|problem| {
                self.damaged(&Damage::inconsistent(commit.position, &problem))
            })?;
            each(&state.head);
        }
        if end > 0
            && state.head.position == end
            && hex::encode(state.head.hash) != self.manifest.commit_hash
        {
            bail!(self.damaged(&Damage::Altered(end)));
        }
        Ok((state, reader.place))
    }

    fn damaged(&self, damage: &Damage) -> Refusal {
        let remedy = match (damage, damage.last_sound_position()) {
            (Damage::TooNew { .. }, _) => "upgrade Allot".to_owned(),
            (_, 0) => "use another copy, or back up into a new folder".to_owned(),
            (_, sound) => {
                format!(
                    "use another copy, back up into a new folder, or restore it only as far as \
                     position {sound}"
                )
            }
        };
        Refusal::conflict(format!(
            "in the backup {}, {}; {remedy}",
            self.path.display(),
            damage.cause()
        ))
    }
}

fn is_unfinished(entry: &fs::DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(UNFINISHED.as_bytes())
}

fn write_manifest(folder: &Path, manifest: &Manifest) -> io::Result<()> {
    // The subfolders may be new, and their names must be durable before the manifest is.
    sync_folder(folder)?;
    write_private(&folder.join(MANIFEST), &serde_json::to_vec_pretty(manifest)?)?;
    sync_folder(folder)
}
