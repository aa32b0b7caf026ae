//! Which of the driver's signs mean that a GPU is broken, and the record of those that are.
//!
//! An XID is told only once, so a fault is kept in a file until the machine restarts or its operator clears it.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use super::messages::{Device, Look};
use crate::settings::Settings;

/// Those for which NVIDIA's catalog calls for a reset, a reboot or a repair.
const FATAL_XIDS: [u64; 29] = [
    46, 48, 54, 62, 64, 74, 78, 79, 95, 109, 110, 119, 120, 136, 140, 142, 143, 144, 145, 146, 147,
    148, 149, 150, 151, 155, 156, 158, 159,
];

/// Any other XID is the application's affair, unless the driver asks for a recovery along with it.
pub fn diagnose(device: &Device, look: &Look, settings: &Settings) -> Option<String> {
    let is_fatal = |xid: &u64| {
        !settings.ignore_xids.contains(xid)
            && (FATAL_XIDS.contains(xid) || settings.fatal_xids.contains(xid))
    };
    if let Some((_, xid)) =
        look.xids.iter().find(|(uuid, xid)| *uuid == device.parent && is_fatal(xid))
    {
        return Some(format!("it had XID {xid}"));
    }
    match look.devices.iter().find(|seen| seen.uuid == device.uuid)? {
        seen if seen.lost => Some("the driver has lost it".into()),
        seen if seen.uncorrected_errors > 0 => Some("it had an uncorrectable ECC error".into()),
        seen => (seen.recovery_action != 0)
            .then(|| format!("the driver asks for the recovery action {}", seen.recovery_action)),
    }
}

pub struct Faults {
    /// It holds the id of the boot, and then a UUID and its fault on each line.
    path: PathBuf,
    boot: String,
    by_uuid: BTreeMap<String, String>,
    /// On a full disk they are only in memory, and a missing file does not mean that they were cleared.
    stored: bool,
}

fn file_in(folder: &Path) -> PathBuf {
    folder.join("gpu-faults")
}

/// Returns the faults that there were. A running agent notices within seconds.
pub fn clear_faults(folder: &Path) -> io::Result<BTreeMap<String, String>> {
    let faults = Faults::read(folder);
    fs::read_dir(folder)?;
    fs::remove_file(&faults.path).or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
    })?;
    Ok(faults.by_uuid)
}

impl Faults {
    pub fn read(folder: &Path) -> Self {
        let boot = procfs::sys::kernel::random::boot_id().unwrap_or_default();
        let mut faults =
            Self { path: file_in(folder), boot, by_uuid: BTreeMap::new(), stored: true };
        faults.reread();
        faults
    }

    pub fn reread(&mut self) {
        if self.stored {
            let text = fs::read_to_string(&self.path).unwrap_or_default();
            let lines = text
                .strip_prefix(&self.boot)
                .unwrap_or_default()
                .lines()
                .filter_map(|line| line.split_once(' '));
            self.by_uuid = lines.map(|(uuid, fault)| (uuid.to_owned(), fault.to_owned())).collect();
        }
    }

    pub fn of(&self, uuid: &str) -> Option<&String> {
        self.by_uuid.get(uuid)
    }

    /// The first fault stays, since later ones mostly follow from it.
    pub fn record(&mut self, uuid: &str, fault: String) {
        if !self.by_uuid.contains_key(uuid) {
            tracing::error!("{uuid} is out of service: {fault}");
            self.by_uuid.insert(uuid.to_owned(), fault);
            let lines: String =
                self.by_uuid.iter().map(|(uuid, fault)| format!("{uuid} {fault}\n")).collect();
            self.stored = fs::write(&self.path, format!("{}\n{lines}", self.boot)).is_ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_outlasts_the_agent_but_not_the_boot() {
        let folder = tempfile::tempdir().unwrap();
        Faults::read(folder.path()).record("GPU-a", "it had XID 79".into());
        let mut faults = Faults::read(folder.path());
        assert_eq!(faults.of("GPU-a").unwrap(), "it had XID 79");
        faults.boot = "another".into();
        faults.reread();
        assert_eq!(faults.of("GPU-a"), None);
    }
}
