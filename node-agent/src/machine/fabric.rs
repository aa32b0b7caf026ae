//! How the node reaches the others: the interface that has its address, and its InfiniBand and RoCE devices.

use std::{fs, net::IpAddr, path::Path};

use nix::ifaddrs::getifaddrs;

use super::nics::names_in;

const USUAL_MTU: u32 = 1_500;
const LARGEST_MTU: u32 = 9_000;

#[derive(Default)]
pub struct Fabric {
    /// Empty if none has the address.
    pub interface: String,
    pub mtu: u32,
    /// Each one's file, and whether it is RoCE.
    pub rdma: Vec<(String, bool)>,
}

impl Fabric {
    pub fn find(address: Option<IpAddr>) -> Self {
        let has_it = |own: &nix::ifaddrs::InterfaceAddress| {
            let of = |own: nix::sys::socket::SockaddrStorage| {
                own.as_sockaddr_in()
                    .map(|own| IpAddr::from(own.ip()))
                    .or(own.as_sockaddr_in6().map(|own| own.ip().into()))
            };
            address.is_some() && own.address.and_then(of) == address
        };
        let interface =
            getifaddrs().into_iter().flatten().find(has_it).map(|own| own.interface_name).unwrap_or_default();
        let read = |path: &Path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let mtu = read(&Path::new("/sys/class/net").join(&interface).join("mtu")).parse().unwrap_or(USUAL_MTU);
        let verbs = Path::new("/sys/class/infiniband_verbs");
        let device = |name: String| {
            let device = Path::new("/sys/class/infiniband").join(read(&verbs.join(&name).join("ibdev")));
            (format!("/dev/infiniband/{name}"), read(&device.join("ports/1/link_layer")) == "Ethernet")
        };
        let rdma = names_in(verbs).into_iter().filter(|name| name.starts_with("uverbs")).map(device).collect();
        Self { interface, mtu: mtu.clamp(576, LARGEST_MTU), rdma }
    }
}
