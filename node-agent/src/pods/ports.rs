//! The ports that a pod has on its node: those that it serves on the node's network, and those that it publishes.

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

/// Below Kubernetes's node ports, and those that Linux gives to outgoing connections.
pub const RANGE: Range<u32> = 10_000..20_000;

/// For public ports whose number is not fixed. Pods may reach these on any node, so they lie where no service listens:
/// above those that Linux gives to outgoing connections.
pub const PUBLISHED_PORTS: Range<u32> = 61_000..65_536;

#[derive(Default)]
pub struct Ports {
    /// By the number that the spec has.
    moved: BTreeMap<u32, u32>,
    /// The node's port for each public one of the container.
    published: BTreeMap<u32, u32>,
    /// Its program binds a port only later. Until then, and across agents, an abstract socket says that it is spoken for.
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
                // Many images ignore `PORT`, so a container keeps its number while that is free.
                let preferred = if launch.engine.is_some() { Some(*declared) } else { None };
                let port = ports.claim_one_of(preferred.into_iter().chain(from_anywhere_in(RANGE)));
                ports.moved.insert(*declared, port.context("no port is free")?);
            }
        }
        for declared in
            launch.spec().ports.iter().filter(|port| port.is_public() && port.external.is_none())
        {
            let port = ports.claim_one_of(from_anywhere_in(PUBLISHED_PORTS));
            ports
                .published
                .insert(declared.container, port.context("no port is free to publish on")?);
        }
        Ok(ports)
    }

    fn claim_one_of(&mut self, candidates: impl IntoIterator<Item = u32>) -> Option<u32> {
        let (port, held) = candidates.into_iter().find_map(|port| Some((port, claim(port)?)))?;
        self.claims.push(held);
        Some(port)
    }

    pub fn actual(&self, declared: u32) -> u32 {
        self.moved.get(&declared).copied().unwrap_or(declared)
    }

    /// `None` if the engine is to choose.
    pub fn external(&self, port: &Port) -> Option<u32> {
        port.external.or(self.published.get(&port.container).copied())
    }
}

/// Every port of the range, starting at a random one.
fn from_anywhere_in(range: Range<u32>) -> impl Iterator<Item = u32> {
    let length = range.len();
    range.cycle().skip(uuid::Uuid::new_v4().as_u128() as usize % length).take(length)
}

fn claim(port: u32) -> Option<UnixDatagram> {
    let held = UnixDatagram::bind_addr(
        &SocketAddr::from_abstract_name(format!("allot-port-{port}")).ok()?,
    )
    .ok()?;
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, u16::try_from(port).ok()?)).ok().map(|_| held)
}
