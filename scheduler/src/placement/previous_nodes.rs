//! Sending a restarted workload's pods back to the nodes that have their files, so that nothing has
//! to be copied.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, PodPlacement};
use allot_domain::NodeId;

use super::{Overlay, Placer, nodes_of};
use crate::index::Horizon;

impl Placer<'_> {
    /// Returns a placement that puts as many pods as fit on their `previous_nodes`, and the other
    /// pods near them. `preferred` is the placement that the pool's strategy chose.
    ///
    /// Returns `None` if no pod can go back, or if going back would exceed a quota or a limit, or
    /// spread a gang further apart than `preferred` does.
    pub fn place_on_previous_nodes(
        &self,
        previous_nodes: &BTreeMap<u32, NodeId>,
        preferred: &Placement,
    ) -> Option<Placement> {
        if previous_nodes.is_empty() {
            return None;
        }
        let mut overlay = Overlay::new(Horizon::Now);
        let mut placed = Vec::new();
        let mut other_pods = Vec::new();
        for index in self.shape.minimum() {
            let node = previous_nodes.get(&index);
            match node.and_then(|node| self.place_without_penalty(&mut overlay, *node, index)) {
                Some(pod) => placed.push(pod),
                None => other_pods.push(index),
            }
        }
        if placed.is_empty() {
            return None;
        }

        if !other_pods.is_empty() {
            let charged = self.charge(&placed);
            let others = self.domains_around(nodes_of(&placed)).find_map(|domain| {
                self.place_within_caps(&mut overlay, &other_pods, domain.as_deref(), charged)
            })?;
            placed.extend(others);
            placed.sort_by_key(|pod| pod.index);
        }

        let is_further_apart = self.shared_path(nodes_of(&placed)).len()
            < self.shared_path(nodes_of(&preferred.pods)).len();
        if is_further_apart || self.cap_violation(&self.charge(&placed)).is_some() {
            return None;
        }
        Some(self.placement(placed))
    }

    /// Puts a pod on a node, unless it does not fit or would break a soft rule there, such as
    /// avoiding reserved nodes.
    fn place_without_penalty(
        &self,
        overlay: &mut Overlay,
        node: NodeId,
        index: u32,
    ) -> Option<PodPlacement> {
        let host = self.pool.hosts.get(&node)?;
        if self.score(overlay, host, self.shape.pod(index))?.penalty > 0 {
            return None;
        }
        self.place_on(overlay, host, index)
    }
}
