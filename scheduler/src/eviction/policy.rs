//! The rules of eviction: which work a preemptor (a waiting workload) may evict, and in which
//! order.
//!
//! Only preemptible work that has had its minimum runtime is considered. Within its own project,
//! the preemptor may evict work of a lower priority. From other projects it may *reclaim*, but only
//! if its project stays within its fair share. Reclaim compares two queues: the projects of
//! preemptor and victim if they are in the same department, and otherwise their departments. A
//! workload that has reserved nodes may also evict their *backfill*, the pods that use those nodes
//! in the meantime.
//!
//! Every answer takes into account what the victims so far have [`Released`]. A victim's [`Tier`]
//! can therefore rise as the search goes on, or the victim can become protected.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use allot_bus_schemas::{EvictionRule, Excess, Resource};
use allot_domain::{Amounts, NodeId, ProjectId, RESOURCES, Time, UNLIMITED, WorkloadId};

use super::{Preemptor, candidate::Candidate};
use crate::index::{Cap, Queue, Queues, Reach, Resident, Update, VictimKey, VictimScope};

/// Which kinds of eviction a search may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Any preemptible work may be evicted, provided that it starts again on other nodes.
    Consolidation,
    /// Reclaim from other projects, and preemption by priority in the preemptor's project. Backfill
    /// on the preemptor's reserved nodes goes before either.
    ReclaimAndPriority,
    /// Only backfill on the preemptor's reserved nodes may be evicted.
    Backfill,
    /// Like `Backfill`, but ignoring the minimum runtime. Such a plan is never carried out. It only
    /// shows whether the minimum runtime is all that keeps the preemptor waiting.
    BackfillOfAnyAge,
}

/// Why a victim may be evicted. Victims are taken in the order of these variants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// The victim backfills a node that the preemptor has reserved.
    #[default]
    Backfill,
    /// The victim starts again on other nodes.
    Consolidated,
    /// The compared queue is above its fair share, and so is the victim's project.
    ProjectAboveShare,
    /// The victim's department is above its fair share, although its project is not.
    DepartmentAboveShare,
    /// The compared queue is above its quota, and the preemptor's queue stays within its quota.
    AboveQuota,
    /// The victim's quota of CPU or memory is unlimited, and the preemptor needs that resource
    /// within a finite quota.
    UnlimitedQuota,
    /// The victim is in the preemptor's project, and has a lower priority.
    LowerPriority,
}

impl Tier {
    pub const ALL: [Self; 7] = [
        Self::Backfill,
        Self::Consolidated,
        Self::ProjectAboveShare,
        Self::DepartmentAboveShare,
        Self::AboveQuota,
        Self::UnlimitedQuota,
        Self::LowerPriority,
    ];

    /// Returns the rule that the eviction's event records.
    pub fn rule(self) -> EvictionRule {
        match self {
            Self::Backfill => EvictionRule::Guest,
            Self::Consolidated => EvictionRule::Consolidation,
            Self::ProjectAboveShare | Self::DepartmentAboveShare | Self::UnlimitedQuota => {
                EvictionRule::AboveFairShare
            }
            Self::AboveQuota => EvictionRule::AboveQuota,
            Self::LowerPriority => EvictionRule::Priority,
        }
    }
}

/// How expendable a victim is. The fields are compared in order, and the lowest goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// The position of the victim's project among the projects that can lose work.
    pub project_order: usize,
    pub key: VictimKey,
}

/// Why an eviction is allowed.
#[derive(Clone, Copy)]
pub struct Justification {
    pub tier: Tier,
    /// For reclaim, the queue that holds too much, with its figures.
    pub excess: Option<Excess>,
}

impl From<Tier> for Justification {
    fn from(tier: Tier) -> Self {
        Self { tier, excess: None }
    }
}

/// What the victims chosen so far would release.
#[derive(Clone, Default)]
pub struct Released {
    /// The keys are the ids of both projects and departments.
    by_queue: BTreeMap<u64, Amounts>,
    pub total: Amounts,
}

impl Released {
    pub fn update(&mut self, update: Update, project: &Queue, amounts: Amounts) {
        update.apply(self.by_queue.entry(project.id).or_default(), amounts);
        update.apply(self.by_queue.entry(project.department.0).or_default(), amounts);
        update.apply(&mut self.total, amounts);
    }

    /// Returns what the queue holds once the victims have gone.
    fn remaining_in(&self, queue: &Queue) -> Amounts {
        queue.held - self.by_queue.get(&queue.id).copied().unwrap_or(Amounts::ZERO)
    }
}

/// A project that can lose work, with the tier of its first victim.
#[derive(Clone, Copy)]
struct VictimProject<'a> {
    tier: Tier,
    queue: &'a Queue,
}

