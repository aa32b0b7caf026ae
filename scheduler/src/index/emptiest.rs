//! A pool's nodes in order of how much they have free, within each domain of its topology.

use std::{cmp::Reverse, collections::BTreeMap};

use allot_domain::NodeId;

use super::{Horizon, Pool};

pub struct EmptiestDomain {
    /// The nodes with the most GPU free come first, and then those with the most CPU free.
    pub nodes: Vec<NodeId>,
    /// What those nodes have free together, in millionths of a GPU.
    pub free_gpu: u64,
}

/// Returns the domains at this depth, the one with the most GPU free first.
pub(super) fn emptiest_domains(pool: &Pool, depth: usize) -> Vec<EmptiestDomain> {
    let mut members: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    for host in pool.hosts.values().filter(|host| host.is_labelled_at(depth)) {
        let free = host.free(Horizon::Later);
        let emptiness = Reverse((host.free_gpu(free), free.cpu_millicores));
        members.entry(host.domain_at(depth)).or_default().push((emptiness, host.id()));
    }

    let mut domains = Vec::new();
    for mut nodes in members.into_values() {
        nodes.sort_unstable();
        domains.push(EmptiestDomain {
            free_gpu: nodes.iter().map(|(Reverse((free_gpu, _)), _)| free_gpu).sum(),
            nodes: nodes.into_iter().map(|(_, id)| id).collect(),
        });
    }
    domains.sort_by_key(|domain| Reverse(domain.free_gpu));
    domains
}
