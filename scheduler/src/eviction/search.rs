//! One greedy search that places each pod of the preemptor (the waiting workload), and chooses the
//! victims to evict for it.
//!
//! Pods first go into capacity that is free. Each remaining pod goes to the node whose victims cost
//! least, which is found by a best-first search. Nodes wait in a heap under a lower bound on their
//! cost, and a node's real cost is computed only when it comes to the top. Most nodes never enter
//! the heap: a node costs at least as much as its most expendable workload, so it is added only
//! when that workload comes up in the policy's order of victims. A small reclaim therefore looks at
//! few nodes, however large the pool is.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use allot_bus_schemas::{PodNeeds, PodPlacement};
use allot_domain::{
    Amounts, NodeId, WorkloadId,
    workloads::{Pod, Workload},
};

use super::{
    Preemptor,
    candidate::{Candidate, pods_of_replica},
    node_victims::NodeVictims,
    policy::{Policy, Rank, Released, Tier},
};
use crate::{
    index::{Horizon, Host, Queue, Update, VictimKey, VictimScope},
    placement::{Batch, Overlay},
};

/// What a search minimizes first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Objective {
    /// It evicts the most expendable work, even if that is more work.
    MostExpendable,
    /// It evicts as few GPUs as it can.
    FewestGpus,
}

/// The cost of a set of victims. The fields are compared in order, and lower is better. The fields
/// that describe a single victim describe the least expendable one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// Equal to `gpu` under [`Objective::FewestGpus`], and otherwise 0.
    leading_gpu: u128,
    tier: Tier,
    project_order: usize,
    scope: VictimScope,
    priority: u32,
    /// What all of the victims hold, in millionths of a GPU.
    gpu: u128,
    /// Every victim pays for a restart, so of two ways to free as much, fewer victims are better.
    victim_count: usize,
    key: VictimKey,
}

impl Cost {
    fn new(objective: Objective, rank: Rank, gpu: u128, victim_count: usize) -> Self {
        Self {
            leading_gpu: if objective == Objective::FewestGpus { gpu } else { 0 },
            tier: rank.tier,
            project_order: rank.project_order,
            scope: rank.key.scope,
            priority: rank.key.priority,
            gpu,
            victim_count,
            key: rank.key,
        }
    }

    /// Returns the least that a set of victims can cost if it includes one of this rank.
    fn lower_bound(rank: Rank) -> Self {
        let gpu = match rank.key.scope {
            VictimScope::Whole => rank.key.gpu.into(),
            VictimScope::ExtraReplicas => 0,
        };
        Self::new(Objective::MostExpendable, rank, gpu, 1)
    }

    pub fn is_no_worse_than(&self, other: &Self) -> bool {
        self.tier <= other.tier && self.scope <= other.scope && self.gpu <= other.gpu
    }
}

/// A candidate that the search has chosen.
pub struct Victim<'a> {
    pub candidate: Candidate<'a>,
    pub rank: Rank,
    /// All pods that stop with it, on every node.
    pub pods: Vec<&'a Pod>,
}

/// What the victims so far take from one workload.
#[derive(Default)]
struct Loss {
    is_whole: bool,
    replicas: BTreeSet<u32>,
    released: Amounts,
}

pub struct Search<'a> {
    pub(super) preemptor: &'a Preemptor<'a>,
    pub(super) policy: Policy<'a>,
    objective: Objective,
    /// The pool with the victims gone and the pods in `placed` present.
    pub(super) overlay: Overlay,
    pub(super) placed: Vec<PodPlacement>,
    pub(super) victims: Vec<Victim<'a>>,
    pub(super) released: Released,
    losses: BTreeMap<WorkloadId, Loss>,
}

/// The state of the best-first search over nodes, for one batch of pods.
struct Frontier<'a, Victims> {
    /// The nodes to look at, each under a lower bound on its cost.
    heap: BinaryHeap<Reverse<(Cost, NodeId)>>,
    /// The nodes that have been in the heap.
    seen: BTreeSet<NodeId>,
    /// The victims that were found on each node which was evaluated and then put back in the heap.
    evaluated: BTreeMap<NodeId, NodeVictims<'a>>,
    /// The most expendable victim whose nodes have not been added yet.
    next_victim: Option<(Rank, &'a Queue)>,
    later_victims: Victims,
}

impl<'a> Search<'a> {
    pub fn new(preemptor: &'a Preemptor<'a>, policy: Policy<'a>, objective: Objective) -> Self {
        Self {
            preemptor,
            policy,
            objective,
            overlay: Overlay::new(Horizon::Later),
            placed: Vec::new(),
            victims: Vec::new(),
            released: Released::default(),
            losses: BTreeMap::new(),
        }
    }

