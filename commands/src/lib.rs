//! The control service, which is the only writer of the log.
//!
//! It takes commands off the bus, runs the rules in `allot-domain` and the scheduler, commits the
//! resulting events, and replies. Signing in, notifications and autoscaling run beside the writer.
//!
//! [`writer`], [`leader`], [`liveness`] and [`autoscaler`] are state machines without I/O. Start
//! reading at [`leader`]. This crate holds none of the domain's rules, and answers no query.

mod auth;
pub mod autoscaler;
pub mod credentials;
mod halted;
pub mod leader;
pub mod liveness;
mod notify;
mod pending_commit;
mod queue;
mod readings;

pub mod restore;
mod sealing;
mod service;
mod subscriptions;
pub mod writer;

pub use sealing::Sealer;
pub use service::{ControlConfig, Options, run};
