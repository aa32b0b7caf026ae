//! Finds where a GPU or a NIC sits in the machine's PCI tree.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The default stands for a device whose location is unknown.
#[derive(Clone, Default)]
pub struct Location {
    /// The device's folder in sysfs. Its path names every bridge above the device.
    path: PathBuf,
    pub numa_node: Option<u32>,
}

/// A greater value means nearer. The NUMA node counts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Nearness {
    is_same_numa_node: bool,
    shared_bridges: usize,
}

impl Location {
    pub fn of_address(address: &str) -> Self {
        let link = Path::new("/sys/bus/pci/devices").join(address);
        let numa_text = fs::read_to_string(link.join("numa_node")).ok();
        let numa_node = numa_text.and_then(|text| text.trim().parse().ok());
        // An empty path shares no bridge with any other.
        Self { path: fs::canonicalize(link).unwrap_or_default(), numa_node }
    }

    pub fn nearness(&self, other: &Self) -> Nearness {
        let components = self.path.iter().zip(&other.path);
        Nearness {
            is_same_numa_node: self.numa_node == other.numa_node,
            shared_bridges: components.take_while(|(left, right)| left == right).count(),
        }
    }
}