/// One of the preemptor's queues that would hold more of a resource than it may.
pub struct Overrun {
    pub queue: u64,
    pub resource: Resource,
}

/// The rules as they apply to one preemptor. It is cloned for each search, so it is cheap to clone.
#[derive(Clone)]
pub struct Policy<'a> {
    preemptor: &'a Preemptor<'a>,
    pub mode: Mode,
    /// Workloads that this search must leave alone, because a search that chose them has failed.
    pub exempt: Vec<WorkloadId>,
    /// The preemptor's project and department.
    pub queues: Queues<'a>,
    /// Whether the preemptor's project stays within its fair share with the request.
    is_entitled: bool,
    /// The projects that have evictable work at the start of the search, in the order in which
    /// victims are taken from them.
    victim_projects: Rc<Vec<VictimProject<'a>>>,
    /// The position of each project in `victim_projects`, by its id.
    project_order: Rc<BTreeMap<u64, usize>>,
}

impl<'a> Policy<'a> {
    /// Returns `None` if nothing at all could be evicted.
    pub fn new(preemptor: &'a Preemptor<'a>, mode: Mode) -> Option<Self> {
        let pool = preemptor.placer.pool;
        let queues = pool.queues(preemptor.placer.project)?;
        if mode != Mode::ReclaimAndPriority {
            return Self::among(preemptor, mode, []);
        }
        match Reach::of(queues, &preemptor.request) {
            Reach::Project | Reach::ProjectUnderDepartmentLimit => {
                Self::among(preemptor, mode, [queues.project])
            }
            Reach::Department => {
                let siblings = queues.department.projects.iter();
                Self::among(preemptor, mode, siblings.filter_map(|id| pool.projects.get(id)))
            }
            Reach::Pool => Self::among(preemptor, mode, pool.projects.values()),
        }
    }

    /// Like [`Self::new`], but looks for victims only in these projects. Backfill on the
    /// preemptor's reserved nodes may still be evicted, whichever project it is from.
    pub fn among(
        preemptor: &'a Preemptor<'a>,
        mode: Mode,
        projects: impl IntoIterator<Item = &'a Queue>,
    ) -> Option<Self> {
        let queues = preemptor.placer.pool.queues(preemptor.placer.project)?;
        let mut policy = Self {
            preemptor,
            mode,
            exempt: Vec::new(),
            queues,
            is_entitled: queues.project.is_entitled_to(&preemptor.request),
            victim_projects: Rc::default(),
            project_order: Rc::default(),
        };
        let projects = policy.find_victim_projects(projects);
        if projects.is_empty() && !policy.may_evict_backfill() {
            return None;
        }
        let order = projects.iter().enumerate().map(|(order, project)| (project.queue.id, order));
        policy.project_order = Rc::new(order.collect());
        policy.victim_projects = Rc::new(projects);
        Some(policy)
    }

    /// A quick test, which holds for every pod that may be evicted and for some that may not.
    pub fn might_evict(&self, resident: &Resident) -> bool {
        let preemptor = self.preemptor;
        let placer = &preemptor.placer;
        let is_within_reach = if self.mode == Mode::Consolidation {
            preemptor.might_move(resident)
        } else if resident.backfill_for == Some(placer.workload) {
            true
        } else if resident.project == placer.project && resident.priority >= placer.shape.0.priority
        {
            false
        } else {
            self.project_order.contains_key(&resident.project.0)
        };
        is_within_reach
            && (self.mode == Mode::BackfillOfAnyAge
                || preemptor.has_had_min_runtime(resident.placed_at))
    }

    /// Returns the nodes on which something might be evicted.
    pub fn nodes_with_victims(&self) -> BTreeSet<NodeId> {
        // If several projects can lose work, each may free only a part of what a pod needs.
        let has_one_project = self.victim_projects.len() == 1;
        let min_gpu = if has_one_project { self.preemptor.placer.smallest_pod_gpu() } else { 0 };
        let projects = self.victim_projects.iter();
        let nodes = projects
            .flat_map(|project| project.queue.victim_nodes.that_would_free(min_gpu, u32::MAX));
        nodes.chain(self.preemptor.reserved_nodes()).collect()
    }

