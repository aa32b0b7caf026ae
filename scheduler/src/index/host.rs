//! A host: a node as the scheduler sees it, with its usable GPUs and its free capacity.

use std::{collections::BTreeSet, mem};

use allot_bus_schemas::{PodNeeds, PodPlacement, units::GPU};
use allot_domain::{
    Amounts, NodeId, PoolId, ProjectId, Time, WorkloadId,
    nodes::Node,
    organization::PoolRules,
    workloads::{Pod, Workload, gpu_bytes, gpu_weight, is_fraction, may_use},
};
use smallvec::SmallVec;

use super::Capacity;

/// Which pods count as occupying a node when its free capacity is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Horizon {
    /// Only capacity that is free both at present and `Later` counts, so a pod can start at once.
    Now,
    /// The stopping pods have gone, and the pods that wait to take over their capacity have
    /// started.
    Later,
    /// All preemptible pods have gone too.
    AllPreempted,
    /// No pod counts, and the node is considered even if it is down.
    Empty,
}

/// A GPU or MIG device that pods may use.
#[derive(Clone, Copy)]
pub struct Device {
    /// The number by which the node and the events refer to it.
    pub number: u32,
    /// Its memory, less what the pool keeps back for swapping.
    pub usable_bytes: u64,
    pub numa_node: u32,
    /// The group of GPUs to which this one has fast links, or 0 for none.
    pub link_group: u32,
    /// The PCIe switch that it is behind, or 0 for none.
    pub pcie_group: u32,
    /// How many GPUs it counts as.
    weight: u32,
    /// For a MIG device, its index in the node's inventory.
    mig_inventory_index: Option<u16>,
}

/// A preemptible pod on a node, with what it takes to guess quickly whether it could be evicted.
#[derive(Clone, PartialEq, Eq)]
pub struct Resident {
    pub project: ProjectId,
    pub priority: u32,
    /// When its workload was placed.
    pub placed_at: Time,
    /// If the pod is backfill on a reserved node, the waiting workload that has reserved the node.
    pub backfill_for: Option<WorkloadId>,
    pub has_fraction: bool,
    /// What it counts for, in millionths of a GPU.
    pub gpu_charge: u32,
    pub occupies: Capacity,
}

#[derive(Clone)]
pub struct Host {
    /// The node's configuration. Its set of pods is left empty.
    pub node: Node,
    /// The devices are sorted by number.
    pub devices: Vec<Device>,
    /// The node's label for each level of the pool's topology, the widest level first.
    pub topology_path: Vec<Option<String>>,
    /// The number of the node's domain at each level. The pool assigns these.
    pub(super) domain_numbers: SmallVec<[u32; 4]>,
    /// The preemptible pods that are not stopping.
    pub residents: Vec<Resident>,
    /// Whether the node takes new work.
    pub is_schedulable: bool,
    pub reserved_by: Option<WorkloadId>,
    pub has_stopping_pods: bool,
    /// What no pod occupies at present, even if it is held for a workload.
    pub unoccupied: Capacity,
    /// Whether [`Self::recount`] has run since the node was read.
    is_counted: bool,
    free_now: Capacity,
    free_later: Capacity,
    free_if_all_preempted: Capacity,
    free_if_empty: Capacity,
}

impl Host {
    /// Returns the host with all of its capacity free. `wanted_pool` is the pool that the node's
    /// labels call for: a node that has yet to move there takes no new work, so that it empties.
    pub fn new(node: &Node, rules: &PoolRules, wanted_pool: PoolId) -> Self {
        let inventory = &node.inventory;
        let swap = rules.kept_for_swap();
        let devices: Vec<_> = (0..)
            .zip(&inventory.gpus)
            .filter(|(_, gpu)| gpu.withheld.is_none())
            .map(|(index, gpu)| Device {
                number: gpu.number,
                usable_bytes: gpu.memory_bytes.saturating_sub(swap.reserved_gpu_bytes),
                numa_node: gpu.numa_node,
                link_group: gpu.link_group,
                pcie_group: gpu.pcie_group,
                weight: gpu_weight(gpu) as u32,
                mig_inventory_index: if gpu.mig_profile.is_empty() { None } else { Some(index) },
            })
            .filter(|device| device.usable_bytes > 0)
            .collect();
        let total = Capacity {
            gpu_bytes: devices.iter().map(|device| device.usable_bytes as i64).collect(),
            cpu_millicores: inventory.cpu_millicores as i64,
            memory_bytes: inventory.memory_bytes.saturating_sub(swap.host_bytes) as i64,
            extended: inventory.extended_resources.values().map(|amount| *amount as i64).collect(),
        };
        let is_schedulable =
            node.ready && !node.cordoned && !inventory.takes_no_work && node.pool == wanted_pool;
        Self {
            node: Node { pods: BTreeSet::new(), ..node.clone() },
            devices,
            topology_path: rules.levels.iter().map(|level| node.label(level).cloned()).collect(),
            domain_numbers: SmallVec::new(),
            residents: Vec::new(),
            is_counted: false,
            is_schedulable,
            reserved_by: None,
            has_stopping_pods: false,
            unoccupied: total.clone(),
            free_now: total.clone(),
            free_later: total.clone(),
            free_if_all_preempted: total.clone(),
            free_if_empty: total,
        }
    }

