//! Finds the NICs that the operator offers with `--nic`, and chooses among them for a pod.

use std::{fs, path::Path};

use prost::Message;

use super::{name_of, names_in, pci::Location};

#[derive(Clone, Message)]
pub struct Nic {
    /// The name of the extended resource that the NIC is offered as.
    #[prost(string, tag = 1)]
    pub resource: String,
    /// The interface's name on the node. A virtual function has none while a pod holds it.
    #[prost(string, tag = 2)]
    pub interface: String,
    /// This is empty if the NIC is not a PCI device.
    #[prost(string, tag = 3)]
    pub pci_address: String,
    #[prost(string, repeated, tag = 4)]
    pub rdma_files: Vec<String>,
}

impl Nic {
    /// Returns the interface's virtual functions, or the interface itself if it has none. Returns
    /// nothing if the interface is not in this network namespace.
    pub fn find(resource: &str, interface: &str) -> Vec<Self> {
        let folder = Path::new("/sys/class/net").join(interface);
        let device = folder.join("device");
        let mut nics = Vec::new();
        for name in names_in(&device) {
            if name.starts_with("virtfn") {
                let function = device.join(name);
                let interface = names_in(&function.join("net")).pop().unwrap_or_default();
                nics.push(Self::read(resource, interface, &function));
            }
        }
        if nics.is_empty() && folder.exists() {
            nics.push(Self::read(resource, interface.to_owned(), &device));
        }
        nics
    }

    /// `device` is the link in sysfs to the NIC's device.
    fn read(resource: &str, interface: String, device: &Path) -> Self {
        let device_name = fs::canonicalize(device).ok().and_then(|path| name_of(&path));
        let pci_address = match device_name {
            Some(name) if name.contains(':') => name,
            _ => String::new(),
        };
        let verbs = names_in(&device.join("infiniband_verbs"));
        let rdma_files = verbs.iter().map(|name| format!("/dev/infiniband/{name}")).collect();
        Self { resource: resource.to_owned(), interface, pci_address, rdma_files }
    }

    /// Returns a name that stays the same when the NIC moves into a pod's network namespace.
    pub fn id(&self) -> &str {
        if self.pci_address.is_empty() { &self.interface } else { &self.pci_address }
    }

    fn location(&self) -> Location {
        if self.pci_address.is_empty() {
            Location::default()
        } else {
            Location::of_address(&self.pci_address)
        }
    }
}

/// Takes `count` NICs from `free`: the nearest to the first GPU, then to the second, and so on,
/// round-robin. Returns `None` if there are too few.
pub fn take_nearest(free: &mut Vec<Nic>, count: u64, gpus: &[Location]) -> Option<Vec<Nic>> {
    let mut gpus = gpus.iter().cycle();
    let mut taken = Vec::new();
    for _ in 0..count {
        let gpu = gpus.next().cloned().unwrap_or_default();
        // The search runs backwards, so that the first of several equally near NICs wins.
        let nearest =
            (0..free.len()).rev().max_by_key(|index| free[*index].location().nearness(&gpu))?;
        taken.push(free.remove(nearest));
    }
    Some(taken)
}
