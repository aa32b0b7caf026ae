//! Allot's rules: [`decide`] turns a command into events or a refusal, and [`State::apply`] applies
//! an event to the state.
//!
//! Nothing here does I/O, reads a clock or draws a random number, so the same log always gives the
//! same state. Where work is placed is decided by the scheduler, which builds on this crate.
//!
//! Each topic has a folder: [`access`], [`assets`], [`nodes`], [`organization`], [`policies`] and
//! [`workloads`]. `decide.rs` routes every action to its topic, and `apply.rs` every event.

#![deny(clippy::float_arithmetic)]

pub mod access;
mod amounts;
mod apply;
pub mod assets;
mod decide;
mod entity;
mod form;
pub mod heartbeats;
mod ids;
mod log;
mod names;
pub mod nodes;
pub mod organization;
mod outcome;
pub mod outcomes;
pub mod policies;
pub mod receipts;
mod refused;
mod role;
pub mod secrets;
mod sizes;
mod state;
mod state_version;
mod transaction;
pub mod usage;
mod versions;
mod within;
pub mod workloads;

pub use amounts::{Amounts, RESOURCES, UNLIMITED, format_amount, per_unit};
pub use decide::{Context, Decision, decide};
pub use entity::entity_of;
pub use form::check_form;
pub use ids::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, SubjectId, TopologyId, WorkloadId,
};
pub use log::{KnownVersions, begin_log, record_accepted_loss, record_restore};
pub use names::{check_user_name, id_in, list_first_names, missing};
pub use refused::{attempted, refusal_record};
pub use state::{Corrupt, Head, Stamp, State, Touched};
pub use state_version::STATE_VERSION;
pub use transaction::Transaction;

/// Milliseconds since the Unix epoch.
pub type Time = i64;
