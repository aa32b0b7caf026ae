//! Measuring what searches cost, without a clock.
//!
//! The basic step is counting a node's *slots*: how many pods of one kind would fit on the node.

use std::cell::Cell;

/// Choosing the victims on a node takes about as long as counting its slots this many times.
const UNITS_PER_VICTIM_CHOICE: u64 = 30;

/// Deciding whether, and when, a project's work can be evicted takes about as long as counting a
/// node's slots this many times.
const UNITS_PER_PROJECT: u64 = 3;

/// A count of work. One unit is counting the slots on one node, which takes about 0.15 µs.
#[derive(Default)]
pub struct Effort(Cell<u64>);

impl Effort {
    pub fn units(&self) -> u64 {
        self.0.get()
    }

    pub fn add_slot_counts(&self, node_count: usize) {
        self.add(node_count as u64);
    }

    pub fn add_victim_choice(&self) {
        self.add(UNITS_PER_VICTIM_CHOICE);
    }

    pub fn add_project(&self) {
        self.add(UNITS_PER_PROJECT);
    }

    fn add(&self, units: u64) {
        self.0.set(self.0.get() + units);
    }
}
