//! A pool as it would be after some placements and evictions that are only being considered.

use std::collections::BTreeMap;

use allot_domain::NodeId;

use crate::index::{Horizon, Host, Room};

#[derive(Clone)]
pub struct Draft {
    pub horizon: Horizon,
    changed: BTreeMap<NodeId, Room>,
}

impl Draft {
    pub fn new(horizon: Horizon) -> Self {
        Self { horizon, changed: BTreeMap::new() }
    }

    pub fn room<'a>(&'a self, host: &'a Host) -> &'a Room {
        self.changed.get(&host.id()).unwrap_or(host.room(self.horizon))
    }

    pub fn room_mut(&mut self, host: &Host) -> &mut Room {
        self.changed.entry(host.id()).or_insert_with(|| host.room(self.horizon).clone())
    }

    pub fn changed(&self) -> impl Iterator<Item = NodeId> {
        self.changed.keys().copied()
    }

    pub fn has_changed(&self, node: NodeId) -> bool {
        self.changed.contains_key(&node)
    }
}
