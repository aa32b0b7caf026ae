//! Storing and reading the output of a run (one attempt of a pod).
//!
//! The output is stored in segment files, of which only the newest are kept. An offset counts bytes
//! from the very beginning of the output, and each segment is named `output.N` for the offset at
//! which it starts. So a reader's offset stays valid when old segments are deleted, and the reader
//! can tell how much it has missed.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use allot_bus_schemas::limits::KIB;

use super::folder::create_private;

/// The limit on output is divided among this many segments, so deleting one loses a quarter of it.
const SEGMENTS_KEPT: u64 = 4;
const MAX_READ_BYTES: u64 = 256 * KIB as u64;
const COPY_INTERVAL: Duration = Duration::from_millis(500);

/// A file of this name marks a copy to which nothing more will be added.
const COMPLETE_MARKER: &str = "complete";

/// A file named with this prefix and a number says how many bytes at the end could not be stored.
const DROPPED_PREFIX: &str = "dropped.";

fn segment_path(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("output.{start}"))
}

/// Returns the offsets at which the kept segments start, in ascending order.
fn segment_starts(folder: &Path) -> Vec<u64> {
    let mut starts: Vec<_> = numbers_after("output.", folder).collect();
    starts.sort_unstable();
    starts
}

/// The numbers in the names of the files that start with the prefix.
fn numbers_after(prefix: &'static str, folder: &Path) -> impl Iterator<Item = u64> + use<> {
    let number =
        move |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(number)
}

struct Segment {
    start: u64,
    file: File,
}

/// Appends to the output in one folder.
struct Writer<'a> {
    folder: &'a Path,
    segment_bytes: u64,
    newest: Option<Segment>,
    /// The offset of the next byte.
    end: u64,
}

impl<'a> Writer<'a> {
    fn new(folder: &'a Path, limit_bytes: u64) -> Self {
        Self { folder, segment_bytes: (limit_bytes / SEGMENTS_KEPT).max(1), newest: None, end: 0 }
    }

    fn append(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let segment = match self.newest.take() {
                Some(segment) if self.end - segment.start < self.segment_bytes => segment,
                _ => self.start_segment()?,
            };
            let segment = self.newest.insert(segment);
            let used_bytes = self.end - segment.start;
            let free_bytes = (self.segment_bytes - used_bytes) as usize;
            let (fitting, rest) = data.split_at(data.len().min(free_bytes));
            if let Err(error) = segment.file.write_all_at(fitting, used_bytes) {
                // A part may have been written, and would be read in place of what comes next.
                segment.file.set_len(used_bytes)?;
                return Err(error);
            }
            self.end += fitting.len() as u64;
            data = rest;
        }
        Ok(())
    }

    /// Deletes the oldest segments, and then creates a new one.
    fn start_segment(&self) -> io::Result<Segment> {
        for start in segment_starts(self.folder).iter().rev().skip(SEGMENTS_KEPT as usize - 1) {
            fs::remove_file(segment_path(self.folder, *start))?;
        }
        Ok(Segment { start: self.end, file: create_private(&segment_path(self.folder, self.end))? })
    }
}

/// Stores what it reads from the source, until the source ends.
///
/// What cannot be stored is dropped, so that a full disk does not stall the program. A line in the
/// output then says how many bytes were dropped.
pub fn record(mut source: impl Read, folder: &Path, limit_bytes: u64) {
    let mut writer = Writer::new(folder, limit_bytes);
    let mut buffer = vec![0; 64 * KIB];
    let mut dropped_bytes = 0;
    loop {
        let data = match source.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => break,
            Ok(count) => &buffer[..count],
        };
        if dropped_bytes > 0 && writer.append(gap_notice(dropped_bytes).as_bytes()).is_err() {
            dropped_bytes += data.len() as u64;
            continue;
        }
        let end_before = writer.end;
        writer.append(data).ok();
        dropped_bytes = data.len() as u64 - (writer.end - end_before);
    }
    if dropped_bytes > 0 && writer.append(gap_notice(dropped_bytes).as_bytes()).is_err() {
        // An empty file needs no block, so even on a full disk its name can record how many bytes
        // are missing.
        create_private(&folder.join(format!("{DROPPED_PREFIX}{dropped_bytes}"))).ok();
    }
}

fn gap_notice(dropped_bytes: u64) -> String {
    format!(
        "\nallot: {dropped_bytes} bytes of output are missing here, since the node's disk had no \
         room for them\n"
    )
}

