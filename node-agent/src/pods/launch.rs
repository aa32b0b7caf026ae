//! All that is decided about a run before it starts. It is stored, so that whoever comes after a crash can undo it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use allot_bus_schemas::{
    Assignment, Enforcement, Gang, GangNetwork, PosixUser, Security, SwapTerms, WorkloadSpec,
};
use prost::Message;

use super::{firewall::Firewall, folder::Folder};
use crate::{
    cgroups::{Cgroup, DeviceNumber, Limits, Pin},
    files::{FilesFolder, Part},
    machine::{engine::Engine, nics::Nic},
};

/// Every process of a run inherits this variable, by which they are found if there is no cgroup.
pub const TOKEN_VARIABLE: &str = "ALLOT_RUN_TOKEN";

/// A run's cgroup and its container are named this and its token.
pub const NAME_PREFIX: &str = "allot-";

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
    /// The folder of its kept files. Empty if it keeps none.
    #[prost(string, tag = 15)]
    pub files: String,
    /// Why that folder does not have the files of the previous attempt.
    #[prost(string, tag = 16)]
    pub fresh_start: String,
    /// The archive to unpack. Empty if it has no upload, or if an earlier attempt has unpacked it.
    #[prost(string, tag = 17)]
    pub upload_archive: String,
    #[prost(int32, tag = 18)]
    pub oom_score_adj: i32,
    /// Set if the pod gets a firewall.
    #[prost(message, optional, tag = 19)]
    pub firewall: Option<Firewall>,
    /// The folders of the node's storage classes, by name.
    #[prost(btree_map = "string, string", tag = 35)]
    pub storage_classes: BTreeMap<String, String>,

    /// These are for a host process. Without the first it runs as the agent's user.
    #[prost(bool, tag = 20)]
    pub switch_user: bool,
    #[prost(message, repeated, tag = 21)]
    pub denied_devices: Vec<DeviceNumber>,
    /// It gets the mount namespace that [`super::host_view`] describes.
    #[prost(bool, tag = 22)]
    pub has_own_view: bool,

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
    /// The folder that records who may use the private images on this node.
    #[prost(string, tag = 36)]
    pub image_records: String,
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
        format!("{NAME_PREFIX}{}", self.token)
    }

    pub fn mark(&self) -> String {
        format!("{TOKEN_VARIABLE}={}", self.token)
    }

    /// For its mount points. They are kept out of the run's folder, since that is deleted with all that is in it.
    pub fn mount_folder(&self) -> PathBuf {
        Path::new("/run/allot").join(&self.token)
    }

    /// A run that keeps no files uses its own folder for whatever it needs.
    pub fn files_folder(&self, run: &Folder) -> FilesFolder {
        if self.files.is_empty() {
            FilesFolder::at(run.path())
        } else {
            FilesFolder::at(&self.files)
        }
    }

    pub fn keeps_home(&self) -> bool {
        let assignment = &self.assignment;
        assignment
            .spec
            .as_ref()
            .zip(assignment.files.as_ref())
            .is_some_and(|(spec, files)| spec.keeps_home(files.kind()))
    }

    pub fn home_folder(&self, run: &Folder) -> PathBuf {
        if self.keeps_home() { self.files_folder(run) } else { FilesFolder::at(run.path()) }
            .part(Part::Home)
    }

    pub fn requested_memory_bytes(&self) -> u64 {
        self.assignment.needs.as_ref().map_or(0, |needs| needs.memory_bytes)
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

    /// False if it has a network namespace of its own.
    pub fn is_on_node_network(&self) -> bool {
        match &self.engine {
            Some(engine) => {
                engine.network == "host"
                    || self.security().host_network()
                    || self.gang_on(GangNetwork::Host).is_some()
            }
            None => self.attachments.is_empty() && self.gang_on(GangNetwork::Overlay).is_none(),
        }
    }

    pub fn swap(&self) -> Option<SwapTerms> {
        self.assignment.sharing?.swap
    }

    pub fn limits(&self) -> Limits<'_> {
        let (needs, limits) =
            (self.assignment.needs.as_ref(), self.assignment.limits.unwrap_or_default());
        // The driver moves GPU memory into the pod's own processes.
        let swappable =
            self.swap().map_or(0, |_| self.assignment.gpus.iter().map(|gpu| gpu.limit_bytes).sum());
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
            (
                "CUDA_VISIBLE_DEVICES",
                pod.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect::<Vec<_>>().join(","),
            ),
            ("ALLOT_WORKLOAD", pod.workload.clone()),
            ("ALLOT_PROJECT", pod.project.clone()),
            ("ALLOT_NODE", pod.node.clone()),
            ("ALLOT_RANK", run.index.to_string()),
            ("ALLOT_ATTEMPT", run.attempt.to_string()),
            (TOKEN_VARIABLE, self.token.clone()),
        ]
    }
}
