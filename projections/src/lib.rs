//! Reads the log, and answers every query: cluster state now or at any position, the audit history, placement feeds.
//!
//! Everything kept here but the usage history can be deleted and rebuilt from the log. This crate never writes to the log.

mod audit;
pub mod bus;
mod facts;
pub mod feed;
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
mod service;
pub mod snapshots;
pub mod traffic;
pub mod uploads;
mod usage;
pub mod vault;
pub mod views;

use std::time::{SystemTime, UNIX_EPOCH};

use allot_domain::Time;
pub use service::{Options, run};

pub fn wall_clock() -> Time {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as Time)
}
