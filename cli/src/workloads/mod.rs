//! Commands for workloads: `allot workload`, `workspace`, `training`, `inference` and `cp`.
//!
//! [`kinds`] has the command tree. Each kind of workload has a `submit` of its own, built from the
//! groups in [`flags`], and shares all other subcommands through [`verbs`].

mod describe;
mod enter;
mod family;
pub mod flags;
mod from_file;
pub mod kinds;
mod list;
mod logs;
mod output_reader;
mod sending;
pub mod show;
mod submit;
pub mod target;
mod upload;
mod verbs;
mod waiting;

pub use enter::Copy;
