//! Finding a node for each pod of the newcomer, and the victims that this takes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use allot_bus_schemas::{Eviction, PodPlacement};
use allot_domain::{
    Amounts, NodeId, WorkloadId,
    workloads::{Pod, Workload},
};

use super::{
    Case, Plan,
    judge::{Judge, Rank, Released, Tier, Verdict},
    offer::{Offer, Unit},
};
use crate::{
    index::{Horizon, Host, VictimKey},
    placement::{Batch, Draft},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Preference {
    Expendable,
    FewestGpus,
}

/// Of an offer, or of a whole search. Lower is better, and the fields are in order of importance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// `gpus` again, if the fewest GPUs are preferred above all.
    gpus_first: u128,
    /// Of the least expendable victim: its tier and project, whether it goes whole, and its priority.
    class: (Tier, usize, bool, u32),
    gpus: u128,
    /// Each victim pays for a restart, so of two ways to free as much, the one with fewer wins.
    victims: usize,
    key: VictimKey,
}

impl Cost {
    fn new(Rank { tier, source, key }: Rank, gpus: u128, victims: usize) -> Self {
        Self { gpus_first: 0, class: (tier, source, key.whole, key.priority), gpus, victims, key }
    }

    pub fn is_as_mild_as(&self, other: &Self) -> bool {
        self.class.0 <= other.class.0 && self.class.2 <= other.class.2 && self.gpus <= other.gpus
    }

    /// No offer that includes this victim costs less.
    fn at_least(rank: Rank) -> Self {
        Self::new(rank, if rank.key.whole { rank.key.gpu.into() } else { 0 }, 1)
    }
}

pub struct Victim<'a> {
    pub unit: Unit<'a>,
    pub rank: Rank,
    /// All that it takes away, on every node.
    pub pods: Vec<&'a Pod>,
}

/// What the victims so far take from one workload.
#[derive(Default)]
struct Taken {
    whole: bool,
    replicas: BTreeSet<u32>,
    amounts: Amounts,
}

pub struct Search<'a> {
    pub(super) case: &'a Case<'a>,
    pub(super) judge: Judge<'a>,
    preference: Preference,
    /// With the victims gone and the newcomer's pods in place.
    pub(super) draft: Draft,
    pub(super) placed: Vec<PodPlacement>,
    pub(super) victims: Vec<Victim<'a>>,
    pub(super) released: Released,
    taken: BTreeMap<WorkloadId, Taken>,
}

impl<'a> Search<'a> {
    pub fn new(case: &'a Case<'a>, judge: Judge<'a>, preference: Preference) -> Self {
        let (placed, victims, released, taken) = Default::default();
        Self {
            case,
            judge,
            preference,
            draft: Draft::new(Horizon::Later),
            placed,
            victims,
            released,
            taken,
        }
    }

