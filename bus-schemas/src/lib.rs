//! The public contract: the messages in `proto/`, their JSON form, subject names, units and limits.
//!
//! This crate knows no rule and does no I/O.

pub mod credentials;
mod json;
pub mod limits;
mod refusal;
pub mod subjects;
pub mod units;

pub use generated::*;
pub use json::Word;

#[allow(clippy::large_enum_variant)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/allot.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/words.rs"));
}

/// The newest commit format that this code reads, and the one it writes.
pub const LOG_VERSION: u32 = 1;

/// The name of the first cluster, department and node pool, and what an empty name in their place means.
pub const DEFAULT: &str = "default";

/// Every message's description, as an encoded `google.protobuf.FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// What an agent can report that it does. A node gets only the pods whose features it has reported.
pub mod features {
    pub const HOST_PROCESSES: &str = "host-processes";
    pub const CONTAINERS: &str = "containers";
    /// Enforces CPU, memory and GPU memory limits.
    pub const LIMITS: &str = "limits";
    pub const TIME_SLICING: &str = "time-slicing";
    pub const SWAP: &str = "swap";

    pub const ALL: [&str; 5] = [HOST_PROCESSES, CONTAINERS, LIMITS, TIME_SLICING, SWAP];
}

/// Labels and annotations with a meaning.
pub mod keys {
    /// The only labels that an agent may report.
    pub const HARDWARE_PREFIX: &str = "nvidia.com/";
    pub const GPU_PRODUCT: &str = "nvidia.com/gpu.product";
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
        matches!(self, Self::Consolidation | Self::AboveFairShare | Self::AboveQuota | Self::Priority | Self::Guest)
    }
}

impl PodEnd {
    pub fn is_success(&self) -> bool {
        self.cause() == EndCause::Exited && self.exit_code == Some(0)
    }
}
