//! Every object's metrics at one moment, from the state and the nodes' latest samples.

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
const PROTECTED: [Measure; 3] = [
    Measure::GpusNonPreemptible,
    Measure::CpuNonPreemptibleCores,
    Measure::MemoryNonPreemptibleBytes,
];

const TRAFFIC_OVER_MS: Time = 10_000;

/// An object, or a part of it. The numbers of a part are a pool's id; a GPU's number; or a pod's, and a GPU's place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub id: u64,
    pub level: Level,
    pub part: [u64; 3],
}

impl Key {
    pub fn whole(level: Level, id: u64) -> Self {
        Self { id, level, part: [0; 3] }
    }

    fn part(level: Level, id: u64, first: impl Into<u64>) -> Self {
        Self { id, level, part: [first.into(), 0, 0] }
    }

    /// What one user holds of a project, for the consumption report. No question asks for this level.
    pub fn of_holder(project: u64, department: u64, pool: u64, user: u64) -> Self {
        Self { id: project, level: Level::Unspecified, part: [department, pool, user] }
    }
}

pub type Samples = BTreeMap<NodeId, Arc<NodeSample>>;

#[derive(Default)]
pub struct Survey(pub BTreeMap<Key, Values>);

/// Which nodes' GPUs, pods and workloads a survey has. All count towards their pools and queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Sampled,
    All,
}

impl Survey {
    pub fn take(state: &State, samples: &Samples, detail: Detail, now: Time) -> Self {
        let mut survey = Self::default();
        for node in state.nodes.values() {
            let sample = samples.get(&node.id);
            survey.node(
                state,
                node,
                sample.map_or(&NodeSample::default(), |own| own),
                sample.is_some() || detail == Detail::All,
            );
        }
        survey.queues(state);
        for workload in state.workloads.values().filter(|own| own.stage == Stage::Waiting) {
            let mut own = Values::default();
            own.put(Measure::WorkloadsWaiting, 1.0);
            own.put(Measure::WaitingSeconds, (now - workload.waiting_since).max(0) as f64 / 1000.0);
            let pool = workload.pools().find(|pool| state.pools.contains_key(pool));
            survey.add(
                pool.into_iter().flat_map(|pool| keys_of_queues(state, workload.project(), pool)),
                &own,
            );
            survey.add(
                pool.into_iter().flat_map(|pool| keys_of_pool(workload.cluster.0, pool)),
                &own,
            );
        }
        survey
    }

    pub fn add_traffic(&mut self, state: &State, traffic: &Traffic, now: Time) {
        for id in &state.services {
            let load = traffic.total(id.0, TRAFFIC_OVER_MS, now);
            let own = self.at(Key::whole(Level::Workload, id.0));
            own.put(
                Measure::RequestsPerSecond,
                load.requests as f64 * 1000.0 / TRAFFIC_OVER_MS as f64,
            );
            if load.requests > 0 {
                own.put(
                    Measure::LatencyMs,
                    load.latency_microseconds as f64 / 1000.0 / load.requests as f64,
                );
            }
        }
    }

    fn at(&mut self, key: Key) -> &mut Values {
        self.0.entry(key).or_default()
    }

    fn add(&mut self, keys: impl IntoIterator<Item = Key>, values: &Values) {
        keys.into_iter().for_each(|key| self.at(key).add(values));
    }