    /// If it fails, it says whom it had chosen by then.
    pub fn run(mut self, among: Option<&[&'a Host]>) -> Result<Self, Vec<WorkloadId>> {
        match self.find_victims(among) {
            Some(()) => Ok(self),
            None => Err(self.victims.iter().map(|victim| victim.unit.workload.id()).collect()),
        }
    }

    fn find_victims(&mut self, among: Option<&[&'a Host]>) -> Option<()> {
        let placer = self.case.placer;
        for mut batch in placer.batches(&placer.minimum()) {
            let free = placer.fill(&mut self.draft, batch.needs, &batch.pods, among);
            batch.pods.drain(..free.len());
            self.placed.extend(free);
            self.clear_nodes(&batch, among)?;
        }
        self.get_under_ceilings()?;
        self.spare();
        (!self.victims.is_empty() && self.judge.allows_charge(&self.charge())).then_some(())
    }

    /// Nodes are looked at only once one of their tenants comes up in the order of victims, since a node can cost no
    /// less than its most expendable tenant. So a small reclaim looks at few nodes, however large the pool.
    fn clear_nodes(&mut self, batch: &Batch<'a>, among: Option<&[&'a Host]>) -> Option<()> {
        let pool = self.case.placer.pool;
        let allowed: Option<BTreeSet<NodeId>> =
            among.map(|hosts| hosts.iter().map(|host| host.id()).collect());
        let lazily = among.is_none() && self.preference == Preference::Expendable;
        let mut unseen = lazily.then(|| self.judge.in_order()).into_iter().flatten().peekable();
        let mut seen: BTreeSet<NodeId> = match &allowed {
            _ if batch.pods.is_empty() => return Some(()),
            Some(allowed) => allowed.clone(),
            None if lazily => self.reserved_nodes().collect(),
            None => pool.hosts.keys().copied().collect(),
        };
        // Every cost in the heap is a lower bound, and is checked when it comes to the top.
        let mut heap: BinaryHeap<_> =
            seen.iter().map(|id| Reverse((Cost::default(), *id))).collect();

        let mut offers: BTreeMap<NodeId, Offer<'a>> = BTreeMap::new();
        let mut pods = batch.pods.iter().peekable();
        while let Some(&&index) = pods.peek() {
            let best = heap.peek().map(|Reverse((cost, _))| *cost);
            if let Some((rank, project)) =
                unseen.next_if(|(rank, _)| best.is_none_or(|best| Cost::at_least(*rank) < best))
            {
                let nodes = self
                    .case
                    .entries
                    .get(&rank.key.workload.0)
                    .and_then(|entry| entry.running.as_ref())
                    .into_iter()
                    .flat_map(|running| &running.nodes);
                let mut new = nodes.copied().filter(|id| !seen.contains(id)).peekable();
                if new.peek().is_some()
                    && self
                        .judge
                        .verdict(project, 0, false, Amounts::ZERO, &self.released)
                        .is_some()
                {
                    let new: Vec<_> = new.collect();
                    heap.extend(
                        new.into_iter()
                            .filter(|id| seen.insert(*id))
                            .map(|id| Reverse((Cost::at_least(rank), id))),
                    );
                }
                continue;
            }
            let Reverse((bound, id)) = heap.pop()?;
            let Some(host) = pool.hosts.get(&id) else { continue };
            let earlier = offers.remove(&id).filter(|offer| self.still_stands(offer));
            let Some(offer) = earlier.or_else(|| self.offer(host, batch.needs)) else { continue };
            let cost = self.cost_of(&offer);
            let rival = heap.peek().is_some_and(|Reverse(rival)| *rival < (cost, id))
                || unseen.peek().is_some_and(|(rank, _)| Cost::at_least(*rank) < cost);
            if cost > bound && rival {
                heap.push(Reverse((cost, id)));
                offers.insert(id, offer);
                continue;
            }

            let mut vacated = BTreeSet::from([id]);
            for unit in offer.units {
                vacated.extend(self.evict(unit)?.pods.iter().map(|pod| pod.node));
            }
            self.placed.push(self.case.placer.put(&mut self.draft, host, index)?);
            pods.next();
            vacated.iter().for_each(|id| drop(offers.remove(id)));
            vacated.retain(|id| allowed.as_ref().is_none_or(|allowed| allowed.contains(id)));
            heap.extend(vacated.iter().map(|id| Reverse((Cost::default(), *id))));
            seen.extend(vacated);
        }
        Some(())
    }

    fn reserved_nodes(&self) -> impl Iterator<Item = NodeId> {
        let holder = self.case.state.workloads.get(&self.case.placer.workload);
        holder
            .and_then(|holder| holder.reservation.as_ref())
            .into_iter()
            .flat_map(|r| &r.node_ids)
            .copied()
            .map(NodeId)
    }

    /// Room on the nodes is not enough if the newcomer's project or department would then hold more than it may.
    fn get_under_ceilings(&mut self) -> Option<()> {
        let charge = self.charge();
        let mut candidates = self.judge.in_order();
        while let Some((queue, resource)) = self.judge.overreach(&charge, &self.released) {
            let (rank, _) = candidates
                .find(|(_, project)| queue.id == project.id || queue.id == project.department.0)?;
            let workload = self.case.state.workloads.get(&rank.key.workload.0)?;
            let extras = workload
                .pods
                .iter()
                .rev()
                .filter_map(|pod| workload.shape().replica_of(pod.index))
                .map(Some);
            let replicas: Vec<_> = if rank.key.whole { vec![None] } else { extras.collect() };
            for replica in replicas {
                let helps = |unit: &Unit<'_>| {
                    unit.holds[resource] > 0 && self.is_untaken(workload, replica)
                };
                let unit = self.unit(workload, replica, false).filter(helps);
                if let Some(unit) =
                    unit.filter(|_| self.judge.overreach(&charge, &self.released).is_some())
                {
                    self.evict(unit);
                }
            }
        }
        Some(())
    }

    pub(super) fn charge(&self) -> Amounts {
        self.case.placer.charge(&self.placed)
    }

