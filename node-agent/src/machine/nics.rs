//! The NICs that the operator offers, and choosing among them.

use std::{
    fs,
    path::{Path, PathBuf},
};

use prost::Message;

use super::pci::Place;

#[derive(Clone, Message)]
pub struct Nic {
    #[prost(string, tag = 1)]
    pub resource: String,
    /// On the node. A virtual function has none while a pod has it.
    #[prost(string, tag = 2)]
    pub interface: String,
    /// Empty if it is no PCI device.
    #[prost(string, tag = 3)]
    pub pci_address: String,
    #[prost(string, repeated, tag = 4)]
    pub rdma_files: Vec<String>,
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

impl Nic {
    /// The interface's virtual functions, or else itself. Nothing if it is not in this network namespace.
    pub fn find(resource: &str, interface: &str) -> Vec<Self> {
        let folder = Path::new("/sys/class/net").join(interface);
        let nic = |interface: Option<String>, device: PathBuf| {
            let address = fs::canonicalize(&device)
                .ok()
                .and_then(|path| path.file_name()?.to_str().map(str::to_owned));
            let rdma_files = names_in(&device.join("infiniband_verbs"))
                .into_iter()
                .map(|name| format!("/dev/infiniband/{name}"));
            Self {
                resource: resource.to_owned(),
                interface: interface
                    .or_else(|| names_in(&device.join("net")).pop())
                    .unwrap_or_default(),
                pci_address: address.filter(|address| address.contains(':')).unwrap_or_default(),
                rdma_files: rdma_files.collect(),
            }
        };
        let functions =
            names_in(&folder.join("device")).into_iter().filter(|name| name.starts_with("virtfn"));
        let functions: Vec<_> =
            functions.map(|name| nic(None, folder.join("device").join(name))).collect();
        if functions.is_empty() && folder.exists() {
            vec![nic(Some(interface.to_owned()), folder.join("device"))]
        } else {
            functions
        }
    }

    /// The same wherever it is.
    pub fn id(&self) -> &str {
        if self.pci_address.is_empty() { &self.interface } else { &self.pci_address }
    }

    fn place(&self) -> Place {
        if self.pci_address.is_empty() {
            Place::default()
        } else {
            Place::of_address(&self.pci_address)
        }
    }
}

/// Takes from `free` the NIC that is nearest to each GPU in turn. `None` if there are too few.
pub fn take_nearest(free: &mut Vec<Nic>, count: u64, gpus: &[Place]) -> Option<Vec<Nic>> {
    let mut gpus = gpus.iter().cycle();
    let take = |_| {
        let gpu = gpus.next().cloned().unwrap_or_default();
        let nearest =
            (0..free.len()).rev().max_by_key(|place| free[*place].place().nearness(&gpu))?;
        Some(free.remove(nearest))
    };
    (0..count).map(take).collect()
}
