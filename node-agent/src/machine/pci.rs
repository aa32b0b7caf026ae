//! Where a GPU or a NIC sits in the machine.

use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Clone, Default)]
pub struct Place {
    /// In sysfs, where it leads through every bridge above the device.
    path: PathBuf,
    pub numa_node: Option<u32>,
}

impl Place {
    pub fn of_address(address: &str) -> Self {
        Self::at(&Path::new("/sys/bus/pci/devices").join(address))
    }

    pub fn at(link: &Path) -> Self {
        let numa_node = fs::read_to_string(link.join("numa_node"))
            .ok()
            .and_then(|text| text.trim().parse().ok());
        Self { path: fs::canonicalize(link).unwrap_or_default(), numa_node }
    }

    /// Greater is nearer.
    pub fn nearness(&self, other: &Self) -> impl Ord + use<> {
        let shared_bridges =
            self.path.iter().zip(&other.path).take_while(|(own, other)| own == other).count();
        (self.numa_node == other.numa_node, shared_bridges)
    }
}
