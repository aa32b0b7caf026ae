//! Answers to users' questions: why a workload waits, when it may start, and what a project or
//! department holds and is entitled to.
//!
//! All of this is computed on request, from the cluster's state and the scheduler's [`Index`] of
//! free capacity and waiting workloads. None of it is in the event log, and none of it affects a
//! decision.

mod blockers;
mod estimate;
mod message;
mod never_fits;
mod no_capacity;
mod over_cap;
mod requests;
mod waiting;

use std::{
    cell::{OnceCell, RefCell},
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet},
};

use allot_bus_schemas::PodNeeds;
use allot_domain::{
    Amounts, DepartmentId, NodeId, PoolId, ProjectId, State, Time, WorkloadId, list_first_names,
    organization::Terms, workloads::Workload,
};
use message::Explanation;
use no_capacity::UnusableNodes;

use crate::index::{Cap, Group, GroupId, Index};

/// Answers questions about one state at one time.
pub struct Explainer<'a> {
    state: &'a State,
    index: &'a Index,
    now: Time,
    /// Workloads with identical requests form a group and wait for the same reason, so caching it
    /// keeps a long list quick.
    explanations: RefCell<BTreeMap<GroupId, Explanation>>,
    /// How many of a pool's nodes a pod cannot use. Counting them visits every node in the pool, so
    /// the counts are cached by pool and by the pod's constraints.
    unusable_nodes: RefCell<BTreeMap<(PoolId, PodNeeds), UnusableNodes>>,
    /// Each project's workloads that hold capacity. This is built when it is first needed.
    allocated: OnceCell<BTreeMap<ProjectId, Vec<WorkloadId>>>,
}

/// A department's or project's figures in one pool.
#[derive(Clone, Copy)]
pub struct QueueFigures {
    pub terms: Terms,
    /// The fair share as users see it, which is never more than the pool has.
    pub share: Amounts,
    /// The fair share as the scheduler uses it. A workload may preempt other projects' work only if
    /// its queue would then hold no more than this. This exceeds `share` if the quotas promise more
    /// than the pool has.
    pub entitlement: Amounts,
    /// The most that its non-preemptible work may hold.
    pub protected_limit: Amounts,
    pub held: Amounts,
    pub waiting: Amounts,
}

impl<'a> Explainer<'a> {
    pub(crate) fn new(state: &'a State, index: &'a Index, now: Time) -> Self {
        Self {
            state,
            index,
            now,
            explanations: RefCell::default(),
            unusable_nodes: RefCell::default(),
            allocated: OnceCell::new(),
        }
    }

    pub fn state(&self) -> &'a State {
        self.state
    }

    pub fn now(&self) -> Time {
        self.now
    }

    /// Returns the figures of the department or project whose id is `queue`.
    pub fn standing(&self, pool: PoolId, queue: u64) -> Option<QueueFigures> {
        let pool = self.index.pools.get(&pool)?;
        let queue =
            pool.projects.get(&ProjectId(queue)).or(pool.departments.get(&DepartmentId(queue)))?;
        Some(QueueFigures {
            terms: queue.terms,
            share: queue.share.min(pool.capacity),
            entitlement: queue.share,
            protected_limit: queue.usage_of(Cap::Quota).max,
            held: queue.held,
            waiting: queue.waiting,
        })
    }

    /// Returns the capacity of the pool's ready nodes, and what its queues hold.
    pub fn pool_totals(&self, pool: PoolId) -> (Amounts, Amounts) {
        match self.index.pools.get(&pool) {
            Some(pool) => (pool.capacity, pool.departments.values().map(|queue| queue.held).sum()),
            None => (Amounts::ZERO, Amounts::ZERO),
        }
    }

    /// Returns how much the workload, at its minimum size, would count against a quota in this
    /// pool.
    pub fn request_in(&self, workload: &Workload, pool: PoolId) -> Amounts {
        if let Some(group) = self.index.group_of(workload.id())
            && let Some(choice) = group.choices.iter().find(|choice| choice.pool == pool)
        {
            return choice.request;
        }
        let shape = workload.shape();
        let pool = self.index.pools.get(&pool);
        pool.map_or(Amounts::ZERO, |pool| pool.estimate(shape, shape.0.min_replicas))
    }

    pub fn reserved_by(&self, node: NodeId) -> Option<&'a Workload> {
        let pool = self.index.pools.get(&self.state.nodes.get(&node)?.pool)?;
        let owner = pool.hosts.get(&node)?.reserved_by?;
        self.state.workloads.get(&owner).map(|owner| &**owner)
    }

    /// Returns the workload's position, from 1, among its project's waiting workloads. Those that
    /// can never run are not counted.
    pub fn place_in_queue(&self, workload: &Workload) -> Option<u64> {
        let could_run = |group: &Group| group.feasible_choices().next().is_some();
        let group = self.index.group_of(workload.id())?;
        if !could_run(group) {
            return None;
        }
        let mut ahead = 0;
        for other in self.index.groups.of_project(group.project).filter(|other| could_run(other)) {
            ahead += match other.needs.priority.cmp(&group.needs.priority) {
                Ordering::Greater => other.ready.len(),
                Ordering::Equal => other.ready.range(..workload.id()).count(),
                Ordering::Less => 0,
            };
        }
        Some(ahead as u64 + 1)
    }

    fn name_queue(&self, id: u64) -> String {
        match self.state.departments.get(&DepartmentId(id)) {
            Some(department) => format!("department {}", department.name),
            None => format!("project {}", self.state.project_name(ProjectId(id))),
        }
    }

    /// Names the first few of these nodes, each once, and counts the rest.
    fn name_nodes(&self, ids: impl Iterator<Item = NodeId>) -> String {
        let ids: BTreeSet<_> = ids.collect();
        let nodes = ids.iter().filter_map(|id| self.state.nodes.get(id));
        list_first_names(nodes.map(|node| &node.name))
            .unwrap_or_else(|| "nodes that have left".to_owned())
    }
}
