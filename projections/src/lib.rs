//! Reads the log, and answers every query: cluster state now or at any position, the audit history, placement feeds.
//!
//! Everything kept here but the usage history can be deleted and rebuilt from the log. This crate never writes to the log.

mod audit;
pub mod bus;
pub mod checked_db;
pub mod clock;
mod facts;
pub mod feed;
pub mod halted;
pub mod health;
pub mod last_backup;
mod ledger;
mod live;
pub mod log;
pub mod no_space;
pub mod notices;
pub mod past;
pub mod presence;
mod queries;
pub mod readings;
pub mod requests;
mod servers;
mod service;
pub mod snapshots;
mod storage_gauges;
pub mod traffic;
pub mod uploads;
mod usage;
pub mod vault;
pub mod views;

pub use clock::wall_clock;
pub use service::{Options, run};
pub use usage::backup as usage_backup;
