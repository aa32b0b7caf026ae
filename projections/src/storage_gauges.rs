//! The gauges that give an operator early warning about the log: its size, disk, replicas and
//! backups.

use std::{path::PathBuf, time::Duration};

use allot_bus_schemas::Reading;
use allot_event_log::{Log, last_backup};
use nix::sys::statvfs::statvfs;
use tokio::{sync::watch, time::sleep};

/// Prometheus usually scrapes less often than this, and each reading takes three bus requests.
const READ_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct StorageGauges {
    pub log: Log,
    /// The service's data folder. On a host from `allot init`, it is on the same disk as the bus.
    pub folder: PathBuf,
    pub max_store_bytes: Option<u64>,
}

impl StorageGauges {
    pub async fn keep_reading(self, readings: watch::Sender<Vec<Reading>>) {
        loop {
            readings.send_replace(self.read().await);
            sleep(READ_INTERVAL).await;
        }
    }

    /// A gauge that cannot be read is left out.
    async fn read(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        let mut add = |name, help, value| readings.push(Reading::gauge(name, help, &[], value));
        let damaged = self.log.replica_warnings().len();
        add("log_replicas_damaged", "Replicas that it has found damaged", damaged as f64);
        if let Ok(account) = self.log.jetstream.query_account().await {
            // The NATS account's figure counts every replica (each server's copy).
            let bytes = account.storage / self.log.replicas as u64;
            add(
                "bus_store_bytes",
                "What each replica stores of the log and the uploads",
                bytes as f64,
            );
        }
        let disk = self.disk();
        if let Some(disk) = &disk {
            add("disk_size_bytes", "The size of its disk", disk.size_bytes as f64);
            add("disk_free_bytes", "What is free on its disk", disk.free_bytes as f64);
        }
        if let Some(limit) = self.max_store_bytes.or(disk.map(|disk| disk.size_bytes)) {
            add(
                "bus_store_limit_bytes",
                "The limit that `allot init` set, or else the size of its disk",
                limit as f64,
            );
        }
        if let Ok(time) = last_backup::read(&self.log).await {
            let seconds = time.unwrap_or(0) as f64 / 1000.0;
            add(
                "last_backup_timestamp_seconds",
                "When the last backup ended, or 0 if there has been none",
                seconds,
            );
        }
        readings
    }

    fn disk(&self) -> Option<Disk> {
        let statistics = statvfs(&self.folder).ok()?;
        let block_bytes = statistics.fragment_size();
        Some(Disk {
            size_bytes: statistics.blocks() * block_bytes,
            free_bytes: statistics.blocks_available() * block_bytes,
        })
    }

    /// Warns if the bus's storage limit exceeds the disk. `allot init` sets the limit without
    /// seeing the disks.
    pub fn warning(&self, service: &str) -> Option<String> {
        if self.max_store_bytes? < self.disk()?.size_bytes {
            return None;
        }
        Some(format!(
            "the bus may store more than the disk of {service} holds; run `allot init` with a \
             lower --max-store, or enlarge the disk"
        ))
    }
}

struct Disk {
    size_bytes: u64,
    free_bytes: u64,
}
