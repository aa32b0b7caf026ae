//! Decides which of the driver's reports mean that a GPU is broken, and records the broken GPUs.
//!
//! The driver reports each XID, which is its code for an error, only once. A fault is therefore
//! kept in a file until the machine restarts or its operator clears it.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use super::messages::{Device, Poll};
use crate::settings::Settings;

/// The XIDs for which NVIDIA's catalog calls for a reset, a reboot or a repair.
const FATAL_XIDS: [u64; 29] = [
    46, 48, 54, 62, 64, 74, 78, 79, 95, 109, 110, 119, 120, 136, 140, 142, 143, 144, 145, 146, 147,
    148, 149, 150, 151, 155, 156, 158, 159,
];

/// Describes the fault that a poll shows for a device, if it shows one. An XID that is not fatal is
/// the application's own problem, unless the driver asks for a recovery along with it.
pub fn diagnose(device: &Device, poll: &Poll, settings: &Settings) -> Option<String> {
    let is_fatal = |code: &u64| {
        !settings.ignore_xids.contains(code)
            && (FATAL_XIDS.contains(code) || settings.fatal_xids.contains(code))
    };
    if let Some(xid) = poll.xids.iter().find(|xid| xid.gpu == device.parent && is_fatal(&xid.code))
    {
        return Some(format!("it had XID {}", xid.code));
    }
    let status = poll.device(&device.uuid)?;
    if status.lost {
        Some("the driver has lost it".into())
    } else if status.uncorrected_errors > 0 {
        Some("it had an uncorrectable ECC error".into())
    } else if status.recovery_action != 0 {
        Some(format!("the driver asks for the recovery action {}", status.recovery_action))
    } else {
        None
    }
}

pub struct Faults {
    /// The file's first line is the boot id. Each further line has a GPU's UUID and its fault.
    path: PathBuf,
    boot_id: String,
    by_uuid: BTreeMap<String, String>,
    /// Whether the last write succeeded. On a full disk the faults are only in memory, and a
    /// missing file then does not mean that they were cleared.
    is_stored: bool,
}

/// Clears the faults in an agent's folder, and returns them by UUID. A running agent notices within
/// seconds.
pub fn clear_faults(folder: &Path) -> io::Result<BTreeMap<String, String>> {
    let faults = Faults::read(folder);
    // A wrong folder must be an error, and not look like a folder without faults.
    fs::read_dir(folder)?;
    match fs::remove_file(&faults.path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(faults.by_uuid),
    }
}

impl Faults {
    pub fn read(folder: &Path) -> Self {
        let mut faults = Self {
            path: folder.join("gpu-faults"),
            // Without a boot id, faults last until they are cleared.
            boot_id: procfs::sys::kernel::random::boot_id().unwrap_or_default(),
            by_uuid: BTreeMap::new(),
            is_stored: true,
        };
        faults.reread();
        faults
    }

    /// Reads the file again, which the operator may have cleared. A file that is missing, or that
    /// is from an earlier boot, means that there are no faults.
    pub fn reread(&mut self) {
        if !self.is_stored {
            return;
        }
        self.by_uuid.clear();
        let Ok(text) = fs::read_to_string(&self.path) else { return };
        let Some(entries) = text.strip_prefix(&self.boot_id) else { return };
        for (uuid, fault) in entries.lines().filter_map(|line| line.split_once(' ')) {
            self.by_uuid.insert(uuid.to_owned(), fault.to_owned());
        }
    }

    pub fn of(&self, uuid: &str) -> Option<&String> {
        self.by_uuid.get(uuid)
    }

    /// Records a GPU's fault. Only the first is kept, because later ones mostly follow from it.
    pub fn record(&mut self, uuid: &str, fault: String) {
        if self.by_uuid.contains_key(uuid) {
            return;
        }
        tracing::error!("{uuid} is out of service: {fault}");
        self.by_uuid.insert(uuid.to_owned(), fault);
        let entries: String =
            self.by_uuid.iter().map(|(uuid, fault)| format!("{uuid} {fault}\n")).collect();
        self.is_stored = fs::write(&self.path, format!("{}\n{entries}", self.boot_id)).is_ok();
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
        faults.boot_id = "another".into();
        faults.reread();
        assert_eq!(faults.of("GPU-a"), None);
    }
}
