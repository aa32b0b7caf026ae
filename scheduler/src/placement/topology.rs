//! Keeping a gang close together in the network.
//!
//! A pool's topology is a list of node labels, the widest first, such as block and then rack. A
//! *domain* at depth `d` is a set of nodes that agree on the first `d` of those labels, so depth 0
//! is the whole pool.
//!
//! The search counts how many pods of the gang's main batch (the identical pods that are placed
//! first) each node could take. It starts at the deepest level, or at the one that the workload
//! prefers, and tries the domains that have enough such slots, the tightest first. If none works,
//! it goes up a level, but never above the level that the workload requires. Inside a domain the
//! pods use as few subdomains as they can.

use std::{cmp::Reverse, collections::BTreeSet, ops::RangeInclusive};

use allot_bus_schemas::{PodNeeds, PodPlacement};
use allot_domain::{NodeId, workloads::is_fraction};

use super::{Batch, Overlay, Placer, nodes_of};
use crate::index::Host;

/// A node, with the number of pods of the main batch that it could take.
#[derive(Clone, Copy)]
struct HostSlots<'a> {
    host: &'a Host,
    slots: usize,
}

/// The nodes of one domain that have slots.
struct Domain<'a, 'm> {
    members: &'m [HostSlots<'a>],
    /// The sum of its members' slots.
    slots: usize,
}

impl<'a, 'm> Domain<'a, 'm> {
    /// Splits nodes into their domains at this depth, in the order of their labels. The nodes must
    /// be sorted by their deepest domain.
    fn split(members: &'m [HostSlots<'a>], depth: usize) -> Vec<Self> {
        let domains = members.chunk_by(|a, b| a.host.domain_at(depth) == b.host.domain_at(depth));
        let slots_of = |members: &[HostSlots<'_>]| members.iter().map(|member| member.slots).sum();
        domains.map(|members| Self { members, slots: slots_of(members) }).collect()
    }

    /// Returns one of its nodes, which has the labels that they all share.
    fn any_host(&self) -> &'a Host {
        self.members[0].host
    }

    fn hosts(&self) -> Vec<&'a Host> {
        self.members.iter().map(|member| member.host).collect()
    }
}

impl<'a> Placer<'a> {
    /// Returns the depth at which the whole gang must be in one domain, or `None` if it requires a
    /// level that the pool does not have.
    pub fn required_depth(&self) -> Option<usize> {
        match self.shape.0.required_level.as_str() {
            "" => Some(0),
            level => self.depth_of(level),
        }
    }

    fn depth_of(&self, level: &str) -> Option<usize> {
        let index = self.pool.rules.levels.iter().position(|name| name == level)?;
        Some(index + 1)
    }

    /// Returns the depths from the required one down to the one where the search starts.
    pub fn depths(&self) -> Option<RangeInclusive<usize>> {
        let required = self.required_depth()?;
        let deepest = self.pool.rules.levels.len();
        let preferred = self.depth_of(&self.shape.0.preferred_level).unwrap_or(deepest);
        Some(required..=preferred.max(required))
    }

