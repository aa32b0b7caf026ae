//! Choosing nodes and GPUs for a workload's pods, without evicting anyone.

mod charge;
mod devices;
mod draft;
mod least_waste;
mod previous_nodes;
mod topology;

use std::{cmp::Reverse, collections::BinaryHeap};

use allot_bus_schemas::{Placement, PodNeeds, PodPlacement};
use allot_domain::{
    NodeId, ProjectId, WorkloadId,
    workloads::{Role, Shape, gpu_charge, is_fraction},
};
pub use draft::Draft;
pub use least_waste::Mix;

use crate::index::{Gpus, Horizon, Host, Pool, Room};

/// Places the pods of one workload in one pool.
#[derive(Clone, Copy)]
pub struct Placer<'a> {
    pub pool: &'a Pool,
    pub shape: Shape<'a>,
    pub project: ProjectId,
    pub workload: WorkloadId,
    /// A slice in bytes is charged more on a smaller GPU, so it is kept off those that offer less than this.
    smallest_gpu: u64,
    /// Whether nodes that others have reserved are open to it.
    may_be_guest: bool,
}

/// The pods of a workload that ask for the same.
pub struct Batch<'a> {
    pub needs: &'a PodNeeds,
    pub pods: Vec<u32>,
}

/// How good a node is for a pod. Lower is better, and the fields are in order of importance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    /// The soft rules that it breaks.
    drawbacks: u8,
    /// A pod without GPUs would take CPU and memory from some.
    beside_gpus: bool,
    strategy: i128,
}

impl<'a> Placer<'a> {
    pub fn new(pool: &'a Pool, shape: Shape<'a>, project: ProjectId, workload: WorkloadId) -> Self {
        Self { pool, shape, project, workload, smallest_gpu: 0, may_be_guest: shape.0.preemptible }
    }

    #[must_use]
    pub fn off_reserved_nodes(self) -> Self {
        Self { may_be_guest: false, ..self }
    }

    /// Whether work of this priority in its own project could preempt it the moment that it started.
    pub fn yields_at_once_to(&self, priority: u32) -> bool {
        self.shape.0.preemptible
            && priority > self.shape.0.priority
            && self.pool.rules.min_runtime == 0
    }

    pub fn minimum(&self) -> Vec<u32> {
        self.shape.minimum().collect()
    }