    /// Lists the projects that can lose work: by tier, and then the furthest above its share first.
    fn find_victim_projects(
        &self,
        among: impl IntoIterator<Item = &'a Queue>,
    ) -> Vec<VictimProject<'a>> {
        let pool = self.preemptor.placer.pool;
        let nothing_released = Released::default();
        let mut projects = Vec::new();
        for queue in among {
            self.preemptor.effort.add_project();
            if let Some(tier) = self.lowest_tier_in(queue, &nothing_released)
                && self.victims_in(queue).next().is_some()
            {
                projects.push(VictimProject { tier, queue });
            }
        }
        projects.sort_by_cached_key(|VictimProject { tier, queue }| {
            let project_share = queue.dominant_share();
            let compared_share = match pool.departments.get(&queue.department) {
                Some(other) if other.id != self.queues.department.id => other.dominant_share(),
                _ => project_share,
            };
            (*tier, Reverse((compared_share, project_share)), self.is_preemptors_project(queue))
        });
        projects
    }

    fn may_evict_backfill(&self) -> bool {
        self.mode != Mode::Consolidation
            && self.preemptor.workload().is_some_and(|workload| workload.reservation.is_some())
    }

    fn is_preemptors_project(&self, project: &Queue) -> bool {
        project.id == self.queues.project.id
    }

    /// Returns the candidate's rank once `released` has gone, or `None` if it may not be evicted.
    pub fn rank(&self, candidate: &Candidate<'_>, released: &Released) -> Option<Rank> {
        let tier = self.justify(candidate, released)?.tier;
        let order = self.project_order.get(&candidate.project.id);
        Some(Rank { tier, project_order: order.copied().unwrap_or(usize::MAX), key: candidate.key })
    }

    /// Lists all work that might be evicted, with its project, in the order of its rank before any
    /// eviction. Work that may go only because it is backfill is not included.
    pub fn victims_in_order(&self) -> impl Iterator<Item = (Rank, &'a Queue)> + use<'a> {
        let policy = self.clone();
        (0..self.victim_projects.len()).flat_map(move |project_order| {
            let VictimProject { tier, queue } = policy.victim_projects[project_order];
            policy.victims_in(queue).map(move |key| (Rank { tier, project_order, key }, queue))
        })
    }

    /// Lists a project's work that has run long enough, and whose priority does not protect it.
    fn victims_in(&self, project: &'a Queue) -> impl Iterator<Item = VictimKey> + use<'a> {
        let preemptor = self.preemptor;
        let is_by_priority =
            self.is_preemptors_project(project) && self.mode != Mode::Consolidation;
        let protected_priority =
            if is_by_priority { preemptor.placer.shape.0.priority } else { u32::MAX };
        let ignores_min_runtime = self.mode == Mode::BackfillOfAnyAge;

        let lowest_key = |scope, priority| VictimKey {
            scope,
            priority,
            gpu: 0,
            placed_at: Reverse(Time::MAX),
            workload: Reverse(WorkloadId(u64::MAX)),
        };
        [VictimScope::ExtraReplicas, VictimScope::Whole]
            .into_iter()
            .flat_map(move |scope| {
                project.victims.range(lowest_key(scope, 0)..lowest_key(scope, protected_priority))
            })
            .copied()
            .filter(move |key| {
                ignores_min_runtime || preemptor.has_had_min_runtime(key.placed_at.0)
            })
    }

    /// Says why the candidate may be evicted once `released` has gone, or `None` if it may not.
    pub fn justify(&self, candidate: &Candidate<'_>, released: &Released) -> Option<Justification> {
        let project = candidate.project;
        let priority = candidate.key.priority;
        if candidate.is_backfill && self.mode != Mode::Consolidation {
            // There is no point in evicting work that would at once preempt the preemptor in turn.
            let would_return = self.is_preemptors_project(project)
                && self.preemptor.placer.is_preemptible_at_once_by(priority);
            if !would_return {
                return Some(Tier::Backfill.into());
            }
        }
        self.justify_in(project, priority, candidate.releases, released)
    }

    /// Returns the tier of the most expendable work that the project could have, backfill aside.
    pub fn lowest_tier_in(&self, project: &Queue, released: &Released) -> Option<Tier> {
        let lowest_priority = 0;
        Some(self.justify_in(project, lowest_priority, Amounts::ZERO, released)?.tier)
    }

    fn justify_in(
        &self,
        project: &Queue,
        priority: u32,
        releases: Amounts,
        released: &Released,
    ) -> Option<Justification> {
        let preemptor = self.preemptor;
        match self.mode {
            // Consolidation restarts no more GPUs than the preemptor asks for.
            Mode::Consolidation if (released.total + releases).gpu() <= preemptor.request.gpu() => {
                Some(Tier::Consolidated.into())
            }
            Mode::ReclaimAndPriority if self.is_preemptors_project(project) => {
                let is_lower = priority < preemptor.placer.shape.0.priority;
                if is_lower { Some(Tier::LowerPriority.into()) } else { None }
            }
            Mode::ReclaimAndPriority if self.is_entitled => self.justify_reclaim(project, released),
            _ => None,
        }
    }

    fn justify_reclaim(&self, project: &Queue, released: &Released) -> Option<Justification> {
        let pool = self.preemptor.placer.pool;
        let request = &self.preemptor.request;
        let victims_queues = pool.queues(ProjectId(project.id))?;
        // The two queues that are compared: `taker` on the preemptor's side, `giver` on the
        // victim's.
        let (taker, giver) = if victims_queues.department.id == self.queues.department.id {
            (self.queues.project, project)
        } else {
            (self.queues.department, victims_queues.department)
        };
        if !taker.is_entitled_to(request) {
            return None;
        }

        let held = released.remaining_in(giver);
        let justification = |tier, resource: Resource, bound: &Amounts| {
            let saturate = |amount: u128| amount.try_into().unwrap_or(u64::MAX);
            let excess = Excess {
                queue_id: giver.id,
                resource: resource.into(),
                held: saturate(held[resource]),
                bound: saturate(bound[resource]),
            };
            Justification { tier, excess: Some(excess) }
        };
        let is_protected = is_protected_by_quota(victims_queues, giver, released);
        if !is_protected && let Some(resource) = held.above(&giver.share) {
            let tier = match released.remaining_in(project).above(&project.share) {
                Some(_) => Tier::ProjectAboveShare,
                None => Tier::DepartmentAboveShare,
            };
            return Some(justification(tier, resource, &giver.share));
        }

        // The remaining tiers apply only if the preemptor's queue stays within its quota.
        if !taker.held.stays_within(request, &taker.terms.quota) {
            return None;
        }
        if !is_protected && let Some(resource) = held.above(&giver.terms.quota) {
            return Some(justification(Tier::AboveQuota, resource, &giver.terms.quota));
        }

        // Unlimited CPU or memory gives way to a finite quota, as long as the pool is short of it.
        let shortfall = *request - (pool.free + released.total);
        let resource = [Resource::Cpu, Resource::Memory].into_iter().find(|&resource| {
            let is_unlimited = |queue: &Queue| queue.terms.quota[resource] == UNLIMITED;
            shortfall[resource] > 0
                && !is_unlimited(taker)
                && is_unlimited(giver)
                && is_unlimited(project)
        })?;
        Some(justification(Tier::UnlimitedQuota, resource, &(held - shortfall)))
    }

    /// Whether the final charge is still within the preemptor's quota and fair share. Those were
    /// tested with the request, and on smaller GPUs the charge can be higher than that. Limits are
    /// left to [`Self::overrun`], because evictions change what counts against them.
    pub fn allows_charge(&self, charge: &Amounts) -> bool {
        let violation = self.preemptor.placer.cap_violation(charge);
        if violation.is_some_and(|violation| violation.cap == Cap::Quota) {
            return false;
        }
        let loses_entitlement = |queue: &Queue| {
            queue.is_entitled_to(&self.preemptor.request) && !queue.is_entitled_to(charge)
        };
        !(self.is_entitled && self.queues.both().into_iter().any(loses_entitlement))
    }

    /// Returns the first of the preemptor's queues that would hold more than it may with this
    /// charge, once `released` has gone.
    pub fn overrun(&self, charge: &Amounts, released: &Released) -> Option<Overrun> {
        let Queues { project, department } = self.queues;
        let mut project_max = project.terms.limit;
        if self.mode == Mode::ReclaimAndPriority && !self.is_entitled {
            // A project that would exceed its fair share may swap its work for more urgent work,
            // but not grow.
            for resource in RESOURCES {
                if project.terms.quota[resource] != UNLIMITED {
                    project_max[resource] = project_max[resource].min(project.held[resource]);
                }
            }
        }
        let overrun_of = |queue: &Queue, max: &Amounts| {
            let held = match self.mode {
                // The victims of a consolidation start again, so their queues release nothing.
                Mode::Consolidation => queue.held,
                _ => released.remaining_in(queue),
            };
            Some(Overrun { queue: queue.id, resource: held.exceeded_with(charge, max)? })
        };
        overrun_of(project, &project_max)
            .or_else(|| overrun_of(department, &department.terms.limit))
    }
}

/// Whether a project's quota protects its work from reclaim. `giver` is whichever of its two
/// `queues` is being compared.
///
/// A project within its quota is protected, unless that quota cannot be honoured: its department's
/// quota is less than both the sum of its projects' quotas and what it holds, or a GPU quota is
/// unlimited. An unlimited quota protects no more than the fair share.
fn is_protected_by_quota(queues: Queues<'_>, giver: &Queue, released: &Released) -> bool {
    let Queues { project, department } = queues;
    let is_over_promised = RESOURCES.into_iter().any(|resource| {
        let quota = department.terms.quota[resource];
        department.project_quotas[resource] > quota
            && released.remaining_in(department)[resource] > quota
    });
    let is_unlimited_above_share = |queue: &Queue| {
        queue.has_unlimited_gpus() && released.remaining_in(queue).gpu() > queue.share.gpu()
    };
    !is_over_promised
        && released.remaining_in(project).above(&project.terms.quota).is_none()
        && !is_unlimited_above_share(project)
        && !is_unlimited_above_share(giver)
}
