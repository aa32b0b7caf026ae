//! Tests of the whole product. `system` runs real processes on a real bus, and `scheduling` runs the simulator.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod access;
mod scheduling;
mod stored;
mod structure;
mod system;
