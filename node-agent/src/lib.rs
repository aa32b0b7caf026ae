//! The agent: finds a node's GPUs, follows its placement feed, runs and confines the pods, and reports.
//!
//! It only dials out, and knows nothing of quotas or of other nodes. What to do next is decided in [`reconcile`], which
//! does no I/O. Whatever could hang or must outlive the agent runs in a [`Helper`] process: NVIDIA's library, and a
//! shim for each pod. `docs/nodes.md` is the operator's manual.

mod agent;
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

pub use agent::{HOLLOW_EXIT, Runtime, run};
pub use gpus::{clear_faults, has_gpus};
pub use helper::Helper;
pub use node::{Identity, Node};
pub use pods::Pods;
pub use self_test::{Trial, Verdict, self_test};
pub use settings::Settings;
pub use simulated::Simulated;

/// A host process gets this, and nothing of the agent's own environment.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// No state here is left half changed by a panic, which ends the agent anyway.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
