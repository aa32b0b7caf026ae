//! Groups of waiting workloads that are in one project and ask for exactly the same.
//!
//! If the first workload of a group cannot start, neither can the others. A scheduling pass
//! therefore works on groups, and a sweep of ten thousand equal jobs costs it one search. A group
//! exists from when its first member begins to wait until its last member stops waiting.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
};

use allot_bus_schemas::{Needs, Reservation};
use allot_domain::{
    Amounts, NodeId, PoolId, ProjectId, Time, WorkloadId,
    workloads::{Shape, Workload},
};

use super::{CapViolation, Failures, Pool, Update};
use crate::placement::Placer;

pub type GroupId = u64;

#[derive(Clone, Default)]
pub struct Groups {
    pub by_id: BTreeMap<GroupId, Group>,
    ids: BTreeMap<ProjectId, BTreeMap<Arc<Needs>, GroupId>>,
    by_alertness: BTreeSet<(Alertness, GroupId)>,
    /// The groups whose last search for victims failed. Any change may make that search worth
    /// repeating.
    pub searchers: BTreeSet<GroupId>,
    /// The groups that the next round must look at in any case, because it is not known yet
    /// what they are waiting for.
    pub unsettled: Vec<GroupId>,
    last_id: GroupId,
}

/// Says which changes outside a group's project could let the group start. The variants sort from
/// the group that any change could help to the group that none could.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alertness {
    Always,
    /// It waits for a node to gain capacity, and then to have this many millionths of a GPU free.
    ToFreeGpu(u64),
    Never,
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
    /// The nodes that one of the members has reserved. A project has at most one reservation.
    pub reservation: Option<Arc<Reservation>>,
    pub alertness: Alertness,
    /// Whether it is in [`Groups::searchers`].
    pub is_searcher: bool,
}

/// What is known about running a group's workloads in one of its pools.
#[derive(Clone)]
pub struct PoolChoice {
    pub pool: PoolId,
    /// The least that one workload would be charged for its minimum of pods.
    pub request: Amounts,
    /// What one workload would be charged at its maximum of replicas.
    demand: Amounts,
    /// What its minimum of pods would be charged on the pool's largest GPUs.
    estimate: Amounts,
    pub barrier: Option<Barrier>,
    pub failures: Failures,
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
    fn new(placer: Placer<'_>) -> Self {
        let Placer { pool, shape, .. } = placer;
        let min_charge = placer.min_charge();
        let estimate = pool.estimate(shape, shape.0.min_replicas);
        let request = min_charge.unwrap_or(estimate);
        Self {
            pool: pool.id,
            request,
            demand: request + pool.estimate(shape, shape.0.max_replicas) - estimate,
            estimate,
            barrier: match min_charge {
                Some(_) => cap_barrier(placer, &request),
                None => Some(Barrier::NeverFits),
            },
            failures: Failures::default(),
        }
    }

    /// `machines` are the nodes that have been added, removed or changed.
    fn reevaluate(&mut self, placer: Placer<'_>, machines: &BTreeSet<NodeId>) {
        let pool = placer.pool;
        if self.barrier == Some(Barrier::NeverFits) {
            // Looking at the whole pool again is worth it only if one of these nodes could help.
            let could_help = pool
                .hosts_of(machines.iter().copied())
                .any(|host| placer.roles().any(|role| placer.fits_empty_node(host, role.needs)));
            if could_help {
                *self = Self::new(placer);
            } else {
                self.request = pool.estimate(placer.shape, placer.shape.0.min_replicas);
            }
        } else if machines.is_empty() {
            self.barrier = cap_barrier(placer, &self.request);
        } else {
            // The changed nodes are in the pool's journal of gains, so the failures stay usable,
            // unless the request now amounts to a different part of a GPU.
            let previous = mem::replace(self, Self::new(placer));
            if (self.request, self.estimate) == (previous.request, previous.estimate) {
                self.failures = previous.failures;
            }
        }
        // Nothing keeps the failures up to date while there is a barrier.
        if self.barrier.is_some() {
            self.failures = Failures::default();
        }
    }

    /// Returns what one of the group's workloads adds to its queues' demand in this pool.
    fn counted_demand(&self) -> Amounts {
        if self.barrier.is_none() { self.demand } else { Amounts::ZERO }
    }
}

