//! The nodes on which evictions might help a waiting workload.
//!
//! Choosing the victims on a node is costly. Counting the slots that the node would have if all of
//! its evictable work were gone is cheap. A search that would otherwise choose victims on every
//! node counts first, and then keeps to the nodes and the topology domains that have enough slots.
//!
//! A *slot* is capacity for one pod of the waiting workload. Slots are counted separately for each
//! *role*, which is a kind of pod in the workload, such as its master or its workers.

use std::collections::{BTreeMap, BTreeSet};

use allot_domain::NodeId;

use super::Preemptor;
use crate::index::{Horizon, Host, Resident};

pub struct Prospects<'a> {
    roles: Vec<RoleSlots<'a>>,
    /// The nodes that have both a slot for some role and something to evict.
    pub nodes: BTreeSet<NodeId>,
}

struct RoleSlots<'a> {
    pod_count: usize,
    slots: Vec<(&'a Host, usize)>,
}

impl<'a> Preemptor<'a> {
    /// `with_victims` are the nodes on which something might be evicted. Returns `None` if some
    /// role has too few slots in the whole pool.
    pub(super) fn prospects(
        &self,
        with_victims: &BTreeSet<NodeId>,
        is_evictable: impl Fn(&Resident) -> bool,
    ) -> Option<Prospects<'a>> {
        let placer = self.placer;
        let mut prospects = Prospects { roles: Vec::new(), nodes: BTreeSet::new() };
        for role in placer.roles() {
            let mut slots = Vec::new();
            for host in placer.pool.hosts_of(with_victims.iter().copied()) {
                slots.push((host, placer.slots_after_evicting(host, role.needs, &is_evictable)));
            }
            let has_evictable = |host: &Host| host.residents.iter().any(&is_evictable);
            let promising = slots.iter().filter(|(host, count)| *count > 0 && has_evictable(host));
            prospects.nodes.extend(promising.map(|(host, _)| host.id()));

            let others = placer.indexed_nodes(role.needs).filter(|id| !with_victims.contains(id));
            for host in placer.pool.hosts_of(others) {
                slots.push((host, placer.slots(host, role.needs, Horizon::Later)));
            }
            self.effort.add_slot_counts(slots.len());
            slots.retain(|(_, count)| *count > 0);
            if slots.iter().map(|(_, count)| count).sum::<usize>() < role.count {
                return None;
            }
            prospects.roles.push(RoleSlots { pod_count: role.count, slots });
        }
        Some(prospects)
    }
}

impl Prospects<'_> {
    /// Returns the numbers of the domains at this depth that have enough slots for every role.
    pub fn domains_at(&self, depth: usize) -> BTreeSet<u32> {
        let for_each_role = self.roles.iter().map(|role| role.domains_at(depth));
        for_each_role.reduce(|a, b| &a & &b).unwrap_or_default()
    }
}

impl RoleSlots<'_> {
    fn domains_at(&self, depth: usize) -> BTreeSet<u32> {
        let mut totals: BTreeMap<u32, usize> = BTreeMap::new();
        for (host, count) in self.slots.iter().filter(|(host, _)| host.is_labelled_at(depth)) {
            *totals.entry(host.domain_at(depth)).or_default() += count;
        }
        totals.retain(|_, total| *total >= self.pod_count);
        totals.into_keys().collect()
    }
}
