//! Snapshots of the state, as plain files that may be deleted at any time.
//!
//! A file is named `POSITION-TIME-COMMITHASH-VERSION.state`. It holds the state in MessagePack,
//! followed by the SHA-256 of that. A snapshot is used only if it has the current state version,
//! its checksum is right, and the log has the commit that it was taken at.

use std::{
    fs,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use allot_bus_schemas::Refusal;
use allot_domain::{Head, STATE_VERSION, State};
use sha2::{Digest, Sha256};
use tokio::task::block_in_place;

use crate::{Log, hash};

/// Beyond this many, the snapshot whose neighbours are closest together is deleted. That keeps
/// the rest spread over the whole history.
const MAX_KEPT: usize = 128;

#[derive(Clone)]
pub struct Snapshots {
    folder: PathBuf,
}

/// Returns the SHA-256 of the state as a snapshot would hold it.
pub fn digest(state: &State) -> String {
    // Writing to a sink does not fail.
    write_state(state, io::sink()).map(hex::encode).unwrap_or_default()
}

fn write_state(state: &State, sink: impl Write) -> io::Result<[u8; 32]> {
    struct Hashing<W>(Sha256, W);
    impl<W: Write> Write for Hashing<W> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            self.1.write_all(bytes).map(|()| bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            self.1.flush()
        }
    }
    let mut writer = BufWriter::with_capacity(1 << 16, Hashing(Sha256::new(), sink));
    rmp_serde::encode::write_named(&mut writer, state).map_err(io::Error::other)?;
    Ok(writer.into_inner().map_err(io::IntoInnerError::into_error)?.0.finalize().into())
}

impl Snapshots {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    /// Returns a store with no snapshots, for a reader that has to start from the log's beginning.
    pub fn none() -> Self {
        Self::new(Path::new(""))
    }

    /// Loads the latest usable snapshot whose head (its last commit) `wanted` accepts. Without one,
    /// returns the empty state.
    pub async fn nearest(
        &self,
        log: &Log,
        wanted: impl Fn(&Head) -> bool,
    ) -> Result<State, Refusal> {
        for (head, path) in self.list().into_iter().rev().filter(|(head, _)| wanted(head)) {
            if log.holds(head.position, head.hash).await?
                && let Some(state) =
                    block_in_place(|| load(&path)).filter(|state| state.head.hash == head.hash)
            {
                return Ok(state);
            }
        }
        Ok(State::default())
    }

    pub fn save(&self, state: &State) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        let checksum = write_state(state, &mut file)?;
        file.write_all(&checksum)?;
        let Head { position, time, hash, .. } = state.head;
        let name = format!("{position:020}-{time}-{}-{STATE_VERSION}.state", hex::encode(hash));
        file.persist(self.folder.join(name))?;
        self.prune()
    }

    /// Deletes surplus snapshots, those of other versions, and what interrupted saves have left.
    fn prune(&self) -> io::Result<()> {
        let mut kept = self.list();
        while kept.len() > MAX_KEPT {
            let gap = |place: &usize| kept[place + 1].0.position - kept[place - 1].0.position;
            kept.remove((1..kept.len() - 1).min_by_key(gap).unwrap_or(0));
        }
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if !kept.iter().any(|(_, kept)| *kept == path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Returns the head of the newest snapshot here, whichever version saved it.
    pub(crate) fn newest_head(&self) -> Option<Head> {
        self.files().map(|file| file.head).max_by_key(|head| (head.time, head.position))
    }

    /// Lists the snapshots that this version can load, oldest first.
    fn list(&self) -> Vec<(Head, PathBuf)> {
        let usable = self.files().filter(|file| file.version == STATE_VERSION);
        let mut found: Vec<_> = usable.map(|file| (file.head, file.path)).collect();
        found.sort_by_key(|(head, _)| head.position);
        found
    }

    fn files(&self) -> impl Iterator<Item = SnapshotFile> {
        // A folder that cannot be read has no snapshots, which only makes reading the log slower.
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| SnapshotFile::named(entry.path()))
    }
}

struct SnapshotFile {
    path: PathBuf,
    head: Head,
    version: String,
}

impl SnapshotFile {
    fn named(path: PathBuf) -> Option<Self> {
        let name = path.file_name()?.to_str()?.strip_suffix(".state")?;
        let [position, time, hash, version] =
            name.split('-').collect::<Vec<_>>().try_into().ok()?;
        let hash = hex::decode(hash).ok()?.try_into().ok()?;
        let head =
            Head { position: position.parse().ok()?, time: time.parse().ok()?, hash, epoch: 0 };
        Some(Self { head, version: version.to_owned(), path })
    }
}

fn load(path: &Path) -> Option<State> {
    let bytes = fs::read(path).ok()?;
    let (state, checksum) = bytes.split_last_chunk::<32>()?;
    if hash(state) == *checksum
        && let Ok(state) = rmp_serde::from_slice(state)
    {
        return Some(state);
    }
    tracing::warn!("ignoring the damaged snapshot {}", path.display());
    None
}
