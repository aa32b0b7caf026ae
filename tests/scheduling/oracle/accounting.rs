//! The oracle's count of what queues (projects and departments) hold and what nodes have free, made
//! afresh from the state.

use std::collections::BTreeMap;

use allot_bus_schemas::{Placement, PodNeeds};
use allot_domain::{
    Amounts, PoolId, State, Time,
    nodes::Node,
    organization::PoolRules,
    workloads::{Workload, gpu_bytes},
};
use allot_scheduler::{Engine, QueueFigures};

/// Portions of a GPU are counted in millionths.
pub const WHOLE_GPU: u32 = 1_000_000;

/// The ids of the two queues that a workload is charged to.
#[derive(Clone, Copy, PartialEq)]
pub struct Queues {
    pub project: u64,
    pub department: u64,
}

impl Queues {
    pub fn of(state: &State, workload: &Workload) -> Self {
        let project = workload.project();
        Self { project: project.0, department: state.projects[&project].department_id }
    }

    pub fn both(self) -> [u64; 2] {
        [self.project, self.department]
    }
}

/// What the running pods of one queue hold in one pool.
pub struct Holdings {
    pub total: Amounts,
    pub non_preemptible: Amounts,
}

impl Holdings {
    pub fn of(state: &State, pool: PoolId, queue: u64) -> Self {
        let in_queue = || {
            state.workloads.values().filter(|workload| {
                workload.pool == Some(pool) && Queues::of(state, workload).both().contains(&queue)
            })
        };
        let non_preemptible = in_queue().filter(|workload| !workload.shape().0.preemptible);
        Self {
            total: in_queue().map(|workload| workload.held()).sum(),
            non_preemptible: non_preemptible.map(|workload| workload.held()).sum(),
        }
    }
}

/// Returns what the workload's queues are charged for the pods of this placement.
pub fn charge_of(workload: &Workload, placement: &Placement) -> Amounts {
    let shape = workload.shape();
    placement.pods.iter().map(|pod| shape.charge(pod.index, pod.gpu_charge.into())).sum()
}

/// Returns the standing (quota, share and holdings) of each project and department by its id, as a
/// new engine computes it.
pub fn standings(state: &State, pool: PoolId, now: Time) -> BTreeMap<u64, QueueFigures> {
    let mut engine = Engine::new(state.clone());
    let explainer = engine.explainer(now);
    let projects = state.projects.keys().map(|id| id.0);
    let departments = state.departments.keys().map(|id| id.0);
    let queues = projects.chain(departments);
    queues.map(|queue| (queue, explainer.standing(pool, queue).unwrap())).collect()
}

/// What is left of a node.
pub struct FreeCapacity<'a> {
    node: &'a Node,
    /// The key is a resource's name, or a GPU's number for that GPU's memory. An amount is negative
    /// if the node is overcommitted.
    amounts: BTreeMap<String, i128>,
    /// The memory of each GPU that the pool keeps for swapping.
    reserved_gpu_bytes: u64,
}

impl<'a> FreeCapacity<'a> {
    pub fn of(state: &State, node: &'a Node) -> Self {
        let inventory = &node.inventory;
        let reserved_gpu_bytes = PoolRules::of(state, node.pool).kept_for_swap().reserved_gpu_bytes;
        let mut amounts = BTreeMap::new();
        for gpu in &inventory.gpus {
            let usable_bytes = gpu.memory_bytes - reserved_gpu_bytes;
            amounts.insert(gpu.number.to_string(), i128::from(usable_bytes));
        }
        amounts.insert("cpu".to_owned(), inventory.cpu_millicores.into());
        amounts.insert("memory".to_owned(), inventory.memory_bytes.into());
        for (name, amount) in &inventory.extended_resources {
            amounts.insert(name.clone(), i128::from(*amount));
        }

        let mut free = Self { node, amounts, reserved_gpu_bytes };
        for (workload, pod) in state.pods_on(node) {
            free.take(workload.shape().pod(pod.index), &pod.gpus);
        }
        free
    }

    /// Returns what will be left once the stopping pods have gone, and the workloads for which
    /// capacity is held have started.
    pub fn after_pending_changes(state: &State, node: &'a Node) -> Self {
        let mut free = Self::of(state, node);
        for (workload, pod) in state.pods_on(node) {
            if pod.stopping {
                free.release(workload.shape().pod(pod.index), &pod.gpus);
            }
        }
        for workload in state.workloads.values() {
            if let Some(placement) = &workload.held_placement {
                free.take_placement(workload, placement);
            }
        }
        free
    }

    /// Takes what the placement's pods on this node need.
    pub fn take_placement(&mut self, workload: &Workload, placement: &Placement) {
        for pod in &placement.pods {
            if pod.node_id == self.node.id.0 {
                self.take(workload.shape().pod(pod.index), &pod.gpus);
            }
        }
    }

    fn take(&mut self, pod: &PodNeeds, gpus: &[u32]) {
        for (name, amount) in self.used_by(pod, gpus) {
            *self.amounts.entry(name).or_default() -= i128::from(amount);
        }
    }

    pub fn release(&mut self, pod: &PodNeeds, gpus: &[u32]) {
        for (name, amount) in self.used_by(pod, gpus) {
            *self.amounts.entry(name).or_default() += i128::from(amount);
        }
    }

    /// Returns what a pod uses when it runs on these GPUs, under the keys of `amounts`.
    fn used_by(&self, pod: &PodNeeds, gpus: &[u32]) -> Vec<(String, u64)> {
        let mut used = Vec::new();
        for &number in gpus {
            let memory_bytes = self.node.inventory.gpus[number as usize].memory_bytes;
            used.push((number.to_string(), gpu_bytes(pod, memory_bytes - self.reserved_gpu_bytes)));
        }
        used.push(("cpu".to_owned(), pod.cpu_millicores));
        used.push(("memory".to_owned(), pod.memory_bytes));
        used.extend(pod.extended_resources.clone());
        used
    }

    pub fn is_overcommitted(&self) -> bool {
        self.amounts.values().any(|free| *free < 0)
    }

    /// Returns how many such pods certainly fit together, up to `max`. Of pods that each take
    /// fractions of several GPUs, it counts one at most.
    pub fn count_fitting(mut self, pod: &PodNeeds, max: u64) -> u64 {
        let max = if pod.gpu_devices > 1 && pod.gpu_portion < WHOLE_GPU { 1 } else { max };
        let gpus_needed = pod.gpu_devices as usize;
        for placed in 0..max {
            let with_space = self.node.inventory.gpus.iter().filter(|gpu| {
                let needed_bytes = gpu_bytes(pod, gpu.memory_bytes - self.reserved_gpu_bytes);
                self.amounts[&gpu.number.to_string()] >= i128::from(needed_bytes)
            });
            let gpus: Vec<_> = with_space.map(|gpu| gpu.number).take(gpus_needed).collect();
            self.take(pod, &gpus);
            if gpus.len() != gpus_needed || self.is_overcommitted() {
                return placed;
            }
        }
        max
    }
}
