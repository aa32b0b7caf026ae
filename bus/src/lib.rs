//! Connections to the NATS bus, and everything that travels on it except the event log.
//!
//! Clients, agents and services all use the connection settings, proxies, tracing and tunnels. The
//! `services` feature adds what only the control and projections services need.
//!
//! This crate knows messages and subjects, but none of the domain's rules.

pub mod attempts;
pub mod http;
pub mod proxy;
pub mod retry;
pub mod servers;
pub mod tls;
pub mod trace;
pub mod tunnel;

#[cfg(feature = "services")]
pub mod clock;
#[cfg(feature = "services")]
pub mod full_disk;
#[cfg(feature = "services")]
pub mod presence;
#[cfg(feature = "services")]
pub mod readings;
#[cfg(feature = "services")]
pub mod requests;
#[cfg(feature = "services")]
pub mod service;
#[cfg(feature = "services")]
pub mod traffic;
#[cfg(feature = "services")]
pub mod vault;
