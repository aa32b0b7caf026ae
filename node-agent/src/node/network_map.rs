//! Keeps the pods' firewalls up to date with the addresses of the cluster's nodes, and of the other
//! pods in their projects.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use allot_bus_schemas::{GetNetworkMap, NetworkMap, question};
use allot_client::Client;
use tokio::time::{Instant, sleep};

use super::{Node, Run};
use crate::{agent::persist, lock, machine::fabric, pods::firewall};

/// How often the map is fetched while some pod is on an additional network. That pod's first
/// packets to a new peer are dropped for about this long, and TCP sends them again. Pods that start
/// within one interval share one answer.
const PEERS_INTERVAL: Duration = Duration::from_secs(1);

/// How often the map is fetched otherwise. A node that has just joined can stay unblocked in
/// running pods' firewalls for this long. The value equals the interval at which a node surveys its
/// own addresses.
const NODES_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct CachedMap {
    map: Arc<NetworkMap>,
    requested_at: Option<Instant>,
}

#[derive(Default, PartialEq)]
pub struct FirewallAddresses {
    nodes: BTreeSet<IpAddr>,
    peers: BTreeSet<IpAddr>,
}

fn parse_addresses(addresses: &[String]) -> impl Iterator<Item = IpAddr> {
    addresses.iter().filter_map(|address| address.parse().ok())
}

impl Node {
    pub(super) fn known_node_addresses(&self) -> Vec<String> {
        lock(&self.network_map).map.node_addresses.clone()
    }

    fn is_map_older_than(&self, age: Duration) -> bool {
        lock(&self.network_map).requested_at.is_none_or(|time| time.elapsed() >= age)
    }

    /// Fetches the map unless the cached one is fresh. This waits out an outage of the cluster.
    pub(super) async fn refresh_network_map(&self, client: &Client) -> anyhow::Result<()> {
        if !firewall::is_available() || !self.is_map_older_than(PEERS_INTERVAL) {
            return Ok(());
        }
        let requested_at = Instant::now();
        let question = GetNetworkMap { known_digest: lock(&self.network_map).map.digest.clone() };
        let answer =
            persist(|| client.ask_all(question::Kind::NetworkMap(question.clone()))).await?;
        let mut cached = lock(&self.network_map);
        cached.requested_at = Some(requested_at);
        // The answer has no map if the digest is still current.
        if let Some(map) = answer.network_map {
            cached.map = Arc::new(map);
        }
        Ok(())
    }

    /// Runs for as long as the agent does.
    pub(super) async fn keep_firewalls_current(&self, client: &Client) {
        let has_own_firewall =
            |run: &Run| run.launch.firewall.is_some() && !run.launch.is_on_node_network();
        loop {
            sleep(PEERS_INTERVAL).await;
            let runs: Vec<_> =
                lock(&self.runs).values().filter(|run| has_own_firewall(run)).cloned().collect();
            let has_peers = runs.iter().any(|run| !run.launch.attachments.is_empty());
            let is_due = has_peers || self.is_map_older_than(NODES_INTERVAL);
            if runs.is_empty() || !is_due {
                continue;
            }
            if let Err(error) = self.refresh_network_map(client).await {
                tracing::warn!("cannot learn the addresses for the pods' firewalls: {error:#}");
                continue;
            }
            let map = lock(&self.network_map).map.clone();
            for run in runs {
                if let Err(error) = run.update_firewall(&map).await {
                    let pod = run.launch.pod_name();
                    tracing::warn!("cannot update the firewall of {pod}: {error:#}");
                }
            }
        }
    }
}

impl Run {
    async fn update_firewall(&self, map: &NetworkMap) -> anyhow::Result<()> {
        let mut wanted = FirewallAddresses::default();
        wanted.nodes.extend(parse_addresses(&map.node_addresses));
        wanted.nodes.extend(fabric::local_addresses().map(|(_interface, address)| address));
        if !self.launch.attachments.is_empty() {
            for entry in &map.projects {
                if entry.project == self.launch.assignment.project {
                    wanted.peers.extend(parse_addresses(&entry.addresses));
                }
            }
        }
        if *lock(&self.firewall) != wanted && self.folder.state().has_firewall {
            firewall::inside::update(&self.launch, &wanted.nodes, &wanted.peers).await?;
            *lock(&self.firewall) = wanted;
        }
        Ok(())
    }
}
