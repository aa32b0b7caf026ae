//! The rules: [`decide`] turns a command into events or a refusal, and [`State::apply`] folds an event into the state.
//!
//! Nothing here does I/O, reads a clock or draws a random number, and it does not know where work is placed or why.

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
pub mod secrets;
mod sizes;
mod state;
mod state_version;
mod transaction;
pub mod usage;
mod versions;
pub mod workloads;

pub use amounts::{Amounts, RESOURCES, UNLIMITED, format_amount, per_unit};
pub use decide::{Context, Decision, decide};
pub use entity::{attempted, entity_of, refusal_record};
pub use form::check_form;
pub use ids::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, SubjectId, TopologyId, WorkloadId,
};
pub use log::{KnownVersions, begin_log, record_accepted_loss, record_restore};
pub use names::{check_user_name, id_in, missing, name_some};
pub use state::{Corrupt, Head, Stamp, State, Touched};
pub use state_version::STATE_VERSION;
pub use transaction::Transaction;

/// Milliseconds since the Unix epoch.
pub type Time = i64;
