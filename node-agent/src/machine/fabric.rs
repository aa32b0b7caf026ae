//! Finds how the node reaches other nodes: its addresses, the interface that has its main address,
//! and its InfiniBand and RoCE devices.

use std::{collections::BTreeSet, fs, net::IpAddr, path::Path};

use allot_bus_schemas::limits::OTHER_ADDRESSES;
use nix::ifaddrs::getifaddrs;

use super::names_in;

/// The prefixes of the container engines' bridges. Their addresses are not reported, because they
/// come and go, and are the same on every node.
const ENGINE_INTERFACES: [&str; 3] = ["cni-podman", "docker", "podman"];

/// These are Ethernet's usual MTU, the datagram size that every IPv4 host must accept, and the
/// usual size of a jumbo frame.
const DEFAULT_MTU: u32 = 1_500;
const MIN_MTU: u32 = 576;
const MAX_MTU: u32 = 9_000;

#[derive(Default)]
pub struct Fabric {
    /// The interface that has the node's address. This is empty if none has.
    pub interface: String,
    pub mtu: u32,
    pub rdma_devices: Vec<RdmaDevice>,
}

pub struct RdmaDevice {
    pub file: String,
    /// Whether the device runs over Ethernet rather than InfiniBand.
    pub is_roce: bool,
}

/// Returns every address of this machine, with the name of its interface.
pub fn local_addresses() -> impl Iterator<Item = (String, IpAddr)> {
    getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let v6 = address.as_sockaddr_in6().map(|address| IpAddr::from(address.ip()));
        Some((entry.interface_name, v4.or(v6)?))
    })
}

/// Returns the addresses at which another machine may reach the interfaces that `is_wanted`
/// accepts.
pub fn routed_addresses(is_wanted: impl Fn(&str) -> bool) -> BTreeSet<IpAddr> {
    let is_routed = |address: &IpAddr| match address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    };
    local_addresses()
        .filter(|(interface, _)| is_wanted(interface))
        .map(|(_, address)| address)
        .filter(is_routed)
        .collect()
}

/// Returns the addresses that the node reports besides its main one.
pub fn other_addresses(main: Option<IpAddr>) -> Vec<String> {
    let addresses = routed_addresses(|interface| {
        !ENGINE_INTERFACES.iter().any(|prefix| interface.starts_with(prefix))
    });
    let others = addresses.into_iter().filter(|address| Some(*address) != main);
    others.take(OTHER_ADDRESSES).map(|address| address.to_string()).collect()
}

impl Fabric {
    pub fn find(address: Option<IpAddr>) -> Self {
        let interface = match local_addresses().find(|(_, local)| Some(*local) == address) {
            Some((interface, _)) => interface,
            None => String::new(),
        };
        let mtu_file = Path::new("/sys/class/net").join(&interface).join("mtu");
        let mtu = read_attribute(&mtu_file).parse().unwrap_or(DEFAULT_MTU);
        Self { interface, mtu: mtu.clamp(MIN_MTU, MAX_MTU), rdma_devices: rdma_devices() }
    }
}

fn rdma_devices() -> Vec<RdmaDevice> {
    let verbs = Path::new("/sys/class/infiniband_verbs");
    let mut devices = Vec::new();
    for name in names_in(verbs) {
        if !name.starts_with("uverbs") {
            continue;
        }
        let adapter = read_attribute(&verbs.join(&name).join("ibdev"));
        let port = Path::new("/sys/class/infiniband").join(adapter).join("ports/1");
        devices.push(RdmaDevice {
            file: format!("/dev/infiniband/{name}"),
            is_roce: read_attribute(&port.join("link_layer")) == "Ethernet",
        });
    }
    devices
}

/// Reads a file in sysfs. A missing one reads as empty, which no caller takes for a real value.
fn read_attribute(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}
