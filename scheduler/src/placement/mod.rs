//! Placement: choosing nodes and GPUs for a workload's pods, without evicting anything.
//!
//! A [`Placer`] splits the pods into batches of equal pods, and places the largest batch first.
//! Each pod goes to the node with the best [`Score`] at that moment, among those that admit it and
//! have the capacity. Under binpack and spread the pool's free-capacity index lists the nodes best
//! first, so only a few are scored; [`least_waste`] scores all that have enough free. In a pool
//! with a topology, a gang is first confined to the tightest network domain that holds it (see
//! [`topology`]).
//!
//! All of this happens in an [`Overlay`], a scratch copy of the free capacity, and a gang that does
//! not fit entirely is taken out of it again. The search is greedy, so it can miss a placement that
//! exists. Ties go to the lower node id, which makes the result deterministic.

mod charge;
mod devices;
mod first_fit;
mod least_waste;
mod overlay;
mod previous_nodes;
mod shortfall;
mod slots;
mod topology;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
};

use allot_bus_schemas::{Placement, PodNeeds, PodPlacement};
use allot_domain::{
    NodeId, ProjectId, WorkloadId,
    workloads::{Role, Shape, gpu_charge, is_fraction},
};
pub use least_waste::RequestMix;
pub use overlay::Overlay;
pub use shortfall::{Outlook, Shortfall};

use crate::index::{Capacity, Horizon, Host, Pool};

/// The penalties for breaking a soft rule. Each outweighs all of those after it together.
const PENALTY_RESERVED_NODE: u8 = 4;
const PENALTY_DISCOURAGED_NODE: u8 = 2;
const PENALTY_SPANS_NUMA_NODES: u8 = 1;

/// Scoring a node for least-waste takes about as long as counting its slots this many times.
const LEAST_WASTE_COST_IN_SLOT_COUNTS: usize = 6;

/// Places the pods of one workload in one pool. Pods are named by their index in the workload.
#[derive(Clone, Copy)]
pub struct Placer<'a> {
    pub pool: &'a Pool,
    pub shape: Shape<'a>,
    pub project: ProjectId,
    pub workload: WorkloadId,
    /// A request for GPU memory is kept off GPUs smaller than this, where it would count as a
    /// larger fraction of a GPU against the quota.
    min_gpu_bytes: u64,
    /// Whether the pods may go on nodes that another workload has reserved.
    may_backfill: bool,
}

/// Pods of one workload that all ask for the same.
pub struct Batch<'a> {
    pub needs: &'a PodNeeds,
    pub pods: Vec<u32>,
}

/// How good a node is for a pod. The fields are compared in order, and lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    /// The sum of the penalties for the soft rules that the placement would break.
    penalty: u8,
    /// Whether a pod without GPUs would take CPU and memory from a node that has GPUs.
    is_cpu_pod_on_gpu_node: bool,
    /// The cost under the pool's strategy.
    cost: i128,
}

/// A node that can take a pod. The best one is at the top of a `BinaryHeap`.
type ScoredNode = Reverse<(Score, NodeId)>;

impl<'a> Placer<'a> {
    pub fn new(pool: &'a Pool, shape: Shape<'a>, project: ProjectId, workload: WorkloadId) -> Self {
        Self { pool, shape, project, workload, min_gpu_bytes: 0, may_backfill: shape.0.preemptible }
    }

    /// Returns a placer for another workload of the same project and shape.
    #[must_use]
    pub fn for_workload(self, workload: WorkloadId) -> Self {
        Self { workload, ..self }
    }

    #[must_use]
    pub fn without_backfill(self) -> Self {
        Self { may_backfill: false, ..self }
    }

    /// Whether work of this priority in the same project could preempt the workload the moment that
    /// it started.
    pub fn is_preemptible_at_once_by(&self, priority: u32) -> bool {
        self.shape.0.preemptible
            && priority > self.shape.0.priority
            && self.pool.rules.min_runtime == 0
    }

    /// Estimates the work of finding a placement, in units of the time that it takes to count one
    /// node's [`slots`]. The work is negligible, unless every node that has capacity must be scored
    /// or counted.
    pub fn placement_effort(&self) -> usize {
        let pool = self.pool;
        let counts_for_each_node = if pool.request_mix.is_some() {
            LEAST_WASTE_COST_IN_SLOT_COUNTS
        } else if !self.is_single_pod() && !pool.rules.levels.is_empty() {
            1
        } else {
            0
        };
        let free_nodes = pool.hosts.len() as u128 * pool.free.gpu() / pool.capacity.gpu().max(1);
        counts_for_each_node * free_nodes as usize
    }

