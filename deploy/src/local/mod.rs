//! A whole cluster on one machine.
//!
//! [`Setup`] prepares a folder with keys, ports and configuration files, at the paths that
//! [`Layout`] gives. [`LocalCluster`] then runs NATS, the services and the agents as child
//! processes.

mod cluster;
mod layout;
mod nodes;
mod ports;
mod processes;
mod setup;
mod supervisor;

pub use cluster::LocalCluster;
pub use layout::Layout;
pub use nodes::Nodes;
pub use setup::Setup;
