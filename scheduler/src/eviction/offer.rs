//! What it would take to fit one more pod on one node.

use allot_bus_schemas::PodNeeds;
use allot_domain::{
    Amounts,
    workloads::{Pod, Workload},
};
use smallvec::SmallVec;

use super::{
    Grounds,
    judge::{Rank, Released, TIERS, Tier, Verdict},
    search::Search,
};
use crate::index::{Host, Queue, Room, Running, VictimKey};

/// Trying each tenant as the last victim is quadratic, so it is done only on nodes with few.
const MAX_TO_REORDER: usize = 32;

/// What is evicted in one piece: a whole workload, or one of an elastic workload's extra replicas.
#[derive(Clone)]
pub struct Unit<'a> {
    pub workload: &'a Workload,
    pub running: &'a Running,
    pub project: &'a Queue,
    pub replica: Option<u32>,
    pub key: VictimKey,
    pub guest: bool,
    /// What its project gets back.
    pub holds: Amounts,
    /// Its pods on the node being considered.
    here: SmallVec<[&'a Pod; 2]>,
}

pub struct Offer<'a> {
    /// In the order in which they are judged.
    pub units: Vec<Unit<'a>>,
    /// Of the least expendable of them.
    pub rank: Rank,
}

impl<'a> Search<'a> {
    pub(super) fn offer(&self, host: &Host, pod: &PodNeeds) -> Option<Offer<'a>> {
        let placer = &self.case.placer;
        if !placer.admits(host, pod, self.draft.horizon) {
            return None;
        }
        if placer.fits(host, self.draft.room(host), pod) {
            return Some(Offer { units: Vec::new(), rank: Rank::default() });
        }
        let units = self.units_on(host);
        if !placer.fits(host, &self.room_without(host, units.iter()), pod) {
            return None;
        }
        // A side stops owing once it is back at its share, so a large tenant may only be allowed to go if small ones stay.
        let lasts = units.iter().filter(|_| units.len() <= MAX_TO_REORDER).map(Some);
        let taken =
            [None].into_iter().chain(lasts).find_map(|last| self.pick(host, pod, &units, last))?;
        Some(Offer { rank: self.rank_of(&taken)?, units: taken.into_iter().cloned().collect() })
    }

    /// Whether an earlier offer of a node that has not changed is as good now, after evictions elsewhere.
    pub(super) fn still_stands(&self, offer: &Offer<'a>) -> bool {
        let units: Vec<_> = offer.units.iter().collect();
        units.iter().all(|unit| unit.running.extras == 0)
            && self.rank_of(&units) == Some(offer.rank)
    }

    /// Takes units tier by tier until the pod fits, then puts back those that were not needed.
    fn pick<'u>(
        &self,
        host: &Host,
        pod: &PodNeeds,
        units: &'u [Unit<'a>],
        last: Option<&'u Unit<'a>>,
    ) -> Option<Vec<&'u Unit<'a>>> {
        let mut taken: Vec<&Unit<'a>> = Vec::new();
        let mut released = self.released.clone();
        let mut room = self.room_without(host, last.into_iter());
        let mut waiting: Vec<_> =
            units.iter().filter(|unit| last.is_none_or(|last| !last.overlaps(unit))).collect();
        // The units are in order of tier, and a tier only rises as others go.
        let first = self.verdict(units.first()?, &released)?.tier;
        for tier in TIERS.into_iter().filter(|tier| *tier >= first) {
            let mut place = 0;
            while place < waiting.len() && !self.case.placer.fits(host, &room, pod) {
                let unit = waiting[place];
                let may_go = |unit: &Unit<'_>, released: &Released| {
                    self.verdict(unit, released).map(|verdict| verdict.tier)
                };
                let allowed = may_go(unit, &released).is_some_and(|own| own <= tier)
                    && self.keeps_minimum(unit, taken.iter().chain(&last).copied());
                place += 1;
                if !allowed {
                    continue;
                }
                let holds = unit.beyond(&taken);
                released.change(unit.project, |total| *total += holds);
                if last.is_some_and(|last| may_go(last, &released).is_none()) {
                    released.change(unit.project, |total| *total -= holds);
                    continue;
                }
                unit.leave(host, &mut room, &taken);
                taken.push(unit);
                place -= 1;
                waiting.remove(place);
            }
        }
        if !self.case.placer.fits(host, &room, pod) {
            return None;
        }
        taken.extend(last);
        // The last one taken is always needed.
        for place in (0..taken.len().saturating_sub(1)).rev() {
            let unit = taken.remove(place);
            let mut with_it = room.clone();
            if unit.running.extras == 0 {
                unit.here.iter().for_each(|pod| {
                    host.take(&mut with_it, unit.workload.shape().pod(pod.index), &pod.gpus)
                });
            } else {
                with_it = self.room_without(host, taken.iter().copied());
            }
            if self.case.placer.fits(host, &with_it, pod) {
                room = with_it;
            } else {
                taken.insert(place, unit);
            }
        }
        Some(taken)
    }

    fn room_without<'u>(&self, host: &Host, units: impl Iterator<Item = &'u Unit<'a>>) -> Room
    where
        'a: 'u,
    {
        let mut room = self.draft.room(host).clone();
        let mut gone: SmallVec<[&Unit<'_>; 16]> = SmallVec::new();
        for unit in units {
            unit.leave(host, &mut room, &gone);
            if unit.running.extras > 0 {
                gone.push(unit);
            }
        }
        room
    }

    /// Of the least expendable, if each may go once those before it have.
    fn rank_of(&self, units: &[&Unit<'a>]) -> Option<Rank> {
        let (mut released, mut worst) = (self.released.clone(), None);
        for (place, unit) in units.iter().enumerate() {
            worst = worst.max(Some(self.judge.rank(
                self.verdict(unit, &released)?.tier,
                unit.project,
                unit.key,
            )));
            released.change(unit.project, |total| *total += unit.beyond(&units[..place]));
        }
        worst
    }

    pub(super) fn verdict(&self, unit: &Unit<'_>, released: &Released) -> Option<Verdict> {
        self.judge.verdict(unit.project, unit.key.priority, unit.guest, unit.holds, released)
    }

    /// Whether the unit is whole, or its workload has an extra replica left to give.
    fn keeps_minimum<'u>(&self, unit: &Unit<'_>, taken: impl Iterator<Item = &'u Unit<'a>>) -> bool
    where
        'a: 'u,
    {
        let id = unit.workload.id();
        // A workload that goes whole has none left.
        let here = taken
            .filter(|other| other.workload.id() == id)
            .map(|other| other.replica.map_or(unit.running.extras, |_| 1));
        unit.replica.is_none() || self.extras_taken(id) + here.sum::<u32>() < unit.running.extras
    }

    /// The node's tenants that could go as things stand, the most expendable first.
    fn units_on(&self, host: &Host) -> Vec<Unit<'a>> {
        let state = self.case.state;
        let Some(node) = state.nodes.get(&host.id()) else { return Vec::new() };
        let pods: SmallVec<[_; 16]> =
            state.pods_on(node).filter(|(workload, pod)| self.remains(workload, pod)).collect();
        let mut units = Vec::new();
        for tenancy in pods.chunk_by(|a, b| a.0.id() == b.0.id()) {
            let workload = tenancy[0].0;
            let guest = |pod: &Pod| {
                pod.guest_of == Some(self.case.placer.workload) && host.reserved_by == pod.guest_of
            };
            let mut add = |replica, pods: &[(&'a Workload, &'a Pod)]| {
                let here: SmallVec<[&Pod; 2]> = pods.iter().map(|(_, pod)| *pod).collect();
                let unit = self.unit(workload, replica, here.iter().any(|pod| guest(pod)));
                units.extend(unit.map(|unit| Unit { here, ..unit }));
            };
            let replica_of = |(_, pod): &(_, &Pod)| workload.shape().replica_of(pod.index);
            if workload.shape().is_elastic() {
                for pods in tenancy.chunk_by(|a, b| replica_of(a) == replica_of(b)).rev() {
                    replica_of(&pods[0]).into_iter().for_each(|replica| add(Some(replica), pods));
                }
            }
            add(None, tenancy);
        }
        let mut ranked: Vec<_> = (units.into_iter().filter(|unit| self.could_restart(unit, host)))
            .filter_map(|unit| {
                Some((
                    self.judge.rank(
                        self.verdict(&unit, &self.released)?.tier,
                        unit.project,
                        unit.key,
                    ),
                    unit,
                ))
            })
            .collect();
        ranked.sort_by_key(|(rank, _)| Rank {
            source: if rank.tier == Tier::Restarted { 0 } else { rank.source },
            ..*rank
        });
        ranked.into_iter().map(|(_, unit)| unit).collect()
    }

    /// `None` if it is not preemptible, is too young, was restarted too recently, or is no extra replica.
    pub(super) fn unit(
        &self,
        workload: &'a Workload,
        replica: Option<u32>,
        guest: bool,
    ) -> Option<Unit<'a>> {
        let (id, pool) = (workload.id(), self.case.placer.pool);
        let running = self.case.entries.get(&id)?.running.as_deref()?;
        let key = VictimKey { whole: replica.is_none(), ..running.key? };
        let (holds, placed_at) = match replica {
            None => (running.held - self.already_released(id), workload.placed_at),
            Some(_) if self.extras_taken(id) >= running.extras => return None,
            Some(replica) => {
                let pods =
                    || workload.shape().pods_of(replica).filter_map(|index| workload.pod(index));
                (pods().map(|pod| workload.charge_of(pod)).sum(), pods().next()?.placed_at)
            }
        };
        let project = pool.projects.get(&workload.project())?;
        let unit =
            Unit { workload, running, project, replica, key, guest, holds, here: SmallVec::new() };

        let of_age =
            self.judge.grounds == Grounds::GuestsOfAnyAge || self.case.is_of_age(placed_at);
        let is_resting =
            self.judge.grounds == Grounds::Consolidation && !self.case.may_restart(workload);
        if !of_age || is_resting || self.judge.exempt.contains(&id) {
            return None;
        }
        Some(unit)
    }

    /// A quick test that rules out most of the restarts that would fail. A workload restarts whole.
    fn could_restart(&self, unit: &Unit<'_>, host: &Host) -> bool {
        let elsewhere = || self.case.placer.pool.by_gpu.most_free(Some(host.id())) + 1;
        self.judge.grounds != Grounds::Consolidation
            || (unit.replica.is_none()
                && unit
                    .here
                    .iter()
                    .all(|pod| pod.gpus.len() == 1 || u64::from(pod.gpu_charge) <= elsewhere()))
    }
}

impl Unit<'_> {
    /// A whole workload overlaps its own replicas.
    fn overlaps(&self, other: &Self) -> bool {
        self.workload.id() == other.workload.id()
            && (self.replica.is_none() || other.replica.is_none() || self.replica == other.replica)
    }

    /// What it holds that the units before it have not already released.
    fn beyond(&self, before: &[&Self]) -> Amounts {
        if self.running.extras == 0 {
            return self.holds;
        }
        self.holds
            - before.iter().filter(|other| self.overlaps(other)).map(|other| other.holds).sum()
    }

    fn leave(&self, host: &Host, room: &mut Room, before: &[&Self]) {
        let shape = self.workload.shape();
        for pod in &self.here {
            let covers = |other: &&Self| {
                self.overlaps(other) && other.here.iter().any(|own| own.index == pod.index)
            };
            if self.running.extras == 0 || !before.iter().any(covers) {
                host.give_back(room, shape.pod(pod.index), &pod.gpus);
            }
        }
    }
}
