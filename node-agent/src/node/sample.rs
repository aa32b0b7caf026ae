//! Measures how much of the node, of each GPU and of each pod's share is in use.

use std::{
    collections::{BTreeMap, HashSet},
    mem,
    time::Instant,
};

use allot_bus_schemas::{GpuSample, Measure, NodeSample, PodSample};
use procfs::{Current, CurrentSI, KernelStats, Meminfo};

use super::{Node, Run, RunMap, gpu_monitor::Owners};
use crate::{
    gpus::messages::DeviceUsage,
    lock,
    pods::{folder::State, tree::Table},
    reconcile::RunKey,
};

/// Measured values, by the number of their [`Measure`].
type Values = BTreeMap<i32, f64>;

/// What one sample leaves for the next, which computes rates from it. In the keys, a `RunKey` names
/// one attempt of a pod, and `None` stands for the whole node or the whole GPU.
#[derive(Default)]
pub struct Baseline {
    cpu_seconds: BTreeMap<Option<RunKey>, (Instant, f64)>,
    idle_since: BTreeMap<(Option<RunKey>, String), Instant>,
    started_runs: Vec<RunKey>,
    /// The processes that belong to none of `started_runs`. They need not be read again until that
    /// list changes.
    unrelated_pids: HashSet<i32>,
}

struct Sampler {
    previous: Baseline,
    next: Baseline,
    now: Instant,
    owners: Owners,
}

impl Node {
    pub(crate) async fn sample(&self, previous: Baseline) -> (NodeSample, Baseline) {
        let (devices, owners) = self.measure_gpus().await;
        let runs = lock(&self.runs).clone();
        let is_simulated = self.settings.simulate_gpus.is_some();
        let mut sampler =
            Sampler { previous, next: Baseline::default(), now: Instant::now(), owners };
        let measure = move || {
            let pods = sampler.pods(&runs, &devices);
            let gpus = devices.iter().map(|device| sampler.whole_gpu(None, device)).collect();
            // A simulated node is not the whole machine, and has nothing but its pods.
            let values = if is_simulated { sum_of_pods(&pods) } else { sampler.machine() };
            (NodeSample { values, gpus, pods }, sampler.next)
        };
        // If the task is cancelled, an empty sample only leaves a gap.
        let (mut sample, next) = tokio::task::spawn_blocking(measure).await.unwrap_or_default();
        self.counters.add_to(&mut sample);
        self.arbiter.add_to(&mut sample);
        (sample, next)
    }
}

impl Sampler {
    fn machine(&mut self) -> Values {
        let mut cores = None;
        if let Ok(KernelStats { total, .. }) = KernelStats::current() {
            let busy_ms = total.user_ms()
                + total.nice_ms()
                + total.system_ms()
                + total.irq_ms().unwrap_or(0)
                + total.softirq_ms().unwrap_or(0);
            cores = self.cores_used(None, busy_ms as f64 / 1000.0);
        }
        let memory = Meminfo::current().ok();
        let used_bytes =
            memory.and_then(|memory| memory.mem_total.checked_sub(memory.mem_available?));
        host_values(cores, used_bytes.map(|bytes| bytes as f64))
    }

    fn pods(&mut self, runs: &RunMap, devices: &[DeviceUsage]) -> Vec<PodSample> {
        let mut started = BTreeMap::new();
        for (key, run) in runs {
            let state = run.folder.state();
            if state.started {
                started.insert(*key, state);
            }
        }
        if started.is_empty() {
            return Vec::new();
        }

        self.next.started_runs = started.keys().copied().collect();
        let mut unrelated_pids = HashSet::new();
        if self.next.started_runs == self.previous.started_runs {
            unrelated_pids = mem::take(&mut self.previous.unrelated_pids);
        }
        let mut table = Table::read(&mut unrelated_pids);
        let mut pods = Vec::new();
        for (key, state) in &started {
            pods.push(self.pod(*key, &runs[key], state, &mut table, devices));
        }
        unrelated_pids.extend(table.rest());
        self.next.unrelated_pids = unrelated_pids;
        pods
    }

