//! Waiting while the disk of this projections service is full.

use std::{io::Write, path::Path, time::Duration};

use allot_bus_schemas::{Refusal, limits::MIB};
use tokio::{task::block_in_place, time::sleep};

/// With less than this free, a service that started again would soon be out of room again.
const ROOM_BYTES: usize = MIB;
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(crate) fn not_open(name: &str) -> Refusal {
    Refusal::unavailable(format!(
        "{name} is not open yet; try again, and if it lasts, see whether the disk of projections is full"
    ))
}

pub(crate) fn has_room(folder: &Path) -> bool {
    block_in_place(|| tempfile::tempfile_in(folder)?.write_all(&vec![1; ROOM_BYTES])).is_ok()
}

/// Returns once files can be written in the folder.
pub(crate) async fn wait_for_room(folder: &Path) {
    while !has_room(folder) {
        sleep(LOOK_EVERY).await;
    }
}
