//! Backups, restores, and recovery from a damaged or lost log.

mod losses;
mod replicas;
mod restoring;
mod saving;
mod usage;

use std::{
    fs,
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

use super::cluster::{Background, Cluster, wait_until};

/// Backing up and restoring access the log directly, which requires a service's credentials.
const AS_SERVICE: &str = "--config state/config/projections.json";

impl Cluster {
    /// Creates or extends the backup in this folder, and returns its summary.
    #[track_caller]
    fn back_up(&self, folder: &str) -> Value {
        self.ask(&format!("backup {folder} {AS_SERVICE}"))
    }

    /// Empties the bus's store, as if its disk had been replaced. The cluster must be stopped.
    fn erase_bus_store(&self) {
        fs::remove_dir_all(self.layout.bus()).unwrap();
        fs::create_dir(self.layout.bus()).unwrap();
    }

    /// Returns the folder in which a NATS server keeps the log's messages. Replicas count from 0,
    /// so replica 0 is the server `bus-1`.
    fn stream_folder(&self, replica: usize) -> PathBuf {
        let accounts =
            fs::read_dir(self.layout.of_replica("bus", replica).join("jetstream")).unwrap();
        accounts
            .map(|account| account.unwrap().path().join("streams/ALLOT/msgs"))
            .find(|path| path.exists())
            .unwrap()
    }

    /// Returns a replica's first file of messages, which holds all of a test's short log.
    fn first_block(&self, replica: usize) -> PathBuf {
        self.stream_folder(replica).join("1.blk")
    }

    /// Starts the NATS server of a stopped cluster, without any of Allot's services.
    fn start_bus_alone(&self) -> Background {
        let server = Command::new(allot_deploy::nats_server::find().unwrap())
            .arg("--config")
            .arg(self.layout.config("bus.conf"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let address = self.admin().config.bus[0].replace("nats://", "");
        wait_until("the bus", || TcpStream::connect(&address).is_ok());
        Background(server)
    }

    /// Asserts that the command is refused, with a message that contains `expected`.
    #[track_caller]
    fn assert_refusal_contains(&self, line: &str, expected: &str) {
        let (_, message) = self.refusal(line);
        assert!(message.contains(expected), "{message}");
    }
}

/// Flips one bit in a file, at the first occurrence of `marker`.
fn damage(file: &Path, marker: &str) {
    let mut bytes = fs::read(file).unwrap();
    let offset = bytes.windows(marker.len()).position(|window| window == marker.as_bytes());
    bytes[offset.unwrap()] ^= 1;
    fs::write(file, bytes).unwrap();
}
