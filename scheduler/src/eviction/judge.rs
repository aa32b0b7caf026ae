//! Who may be evicted for whom, and who should go first.

use std::{cmp::Reverse, collections::BTreeMap, ops::Bound, rc::Rc};

use allot_bus_schemas::{EvictionRule, Excess, Resource};
use allot_domain::{Amounts, ProjectId, RESOURCES, UNLIMITED, WorkloadId};

use super::Case;
use crate::index::{Cap, Queue, VictimKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grounds {
    /// Anyone preemptible, to start again elsewhere.
    Consolidation,
    /// Reclaim from other projects, and priority within its own. A holder's guests go first.
    Rules,
    Guests,
    /// Only to learn whether the minimum runtime is all that stands in the way.
    GuestsOfAnyAge,
}

/// Victims are taken in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    #[default]
    Guest,
    Restarted,
    /// Its side is above its fair share, and so is the project itself.
    FarAboveShare,
    AboveShare,
    AboveQuota,
    /// It has no quota of the CPU or memory that the taker is owed.
    Unlimited,
    LowerPriority,
}

pub const TIERS: [Tier; 7] = [
    Tier::Guest,
    Tier::Restarted,
    Tier::FarAboveShare,
    Tier::AboveShare,
    Tier::AboveQuota,
    Tier::Unlimited,
    Tier::LowerPriority,
];

/// How expendable a victim is. The least goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub tier: Tier,
    /// Its project's place among those that can give.
    pub source: usize,
    pub key: VictimKey,
}

#[derive(Clone, Copy)]
pub struct Verdict {
    pub tier: Tier,
    pub excess: Option<Excess>,
}

impl Verdict {
    pub fn rule(&self) -> EvictionRule {
        match self.tier {
            Tier::Guest => EvictionRule::Guest,
            Tier::Restarted => EvictionRule::Consolidation,
            Tier::FarAboveShare | Tier::AboveShare | Tier::Unlimited => {
                EvictionRule::AboveFairShare
            }
            Tier::AboveQuota => EvictionRule::AboveQuota,
            Tier::LowerPriority => EvictionRule::Priority,
        }
    }
}

/// What the victims so far would release.
#[derive(Clone, Default)]
pub struct Released {
    /// By project and by department.
    by_queue: BTreeMap<u64, Amounts>,
    pub total: Amounts,
}

impl Released {
    pub fn of(&self, queue: &Queue) -> Amounts {
        self.by_queue.get(&queue.id).copied().unwrap_or_default()
    }

    pub fn change(&mut self, project: &Queue, change: impl Fn(&mut Amounts)) {
        change(self.by_queue.entry(project.id).or_default());
        change(self.by_queue.entry(project.department.0).or_default());
        change(&mut self.total);
    }
}

