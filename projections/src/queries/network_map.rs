//! Telling agents the addresses that their pods' firewalls go by.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use allot_bus_schemas::{Answer, GetNetworkMap, NetworkMap, ProjectAddresses, Refusal};
use allot_domain::{ClusterId, ProjectId, State, access::Sender};
use prost::Message;
use sha2::{Digest, Sha256};

use super::as_of;

/// Every node that has a pod with further networks asks each second, and they share one look at all the pods.
const FRESH_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct NetworkMaps(Mutex<Option<(Instant, Arc<Addresses>)>>);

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
                let of_pod = pod.status.iter().flat_map(|status| &status.addresses);
                addresses
                    .of_projects
                    .entry(workload.project())
                    .or_default()
                    .extend(of_pod.cloned());
            }
        }
        addresses
    }
}

impl NetworkMaps {
    fn addresses(&self, state: &State) -> Arc<Addresses> {
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        cached.take_if(|(collected_at, _)| collected_at.elapsed() >= FRESH_FOR);
        cached
            .get_or_insert_with(|| (Instant::now(), Arc::new(Addresses::collect(state))))
            .1
            .clone()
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
            addresses: addresses.of_projects.get(&project).into_iter().flatten().cloned().collect(),
        };
        let mut map = NetworkMap {
            digest: String::new(),
            node_addresses: addresses
                .of_nodes
                .get(&node.cluster)
                .into_iter()
                .flatten()
                .cloned()
                .collect(),
            projects: projects.into_iter().map(of_project).collect(),
        };
        map.digest = hex::encode(Sha256::digest(map.encode_to_vec()));
        let network_map = if map.digest == question.known_digest { None } else { Some(map) };
        Ok(Answer { network_map, ..as_of(&state.head) })
    }
}
