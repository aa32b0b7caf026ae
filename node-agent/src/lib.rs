//! The node agent. It finds a node's GPUs, follows the cluster's feed of pods placed on the node,
//! runs and confines those pods, and reports on them.
//!
//! The agent only dials out, and knows nothing of quotas or of other nodes. Start reading at
//! [`agent`], the state machine that decides what to do next, and then at [`Node`], which does it.
//! Whatever could hang or must outlive the agent runs in a [`Helper`] process: NVIDIA's library,
//! and the shim that supervises each pod. `docs/operators/nodes.md` is the operator's manual.

pub mod agent;
mod cgroups;
mod files;
mod gpus;
mod helper;
mod machine;
mod node;
mod pods;
pub mod reconcile;
mod self_test;
mod settings;
mod sharing;
mod simulated;
mod tunnels;

pub use agent::{HOLLOW_EXIT, HollowNode, Runtime, run};
pub use gpus::{clear_faults, has_gpus};
pub use helper::Helper;
pub use node::{Identity, Node};
pub use pods::Pods;
pub use self_test::{Trial, Verdict, self_test};
pub use settings::Settings;
pub use simulated::Simulated;

/// The `PATH` of a pod that runs as a host process. It inherits none of the agent's environment.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Locks a mutex, and ignores poisoning. That is safe because no state in this crate is left half
/// changed by a panic, and a panic ends the agent anyway.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
