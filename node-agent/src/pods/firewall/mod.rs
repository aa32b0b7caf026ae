//! Keeping pods away from each other and from the nodes' own services, with nftables.
//!
//! A pod that has a network namespace of its own gets its rules [`inside`] that namespace. They
//! work with any engine and network, no reload of the node's firewall touches them, and they are
//! removed with the pod. The pod cannot change them or get around them, since that takes
//! `NET_ADMIN` or `NET_RAW`, which are privileges.
//!
//! A pod that shares its node's network gets a table [`on_node`], which tells its connections from
//! others by their UID.
//!
//! Either way the rules are in place before the pod's program starts, and a pod whose rules cannot
//! be loaded does not start.

pub mod inside;
pub mod on_node;

use std::{fmt, net::SocketAddr, str::FromStr, sync::LazyLock};

use prost::Message;

use super::launch::Launch;
use crate::machine::programs::run_script;

#[derive(Clone, Message)]
pub struct Firewall {
    /// The addresses of the cluster's nodes.
    #[prost(string, repeated, tag = 1)]
    pub node_addresses: Vec<String>,
    /// Each is an [`Opening`].
    #[prost(string, repeated, tag = 2)]
    pub openings: Vec<String>,
}

/// This error queues the pod again, since it may do better on another node.
#[derive(Debug, thiserror::Error)]
#[error("cannot load its firewall")]
pub struct NoFirewall;

/// A TCP service that the operator lets pods reach.
#[derive(Clone, Copy)]
pub enum Opening {
    /// This port on every node.
    Port(u16),
    Address(SocketAddr),
}

impl FromStr for Opening {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = text.parse().map(Self::Port);
        port.or_else(|_| text.parse().map(Self::Address))
            .map_err(|_| "write it like 3128 or 192.0.2.1:3128")
    }
}

impl fmt::Display for Opening {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => port.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

/// Returns whether pods can have firewalls, which takes root, the `nft` program, and a kernel that
/// has nftables.
pub fn is_available() -> bool {
    static AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        nix::unistd::geteuid().is_root()
            && run_script("nft", &["--check", "--file", "-"], "table inet allot\n").is_ok()
    });
    *AVAILABLE
}

/// Returns false for a pod that has no network to guard, and for one that runs as the agent's user
/// and serves nothing.
pub fn is_wanted_by(launch: &Launch) -> bool {
    match &launch.engine {
        Some(engine) => {
            engine.network != "none"
                || launch.is_on_node_network()
                || !launch.attachments.is_empty()
        }
        None => {
            launch.switch_user
                || !launch.assignment.served_ports.is_empty()
                || !launch.attachments.is_empty()
        }
    }
}

/// Loads a script as one transaction, in the calling thread's network namespace. It blocks.
fn load(script: &str) -> anyhow::Result<()> {
    run_script("nft", &["--file", "-"], script)
}

/// Formats an anonymous set. Returns `None` if it would be empty, which nftables does not allow.
fn set_of(elements: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    let elements: Vec<_> = elements.into_iter().map(|element| element.to_string()).collect();
    if elements.is_empty() { None } else { Some(format!("{{ {} }}", elements.join(", "))) }
}

/// Returns the keyword for an address's family in a rule.
fn family_of(address: &std::net::IpAddr) -> &'static str {
    if address.is_ipv4() { "ip" } else { "ip6" }
}