fn cap_barrier(placer: Placer<'_>, request: &Amounts) -> Option<Barrier> {
    let mut caps = placer.pool.caps(placer.project, placer.shape);
    caps.find_map(|usage| usage.without(usage.held).violation(request)).map(Barrier::ExceedsCap)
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

    /// Returns each feasible choice, with a placer and the group's reservation. The placer may use
    /// every node that any of the members may, so if it finds too little capacity, no member fits.
    pub fn feasible_choices_mut<'a>(
        &'a mut self,
        pools: &'a BTreeMap<PoolId, Pool>,
    ) -> impl Iterator<Item = (Placer<'a>, &'a mut PoolChoice, Option<&'a Reservation>)> {
        let reservation = self.reservation.as_deref();
        let owner = WorkloadId(reservation.map_or(0, |reservation| reservation.workload_id));
        let shape = Shape(&self.needs);
        let project = self.project;
        self.choices.iter_mut().filter(|choice| choice.barrier.is_none()).filter_map(
            move |choice| {
                let placer = Placer::new(pools.get(&choice.pool)?, shape, project, owner);
                Some((placer, choice, reservation))
            },
        )
    }

    fn evaluate_pools(&mut self, pools: &BTreeMap<PoolId, Pool>) {
        let pools = self.shape().pools().filter_map(|id| pools.get(&id));
        let placers = pools.map(|pool| self.placer(pool, WorkloadId::default()));
        self.choices = placers.map(PoolChoice::new).collect();
    }

    fn reevaluate(&mut self, pools: &mut BTreeMap<PoolId, Pool>, machines: &BTreeSet<NodeId>) {
        for choice in &mut self.choices {
            let Some(pool) = pools.get_mut(&choice.pool) else { continue };
            let before = choice.counted_demand().times(self.member_count);
            let placer = Placer::new(pool, Shape(&self.needs), self.project, WorkloadId::default());
            choice.reevaluate(placer, machines);
            let after = choice.counted_demand().times(self.member_count);
            if after != before {
                pool.update_queues(self.project, |queue| {
                    queue.waiting = queue.waiting - before + after;
                });
            }
        }
    }

    /// Counts one member as demand in every pool where it could run.
    fn update_demand(&self, update: Update, pools: &mut BTreeMap<PoolId, Pool>) {
        for choice in self.feasible_choices() {
            if let Some(pool) = pools.get_mut(&choice.pool) {
                pool.update_queues(self.project, |queue| {
                    update.apply(&mut queue.waiting, choice.demand);
                });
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
                reservation: None,
                alertness: Alertness::Always,
                is_searcher: false,
            };
            group.evaluate_pools(pools);
            group
        });

        group.member_count += 1;
        group.update_demand(Update::Add, pools);
        if !workload.has_live_pods() {
            group.ready.insert(workload.id());
            group.ready_by_wait.insert((workload.waiting_since, workload.id()));
        }
        // The owner of a reservation may use nodes and evict work that the other members may not.
        if workload.reservation.is_some() {
            group.reservation.clone_from(&workload.reservation);
            for choice in &mut group.choices {
                choice.failures = Failures::default();
            }
        }
        // The next round must look at a group that had no other ready member, and at one that has
        // gained a reservation, because no recorded failure covers this workload.
        if group.ready.len() <= 1 || workload.reservation.is_some() {
            self.by_alertness.remove(&(mem::replace(&mut group.alertness, Alertness::Always), id));
            self.by_alertness.insert((Alertness::Always, id));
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
        group.update_demand(Update::Remove, pools);
        // The next search may be for the reservation's owner, which may evict more.
        if group.reservation.is_some() {
            for choice in &mut group.choices {
                choice.failures.eviction = None;
            }
        }
        group.reservation.take_if(|reservation| reservation.workload_id == workload.0);
        group.ready.remove(&workload);
        group.ready_by_wait.remove(&(waiting_since, workload));
        if group.member_count == 0 {
            if let Some(ids_in_project) = self.ids.get_mut(&group.project) {
                ids_in_project.remove(&group.needs);
            }
            self.by_alertness.remove(&(group.alertness, id));
            self.searchers.remove(&id);
            self.by_id.remove(&id);
        }
    }

    /// Recomputes every group's requests and barriers, after nodes or queues were reconfigured.
    /// `machines` are the nodes that have been added, removed or changed.
    pub(super) fn reevaluate(
        &mut self,
        pools: &mut BTreeMap<PoolId, Pool>,
        machines: &BTreeSet<NodeId>,
    ) {
        self.ids.retain(|_, ids_in_project| !ids_in_project.is_empty());
        for group in self.by_id.values_mut() {
            group.reevaluate(pools, machines);
        }
    }

    /// Returns the groups that have this alertness or a lower one.
    pub fn alert_up_to(&self, alertness: Alertness) -> impl Iterator<Item = GroupId> {
        self.by_alertness.range(..=(alertness, GroupId::MAX)).map(|(_, id)| *id)
    }

    pub fn set_alertness(&mut self, id: GroupId, alertness: Alertness) {
        if let Some(group) = self.by_id.get_mut(&id) {
            self.by_alertness.remove(&(mem::replace(&mut group.alertness, alertness), id));
            self.by_alertness.insert((alertness, id));
        }
    }

    pub fn set_searcher(&mut self, id: GroupId, is_searcher: bool) {
        if let Some(group) = self.by_id.get_mut(&id) {
            group.is_searcher = is_searcher;
            let update = if is_searcher { Update::Add } else { Update::Remove };
            update.apply_to_set(&mut self.searchers, id);
        }
    }

    pub fn failures_mut(&mut self, group: GroupId, pool: PoolId) -> Option<&mut Failures> {
        let mut choices = self.by_id.get_mut(&group)?.choices.iter_mut();
        Some(&mut choices.find(|choice| choice.pool == pool)?.failures)
    }

    pub fn ids_in(&self, project: ProjectId) -> impl Iterator<Item = GroupId> {
        self.ids.get(&project).map(BTreeMap::values).unwrap_or_default().copied()
    }

    pub fn of_project(&self, project: ProjectId) -> impl Iterator<Item = &Group> {
        self.ids_in(project).filter_map(|id| self.by_id.get(&id))
    }
}