    /// Returns the pods that must start together.
    pub fn min_pods(&self) -> Vec<u32> {
        self.shape.minimum().collect()
    }

    /// Splits pods by role. The largest pods come first, because small ones fit in what they leave.
    pub fn batches(&self, pods: &[u32]) -> Vec<Batch<'a>> {
        let batch_of = |role| Batch {
            needs: self.shape.needs_of(role),
            pods: pods.iter().copied().filter(|index| self.shape.role(*index) == role).collect(),
        };
        let mut batches: Vec<_> = [Role::Worker, Role::Leader, Role::Master]
            .into_iter()
            .map(batch_of)
            .filter(|batch| !batch.pods.is_empty())
            .collect();
        batches.sort_by_key(|Batch { needs, .. }| {
            Reverse((self.pool.estimate_pod(needs).gpu(), needs.cpu_millicores, needs.memory_bytes))
        });
        batches
    }

    pub fn is_single_pod(&self) -> bool {
        self.shape.minimum().len() == 1
    }

    /// Whether the workload would fit on the nodes that `is_eligible` accepts, if they were up and
    /// empty.
    pub fn fits_empty_nodes(&self, is_eligible: impl Fn(&Host) -> bool) -> bool {
        let mut first_nodes = BTreeSet::new();
        for role in self.roles() {
            let found = self.find_slots(role, self.pool.hosts.keys().copied(), |host| {
                if is_eligible(host) { self.slots(host, role.needs, Horizon::Empty) } else { 0 }
            });
            if !found.are_enough {
                return false;
            }
            first_nodes.extend(found.nodes);
        }
        if self.is_single_pod() {
            return true;
        }
        // The gang nearly always fits on the nodes found above, so trying those first usually saves
        // a search of the whole pool.
        let fits = |hosts: Vec<&'a Host>| {
            self.place(&mut Overlay::new(Horizon::Empty), &self.min_pods(), Some(&hosts)).is_some()
        };
        fits(self.pool.hosts_of(first_nodes).collect())
            || fits(self.pool.hosts.values().filter(|host| is_eligible(host)).collect())
    }

    pub fn fits_empty_node(&self, host: &Host, pod: &PodNeeds) -> bool {
        self.fits(host, host.free(Horizon::Empty), pod) && self.admits(host, pod, Horizon::Empty)
    }

    /// Places all of the pods, `among` the given nodes or anywhere in the pool. If that fails, the
    /// overlay's free capacity is as it was.
    pub fn place(
        &self,
        overlay: &mut Overlay,
        pods: &[u32],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        let mut batches = self.batches(pods);
        let mut placed = self.place_batches(overlay, &batches, among);
        if placed.is_none() && batches.len() > 1 {
            // The largest pods may have taken the only nodes that admit a smaller one.
            batches.reverse();
            placed = self.place_batches(overlay, &batches, among);
        }
        let mut placed = placed?;
        placed.sort_by_key(|pod| pod.index);
        Some(placed)
    }

    fn place_batches(
        &self,
        overlay: &mut Overlay,
        batches: &[Batch<'a>],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        let is_single_pod = matches!(batches, [batch] if batch.pods.len() == 1);
        let prefers_closeness = !is_single_pod && !self.pool.rules.levels.is_empty();
        if !prefers_closeness && self.shape.0.required_level.is_empty() {
            return self.place_all_greedily(overlay, batches, among, Vec::new());
        }
        self.place_by_topology(overlay, batches, among)
    }

    /// Adds every batch to the pods that are `placed` so far. If one does not fit, all pods are
    /// taken out of the overlay, including those that were passed in.
    fn place_all_greedily(
        &self,
        overlay: &mut Overlay,
        batches: &[Batch<'a>],
        among: Option<&[&'a Host]>,
        mut placed: Vec<PodPlacement>,
    ) -> Option<Vec<PodPlacement>> {
        for batch in batches {
            let wanted = placed.len() + batch.pods.len();
            placed.extend(self.place_greedily(overlay, batch.needs, &batch.pods, among));
            if placed.len() < wanted {
                self.unplace(overlay, &placed);
                return None;
            }
        }
        Some(placed)
    }

    /// Places as many of these equal pods as fit, each on the node that is best at that moment.
    pub fn place_greedily(
        &self,
        overlay: &mut Overlay,
        needs: &PodNeeds,
        pods: &[u32],
        among: Option<&[&'a Host]>,
    ) -> Vec<PodPlacement> {
        let mut placed = Vec::new();
        if pods.is_empty() {
            return placed;
        }
        let mut nodes = self.score_nodes(overlay, needs, pods.len(), among);
        while let Some(&index) = pods.get(placed.len())
            && let Some(Reverse((_, id))) = nodes.pop()
        {
            let Some(host) = self.pool.hosts.get(&id) else { continue };
            if let Some(pod) = self.place_on(overlay, host, index) {
                placed.push(pod);
            }
            // The node may take another pod, at a new score.
            if placed.len() < pods.len()
                && let Some(score) = self.score(overlay, host, needs)
            {
                nodes.push(Reverse((score, id)));
            }
        }
        placed
    }

    /// Scores enough nodes that the best ones for `pod_count` such pods are among them.
    fn score_nodes(
        &self,
        overlay: &Overlay,
        needs: &PodNeeds,
        pod_count: usize,
        among: Option<&[&'a Host]>,
    ) -> BinaryHeap<ScoredNode> {
        let pool = self.pool;
        let scored = |host: &Host| Some(Reverse((self.score(overlay, host, needs)?, host.id())));
        if let Some(hosts) = among {
            return hosts.iter().copied().filter_map(scored).collect();
        }
        // The order of the free-capacity index is no guide when nodes count as empty, or under
        // least-waste, so every node that might fit is scored.
        if overlay.horizon == Horizon::Empty || pool.request_mix.is_some() {
            return self
                .hosts_that_might_fit(overlay, needs)
                .into_iter()
                .filter_map(scored)
                .collect();
        }

        // The index is out of date for the nodes that the overlay has changed.
        let changed = overlay.changed_nodes().filter_map(|id| pool.hosts.get(&id));
        let mut nodes: BinaryHeap<_> = changed.filter_map(scored).collect();

        // The index lists the best nodes first, and each takes at least one pod. So once there is a
        // node without a penalty for every pod, no later node can be chosen.
        let mut without_penalty = 0;
        for id in self.indexed_nodes(needs).filter(|id| !overlay.has_changed(*id)) {
            let Some(host) = pool.hosts.get(&id) else { continue };
            let Some(score) = self.score(overlay, host, needs) else { continue };
            nodes.push(Reverse((score, id)));
            if score.penalty == 0 {
                without_penalty += 1;
            }
            if without_penalty == pod_count {
                break;
            }
        }
        nodes
    }

    /// Returns nodes among which are all that can take the pod, in no particular order.
    fn hosts_that_might_fit(&self, overlay: &Overlay, pod: &PodNeeds) -> Vec<&'a Host> {
        if overlay.horizon == Horizon::Empty {
            return self.pool.hosts.values().collect();
        }
        let unchanged = self.indexed_nodes(pod).filter(|id| !overlay.has_changed(*id));
        self.pool.hosts_of(overlay.changed_nodes().chain(unchanged)).collect()
    }

    /// Returns the schedulable nodes that have enough GPU free in total, or enough CPU for a pod
    /// without GPUs. The node that the pool's strategy prefers comes first.
    pub fn indexed_nodes(&self, pod: &PodNeeds) -> impl Iterator<Item = NodeId> + use<'a> {
        let pool = self.pool;
        let (indexes, needed) = if pod.gpu_devices > 0 {
            ([Some(&pool.by_free_gpu), None], self.min_free_gpu(pod))
        } else {
            let by_cpu = [Some(&pool.cpu_nodes_by_free_cpu), Some(&pool.gpu_nodes_by_free_cpu)];
            (by_cpu, pod.cpu_millicores)
        };
        indexes.into_iter().flatten().flat_map(move |index| index.at_least(needed))
    }

    /// Returns a lower bound on how much GPU a node must have free in total for the pod to fit.
    fn min_free_gpu(&self, pod: &PodNeeds) -> u64 {
        if pod.gpu_devices == 0 {
            return 0;
        }
        // Free fractions are rounded down, by less than a millionth for each device.
        let gpu = self.pool.estimate_pod(pod).gpu() as u64;
        gpu.saturating_sub(pod.gpu_devices.into()).max(1)
    }

    /// Scores a node for a pod. Returns `None` if the pod cannot go there.
    fn score(&self, overlay: &Overlay, host: &Host, pod: &PodNeeds) -> Option<Score> {
        let pool = self.pool;
        let free = overlay.free(host);
        if !self.fits(host, free, pod) || !self.admits(host, pod, overlay.horizon) {
            return None;
        }

        let mut score = Score::default();
        if self.reserved_by_other(host).is_some() {
            score.penalty += PENALTY_RESERVED_NODE;
        }
        if host.node.discourages(pod) {
            score.penalty += PENALTY_DISCOURAGED_NODE;
        }
        if pool.rules.numa_aware && !self.fits_one_numa_node(host, free, pod) {
            score.penalty += PENALTY_SPANS_NUMA_NODES;
        }

        if let Some(mix) = &pool.request_mix {
            score.cost = mix.best_gpus(self, host, free, pod)?.cost.into();
        } else if pod.gpu_devices > 0 {
            score.cost = pool.by_free_gpu.score(host.free_gpu(free)).into();
        } else {
            score.is_cpu_pod_on_gpu_node = !host.devices.is_empty();
            score.cost = pool.cpu_nodes_by_free_cpu.score(free.usable_millicores()).into();
        }
        Some(score)
    }

    fn reserved_by_other(&self, host: &Host) -> Option<WorkloadId> {
        host.reserved_by.filter(|owner| *owner != self.workload)
    }

    /// Whether the pod is allowed on this node, regardless of how much is free there.
    pub fn admits(&self, host: &Host, pod: &PodNeeds, horizon: Horizon) -> bool {
        let allows_backfill =
            |owner| self.may_backfill && !self.pool.closed_to_backfill.contains(&owner);
        let is_available = horizon == Horizon::Empty
            || (host.is_schedulable && self.reserved_by_other(host).is_none_or(allows_backfill));
        is_available
            && self.missing_sharing_feature(host, pod).is_none()
            && host.node.mismatch(pod).is_none()
    }

    /// Returns the feature that the pool requires for a fraction of a GPU, if the pod asks for a
    /// fraction and the node lacks the feature.
    pub fn missing_sharing_feature(&self, host: &Host, pod: &PodNeeds) -> Option<&'static str> {
        let feature = self.pool.rules.sharing_feature()?;
        if is_fraction(pod) && !host.node.has_feature(feature) { Some(feature) } else { None }
    }

    /// Whether `free` has enough of everything that the pod asks for.
    pub fn fits(&self, host: &Host, free: &Capacity, pod: &PodNeeds) -> bool {
        let has_extended = |(name, amount): (&String, &u64)| {
            host.extended_index(name).is_some_and(|index| free.extended[index] >= *amount as i64)
        };
        let gpu_count = pod.gpu_devices as usize;
        free.cpu_millicores >= pod.cpu_millicores as i64
            && free.memory_bytes >= pod.memory_bytes as i64
            && self.fitting_gpus(host, free, pod).take(gpu_count).count() == gpu_count
            && pod.extended_resources.iter().all(has_extended)
    }

    /// Puts one pod on a node, if it fits. The caller has checked that the node admits it.
    pub fn place_on(&self, overlay: &mut Overlay, host: &Host, index: u32) -> Option<PodPlacement> {
        let pod = self.shape.pod(index);
        let free = overlay.free(host);
        if !self.fits(host, free, pod) {
            return None;
        }
        let gpus = match &self.pool.request_mix {
            Some(mix) => mix.best_gpus(self, host, free, pod)?.gpus,
            None => self.choose_gpus(host, free, pod),
        };
        let devices = || gpus.iter().map(|gpu| host.devices[*gpu]);
        let placement = PodPlacement {
            index,
            node_id: host.id().0,
            gpus: devices().map(|device| device.number).collect(),
            gpu_charge: devices().map(|device| gpu_charge(pod, device.usable_bytes) as u32).sum(),
            guest_of: self.reserved_by_other(host).map_or(0, |owner| owner.0),
            imex_channel: 0,
        };
        host.allocate(overlay.free_mut(host), pod, &placement.gpus);
        Some(placement)
    }

    /// Takes pods that this placer has placed out of the overlay again.
    pub fn unplace(&self, overlay: &mut Overlay, placed: &[PodPlacement]) {
        for pod in placed {
            if let Some(host) = self.pool.hosts.get(&NodeId(pod.node_id)) {
                host.release(overlay.free_mut(host), self.shape.pod(pod.index), &pod.gpus);
            }
        }
    }

    /// Builds the placement that an event carries. Its attempt is set when the event is emitted.
    pub fn placement(&self, pods: Vec<PodPlacement>) -> Placement {
        self.placement_beside(pods, [].into_iter())
    }

    /// Like [`Self::placement`], for pods that join those already running on `running_nodes`.
    pub fn placement_beside(
        &self,
        pods: Vec<PodPlacement>,
        running_nodes: impl Iterator<Item = NodeId>,
    ) -> Placement {
        // The level is empty if the nodes share no topology domain, such as a rack.
        let topology_level =
            self.shared_level(nodes_of(&pods).chain(running_nodes)).unwrap_or_default();
        Placement {
            workload_id: self.workload.0,
            pool_id: self.pool.id.0,
            attempt: 0,
            pods,
            topology_level,
        }
    }
}

pub fn nodes_of(pods: &[PodPlacement]) -> impl Iterator<Item = NodeId> {
    pods.iter().map(|pod| NodeId(pod.node_id))
}
