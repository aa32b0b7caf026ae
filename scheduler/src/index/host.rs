//! A node as the scheduler sees it.

use std::collections::BTreeSet;

use allot_bus_schemas::{PodNeeds, PodPlacement, units::GPU};
use allot_domain::{
    Amounts, NodeId, WorkloadId,
    nodes::Node,
    organization::PoolRules,
    workloads::{Pod, Workload, gpu_bytes, gpu_weight, may_use},
};

use super::Room;

/// Which of a node's tenants to reckon with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Horizon {
    /// All of them: this is where a pod can start at once.
    Now,
    /// After the pods that are stopping have gone, and those that room is held for have come.
    Later,
    /// Only those that can never be evicted.
    Unprotected,
    /// None, and the node counts even if it is down.
    Empty,
}

#[derive(Clone, Copy)]
pub struct Device {
    pub number: u32,
    pub offered: u64,
    pub numa_node: u32,
    pub link_group: u32,
    pub pcie_group: u32,
    /// How many GPUs it counts as.
    weight: u32,
    /// For a MIG device, its place in the node's inventory.
    mig: Option<u16>,
}

#[derive(Clone)]
pub struct Host {
    /// Its configuration. The pods are left out.
    pub node: Node,
    /// In order of number.
    pub devices: Vec<Device>,
    /// Its value for each level of the pool's topology.
    pub path: Vec<Option<String>>,
    /// It takes new work.
    pub open: bool,
    pub reserved_by: Option<WorkloadId>,
    pub has_stopping_pods: bool,
    /// What no process occupies, whoever it has been promised to.
    pub vacant: Room,
    now: Room,
    later: Room,
    unprotected: Room,
    empty: Room,
}

impl Host {
    pub fn new(node: &Node, rules: &PoolRules, in_right_pool: bool) -> Self {
        let inventory = &node.inventory;
        let devices: Vec<_> = (0..)
            .zip(&inventory.gpus)
            .filter(|(_, gpu)| gpu.withheld.is_none())
            .map(|(place, gpu)| Device {
                number: gpu.number,
                offered: gpu.memory_bytes.saturating_sub(rules.kept_for_swap().reserved_gpu_bytes),
                numa_node: gpu.numa_node,
                link_group: gpu.link_group,
                pcie_group: gpu.pcie_group,
                weight: gpu_weight(gpu) as u32,
                mig: (!gpu.mig_profile.is_empty()).then_some(place),
            })
            .filter(|device| device.offered > 0)
            .collect();
        let empty = Room {
            gpus: devices.iter().map(|device| device.offered as i64).collect(),
            cpu: inventory.cpu_millicores as i64,
            memory: inventory.memory_bytes.saturating_sub(rules.kept_for_swap().host_bytes) as i64,
            extended: inventory.extended_resources.values().map(|amount| *amount as i64).collect(),
        };
        Self {
            node: Node { pods: BTreeSet::new(), ..node.clone() },
            devices,
            path: rules.levels.iter().map(|level| node.label(level).cloned()).collect(),
            open: node.ready && !node.cordoned && !inventory.takes_no_work && in_right_pool,
            reserved_by: None,
            has_stopping_pods: false,
            vacant: empty.clone(),
            now: empty.clone(),
            later: empty.clone(),
            unprotected: empty.clone(),
            empty,
        }
    }

    pub fn id(&self) -> NodeId {
        self.node.id
    }

    pub fn room(&self, horizon: Horizon) -> &Room {
        match horizon {
            Horizon::Now => &self.now,
            Horizon::Later => &self.later,
            Horizon::Unprotected => &self.unprotected,
            Horizon::Empty => &self.empty,
        }
    }

    pub fn amounts(&self, room: &Room) -> Amounts {
        Amounts::new(self.free_gpu(room), room.cpu.max(0) as u64, room.memory.max(0) as u64)
    }

    /// In millionths of a GPU.
    pub fn free_gpu(&self, room: &Room) -> u64 {
        (0..self.devices.len())
            .map(|place| self.free_share(room, place) * u64::from(self.devices[place].weight))
            .sum()
    }

    pub fn free_share(&self, room: &Room, place: usize) -> u64 {
        match (room.gpus[place], self.devices[place].offered) {
            (..=0, _) => 0,
            (free, offered) if free as u64 >= offered => GPU,
            (free, offered) => (free as u128 * u128::from(GPU) / u128::from(offered)) as u64,
        }
    }

    /// Whether the device is of the kind that the pod asks for.
    pub fn suits(&self, place: usize, pod: &PodNeeds) -> bool {
        match self.devices[place].mig {
            None => pod.mig_profile.is_empty(),
            Some(listed) => may_use(pod, &self.node.inventory.gpus[usize::from(listed)]),
        }
    }

    pub fn extended_place(&self, name: &str) -> Option<usize> {
        self.node.inventory.extended_resources.keys().position(|own| own == name)
    }

    /// `gpus` are numbers in the node.
    pub fn take(&self, room: &mut Room, pod: &PodNeeds, gpus: &[u32]) {
        self.adjust(room, pod, gpus, i64::saturating_sub);
    }

    pub fn give_back(&self, room: &mut Room, pod: &PodNeeds, gpus: &[u32]) {
        self.adjust(room, pod, gpus, i64::saturating_add);
    }

    fn adjust(&self, room: &mut Room, pod: &PodNeeds, gpus: &[u32], apply: fn(i64, i64) -> i64) {
        room.cpu = apply(room.cpu, pod.cpu_millicores as i64);
        room.memory = apply(room.memory, pod.memory_bytes as i64);
        for place in gpus.iter().filter_map(|number| self.place_of(*number)) {
            room.gpus[place] =
                apply(room.gpus[place], gpu_bytes(pod, self.devices[place].offered) as i64);
        }
        for (name, amount) in &pod.extended_resources {
            if let Some(place) = self.extended_place(name) {
                room.extended[place] = apply(room.extended[place], *amount as i64);
            }
        }
    }

    pub fn place_of(&self, number: u32) -> Option<usize> {
        self.devices.binary_search_by_key(&number, |device| device.number).ok()
    }

    /// Returns whether anything could fit here that did not before.
    pub(super) fn measure<'a>(
        &mut self,
        pods: impl Iterator<Item = (&'a Workload, &'a Pod)>,
        promised: impl Iterator<Item = (&'a Workload, &'a PodPlacement)>,
        reserved_by: Option<WorkloadId>,
    ) -> bool {
        let [mut vacant, mut later, mut unprotected] = [(); 3].map(|()| self.empty.clone());
        self.has_stopping_pods = false;
        let mut settle = |host: &Self, workload: &Workload, index, gpus: &[u32]| {
            host.take(&mut later, workload.shape().pod(index), gpus);
            if !workload.shape().0.preemptible {
                host.take(&mut unprotected, workload.shape().pod(index), gpus);
            }
        };
        for (workload, pod) in pods {
            self.take(&mut vacant, workload.shape().pod(pod.index), &pod.gpus);
            if pod.stopping {
                self.has_stopping_pods = true;
            } else {
                settle(self, workload, pod.index, &pod.gpus);
            }
        }
        for (workload, pod) in promised {
            settle(self, workload, pod.index, &pod.gpus);
        }
        let now = vacant.least(&later);
        let freed = now.has_more_of_anything(&self.now)
            || later.has_more_of_anything(&self.later)
            || (self.reserved_by.is_some() && self.reserved_by != reserved_by);
        (self.vacant, self.now, self.later, self.unprotected) = (vacant, now, later, unprotected);
        self.reserved_by = reserved_by;
        freed
    }
}
