//! Every object's metrics at one moment, from the state and the nodes' latest samples.
//!
//! Metrics add up along two paths. Hardware capacity and activity are summed from a GPU to its
//! node, pool and cluster. What a pod uses is summed into its workload, project and department.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus::traffic::Traffic;
use allot_bus_schemas::{
    GpuSample, Measure, NodeSample, Phase, UsageLevel as Level,
    units::{CORE, GPU, to_decimal},
};
use allot_domain::{
    Amounts, DepartmentId, NodeId, PoolId, ProjectId, State, Time,
    nodes::Node,
    organization::Terms,
    workloads::{Pod, Stage, Workload, gpu_bytes, gpu_weight, limits},
};

use super::values::Values;

const ALLOCATED: [Measure; 3] =
    [Measure::GpusAllocated, Measure::CpuAllocatedCores, Measure::MemoryAllocatedBytes];
const QUOTA: [Measure; 3] = [Measure::GpuQuota, Measure::CpuQuotaCores, Measure::MemoryQuotaBytes];
const NON_PREEMPTIBLE: [Measure; 3] = [
    Measure::GpusNonPreemptible,
    Measure::CpuNonPreemptibleCores,
    Measure::MemoryNonPreemptibleBytes,
];

/// The metrics that a GPU takes from the shares of the pods that hold it.
const HELD_OF_GPU: [Measure; 3] =
    [Measure::GpusSampled, Measure::GpusIdle, Measure::GpuMemoryAllocatedBytes];

/// Request rates and latencies are averaged over this long.
const TRAFFIC_WINDOW_MS: Time = 10_000;

/// Identifies an object, or a part of it, that has metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub id: u64,
    pub level: Level,
    /// Which part of the object this is. Numbers that the level does not use are 0.
    ///
    /// | Level | Numbers |
    /// |---|---|
    /// | `ProjectPool`, `DepartmentPool` | The pool's id |
    /// | `Gpu` | The GPU's number on its node |
    /// | `Pod` | The pod's number |
    /// | `PodGpu` | The pod's number, and the GPU's index among the pod's GPUs |
    /// | `Unspecified` | The ids of a department, a pool and a user |
    pub part: [u64; 3],
}

impl Key {
    pub fn whole(level: Level, id: u64) -> Self {
        Self { id, level, part: [0; 3] }
    }

    fn part(level: Level, id: u64, first: impl Into<u64>) -> Self {
        Self { id, level, part: [first.into(), 0, 0] }
    }

    /// Identifies what one user holds in a project. Only the consumption report reads these keys.
    pub fn of_holder(project: u64, department: u64, pool: u64, user: u64) -> Self {
        Self { id: project, level: Level::Unspecified, part: [department, pool, user] }
    }
}

pub type Samples = BTreeMap<NodeId, Arc<NodeSample>>;

#[derive(Default)]
pub struct Survey(pub BTreeMap<Key, Values>);

/// Which nodes get keys for themselves and for their GPUs, pods and workloads.
///
/// Either way, every node counts towards its pool, and every pod towards its project.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// Only the nodes that have sent a sample.
    Sampled,
    All,
}

/// A node as the survey sees it.
struct SurveyedNode<'a> {
    node: &'a Node,
    /// This is empty if the node has sent no sample lately.
    sample: &'a NodeSample,
    in_detail: bool,
}

impl Survey {
    pub fn take(state: &State, samples: &Samples, detail: Detail, now: Time) -> Self {
        let mut survey = Self::default();
        let no_sample = NodeSample::default();
        for node in state.nodes.values() {
            let sample = samples.get(&node.id).map(Arc::as_ref);
            let surveyed = SurveyedNode {
                node,
                sample: sample.unwrap_or(&no_sample),
                in_detail: sample.is_some() || detail == Detail::All,
            };
            survey.add_node(state, &surveyed);
        }
        survey.add_queues(state);
        for workload in state.workloads.values() {
            if workload.stage == Stage::Waiting {
                survey.add_waiting(state, workload, now);
            }
        }
        survey
    }