#[derive(Clone)]
pub struct Judge<'a> {
    case: &'a Case<'a>,
    pub grounds: Grounds,
    pub exempt: Vec<WorkloadId>,
    /// The taker's project and department.
    pub taker: [&'a Queue; 2],
    entitled: bool,
    /// The projects that can give something before anyone is evicted, in order.
    sources: Rc<Vec<(Tier, &'a Queue)>>,
    places: Rc<BTreeMap<u64, usize>>,
}

impl<'a> Judge<'a> {
    /// `None` if nobody at all could be evicted.
    pub fn new(case: &'a Case<'a>, grounds: Grounds, exempt: Vec<WorkloadId>) -> Option<Self> {
        let pool = case.placer.pool;
        let taker = pool.queues(case.placer.project)?;
        let entitled = taker[0].is_entitled_to(&case.request);
        let mut judge = Self {
            case,
            grounds,
            exempt,
            taker,
            entitled,
            sources: Rc::default(),
            places: Rc::default(),
        };

        let nothing = Released::default();
        let others = (entitled && grounds != Grounds::Guests)
            .then(|| pool.projects.values())
            .into_iter()
            .flatten();
        let mut sources: Vec<_> =
            (others.filter(|project| project.id != taker[0].id).chain([taker[0]]))
                .filter(|project| judge.candidates(project).next().is_some())
                .filter_map(|project| {
                    Some((judge.verdict(project, 0, false, Amounts::ZERO, &nothing)?.tier, project))
                })
                .collect();
        sources.sort_by_cached_key(|(tier, project)| {
            let department = pool
                .departments
                .get(&project.department)
                .filter(|_| project.department != taker[0].department);
            let own = project.fullness(&project.held);
            (*tier, Reverse((department.map_or(own, |side| side.fullness(&side.held)), own)))
        });
        judge.places = Rc::new(
            sources.iter().enumerate().map(|(place, (_, project))| (project.id, place)).collect(),
        );
        judge.sources = Rc::new(sources);
        (!judge.sources.is_empty() || judge.has_guests()).then_some(judge)
    }

    pub fn has_guests(&self) -> bool {
        let holder = self.case.state.workloads.get(&self.case.placer.workload);
        self.grounds != Grounds::Consolidation
            && holder.is_some_and(|holder| holder.reservation.is_some())
    }

    pub fn rank(&self, tier: Tier, project: &Queue, key: VictimKey) -> Rank {
        Rank { tier, source: self.places.get(&project.id).copied().unwrap_or(usize::MAX), key }
    }

    /// Everyone who might be evicted, guests aside, in order of their rank before any eviction.
    pub fn in_order(&self) -> impl Iterator<Item = (Rank, &'a Queue)> + use<'a> {
        let judge = self.clone();
        (0..self.sources.len()).flat_map(move |source| {
            let (tier, project) = judge.sources[source];
            judge.candidates(project).map(move |key| (Rank { tier, source, key }, project))
        })
    }

    fn candidates(&self, project: &'a Queue) -> impl Iterator<Item = VictimKey> + use<'a> {
        let own = project.id == self.taker[0].id && self.grounds != Grounds::Consolidation;
        let below = if own { self.case.placer.shape.0.priority } else { u32::MAX };
        let (case, any_age) = (self.case, self.grounds == Grounds::GuestsOfAnyAge);
        let keys = [false, true].into_iter().flat_map(move |whole| {
            let started = Reverse(i64::MAX);
            let least = |priority| VictimKey {
                whole,
                priority,
                gpu: 0,
                started,
                workload: Reverse(WorkloadId(u64::MAX)),
            };
            project
                .victims
                .range((Bound::Included(least(0)), Bound::Excluded(least(below))))
                .copied()
        });
        keys.filter(move |key| any_age || case.is_of_age(key.started.0))
    }

    /// Whether a preemptible tenant of this project may go, once `released` has.
    pub fn verdict(
        &self,
        project: &Queue,
        priority: u32,
        guest: bool,
        holds: Amounts,
        released: &Released,
    ) -> Option<Verdict> {
        let plain = |tier| Verdict { tier, excess: None };
        match self.grounds {
            Grounds::Consolidation => ((released.total + holds).gpu() <= self.case.request.gpu())
                .then(|| plain(Tier::Restarted)),
            _ if guest && !self.would_come_back(project, priority) => Some(plain(Tier::Guest)),
            Grounds::Guests | Grounds::GuestsOfAnyAge => None,
            Grounds::Rules if project.id == self.taker[0].id => {
                (priority < self.case.placer.shape.0.priority).then(|| plain(Tier::LowerPriority))
            }
            Grounds::Rules => self.reclaim(project, released).filter(|_| self.entitled),
        }
    }

    fn would_come_back(&self, project: &Queue, priority: u32) -> bool {
        project.id == self.taker[0].id && self.case.placer.yields_at_once_to(priority)
    }

    /// The two sides are compared where their paths through the tree part.
    fn reclaim(&self, project: &Queue, released: &Released) -> Option<Verdict> {
        let [_, department] = self.case.placer.pool.queues(ProjectId(project.id))?;
        let held = |queue: &Queue| queue.held - released.of(queue);
        let (taker, side) = if department.id == self.taker[1].id {
            (self.taker[0], project)
        } else {
            (self.taker[1], department)
        };
        let request = &self.case.request;

        if !taker.is_entitled_to(request) {
            return None;
        }
        let over_promised = RESOURCES.into_iter().any(|resource| {
            let quota = department.terms.quota[resource];
            department.promised[resource] > quota && held(department)[resource] > quota
        });
        // An unlimited GPU quota is an over-promise, and protects no more than the fair share.
        let overdraws =
            |queue: &Queue| queue.has_unlimited_gpus() && held(queue).gpu() > queue.share.gpu();
        let is_exposed = over_promised
            || held(project).above(&project.terms.quota).is_some()
            || overdraws(project)
            || (side.id == department.id && overdraws(department));
        let verdict = |resource: Resource, bound: u128, tier| {
            let narrow = |amount: u128| amount.try_into().unwrap_or(u64::MAX);
            let (held, bound) = (narrow(held(side)[resource]), narrow(bound));
            Verdict {
                tier,
                excess: Some(Excess { queue_id: side.id, resource: resource.into(), held, bound }),
            }
        };
        let above = |bound: &Amounts, tier| {
            let resource = held(side).above(bound).filter(|_| is_exposed)?;
            Some(verdict(resource, bound[resource], tier))
        };
        let far = held(project).above(&project.share).is_some();
        if let Some(verdict) =
            above(&side.share, if far { Tier::FarAboveShare } else { Tier::AboveShare })
        {
            return Some(verdict);
        }
        if !taker.held.stays_within(request, &taker.terms.quota) {
            return None;
        }
        above(&side.terms.quota, Tier::AboveQuota).or_else(|| {
            // Unlimited CPU or memory gives way to a stated quota, for as long as the pool is short of it.
            let shortfall = *request - (self.case.placer.pool.free + released.total);
            let resource = [Resource::Cpu, Resource::Memory].into_iter().find(|&resource| {
                let is_unlimited = |queue: &Queue| queue.terms.quota[resource] == UNLIMITED;
                shortfall[resource] > 0
                    && !is_unlimited(taker)
                    && is_unlimited(side)
                    && is_unlimited(project)
            })?;
            Some(verdict(resource, (held(side) - shortfall)[resource], Tier::Unlimited))
        })
    }

    /// On smaller GPUs the charge can be more than the request, on which its quota and entitlement were tested.
    pub fn allows_charge(&self, charge: &Amounts) -> bool {
        let placer = &self.case.placer;
        let capped = placer.pool.capped(placer.project, charge, placer.shape.0.preemptible, false);
        let as_entitled = |queue: &&Queue| {
            queue.is_entitled_to(charge) || !queue.is_entitled_to(&self.case.request)
        };
        capped.is_none_or(|capped| capped.cap == Cap::Limit)
            && (!self.entitled || self.taker.iter().all(as_entitled))
    }

    /// The first of the taker's queues that would end up holding more than it may, and in what.
    pub fn overreach(
        &self,
        request: &Amounts,
        released: &Released,
    ) -> Option<(&'a Queue, Resource)> {
        let [project, department] = self.taker;
        // Without entitlement a project may swap its own work for more urgent work, but not grow by it.
        let swapping = self.grounds == Grounds::Rules && !self.entitled;
        let capped = |resource| swapping && project.terms.quota[resource] != UNLIMITED;
        let own = project
            .terms
            .limit
            .min(Amounts::from_fn(|r| if capped(r) { project.held[r] } else { UNLIMITED }));
        [(project, own), (department, department.terms.limit)].into_iter().find_map(
            |(queue, ceiling)| {
                // Those who are restarted come back.
                let released = if self.grounds == Grounds::Consolidation {
                    Amounts::ZERO
                } else {
                    released.of(queue)
                };
                Some((queue, (queue.held - released).exceeded_with(request, &ceiling)?))
            },
        )
    }
}
