//! The state, arranged for scheduling: free room by node, totals by queue, and waiting workloads grouped by request.

mod group;
mod host;
mod ladder;
mod pool;
mod queue;
mod room;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use allot_domain::{NodeId, PoolId, State, Time, Touched, WorkloadId, organization::pool_for};
pub use group::{Barrier, Choice, Group, GroupId, Groups};
pub use host::{Horizon, Host};
pub use pool::Pool;
pub use queue::{Cap, Capped, Queue, VictimKey};
pub use room::{Gpus, Room};
pub use workloads::{Entry, Running};

use crate::fair_share;

#[derive(Clone, Default)]
pub struct Index {
    pub pools: BTreeMap<PoolId, Pool>,
    pub groups: Groups,
    /// What each unfinished workload has added to the totals, so that it can be taken out again.
    pub entries: BTreeMap<WorkloadId, Entry>,
    /// Workloads for which room is held, and those that have reserved nodes.
    pub holders: BTreeSet<WorkloadId>,
    pub reservers: BTreeSet<WorkloadId>,
    /// Nodes whose labels call for another pool than the one they are in.
    pub misplaced: BTreeMap<NodeId, PoolId>,
    /// Something has changed since a pass last found nothing to do.
    pub unsettled: bool,
    pub wake_at: Option<Time>,

    pool_of: BTreeMap<NodeId, PoolId>,
    /// The pods of held room: node, workload, and the pod's place in the workload's room.
    held_room: BTreeSet<(NodeId, WorkloadId, usize)>,
    reserved: BTreeMap<NodeId, WorkloadId>,
}

impl Index {
    pub fn build(state: &State) -> Self {
        let pools = state.pools.keys().map(|id| (*id, Pool::new(state, *id))).collect();
        let mut index = Self { pools, ..Self::default() };
        let everything = Touched {
            workloads: state.workloads.keys().copied().collect(),
            configured: state.nodes.keys().copied().collect(),
            organization: true,
            ..Touched::default()
        };
        index.refresh(state, everything);
        index
    }

    pub fn refresh(&mut self, state: &State, touched: Touched) {
        let Touched { workloads, mut occupied, configured, organization, .. } = touched;
        if organization && !self.pools_are_current(state) {
            *self = Self::build(state);
            return;
        }
        let reshaped = organization || !configured.is_empty();
        self.unsettled |= reshaped || !workloads.is_empty();

        for node in configured {
            self.configure(state, node);
            occupied.insert(node);
        }
        if reshaped {
            for pool in self.pools.values_mut() {
                pool.reshape(state, organization);
            }
            self.groups.reconsider(&mut self.pools);
        }
        for workload in workloads {
            self.refresh_workload(state, workload, &mut occupied);
        }
        for node in occupied {
            self.measure(state, node);
        }
    }

    pub fn update_shares(&mut self, state: &State, now: Time) {
        for pool in self.pools.values_mut() {
            fair_share::update(pool, state, now);
        }
    }

    pub fn wake(&mut self, time: Option<Time>) {
        self.wake_at = self.wake_at.into_iter().chain(time).min();
    }

    fn pools_are_current(&self, state: &State) -> bool {
        self.pools.keys().eq(state.pools.keys())
            && self.pools.values().all(|pool| pool.is_current(state))
    }

    fn configure(&mut self, state: &State, id: NodeId) {
        if let Some(pool) = self.pool_of.remove(&id).and_then(|pool| self.pools.get_mut(&pool)) {
            pool.remove_host(id);
        }
        self.misplaced.remove(&id);
        let Some(node) = state.nodes.get(&id) else { return };
        let Some(pool) = self.pools.get_mut(&node.pool) else { return };
        let wanted = pool_for(state, node);
        if wanted != node.pool {
            self.misplaced.insert(id, wanted);
        }
        self.pool_of.insert(id, node.pool);
        pool.add_host(Host::new(node, &pool.rules, wanted == node.pool));
    }

    /// Counts the node's free room afresh, so that no error can pile up.
    fn measure(&mut self, state: &State, id: NodeId) {
        let pool = self.pool_of.get(&id).and_then(|pool| self.pools.get_mut(pool));
        let Some((pool, node)) = pool.zip(state.nodes.get(&id)) else { return };
        let promised = self.held_room.range((id, WorkloadId(0), 0)..=(id, WorkloadId(u64::MAX), 0));
        let promised = promised.filter_map(|(_, workload, place)| {
            let workload = state.workloads.get(workload)?;
            Some((&**workload, workload.room.as_ref()?.pods.get(*place)?))
        });
        let reserved_by = self.reserved.get(&id).copied();
        pool.change_host(id, |host| host.measure(state.pods_on(node), promised, reserved_by));
    }
}