    pub fn add_traffic(&mut self, state: &State, traffic: &Traffic, now: Time) {
        for id in &state.services {
            let load = traffic.total(id.0, TRAFFIC_WINDOW_MS, now);
            let requests = load.requests as f64;
            let values = self.values_mut(Key::whole(Level::Workload, id.0));
            values.put(Measure::RequestsPerSecond, requests * 1000.0 / TRAFFIC_WINDOW_MS as f64);
            if load.requests > 0 {
                let total_latency_ms = load.latency_microseconds as f64 / 1000.0;
                values.put(Measure::LatencyMs, total_latency_ms / requests);
            }
        }
    }

    fn values_mut(&mut self, key: Key) -> &mut Values {
        self.0.entry(key).or_default()
    }

    fn add(&mut self, keys: impl IntoIterator<Item = Key>, values: &Values) {
        for key in keys {
            self.values_mut(key).add(values);
        }
    }

    /// A waiting workload counts in the first pool that it asks for.
    fn add_waiting(&mut self, state: &State, workload: &Workload, now: Time) {
        let Some(pool) = workload.pools().find(|pool| state.pools.contains_key(pool)) else {
            return;
        };
        let mut values = Values::default();
        values.put(Measure::WorkloadsWaiting, 1.0);
        values.put(Measure::WaitingSeconds, (now - workload.waiting_since).max(0) as f64 / 1000.0);
        self.add(keys_of_queues(state, workload.project(), pool), &values);
        self.add(keys_of_pool(workload.cluster.0, pool), &values);
    }

    fn add_node(&mut self, state: &State, surveyed: &SurveyedNode<'_>) {
        let SurveyedNode { node, sample, in_detail } = *surveyed;
        let inventory = &node.inventory;
        let mut node_values = Values::sampled(&sample.values);
        // An idle node has zero allocated, which differs from an unknown amount.
        node_values.put_amounts(ALLOCATED, Amounts::ZERO);

        let mut held_by_gpu: BTreeMap<u32, Values> = BTreeMap::new();
        for (workload, pod) in state.pods_on(node).filter(|(_, pod)| pod.is_charged()) {
            node_values.put_amounts(ALLOCATED, workload.charge_of(pod));
            node_values.put(Measure::Pods, 1.0);
            let shares = self.add_pod(state, surveyed, workload, pod);
            for (number, share) in pod.gpus.iter().zip(&shares) {
                let held = held_by_gpu.entry(*number).or_default();
                held.add_only(&HELD_OF_GPU, share);
                held.add_only(&[Measure::GpusAllocated], share);
            }
        }

        let takes_work = node.ready && !node.cordoned && !inventory.takes_no_work;
        for gpu in &inventory.gpus {
            let weight = gpu_weight(gpu) as f64;
            let is_ready = takes_work && gpu.withheld.is_none();
            let held = held_by_gpu.get(&gpu.number);
            let mut values = gpu_sample(&sample.gpus, &gpu.uuid);
            values.put(Measure::Gpus, weight);
            values.put(Measure::GpusReady, if is_ready { weight } else { 0.0 });
            values.put(Measure::GpusFree, if is_ready && held.is_none() { weight } else { 0.0 });
            values.put(Measure::GpuMemoryBytes, gpu.memory_bytes as f64);
            values.put(Measure::GpuMemoryAllocatedBytes, 0.0);
            if let Some(held) = held {
                values.add_only(&HELD_OF_GPU, held);
            }
            node_values.add(&values);
            if in_detail {
                // The allocation is added only after the node's sum, because the node has already
                // counted it from its pods.
                let allocated = held.and_then(|held| held.get(Measure::GpusAllocated));
                values.put(Measure::GpusAllocated, allocated.unwrap_or(0.0));
                self.0.insert(Key::part(Level::Gpu, node.id.0, gpu.number), values);
            }
        }

        let has_gpus = !inventory.gpus.is_empty();
        let is_free = takes_work && held_by_gpu.is_empty();
        node_values.put(Measure::GpuNodes, one_if(has_gpus));
        node_values.put(Measure::GpuNodesReady, one_if(has_gpus && takes_work));
        node_values.put(Measure::GpuNodesFree, one_if(has_gpus && is_free));
        node_values.put(Measure::CpuCores, to_decimal(inventory.cpu_millicores, CORE));
        node_values.put(Measure::MemoryBytes, inventory.memory_bytes as f64);
        self.add(keys_of_pool(node.cluster.0, node.pool), &node_values);
        if in_detail {
            self.add([Key::whole(Level::Node, node.id.0)], &node_values);
        }
    }

