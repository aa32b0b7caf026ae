//! The agent: finds a node's GPUs, follows its placement feed, runs the pods, and reports.
//!
//! It only dials out, and knows nothing of quotas or of other nodes. What to do next is decided in [`reconcile`], which
//! does no I/O. A pod's processes hang under a [`shepherd`] of their own, and outlive the agent.

mod agent;
pub mod drivers;
mod host;
pub mod reconcile;

pub use agent::{Runtime, run};
pub use host::{Pods, shepherd};