    /// Runs the search. Returns `None` if it fails or needs no victim. After a failure,
    /// `self.victims` still has the victims chosen so far.
    ///
    /// `promising` has the nodes on which evicting might help. It is ignored when `among` is `None`
    /// and the objective is [`Objective::MostExpendable`], because the search then finds those
    /// nodes as it goes.
    pub fn run(&mut self, among: Option<&[&'a Host]>, promising: &BTreeSet<NodeId>) -> Option<()> {
        self.preemptor.effort.add_victim_choice();
        let placer = self.preemptor.placer;
        for mut batch in placer.batches(&placer.min_pods()) {
            let placed = placer.place_greedily(&mut self.overlay, batch.needs, &batch.pods, among);
            batch.pods.drain(..placed.len());
            self.placed.extend(placed);
            if !batch.pods.is_empty() {
                self.place_by_evicting(&batch, among, promising)?;
            }
        }
        self.evict_until_within_limits()?;
        self.reprieve();
        if self.victims.is_empty() || !self.policy.allows_charge(&self.charge()) {
            return None;
        }
        Some(())
    }

    /// Places each pod of the batch on the node whose victims cost least at that moment.
    fn place_by_evicting(
        &mut self,
        batch: &Batch<'a>,
        among: Option<&[&'a Host]>,
        promising: &BTreeSet<NodeId>,
    ) -> Option<()> {
        let placer = self.preemptor.placer;
        let allowed: Option<BTreeSet<NodeId>> =
            among.map(|hosts| hosts.iter().map(|host| host.id()).collect());
        let adds_nodes_lazily = allowed.is_none() && self.objective == Objective::MostExpendable;
        let first_nodes: BTreeSet<NodeId> = match &allowed {
            Some(allowed) => allowed.iter().copied().filter(|id| promising.contains(id)).collect(),
            // `victims_in_order` omits the pods that backfill the preemptor's reserved nodes, so
            // those nodes are added at once.
            None if adds_nodes_lazily => self.preemptor.reserved_nodes().collect(),
            None => promising.clone(),
        };
        self.preemptor.effort.add_slot_counts(first_nodes.len());
        let mut victims = self.policy.victims_in_order();
        let mut frontier = Frontier {
            heap: first_nodes.iter().map(|id| Reverse((Cost::default(), *id))).collect(),
            seen: first_nodes,
            evaluated: BTreeMap::new(),
            next_victim: if adds_nodes_lazily { victims.next() } else { None },
            later_victims: victims,
        };

        for &index in &batch.pods {
            let (host, victims) = self.cheapest_node(&mut frontier, batch.needs)?;
            let mut changed_nodes = BTreeSet::from([host.id()]);
            for candidate in victims.candidates {
                let victim = self.evict(candidate)?;
                changed_nodes.extend(victim.pods.iter().map(|pod| pod.node));
            }
            self.placed.push(placer.place_on(&mut self.overlay, host, index)?);

            // A node that has lost a pod may have become cheaper, so it is evaluated afresh.
            for id in changed_nodes {
                frontier.evaluated.remove(&id);
                if allowed.as_ref().is_none_or(|allowed| allowed.contains(&id)) {
                    frontier.heap.push(Reverse((Cost::default(), id)));
                    frontier.seen.insert(id);
                }
            }
        }
        Some(())
    }

    /// Takes the node with the cheapest victims for one pod out of the frontier.
    fn cheapest_node(
        &self,
        frontier: &mut Frontier<'a, impl Iterator<Item = (Rank, &'a Queue)>>,
        pod: &PodNeeds,
    ) -> Option<(&'a Host, NodeVictims<'a>)> {
        loop {
            self.add_promising_nodes(frontier);
            let Reverse((lower_bound, id)) = frontier.heap.pop()?;
            let Some(host) = self.preemptor.placer.pool.hosts.get(&id) else { continue };
            let victims = match frontier.evaluated.remove(&id) {
                Some(victims) if self.are_still_valid(&victims) => Some(victims),
                _ => self.victims_on(host, pod),
            };
            let Some(victims) = victims else { continue };

            let gpu = victims.candidates.iter().map(|candidate| candidate.releases.gpu()).sum();
            let cost = Cost::new(self.objective, victims.rank, gpu, victims.candidates.len());
            let another_may_be_cheaper =
                frontier.heap.peek().is_some_and(|Reverse(other)| *other < (cost, id))
                    || frontier.next_victim.is_some_and(|(rank, _)| Cost::lower_bound(rank) < cost);
            if cost <= lower_bound || !another_may_be_cheaper {
                return Some((host, victims));
            }
            frontier.heap.push(Reverse((cost, id)));
            frontier.evaluated.insert(id, victims);
        }
    }

    /// Adds the nodes of the next victims to the heap, as long as one of them might be cheaper than
    /// the node at its top.
    fn add_promising_nodes(
        &self,
        frontier: &mut Frontier<'a, impl Iterator<Item = (Rank, &'a Queue)>>,
    ) {
        while let Some((rank, project)) = frontier.next_victim {
            let lower_bound = Cost::lower_bound(rank);
            if frontier.heap.peek().is_some_and(|Reverse((best, _))| *best <= lower_bound) {
                return;
            }
            frontier.next_victim = frontier.later_victims.next();
            self.preemptor.effort.add_project();

            let Reverse(workload) = rank.key.workload;
            let Some(allocation) = self.preemptor.index.allocation_of(workload) else { continue };
            let has_unseen_node = allocation.nodes.iter().any(|id| !frontier.seen.contains(id));
            if has_unseen_node && self.policy.lowest_tier_in(project, &self.released).is_some() {
                for &id in &allocation.nodes {
                    if frontier.seen.insert(id) {
                        frontier.heap.push(Reverse((lower_bound, id)));
                    }
                }
            }
        }
    }