    /// Returns the domains in which more pods may join those on `nodes`, the deepest first. `None`
    /// stands for the whole pool.
    pub fn domains_around(
        &self,
        nodes: impl Iterator<Item = NodeId>,
    ) -> impl Iterator<Item = Option<Vec<&'a Host>>> {
        let pool = self.pool;
        let path = self.shared_path(nodes);
        // If the pool lacks the required level, the range is empty.
        let required = self.required_depth().unwrap_or(usize::MAX);
        (required..=path.len()).rev().map(move |depth| {
            if depth == 0 {
                return None;
            }
            let is_inside = |host: &&Host| host.topology_path[..depth] == path[..depth];
            Some(pool.hosts.values().filter(is_inside).collect())
        })
    }

    /// Returns the name of the deepest level at which all of these nodes are in one domain.
    pub(super) fn shared_level(&self, nodes: impl Iterator<Item = NodeId>) -> Option<String> {
        let levels = &self.pool.rules.levels;
        if levels.is_empty() {
            return None;
        }
        let depth = self.shared_path(nodes).len();
        levels.get(depth.checked_sub(1)?).cloned()
    }

    /// Returns the labels of the deepest domain that holds all of these nodes. The number of labels
    /// is that domain's depth.
    pub(super) fn shared_path(&self, nodes: impl Iterator<Item = NodeId>) -> &'a [Option<String>] {
        let mut hosts = nodes.filter_map(|id| self.pool.hosts.get(&id));
        let Some(first) = hosts.next() else { return &[] };
        let mut shared = first.topology_path.as_slice();
        for host in hosts {
            let agreed = shared.iter().zip(&host.topology_path).take_while(|(a, b)| a == b).count();
            shared = &shared[..agreed];
        }
        // Agreeing that a label is missing does not make a domain.
        while let [rest @ .., None] = shared {
            shared = rest;
        }
        shared
    }

    /// Places a gang in one domain, `among` the given nodes or anywhere in the pool. The domain is
    /// chosen for the first batch, and the other batches must fit there too.
    pub(super) fn place_by_topology(
        &self,
        overlay: &mut Overlay,
        batches: &[Batch<'a>],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        let (main, others) = batches.split_first()?;
        let hosts = match among {
            Some(hosts) => hosts.to_vec(),
            None => self.hosts_that_might_fit(overlay, main.needs),
        };
        let mut members: Vec<_> = hosts
            .into_iter()
            .map(|host| HostSlots { host, slots: self.count_slots(overlay, host, main) })
            .filter(|member| member.slots > 0)
            .collect();
        let deepest = self.pool.rules.levels.len();
        members.sort_by_cached_key(|member| member.host.domain_at(deepest));

        for depth in self.depths()?.rev() {
            let mut domains = Domain::split(&members, depth);
            domains.retain(|domain| {
                domain.any_host().is_labelled_at(depth) && domain.slots >= main.pods.len()
            });
            domains.sort_by_key(|domain| domain.slots);
            for domain in domains {
                let mut placed = Vec::new();
                self.place_in_domain(overlay, main.needs, &main.pods, &domain, depth, &mut placed);
                if placed.len() < main.pods.len() {
                    self.unplace(overlay, &placed);
                } else if others.is_empty() {
                    return Some(placed);
                } else {
                    let hosts = self.hosts_beside(domain.any_host(), depth, among);
                    if let Some(gang) = self.place_nearby(overlay, others, &hosts, placed) {
                        return Some(gang);
                    }
                }
            }
        }
        None
    }

    /// Returns the nodes in the same domain as `host`, `among` the given ones or in the whole pool.
    fn hosts_beside(&self, host: &Host, depth: usize, among: Option<&[&'a Host]>) -> Vec<&'a Host> {
        let number = host.domain_at(depth);
        match among {
            Some(hosts) => {
                hosts.iter().copied().filter(|other| other.domain_at(depth) == number).collect()
            }
            None => self.pool.hosts_in_domain(depth, number),
        }
    }

    /// Spreads equal pods over as few subdomains as will hold them, and adds them to `placed`.
    fn place_in_domain(
        &self,
        overlay: &mut Overlay,
        needs: &PodNeeds,
        mut pods: &[u32],
        domain: &Domain<'a, '_>,
        depth: usize,
        placed: &mut Vec<PodPlacement>,
    ) {
        if depth == self.pool.rules.levels.len() {
            placed.extend(self.place_greedily(overlay, needs, pods, Some(&domain.hosts())));
            return;
        }
        let mut subdomains = Domain::split(domain.members, depth + 1);
        subdomains.sort_by_key(|subdomain| Reverse(subdomain.slots));
        while !pods.is_empty() && !subdomains.is_empty() {
            // Take the tightest subdomain that holds all remaining pods, or else the largest.
            let tightest = (0..subdomains.len())
                .filter(|&i| subdomains[i].slots >= pods.len())
                .min_by_key(|&i| subdomains[i].slots);
            let subdomain = subdomains.remove(tightest.unwrap_or(0));
            let (here, remaining) = pods.split_at(subdomain.slots.min(pods.len()));
            self.place_in_domain(overlay, needs, here, &subdomain, depth + 1, placed);
            pods = remaining;
        }
    }

    /// Adds the gang's other batches to `placed`: in the deepest domains that it already uses if
    /// they fit there, and otherwise on any of `hosts`. If that fails too, all pods are taken
    /// out of the overlay.
    fn place_nearby(
        &self,
        overlay: &mut Overlay,
        batches: &[Batch<'a>],
        hosts: &[&'a Host],
        mut placed: Vec<PodPlacement>,
    ) -> Option<Vec<PodPlacement>> {
        let used_hosts = nodes_of(&placed).filter_map(|id| self.pool.hosts.get(&id));
        let used_paths: BTreeSet<_> = used_hosts.map(|host| &host.topology_path).collect();
        let nearby: Vec<_> =
            hosts.iter().copied().filter(|host| used_paths.contains(&host.topology_path)).collect();
        if let Some(others) = self.place_all_greedily(overlay, batches, Some(&nearby), Vec::new()) {
            placed.extend(others);
            return Some(placed);
        }
        self.place_all_greedily(overlay, batches, Some(hosts), placed)
    }

    /// Counts how many pods like those of the batch the node could take.
    fn count_slots(&self, overlay: &Overlay, host: &Host, batch: &Batch<'_>) -> usize {
        let pod = batch.needs;
        // Counting beyond the size of the gang tells a tight domain from a loose one. The count
        // still needs a bound, because a pod may ask for nothing.
        let max_slots = batch.pods.len().max(host.devices.len());
        let estimate = self.slots_in(host, overlay.free(host), pod, overlay.horizon).min(max_slots);
        if estimate == 0 || pod.gpu_devices <= 1 || !is_fraction(pod) {
            return estimate;
        }

        // How many fractions of several GPUs fit depends on which GPUs each of them gets.
        let mut free = overlay.free(host).clone();
        let mut slots = 0;
        while slots < max_slots && self.fits(host, &free, pod) {
            let gpus = self.choose_gpus(host, &free, pod);
            let numbers: Vec<_> = gpus.iter().map(|gpu| host.devices[*gpu].number).collect();
            host.allocate(&mut free, pod, &numbers);
            slots += 1;
        }
        slots
    }
}
