//! The nodes that have one project's preemptible work, by how much preempting it would free.

use std::collections::{BTreeMap, BTreeSet};

use allot_domain::{NodeId, ProjectId};

use super::{Horizon, Host, Update};

#[derive(Clone, Default)]
pub struct VictimNodes {
    /// For each priority, the nodes on which the project has work of that priority. Each node is
    /// paired with the amount of GPU that it would have free if the project's work of that priority
    /// and below were evicted.
    by_priority: BTreeMap<u32, BTreeSet<(u64, NodeId)>>,
}

impl VictimNodes {
    /// Adds or removes a node on which the project has work of this priority. The node must be
    /// removed as it was when it was added.
    pub(super) fn update(
        &mut self,
        update: Update,
        host: &Host,
        project: ProjectId,
        priority: u32,
    ) {
        let mut free = host.free(Horizon::Later).clone();
        for resident in &host.residents {
            if resident.project == project && resident.priority <= priority {
                free.add(&resident.occupies);
            }
        }
        let nodes = self.by_priority.entry(priority).or_default();
        update.apply_to_set(nodes, (host.free_gpu(&free), host.id()));
    }

    /// Returns the nodes that would have this much GPU free without the project's work of less than
    /// this priority. A node can appear several times.
    pub fn that_would_free(&self, gpu: u64, below_priority: u32) -> impl Iterator<Item = NodeId> {
        let lower = self.by_priority.range(..below_priority);
        lower.flat_map(move |(_, nodes)| nodes.range((gpu, NodeId(0))..)).map(|(_, node)| *node)
    }
}