    /// Returns the values of the pod's share of each of its GPUs.
    fn add_pod(
        &mut self,
        state: &State,
        surveyed: &SurveyedNode<'_>,
        workload: &Workload,
        pod: &Pod,
    ) -> Vec<Values> {
        let SurveyedNode { node, sample, in_detail } = *surveyed;
        let sample = sample.pods.iter().find(|sample| sample.run == Some(workload.run_of(pod)));
        let mut used = sample.map(|sample| Values::sampled(&sample.values)).unwrap_or_default();

        let mut shares = Vec::new();
        for (number, uuid) in pod.gpus.iter().zip(&pod.gpu_uuids) {
            let charge = to_decimal(pod.gpu_charge, GPU) / pod.gpus.len() as f64;
            let mut share = gpu_sample(sample.map_or(&[], |sample| &sample.gpus), uuid);
            if let Some(idle_seconds) = share.get(Measure::GpuIdleSeconds) {
                share.put(Measure::GpusSampled, charge);
                share.put(Measure::GpusIdle, if idle_seconds > 0.0 { charge } else { 0.0 });
            }
            let memory_bytes = node.gpu(*number).map_or(0, |gpu| gpu.memory_bytes);
            let allocated_bytes = gpu_bytes(workload.shape().pod(pod.index), memory_bytes);
            share.put(Measure::GpuMemoryAllocatedBytes, allocated_bytes as f64);
            used.add(&share);
            // The allocation stays out of `used`, because projects and departments take theirs from
            // the state.
            share.put(Measure::GpusAllocated, charge);
            shares.push(share);
        }
        used.put(Measure::Pods, 1.0);
        used.put(Measure::PodsRunning, one_if(pod.phase() == Phase::Running));

        let project = workload.project();
        let pool = workload.pool.unwrap_or(node.pool);
        self.add(keys_of_queues(state, project, pool), &used);
        let department = state.place_or_account(project.0).department;
        let holder = Key::of_holder(project.0, department, pool.0, workload.creator.id);
        for metric in [Measure::GpusSampled, Measure::GpusIdle] {
            if let Some(value) = used.get(metric) {
                self.values_mut(holder).put(metric, value);
            }
        }
        if in_detail {
            self.add_pod_detail(workload, pod, used, &shares);
        }
        shares
    }

    fn add_pod_detail(
        &mut self,
        workload: &Workload,
        pod: &Pod,
        mut used: Values,
        shares: &[Values],
    ) {
        used.put_amounts(ALLOCATED, workload.charge_of(pod));
        let limits = workload.spec_of(pod.index).map(limits).unwrap_or_default();
        if let Some(millicores) = limits.cpu_millicores {
            used.put(Measure::CpuLimitCores, to_decimal(millicores, CORE));
        }
        if let Some(bytes) = limits.memory_bytes {
            used.put(Measure::MemoryLimitBytes, bytes as f64);
        }
        // The pods of a sweep's jobs, or of a served model's replicas, are filed under the workload
        // that the user submitted.
        let id = workload.named_id().0;
        let number = workload.pod_number(pod.index);
        self.add([Key::whole(Level::Workload, id), Key::part(Level::Pod, id, number)], &used);
        for (gpu_index, share) in (0..).zip(shares) {
            let key = Key { id, level: Level::PodGpu, part: [number.into(), gpu_index, 0] };
            self.0.insert(key, share.clone());
        }
    }

