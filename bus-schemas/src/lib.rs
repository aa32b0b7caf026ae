//! The public contract: the messages in `proto/`, their JSON form, subject names, units and limits.
//!
//! This crate knows no rule and does no I/O.

pub mod credentials;
pub mod fields;
mod json;
pub mod latency;
pub mod limits;
mod log_head;
pub mod posix;
pub mod privileges;
pub mod readings;
mod refusal;
pub mod sites;
mod spec;
pub mod subjects;
pub mod text;
pub mod units;

pub use generated::*;
pub use json::{Word, split_words};
pub use spec::{Mount, Source};

#[allow(clippy::large_enum_variant)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/allot.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/words.rs"));
}

/// The newest version of the log that this code knows. A new log has it, and an older one keeps its own until it is raised.
pub const LOG_VERSION: u32 = 2;

/// Of Allot.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The name of the first cluster, department and node pool, and what an empty name in their place means.
pub const DEFAULT: &str = "default";

/// Every message's description, as an encoded `google.protobuf.FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// What an agent can report that it does. A node gets only the pods whose features it has reported.
pub mod features {
    pub const HOST_PROCESSES: &str = "host-processes";
    /// Its host processes can mount named volumes.
    pub const HOST_VOLUMES: &str = "host-volumes";
    pub const CONTAINERS: &str = "containers";
    /// Its containers can be given GPUs, host paths, readiness probes and served ports, published ports, or further networks.
    pub const CONTAINER_GPUS: &str = "container-gpus";
    pub const CONTAINER_MOUNTS: &str = "container-mounts";
    pub const CONTAINER_PROBES: &str = "container-probes";
    pub const CONTAINER_PORTS: &str = "container-ports";
    pub const CONTAINER_NETWORKS: &str = "container-networks";
    /// It can join a gang's pods by a network of their own; and its operator would rather have them on the node's.
    pub const GANG_NETWORK: &str = "gang-network";
    pub const GANG_HOST_NETWORK: &str = "gang-host-network";
    /// It can mount these in them.
    pub const GIT: &str = "git";
    pub const S3: &str = "s3";
    pub const NFS: &str = "nfs";
    /// Enforces CPU and memory limits.
    pub const LIMITS: &str = "limits";
    /// What it can do for fractions.
    pub const COOPERATIVE_LIMITS: &str = "cooperative-limits";
    pub const TIME_SLICING: &str = "time-slicing";
    pub const SWAP: &str = "swap";
    /// Copies output to storage that the cluster's nodes share, and serves other nodes' from there.
    pub const SHARED_OUTPUT: &str = "shared-output";

    /// Those that a pod can need on any node.
    pub const ALL: [&str; 16] = [
        GANG_NETWORK,
        GIT,
        S3,
        NFS,
        HOST_PROCESSES,
        HOST_VOLUMES,
        CONTAINERS,
        CONTAINER_GPUS,
        CONTAINER_MOUNTS,
        CONTAINER_PROBES,
        CONTAINER_PORTS,
        CONTAINER_NETWORKS,
        LIMITS,
        COOPERATIVE_LIMITS,
        TIME_SLICING,
        SWAP,
    ];
}

impl Sharing {
    /// What a node must have to give a pod this.
    pub fn feature(self) -> &'static str {
        match self {
            Self { leases: Some(_), .. } => features::TIME_SLICING,
            Self { swap: Some(_), .. } => features::SWAP,
            _ => features::COOPERATIVE_LIMITS,
        }
    }
}

/// What a node says of a pod, in a notice or when the pod ends.
pub mod codes {
    pub const PULLING: &str = "pulling";
    pub const MOUNTING: &str = "mounting";
    pub const COPYING_FILES: &str = "copying-files";
    pub const DISK_FULL: &str = "disk-full";
    pub const IMAGE_PULL: &str = "image-pull";
    pub const NOT_STARTED: &str = "not-started";
    pub const NOT_READY: &str = "not-ready";
    pub const OUT_OF_MEMORY: &str = "out-of-memory";
    pub const GPU_MEMORY_LIMIT: &str = "gpu-memory-limit";
    pub const GPU_MEMORY_RECLAIMED: &str = "gpu-memory-reclaimed";
    pub const ONLY_WATCHED: &str = "only-watched";
    pub const SWAP_FAILED: &str = "swap-failed";

    /// These are why the rules fail a workload.
    pub const DEPENDENCY_FAILED: &str = "dependency-failed";
    pub const PREEMPTED: &str = "preempted";
    pub const TIME_LIMIT: &str = "time-limit";
    pub const INITIALIZATION_TIMEOUT: &str = "initialization-timeout";
    pub const RUNS_FAILED: &str = "runs-failed";
}

/// The variable that has the secret by which an MPI launcher proves itself to its workers.
pub const GANG_SECRET: &str = "ALLOT_GANG_SECRET";

/// The keys of a credential that have a meaning.
pub mod credential_keys {
    pub const URL: &str = "url";
    pub const USERNAME: &str = "username";
    pub const PASSWORD: &str = "password";
    pub const ACCESS_KEY_ID: &str = "accessKeyId";
    pub const SECRET_ACCESS_KEY: &str = "secretAccessKey";
    pub const PRIVATE_KEY: &str = "privateKey";
    pub const KNOWN_HOSTS: &str = "knownHosts";
}

/// What the name of a personal credential starts with, wherever it is written.
pub const PERSONAL: &str = "my/";

/// Labels and annotations with a meaning.
pub mod keys {
    /// The only labels that an agent may report.
    pub const HARDWARE_PREFIX: &str = "nvidia.com/";
    pub const GPU_PRODUCT: &str = "nvidia.com/gpu.product";
    /// Its value names the node's NVLink domain.
    pub const CLIQUE: &str = "nvidia.com/gpu.clique";
    /// With a profile after it, the extended resource by which a pod asks for MIG devices of the mixed strategy.
    pub const MIG_PREFIX: &str = "nvidia.com/mig-";
    pub const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
    pub const NODE_TYPE: &str = "run.ai/type";
    /// Every node has this label, with its name as the value.
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    pub const REQUIRED_LEVEL: &str = "kai.scheduler/topology-required-placement";
    pub const PREFERRED_LEVEL: &str = "kai.scheduler/topology-preferred-placement";
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }
}

impl EvictionRule {
    /// Whether the scheduler made room for another workload, as opposed to a node letting the victim down.
    pub fn is_preemption(self) -> bool {
        matches!(
            self,
            Self::Consolidation
                | Self::AboveFairShare
                | Self::AboveQuota
                | Self::Priority
                | Self::Guest
        )
    }
}

impl Purpose {
    /// Whether the tunnel is a person's, to files that are stored rather than to a running pod.
    pub fn is_copy(self) -> bool {
        matches!(self, Self::CopyIn | Self::CopyOut)
    }
}

impl PodEnd {
    pub fn is_success(&self) -> bool {
        self.cause() == EndCause::Exited && self.exit_code == Some(0)
    }
}

impl Finding {
    pub fn new(code: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into(), remedy: remedy.into() }
    }
}
