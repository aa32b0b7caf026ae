//! A run's output, in segments of which only the newest are kept. Offsets count from its very beginning, and each segment
//! is named for the offset at which it starts.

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

const SEGMENTS_KEPT: u64 = 4;
const READ_BYTES: u64 = 256 * KIB as u64;
const COPY_EVERY: Duration = Duration::from_millis(500);

/// In a copy, once nothing more will come.
const COMPLETE: &str = "complete";

/// With a number of bytes after it: the end of the output was dropped.
const DROPPED: &str = "dropped.";

fn segment(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("output.{start}"))
}

/// In order.
fn starts(folder: &Path) -> Vec<u64> {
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

struct Segments<'a> {
    folder: &'a Path,
    segment_bytes: u64,
    /// With the offset at which it starts.
    newest: Option<(u64, File)>,
    end: u64,
}

impl<'a> Segments<'a> {
    fn new(folder: &'a Path, limit: u64) -> Self {
        Self { folder, segment_bytes: (limit / SEGMENTS_KEPT).max(1), newest: None, end: 0 }
    }

    fn append(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let (start, file) = match self
                .newest
                .take()
                .filter(|(start, _)| self.end - start < self.segment_bytes)
            {
                Some(newest) => self.newest.insert(newest),
                None => {
                    for old in starts(self.folder).iter().rev().skip(SEGMENTS_KEPT as usize - 1) {
                        fs::remove_file(segment(self.folder, *old))?;
                    }
                    self.newest.insert((self.end, create_private(&segment(self.folder, self.end))?))
                }
            };
            let (fitting, rest) =
                data.split_at(data.len().min((*start + self.segment_bytes - self.end) as usize));
            if let Err(error) = file.write_all_at(fitting, self.end - *start) {
                // A part of it may have been written, and would be read in the place of what comes next.
                return file.set_len(self.end - *start).and(Err(error));
            }
            (self.end, data) = (self.end + fitting.len() as u64, rest);
        }
        Ok(())
    }
}

/// Copies until the source ends.
///
/// What cannot be stored is dropped, so that a full disk does not stall the program. A line in its place says how much.
pub fn record(mut source: impl Read, folder: &Path, limit: u64) {
    let mut segments = Segments::new(folder, limit);
    let mut buffer = vec![0; 64 * KIB];
    let mut dropped_bytes = 0;
    loop {
        let data = match source.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => break,
            Ok(count) => &buffer[..count],
        };
        if dropped_bytes > 0 && segments.append(gap_notice(dropped_bytes).as_bytes()).is_err() {
            dropped_bytes += data.len() as u64;
            continue;
        }
        let end_before = segments.end;
        segments.append(data).ok();
        dropped_bytes = data.len() as u64 - (segments.end - end_before);
    }
    if dropped_bytes > 0 && segments.append(gap_notice(dropped_bytes).as_bytes()).is_err() {
        // An empty file needs no block, so its name can still say where the output should have ended.
        create_private(&folder.join(format!("{DROPPED}{dropped_bytes}"))).ok();
    }
}

fn gap_notice(dropped_bytes: u64) -> String {
    format!(
        "\nallot: {dropped_bytes} bytes of output are missing here, since the node's disk had no room for them\n"
    )
}

/// How many bytes at the very end of the output could not be stored.
pub fn dropped_at_end(folder: &Path) -> Option<u64> {
    numbers_after(DROPPED, folder).next()
}

pub fn stored_bytes(folder: &Path) -> u64 {
    starts(folder)
        .into_iter()
        .flat_map(|start| fs::metadata(segment(folder, start)))
        .map(|file| file.len())
        .sum()
}

/// Follows the recorded output, so that slow or hung storage holds up nothing. `recording` closes when that is whole.
pub fn copy(folder: &Path, to: &Path, limit: u64, recording: &Receiver<()>) {
    let mut segments = Segments::new(to, limit);
    let mut catch_up = || -> io::Result<()> {
        loop {
            let (offset, data) = read(folder, segments.end)?;
            if segments.newest.is_none() {
                DirBuilder::new().recursive(true).mode(0o700).create(to)?;
            }
            if data.is_empty() {
                return Ok(());
            }
            if offset != segments.end {
                (segments.newest, segments.end) = (None, offset);
            }
            segments.append(&data)?;
        }
    };
    while recording.recv_timeout(COPY_EVERY) == Err(RecvTimeoutError::Timeout) {
        catch_up().ok();
    }
    catch_up().and_then(|()| create_private(&to.join(COMPLETE))).ok();
}

pub fn is_complete_copy(folder: &Path) -> bool {
    folder.join(COMPLETE).exists()
}

/// The next bytes that are still kept, and their offset.
pub fn read(folder: &Path, offset: u64) -> io::Result<(u64, Vec<u8>)> {
    let starts = starts(folder);
    for start in &starts[starts.partition_point(|start| *start <= offset).saturating_sub(1)..] {
        let mut file = match File::open(segment(folder, *start)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        let (offset, mut data) = (offset.max(*start), Vec::new());
        file.seek(SeekFrom::Start((offset - start).min(file.metadata()?.len())))?;
        if file.take(READ_BYTES).read_to_end(&mut data)? > 0 {
            return Ok((offset, data));
        }
    }
    Ok((offset, Vec::new()))
}

/// The offset at which the last lines begin. It is 0 if fewer lines are kept, so that a reader learns of any gap.
pub fn start_of_tail(folder: &Path, mut lines: u32) -> io::Result<u64> {
    let mut at_end = true;
    for start in starts(folder).into_iter().rev() {
        let Ok(file) = File::open(segment(folder, start)) else { break };
        let mut left = file.metadata()?.len();
        while left > 0 {
            let mut data = vec![0; left.min(READ_BYTES) as usize];
            left -= data.len() as u64;
            file.read_exact_at(&mut data, left)?;
            for (place, byte) in data.iter().enumerate().rev() {
                // The very last byte ends a line, whatever it is.
                if std::mem::take(&mut at_end) || *byte == b'\n' {
                    let Some(fewer) = lines.checked_sub(1) else {
                        return Ok(start + left + place as u64 + 1);
                    };
                    lines = fewer;
                }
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
        assert_eq!(starts(folder.path()), [200, 300, 400, 500]);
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