    pub fn id(&self) -> NodeId {
        self.node.id
    }

    /// Returns the number of the node's topology domain at this depth. Depth 0 is the whole pool.
    pub fn domain_at(&self, depth: usize) -> u32 {
        if depth == 0 { 0 } else { self.domain_numbers[depth - 1] }
    }

    /// Whether the node has the topology's label of this depth. Nodes that lack it are not known to
    /// be near each other.
    pub fn is_labelled_at(&self, depth: usize) -> bool {
        depth == 0 || self.topology_path[depth - 1].is_some()
    }

    /// Whether the two could hold the same pods if both were up, uncordoned and empty.
    pub(super) fn is_same_machine(&self, other: &Self) -> bool {
        let (node, other) = (&self.node, &other.node);
        node.pool == other.pool
            && node.inventory == other.inventory
            && node.labels == other.labels
            && node.taints == other.taints
    }

    pub fn free(&self, horizon: Horizon) -> &Capacity {
        match horizon {
            Horizon::Now => &self.free_now,
            Horizon::Later => &self.free_later,
            Horizon::AllPreempted => &self.free_if_all_preempted,
            Horizon::Empty => &self.free_if_empty,
        }
    }

    /// Converts free capacity to the units in which quotas are counted.
    pub fn amounts(&self, free: &Capacity) -> Amounts {
        Amounts::new(self.free_gpu(free), free.usable_millicores(), free.memory_bytes.max(0) as u64)
    }

    /// Returns what is free on all devices together, in millionths of a GPU.
    pub fn free_gpu(&self, free: &Capacity) -> u64 {
        (0..self.devices.len())
            .map(|gpu| self.free_fraction(free, gpu) * u64::from(self.devices[gpu].weight))
            .sum()
    }

    /// Returns how much of the device at this index is free, in millionths, rounded down.
    pub fn free_fraction(&self, free: &Capacity, gpu: usize) -> u64 {
        let free_bytes = free.gpu_bytes[gpu];
        let usable_bytes = self.devices[gpu].usable_bytes;
        if free_bytes <= 0 {
            0
        } else if free_bytes as u64 >= usable_bytes {
            GPU
        } else {
            (free_bytes as u128 * u128::from(GPU) / u128::from(usable_bytes)) as u64
        }
    }

    /// Whether the device at this index is of the kind that the pod asks for.
    pub fn is_right_kind(&self, gpu: usize, pod: &PodNeeds) -> bool {
        match self.devices[gpu].mig_inventory_index {
            None => pod.mig_profile.is_empty(),
            Some(index) => may_use(pod, &self.node.inventory.gpus[usize::from(index)]),
        }
    }

    /// Returns the index of an extended resource in [`Capacity::extended`].
    pub fn extended_index(&self, name: &str) -> Option<usize> {
        self.node.inventory.extended_resources.keys().position(|offered| offered == name)
    }

    /// Returns the index in `devices` of the GPU with this number.
    pub fn gpu_index(&self, number: u32) -> Option<usize> {
        self.devices.binary_search_by_key(&number, |device| device.number).ok()
    }

    /// Subtracts a pod on these GPUs from `free`.
    pub fn allocate(&self, free: &mut Capacity, pod: &PodNeeds, gpu_numbers: &[u32]) {
        self.adjust(free, pod, gpu_numbers, i64::saturating_sub);
    }

    /// Undoes [`Self::allocate`].
    pub fn release(&self, free: &mut Capacity, pod: &PodNeeds, gpu_numbers: &[u32]) {
        self.adjust(free, pod, gpu_numbers, i64::saturating_add);
    }

