//! The domains of a pool's topology, such as its blocks and its racks.
//!
//! Domains are numbered within their depth, in the order of their labels. Placement can then group
//! nodes by those numbers, without comparing labels.

use std::collections::BTreeMap;

use allot_domain::NodeId;

use super::Host;

#[derive(Clone, Default)]
pub struct Domains {
    /// The nodes of each domain, for each depth from 1.
    members: Vec<Vec<Vec<NodeId>>>,
}

impl Domains {
    /// Finds the domains, and tells each host which of them it is in.
    pub(super) fn assign(hosts: &mut BTreeMap<NodeId, Host>, level_count: usize) -> Self {
        let mut sorted: Vec<&mut Host> = hosts.values_mut().collect();
        for host in &mut sorted {
            host.domain_numbers.clear();
        }
        sorted.sort_by(|a, b| a.topology_path.cmp(&b.topology_path));

        let mut members = Vec::new();
        for depth in 1..=level_count {
            let mut domains = Vec::new();
            let are_together =
                |a: &&mut Host, b: &&mut Host| a.topology_path[..depth] == b.topology_path[..depth];
            for domain in sorted.chunk_by_mut(are_together) {
                let mut nodes = Vec::new();
                for host in domain {
                    host.domain_numbers.push(domains.len() as u32);
                    nodes.push(host.id());
                }
                nodes.sort_unstable();
                domains.push(nodes);
            }
            members.push(domains);
        }
        Self { members }
    }

    /// Returns the nodes of one domain, in the order of their ids. The depth must be at least 1.
    pub fn members(&self, depth: usize, number: u32) -> &[NodeId] {
        &self.members[depth - 1][number as usize]
    }
}