    fn node(&mut self, state: &State, node: &Node, sample: &NodeSample, in_detail: bool) {
        let (inventory, mut own) = (&node.inventory, Values::sampled(&sample.values));
        let mut held: BTreeMap<u32, Values> = BTreeMap::new();
        own.put_amounts(ALLOCATED, Amounts::ZERO);
        for (workload, pod) in state.pods_on(node).filter(|(_, pod)| pod.is_held()) {
            own.put_amounts(ALLOCATED, workload.charge_of(pod));
            own.put(Measure::Pods, 1.0);
            let shares = self.pod(state, node, (workload, pod), sample, in_detail);
            for (number, share) in pod.gpus.iter().zip(&shares) {
                for metric in
                    [Measure::GpusSampled, Measure::GpusIdle, Measure::GpuMemoryAllocatedBytes]
                {
                    share
                        .get(metric)
                        .into_iter()
                        .for_each(|value| held.entry(*number).or_default().put(metric, value));
                }
                held.entry(*number)
                    .or_default()
                    .put(Measure::GpusAllocated, share.get(Measure::GpusAllocated).unwrap_or(0.0));
            }
        }
        let takes_work = node.ready && !node.cordoned && !inventory.takes_no_work;
        for gpu in &inventory.gpus {
            let (mut values, weight) = (sample_of(&sample.gpus, &gpu.uuid), gpu_weight(gpu) as f64);
            let (is_ready, held) = (takes_work && gpu.withheld.is_none(), held.get(&gpu.number));
            values.put(Measure::Gpus, weight);
            values.put(Measure::GpusReady, if is_ready { weight } else { 0.0 });
            values.put(Measure::GpusFree, if is_ready && held.is_none() { weight } else { 0.0 });
            values.put(Measure::GpuMemoryBytes, gpu.memory_bytes as f64);
            values.put(Measure::GpuMemoryAllocatedBytes, 0.0);
            let shares = held.iter().flat_map(|held| held.iter());
            shares
                .filter(|(metric, _)| *metric != Measure::GpusAllocated)
                .for_each(|(metric, value)| values.put(metric, value));
            own.add(&values);
            if in_detail {
                values.put(
                    Measure::GpusAllocated,
                    held.and_then(|own| own.get(Measure::GpusAllocated)).unwrap_or(0.0),
                );
                self.0.insert(Key::part(Level::Gpu, node.id.0, gpu.number), values);
            }
        }
        let if_it_has_gpus = |holds: bool| f64::from(u8::from(holds && !inventory.gpus.is_empty()));
        own.put(Measure::GpuNodes, if_it_has_gpus(true));
        own.put(Measure::GpuNodesReady, if_it_has_gpus(takes_work));
        own.put(Measure::GpuNodesFree, if_it_has_gpus(takes_work && held.is_empty()));
        own.put(Measure::CpuCores, to_decimal(inventory.cpu_millicores, CORE));
        own.put(Measure::MemoryBytes, inventory.memory_bytes as f64);
        self.add(keys_of_pool(node.cluster.0, node.pool), &own);
        self.add(in_detail.then_some(Key::whole(Level::Node, node.id.0)), &own);
    }

    /// Returns the values of its share of each of its GPUs.
    fn pod(
        &mut self,
        state: &State,
        node: &Node,
        (workload, pod): (&Workload, &Pod),
        sample: &NodeSample,
        in_detail: bool,
    ) -> Vec<Values> {
        let sample = sample.pods.iter().find(|own| own.run == Some(workload.run_of(pod)));
        let mut used = sample.map(|own| Values::sampled(&own.values)).unwrap_or_default();
        let gpus = to_decimal(pod.gpu_charge, GPU) / pod.gpus.len() as f64;
        let share = |(number, uuid): (&u32, &Arc<str>)| {
            let mut own = sample_of(sample.map_or(&[], |own| &own.gpus), uuid);
            if let Some(idle_seconds) = own.get(Measure::GpuIdleSeconds) {
                own.put(Measure::GpusSampled, gpus);
                own.put(Measure::GpusIdle, if idle_seconds > 0.0 { gpus } else { 0.0 });
            }
            let memory = node.gpu(*number).map_or(0, |gpu| gpu.memory_bytes);
            own.put(
                Measure::GpuMemoryAllocatedBytes,
                gpu_bytes(workload.shape().pod(pod.index), memory) as f64,
            );
            used.add(&own);
            own.put(Measure::GpusAllocated, gpus);
            own
        };
        let shares: Vec<_> = pod.gpus.iter().zip(&pod.gpu_uuids).map(share).collect();
        used.put(Measure::Pods, 1.0);
        used.put(Measure::PodsRunning, f64::from(u8::from(pod.phase() == Phase::Running)));
        let (project, pool) = (workload.project(), workload.pool.unwrap_or(node.pool));
        self.add(keys_of_queues(state, project, pool), &used);
        for metric in [Measure::GpusSampled, Measure::GpusIdle] {
            let holder = Key::of_holder(
                project.0,
                state.place_or_account(project.0).department,
                pool.0,
                workload.creator.id,
            );
            used.get(metric).into_iter().for_each(|value| self.at(holder).put(metric, value));
        }
        if in_detail {
            let (id, number) = (workload.named_id().0, workload.pod_number(pod.index));
            let limits = workload.spec_of(pod.index).map(limits).unwrap_or_default();
            used.put_amounts(ALLOCATED, workload.charge_of(pod));
            limits
                .cpu_millicores
                .into_iter()
                .for_each(|own| used.put(Measure::CpuLimitCores, to_decimal(own, CORE)));
            limits
                .memory_bytes
                .into_iter()
                .for_each(|own| used.put(Measure::MemoryLimitBytes, own as f64));
            self.add([Key::whole(Level::Workload, id), Key::part(Level::Pod, id, number)], &used);
            let key = |place| Key { id, level: Level::PodGpu, part: [number.into(), place, 0] };
            self.0.extend((0..).map(key).zip(shares.iter().cloned()));
        }
        shares
    }

