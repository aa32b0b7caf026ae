//! A run's output, in numbered segments of which only the newest are kept. Offsets count from its very beginning.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use allot_bus_schemas::limits::{KIB, MIB};

const SEGMENT_BYTES: u64 = 16 * MIB as u64;
const SEGMENTS_KEPT: u64 = 4;
const READ_BYTES: u64 = 256 * KIB as u64;

fn segment(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("output.{number}"))
}

/// Copies until the source ends. What cannot be stored is dropped, so that a full disk does not stall the program.
pub fn record(mut source: impl Read, folder: &Path) {
    let mut buffer = vec![0; 64 * KIB];
    let (mut offset, mut file) = (0, None);
    loop {
        let (number, within) = (offset / SEGMENT_BYTES, offset % SEGMENT_BYTES);
        let room = buffer.len().min((SEGMENT_BYTES - within) as usize);
        let count = match source.read(&mut buffer[..room]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return,
            Ok(count) => count,
        };
        if within == 0 {
            number.checked_sub(SEGMENTS_KEPT).and_then(|oldest| fs::remove_file(segment(folder, oldest)).ok());
            file = File::create(segment(folder, number)).ok();
        }
        if file.as_ref().is_some_and(|file| file.write_all_at(&buffer[..count], within).is_ok()) {
            offset += count as u64;
        }
    }
}

/// The next bytes that are still kept, and their offset.
pub fn read(folder: &Path, offset: u64) -> io::Result<(u64, Vec<u8>)> {
    let numbered = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("output.")?.parse::<u64>().ok();
    let mut numbers: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(numbered).collect();
    numbers.sort_unstable();
    for number in numbers.into_iter().filter(|number| *number >= offset / SEGMENT_BYTES) {
        let mut file = match File::open(segment(folder, number)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        let offset = offset.max(number.saturating_mul(SEGMENT_BYTES));
        file.seek(SeekFrom::Start(offset % SEGMENT_BYTES))?;
        let mut data = Vec::new();
        file.take(READ_BYTES).read_to_end(&mut data)?;
        return Ok((offset, data));
    }
    Ok((offset, Vec::new()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_output_keeps_only_its_newest_segments_and_their_offsets() {
        let folder = tempfile::tempdir().unwrap();
        let length = 5 * SEGMENT_BYTES;
        record(io::repeat(b'x').take(length).chain(b"end".as_slice()), folder.path());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count() as u64, SEGMENTS_KEPT);
        assert_eq!(read(folder.path(), 0).unwrap().0, 2 * SEGMENT_BYTES);
        assert_eq!(read(folder.path(), length - 1).unwrap(), (length - 1, b"x".to_vec()));
        assert_eq!(read(folder.path(), length).unwrap(), (length, b"end".to_vec()));
    }
}
