//! How much of the node, of each GPU and of each pod's share is used.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Instant,
};

use allot_bus_schemas::{GpuSample, GpuShare, Measure, NodeSample, PodSample};
use procfs::{Current, CurrentSI, KernelStats, Meminfo};

use super::{Node, Run};
use crate::{
    gpus::messages::Measured,
    lock,
    pods::{folder::State, tree::Table},
    reconcile::RunKey,
};

type Values = BTreeMap<i32, f64>;

/// What the next sample is measured against. A run of `None` stands for the whole node, or the whole GPU.
#[derive(Default)]
pub struct Earlier {
    cpu_seconds: BTreeMap<Option<RunKey>, (Instant, f64)>,
    idle_since: BTreeMap<(Option<RunKey>, String), Instant>,
    /// The processes that are of none of these runs, and so need not be read again.
    strangers: (Vec<RunKey>, HashSet<i32>),
}

struct Sampling {
    last: Earlier,
    next: Earlier,
    now: Instant,
    devices: Vec<Measured>,
    owners: BTreeMap<i32, RunKey>,
}

impl Node {
    pub(crate) async fn sample(&self, last: Earlier) -> (NodeSample, Earlier) {
        let (devices, owners) = self.measure_gpus().await;
        let (runs, is_simulated) =
            (lock(&self.runs).clone(), self.settings.simulate_gpus.is_some());
        let sampling =
            Sampling { last, next: Earlier::default(), now: Instant::now(), devices, owners };
        let (mut sample, next) =
            tokio::task::spawn_blocking(move || sampling.finish(&runs, is_simulated))
                .await
                .unwrap_or_default();
        self.counts.add_to(&mut sample);
        self.arbiter.add_to(&mut sample);
        (sample, next)
    }
}

impl Sampling {
    fn finish(
        mut self,
        runs: &BTreeMap<RunKey, Arc<Run>>,
        is_simulated: bool,
    ) -> (NodeSample, Earlier) {
        let devices = std::mem::take(&mut self.devices);
        let pods = self.pods(runs, &devices);
        let gpus = devices.iter().map(|device| self.whole_gpu(None, device)).collect();
        // A simulated node is not the machine, and has nothing but its pods.
        let of_pods =
            |metric: Measure| pods.iter().filter_map(|pod| pod.values.get(&metric.into())).sum();
        let values = match is_simulated {
            true => host_values(
                Some(of_pods(Measure::CpuUsedCores)),
                Some(of_pods(Measure::MemoryUsedBytes)),
            ),
            false => self.machine(),
        };
        (NodeSample { values, gpus, pods }, self.next)
    }

    fn machine(&mut self) -> Values {
        let busy = KernelStats::current().ok().map(|KernelStats { total, .. }| {
            total.user_ms()
                + total.nice_ms()
                + total.system_ms()
                + total.irq_ms().unwrap_or(0)
                + total.softirq_ms().unwrap_or(0)
        });
        let memory =
            Meminfo::current().ok().and_then(|own| own.mem_total.checked_sub(own.mem_available?));
        host_values(
            busy.and_then(|ms| self.cores(None, ms as f64 / 1000.0)),
            memory.map(|bytes| bytes as f64),
        )
    }

    fn pods(&mut self, runs: &BTreeMap<RunKey, Arc<Run>>, devices: &[Measured]) -> Vec<PodSample> {
        let states = runs.iter().map(|(key, run)| (*key, run, run.folder.state()));
        let started: Vec<_> = states.filter(|(.., state)| state.started).collect();
        if started.is_empty() {
            return Vec::new();
        }
        let (keys, (known_for, known)): (Vec<_>, _) =
            (started.iter().map(|own| own.0).collect(), std::mem::take(&mut self.last.strangers));
        let mut strangers = if known_for == keys { known } else { HashSet::new() };
        let mut table = Table::read(&mut strangers);
        let pods = started
            .iter()
            .map(|(key, run, state)| self.pod((*key, run, state), &mut table, devices))
            .collect();
        strangers.extend(table.rest());
        self.next.strangers = (keys, strangers);
        pods
    }

