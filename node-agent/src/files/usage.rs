//! How much disk space a folder takes.

use std::{
    fs::Metadata,
    iter::Sum,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use walkdir::WalkDir;

/// Files that changed within this time are taken to be what is filling a disk. It is long enough to
/// catch a slow writer.
pub const RECENT: Duration = Duration::from_secs(600);

/// Even an empty file takes an inode, so each counts as one block at least.
const BLOCK_BYTES: u64 = 4_096;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    /// The part of `bytes` that is in [recently](RECENT) changed files.
    pub recent_bytes: u64,
}

impl Usage {
    /// Measures everything beneath a folder. What cannot be read is not counted.
    pub fn of_tree(root: &Path) -> Self {
        entries_in(root).map(|(_, metadata)| Self::of_file(&metadata)).sum()
    }

    pub fn of_file(metadata: &Metadata) -> Self {
        // The hard links to a file share its blocks, which `stat` counts in units of 512 bytes.
        let links = if metadata.is_file() { metadata.nlink().max(1) } else { 1 };
        let bytes = (metadata.blocks() * 512 / links).max(BLOCK_BYTES);
        Self { bytes, recent_bytes: if is_recent(metadata) { bytes } else { 0 } }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        usages.fold(Self::default(), |total, usage| Self {
            bytes: total.bytes + usage.bytes,
            recent_bytes: total.recent_bytes + usage.recent_bytes,
        })
    }
}

pub fn is_recent(metadata: &Metadata) -> bool {
    metadata.modified().is_ok_and(|time| time.elapsed().unwrap_or_default() < RECENT)
}

/// Lists everything beneath the root that is on the same file system, and follows no link.
pub fn entries_in(root: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> {
    let walk = WalkDir::new(root).min_depth(1).same_file_system(true).into_iter().flatten();
    walk.filter_map(|entry| entry.metadata().ok().map(|metadata| (entry.into_path(), metadata)))
}