    /// The largest pods come first, since the small ones fit in what they leave.
    pub fn batches(&self, pods: &[u32]) -> Vec<Batch<'a>> {
        let batch = |role| Batch {
            needs: self.shape.needs_of(role),
            pods: pods.iter().copied().filter(|index| self.shape.role(*index) == role).collect(),
        };
        let roles = [Role::Worker, Role::Leader, Role::Master].into_iter();
        let mut batches: Vec<_> = roles.map(batch).filter(|batch| !batch.pods.is_empty()).collect();
        batches.sort_by_key(|batch| {
            Reverse((
                self.pool.estimate_pod(batch.needs).gpu(),
                batch.needs.cpu_millicores,
                batch.needs.memory_bytes,
            ))
        });
        batches
    }

    fn fits_empty_nodes(&self) -> bool {
        let pods = self.minimum();
        if let ([only], "") = (pods.as_slice(), self.shape.0.required_level.as_str()) {
            let pod = self.shape.pod(*only);
            let fits = |host: &Host| {
                self.fits(host, host.room(Horizon::Empty), pod)
                    && self.admits(host, pod, Horizon::Empty)
            };
            return self.pool.hosts.values().any(fits);
        }
        self.place(&mut Draft::new(Horizon::Empty), &pods, None).is_some()
    }

    /// Places all of the pods, on the given nodes or anywhere in the pool. If it cannot, the draft stays as it was.
    pub fn place(
        &self,
        draft: &mut Draft,
        pods: &[u32],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        let mut batches = self.batches(pods);
        let placed = self.place_batches(draft, &batches, among);
        // The largest pods may have taken the only nodes that a smaller but choosier one can use.
        let mut placed = placed.or_else(|| {
            batches.reverse();
            (batches.len() > 1).then(|| self.place_batches(draft, &batches, among))?
        })?;
        placed.sort_by_key(|pod| pod.index);
        Some(placed)
    }

    fn place_batches(
        &self,
        draft: &mut Draft,
        batches: &[Batch<'a>],
        among: Option<&[&'a Host]>,
    ) -> Option<Vec<PodPlacement>> {
        let alone = matches!(batches, [batch] if batch.pods.len() == 1);
        if !self.shape.0.required_level.is_empty() || !(alone || self.pool.rules.levels.is_empty())
        {
            let everywhere = || self.pool.hosts.values().collect::<Vec<_>>();
            return self.place_by_topology(
                draft,
                batches,
                &among.map_or_else(everywhere, <[_]>::to_vec),
            );
        }
        self.fill_all(draft, batches, among, Vec::new())
    }

    /// Adds every batch to the pods placed so far, or takes them all back.
    fn fill_all(
        &self,
        draft: &mut Draft,
        batches: &[Batch<'a>],
        among: Option<&[&'a Host]>,
        mut placed: Vec<PodPlacement>,
    ) -> Option<Vec<PodPlacement>> {
        for batch in batches {
            let before = placed.len();
            placed.extend(self.fill(draft, batch.needs, &batch.pods, among));
            if placed.len() - before < batch.pods.len() {
                self.take_back(draft, &placed);
                return None;
            }
        }
        Some(placed)
    }

    /// Places as many of these equal pods as fit, each on the node that is best at its turn.
    pub fn fill(
        &self,
        draft: &mut Draft,
        needs: &PodNeeds,
        pods: &[u32],
        among: Option<&[&'a Host]>,
    ) -> Vec<PodPlacement> {
        if pods.is_empty() {
            return Vec::new();
        }
        let offer = |draft: &Draft, host: &Host| {
            Some(Reverse((self.score(draft, host, needs)?, host.id())))
        };
        let mut offers = BinaryHeap::new();
        match among {
            Some(hosts) => offers.extend(hosts.iter().filter_map(|host| offer(draft, host))),
            None if draft.horizon == Horizon::Empty || self.pool.mix.is_some() => {
                offers.extend(self.pool.hosts.values().filter_map(|host| offer(draft, host)));
            }
            None => {
                let host = |id: NodeId| self.pool.hosts.get(&id);
                offers
                    .extend(draft.changed().filter_map(host).filter_map(|host| offer(draft, host)));
                // The ladder is in order of merit and each offer takes at least one pod, so the rest cannot win.
                let mut flawless = 0;
                for found in
                    self.ladder(needs).filter(|id| !draft.has_changed(*id)).filter_map(host)
                {
                    let Some(found) = offer(draft, found) else { continue };
                    flawless += usize::from(found.0.0.drawbacks == 0);
                    offers.push(found);
                    if flawless == pods.len() {
                        break;
                    }
                }
            }
        }

        let mut placed = Vec::new();
        while let Some((index, Reverse((_, id)))) = pods.get(placed.len()).zip(offers.pop()) {
            let Some(host) = self.pool.hosts.get(&id) else { continue };
            placed.extend(self.put(draft, host, *index));
            if placed.len() < pods.len() {
                offers.extend(offer(draft, host));
            }
        }
        placed
    }

    /// The open nodes that have enough free in total, best first by the pool's strategy.
    fn ladder(&self, pod: &PodNeeds) -> impl Iterator<Item = NodeId> {
        let pool = self.pool;
        // Free shares are rounded down, by less than a millionth for each device.
        let gpu =
            (pool.estimate_pod(pod).gpu() as u64).saturating_sub(pod.gpu_devices.into()).max(1);
        let with_gpus = (pod.gpu_devices > 0).then(|| pool.by_gpu.at_least(gpu));
        let cpu = pod.cpu_millicores;
        let without = (pod.gpu_devices == 0)
            .then(|| pool.by_cpu.iter().flat_map(move |ladder| ladder.at_least(cpu)));
        with_gpus.into_iter().flatten().chain(without.into_iter().flatten())
    }

    fn score(&self, draft: &Draft, host: &Host, pod: &PodNeeds) -> Option<Score> {
        let room = draft.room(host);
        if !self.fits(host, room, pod) || !self.admits(host, pod, draft.horizon) {
            return None;
        }
        let guest = host.reserved_by.is_some_and(|holder| holder != self.workload);
        let straddles = self.pool.rules.numa_aware && !self.fits_one_numa_node(host, room, pod);
        let drawbacks =
            4 * u8::from(guest) + 2 * u8::from(host.node.discourages(pod)) + u8::from(straddles);
        let (beside_gpus, strategy) = match &self.pool.mix {
            Some(mix) => (false, mix.best(self, host, room, pod)?.0.into()),
            None if pod.gpu_devices > 0 => {
                (false, self.pool.by_gpu.score(host.free_gpu(room)).into())
            }
            None => {
                (!host.devices.is_empty(), self.pool.by_cpu[0].score(room.cpu.max(0) as u64).into())
            }
        };
        Some(Score { drawbacks, beside_gpus, strategy })
    }

    /// Whether the pod may go on this node, however much room there is.
    pub fn admits(&self, host: &Host, pod: &PodNeeds, horizon: Horizon) -> bool {
        let welcome = |holder| {
            holder == self.workload
                || (self.may_be_guest && !self.pool.closed_to_guests.contains(&holder))
        };
        let available =
            horizon == Horizon::Empty || (host.open && host.reserved_by.is_none_or(welcome));
        available
            && self.missing_sharing_feature(host, pod).is_none()
            && host.node.mismatch(pod).is_none()
    }

    pub fn missing_sharing_feature(&self, host: &Host, pod: &PodNeeds) -> Option<&'static str> {
        self.pool
            .rules
            .sharing_feature()
            .filter(|feature| is_fraction(pod) && !host.node.has_feature(feature))
    }

    pub fn fits(&self, host: &Host, room: &Room, pod: &PodNeeds) -> bool {
        let has = |(name, amount): (&String, &u64)| {
            host.extended_place(name).is_some_and(|at| room.extended[at] >= *amount as i64)
        };
        let devices = pod.gpu_devices as usize;
        room.cpu >= pod.cpu_millicores as i64
            && room.memory >= pod.memory_bytes as i64
            && self.fitting_gpus(host, room, pod).take(devices).count() == devices
            && pod.extended_resources.iter().all(has)
    }

    /// Puts one pod on a node, if it fits.
    pub fn put(&self, draft: &mut Draft, host: &Host, index: u32) -> Option<PodPlacement> {
        let pod = self.shape.pod(index);
        let room = draft.room(host);
        let places: Gpus = match &self.pool.mix {
            _ if !self.fits(host, room, pod) => return None,
            Some(mix) => mix.best(self, host, room, pod)?.1,
            None => self.choose_gpus(host, room, pod),
        };
        let devices = || places.iter().map(|place| host.devices[*place]);
        let placement = PodPlacement {
            index,
            node_id: host.id().0,
            gpus: devices().map(|device| device.number).collect(),
            gpu_charge: devices().map(|device| gpu_charge(pod, device.offered) as u32).sum(),
            guest_of: host
                .reserved_by
                .filter(|holder| *holder != self.workload)
                .map_or(0, |holder| holder.0),
            imex_channel: 0,
        };
        host.take(draft.room_mut(host), pod, &placement.gpus);
        Some(placement)
    }

    pub fn take_back(&self, draft: &mut Draft, placed: &[PodPlacement]) {
        for pod in placed {
            if let Some(host) = self.pool.hosts.get(&NodeId(pod.node_id)) {
                host.give_back(draft.room_mut(host), self.shape.pod(pod.index), &pod.gpus);
            }
        }
    }

    /// The event's form of these pods, which join those already on the nodes `beside`.
    pub fn placement(
        &self,
        pods: Vec<PodPlacement>,
        beside: impl Iterator<Item = NodeId>,
    ) -> Placement {
        let nodes = pods.iter().map(|pod| NodeId(pod.node_id)).chain(beside);
        let topology_level = self.level_reached(nodes).unwrap_or_default();
        Placement {
            workload_id: self.workload.0,
            pool_id: self.pool.id.0,
            attempt: 0,
            pods,
            topology_level,
        }
    }
}