    /// Adds the allocations and quotas of projects and departments. The quota of a pool or a
    /// cluster is the sum of its projects' quotas.
    fn add_queues(&mut self, state: &State) {
        let mut quotas: BTreeMap<Key, Amounts> = BTreeMap::new();
        let mut add_quota = |keys: [Key; 2], quota: Amounts| {
            for key in keys {
                *quotas.entry(key).or_default() += quota;
            }
        };
        let mut project_quota_sums: BTreeMap<(u64, PoolId), Amounts> = BTreeMap::new();
        for (id, project) in &state.projects {
            for pool in pools_of(state, project.cluster_id) {
                let usage = state.usage.get(&(pool, *id));
                let mut values = Values::default();
                values.put_amounts(ALLOCATED, usage.map_or(Amounts::ZERO, |usage| usage.held));
                let non_preemptible = usage.map_or(Amounts::ZERO, |usage| usage.protected);
                values.put_amounts(NON_PREEMPTIBLE, non_preemptible);
                self.add(keys_of_queues(state, *id, pool), &values);

                let quota = Terms::of_project(project, pool).quota;
                add_quota(keys_of_project(*id, pool), quota);
                add_quota(keys_of_pool(project.cluster_id, pool), quota);
                *project_quota_sums.entry((project.department_id, pool)).or_default() += quota;
            }
        }
        for (DepartmentId(id), department) in &state.departments {
            for pool in pools_of(state, department.cluster_id) {
                let of_projects = project_quota_sums.get(&(*id, pool)).copied().unwrap_or_default();
                let quota = Terms::of_department(department, pool, of_projects).quota;
                add_quota(keys_of_department(*id, pool), quota);
                // This gives a pool its keys even if the cluster has no projects.
                add_quota(keys_of_pool(department.cluster_id, pool), Amounts::ZERO);
            }
        }
        for (key, quota) in quotas {
            let values = self.values_mut(key);
            values.put_amounts(QUOTA, quota);
            // These are known to be zero if nothing else adds to them.
            values.put_amounts(ALLOCATED, Amounts::ZERO);
            values.put(Measure::WorkloadsWaiting, 0.0);
        }
    }
}

fn one_if(condition: bool) -> f64 {
    if condition { 1.0 } else { 0.0 }
}

fn gpu_sample(samples: &[GpuSample], uuid: &str) -> Values {
    match samples.iter().find(|sample| sample.uuid == uuid) {
        Some(sample) => Values::sampled(&sample.values),
        None => Values::default(),
    }
}

fn pools_of(state: &State, cluster: u64) -> impl Iterator<Item = PoolId> {
    state.pools.iter().filter(move |(_, pool)| pool.cluster_id == cluster).map(|(id, _)| *id)
}

fn keys_of_pool(cluster: u64, pool: PoolId) -> [Key; 2] {
    [Key::whole(Level::Pool, pool.0), Key::whole(Level::Cluster, cluster)]
}

fn keys_of_project(ProjectId(id): ProjectId, pool: PoolId) -> [Key; 2] {
    [Key::whole(Level::Project, id), Key::part(Level::ProjectPool, id, pool.0)]
}

fn keys_of_department(id: u64, pool: PoolId) -> [Key; 2] {
    [Key::whole(Level::Department, id), Key::part(Level::DepartmentPool, id, pool.0)]
}

/// Returns the keys of the project and of its department, both overall and in the pool.
fn keys_of_queues(
    state: &State,
    project: ProjectId,
    pool: PoolId,
) -> impl Iterator<Item = Key> + use<> {
    let department = state.place_or_account(project.0).department;
    keys_of_project(project, pool).into_iter().chain(keys_of_department(department, pool))
}
