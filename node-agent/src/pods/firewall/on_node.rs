//! The rules for a pod's ports in its node's own network namespace. Each pod has an nftables table,
//! which is removed when the pod ends.

use std::net::Ipv4Addr;

use anyhow::Context;

use super::{NoFirewall, load, set_of};
use crate::pods::{gang::overlay, launch::Launch, shim::Pod};

/// Matches the first packet of a TCP connection, and the answer to it.
const SYN: &str = "tcp flags & (syn | ack) == syn";
const SYN_ACK: &str = "tcp flags & (syn | ack) == syn | ack";

/// Marks a connection that root has opened. It is the one number that no UID can be.
const ROOT_MARK: u32 = u32::MAX;

/// A container's port that is published on the node's loopback address.
pub struct PrivatePort {
    pub on_node: u32,
    pub in_container: u32,
}

/// Returns whether the pod has a table in the node's namespace.
pub fn is_needed(launch: &Launch) -> bool {
    launch.firewall.is_some()
        && (launch.is_on_node_network() || launch.spec().ports.iter().any(|port| !port.is_public()))
}

/// Loads the rules for a pod on the node's network, whose processes have this UID.
pub async fn install(pod: &Pod, uid: u32) -> anyhow::Result<()> {
    let launch = &pod.launch;
    // Only the kernel may send to the overlay (the private VXLAN network) of a gang of pods. The
    // kernel's packets have no owner, so this drops all that have one.
    let mut output =
        format!("udp dport {} meta skuid 0-{} drop\n", overlay::UDP_PORT, u32::MAX - 1);
    let mut input = String::new();
    if let Some(served) =
        set_of(launch.assignment.served_ports.iter().map(|port| pod.ports.actual(*port)))
    {
        input += &format!("iif != lo tcp dport {served} {SYN} drop\n");
        output +=
            &format!("oif lo tcp dport {served} {SYN} meta skuid != {uid} reject with tcp reset\n");
    }
    if launch.switch_user {
        // On any other port where this user listens, local connections are accepted only from the
        // same user and from root. A rule sees only the socket that sends, so a mark on the
        // connection carries who opened it.
        output += &format!("oif lo {SYN} meta skuid {uid} ct mark set {uid}\n");
        output += &format!("oif lo {SYN} meta skuid 0 ct mark 0 ct mark set {ROOT_MARK}\n");
        output += &format!(
            "oif lo {SYN_ACK} meta skuid {uid} ct mark != {{ {uid}, {ROOT_MARK} }} drop\n"
        );
    }
    load_table(launch, &input, &output).await
}

/// Lets only the pod's creator and root connect to a container's private ports. Root is allowed
/// because Docker's proxy runs as root.
pub async fn guard_private_ports(
    launch: &Launch,
    ports: &[PrivatePort],
    addresses: &[Ipv4Addr],
) -> anyhow::Result<()> {
    let refuse = format!(
        "{SYN} meta skuid != {{ 0, {} }} reject with tcp reset",
        launch.assignment.creator_uid
    );
    let mut output = String::new();
    for PrivatePort { on_node, in_container } in ports {
        output += &format!("ip daddr 127.0.0.1 tcp dport {on_node} {refuse}\n");
        for address in addresses {
            output += &format!("ip daddr {address} tcp dport {in_container} {refuse}\n");
        }
    }
    load_table(launch, "", &output).await
}

async fn load_table(launch: &Launch, input: &str, output: &str) -> anyhow::Result<()> {
    if !is_needed(launch) {
        return Ok(());
    }
    // The output chain comes after connection tracking, and before the engine rewrites a published
    // port's address.
    let script = format!(
        "table inet {} {{
            chain input {{
                type filter hook input priority filter;
                {input}
            }}
            chain output {{
                type filter hook output priority mangle;
                {output}
            }}
        }}
        ",
        launch.name()
    );
    tokio::task::spawn_blocking(move || load(&script)).await?.context(NoFirewall)
}

/// Removes the pod's table, if there is one.
pub async fn remove(launch: &Launch) -> anyhow::Result<()> {
    // Adding the table first keeps the deletion from failing if it does not exist.
    let script = format!("add table inet {0}\ndelete table inet {0}\n", launch.name());
    tokio::task::spawn_blocking(move || load(&script)).await?.context("cannot remove its firewall")
}
