//! Reads the log, and answers every query: cluster state now or at any position, the audit history, placement feeds.
//!
//! Everything kept here but the usage history can be deleted and rebuilt from the log. This crate never writes to the log.

mod audit;
pub mod checked_db;
mod facts;
pub mod feed;
mod halted;
mod ledger;
mod live;
mod no_space;
mod presence;
mod queries;
mod readings;
mod service;
mod storage_gauges;
mod upload_sweeper;
mod usage;
mod vault;
pub mod views;

pub use service::{Options, run};
pub use usage::backup as usage_backup;
