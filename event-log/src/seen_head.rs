//! The newest commit that a service has seen, kept in a file apart from the log.
//!
//! The file is one line of fixed length: `POSITION:HASH INCARNATION CHECKSUM`. It is overwritten in
//! place after each commit, which takes microseconds, outlives the process, and works on a full
//! disk.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use allot_domain::State;
use serde::{Deserialize, Serialize};

use crate::hash;

const FILE: &str = "head";

/// Identifies a commit by its position in the log and its hash. The incarnation, which each restore
/// raises, is compared first, because a restored log may reuse positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeenHead {
    pub incarnation: u64,
    pub position: u64,
    pub hash: [u8; 32],
}

impl SeenHead {
    pub fn of(state: &State) -> Self {
        Self {
            incarnation: state.incarnation,
            position: state.head.position,
            hash: state.head.hash,
        }
    }

    /// Reads the head that a service last recorded in its `folder`. A damaged file is ignored,
    /// since it says nothing about the log.
    pub fn read(folder: &Path) -> Option<Self> {
        let path = folder.join(FILE);
        let bytes = fs::read(&path).ok().filter(|bytes| !bytes.is_empty())?;
        let head = Self::parse(&String::from_utf8_lossy(&bytes));
        if head.is_none() {
            tracing::warn!("ignoring the damaged {}", path.display());
        }
        head
    }

    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split([':', ' ']);
        let position = fields.next()?.parse().ok()?;
        let hash = hex::decode(fields.next()?).ok()?.try_into().ok()?;
        let incarnation = fields.next()?.parse().ok()?;
        let head = Self { incarnation, position, hash };
        text.starts_with(&head.line()).then_some(head)
    }

    fn line(&self) -> String {
        let fields =
            format!("{:020}:{} {:020}", self.position, hex::encode(self.hash), self.incarnation);
        format!("{fields} {}\n", hex::encode(&hash(fields.as_bytes())[..4]))
    }
}

pub(crate) struct HeadFile {
    folder: PathBuf,
    inner: Mutex<Inner>,
}

struct Inner {
    head: SeenHead,
    file: Option<File>,
    is_synced: bool,
    /// The log lacks this head, so nothing that is read from the log may replace it.
    is_pinned: bool,
    /// Why the last write failed.
    failure: Option<io::Error>,
}

impl HeadFile {
    pub fn new(folder: &Path, head: SeenHead) -> Self {
        let inner = Inner { head, file: None, is_synced: true, is_pinned: false, failure: None };
        Self { folder: folder.to_owned(), inner: Mutex::new(inner) }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn head(&self) -> SeenHead {
        self.lock().head
    }

    /// Records the head, unless the file has a newer one or is pinned.
    pub fn advance(&self, head: SeenHead) {
        let mut inner = self.lock();
        if head > inner.head && !inner.is_pinned {
            inner.store(&self.folder, head);
        }
    }

    /// Records a head that the log has lost, and keeps later heads from replacing it.
    pub fn pin(&self, head: SeenHead) {
        let mut inner = self.lock();
        inner.store(&self.folder, head);
        inner.is_pinned = true;
    }

    /// Makes the recorded head survive a power cut. This blocks, but not while it holds the lock.
    pub fn sync(&self) {
        if !std::mem::replace(&mut self.lock().is_synced, true)
            && let Err(error) = File::open(self.folder.join(FILE)).and_then(|file| file.sync_data())
        {
            self.lock().failure.get_or_insert(error);
        }
    }

    pub fn warning(&self) -> Option<String> {
        let folder = self.folder.display();
        self.lock().failure.as_ref().map(|error| {
            format!(
                "the log's head cannot be kept in {folder} ({error}), so lost commits may go \
                 unnoticed after a restart; make room there, or give the service a --dir that it \
                 may write in"
            )
        })
    }
}

impl Inner {
    fn store(&mut self, folder: &Path, head: SeenHead) {
        self.head = head;
        self.is_synced = false;
        self.failure = self.write(folder).err();
    }

    fn write(&mut self, folder: &Path) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                fs::create_dir_all(folder)?;
                self.file.insert(
                    File::options()
                        .write(true)
                        .create(true)
                        .truncate(false)
                        .open(folder.join(FILE))?,
                )
            }
        };
        file.write_all_at(self.head.line().as_bytes(), 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_only_moves_on_and_is_not_believed_once_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let file = HeadFile::new(folder.path(), SeenHead::default());
        let head = |incarnation, position| SeenHead { incarnation, position, hash: [7; 32] };
        file.advance(head(1, 9));
        file.advance(head(1, 8));
        assert_eq!(SeenHead::read(folder.path()), Some(head(1, 9)));
        file.advance(head(2, 3));
        assert_eq!(SeenHead::read(folder.path()), Some(head(2, 3)));

        fs::write(folder.path().join(FILE), head(2, 3).line().replace("03:", "93:")).unwrap();
        assert_eq!(SeenHead::read(folder.path()), None);
    }
}
