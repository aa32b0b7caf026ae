//! A sled database that notices its own damage.
//!
//! When sled opens damaged files it may fail, panic, hang, or silently leave out keys. This module
//! adds three defences:
//!
//! - Each write also updates a checksum of all keys and values, under the key `#`. A scan that
//!   disagrees with the checksum shows that keys are missing, stale or altered.
//! - The file `flushed` has the number of writes that had reached the disk. It exposes a database
//!   that has fallen back to an earlier state, whose checksum would be right.
//! - A service first has [`inspection`] scan the folder in a child process, which may safely crash.

pub mod inspection;

use std::{
    collections::BTreeMap,
    fs,
    ops::RangeBounds,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use allot_bus_schemas::limits::MIB;
use sha2::{Digest, Sha256};

use crate::lock;

const CHECKSUM_KEY: &[u8] = b"#";
const FLUSHED_FILE: &str = "flushed";

/// Sled's default is 1 GiB. Writes and most reads touch only the newest keys.
const CACHE_BYTES: u64 = 16 * MIB as u64;

#[derive(Clone, Copy, Default)]
struct Checksum {
    writes: u64,
    /// The XOR of a hash of each key with its value, so one pair can be updated without a scan.
    digest: u128,
}

impl Checksum {
    /// Adds the pair to the digest, or removes it if it is already there.
    fn toggle(&mut self, key: &[u8], value: &[u8]) {
        let hash = Sha256::new()
            .chain_update((key.len() as u64).to_be_bytes())
            .chain_update(key)
            .chain_update(value);
        // A SHA-256 hash always has the 16 bytes that are taken.
        let first_bytes = hash.finalize().first_chunk().copied().unwrap_or_default();
        self.digest ^= u128::from_be_bytes(first_bytes);
    }

    fn stored_in(db: &sled::Db) -> sled::Result<Option<Self>> {
        let decode = |bytes: sled::IVec| {
            let (writes, digest) = bytes.split_first_chunk()?;
            Some(Self {
                writes: u64::from_be_bytes(*writes),
                digest: u128::from_be_bytes(digest.try_into().ok()?),
            })
        };
        Ok(db.get(CHECKSUM_KEY)?.and_then(decode))
    }

    fn counted_in(db: &sled::Db) -> sled::Result<Self> {
        let mut checksum = Self::default();
        for pair in db.iter() {
            let (key, value) = pair?;
            if key != CHECKSUM_KEY {
                checksum.toggle(&key, &value);
            }
        }
        Ok(checksum)
    }

    fn encode(self) -> Vec<u8> {
        [self.writes.to_be_bytes().as_slice(), &self.digest.to_be_bytes()].concat()
    }
}

/// Changes that are stored together or not at all. A key that maps to `None` is removed.
#[derive(Default)]
pub struct Batch(BTreeMap<Vec<u8>, Option<Vec<u8>>>);

impl Batch {
    pub fn insert(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.insert(key.into(), Some(value.into()));
    }

    pub fn remove(&mut self, key: impl Into<Vec<u8>>) {
        self.0.insert(key.into(), None);
    }
}

#[derive(Clone)]
pub struct CheckedDb {
    db: sled::Db,
    folder: PathBuf,
    checksum: Arc<Mutex<Checksum>>,
}

fn open_sled(folder: &Path) -> sled::Result<sled::Db> {
    sled::Config::new().path(folder).cache_capacity(CACHE_BYTES).open()
}

/// Whether the database has all that was written to it. A database that never had a checksum is
/// trusted.
fn is_whole(folder: &Path) -> sled::Result<bool> {
    let flushed_writes = fs::read_to_string(folder.join(FLUSHED_FILE))
        .ok()
        .and_then(|text| text.parse::<u64>().ok());
    let db = open_sled(folder)?;
    let counted = Checksum::counted_in(&db)?;
    Ok(match Checksum::stored_in(&db)? {
        Some(stored) => {
            stored.digest == counted.digest && stored.writes >= flushed_writes.unwrap_or(0)
        }
        None => flushed_writes.is_none(),
    })
}

impl CheckedDb {
    /// Opens the database in `folder`, which must be new, or have passed [`inspection::inspect`].
    pub fn open(folder: &Path) -> sled::Result<Self> {
        let db = open_sled(folder)?;
        let stored = Checksum::stored_in(&db)?;
        let checksum = match stored {
            Some(checksum) => checksum,
            None => Checksum::counted_in(&db)?,
        };
        let checked =
            Self { db, folder: folder.to_owned(), checksum: Arc::new(Mutex::new(checksum)) };
        if stored.is_none() {
            checked.apply(Batch::default())?;
            checked.flush()?;
        }
        Ok(checked)
    }

    /// Copies what is left of a database that [`inspection::inspect`] found incomplete.
    pub fn salvage_from(&self, folder: &Path) -> sled::Result<()> {
        for pair in open_sled(folder)?.iter() {
            let (key, value) = pair?;
            if key != CHECKSUM_KEY {
                self.insert(&key, &value)?;
            }
        }
        self.flush()
    }

    pub fn get(&self, key: impl AsRef<[u8]>) -> sled::Result<Option<sled::IVec>> {
        self.db.get(key)
    }

    pub fn range<K: AsRef<[u8]>>(&self, range: impl RangeBounds<K>) -> sled::Iter {
        self.db.range(range)
    }

    pub fn scan_prefix(&self, prefix: impl AsRef<[u8]>) -> sled::Iter {
        self.db.scan_prefix(prefix)
    }

    pub fn insert(&self, key: &[u8], value: &[u8]) -> sled::Result<()> {
        let mut batch = Batch::default();
        batch.insert(key, value);
        self.apply(batch)
    }

    pub fn apply(&self, batch: Batch) -> sled::Result<()> {
        let mut stored_checksum = lock(&self.checksum);
        let mut checksum = *stored_checksum;
        let mut changes = sled::Batch::default();
        for (key, value) in batch.0 {
            if let Some(old) = self.db.get(&key)? {
                checksum.toggle(&key, &old);
            }
            match value {
                Some(value) => {
                    checksum.toggle(&key, &value);
                    changes.insert(key, value);
                }
                None => changes.remove(key),
            }
        }
        checksum.writes += 1;
        changes.insert(CHECKSUM_KEY, checksum.encode());
        self.db.apply_batch(changes)?;
        *stored_checksum = checksum;
        Ok(())
    }

    pub fn flush(&self) -> sled::Result<()> {
        // The count is read before the flush, so the file never claims more than is on disk.
        let writes = lock(&self.checksum).writes;
        self.db.flush()?;
        Ok(fs::write(self.folder.join(FLUSHED_FILE), writes.to_string())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes three keys, lets `meddle` change the database without the checksum, and checks it.
    fn is_whole_after(meddle: impl FnOnce(&CheckedDb)) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let checked = CheckedDb::open(folder.path()).unwrap();
        for key in [b"a", b"b", b"c", b"a"] {
            checked.insert(key, b"value").unwrap();
        }
        checked.flush().unwrap();
        meddle(&checked);
        checked.db.flush().unwrap();
        // Sled lets go of its lock some time after it is dropped, so a copy is checked.
        let copy = tempfile::tempdir().unwrap();
        for name in ["conf", "db", FLUSHED_FILE] {
            fs::copy(folder.path().join(name), copy.path().join(name)).unwrap();
        }
        is_whole(copy.path()).unwrap()
    }

    #[test]
    fn a_missing_or_altered_key_and_an_earlier_state_are_noticed() {
        assert!(is_whole_after(|_| {}));
        assert!(!is_whole_after(|checked| drop(checked.db.remove(b"b"))));
        assert!(!is_whole_after(|checked| drop(checked.db.insert(b"b", b"other"))));
        assert!(!is_whole_after(|checked| checked.db.clear().unwrap()));
        assert!(!is_whole_after(
            |checked| fs::write(checked.folder.join(FLUSHED_FILE), "99").unwrap()
        ));
    }
}
