//! The state, arranged for scheduling: free capacity by node, totals by queue (a project or
//! department in one pool), and waiting workloads grouped by request.
//!
//! [`Index::build`] reads a whole state. After that, [`Index::refresh`] is told which workloads and
//! nodes a change has touched, and reads only those again. A touched workload is removed from every
//! total and added back as it now is, and a touched node's free capacity is counted from scratch,
//! so the cost follows the size of the change and no error can accumulate.
//!
//! The index also remembers [`failures`], so that a long queue of workloads that cannot start costs
//! little in each scheduling pass. To tell when a failure no longer holds, each [`Pool`] keeps a
//! journal of the nodes that have gained capacity, and a version that says when each of its queues
//! last changed.

mod capacity;
mod domains;
mod emptiest;
mod failures;
mod free_capacity;
mod gains;
mod gaps;
mod group;
mod host;
mod pool;
mod queue;
mod search_allowance;
mod victim_nodes;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use allot_domain::{
    Amounts, NodeId, PoolId, State, Time, Touched, WorkloadId, organization::pool_for,
};
pub use capacity::{Capacity, GpuIndexes};
pub use failures::{FailedSearch, Failures, Reach};
pub use gains::Gain;
pub use gaps::Gaps;
pub use group::{Alertness, Barrier, Group, GroupId, Groups, PoolChoice};
pub use host::{Horizon, Host, Resident};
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

/// The changes that reach beyond one node. Cordoning or uncordoning a node is none of these.
#[derive(Default)]
struct Reconfiguration {
    of_organization: bool,
    /// Whether a node has gone down or come up, which changes its pool's capacity.
    of_readiness: bool,
    /// The nodes that were added or removed, or whose hardware, labels or taints have changed.
    machines: BTreeSet<NodeId>,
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
        self.needs_pass |=
            touched.organization || !touched.configured.is_empty() || !touched.occupied.is_empty();

        let mut nodes_to_recount = touched.occupied;
        let mut reconfiguration =
            Reconfiguration { of_organization: touched.organization, ..Reconfiguration::default() };
        for node in touched.configured {
            self.reload_node(state, node, &mut reconfiguration);
            nodes_to_recount.insert(node);
        }
        self.reconfigure(state, &reconfiguration);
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
    fn reload_node(&mut self, state: &State, id: NodeId, changes: &mut Reconfiguration) {
        let old_pool = self.pool_of_node.remove(&id).and_then(|pool| self.pools.get_mut(&pool));
        let old_host = old_pool.and_then(|pool| pool.remove_host(id));
        self.misplaced_nodes.remove(&id);

        let Some((node, pool)) =
            state.nodes.get(&id).and_then(|node| Some((node, self.pools.get_mut(&node.pool)?)))
        else {
            changes.machines.insert(id);
            return;
        };
        let wanted_pool = pool_for(state, node);
        if wanted_pool != node.pool {
            self.misplaced_nodes.insert(id, wanted_pool);
        }
        let mut host = Host::new(node, &pool.rules, wanted_pool);
        match old_host {
            Some(old_host) if old_host.is_same_machine(&host) => {
                changes.of_readiness |= old_host.node.ready != node.ready;
                host.domain_numbers = old_host.domain_numbers;
            }
            _ => {
                changes.machines.insert(id);
            }
        }
        self.pool_of_node.insert(id, node.pool);
        pool.add_host(host);
    }

    fn reconfigure(&mut self, state: &State, changes: &Reconfiguration) {
        if !changes.of_organization && !changes.of_readiness && changes.machines.is_empty() {
            return;
        }
        for pool in self.pools.values_mut() {
            if changes.of_organization {
                pool.reload_queues(state);
            }
            if !changes.machines.is_empty() {
                pool.survey_machines();
            }
            pool.finish_reconfiguration();
        }
        self.groups.reevaluate(&mut self.pools, &changes.machines);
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
        // The owner of a reservation counts on evicting the backfill, which belongs to others.
        if let Some(owner) = reserved_by.and_then(|owner| self.entries.get(&owner)) {
            pool.mark_changed(owner.project);
        }
    }
}
