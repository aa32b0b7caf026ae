//! The keys of the labels, annotations and extended resources that mean something to Allot.

/// An agent may report only labels that start with this.
pub const HARDWARE_PREFIX: &str = "nvidia.com/";
pub const GPU_PRODUCT: &str = "nvidia.com/gpu.product";
/// The value of this label names the node's NVLink domain.
pub const CLIQUE: &str = "nvidia.com/gpu.clique";
/// Followed by a profile, this is the extended resource with which a pod asks for MIG devices on a
/// node that uses the mixed strategy.
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
pub const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
pub const NODE_TYPE: &str = "run.ai/type";
/// Every node has this label, with its name as the value.
pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// These annotations name a topology level at which a workload's pods must, or should, share one
/// domain, such as one rack.
pub const REQUIRED_LEVEL: &str = "kai.scheduler/topology-required-placement";
pub const PREFERRED_LEVEL: &str = "kai.scheduler/topology-preferred-placement";
