//! The state, arranged for scheduling: free capacity by node, totals by queue (a project or
//! department in one pool), and waiting workloads grouped by request.
//!
//! [`Index::build`] reads a whole state. After that, [`Index::refresh`] is told which workloads and
//! nodes a change has touched, and reads only those again. A touched workload is removed from every
//! total and added back as it now is, and a touched node's free capacity is counted from scratch,
//! so the cost follows the size of the change and no error can accumulate.
//!
//! The index also caches failed searches, so that a long queue of workloads that cannot start costs
//! next to nothing in each scheduling pass. Each [`Pool`] has two counters: `capacity_version`
//! grows when a placement that failed might succeed, and `preemption_version` grows when a search
//! for victims that failed might succeed. A failure is stored with the counter's value, in
//! [`PoolChoice`], and the search is skipped until the counter moves. Advancing a counter
//! needlessly only costs a search, but failing to advance it leaves a workload waiting that could
//! start.

mod capacity;
mod free_capacity;
mod group;
mod host;
mod pool;
mod queue;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use allot_domain::{
    Amounts, NodeId, PoolId, State, Time, Touched, WorkloadId, organization::pool_for,
};
pub use capacity::{Capacity, GpuIndexes};
pub use group::{Barrier, Group, GroupId, Groups, PoolChoice};
pub use host::{Horizon, Host};
pub use pool::{Pool, Queues};
pub use queue::{Cap, CapUsage, CapViolation, Queue, VictimKey, VictimScope};
pub use workloads::{Allocation, Entry};

use crate::{earliest, fair_share};

#[derive(Clone, Default)]
pub struct Index {
    pub pools: BTreeMap<PoolId, Pool>,
    pub groups: Groups,
    /// What each waiting or placed workload has added to the totals, so that it can be removed.
    pub entries: BTreeMap<WorkloadId, Entry>,
    /// The workloads for which capacity is held while other pods stop.
    pub with_held_capacity: BTreeSet<WorkloadId>,
    /// The workloads that have reserved nodes.
    pub with_reservation: BTreeSet<WorkloadId>,
    /// The nodes whose labels call for another pool than the one they are in, with that pool.
    pub misplaced_nodes: BTreeMap<NodeId, PoolId>,
    /// Whether anything has changed since a pass last found nothing to do.
    pub needs_pass: bool,
    /// When the passing of time alone may allow a new decision.
    pub wake_at: Option<Time>,

    pool_of_node: BTreeMap<NodeId, PoolId>,
    held_pods: BTreeSet<HeldPod>,
    /// For each reserved node, the waiting workload that it is set aside for.
    reserved_nodes: BTreeMap<NodeId, WorkloadId>,
}

/// A pod that has not started, but for which capacity is held on a node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HeldPod {
    node: NodeId,
    workload: WorkloadId,
    /// The pod's position in the placement that is held for the workload.
    position: usize,
}

/// Whether something enters a total or leaves it. One function does both, so that they agree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Update {
    Add,
    Remove,
}

impl Update {
    pub fn apply(self, total: &mut Amounts, part: Amounts) {
        match self {
            Self::Add => *total += part,
            Self::Remove => *total -= part,
        }
    }

    pub fn apply_to_set<T: Ord>(self, set: &mut BTreeSet<T>, member: T) {
        match self {
            Self::Add => set.insert(member),
            Self::Remove => set.remove(&member),
        };
    }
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

    /// Catches up with `state`, which differs from the last one only in what is `touched`.
    pub fn refresh(&mut self, state: &State, touched: Touched) {
        if touched.organization && !self.pools_are_current(state) {
            *self = Self::build(state);
            return;
        }
        let is_reconfigured = touched.organization || !touched.configured.is_empty();
        self.needs_pass |= is_reconfigured || !touched.workloads.is_empty();

        let mut nodes_to_recount = touched.occupied;
        for node in touched.configured {
            self.reload_node(state, node);
            nodes_to_recount.insert(node);
        }
        if is_reconfigured {
            for pool in self.pools.values_mut() {
                if touched.organization {
                    pool.reload_queues(state);
                }
                pool.finish_reconfiguration();
            }
            self.groups.reevaluate(&mut self.pools);
        }
        for workload in touched.workloads {
            self.refresh_workload(state, workload, &mut nodes_to_recount);
        }
        for node in nodes_to_recount {
            self.recount_node(state, node);
        }
    }

    pub fn update_shares(&mut self, state: &State, now: Time) {
        for pool in self.pools.values_mut() {
            fair_share::update(pool, state, now);
        }
    }

    /// Asks for a pass at this time, unless one is due earlier.
    pub fn wake_by(&mut self, time: Option<Time>) {
        self.wake_at = earliest(self.wake_at, time);
    }

    pub fn has_time_based_fair_share(&self) -> bool {
        self.pools.values().any(|pool| pool.rules.time_fairness.is_some())
    }

    /// Returns the group that a workload waits in.
    pub fn group_of(&self, workload: WorkloadId) -> Option<&Group> {
        self.groups.by_id.get(&self.entries.get(&workload)?.group?)
    }

    /// Returns what a workload is charged for, if it is placed or capacity is held for it.
    pub fn allocation_of(&self, workload: WorkloadId) -> Option<&Allocation> {
        self.entries.get(&workload)?.allocation.as_deref()
    }

    fn pools_are_current(&self, state: &State) -> bool {
        self.pools.keys().eq(state.pools.keys())
            && self.pools.values().all(|pool| pool.is_current(state))
    }

    /// Reads a node's configuration again. The node counts as empty until it is recounted.
    fn reload_node(&mut self, state: &State, id: NodeId) {
        if let Some(old_pool) = self.pool_of_node.remove(&id)
            && let Some(old_pool) = self.pools.get_mut(&old_pool)
        {
            old_pool.remove_host(id);
        }
        self.misplaced_nodes.remove(&id);

        let Some(node) = state.nodes.get(&id) else { return };
        let Some(pool) = self.pools.get_mut(&node.pool) else { return };
        let wanted_pool = pool_for(state, node);
        if wanted_pool != node.pool {
            self.misplaced_nodes.insert(id, wanted_pool);
        }
        self.pool_of_node.insert(id, node.pool);
        pool.add_host(Host::new(node, &pool.rules, wanted_pool));
    }

    fn recount_node(&mut self, state: &State, id: NodeId) {
        let Some(node) = state.nodes.get(&id) else { return };
        let Some(pool) = self.pool_of_node.get(&id) else { return };
        let Some(pool) = self.pools.get_mut(pool) else { return };

        let first_of = |workload| HeldPod { node: id, workload, position: 0 };
        let held_pods =
            self.held_pods.range(first_of(WorkloadId(0))..=first_of(WorkloadId(u64::MAX)));
        let held_pods = held_pods.filter_map(|held| {
            let workload = state.workloads.get(&held.workload)?;
            let pod = workload.held_placement.as_ref()?.pods.get(held.position)?;
            Some((&**workload, pod))
        });
        let reserved_by = self.reserved_nodes.get(&id).copied();
        pool.update_host(id, |host| host.recount(state.pods_on(node), held_pods, reserved_by));
    }
}
