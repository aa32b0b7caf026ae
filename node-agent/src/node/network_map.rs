//! Keeping pods' firewalls current with the addresses of the cluster's nodes, and of their projects' other pods.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use allot_bus_schemas::{GetNetworkMap, NetworkMap, question};
use allot_client::Client;
use tokio::time::{Instant, sleep};

use super::{Node, Run};
use crate::{agent::persist, lock, machine::fabric, pods::firewall};

/// A pod's first connections to a new peer on a further network are dropped for about this long, and TCP sends them again.
/// Pods that start within it share one answer.
const PEERS_EVERY: Duration = Duration::from_secs(1);

/// A node that has just joined is open to running pods for this long. It is as often as a node surveys its own addresses.
const NODES_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct KnownMap {
    map: Arc<NetworkMap>,
    asked_at: Option<Instant>,
}

/// What an agent has last put into a pod's firewall.
#[derive(Default, PartialEq)]
pub struct Loaded {
    nodes: BTreeSet<IpAddr>,
    peers: BTreeSet<IpAddr>,
}

fn parse(addresses: &[String]) -> impl Iterator<Item = IpAddr> {
    addresses.iter().filter_map(|address| address.parse().ok())
}

impl Node {
    pub(super) fn known_node_addresses(&self) -> Vec<String> {
        lock(&self.network_map).map.node_addresses.clone()
    }

    fn is_map_older_than(&self, age: Duration) -> bool {
        lock(&self.network_map).asked_at.is_none_or(|asked_at| asked_at.elapsed() >= age)
    }

    /// Waits out an outage of the cluster.
    pub(super) async fn refresh_network_map(&self, client: &Client) -> anyhow::Result<()> {
        if !firewall::is_available() || !self.is_map_older_than(PEERS_EVERY) {
            return Ok(());
        }
        let asked_at = Instant::now();
        let question = GetNetworkMap { known_digest: lock(&self.network_map).map.digest.clone() };
        let answer =
            persist(|| client.ask_all(question::Kind::NetworkMap(question.clone()))).await?;
        let mut known = lock(&self.network_map);
        known.asked_at = Some(asked_at);
        if let Some(map) = answer.network_map {
            known.map = Arc::new(map);
        }
        Ok(())
    }

    /// Never returns.
    pub(super) async fn keep_firewalls_current(&self, client: &Client) {
        loop {
            sleep(PEERS_EVERY).await;
            let has_firewall =
                |run: &Run| run.launch.firewall.is_some() && !run.launch.is_on_node_network();
            let runs: Vec<_> =
                lock(&self.runs).values().filter(|run| has_firewall(run)).cloned().collect();
            let has_peers = runs.iter().any(|run| !run.launch.attachments.is_empty());
            if runs.is_empty() || !(has_peers || self.is_map_older_than(NODES_EVERY)) {
                continue;
            }
            if let Err(error) = self.refresh_network_map(client).await {
                tracing::warn!("cannot learn the addresses for the pods' firewalls: {error:#}");
                continue;
            }
            let map = lock(&self.network_map).map.clone();
            for run in runs {
                if let Err(error) = run.update_firewall(&map).await {
                    tracing::warn!(
                        "cannot update the firewall of {}: {error:#}",
                        run.launch.pod_name()
                    );
                }
            }
        }
    }
}

impl Run {
    async fn update_firewall(&self, map: &NetworkMap) -> anyhow::Result<()> {
        let local = fabric::local_addresses().map(|(_, address)| address);
        let mut wanted = Loaded {
            nodes: parse(&map.node_addresses).chain(local).collect(),
            peers: BTreeSet::new(),
        };
        if !self.launch.attachments.is_empty() {
            let of_project =
                map.projects.iter().filter(|entry| entry.project == self.launch.assignment.project);
            wanted.peers.extend(of_project.flat_map(|entry| parse(&entry.addresses)));
        }
        if *lock(&self.firewall) != wanted && self.folder.state().has_firewall {
            firewall::inside::update(&self.launch, &wanted.nodes, &wanted.peers).await?;
            *lock(&self.firewall) = wanted;
        }
        Ok(())
    }
}