    /// Adds a victim, if the rules allow it as things stand.
    fn evict(&mut self, mut unit: Unit<'a>) -> Option<&Victim<'a>> {
        let workload = unit.workload;
        let pods: Vec<_> = match unit.replica {
            Some(replica) => {
                workload.shape().pods_of(replica).filter_map(|index| workload.pod(index)).collect()
            }
            None => workload.pods.iter().filter(|pod| self.remains(workload, pod)).collect(),
        };
        unit.holds = pods.iter().map(|pod| workload.charge_of(pod)).sum();
        let rank =
            self.judge.rank(self.verdict(&unit, &self.released)?.tier, unit.project, unit.key);
        let victim = Victim { unit, rank, pods };
        self.count(&victim, true);
        self.victims.push(victim);
        self.victims.last()
    }

    /// Takes the victim out of the draft and the totals, or puts it back.
    pub(super) fn count(&mut self, victim: &Victim<'a>, gone: bool) {
        let Unit { workload, project, replica, holds, .. } = victim.unit;
        let change = |total: &mut Amounts| if gone { *total += holds } else { *total -= holds };
        self.released.change(project, change);
        let taken = self.taken.entry(workload.id()).or_default();
        change(&mut taken.amounts);
        match replica {
            None => taken.whole = gone,
            Some(replica) if gone => drop(taken.replicas.insert(replica)),
            Some(replica) => drop(taken.replicas.remove(&replica)),
        }
        for pod in &victim.pods {
            if let Some(host) = self.case.placer.pool.hosts.get(&pod.node) {
                let adjust = if gone { Host::give_back } else { Host::take };
                adjust(host, self.draft.room_mut(host), workload.shape().pod(pod.index), &pod.gpus);
            }
        }
    }

    pub(super) fn remains(&self, workload: &Workload, pod: &Pod) -> bool {
        let taken = |taken: &Taken| {
            taken.whole
                || workload
                    .shape()
                    .replica_of(pod.index)
                    .is_some_and(|r| taken.replicas.contains(&r))
        };
        pod.is_held() && !self.taken.get(&workload.id()).is_some_and(taken)
    }

    fn is_untaken(&self, workload: &Workload, replica: Option<u32>) -> bool {
        match replica {
            Some(replica) => workload
                .pod(workload.shape().pods_of(replica).start)
                .is_some_and(|pod| self.remains(workload, pod)),
            None => !self.is_wholly_taken(workload.id()),
        }
    }

    pub(super) fn is_wholly_taken(&self, workload: WorkloadId) -> bool {
        self.taken.get(&workload).is_some_and(|taken| taken.whole)
    }

    pub(super) fn extras_taken(&self, workload: WorkloadId) -> u32 {
        self.taken.get(&workload).map_or(0, |taken| taken.replicas.len() as u32)
    }

    pub(super) fn already_released(&self, workload: WorkloadId) -> Amounts {
        self.taken.get(&workload).map_or(Amounts::ZERO, |taken| taken.amounts)
    }

    fn cost_of(&self, offer: &Offer<'_>) -> Cost {
        self.cost_with(
            offer.units.iter().map(|unit| unit.holds.gpu()).sum(),
            offer.rank,
            offer.units.len(),
        )
    }

    pub fn cost(&self) -> Cost {
        let rank = self.victims.iter().map(|victim| victim.rank).max().unwrap_or_default();
        self.cost_with(self.released.total.gpu(), rank, self.victims.len())
    }

    fn cost_with(&self, gpus: u128, rank: Rank, victims: usize) -> Cost {
        Cost {
            gpus_first: if self.preference == Preference::FewestGpus { gpus } else { 0 },
            ..Cost::new(rank, gpus, victims)
        }
    }

    pub fn into_plan(mut self) -> Plan {
        let placer = self.case.placer;
        let mut released = Released::default();
        let mut evictions: Vec<Eviction> = Vec::new();
        for Victim { unit, rank, pods } in &self.victims {
            let id = unit.workload.id();
            // Replicas of a workload that goes whole are part of that one eviction, and go at its turn.
            let whole = self.is_wholly_taken(id);
            if whole && unit.replica.is_some() {
                continue;
            }
            // Judged again, for the figures as they stand without those who were spared.
            let verdict =
                self.verdict(unit, &released).unwrap_or(Verdict { tier: rank.tier, excess: None });
            released.change(unit.project, |total| {
                *total += if whole { unit.running.held } else { unit.holds }
            });
            let (rule, excess) = (verdict.rule().into(), verdict.excess);
            let pods = pods.iter().map(|pod| pod.index).filter(|_| !whole);
            match evictions.last_mut().filter(|last| (last.workload_id, last.rule) == (id.0, rule))
            {
                Some(last) => last.pods.extend(pods),
                None => {
                    let (for_workload_id, pods) = (placer.workload.0, pods.collect());
                    let workload_id = id.0;
                    evictions.push(Eviction {
                        workload_id,
                        rule,
                        for_workload_id,
                        excess,
                        pods,
                        ..Eviction::default()
                    });
                }
            }
        }
        evictions.iter_mut().for_each(|eviction| eviction.pods.sort_unstable());
        self.placed.sort_by_key(|pod| pod.index);
        // On a reserved node it is a guest, unless it takes over from one who was not: evicting that one must not hand
        // the node to the holder, and displacing guests must not keep the holder waiting for ever.
        let leaving = self.victims.iter().flat_map(|victim| &victim.pods);
        let holders: BTreeSet<_> = leaving
            .filter_map(|pod| {
                placer
                    .pool
                    .hosts
                    .get(&pod.node)?
                    .reserved_by
                    .filter(|holder| pod.guest_of != Some(*holder))
            })
            .collect();
        self.placed
            .iter_mut()
            .filter(|pod| holders.contains(&WorkloadId(pod.guest_of)))
            .for_each(|pod| pod.guest_of = 0);
        Plan { room: placer.placement(self.placed, [].into_iter()), evictions, moves: Vec::new() }
    }
}
