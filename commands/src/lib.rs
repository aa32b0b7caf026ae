//! The only writer of the log: it takes commands off the bus, runs the domain and the scheduler, commits, and replies.
//!
//! [`writer`] and [`liveness`] are state machines without I/O. The other modules are the thin shell around them. This
//! crate holds no rule and answers no query.

pub mod autoscaler;
mod callers;
pub mod credentials;
mod door;
mod draft;
mod full;
mod halted;
mod leader;
pub mod liveness;
mod notify;
mod readings;
mod refusal_rate;
pub mod restore;
mod sealing;
mod service;
pub mod writer;

pub use sealing::Sealer;
pub use service::{ControlConfig, Options, run};
