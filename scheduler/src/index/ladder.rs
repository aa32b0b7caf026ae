//! Nodes in order of how much of one resource they have free.

use std::collections::BTreeSet;

use allot_bus_schemas::Strategy;
use allot_domain::NodeId;

#[derive(Clone, Default)]
pub struct Ladder {
    spread: bool,
    rungs: BTreeSet<(u64, NodeId)>,
}

impl Ladder {
    pub fn new(strategy: Strategy) -> Self {
        Self { spread: strategy == Strategy::Spread, rungs: BTreeSet::new() }
    }

    /// Lower is what the strategy prefers. It is its own inverse.
    pub fn score(&self, free: u64) -> u64 {
        if self.spread { u64::MAX - free } else { free }
    }

    pub fn set(&mut self, node: NodeId, free: u64, present: bool) {
        let rung = (self.score(free), node);
        if present {
            self.rungs.insert(rung);
        } else {
            self.rungs.remove(&rung);
        }
    }

    /// The nodes with at least this much free, the preferred first.
    pub fn at_least(&self, free: u64) -> impl Iterator<Item = NodeId> {
        let (one, other) = (self.score(free), self.score(u64::MAX));
        self.rungs
            .range((one.min(other), NodeId(0))..=(one.max(other), NodeId(u64::MAX)))
            .map(|(_, node)| *node)
    }

    /// The most that any one node but this has free.
    pub fn most_free(&self, except: Option<NodeId>) -> u64 {
        let other = |rung: &&(u64, NodeId)| Some(rung.1) != except;
        let top = if self.spread {
            self.rungs.iter().find(other)
        } else {
            self.rungs.iter().rfind(other)
        };
        top.map_or(0, |(score, _)| self.score(*score))
    }
}