/// How many bytes at the very end of the output could not be stored.
pub fn dropped_at_end(folder: &Path) -> Option<u64> {
    numbers_after(DROPPED_PREFIX, folder).next()
}

pub fn stored_bytes(folder: &Path) -> u64 {
    segment_starts(folder)
        .into_iter()
        .flat_map(|start| fs::metadata(segment_path(folder, start)))
        .map(|file| file.len())
        .sum()
}

/// Copies the stored output to another folder as it grows. `recording` disconnects when the output
/// is complete.
///
/// The copy follows the stored output rather than the pod, so that slow or hung shared storage
/// never stalls the pod.
pub fn copy(folder: &Path, to: &Path, limit_bytes: u64, recording: &Receiver<()>) {
    let mut writer = Writer::new(to, limit_bytes);
    let mut catch_up = || -> io::Result<()> {
        loop {
            let (offset, data) = read(folder, writer.end)?;
            if writer.newest.is_none() {
                DirBuilder::new().recursive(true).mode(0o700).create(to)?;
            }
            if data.is_empty() {
                return Ok(());
            }
            if offset != writer.end {
                // The copy fell so far behind that the bytes in between have been deleted.
                writer.newest = None;
                writer.end = offset;
            }
            writer.append(&data)?;
        }
    };
    while recording.recv_timeout(COPY_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        catch_up().ok();
    }
    catch_up().and_then(|()| create_private(&to.join(COMPLETE_MARKER))).ok();
}

pub fn is_complete_copy(folder: &Path) -> bool {
    folder.join(COMPLETE_MARKER).exists()
}

/// Reads the first kept bytes at or after `offset`. Returns their real offset and the bytes.
pub fn read(folder: &Path, offset: u64) -> io::Result<(u64, Vec<u8>)> {
    let starts = segment_starts(folder);
    let first_wanted = starts.partition_point(|start| *start <= offset).saturating_sub(1);
    for start in &starts[first_wanted..] {
        let mut file = match File::open(segment_path(folder, *start)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        let offset = offset.max(*start);
        let mut data = Vec::new();
        file.seek(SeekFrom::Start((offset - start).min(file.metadata()?.len())))?;
        if file.take(MAX_READ_BYTES).read_to_end(&mut data)? > 0 {
            return Ok((offset, data));
        }
    }
    Ok((offset, Vec::new()))
}

/// Returns the offset at which the last `lines` lines begin. It is 0 if fewer lines are kept, so
/// that a reader learns of any gap.
pub fn start_of_tail(folder: &Path, lines: u32) -> io::Result<u64> {
    let mut lines_left = lines;
    let mut is_last_byte = true;
    for start in segment_starts(folder).into_iter().rev() {
        let Ok(file) = File::open(segment_path(folder, start)) else { break };
        let mut unread_bytes = file.metadata()?.len();
        while unread_bytes > 0 {
            let mut data = vec![0; unread_bytes.min(MAX_READ_BYTES) as usize];
            unread_bytes -= data.len() as u64;
            file.read_exact_at(&mut data, unread_bytes)?;
            for (index, byte) in data.iter().enumerate().rev() {
                // The very last byte ends a line, whatever it is.
                if is_last_byte || *byte == b'\n' {
                    if lines_left == 0 {
                        return Ok(start + unread_bytes + index as u64 + 1);
                    }
                    lines_left -= 1;
                }
                is_last_byte = false;
            }
        }
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_output_keeps_only_its_newest_segments_and_their_offsets() {
        let folder = tempfile::tempdir().unwrap();
        record(io::repeat(b'x').take(500).chain(b"end".as_slice()), folder.path(), 400);
        assert_eq!(segment_starts(folder.path()), [200, 300, 400, 500]);
        assert_eq!(read(folder.path(), 0).unwrap().0, 200);
        assert_eq!(read(folder.path(), 499).unwrap(), (499, b"x".to_vec()));
        assert_eq!(read(folder.path(), 500).unwrap(), (500, b"end".to_vec()));
        assert_eq!(read(folder.path(), u64::MAX).unwrap(), (u64::MAX, Vec::new()));
    }

    #[test]
    fn a_tail_counts_lines_across_segments_with_or_without_a_last_newline() {
        for text in ["aaa\nbbb\nccc\n", "aaa\nbbb\ncccc"] {
            let folder = tempfile::tempdir().unwrap();
            record(text.as_bytes(), folder.path(), 20);
            assert_eq!(
                [0, 1, 2, 3, 9].map(|lines| start_of_tail(folder.path(), lines).unwrap()),
                [12, 8, 4, 0, 0]
            );
        }
    }
}