    fn adjust(
        &self,
        free: &mut Capacity,
        pod: &PodNeeds,
        gpu_numbers: &[u32],
        apply: fn(i64, i64) -> i64,
    ) {
        free.cpu_millicores = apply(free.cpu_millicores, pod.cpu_millicores as i64);
        free.memory_bytes = apply(free.memory_bytes, pod.memory_bytes as i64);
        for gpu in gpu_numbers.iter().filter_map(|number| self.gpu_index(*number)) {
            let bytes = gpu_bytes(pod, self.devices[gpu].usable_bytes);
            free.gpu_bytes[gpu] = apply(free.gpu_bytes[gpu], bytes as i64);
        }
        for (name, amount) in &pod.extended_resources {
            if let Some(index) = self.extended_index(name) {
                free.extended[index] = apply(free.extended[index], *amount as i64);
            }
        }
    }

    /// Recomputes the free capacity from the node's pods and from the pods that capacity is held
    /// for. Returns whether a pod might fit here that did not fit before.
    pub(super) fn recount<'a>(
        &mut self,
        pods: impl Iterator<Item = (&'a Workload, &'a Pod)>,
        held_pods: impl Iterator<Item = (&'a Workload, &'a PodPlacement)>,
        reserved_by: Option<WorkloadId>,
    ) -> bool {
        let mut unoccupied = self.free_if_empty.clone();
        let mut free_later = self.free_if_empty.clone();
        let mut free_if_all_preempted = self.free_if_empty.clone();
        let mut has_stopping_pods = false;
        let mut residents = Vec::new();

        let mut count_lasting_pod = |workload: &Workload, index, gpu_numbers: &[u32]| {
            let shape = workload.shape();
            self.allocate(&mut free_later, shape.pod(index), gpu_numbers);
            if !shape.0.preemptible {
                self.allocate(&mut free_if_all_preempted, shape.pod(index), gpu_numbers);
            }
        };
        for (workload, pod) in pods {
            self.allocate(&mut unoccupied, workload.shape().pod(pod.index), &pod.gpus);
            if pod.stopping {
                has_stopping_pods = true;
            } else {
                count_lasting_pod(workload, pod.index, &pod.gpus);
                residents.extend(self.resident(workload, pod));
            }
        }
        for (workload, pod) in held_pods {
            count_lasting_pod(workload, pod.index, &pod.gpus);
        }
        let free_now = unoccupied.intersection(&free_later);

        let has_reservation_ended = self.reserved_by.is_some() && self.reserved_by != reserved_by;
        let has_gained_capacity = !mem::replace(&mut self.is_counted, true)
            || has_reservation_ended
            || free_now.has_more_of_anything(&self.free_now)
            || free_later.has_more_of_anything(&self.free_later)
            || free_if_all_preempted.has_more_of_anything(&self.free_if_all_preempted)
            || self.has_gained_victims(&residents, &free_later);
        self.residents = residents;
        self.unoccupied = unoccupied;
        self.free_now = free_now;
        self.free_later = free_later;
        self.free_if_all_preempted = free_if_all_preempted;
        self.has_stopping_pods = has_stopping_pods;
        self.reserved_by = reserved_by;
        has_gained_capacity
    }

    /// Whether a new resident occupies capacity that was not free at the last count, because that
    /// capacity was held for it or belonged to a pod that has since ended. Evicting the resident
    /// would then free capacity that no earlier search could count on.
    fn has_gained_victims(&self, residents: &[Resident], free_later: &Capacity) -> bool {
        let mut were_free = free_later.clone();
        let mut earlier: SmallVec<[&Resident; 16]> = self.residents.iter().collect();
        // Both lists are in the same order, so going backwards finds each match at the end.
        for resident in residents.iter().rev() {
            match earlier.iter().rposition(|other| *other == resident) {
                Some(position) => {
                    earlier.remove(position);
                }
                None => were_free.add(&resident.occupies),
            }
        }
        were_free.has_more_of_anything(&self.free_later)
    }

    /// Returns `None` if the pod is not preemptible.
    fn resident(&self, workload: &Workload, pod: &Pod) -> Option<Resident> {
        let shape = workload.shape();
        if !shape.0.preemptible {
            return None;
        }
        let mut occupies = self.free_if_empty.emptied();
        self.release(&mut occupies, shape.pod(pod.index), &pod.gpus);
        Some(Resident {
            project: workload.project(),
            priority: shape.0.priority,
            placed_at: workload.placed_at,
            backfill_for: pod.guest_of,
            has_fraction: is_fraction(shape.pod(pod.index)),
            gpu_charge: pod.gpu_charge,
            occupies,
        })
    }
}
