//! Choosing among the bus's servers, and leaving one that has failed.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use allot_bus_schemas::Refusal;
use async_nats::{ConnectOptions, ReconnectToServer};
use tokio::time::Instant;

use crate::tls;

/// A server that has frozen or lost its power closes nothing. It is left at the third ping without an answer.
const PING_EVERY: Duration = Duration::from_secs(2);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

/// A gateway may be far away, and may have to try a second server. Its name may have further addresses to try.
pub(crate) const GATEWAY_TIMEOUT: Duration = Duration::from_secs(3);
const GATEWAY_PING_EVERY: Duration = Duration::from_secs(10);

/// A server that is cut off from the others still answers pings. It is left once requests have failed for this long.
const FAILING_FOR: Duration = Duration::from_secs(3);

/// `ca` is in PEM, or empty.
pub fn reach(
    mut options: ConnectOptions,
    servers: &[String],
    ca: &str,
) -> Result<ConnectOptions, Refusal> {
    if servers.len() > 1 {
        options = options.ping_interval(PING_EVERY).connection_timeout(GREETING_TIMEOUT);
    } else if has_choice(servers) {
        options = options.ping_interval(GATEWAY_PING_EVERY).connection_timeout(GATEWAY_TIMEOUT);
    }
    if servers.len() == 1 {
        // Otherwise the library sleeps for a tick of the timer before its first try, and so does every command.
        options = options.reconnect_to_server_callback(|mut pool, _| async move {
            pool.pop().map(|server| ReconnectToServer { addr: server.addr, delay: None })
        });
    }
    if !ca.is_empty() {
        options = options.tls_client_config(tls::client_config(ca)?);
    }
    // The addresses that the servers know each other by may not be reachable from here.
    Ok(options.ignore_discovered_servers())
}

/// Whether connecting again may lead to another server. A gateway picks one for each connection.
pub fn has_choice(servers: &[String]) -> bool {
    servers.len() > 1 || servers.iter().any(|server| server.starts_with("ws"))
}

/// When the requests of one connection began to fail.
#[derive(Clone, Default)]
pub struct Failures(Arc<Mutex<Option<Instant>>>);

impl Failures {
    pub fn end(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Counts a request that was sent then. Returns whether it is time to try another server.
    pub fn add(&self, sent: Instant) -> bool {
        let mut since = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_time = since.get_or_insert(sent).elapsed() >= FAILING_FOR;
        if is_time {
            *since = Some(Instant::now());
        }
        is_time
    }
}
