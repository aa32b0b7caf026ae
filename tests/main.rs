//! Tests of the whole product. `system` runs real processes on a real bus, `scheduling` runs the
//! simulator, `faults` runs a cluster under seeded faults, and `access` and `policies` try the
//! rules on the state alone.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod access;
mod faults;
mod manual;
mod policies;
mod scheduling;
mod stored;
mod structure;
mod system;
