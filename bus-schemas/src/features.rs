//! The features that an agent can report. A pod is placed only on a node that has reported every
//! feature that the pod needs.

/// The node runs pods that have no image, as plain processes.
pub const HOST_PROCESSES: &str = "host-processes";
/// The node's host processes can mount named volumes.
pub const HOST_VOLUMES: &str = "host-volumes";

pub const CONTAINERS: &str = "containers";
/// The node's containers can be given GPUs.
pub const CONTAINER_GPUS: &str = "container-gpus";
/// The node's containers can mount host paths.
pub const CONTAINER_MOUNTS: &str = "container-mounts";
/// The node's containers can have readiness probes, and ports that the gateway serves.
pub const CONTAINER_PROBES: &str = "container-probes";
/// The node's containers can publish ports on it.
pub const CONTAINER_PORTS: &str = "container-ports";
/// The node's containers can join additional networks.
pub const CONTAINER_NETWORKS: &str = "container-networks";

/// The node can connect the pods of a gang (pods that start together) by a private network.
pub const GANG_NETWORK: &str = "gang-network";
/// The node's operator prefers the pods of a gang to use the node's network instead.
pub const GANG_HOST_NETWORK: &str = "gang-host-network";

/// The node's containers can mount Git repositories.
pub const GIT: &str = "git";
/// The node's containers can mount S3 buckets.
pub const S3: &str = "s3";
/// The node's containers can mount NFS exports.
pub const NFS: &str = "nfs";

/// The node enforces CPU and memory limits.
pub const LIMITS: &str = "limits";

/// The node can load a library into a pod with a fraction of a GPU, which refuses allocations
/// beyond the pod's memory limit.
pub const COOPERATIVE_LIMITS: &str = "cooperative-limits";
/// The node can divide a GPU's time among fractions.
pub const TIME_SLICING: &str = "time-slicing";
/// The node can swap the GPU memory of fractions to host memory.
pub const SWAP: &str = "swap";

/// The node copies pods' output to storage that the cluster's nodes share, and serves the output of
/// other nodes from there.
pub const SHARED_OUTPUT: &str = "shared-output";

/// The features that a pod can need. A simulated node that starts no processes reports all of them.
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
