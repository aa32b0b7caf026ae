//! The codes that say what is delaying a pod, or why a pod or workload has ended.

// A node reports these, in a pod's notice or when the pod ends.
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
/// The library for sharing GPUs could not load in the pod, so it gets no cooperative limit, time
/// slices or swap.
pub const ONLY_WATCHED: &str = "only-watched";
pub const SWAP_FAILED: &str = "swap-failed";

// The control service gives these when it fails a workload by its own rules.
pub const DEPENDENCY_FAILED: &str = "dependency-failed";
pub const PREEMPTED: &str = "preempted";
pub const TIME_LIMIT: &str = "time-limit";
pub const INITIALIZATION_TIMEOUT: &str = "initialization-timeout";
pub const RUNS_FAILED: &str = "runs-failed";
