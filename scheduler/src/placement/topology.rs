//! Keeping a gang close together in the network.
//!
//! A domain is the nodes that agree on the topology's labels down to some depth. Depth 0 is the whole pool.

use std::{cmp::Reverse, collections::BTreeMap, ops::RangeInclusive};

use allot_bus_schemas::{PodNeeds, PodPlacement};
use allot_domain::NodeId;

use super::{Batch, Draft, Placer};
use crate::index::Host;

/// Nodes, each with the number of the gang's main pods that it has room for.
type Slots<'a> = Vec<(&'a Host, usize)>;

impl<'a> Placer<'a> {
    /// The depth that the whole gang must share a domain at. `None` if the pool has no such level.
    pub fn required_depth(&self) -> Option<usize> {
        match self.shape.0.required_level.as_str() {
            "" => Some(0),
            level => self.depth_of(level),
        }
    }

    fn depth_of(&self, level: &str) -> Option<usize> {
        self.pool.rules.levels.iter().position(|own| own == level).map(|place| place + 1)
    }

    /// From the depth that is required to the one where the search for a place starts.
    pub fn depths(&self) -> Option<RangeInclusive<usize>> {
        let required = self.required_depth()?;
        Some(
            required
                ..=self
                    .depth_of(&self.shape.0.preferred_level)
                    .unwrap_or(self.pool.rules.levels.len())
                    .max(required),
        )
    }