    fn queues(&mut self, state: &State) {
        let mut quotas: BTreeMap<Key, Amounts> = BTreeMap::new();
        let mut promise = |keys: &[Key], quota: Amounts| {
            keys.iter().for_each(|key| *quotas.entry(*key).or_default() += quota)
        };
        let pools_of = |cluster: u64| {
            state
                .pools
                .iter()
                .filter(move |(_, pool)| pool.cluster_id == cluster)
                .map(|(id, _)| *id)
        };
        let mut promised: BTreeMap<(u64, PoolId), Amounts> = BTreeMap::new();
        for (id, project) in &state.projects {
            for pool in pools_of(project.cluster_id) {
                let (usage, mut own) = (state.usage.get(&(pool, *id)), Values::default());
                own.put_amounts(ALLOCATED, usage.map(|usage| usage.held).unwrap_or_default());
                own.put_amounts(PROTECTED, usage.map(|usage| usage.protected).unwrap_or_default());
                let (keys, quota) =
                    (keys_of_queues(state, *id, pool), Terms::of_project(project, pool).quota);
                self.add(keys, &own);
                promise(&keys[..2], quota);
                promise(&keys_of_pool(project.cluster_id, pool), quota);
                *promised.entry((project.department_id, pool)).or_default() += quota;
            }
        }
        for (DepartmentId(id), department) in &state.departments {
            for pool in pools_of(department.cluster_id) {
                let promised = promised.get(&(*id, pool)).copied().unwrap_or_default();
                let keys = [
                    Key::whole(Level::Department, *id),
                    Key::part(Level::DepartmentPool, *id, pool.0),
                ];
                promise(&keys, Terms::of_department(department, pool, promised).quota);
                promise(&keys_of_pool(department.cluster_id, pool), Amounts::ZERO);
            }
        }
        for (key, quota) in quotas {
            let own = self.at(key);
            own.put_amounts(QUOTA, quota);
            own.put_amounts(ALLOCATED, Amounts::ZERO);
            own.put(Measure::WorkloadsWaiting, 0.0);
        }
    }
}

fn sample_of(gpus: &[GpuSample], uuid: &str) -> Values {
    gpus.iter()
        .find(|own| own.uuid == uuid)
        .map(|own| Values::sampled(&own.values))
        .unwrap_or_default()
}

fn keys_of_pool(cluster: u64, pool: PoolId) -> [Key; 2] {
    [Key::whole(Level::Pool, pool.0), Key::whole(Level::Cluster, cluster)]
}

/// The project's come first.
fn keys_of_queues(state: &State, ProjectId(project): ProjectId, pool: PoolId) -> [Key; 4] {
    let department = state.place_or_account(project).department;
    [
        Key::whole(Level::Project, project),
        Key::part(Level::ProjectPool, project, pool.0),
        Key::whole(Level::Department, department),
        Key::part(Level::DepartmentPool, department, pool.0),
    ]
}
