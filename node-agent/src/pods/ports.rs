//! Choosing the ports that a pod has on its node: those that it serves on the node's network, and
//! those that it publishes.
//!
//! The pod's program binds a port only some time after it was chosen. To keep two pods from getting
//! the same one, each pod's shim (its supervising process) binds an abstract Unix socket that is
//! named for the port. Such a claim holds across agents, and the kernel drops it when the shim
//! ends.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use allot_bus_schemas::Port;
use anyhow::Context;

use super::{gang::Peers, launch::Launch};

/// The ports for pods on the node's network. They lie below Kubernetes's node ports, and below
/// those that Linux gives to outgoing connections.
pub const RANGE: Range<u32> = 10_000..20_000;

/// For public ports whose number is not fixed. Pods may reach these on any node, so they lie where
/// no service listens: above those that Linux gives to outgoing connections.
pub const PUBLISHED_PORTS: Range<u32> = 61_000..65_536;

#[derive(Default)]
pub struct Ports {
    /// The node's port for each served port of the spec.
    served: BTreeMap<u32, u32>,
    /// The node's port for each public one of the container.
    published: BTreeMap<u32, u32>,
    /// The sockets that reserve these ports.
    claims: Vec<UnixDatagram>,
}

impl Ports {
    pub fn claim(launch: &Launch) -> anyhow::Result<Self> {
        let mut ports = Self::default();
        if let Some(port) = Peers::of(launch).and_then(|peers| peers.port_on_node()) {
            ports
                .claim_one_of([port])
                .with_context(|| format!("its gang's port {port} is in use"))?;
        }
        if launch.is_on_node_network() {
            for declared in &launch.assignment.served_ports {
                // Many images ignore `PORT`, so a container gets its declared port if that is free.
                let preferred = if launch.engine.is_some() { Some(*declared) } else { None };
                let port = ports
                    .claim_one_of(preferred)
                    .or_else(|| ports.claim_one_of(from_random_start(RANGE)))
                    .context("no port is free")?;
                ports.served.insert(*declared, port);
            }
        }
        for declared in launch.spec().ports {
            if declared.is_public() && declared.external.is_none() {
                let port = ports
                    .claim_one_of(from_random_start(PUBLISHED_PORTS))
                    .context("no port is free to publish on")?;
                ports.published.insert(declared.container, port);
            }
        }
        Ok(ports)
    }

    /// Claims the first of the candidates that is free.
    fn claim_one_of(&mut self, candidates: impl IntoIterator<Item = u32>) -> Option<u32> {
        for port in candidates {
            if let Some(claim) = try_claim(port) {
                self.claims.push(claim);
                return Some(port);
            }
        }
        None
    }

    /// Returns the port on which the pod really listens for one that its spec declares.
    pub fn actual(&self, declared: u32) -> u32 {
        self.served.get(&declared).copied().unwrap_or(declared)
    }

    /// Returns the node's port on which to publish a container's port, or `None` if the engine is
    /// to choose.
    pub fn external(&self, port: &Port) -> Option<u32> {
        port.external.or(self.published.get(&port.container).copied())
    }
}

/// Yields every port of the range, starting at a random one.
fn from_random_start(range: Range<u32>) -> impl Iterator<Item = u32> {
    let length = range.len();
    let start = uuid::Uuid::new_v4().as_u128() as usize % length;
    range.cycle().skip(start).take(length)
}

/// Returns `None` if another shim has claimed the port, or anything listens on it.
fn try_claim(port: u32) -> Option<UnixDatagram> {
    let address = SocketAddr::from_abstract_name(format!("allot-port-{port}")).ok()?;
    let claim = UnixDatagram::bind_addr(&address).ok()?;
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, u16::try_from(port).ok()?)).ok()?;
    Some(claim)
}
