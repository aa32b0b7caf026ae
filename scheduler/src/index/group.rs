//! Groups of waiting workloads that are in one project and ask for exactly the same.
//!
//! If the first workload of a group cannot start, neither can the others. A scheduling pass
//! therefore works on groups, and a sweep of ten thousand equal jobs costs it one search. A group
//! exists from when its first member begins to wait until its last member stops waiting.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus_schemas::Needs;
use allot_domain::{
    Amounts, PoolId, ProjectId, Time, WorkloadId,
    workloads::{Shape, Workload},
};

use super::{CapViolation, Pool, Update};
use crate::placement::Placer;

pub type GroupId = u64;

#[derive(Clone, Default)]
pub struct Groups {
    pub by_id: BTreeMap<GroupId, Group>,
    ids: BTreeMap<ProjectId, BTreeMap<Arc<Needs>, GroupId>>,
    last_id: GroupId,
}

#[derive(Clone)]
pub struct Group {
    pub project: ProjectId,
    pub needs: Arc<Needs>,
    /// The pools that its workloads may run in, in order of preference.
    pub choices: Vec<PoolChoice>,
    /// Every member counts as demand, even one whose last attempt is still stopping.
    member_count: u64,
    /// The members that have no pods left and so could start, in order of submission.
    pub ready: BTreeSet<WorkloadId>,
    /// The same members, in order of when they began to wait.
    pub ready_by_wait: BTreeSet<(Time, WorkloadId)>,
}

/// What is known about running a group's workloads in one of its pools.
#[derive(Clone, Copy)]
pub struct PoolChoice {
    pub pool: PoolId,
    /// The least that one workload would be charged for its minimum of pods.
    pub request: Amounts,
    /// What one workload would be charged at its maximum of replicas.
    demand: Amounts,
    pub barrier: Option<Barrier>,
    /// The pool's `capacity_version` when placement last failed.
    pub placement_failed_at: Option<u64>,
    /// The pool's `preemption_version` when the search for victims last failed.
    pub preemption_failed_at: Option<u64>,
    /// The pool's `capacity_version` when the search for nodes to reserve last failed.
    pub reservation_failed_at: Option<u64>,
}

/// Why a workload cannot run in a pool however long it waits, until the configuration changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// It would not fit even if every node were empty.
    NeverFits,
    /// Its request alone exceeds a quota or a limit.
    ExceedsCap(CapViolation),
}

impl PoolChoice {
    fn new(pool: &Pool, shape: Shape<'_>, project: ProjectId) -> Self {
        let min_charge = Placer::new(pool, shape, project, WorkloadId::default()).min_charge();
        let estimate = pool.estimate(shape, shape.0.min_replicas);
        let request = min_charge.unwrap_or(estimate);
        let barrier = match min_charge {
            None => Some(Barrier::NeverFits),
            Some(_) => pool
                .caps(project, shape)
                .find_map(|usage| usage.without(usage.held).violation(&request))
                .map(Barrier::ExceedsCap),
        };
        Self {
            pool: pool.id,
            request,
            demand: request + pool.estimate(shape, shape.0.max_replicas) - estimate,
            barrier,
            placement_failed_at: None,
            preemption_failed_at: None,
            reservation_failed_at: None,
        }
    }

    /// Whether the pool has gained capacity since placement last failed.
    pub fn is_placement_worth_trying(&self, pool: &Pool) -> bool {
        self.placement_failed_at != Some(pool.capacity_version)
    }

    /// Whether the pool has changed since the search for victims last failed.
    pub fn is_preemption_worth_trying(&self, pool: &Pool) -> bool {
        self.preemption_failed_at != Some(pool.preemption_version)
    }
}