    /// Evicts more work from the preemptor's project or department, for as long as either would
    /// hold more than it may. Capacity on the nodes does not help with that.
    fn evict_until_within_limits(&mut self) -> Option<()> {
        let charge = self.charge();
        let mut victims = self.policy.victims_in_order();
        while let Some(overrun) = self.policy.overrun(&charge, &self.released) {
            let (rank, _) = victims.find(|(_, project)| {
                overrun.queue == project.id || overrun.queue == project.department.0
            })?;
            let Reverse(id) = rank.key.workload;
            let workload = self.preemptor.state.workloads.get(&id)?;

            let mut evict_if_it_helps = |replica| {
                if let Some(candidate) = self.candidate(workload, replica)
                    && candidate.releases[overrun.resource] > 0
                    && !self.is_evicted(workload, replica)
                    && self.policy.overrun(&charge, &self.released).is_some()
                {
                    self.evict(candidate);
                }
            };
            match rank.key.scope {
                VictimScope::Whole => evict_if_it_helps(None),
                VictimScope::ExtraReplicas => {
                    for pod in workload.pods.iter().rev() {
                        if let Some(replica) = workload.shape().replica_of(pod.index) {
                            evict_if_it_helps(Some(replica));
                        }
                    }
                }
            }
        }
        Some(())
    }

    /// Returns what the preemptor is charged for the pods placed so far.
    pub(super) fn charge(&self) -> Amounts {
        self.preemptor.placer.charge(&self.placed)
    }

    pub fn cost(&self) -> Cost {
        let rank = self.victims.iter().map(|victim| victim.rank).max().unwrap_or_default();
        Cost::new(self.objective, rank, self.released.total.gpu(), self.victims.len())
    }

    /// Makes the candidate a victim, if the policy allows that as things stand.
    fn evict(&mut self, mut candidate: Candidate<'a>) -> Option<&Victim<'a>> {
        let workload = candidate.workload;
        let pods: Vec<_> = match candidate.replica {
            Some(replica) => pods_of_replica(workload, replica).collect(),
            None => {
                workload.pods.iter().filter(|pod| self.is_still_running(workload, pod)).collect()
            }
        };
        candidate.releases = pods.iter().map(|pod| workload.charge_of(pod)).sum();
        let rank = self.policy.rank(&candidate, &self.released)?;
        let victim = Victim { candidate, rank, pods };
        self.update_totals(Update::Add, &victim);
        self.victims.push(victim);
        self.victims.last()
    }

    /// Applies a victim's eviction to the overlay and the totals, or undoes that.
    pub(super) fn update_totals(&mut self, update: Update, victim: &Victim<'a>) {
        let Candidate { workload, project, replica, releases, .. } = victim.candidate;
        self.released.update(update, project, releases);

        let loss = self.losses.entry(workload.id()).or_default();
        update.apply(&mut loss.released, releases);
        match replica {
            Some(replica) => update.apply_to_set(&mut loss.replicas, replica),
            None => loss.is_whole = update == Update::Add,
        }

        let pool = self.preemptor.placer.pool;
        for pod in &victim.pods {
            match update {
                Update::Add => self.overlay.remove_pod(pool, workload, pod),
                Update::Remove => self.overlay.restore_pod(pool, workload, pod),
            }
        }
    }

    /// Whether the pod holds capacity, and is not part of a victim yet.
    pub(super) fn is_still_running(&self, workload: &Workload, pod: &Pod) -> bool {
        let includes_pod = |loss: &Loss| {
            let replica = workload.shape().replica_of(pod.index);
            loss.is_whole || replica.is_some_and(|replica| loss.replicas.contains(&replica))
        };
        pod.is_charged() && !self.losses.get(&workload.id()).is_some_and(includes_pod)
    }

    fn is_evicted(&self, workload: &Workload, replica: Option<u32>) -> bool {
        let Some(replica) = replica else { return self.is_wholly_evicted(workload.id()) };
        let first_pod = workload.pod(workload.shape().pods_of(replica).start);
        !first_pod.is_some_and(|pod| self.is_still_running(workload, pod))
    }

    pub(super) fn is_wholly_evicted(&self, workload: WorkloadId) -> bool {
        self.losses.get(&workload).is_some_and(|loss| loss.is_whole)
    }

    pub(super) fn evicted_replica_count(&self, workload: WorkloadId) -> u32 {
        self.losses.get(&workload).map_or(0, |loss| loss.replicas.len() as u32)
    }

    pub(super) fn released_from(&self, workload: WorkloadId) -> Amounts {
        self.losses.get(&workload).map_or(Amounts::ZERO, |loss| loss.released)
    }
}
