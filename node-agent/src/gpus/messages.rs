//! What passes between the agent and its helper that has NVIDIA's library loaded: one line of JSON each way.
//!
//! Both are the same program, so this may change freely.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Request {
    Survey,
    Look {
        with_activity: bool,
    },
    Measure,
    /// Has the driver itself keep a cgroup's processes to this much of a GPU's memory.
    Limit {
        uuid: String,
        cgroup: PathBuf,
        guaranteed_bytes: u64,
        most_bytes: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Survey(Survey),
    Look(Look),
    Measured(Vec<Measured>),
    Limited(bool),
    /// The helper ends after either of these.
    Absent(String),
    Failed(String),
}

/// What seldom changes.
#[derive(Default, Serialize, Deserialize)]
pub struct Survey {
    pub devices: Vec<Device>,
    /// On the GPUs that give no device.
    pub errors: Vec<String>,
    /// Some GPU could not be read at all.
    pub incomplete: bool,
    pub driver_version: String,
    pub cuda_version: Option<(i32, i32)>,
    pub family: Option<String>,
    pub compute_capability: Option<(i32, i32)>,
    pub mig_capable: bool,
    pub clique: Option<String>,
}

/// A GPU, or one MIG device of a GPU.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Device {
    pub uuid: String,
    /// The UUID of the whole GPU, which the index, the minor number and the address are of too.
    pub parent: String,
    pub index: u32,
    pub minor: u32,
    pub pci_address: String,
    pub model: String,
    /// Without what the driver keeps for itself.
    pub memory_bytes: u64,
    pub total_bytes: u64,
    pub numa_node: Option<u32>,
    pub link_group: u32,
    pub pcie_group: u32,
    pub mig: Option<Mig>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Mig {
    pub profile: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// How the devices of the last survey are just now.
#[derive(Default, Serialize, Deserialize)]
pub struct Look {
    pub devices: Vec<DeviceLook>,
    /// Since the last look, each with the UUID of its whole GPU.
    pub xids: Vec<(String, u64)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct DeviceLook {
    pub uuid: String,
    pub lost: bool,
    /// Since the GPU was last reset.
    pub uncorrected_errors: u64,
    /// What the driver says it takes to mend the GPU. Zero for nothing.
    pub recovery_action: u64,
    pub free_bytes: u64,
    /// Each with the bytes that it holds.
    pub processes: Vec<(i32, u64)>,
    /// Those that may have computed since the last look.
    pub busy: Vec<i32>,
}

/// How one device has been used since it was last measured.
#[derive(Default, Serialize, Deserialize)]
pub struct Measured {
    pub uuid: String,
    /// By the numbers of `Measure`.
    pub values: BTreeMap<i32, f64>,
    /// The bytes that each process holds.
    pub processes: BTreeMap<i32, u64>,
    /// The percentage of it that each working process has kept busy. `None` if the driver cannot tell.
    pub working: Option<BTreeMap<i32, f64>>,
}

impl Device {
    pub fn is_named(&self, name: &str) -> bool {
        [&self.uuid, &self.parent].iter().any(|own| own.eq_ignore_ascii_case(name.trim()))
            || name.trim().parse() == Ok(self.index)
    }
}
