//! Whether a disk has room left.

use std::path::Path;

use allot_bus_schemas::{Finding, units::format_bytes};
use nix::sys::statvfs::statvfs;

/// Or a tenth of a small disk.
const LEAST_FREE_BYTES: u64 = 1 << 30;

/// Its message has no amount that changes, since each change of a node's findings is an event.
pub fn shortage(folder: &Path) -> Option<Finding> {
    let disk = folder.ancestors().find_map(|folder| statvfs(folder).ok())?;
    let least = LEAST_FREE_BYTES.min(disk.blocks() * disk.fragment_size() / 10);
    let is_short =
        disk.blocks_available() * disk.fragment_size() < least || (disk.files() > 0 && disk.files_available() < 100);
    let message = format!("{} has under {} free, or no room for more files", folder.display(), format_bytes(least));
    is_short.then(|| Finding::new("disk-full", message, "make room there, such as by removing unused images"))
}
