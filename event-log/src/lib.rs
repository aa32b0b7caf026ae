//! The event log: one JetStream stream of commits, each of which carries the hash of the one
//! before.
//!
//! [`Log`] is the stream. [`Reader`] follows it across outages and damaged replicas, [`advance`]
//! verifies a commit and applies it to the state, and [`append`] stores one commit exactly once.
//! [`snapshots`] and [`past`] rebuild the state at any position, which is a commit's number.
//! [`LossGuard`] halts a service when the log no longer has a commit that the service once saw.
//!
//! This crate neither decides commands nor answers queries.

pub mod append;
pub mod backup;
mod chain;
mod checkpoint;
pub mod health;
pub mod last_backup;
pub mod lease;
mod loss;
pub mod past;
mod reader;
mod replicas;
mod restoring;
mod seen_head;
pub mod snapshots;
mod stream;
pub mod uploads;

pub use chain::{Damage, Stored, advance, hash, verify};
pub use checkpoint::Checkpoint;
pub use loss::{LossGuard, lost_heads, remembered_head};
pub use reader::{Reader, sequencer};
pub use restoring::RESTORING_HEADER;
pub use seen_head::SeenHead;
pub use stream::{HASH_HEADER, Log, STREAM, SUBJECT, is_stream_not_found};
