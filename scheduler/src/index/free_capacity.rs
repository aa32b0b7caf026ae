//! A pool's nodes, sorted by how much of one resource they have free.
//!
//! The order is that of the pool's strategy: the fullest node first for binpack, and the emptiest
//! first for spread. Placement can therefore skip the nodes that have too little, and stop at the
//! first few that fit, however large the pool is. Ties go to the lower node id.

use std::collections::BTreeSet;

use allot_bus_schemas::Strategy;
use allot_domain::NodeId;

use super::Update;

#[derive(Clone, Default)]
pub struct FreeCapacityIndex {
    prefers_emptiest: bool,
    /// Pairs of the [`Self::score`] of a node's free amount, and the node.
    nodes: BTreeSet<(u64, NodeId)>,
}

impl FreeCapacityIndex {
    pub fn new(strategy: Strategy) -> Self {
        Self { prefers_emptiest: strategy == Strategy::Spread, nodes: BTreeSet::new() }
    }

    /// Maps a free amount to a score that is lower the more the strategy prefers it. Applied to a
    /// score, it returns the free amount.
    pub fn score(&self, free: u64) -> u64 {
        if self.prefers_emptiest { u64::MAX - free } else { free }
    }

    /// Adds or removes a node. It must be removed with the amount that it was added with.
    pub fn update(&mut self, update: Update, node: NodeId, free: u64) {
        let entry = (self.score(free), node);
        update.apply_to_set(&mut self.nodes, entry);
    }

    /// Returns the nodes that have at least this much free, the preferred one first.
    pub fn at_least(&self, free: u64) -> impl Iterator<Item = NodeId> {
        let (min_score, max_score) =
            if self.prefers_emptiest { (0, self.score(free)) } else { (free, u64::MAX) };
        let range = (min_score, NodeId(0))..=(max_score, NodeId(u64::MAX));
        self.nodes.range(range).map(|(_, node)| *node)
    }

    /// Returns the most that any one node has free, leaving out the node `except`.
    pub fn max_free(&self, except: Option<NodeId>) -> u64 {
        let mut others = self.nodes.iter().filter(|(_, node)| Some(*node) != except);
        let emptiest = if self.prefers_emptiest { others.next() } else { others.next_back() };
        emptiest.map_or(0, |(score, _)| self.score(*score))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns an index in which the nodes 1 to 4 have 4, 0, 8 and 4 free.
    fn index(strategy: Strategy) -> FreeCapacityIndex {
        let mut index = FreeCapacityIndex::new(strategy);
        for (node, free) in [(1, 4), (2, 0), (3, 8), (4, 4)] {
            index.update(Update::Add, NodeId(node), free);
        }
        index
    }

    fn at_least(index: &FreeCapacityIndex, free: u64) -> Vec<u64> {
        index.at_least(free).map(|node| node.0).collect()
    }

    #[test]
    fn binpack_lists_the_fullest_node_that_suffices_first() {
        let index = index(Strategy::Binpack);
        assert_eq!(at_least(&index, 0), [2, 1, 4, 3]);
        assert_eq!(at_least(&index, 4), [1, 4, 3]);
        assert!(at_least(&index, 9).is_empty());
    }

    #[test]
    fn spread_lists_the_emptiest_node_first() {
        let index = index(Strategy::Spread);
        assert_eq!(at_least(&index, 0), [3, 1, 4, 2]);
        assert_eq!(at_least(&index, 4), [3, 1, 4]);
        assert!(at_least(&index, 9).is_empty());
    }

    #[test]
    fn max_free_ignores_a_node_that_is_excepted_or_removed() {
        for strategy in [Strategy::Binpack, Strategy::Spread] {
            let mut index = index(strategy);
            assert_eq!(index.max_free(None), 8);
            assert_eq!(index.max_free(Some(NodeId(3))), 4);
            index.update(Update::Remove, NodeId(3), 8);
            assert_eq!(index.max_free(None), 4);
            assert_eq!(FreeCapacityIndex::new(strategy).max_free(None), 0);
        }
    }
}
