//! All that is decided about a run before it starts. It is stored, so that whoever comes after a crash can undo it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{Assignment, Enforcement, Gang, GangNetwork, PosixUser, Security, SwapTerms, WorkloadSpec};
use prost::Message;

use crate::{
    cgroups::{Cgroup, DeviceNumber, Limits, Pin},
    machine::{engine::Engine, nics::Nic},
};

/// Every process of a run inherits this variable, by which they are found if there is no cgroup.
pub const TOKEN_VARIABLE: &str = "ALLOT_RUN_TOKEN";

#[derive(Clone, Message)]
pub struct Launch {
    #[prost(message, required, tag = 1)]
    pub assignment: Assignment,
    #[prost(string, tag = 2)]
    pub token: String,
    #[prost(message, optional, tag = 3)]
    pub cgroup: Option<Cgroup>,
    #[prost(message, optional, tag = 4)]
    pub pin: Option<Pin>,
    #[prost(message, repeated, tag = 5)]
    pub nics: Vec<Nic>,
    #[prost(message, repeated, tag = 6)]
    pub attachments: Vec<Attachment>,
    #[prost(string, tag = 7)]
    pub cni_path: String,
    #[prost(enumeration = "Enforcement", tag = 8)]
    pub enforcement: i32,
    #[prost(uint64, tag = 9)]
    pub output_limit: u64,
    /// The run's folder on shared storage, if any.
    #[prost(string, tag = 10)]
    pub output_copy: String,
    /// The one that has the node's address, and its MTU.
    #[prost(string, tag = 11)]
    pub interface: String,
    #[prost(uint32, tag = 12)]
    pub mtu: u32,
    /// It is of a gang, and has the node's InfiniBand or RoCE devices without having asked.
    #[prost(bool, tag = 13)]
    pub shares_rdma: bool,
    /// The whole memory of each of its real GPUs.
    #[prost(btree_map = "string, uint64", tag = 14)]
    pub gpu_bytes: BTreeMap<String, u64>,

    /// These two are for a host process. Without the first it runs as the agent's user.
    #[prost(bool, tag = 20)]
    pub switch_user: bool,
    #[prost(message, repeated, tag = 21)]
    pub denied_devices: Vec<DeviceNumber>,

    /// These are for a container.
    #[prost(message, optional, tag = 30)]
    pub engine: Option<Engine>,
    /// Files, and names in CDI.
    #[prost(string, repeated, tag = 31)]
    pub devices: Vec<String>,
    /// The privileges that the operator and the administrators have allowed it.
    #[prost(string, repeated, tag = 32)]
    pub allowed: Vec<String>,
    /// The agent's own files, which no host path may reach.
    #[prost(string, repeated, tag = 33)]
    pub protected: Vec<String>,
    #[prost(string, tag = 34)]
    pub publish_address: String,
    /// Their folders.
    #[prost(btree_map = "string, string", tag = 35)]
    pub storage_classes: BTreeMap<String, String>,
}

#[derive(Clone, Message)]
pub struct Attachment {
    #[prost(string, tag = 1)]
    pub network: String,
    #[prost(string, tag = 2)]
    pub interface: String,
    /// Each plugin's configuration, as JSON.
    #[prost(string, repeated, tag = 3)]
    pub plugins: Vec<String>,
}

impl Launch {
    /// Of its cgroup and its container.
    pub fn name(&self) -> String {
        format!("allot-{}", self.token)
    }

    pub fn mark(&self) -> String {
        format!("{TOKEN_VARIABLE}={}", self.token)
    }

    /// For its mount points. They are kept out of the run's folder, since that is deleted with all that is in it.
    pub fn mount_folder(&self) -> PathBuf {
        Path::new("/run/allot").join(&self.token)
    }

    pub fn spec(&self) -> WorkloadSpec {
        *self.assignment.spec.clone().unwrap_or_default()
    }

    pub fn security(&self) -> Security {
        *self.spec().security.unwrap_or_default()
    }

    pub fn user(&self) -> PosixUser {
        self.assignment.user.clone().unwrap_or_default()
    }

    pub fn locks_memory(&self) -> bool {
        self.shares_rdma || self.security().capabilities.iter().any(|name| name == "IPC_LOCK")
    }

    pub fn pod_name(&self) -> String {
        format!("{}-{}", self.assignment.workload, self.assignment.pod_number)
    }

    pub fn gang_on(&self, network: GangNetwork) -> Option<&Gang> {
        self.assignment.gang.as_ref().filter(|gang| gang.network() == network)
    }

    pub fn swap(&self) -> Option<SwapTerms> {
        self.assignment.sharing?.swap
    }

    pub fn limits(&self) -> Limits<'_> {
        let (needs, limits) = (self.assignment.needs.as_ref(), self.assignment.limits.unwrap_or_default());
        // The driver moves GPU memory into the pod's own processes.
        let swappable = self.swap().map_or(0, |_| self.assignment.gpus.iter().map(|gpu| gpu.limit_bytes).sum());
        Limits {
            requested_millicores: needs.map_or(0, |needs| needs.cpu_millicores),
            millicores: limits.cpu_millicores,
            memory_bytes: limits.memory_bytes.map(|bytes| bytes.saturating_add(swappable)),
            pin: self.pin.as_ref(),
        }
    }

    pub fn environment(&self) -> [(&'static str, String); 7] {
        let (pod, run) = (&self.assignment, self.assignment.run.unwrap_or_default());
        [
            ("CUDA_VISIBLE_DEVICES", pod.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect::<Vec<_>>().join(",")),
            ("ALLOT_WORKLOAD", pod.workload.clone()),
            ("ALLOT_PROJECT", pod.project.clone()),
            ("ALLOT_NODE", pod.node.clone()),
            ("ALLOT_RANK", run.index.to_string()),
            ("ALLOT_ATTEMPT", run.attempt.to_string()),
            (TOKEN_VARIABLE, self.token.clone()),
        ]
    }
}
