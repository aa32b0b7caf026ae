//! Tells whether a disk has space left. A disk is *short* of space when less than its reserve is
//! free, and *full* when only a small part of the reserve is.

use std::path::Path;

use allot_bus_schemas::{Finding, units::format_bytes};
use nix::sys::statvfs::statvfs;

/// A node whose disk has less than this free takes no new work. On a small disk, the reserve is a
/// tenth of the disk instead.
const RESERVE_BYTES: u64 = 1 << 30;

/// A disk is full when less than its reserve divided by this number is free. Writes are then
/// failing, or are about to.
const FULL_DIVISOR: u64 = 8;

/// Starting ten pods takes about this many inodes.
const RESERVE_INODES: u64 = 100;

#[derive(Clone, Copy)]
pub struct Space {
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    is_out_of_inodes: bool,
}

impl Space {
    /// Reads the disk that the folder is on, or would be created on.
    pub fn of(folder: &Path) -> Option<Self> {
        let disk = folder.ancestors().find_map(|folder| statvfs(folder).ok())?;
        let counts_inodes = disk.files() > 0;
        Some(Self {
            free_bytes: disk.blocks_available() * disk.fragment_size(),
            reserve_bytes: RESERVE_BYTES.min(disk.blocks() * disk.fragment_size() / 10),
            is_out_of_inodes: counts_inodes && disk.files_available() < RESERVE_INODES,
        })
    }

    pub fn is_short(self) -> bool {
        self.free_bytes < self.reserve_bytes || self.is_out_of_inodes
    }

    pub fn full_below_bytes(self) -> u64 {
        self.reserve_bytes / FULL_DIVISOR
    }

    pub fn is_full(self) -> bool {
        self.free_bytes < self.full_below_bytes() || self.is_out_of_inodes
    }

    /// Returns how much can be written before the disk is short of space.
    pub fn spare_bytes(self) -> u64 {
        self.free_bytes.saturating_sub(self.reserve_bytes)
    }

    /// Returns how much must be deleted until the disk has its whole reserve again.
    pub fn lacking_bytes(self) -> u64 {
        self.reserve_bytes.saturating_sub(self.free_bytes)
    }
}

/// Returns a finding if the folder's disk is short of space. The message leaves out how much is
/// free, because each change to a node's findings becomes an event in the log.
pub fn shortage(folder: &Path) -> Option<Finding> {
    let space = Space::of(folder)?;
    if !space.is_short() {
        return None;
    }
    let reserve = format_bytes(space.reserve_bytes);
    let message =
        format!("{} has under {reserve} free, or no room for more files", folder.display());
    Some(Finding::new("disk-full", message, "make room there, such as by removing unused images"))
}
