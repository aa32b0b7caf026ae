//! Parsers for the values of flags that configure servers.

use std::net::IpAddr;

use allot_client::http::is_on_this_machine;
use allot_deploy::{REPLICA_COUNTS, is_host_name};
use ipnet::IpNet;
use url::{Host, Url};

pub fn replicas(text: &str) -> Result<usize, &'static str> {
    match text.parse() {
        Ok(count) if REPLICA_COUNTS.contains(&count) => Ok(count),
        _ => Err("give 1, 3 or 5"),
    }
}

/// Parses a network, or a single address as the network that contains only that address.
pub fn network(text: &str) -> Result<IpNet, &'static str> {
    if let Ok(address) = text.parse::<IpAddr>() {
        return Ok(address.into());
    }
    text.parse().map_err(|_| "write it like 192.0.2.7 or 192.0.2.0/24")
}

/// Parses a WebSocket URL. Credentials are sent over the connection, so it needs TLS unless it is
/// on loopback.
pub fn websocket_url(text: &str) -> Result<Url, &'static str> {
    match Url::parse(text) {
        Ok(url) if url.scheme() == "wss" => Ok(url),
        Ok(url) if url.scheme() == "ws" && is_on_this_machine(url.as_str()) => Ok(url),
        _ => Err("give wss://HOST:PORT, or ws:// on loopback"),
    }
}

/// Parses a domain name. A leading `*.` is accepted and dropped.
pub fn domain(text: &str) -> Result<String, &'static str> {
    match Host::parse(text.trim_start_matches("*.")) {
        Ok(Host::Domain(domain)) if is_host_name(&domain) => Ok(domain),
        _ => Err("give a domain, such as allot-apps.example.com"),
    }
}
