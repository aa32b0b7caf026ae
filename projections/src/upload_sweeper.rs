//! Deleting the uploads (users' folders, stored on the bus) that no workload uses any more.

use std::sync::Arc;

use allot_bus::clock::wall_clock;
use allot_bus_schemas::Refusal;
use allot_event_log::{
    Log,
    uploads::{UNUSED_GRACE_PERIOD, Uploads},
};

use crate::live::Live;

/// Sweeps at intervals, and never returns.
pub async fn run(uploads: Uploads, live: Arc<Live>, log: Log) {
    loop {
        tokio::time::sleep(UNUSED_GRACE_PERIOD).await;
        // A sweep fails until the first upload creates the JetStream stream. Any failure is
        // ignored, because the next sweep does the same work.
        sweep(&uploads, &live, &log).await.ok();
    }
}

async fn sweep(uploads: &Uploads, live: &Live, log: &Log) -> Result<(), Refusal> {
    // A state that lags behind the log would lack the workloads that use the newest uploads.
    live.progress.reach(log.head().await?).await?;
    let stored_before = wall_clock() - UNUSED_GRACE_PERIOD.as_millis() as i64;
    uploads.sweep(&live.state(), stored_before).await
}
