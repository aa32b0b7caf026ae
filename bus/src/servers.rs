//! Choosing among the bus's servers, and leaving one that has failed.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use allot_bus_schemas::Refusal;
use async_nats::{ConnectOptions, ReconnectToServer};
use tokio::time::Instant;

use crate::tls;

/// A server that has frozen or lost power does not close its connections. The client leaves it at
/// the third unanswered ping.
const PING_EVERY: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A gateway gets a longer timeout, because it may be far away and may have to try a second server.
pub(crate) const GATEWAY_TIMEOUT: Duration = Duration::from_secs(3);
const GATEWAY_PING_EVERY: Duration = Duration::from_secs(10);

/// A server that is cut off from the other servers still answers pings. The client leaves it once
/// requests have failed for this long.
const MAX_FAILING_TIME: Duration = Duration::from_secs(3);

/// Sets the timeouts and the TLS trust for connecting to these servers. `ca` is PEM, or empty.
pub fn reach(
    mut options: ConnectOptions,
    servers: &[String],
    ca: &str,
) -> Result<ConnectOptions, Refusal> {
    if servers.len() > 1 {
        options = options.ping_interval(PING_EVERY).connection_timeout(CONNECT_TIMEOUT);
    } else if has_choice(servers) {
        options = options.ping_interval(GATEWAY_PING_EVERY).connection_timeout(GATEWAY_TIMEOUT);
    }
    if servers.len() == 1 {
        // By default the library sleeps for a tick of the timer before its first attempt, which
        // would delay every command.
        options = options.reconnect_to_server_callback(|mut pool, _| async move {
            pool.pop().map(|server| ReconnectToServer { addr: server.addr, delay: None })
        });
    }
    if !ca.is_empty() {
        options = options.tls_client_config(tls::client_config(ca)?);
    }
    // The addresses by which the servers know each other may not be reachable from here.
    Ok(options.ignore_discovered_servers())
}

/// Returns whether reconnecting may lead to another server. A gateway, which is reached by
/// WebSocket, picks a server for each connection.
pub fn has_choice(servers: &[String]) -> bool {
    servers.len() > 1 || servers.iter().any(|server| server.starts_with("ws"))
}

/// Tracks since when the requests on one connection have been failing.
#[derive(Clone, Default)]
pub struct Failures(Arc<Mutex<Option<Instant>>>);

impl Failures {
    /// Records a request that succeeded.
    pub fn end(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Records a request that failed. Returns whether it is time to try another server.
    pub fn add(&self, sent_at: Instant) -> bool {
        let mut failing_since = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let should_leave = failing_since.get_or_insert(sent_at).elapsed() >= MAX_FAILING_TIME;
        if should_leave {
            *failing_since = Some(Instant::now());
        }
        should_leave
    }
}
