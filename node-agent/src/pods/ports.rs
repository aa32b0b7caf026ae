//! The ports of pods that share their node's network.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::Context;

use super::{gang::Peers, launch::Launch};

/// Below Kubernetes's node ports, and those that Linux gives to outgoing connections.
pub const RANGE: Range<u32> = 10_000..20_000;

#[derive(Default)]
pub struct Ports {
    /// By the number that the spec has.
    moved: BTreeMap<u32, u32>,
    /// Its program binds a port only later. Until then, and across agents, an abstract socket says that it is spoken for.
    claims: Vec<UnixDatagram>,
}

impl Ports {
    pub fn claim(launch: &Launch) -> anyhow::Result<Self> {
        let mut ports = Self::default();
        if let Some(port) = Peers::of(launch).and_then(|peers| peers.port_on_node()) {
            ports.claims.push(claim(port).with_context(|| format!("its gang's port {port} is in use"))?);
        }
        for declared in launch.assignment.served_ports.iter().filter(|_| launch.engine.is_none()) {
            let candidates =
                RANGE.cycle().skip(uuid::Uuid::new_v4().as_u128() as usize % RANGE.len()).take(RANGE.len());
            let (port, held) =
                candidates.into_iter().find_map(|port| Some((port, claim(port)?))).context("no port is free")?;
            ports.moved.insert(*declared, port);
            ports.claims.push(held);
        }
        Ok(ports)
    }

    pub fn actual(&self, declared: u32) -> u32 {
        self.moved.get(&declared).copied().unwrap_or(declared)
    }
}

fn claim(port: u32) -> Option<UnixDatagram> {
    let held = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("allot-port-{port}")).ok()?).ok()?;
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, u16::try_from(port).ok()?)).ok().map(|_| held)
}
