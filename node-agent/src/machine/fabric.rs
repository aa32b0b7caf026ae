//! How the node reaches the others: the interface that has its address, and its InfiniBand and RoCE devices.

use std::{collections::BTreeSet, fs, net::IpAddr, path::Path};

use allot_bus_schemas::limits::OTHER_ADDRESSES;
use nix::ifaddrs::getifaddrs;

use super::nics::names_in;

/// The container engines' bridges come and go, and have the same addresses on every node.
const ENGINE_INTERFACES: [&str; 3] = ["cni-podman", "docker", "podman"];

const DEFAULT_MTU: u32 = 1_500;
const LARGEST_MTU: u32 = 9_000;

#[derive(Default)]
pub struct Fabric {
    /// Empty if none has the address.
    pub interface: String,
    pub mtu: u32,
    /// Each one's file, and whether it is RoCE.
    pub rdma: Vec<(String, bool)>,
}

/// Every address of this machine, with the name of its interface.
pub fn local_addresses() -> impl Iterator<Item = (String, IpAddr)> {
    getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let v6 = address.as_sockaddr_in6().map(|address| IpAddr::from(address.ip()));
        Some((entry.interface_name, v4.or(v6)?))
    })
}

/// The addresses of these interfaces at which another machine may reach them.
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

pub fn other_addresses(main: Option<IpAddr>) -> Vec<String> {
    let addresses = routed_addresses(|interface| {
        !ENGINE_INTERFACES.iter().any(|prefix| interface.starts_with(prefix))
    });
    let others = addresses.into_iter().filter(|address| Some(*address) != main);
    others.take(OTHER_ADDRESSES).map(|address| address.to_string()).collect()
}

impl Fabric {
    pub fn find(address: Option<IpAddr>) -> Self {
        let interface = local_addresses().find(|(_, found)| Some(*found) == address);
        let interface = interface.map(|(interface, _)| interface).unwrap_or_default();
        let read = |path: &Path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let mtu = read(&Path::new("/sys/class/net").join(&interface).join("mtu"))
            .parse()
            .unwrap_or(DEFAULT_MTU);
        let verbs = Path::new("/sys/class/infiniband_verbs");
        let device = |name: String| {
            let device =
                Path::new("/sys/class/infiniband").join(read(&verbs.join(&name).join("ibdev")));
            (
                format!("/dev/infiniband/{name}"),
                read(&device.join("ports/1/link_layer")) == "Ethernet",
            )
        };
        let rdma = names_in(verbs)
            .into_iter()
            .filter(|name| name.starts_with("uverbs"))
            .map(device)
            .collect();
        Self { interface, mtu: mtu.clamp(576, LARGEST_MTU), rdma }
    }
}
