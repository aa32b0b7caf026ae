//! Whether a disk has room left.

use std::path::Path;

use allot_bus_schemas::{Finding, units::format_bytes};
use nix::sys::statvfs::statvfs;

/// A disk with less than this free is short of room, and takes no new work. On a small disk it is a tenth.
const RESERVE_BYTES: u64 = 1 << 30;

/// A disk is full when only this fraction of its reserve is left: writes are failing, or are about to.
const FULL_DIVISOR: u64 = 8;

/// About what starting ten pods takes.
const RESERVE_INODES: u64 = 100;

#[derive(Clone, Copy)]
pub struct Space {
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    is_out_of_inodes: bool,
}

impl Space {
    /// Of the disk that the folder is on, or would be created on.
    pub fn of(folder: &Path) -> Option<Self> {
        let disk = folder.ancestors().find_map(|folder| statvfs(folder).ok())?;
        Some(Self {
            free_bytes: disk.blocks_available() * disk.fragment_size(),
            reserve_bytes: RESERVE_BYTES.min(disk.blocks() * disk.fragment_size() / 10),
            is_out_of_inodes: disk.files() > 0 && disk.files_available() < RESERVE_INODES,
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

    /// How much can be written before the disk is short of room.
    pub fn spare_bytes(self) -> u64 {
        self.free_bytes.saturating_sub(self.reserve_bytes)
    }

    /// How much must be deleted before it no longer is.
    pub fn lacking_bytes(self) -> u64 {
        self.reserve_bytes.saturating_sub(self.free_bytes)
    }
}

/// Its message has no amount that changes, since each change of a node's findings is an event.
pub fn shortage(folder: &Path) -> Option<Finding> {
    let space = Space::of(folder).filter(|space| space.is_short())?;
    let reserve = format_bytes(space.reserve_bytes);
    let message =
        format!("{} has under {reserve} free, or no room for more files", folder.display());
    Some(Finding::new("disk-full", message, "make room there, such as by removing unused images"))
}
