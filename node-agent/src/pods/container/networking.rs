//! Giving a container that has just started its networks and its firewall.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    path::Path,
};

use allot_bus_schemas::Port;
use nix::unistd::geteuid;
use procfs::process::Process;
use serde_json::Value;

use crate::pods::{
    firewall::{self, on_node::PrivatePort},
    launch::Launch,
    listeners::{Listeners, Processes},
    network,
    shim::Pod,
};

/// Returns the spec's ports, each with the node's port on which the engine has published it.
pub fn published_ports(launch: &Launch, container: &Value) -> Vec<Port> {
    let published = |port: &Port| {
        let binding = &container["NetworkSettings"]["Ports"][format!("{}/tcp", port.container)][0];
        Some(Port { external: binding["HostPort"].as_str()?.parse().ok(), ..*port })
    };
    launch.spec().ports.iter().filter_map(published).collect()
}

/// Attaches the container's networks, loads its firewall, and returns how to reach its ports.
/// `container` is the engine's description of the container. Returns `None` if the container has
/// already ended.
pub async fn set_up(
    pod: &Pod,
    container: &Value,
    ports: &[Port],
) -> anyhow::Result<Option<Listeners>> {
    let launch = &pod.launch;
    let Some(pid) = container["State"]["Pid"].as_i64().filter(|pid| *pid > 0) else {
        return Ok(None);
    };
    let namespaces = Path::new("/proc").join(pid.to_string()).join("ns");
    if launch.is_on_node_network() {
        // Without root there is no firewall, and no other user to connect as.
        let uid = if geteuid().is_root() {
            Process::new(pid.try_into()?)?.status()?.fuid
        } else {
            geteuid().as_raw()
        };
        firewall::on_node::install(pod, uid).await?;
        let processes = Processes::InContainer(fs::read_link(namespaces.join("pid"))?);
        return Ok(Some(Listeners::on_node(processes, uid)));
    }
    network::attach(&pod.folder, launch, Some(namespaces.join("net"))).await?;
    firewall::inside::install(pod).await?;
    let private: Vec<_> = ports
        .iter()
        .filter(|port| !port.is_public())
        .map(|port| PrivatePort { on_node: port.external(), in_container: port.container })
        .collect();
    firewall::on_node::guard_private_ports(launch, &private, &addresses_of(container)).await?;
    Ok(Some(Listeners::InNamespace(File::open(namespaces.join("net"))?)))
}

fn addresses_of(container: &Value) -> Vec<Ipv4Addr> {
    let Some(networks) = container["NetworkSettings"]["Networks"].as_object() else {
        return Vec::new();
    };
    networks.values().filter_map(|network| network["IPAddress"].as_str()?.parse().ok()).collect()
}
