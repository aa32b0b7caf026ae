//! Sending a restarted workload's pods back to the nodes that have their files, so that nothing has to be copied.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, PodPlacement};
use allot_domain::NodeId;

use super::{Draft, Placer};
use crate::index::Horizon;

impl Placer<'_> {
    /// A placement that puts as many pods as fit on the nodes that `previous` has for them.
    ///
    /// `best` is what the pool's strategy chose. `None` if no pod can go back, or if going back would spread a gang
    /// further apart than that, break a cap, or use a node that the pod should avoid.
    pub fn return_to(
        &self,
        previous: &BTreeMap<u32, NodeId>,
        best: &Placement,
    ) -> Option<Placement> {
        if previous.is_empty() {
            return None;
        }
        let mut draft = Draft::new(Horizon::Now);
        let mut placed = Vec::new();
        let mut others = Vec::new();
        for index in self.shape.minimum() {
            let host = previous.get(&index).and_then(|node| self.pool.hosts.get(node));
            let is_suitable = |host: &&_| {
                self.score(&draft, host, self.shape.pod(index))
                    .is_some_and(|score| score.drawbacks == 0)
            };
            match host.filter(is_suitable).and_then(|host| self.put(&mut draft, host, index)) {
                Some(pod) => placed.push(pod),
                None => others.push(index),
            }
        }
        if placed.is_empty() {
            return None;
        }
        if !others.is_empty() {
            let charged = self.charge(&placed);
            let mut domains = self.domains_around(nodes_of(&placed));
            let rest = domains.find_map(|domain| {
                self.place_within_caps(&mut draft, &others, domain.as_deref(), charged)
            });
            drop(domains);
            placed.extend(rest?);
            placed.sort_by_key(|pod| pod.index);
        }
        let is_as_close =
            self.shared_path(nodes_of(&placed)).1 >= self.shared_path(nodes_of(&best.pods)).1;
        let is_capped = self
            .pool
            .capped(self.project, &self.charge(&placed), self.shape.0.preemptible, false)
            .is_some();
        if is_as_close && !is_capped { Some(self.placement(placed, [].into_iter())) } else { None }
    }
}

fn nodes_of(pods: &[PodPlacement]) -> impl Iterator<Item = NodeId> {
    pods.iter().map(|pod| NodeId(pod.node_id))
}
