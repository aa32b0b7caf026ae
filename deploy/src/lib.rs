//! Sets up Allot clusters.
//!
//! - [`local`] runs a whole cluster on one machine, for `allot up`, `allot demo` and `allot bench`.
//! - [`site`] writes the keys and configuration of a cluster on several hosts, for `allot init`.
//! - [`nats_server`] finds a supported `nats-server`, or downloads one.
//!
//! Both kinds of cluster get their configuration from the same code, so a laptop runs what
//! production runs. The systemd units and packaging scripts are beside this crate's `src` folder.

mod deployment;
mod files;
pub mod local;
pub mod nats_server;
mod progress;
pub mod site;

pub use deployment::{REPLICA_COUNTS, is_host_name};
pub use local::Layout;