    fn pod(
        &mut self,
        key: RunKey,
        run: &Run,
        state: &State,
        table: &mut Table,
        devices: &[DeviceUsage],
    ) -> PodSample {
        let tally = match run.launch.engine {
            Some(_) => table.tally(state.container_pid, true),
            None => run.folder.shim().and_then(|shim| table.tally(shim.as_raw(), false)),
        };
        let cgroup_bytes = run.launch.cgroup.as_ref().and_then(|cgroup| cgroup.memory_in_use());
        let memory_bytes = cgroup_bytes.or(tally.map(|tally| tally.resident_bytes));
        let cores = tally.and_then(|tally| self.cores_used(Some(key), tally.cpu_seconds));
        let values = host_values(cores, memory_bytes.map(|bytes| bytes as f64));

        let mut gpus = Vec::new();
        for share in &run.launch.assignment.gpus {
            let Some(device) = devices.iter().find(|gpu| gpu.uuid == share.uuid) else { continue };
            if share.request_bytes == 0 {
                gpus.push(self.whole_gpu(Some(key), device));
            } else {
                gpus.push(self.fraction(key, device));
            }
        }
        PodSample { run: Some(key.1), values, gpus }
    }

    /// Returns the mean number of busy cores since the previous sample, if there was one.
    fn cores_used(&mut self, run: Option<RunKey>, cpu_seconds: f64) -> Option<f64> {
        self.next.cpu_seconds.insert(run, (self.now, cpu_seconds));
        let (previous_at, previous_seconds) = self.previous.cpu_seconds.get(&run)?;
        Some((cpu_seconds - previous_seconds).max(0.0) / (self.now - *previous_at).as_secs_f64())
    }

    fn whole_gpu(&mut self, run: Option<RunKey>, device: &DeviceUsage) -> GpuSample {
        let has_busy_process = device.busy_percent.as_ref().is_some_and(|busy| !busy.is_empty());
        let utilization = device.values.get(&Measure::GpuUtilization.into());
        let is_busy = utilization.map(|percent| *percent > 0.0 || has_busy_process);
        self.with_idle_time(run, device, device.values.clone(), is_busy)
    }

    /// The driver's counters are for the whole GPU, so a pod with a fraction of it gets only the
    /// memory and the utilization of its own processes.
    fn fraction(&mut self, run: RunKey, device: &DeviceUsage) -> GpuSample {
        let is_in_run = |pid: &i32| self.owners.get(pid) == Some(&run);
        let processes = device.process_bytes.iter().filter(|(pid, _)| is_in_run(pid));
        let used_bytes: u64 = processes.map(|(_, bytes)| bytes).sum();
        let mut values = Values::from([(Measure::GpuMemoryUsedBytes.into(), used_bytes as f64)]);

        let mut is_busy = None;
        if let Some(busy) = &device.busy_percent {
            let processes = busy.iter().filter(|(pid, _)| is_in_run(pid));
            let percents: Vec<f64> = processes.map(|(_, percent)| *percent).collect();
            values.insert(Measure::GpuUtilization.into(), percents.iter().sum::<f64>().min(100.0));
            is_busy = Some(!percents.is_empty());
        }
        self.with_idle_time(Some(run), device, values, is_busy)
    }

    /// Adds the idle time, which is above zero exactly when nothing ran during this sample. It is
    /// left out if the driver cannot tell, which `is_busy` says with `None`.
    fn with_idle_time(
        &mut self,
        run: Option<RunKey>,
        device: &DeviceUsage,
        mut values: Values,
        is_busy: Option<bool>,
    ) -> GpuSample {
        let key = (run, device.uuid.clone());
        let idle_since = match is_busy {
            Some(true) => Some(self.now),
            Some(false) => self.previous.idle_since.get(&key).copied(),
            None => None,
        };
        if let Some(since) = idle_since {
            values.insert(Measure::GpuIdleSeconds.into(), (self.now - since).as_secs_f64());
        }
        self.next.idle_since.insert(key, idle_since.unwrap_or(self.now));
        GpuSample { uuid: device.uuid.clone(), values }
    }
}

fn sum_of_pods(pods: &[PodSample]) -> Values {
    let sum =
        |measure: Measure| pods.iter().filter_map(|pod| pod.values.get(&measure.into())).sum();
    host_values(Some(sum(Measure::CpuUsedCores)), Some(sum(Measure::MemoryUsedBytes)))
}

fn host_values(cores: Option<f64>, memory_bytes: Option<f64>) -> Values {
    let mut values = Values::new();
    if let Some(cores) = cores {
        values.insert(Measure::CpuUsedCores.into(), cores);
    }
    if let Some(bytes) = memory_bytes {
        values.insert(Measure::MemoryUsedBytes.into(), bytes);
    }
    values
}
