//! Tests that run the `allot` binary, as real processes on a real bus.
//!
//! Start with `cluster`, which gives each test a cluster of its own. The rest of the shared harness
//! is `people` (users and service accounts), `tools` (optional programs and namespaces), `browser`
//! (Chromium), `receivers` (HTTP and SMTP servers) and `author` (logs with a long history).

mod access;
mod agent;
mod api;
mod audit_damage;
mod author;
mod backups;
mod bench;
mod browser;
mod bus;
mod clock;
pub mod cluster;
mod command_line;
mod console;
mod diagnostics;
mod failover;
mod full_disk;
mod gateway;
mod history;
mod import;
mod install;
mod kinds;
mod lease;
mod log;
mod nats_server;
mod notifications;
mod organization;
pub mod people;
mod policies;
mod receivers;
mod recovery;
mod report;
mod secrets;
mod tools;
mod traces;
mod upgrades;
mod workloads;