    fn pod(
        &mut self,
        (key, run, state): (RunKey, &Run, &State),
        table: &mut Table,
        devices: &[Measured],
    ) -> PodSample {
        let tally = match run.launch.engine {
            Some(_) => table.tally(state.container_pid, true),
            None => run.folder.shim().and_then(|shim| table.tally(shim.as_raw(), false)),
        };
        let in_cgroup = run.launch.cgroup.as_ref().and_then(|cgroup| cgroup.memory_in_use());
        let memory = in_cgroup.or(tally.map(|own| own.resident_bytes)).map(|bytes| bytes as f64);
        let values =
            host_values(tally.and_then(|own| self.cores(Some(key), own.cpu_seconds)), memory);
        let gpu = |share: &GpuShare| {
            let device = devices.iter().find(|device| device.uuid == share.uuid)?;
            Some(if share.request_bytes == 0 {
                self.whole_gpu(Some(key), device)
            } else {
                self.fraction(key, device)
            })
        };
        PodSample {
            run: Some(key.1),
            values,
            gpus: run.launch.assignment.gpus.iter().filter_map(gpu).collect(),
        }
    }

    /// `None` the first time.
    fn cores(&mut self, run: Option<RunKey>, cpu_seconds: f64) -> Option<f64> {
        self.next.cpu_seconds.insert(run, (self.now, cpu_seconds));
        let (then, before) = self.last.cpu_seconds.get(&run)?;
        Some((cpu_seconds - before).max(0.0) / (self.now - *then).as_secs_f64())
    }

    fn whole_gpu(&mut self, run: Option<RunKey>, device: &Measured) -> GpuSample {
        let has_worked = device.working.as_ref().is_some_and(|working| !working.is_empty());
        let is_busy = device
            .values
            .get(&Measure::GpuUtilization.into())
            .map(|percent| *percent > 0.0 || has_worked);
        self.with_idle_time(run, device, device.values.clone(), is_busy)
    }

    /// The counters are the whole GPU's, so a fraction has only its processes' memory and work.
    fn fraction(&mut self, run: RunKey, device: &Measured) -> GpuSample {
        let is_own = |pid: &i32| self.owners.get(pid) == Some(&run);
        let bytes: u64 =
            device.processes.iter().filter(|(pid, _)| is_own(pid)).map(|(_, bytes)| bytes).sum();
        let working: Option<Vec<f64>> = device
            .working
            .as_ref()
            .map(|all| all.iter().filter(|(pid, _)| is_own(pid)).map(|(_, own)| *own).collect());
        let mut values = Values::from([(Measure::GpuMemoryUsedBytes.into(), bytes as f64)]);
        values.extend(
            working
                .iter()
                .map(|own| (Measure::GpuUtilization.into(), own.iter().sum::<f64>().min(100.0))),
        );
        self.with_idle_time(Some(run), device, values, working.map(|own| !own.is_empty()))
    }

    /// The time is above zero exactly when it did nothing in this sample.
    fn with_idle_time(
        &mut self,
        run: Option<RunKey>,
        device: &Measured,
        mut values: Values,
        is_busy: Option<bool>,
    ) -> GpuSample {
        let key = (run, device.uuid.clone());
        let since = self.last.idle_since.get(&key).copied().filter(|_| is_busy == Some(false));
        if is_busy == Some(true) || since.is_some() {
            let seconds = since.map_or(0.0, |since| (self.now - since).as_secs_f64());
            values.insert(Measure::GpuIdleSeconds.into(), seconds);
        }
        self.next.idle_since.insert(key, since.unwrap_or(self.now));
        GpuSample { uuid: device.uuid.clone(), values }
    }
}

fn host_values(cores: Option<f64>, memory_bytes: Option<f64>) -> Values {
    let both = [(Measure::CpuUsedCores, cores), (Measure::MemoryUsedBytes, memory_bytes)];
    both.into_iter().filter_map(|(metric, value)| Some((metric.into(), value?))).collect()
}
