//! Tells agents the addresses of nodes and pods, which they need for their pods' firewalls.
//!
//! An agent sends the digest of the map that it has, and gets a new map only if it differs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use allot_bus_schemas::{Answer, GetNetworkMap, NetworkMap, ProjectAddresses, Refusal};
use allot_domain::{ClusterId, ProjectId, State, access::Sender};
use prost::Message;
use sha2::{Digest, Sha256};

use super::as_of;
use crate::lock;

/// How long the collected addresses are reused. Collecting them visits every pod in the state, and
/// each node that has a pod on an additional network asks for the map once a second.
const CACHE_LIFETIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct NetworkMaps(Mutex<Option<Cached>>);

struct Cached {
    collected_at: Instant,
    addresses: Arc<Addresses>,
}

#[derive(Default)]
struct Addresses {
    of_nodes: BTreeMap<ClusterId, BTreeSet<String>>,
    of_projects: BTreeMap<ProjectId, BTreeSet<String>>,
}

impl Addresses {
    fn collect(state: &State) -> Self {
        let mut addresses = Self::default();
        for node in state.nodes.values() {
            let of_node = node.inventory.other_addresses.iter().chain([&node.inventory.address]);
            addresses.of_nodes.entry(node.cluster).or_default().extend(of_node.cloned());
            for (workload, pod) in state.pods_on(node) {
                if let Some(status) = &pod.status {
                    let of_project = addresses.of_projects.entry(workload.project()).or_default();
                    of_project.extend(status.addresses.iter().cloned());
                }
            }
        }
        addresses
    }
}

impl NetworkMaps {
    fn addresses(&self, state: &State) -> Arc<Addresses> {
        let mut cache = lock(&self.0);
        if let Some(cached) = &*cache
            && cached.collected_at.elapsed() < CACHE_LIFETIME
        {
            return cached.addresses.clone();
        }
        let collected_at = Instant::now();
        let addresses = Arc::new(Addresses::collect(state));
        *cache = Some(Cached { collected_at, addresses: addresses.clone() });
        addresses
    }

    pub(super) fn answer(
        &self,
        state: &State,
        sender: &Sender,
        question: &GetNetworkMap,
    ) -> Result<Answer, Refusal> {
        let node = sender.node().and_then(|id| state.nodes.get(&id));
        let node = node.ok_or_else(|| Refusal::not_found("this node is no longer enrolled"))?;
        let addresses = self.addresses(state);
        let attached = state
            .pods_on(node)
            .filter(|(workload, pod)| !workload.shape().pod(pod.index).networks.is_empty());
        let projects: BTreeSet<_> = attached.map(|(workload, _)| workload.project()).collect();
        let of_project = |project: ProjectId| ProjectAddresses {
            project: state.project_name(project).to_owned(),
            addresses: to_list(addresses.of_projects.get(&project)),
        };
        let mut map = NetworkMap {
            digest: String::new(),
            node_addresses: to_list(addresses.of_nodes.get(&node.cluster)),
            projects: projects.into_iter().map(of_project).collect(),
        };
        map.digest = hex::encode(Sha256::digest(map.encode_to_vec()));
        let network_map = if map.digest == question.known_digest { None } else { Some(map) };
        Ok(Answer { network_map, ..as_of(&state.head) })
    }
}

fn to_list(addresses: Option<&BTreeSet<String>>) -> Vec<String> {
    addresses.map_or_else(Vec::new, |addresses| addresses.iter().cloned().collect())
}