impl Group {
    pub fn shape(&self) -> Shape<'_> {
        Shape(&self.needs)
    }

    pub fn placer<'a>(&'a self, pool: &'a Pool, workload: WorkloadId) -> Placer<'a> {
        Placer::new(pool, self.shape(), self.project, workload)
    }

    /// Returns the pools that have no [`Barrier`], in order of preference.
    pub fn feasible_choices(&self) -> impl Iterator<Item = &PoolChoice> {
        self.choices.iter().filter(|choice| choice.barrier.is_none())
    }

    pub fn feasible_choice_in(&self, pool: PoolId) -> Option<&PoolChoice> {
        self.feasible_choices().find(|choice| choice.pool == pool)
    }

    fn evaluate_pools(&mut self, pools: &BTreeMap<PoolId, Pool>) {
        let shape = Shape(&self.needs);
        let pools = shape.pools().filter_map(|id| pools.get(&id));
        self.choices = pools.map(|pool| PoolChoice::new(pool, shape, self.project)).collect();
    }

    /// Counts this many members as demand in every pool where they could run.
    fn update_demand(&self, update: Update, member_count: u64, pools: &mut BTreeMap<PoolId, Pool>) {
        for choice in self.feasible_choices() {
            let demand = choice.demand.times(member_count);
            if let Some(pool) = pools.get_mut(&choice.pool) {
                pool.update_queues(self.project, |queue| update.apply(&mut queue.waiting, demand));
                pool.shares_are_stale = true;
            }
        }
    }
}

impl Groups {
    /// Adds a waiting workload to its group, which is created if there is none.
    pub(super) fn join(
        &mut self,
        pools: &mut BTreeMap<PoolId, Pool>,
        workload: &Workload,
    ) -> GroupId {
        let project = workload.project();
        let needs = workload.shape().0;
        let ids_in_project = self.ids.entry(project).or_default();
        let id = ids_in_project.get(needs).copied().unwrap_or(self.last_id + 1);
        self.last_id = self.last_id.max(id);
        let group = self.by_id.entry(id).or_insert_with(|| {
            let needs = Arc::new(needs.clone());
            ids_in_project.insert(needs.clone(), id);
            let mut group = Group {
                project,
                needs,
                choices: Vec::new(),
                member_count: 0,
                ready: BTreeSet::new(),
                ready_by_wait: BTreeSet::new(),
            };
            group.evaluate_pools(pools);
            group
        });

        group.member_count += 1;
        group.update_demand(Update::Add, 1, pools);
        if !workload.has_live_pods() {
            group.ready.insert(workload.id());
            group.ready_by_wait.insert((workload.waiting_since, workload.id()));
            // The cached failure may be due to members that were not allowed to preempt yet.
            for choice in &mut group.choices {
                choice.preemption_failed_at = None;
            }
        }
        id
    }

    pub(super) fn leave(
        &mut self,
        pools: &mut BTreeMap<PoolId, Pool>,
        id: GroupId,
        workload: WorkloadId,
        waiting_since: Time,
    ) {
        let Some(group) = self.by_id.get_mut(&id) else { return };
        group.member_count -= 1;
        group.update_demand(Update::Remove, 1, pools);
        group.ready.remove(&workload);
        group.ready_by_wait.remove(&(waiting_since, workload));
        if group.member_count == 0 {
            if let Some(ids_in_project) = self.ids.get_mut(&group.project) {
                ids_in_project.remove(&group.needs);
            }
            self.by_id.remove(&id);
        }
    }

    /// Recomputes every group's requests and barriers, after nodes or queues were reconfigured.
    pub(super) fn reevaluate(&mut self, pools: &mut BTreeMap<PoolId, Pool>) {
        self.ids.retain(|_, ids_in_project| !ids_in_project.is_empty());
        for group in self.by_id.values_mut() {
            group.update_demand(Update::Remove, group.member_count, pools);
            group.evaluate_pools(pools);
            group.update_demand(Update::Add, group.member_count, pools);
        }
    }

    pub fn of_project(&self, project: ProjectId) -> impl Iterator<Item = &Group> {
        let ids = self.ids.get(&project).map(BTreeMap::values).unwrap_or_default();
        ids.filter_map(|id| self.by_id.get(id))
    }
}
