//! The messages between the agent and the helper that has NVIDIA's management library loaded. Each
//! request and each reply is one line of JSON.
//!
//! Both sides are the same program, so this format may change freely.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// List the devices.
    Survey,
    /// Read the health and the processes of the devices in the last survey. If `with_activity` is
    /// set, the helper finds out which processes are busy; otherwise all count as busy.
    Poll { with_activity: bool },
    /// Read the utilization of the devices in the last survey.
    Measure,
    /// Make the driver itself hold a cgroup's processes to this much of a GPU's memory.
    Limit { uuid: String, cgroup: PathBuf, guaranteed_bytes: u64, max_bytes: u64 },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Survey(Survey),
    Poll(Poll),
    Usage(Vec<DeviceUsage>),
    /// Whether the driver accepted the limit.
    LimitSet(bool),
    /// The driver is not installed, or not loaded. The agent ends the helper after this reply.
    Absent(String),
    /// The driver gave an error. The agent ends the helper after this reply.
    Failed(String),
}

/// The facts about the GPUs that seldom change.
#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    pub devices: Vec<Device>,
    /// One message for each GPU that provides no device.
    pub errors: Vec<String>,
    /// Whether some GPU could not be read at all.
    pub incomplete: bool,
    pub driver_version: String,
    pub cuda_version: Option<(i32, i32)>,
    pub family: Option<String>,
    pub compute_capability: Option<(i32, i32)>,
    pub mig_capable: bool,
    /// The NVLink domain that all of the node's GPUs are in.
    pub clique: Option<String>,
}

/// A whole GPU, or one MIG device of a GPU.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Device {
    pub uuid: String,
    /// The UUID of the whole GPU. The index, the minor number and the PCI address are also those of
    /// the whole GPU.
    pub parent: String,
    pub index: u32,
    pub minor: u32,
    pub pci_address: String,
    pub model: String,
    /// The total memory, less what the driver reserves for itself.
    pub memory_bytes: u64,
    pub total_bytes: u64,
    pub numa_node: Option<u32>,
    /// GPUs that NVLink joins have the same number here. Zero means that the GPU stands alone.
    pub link_group: u32,
    /// GPUs that PCIe switches join have the same number here. Zero means that it stands alone.
    pub pcie_group: u32,
    pub mig: Option<Mig>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mig {
    pub profile: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// The current state of the devices in the last survey.
#[derive(Default, Serialize, Deserialize)]
pub struct Poll {
    pub devices: Vec<DeviceStatus>,
    /// The errors that the driver has reported since the last poll.
    pub xids: Vec<Xid>,
}

#[derive(Serialize, Deserialize)]
pub struct Xid {
    /// The UUID of the whole GPU.
    pub gpu: String,
    pub code: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DeviceStatus {
    pub uuid: String,
    pub lost: bool,
    /// The uncorrected ECC errors since the GPU was last reset.
    pub uncorrected_errors: u64,
    /// The driver's code for what it takes to recover the GPU. Zero means that nothing is needed.
    pub recovery_action: u64,
    pub free_bytes: u64,
    /// The memory that each process holds, by process id.
    pub process_bytes: BTreeMap<i32, u64>,
    /// The processes that may have computed since the last poll.
    pub busy_pids: Vec<i32>,
}

/// How one device has been used since it was last measured.
#[derive(Default, Serialize, Deserialize)]
pub struct DeviceUsage {
    pub uuid: String,
    /// The measurements. Each key is a variant of `allot_bus_schemas::Measure`, as an integer.
    pub values: BTreeMap<i32, f64>,
    /// The memory that each process holds, by process id.
    pub process_bytes: BTreeMap<i32, u64>,
    /// The percentage of the device that each working process has kept busy, by process id. This is
    /// `None` if the driver cannot tell.
    pub busy_percent: Option<BTreeMap<i32, f64>>,
}

impl Poll {
    pub fn device(&self, uuid: &str) -> Option<&DeviceStatus> {
        self.devices.iter().find(|device| device.uuid == uuid)
    }
}