    pub fn domains_at(&self, depth: usize) -> Vec<Vec<&'a Host>> {
        let domains = split(self.pool.hosts.values().map(|host| (host, 0)), depth);
        domains
            .into_iter()
            .filter(|domain| is_labelled(domain, depth))
            .map(|domain| hosts(&domain))
            .collect()
    }

    /// The sets of nodes where pods may join those on these nodes, the nearest first. `None` is the whole pool.
    pub fn domains_around(
        &self,
        nodes: impl Iterator<Item = NodeId>,
    ) -> impl Iterator<Item = Option<Vec<&'a Host>>> {
        let (shared, depth) = self.shared_path(nodes);
        let pool = self.pool;
        let depths = (self.required_depth().unwrap_or(usize::MAX)..=depth).rev();
        depths.map(move |depth| {
            (depth > 0).then(|| {
                pool.hosts.values().filter(|h| h.path[..depth] == shared[..depth]).collect()
            })
        })
    }

    pub(super) fn level_reached(&self, nodes: impl Iterator<Item = NodeId>) -> Option<String> {
        if self.pool.rules.levels.is_empty() {
            return None;
        }
        self.pool.rules.levels.get(self.shared_path(nodes).1.checked_sub(1)?).cloned()
    }

    /// One of the nodes' paths, and the depth of the lowest domain that holds them all.
    pub(super) fn shared_path(
        &self,
        nodes: impl Iterator<Item = NodeId>,
    ) -> (&'a [Option<String>], usize) {
        let mut paths =
            nodes.filter_map(|id| self.pool.hosts.get(&id)).map(|host| host.path.as_slice());
        let first = paths.next().unwrap_or_default();
        let agreed =
            paths.map(|path| path.iter().zip(first).take_while(|(a, b)| a == b).count()).min();
        let labelled = first[..agreed.unwrap_or(first.len())].iter().rposition(Option::is_some);
        (first, labelled.map_or(0, |place| place + 1))
    }

    pub(super) fn place_by_topology(
        &self,
        draft: &mut Draft,
        batches: &[Batch<'a>],
        among: &[&'a Host],
    ) -> Option<Vec<PodPlacement>> {
        let (main, others) = batches.split_first()?;
        let slots: Slots<'a> =
            among.iter().map(|host| (*host, self.slots(draft, host, main))).collect();

        for depth in self.depths()?.rev() {
            let mut domains = split(slots.iter().copied(), depth);
            domains.retain(|domain| is_labelled(domain, depth) && total(domain) >= main.pods.len());
            domains.sort_by_key(|domain| total(domain));
            for domain in domains {
                let mut placed = Vec::new();
                self.descend(draft, main.needs, &main.pods, &domain, depth, &mut placed);
                if placed.len() < main.pods.len() {
                    self.take_back(draft, &placed);
                } else if let Some(all) = self.add_nearby(draft, others, &hosts(&domain), placed) {
                    return Some(all);
                }
            }
        }
        None
    }

    /// Spreads the pods over as few of the domain's parts as will hold them.
    fn descend(
        &self,
        draft: &mut Draft,
        needs: &PodNeeds,
        mut pods: &[u32],
        domain: &Slots<'a>,
        depth: usize,
        placed: &mut Vec<PodPlacement>,
    ) {
        if depth == self.pool.rules.levels.len() {
            placed.extend(self.fill(draft, needs, pods, Some(&hosts(domain))));
            return;
        }
        let mut parts: Vec<_> = split(domain.iter().copied(), depth + 1)
            .into_iter()
            .map(|part| (total(&part), part))
            .collect();
        parts.sort_by_key(|(room, _)| Reverse(*room));
        while !pods.is_empty() && !parts.is_empty() {
            // The tightest part that holds all the rest, or else the largest.
            let sufficient = parts.iter().enumerate().filter(|(_, (room, _))| *room >= pods.len());
            let (room, part) = parts.remove(
                sufficient.min_by_key(|(_, (room, _))| *room).map_or(0, |(place, _)| place),
            );
            let (here, rest) = pods.split_at(room.min(pods.len()));
            self.descend(draft, needs, here, &part, depth + 1, placed);
            pods = rest;
        }
    }

    /// Adds the gang's other pods, in the lowest domains that it already uses if they fit there.
    fn add_nearby(
        &self,
        draft: &mut Draft,
        batches: &[Batch<'a>],
        domain: &[&'a Host],
        mut placed: Vec<PodPlacement>,
    ) -> Option<Vec<PodPlacement>> {
        if batches.is_empty() {
            return Some(placed);
        }
        let used = placed
            .iter()
            .filter_map(|pod| self.pool.hosts.get(&NodeId(pod.node_id)))
            .map(|host| &host.path);
        let used: std::collections::BTreeSet<_> = used.collect();
        let near: Vec<_> =
            domain.iter().copied().filter(|host| used.contains(&host.path)).collect();
        if let Some(others) = self.fill_all(draft, batches, Some(&near), Vec::new()) {
            placed.extend(others);
            return Some(placed);
        }
        self.fill_all(draft, batches, Some(domain), placed)
    }

    fn slots(&self, draft: &Draft, host: &Host, batch: &Batch<'_>) -> usize {
        if !self.fits(host, draft.room(host), batch.needs)
            || !self.admits(host, batch.needs, draft.horizon)
        {
            return 0;
        }
        let mut room = draft.room(host).clone();
        let mut count = 0;
        // Counting on beyond the gang's size tells a tight domain from a roomy one, but pods may ask for nothing.
        while count < batch.pods.len().max(host.devices.len())
            && self.fits(host, &room, batch.needs)
        {
            let gpus: Vec<_> = self
                .choose_gpus(host, &room, batch.needs)
                .iter()
                .map(|at| host.devices[*at].number)
                .collect();
            host.take(&mut room, batch.needs, &gpus);
            count += 1;
        }
        count
    }
}

fn split<'a>(slots: impl Iterator<Item = (&'a Host, usize)>, depth: usize) -> Vec<Slots<'a>> {
    let mut domains: BTreeMap<&[Option<String>], Slots<'a>> = BTreeMap::new();
    for slot in slots {
        domains.entry(&slot.0.path[..depth]).or_default().push(slot);
    }
    domains.into_values().collect()
}

/// Nodes that lack a level's label are not known to be near each other.
fn is_labelled(domain: &Slots<'_>, depth: usize) -> bool {
    depth == 0 || domain.first().is_some_and(|(host, _)| host.path[depth - 1].is_some())
}

fn total(domain: &Slots<'_>) -> usize {
    domain.iter().map(|(_, slots)| slots).sum()
}

fn hosts<'a>(domain: &Slots<'a>) -> Vec<&'a Host> {
    domain.iter().map(|(host, _)| *host).collect()
}
