//! Backups and restores, and the way back from a damaged log.

mod losses;
mod replicas;
mod restoring;
mod saving;
mod usage;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

use super::cluster::{Background, Cluster, wait_until};

const AS_SERVICE: &str = "--config state/config/projections.json";

impl Cluster {
    #[track_caller]
    fn back_up(&self, folder: &str) -> Value {
        self.ask(&format!("backup {folder} {AS_SERVICE}"))
    }

    /// The cluster must be stopped.
    fn lose_the_log(&self) {
        fs::remove_dir_all(self.layout.bus())
            .and_then(|()| fs::create_dir(self.layout.bus()))
            .unwrap();
    }

    /// Where a replica, counted from 0, keeps the log's messages.
    fn stream_folder(&self, replica: usize) -> PathBuf {
        let accounts =
            fs::read_dir(self.layout.of_replica("bus", replica).join("jetstream")).unwrap();
        accounts
            .map(|account| account.unwrap().path().join("streams/ALLOT/msgs"))
            .find(|path| path.exists())
            .unwrap()
    }

    /// Without any service.
    fn start_the_bus_alone(&self) -> Background {
        let mut server = Command::new(allot_deploy::nats_server::find().unwrap());
        let server = server
            .arg("--config")
            .arg(self.layout.config("bus.conf"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let address = self.admin().config.bus[0].replace("nats://", "");
        wait_until("the bus", || std::net::TcpStream::connect(&address).is_ok());
        Background(server)
    }
}

/// Changes one byte, in the first place where the file has the text.
fn damage(file: &Path, text: &str) {
    let mut bytes = fs::read(file).unwrap();
    let place = bytes.windows(text.len()).position(|own| own == text.as_bytes()).unwrap();
    bytes[place] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[track_caller]
fn assert_says((_, message): (String, String), text: &str) {
    assert!(message.contains(text), "{message}");
}
