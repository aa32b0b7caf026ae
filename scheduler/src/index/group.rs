//! Waiting workloads of one project that ask for just the same. If the first cannot start, none can.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus_schemas::Needs;
use allot_domain::{
    Amounts, PoolId, ProjectId, Time, WorkloadId,
    workloads::{Shape, Workload},
};

use super::{Capped, Pool};
use crate::placement::Placer;

pub type GroupId = u64;

#[derive(Clone, Default)]
pub struct Groups {
    pub all: BTreeMap<GroupId, Group>,
    ids: BTreeMap<ProjectId, BTreeMap<Arc<Needs>, GroupId>>,
    last_id: GroupId,
}

#[derive(Clone)]
pub struct Group {
    pub project: ProjectId,
    pub needs: Arc<Needs>,
    /// Its pools, in order of preference.
    pub choices: Vec<Choice>,
    /// All of them are demand, even those whose last attempt is still stopping.
    members: u64,
    /// Those that could start now, in order of submission and by when their wait began.
    pub ready: BTreeSet<WorkloadId>,
    pub by_wait: BTreeSet<(Time, WorkloadId)>,
}

/// How a group stands in one of its pools.
#[derive(Clone, Copy)]
pub struct Choice {
    pub pool: PoolId,
    /// For its minimum, and for its maximum.
    pub request: Amounts,
    demand: Amounts,
    pub barrier: Option<Barrier>,
    /// The pool's `freed` when no room was found, its `version` when none could be made, and its `freed` when no
    /// nodes could be reserved.
    pub no_room_at: Option<u64>,
    pub no_plan_at: Option<u64>,
    pub no_reservation_at: Option<u64>,
}

/// Why no amount of waiting would help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    NeverFits,
    Capped(Capped),
}

impl Group {
    pub fn shape(&self) -> Shape<'_> {
        Shape(&self.needs)
    }

    pub fn placer<'a>(&'a self, pool: &'a Pool, workload: WorkloadId) -> Placer<'a> {
        Placer::new(pool, self.shape(), self.project, workload)
    }

    pub fn open_choices(&self) -> impl Iterator<Item = &Choice> {
        self.choices.iter().filter(|choice| choice.barrier.is_none())
    }

    fn consider(&mut self, pools: &BTreeMap<PoolId, Pool>) {
        let shape = Shape(&self.needs);
        let choice = |pool: &Pool| {
            let least =
                Placer::new(pool, shape, self.project, WorkloadId::default()).least_charge();
            let estimate = pool.estimate(shape, shape.0.min_replicas);
            let request = least.unwrap_or(estimate);
            let barrier = match least {
                Some(_) => pool
                    .capped(self.project, &request, shape.0.preemptible, true)
                    .map(Barrier::Capped),
                None => Some(Barrier::NeverFits),
            };
            let demand = request + pool.estimate(shape, shape.0.max_replicas) - estimate;
            Choice {
                pool: pool.id,
                request,
                demand,
                barrier,
                no_room_at: None,
                no_plan_at: None,
                no_reservation_at: None,
            }
        };
        self.choices = shape.pools().filter_map(|id| pools.get(&id)).map(choice).collect();
    }

    fn count_demand(&self, pools: &mut BTreeMap<PoolId, Pool>, members: u64, present: bool) {
        for choice in self.open_choices() {
            let demand = choice.demand.times(members);
            if let Some(pool) = pools.get_mut(&choice.pool) {
                pool.change_queues(self.project, |queue| {
                    if present { queue.waiting += demand } else { queue.waiting -= demand }
                });
                pool.shares_are_stale = true;
            }
        }
    }
}

impl Groups {
    pub(super) fn join(
        &mut self,
        pools: &mut BTreeMap<PoolId, Pool>,
        workload: &Workload,
    ) -> GroupId {
        let (project, needs) = (workload.project(), workload.shape().0);
        let of_project = self.ids.entry(project).or_default();
        let id = of_project.get(needs).copied().unwrap_or(self.last_id + 1);
        self.last_id = self.last_id.max(id);
        let group = self.all.entry(id).or_insert_with(|| {
            let needs = Arc::new(needs.clone());
            of_project.insert(needs.clone(), id);
            let (ready, by_wait) = Default::default();
            let mut group =
                Group { project, needs, choices: Vec::new(), members: 0, ready, by_wait };
            group.consider(pools);
            group
        });
        group.members += 1;
        group.count_demand(pools, 1, true);
        if !workload.has_live_pods() {
            group.ready.insert(workload.id());
            group.by_wait.insert((workload.waiting_since, workload.id()));
            // The failure may have been that of members which are not yet allowed to make room.
            group.choices.iter_mut().for_each(|choice| choice.no_plan_at = None);
        }
        id
    }

    pub(super) fn leave(
        &mut self,
        pools: &mut BTreeMap<PoolId, Pool>,
        id: GroupId,
        workload: WorkloadId,
        since: Time,
    ) {
        let Some(group) = self.all.get_mut(&id) else { return };
        group.members -= 1;
        group.count_demand(pools, 1, false);
        group.ready.remove(&workload);
        group.by_wait.remove(&(since, workload));
        if group.members == 0 {
            if let Some(of_project) = self.ids.get_mut(&group.project) {
                of_project.remove(&group.needs);
            }
            self.all.remove(&id);
        }
    }

    pub(super) fn reconsider(&mut self, pools: &mut BTreeMap<PoolId, Pool>) {
        self.ids.retain(|_, of_project| !of_project.is_empty());
        for group in self.all.values_mut() {
            group.count_demand(pools, group.members, false);
            group.consider(pools);
            group.count_demand(pools, group.members, true);
        }
    }

    pub fn of_project(&self, project: ProjectId) -> impl Iterator<Item = &Group> {
        self.ids
            .get(&project)
            .into_iter()
            .flat_map(BTreeMap::values)
            .filter_map(|id| self.all.get(id))
    }
}
