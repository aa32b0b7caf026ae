//! Waiting while the disk of this projections service is full.

use std::{io::Write, path::Path, time::Duration};

use allot_bus_schemas::{Refusal, limits::MIB};
use tokio::{task::block_in_place, time::sleep};

/// With less than this free, a service that restarted would soon fill the disk again.
const MIN_FREE_BYTES: usize = MIB;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Returns the refusal for a query that needs a store which is not open yet.
pub(crate) fn not_open(store: &str) -> Refusal {
    Refusal::unavailable(format!(
        "{store} is not open yet; try again, and if it lasts, see whether the disk of projections \
         is full"
    ))
}

/// Finds out whether the folder has free space by writing a temporary file there.
pub(crate) fn has_free_space(folder: &Path) -> bool {
    block_in_place(|| tempfile::tempfile_in(folder)?.write_all(&vec![1; MIN_FREE_BYTES])).is_ok()
}

pub(crate) async fn wait_for_free_space(folder: &Path) {
    while !has_free_space(folder) {
        sleep(POLL_INTERVAL).await;
    }
}
