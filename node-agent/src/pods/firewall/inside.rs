//! The rules in a pod's own network namespace.
//!
//! The pod takes connections only from its gang (the pods that start together with it), from its
//! project's pods on its additional networks, and at the ports that it publishes. It can connect to
//! anything but the cluster's nodes and link-local addresses, where it reaches only DNS, published
//! ports and what the operator has opened.

use std::{collections::BTreeSet, fs::File, net::IpAddr};

use allot_bus_schemas::posix::FIXED_PORTS;
use anyhow::Context;

use super::{NoFirewall, Opening, family_of, load, set_of};
use crate::{
    machine::fabric,
    pods::{gang::overlay, launch::Launch, network, ports::PUBLISHED_PORTS, shim::Pod},
};

/// Loads the rules. Call it once the pod has all its networks.
pub async fn install(pod: &Pod) -> anyhow::Result<()> {
    let launch = &pod.launch;
    let Some(firewall) = launch.firewall.as_ref().filter(|_| !launch.is_on_node_network()) else {
        return Ok(());
    };
    // The node's addresses are read afresh, since the engine may have only just created its bridge.
    let local: BTreeSet<_> = fabric::local_addresses().map(|(_, address)| address).collect();
    let mut nodes = local.clone();
    nodes.extend(
        firewall.node_addresses.iter().filter_map(|address| address.parse::<IpAddr>().ok()),
    );
    let openings: Vec<Opening> =
        firewall.openings.iter().filter_map(|opening| opening.parse().ok()).collect();
    let table = table(&published_port_rules(launch, &local), &opening_rules(&openings));
    let script = table + &add_to("nodes", &nodes);
    load_inside(launch, script).await.context(NoFirewall)?;
    let interfaces: Vec<_> =
        launch.attachments.iter().map(|attachment| attachment.interface.clone()).collect();
    let addresses = inside(launch, move || {
        fabric::routed_addresses(|name| interfaces.iter().any(|other| other == name))
    });
    let addresses = addresses.await?;
    pod.update_best_effort(|state| {
        state.has_firewall = true;
        state.status.addresses = addresses.iter().map(IpAddr::to_string).collect();
    });
    Ok(())
}

/// Adds `nodes` to the node addresses in a running pod's firewall, and replaces the addresses of
/// its peers on its additional networks with `peers`.
pub async fn update(
    launch: &Launch,
    nodes: &BTreeSet<IpAddr>,
    peers: &BTreeSet<IpAddr>,
) -> anyhow::Result<()> {
    let flush = "flush set inet allot peers_ip\nflush set inet allot peers_ip6\n";
    load_inside(launch, [flush, &add_to("peers", peers), &add_to("nodes", nodes)].concat()).await
}

async fn load_inside(launch: &Launch, script: String) -> anyhow::Result<()> {
    inside(launch, move || load(&script)).await?
}

async fn inside<T: Send + 'static>(
    launch: &Launch,
    work: impl FnOnce() -> T + Send + 'static,
) -> anyhow::Result<T> {
    let namespace = network::namespace(launch).context("it has no network of its own")?;
    network::within(File::open(namespace)?, work).await
}

fn table(published: &str, opened: &str) -> String {
    let gang = overlay::INTERFACE;
    let vxlan = overlay::UDP_PORT;
    let fixed = format!("{}-{}", FIXED_PORTS.start(), FIXED_PORTS.end());
    let chosen = format!("{}-{}", PUBLISHED_PORTS.start, PUBLISHED_PORTS.end - 1);
    format!(
        r#"table inet allot {{
            set nodes_ip {{ type ipv4_addr; }}
            set nodes_ip6 {{ type ipv6_addr; }}
            set peers_ip {{ type ipv4_addr; }}
            set peers_ip6 {{ type ipv6_addr; }}
            chain input {{
                type filter hook input priority filter; policy drop;
                iifname {{ "lo", "{gang}" }} accept
                ct state established,related accept
                icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert, nd-router-advert }} accept
                ip saddr @peers_ip accept
                ip6 saddr @peers_ip6 accept
                {published}
            }}
            chain refuse {{
                meta l4proto tcp reject with tcp reset
                reject
            }}
            chain to_node {{
                tcp dport {{ {fixed}, {chosen} }} accept
                goto refuse
            }}
            chain output {{
                type filter hook output priority filter;
                oifname {{ "lo", "{gang}" }} accept
                ct state established,related accept
                meta l4proto ipv6-icmp accept
                meta l4proto {{ tcp, udp }} th dport 53 accept
                udp dport {vxlan} goto refuse
                {opened}
                ip daddr @nodes_ip goto to_node
                ip6 daddr @nodes_ip6 goto to_node
                ip daddr 169.254.0.0/16 goto refuse
                ip6 daddr fe80::/10 goto refuse
            }}
        }}
        "#
    )
}

/// Returns the input rules for the pod's published ports. A port that is not public is reached by
/// way of the node's loopback address, so its connections come from the node.
fn published_port_rules(launch: &Launch, local: &BTreeSet<IpAddr>) -> String {
    let (public, private): (Vec<_>, Vec<_>) =
        launch.spec().ports.into_iter().partition(|port| port.is_public());
    let mut rules = String::new();
    if let Some(ports) = set_of(public.iter().map(|port| port.container)) {
        rules += &format!("tcp dport {ports} accept\n");
    }
    if let Some(ports) = set_of(private.iter().map(|port| port.container))
        && let Some(sources) = set_of(local.iter().filter(|address| address.is_ipv4()))
    {
        rules += &format!("ip saddr {sources} tcp dport {ports} accept\n");
    }
    rules
}

/// Returns the output rules for the services that the operator lets pods reach.
fn opening_rules(openings: &[Opening]) -> String {
    let mut rules = String::new();
    for opening in openings {
        match opening {
            Opening::Port(port) => {
                rules += &format!("ip daddr @nodes_ip tcp dport {port} accept\n");
                rules += &format!("ip6 daddr @nodes_ip6 tcp dport {port} accept\n");
            }
            Opening::Address(address) => {
                let ip = address.ip();
                let family = family_of(&ip);
                rules += &format!("{family} daddr {ip} tcp dport {} accept\n", address.port());
            }
        }
    }
    rules
}

/// Returns the commands that add addresses to the IPv4 and IPv6 sets with this name.
fn add_to(sets: &str, addresses: &BTreeSet<IpAddr>) -> String {
    let command = |family: &str| {
        let elements = set_of(addresses.iter().filter(|address| family_of(address) == family))?;
        Some(format!("add element inet allot {sets}_{family} {elements}\n"))
    };
    ["ip", "ip6"].into_iter().filter_map(command).collect()
}
