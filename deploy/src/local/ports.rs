//! Finds free TCP ports on loopback.

use std::{
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    thread,
    time::Duration,
};

use anyhow::Context;

/// The ports to choose from. They are below the range that Linux uses for outgoing connections, so
/// that such a connection cannot take a service's port while the service restarts.
const CANDIDATE_PORTS: Range<u16> = 20_000..32_000;

// With these retries, `becomes_free` waits for about a second.
const BIND_RETRIES: u32 = 19;
const BIND_RETRY_DELAY: Duration = Duration::from_millis(50);

fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

/// Returns whether the port is free, or becomes free soon. The services of a cluster that has just
/// been killed may hold their ports for a moment.
pub fn becomes_free(port: u16) -> bool {
    for _ in 0..BIND_RETRIES {
        if is_free(port) {
            return true;
        }
        thread::sleep(BIND_RETRY_DELAY);
    }
    is_free(port)
}

/// Returns `previous` if it can be used again, or else another free port. Zero means that there is
/// no previous port.
pub fn choose_port(previous: u16, taken: &[u16]) -> anyhow::Result<u16> {
    if previous != 0 && !taken.contains(&previous) && becomes_free(previous) {
        return Ok(previous);
    }
    // The search starts at a random place, so that clusters that start together are unlikely to
    // choose the same port. The low bits of a version 7 UUID are random.
    let start = uuid::Uuid::now_v7().as_u128() as u32 as usize % CANDIDATE_PORTS.len();
    let mut ports = CANDIDATE_PORTS.cycle().skip(start).take(CANDIDATE_PORTS.len());
    ports
        .find(|port| !taken.contains(port) && is_free(*port))
        .context("no port on loopback is free")
}
