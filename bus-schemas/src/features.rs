//! The features that an agent can report. A pod is placed only on a node that has reported every
//! feature that the pod needs.

/// The node runs pods that have no image, as plain processes.
pub const HOST_PROCESSES: &str = "host-processes";
/// Its host processes can mount named volumes.
pub const HOST_VOLUMES: &str = "host-volumes";

pub const CONTAINERS: &str = "containers";
/// Its containers can be given GPUs.
pub const CONTAINER_GPUS: &str = "container-gpus";
/// Its containers can mount host paths.
pub const CONTAINER_MOUNTS: &str = "container-mounts";
/// Its containers can have readiness probes, and ports that the gateway serves.
pub const CONTAINER_PROBES: &str = "container-probes";
/// Its containers can publish ports on the node.
pub const CONTAINER_PORTS: &str = "container-ports";
/// Its containers can join additional networks.
pub const CONTAINER_NETWORKS: &str = "container-networks";

/// It can connect the pods of a gang by a private network.
pub const GANG_NETWORK: &str = "gang-network";
/// Its operator prefers the pods of a gang to use the node's network instead.
pub const GANG_HOST_NETWORK: &str = "gang-host-network";

/// Its containers can mount Git repositories.
pub const GIT: &str = "git";
/// Its containers can mount S3 buckets.
pub const S3: &str = "s3";
/// Its containers can mount NFS exports.
pub const NFS: &str = "nfs";

/// It enforces CPU and memory limits.
pub const LIMITS: &str = "limits";

/// It can give a fraction of a GPU the library that refuses allocations beyond its limit.
pub const COOPERATIVE_LIMITS: &str = "cooperative-limits";
/// It can divide a GPU's time among fractions.
pub const TIME_SLICING: &str = "time-slicing";
/// It can swap the GPU memory of fractions to host memory.
pub const SWAP: &str = "swap";

/// It copies output to storage that the cluster's nodes share, and serves the output of other nodes
/// from there.
pub const SHARED_OUTPUT: &str = "shared-output";

/// The features that a pod can need on any node.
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
