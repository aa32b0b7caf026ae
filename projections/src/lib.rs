//! The projections service, which reads the log and answers every query.
//!
//! `service` starts three tasks that follow the log: `live` keeps the current state and tells
//! agents what to run (`feed`), `audit` indexes the history, and `usage` records metrics over time.
//! `queries` answers from those, and `views` turns the state into what users see.
//!
//! Everything stored here, except the usage history, can be deleted and rebuilt from the log. This
//! crate never writes to the log.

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

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use service::{Options, run};
pub use usage::backup as usage_backup;

/// Locks the mutex. It is never poisoned in a service, because a panic ends the process.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
