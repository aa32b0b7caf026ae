//! The files that hold a backup's commits.
//!
//! Each file is named for the position (the number in the log) of its first commit, and only the
//! last file ever grows. A file has one record for each commit. A record is the commit's length as
//! four big-endian bytes, its SHA-256, and its bytes as the log has them.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use allot_bus_schemas::limits::MIB;
use anyhow::Context;

use super::{private_file, sync_folder};
use crate::Stored;

/// A file takes no more commits once it is this large. This is also the most that has to be copied
/// again after a backup is interrupted.
const MAX_FILE_BYTES: u64 = 64 * MIB as u64;

/// A commit fits in one message of the bus, so a greater length means that the record is damaged.
const MAX_COMMIT_BYTES: u64 = MIB as u64;

const HEADER_BYTES: u64 = 4 + 32;

/// The offset just after a record, in one of the files.
#[derive(Clone, Copy)]
pub struct Place {
    /// The position that the file is named for.
    file: u64,
    offset: u64,
}

impl Place {
    fn path(self, folder: &Path) -> PathBuf {
        folder.join(format!("{:020}.commits", self.file))
    }
}

pub struct Reader {
    folder: PathBuf,
    file: Option<BufReader<File>>,
    /// The position of the commit that was read last.
    position: u64,
    pub place: Place,
}

impl Reader {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, file: None, position: 0, place: Place { file: 1, offset: 0 } }
    }

    /// Returns the next commit, or `None` at the end. A damaged record gives a commit that will
    /// fail to verify.
    pub fn next_commit(&mut self) -> anyhow::Result<Option<Stored>> {
        let read = self.read();
        read.with_context(|| format!("cannot read {}", self.place.path(&self.folder).display()))
    }

    fn read(&mut self) -> io::Result<Option<Stored>> {
        self.position += 1;
        let has_more = self
            .file
            .as_mut()
            .map_or(Ok(false), |file| file.fill_buf().map(|rest| !rest.is_empty()))?;
        let file = match self.file.as_mut().filter(|_| has_more) {
            Some(file) => file,
            None => {
                self.place = Place { file: self.position, offset: 0 };
                match File::open(self.place.path(&self.folder)) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                    opened => self.file.insert(BufReader::with_capacity(MIB, opened?)),
                }
            }
        };
        let mut length = [0; 4];
        let mut hash = [0; 32];
        let mut bytes = Vec::new();
        match file.read_exact(&mut length).and_then(|()| file.read_exact(&mut hash)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            read => read?,
        }
        let length = u64::from(u32::from_be_bytes(length));
        file.take(length.min(MAX_COMMIT_BYTES)).read_to_end(&mut bytes)?;
        self.place.offset += HEADER_BYTES + length;
        let stated_hash = (bytes.len() as u64 == length).then(|| hex::encode(hash));
        Ok(Some(Stored { position: self.position, bytes: bytes.into(), stated_hash }))
    }
}

pub struct Writer {
    folder: PathBuf,
    file: BufWriter<File>,
    place: Place,
    max_file_bytes: u64,
}

impl Writer {
    /// Continues writing at this offset, and truncates what an interrupted backup has left after
    /// it.
    pub fn at(folder: PathBuf, place: Place) -> io::Result<Self> {
        let mut file = private_file(&place.path(&folder))?;
        file.set_len(place.offset)?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self {
            folder,
            file: BufWriter::with_capacity(MIB, file),
            place,
            max_file_bytes: MAX_FILE_BYTES,
        })
    }

    pub fn is_full(&self) -> bool {
        self.place.offset >= self.max_file_bytes
    }

    pub fn add(&mut self, position: u64, commit: &[u8], hash: &[u8; 32]) -> io::Result<()> {
        if self.is_full() {
            self.sync()?;
            let next = Self::at(self.folder.clone(), Place { file: position, offset: 0 })?;
            self.file = next.file;
            self.place = next.place;
        }
        self.place.offset += HEADER_BYTES + commit.len() as u64;
        self.file.write_all(&(commit.len() as u32).to_be_bytes())?;
        self.file.write_all(hash)?;
        self.file.write_all(commit)
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        sync_folder(&self.folder)
    }
}

#[cfg(test)]
mod tests {
    use crate::hash;

    use super::*;

    /// Appends to the first `kept` commits, in files of two commits each. Returns all the commits.
    fn write_after(folder: &Path, kept: u64, commits: &[&str]) -> Vec<String> {
        let mut reader = Reader::new(folder.to_owned());
        for _ in 0..kept {
            reader.next_commit().unwrap().unwrap();
        }
        let mut writer = Writer {
            max_file_bytes: 2 * HEADER_BYTES,
            ..Writer::at(folder.to_owned(), reader.place).unwrap()
        };
        for (position, commit) in (kept + 1..).zip(commits) {
            writer.add(position, commit.as_bytes(), &hash(commit.as_bytes())).unwrap();
        }
        writer.sync().unwrap();
        let mut reader = Reader::new(folder.to_owned());
        let all = std::iter::from_fn(|| reader.next_commit().unwrap())
            .take(kept as usize + commits.len());
        all.inspect(|stored| assert_eq!(stored.stated_hash, Some(hex::encode(hash(&stored.bytes)))))
            .map(|stored| String::from_utf8_lossy(&stored.bytes).into_owned())
            .collect()
    }

    #[test]
    fn writing_goes_on_after_any_commit_whatever_was_left_beyond_it() {
        for kept in 0..=5 {
            let (folder, first) = (tempfile::tempdir().unwrap(), ["a", "b", "c", "d", "e"]);
            assert_eq!(write_after(folder.path(), 0, &first), first);
            assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 3);
            let more = ["xx", "yy", "zz"];
            assert_eq!(
                write_after(folder.path(), kept as u64, &more),
                [&first[..kept], &more].concat()
            );
        }
    }
}
