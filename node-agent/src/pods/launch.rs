//! Everything that is decided about a run (one attempt of a pod) before it starts.
//!
//! The launch is stored in the run's folder. The shim, the process that supervises the pod, carries
//! it out, and whoever cleans up after a crash reads it to learn what to undo.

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

/// Every process of a run inherits this variable, by which they can be found without a cgroup.
pub const TOKEN_VARIABLE: &str = "ALLOT_RUN_TOKEN";

/// The name of a run's cgroup and container is this prefix and the run's token.
pub const NAME_PREFIX: &str = "allot-";

#[derive(Clone, Message)]
pub struct Launch {
    #[prost(message, required, tag = 1)]
    pub assignment: Assignment,
    /// Identifies this run on the machine.
    #[prost(string, tag = 2)]
    pub token: String,
    #[prost(message, optional, tag = 3)]
    pub cgroup: Option<Cgroup>,
    /// The NUMA node to which the pod is confined, if any.
    #[prost(message, optional, tag = 4)]
    pub pin: Option<Pin>,
    #[prost(message, repeated, tag = 5)]
    pub nics: Vec<Nic>,
    /// The additional networks to attach by CNI.
    #[prost(message, repeated, tag = 6)]
    pub attachments: Vec<Attachment>,
    /// The search path for CNI plugins.
    #[prost(string, tag = 7)]
    pub cni_path: String,
    /// How the pod's limit on GPU memory is enforced.
    #[prost(enumeration = "Enforcement", tag = 8)]
    pub enforcement: i32,
    /// How many bytes of output are kept.
    #[prost(uint64, tag = 9)]
    pub output_limit: u64,
    /// The folder on shared storage to which the output is copied. Empty if there is none.
    #[prost(string, tag = 10)]
    pub output_copy: String,
    /// The network interface that has the node's address.
    #[prost(string, tag = 11)]
    pub interface: String,
    /// The MTU of that interface.
    #[prost(uint32, tag = 12)]
    pub mtu: u32,
    /// Whether the pod, as part of a gang (pods that start together), gets the node's InfiniBand or
    /// RoCE devices without asking.
    #[prost(bool, tag = 13)]
    pub shares_rdma: bool,
    /// The total memory of each of the pod's real GPUs.
    #[prost(btree_map = "string, uint64", tag = 14)]
    pub gpu_bytes: BTreeMap<String, u64>,
    /// The folder of the files that the pod keeps between attempts. Empty if it keeps none.
    #[prost(string, tag = 15)]
    pub files: String,
    /// Why that folder does not have the files of the previous attempt.
    #[prost(string, tag = 16)]
    pub fresh_start: String,
    /// The archive to unpack. Empty if there is no upload, or an earlier attempt has unpacked it.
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

    // The following fields apply to host processes.
    /// Whether the process runs as the assignment's user, rather than as the agent's.
    #[prost(bool, tag = 20)]
    pub switch_user: bool,
    #[prost(message, repeated, tag = 21)]
    pub denied_devices: Vec<DeviceNumber>,
    /// Whether the process gets the mount namespace that [`super::host_view`] describes.
    #[prost(bool, tag = 22)]
    pub has_own_view: bool,

    // The following fields apply to containers.
    /// The container engine. It is `None` for a host process.
    #[prost(message, optional, tag = 30)]
    pub engine: Option<Engine>,
    /// The devices to pass in, as paths or as CDI names.
    #[prost(string, repeated, tag = 31)]
    pub devices: Vec<String>,
    /// The privileges that the operator and the administrators have allowed the pod.
    #[prost(string, repeated, tag = 32)]
    pub allowed: Vec<String>,
    /// The agent's own files, which no host path may reach.
    #[prost(string, repeated, tag = 33)]
    pub protected: Vec<String>,
    /// The node's address on which public ports are published. Empty means all addresses.
    #[prost(string, tag = 34)]
    pub publish_address: String,
    /// The folder that records who may use the private images on this node.
    #[prost(string, tag = 36)]
    pub image_records: String,
}

/// One additional network of a pod.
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
    /// Returns the name of the run's cgroup and container.
    pub fn name(&self) -> String {
        format!("{NAME_PREFIX}{}", self.token)
    }

    /// Returns the environment entry that marks the run's processes.
    pub fn mark(&self) -> String {
        format!("{TOKEN_VARIABLE}={}", self.token)
    }

    /// Returns the folder for the run's mount points. They are kept out of the run's folder,
    /// because that is deleted recursively.
    pub fn mount_folder(&self) -> PathBuf {
        Path::new("/run/allot").join(&self.token)
    }

    /// Returns the folder of the pod's kept files, or the run's own folder if it keeps none.
    pub fn files_folder(&self, run: &Folder) -> FilesFolder {
        if self.files.is_empty() {
            FilesFolder::at(run.path())
        } else {
            FilesFolder::at(&self.files)
        }
    }

    pub fn keeps_home(&self) -> bool {
        match (&self.assignment.spec, &self.assignment.files) {
            (Some(spec), Some(files)) => spec.keeps_home(files.kind()),
            _ => false,
        }
    }

    pub fn home_folder(&self, run: &Folder) -> PathBuf {
        let folder =
            if self.keeps_home() { self.files_folder(run) } else { FilesFolder::at(run.path()) };
        folder.part(Part::Home)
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

    /// Returns whether the pod may lock unlimited memory, as RDMA requires.
    pub fn locks_memory(&self) -> bool {
        self.shares_rdma || self.security().capabilities.iter().any(|name| name == "IPC_LOCK")
    }

    pub fn pod_name(&self) -> String {
        format!("{}-{}", self.assignment.workload, self.assignment.pod_number)
    }

    /// Returns the pod's gang, if the gang uses this kind of network.
    pub fn gang_on(&self, network: GangNetwork) -> Option<&Gang> {
        self.assignment.gang.as_ref().filter(|gang| gang.network() == network)
    }

    /// Returns false if the pod has a network namespace of its own.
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
        let needs = self.assignment.needs.as_ref();
        let limits = self.assignment.limits.unwrap_or_default();
        // Swapping moves GPU memory into the pod's own processes, so their limit must allow for it.
        let swappable_bytes = match self.swap() {
            Some(_) => self.assignment.gpus.iter().map(|gpu| gpu.limit_bytes).sum(),
            None => 0,
        };
        Limits {
            requested_millicores: needs.map_or(0, |needs| needs.cpu_millicores),
            millicores: limits.cpu_millicores,
            memory_bytes: limits.memory_bytes.map(|bytes| bytes.saturating_add(swappable_bytes)),
            pin: self.pin.as_ref(),
        }
    }

    /// Returns the variables that identify the run and its GPUs. None of them is secret.
    pub fn environment(&self) -> [(&'static str, String); 7] {
        let assignment = &self.assignment;
        let run = assignment.run.unwrap_or_default();
        let gpu_uuids: Vec<_> = assignment.gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
        [
            ("CUDA_VISIBLE_DEVICES", gpu_uuids.join(",")),
            ("ALLOT_WORKLOAD", assignment.workload.clone()),
            ("ALLOT_PROJECT", assignment.project.clone()),
            ("ALLOT_NODE", assignment.node.clone()),
            ("ALLOT_RANK", run.index.to_string()),
            ("ALLOT_ATTEMPT", run.attempt.to_string()),
            (TOKEN_VARIABLE, self.token.clone()),
        ]
    }
}
