//! Watches the GPUs: their health, which processes use them, and whether pods with fractions
//! (shares of a GPU's memory) stay within their shares.
//!
//! The monitor asks the helper process that talks to the driver for two things at intervals. A
//! *survey* lists the devices. A *poll* reads each device's errors and processes. After each poll
//! the monitor works out which run (one attempt of a pod) owns each process, keeps new work off the
//! GPUs that are faulty or that a process outside any pod uses, and kills the processes that the
//! [`watchdog`] selects.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, mem,
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{Enforcement, Finding, GpuShare, Measure, codes, units::format_bytes};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::time::sleep;

use super::{Node, Run, RunMap, idle::IdleClocks, run::cgroups_of};
use crate::{
    cgroups::Cgroup,
    gpus::{
        driver::Driver,
        messages::{DeviceStatus, DeviceUsage, Poll, Reply, Request},
        watchdog::{self, KillReason, Tenant},
    },
    lock,
    pods::{hook, launch::Launch},
    reconcile::RunKey,
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// While some pod has a fraction, this bounds how long it can exceed its memory unnoticed.
const SHARED_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The least time between two restarts of a helper that has crashed.
const RESTART_INTERVAL: Duration = Duration::from_secs(3);

const SURVEY_INTERVAL: Duration = Duration::from_secs(30);

/// What the watchdog allows each process of a hooked pod on top of the pod's limit. A hooked pod
/// has the hook library loaded, which intercepts its calls to the driver. That library lets the pod
/// allocate all of its limit, and cannot see what CUDA's contexts take besides.
const CONTEXT_ALLOWANCE_BYTES: u64 = 1 << 30;

/// The bytes that each run with a fraction uses, by run and GPU UUID.
type UsedBytes = BTreeMap<(RunKey, String), u64>;

/// The run that each GPU process belongs to, by process id.
pub(super) type Owners = BTreeMap<i32, RunKey>;

#[derive(Default)]
pub struct GpuMonitor {
    driver: Driver,
    idle_clocks: IdleClocks,
    /// The owners at the last poll. They are remembered because a process that is exiting can no
    /// longer be traced to its run.
    owners: Owners,
    /// The processes in `owners` that the watchdog has killed.
    killed: BTreeSet<i32>,
    /// The runs that should have the hook library, but have been seen to use a GPU without it.
    unhooked: BTreeSet<RunKey>,
    /// The use of memory at the last poll.
    used_bytes: UsedBytes,
    /// The runs that existed at the last poll.
    polled_runs: BTreeSet<RunKey>,
    /// Whether the driver has ever accepted a memory limit for a cgroup.
    driver_enforces_limits: bool,
    /// When the helper was last restarted after a crash.
    restarted_at: Option<Instant>,
    /// The latest measurements, until a sample takes them.
    usage: Vec<DeviceUsage>,
}

impl GpuMonitor {
    /// Returns the id and the bytes of each process that a run has on a device.
    fn processes_of(&self, key: RunKey, device: &DeviceStatus) -> Vec<(i32, u64)> {
        let processes = device.process_bytes.iter().map(|(pid, bytes)| (*pid, *bytes));
        processes.filter(|(pid, _)| self.owners.get(pid) == Some(&key)).collect()
    }

    /// Works out which run owns each GPU process, and which runs lack the hook library.
    fn update_owners(&mut self, poll: &Poll, runs: &RunMap) {
        let previous = mem::take(&mut self.owners);
        for &pid in poll.devices.iter().flat_map(|device| device.process_bytes.keys()) {
            if let Some(owner) = previous.get(&pid).copied().or_else(|| find_owner(pid, runs)) {
                self.owners.insert(pid, owner);
            }
        }
        for (key, run) in runs {
            if run.launch.assignment.sharing.is_none() {
                continue;
            }
            let is_new_and_unhooked = |(pid, owner): (&i32, &RunKey)| {
                owner == key && !previous.contains_key(pid) && hook::is_missing_from(*pid)
            };
            if run.folder.state().lacks_hook || self.owners.iter().any(is_new_and_unhooked) {
                self.unhooked.insert(*key);
            }
        }
        self.unhooked.retain(|key| runs.contains_key(key));
    }

    /// Describes one process that belongs to no run, for each device that has such a process.
    fn foreign_processes(&self, poll: &Poll) -> BTreeMap<String, String> {
        let mut foreign = BTreeMap::new();
        for device in &poll.devices {
            let mut pids = device.process_bytes.keys();
            let Some(pid) = pids.find(|pid| !self.owners.contains_key(pid)) else { continue };
            let description = match fs::read_to_string(format!("/proc/{pid}/comm")) {
                Ok(name) => format!("process {pid} ({})", name.trim()),
                Err(_) => format!("process {pid}"),
            };
            foreign.insert(device.uuid.clone(), description);
        }
        foreign
    }
}

impl Node {
    /// Surveys the machine and polls the GPUs, for as long as the agent runs.
    pub(crate) async fn monitor(self: Arc<Self>) {
        let surveys = async {
            loop {
                sleep(SURVEY_INTERVAL).await;
                self.survey().await;
            }
        };
        let polls = async {
            while self.has_real_gpus() {
                let is_shared = lock(&self.runs).values().any(|run| run.has_fraction());
                let interval = if is_shared { SHARED_POLL_INTERVAL } else { POLL_INTERVAL };
                tokio::select! {
                    () = sleep(interval) => self.poll_gpus().await,
                    () = self.sharing_began.notified() => {}
                }
            }
        };
        tokio::join!(surveys, polls);
    }

    /// Lists the GPUs afresh, and returns how the node can keep fractions to their memory.
    pub(super) async fn survey_gpus(&self) -> Enforcement {
        if !self.has_real_gpus() {
            return Enforcement::Unspecified;
        }
        let monitor = &mut *self.gpu_monitor.lock().await;
        self.ask_driver(monitor, &Request::Survey).await;
        if monitor.driver.is_loaded() {
            self.ask_driver(monitor, &self.poll_request()).await;
        }
        let whole_gpu = lock(&self.gpus).devices().iter().find(|gpu| gpu.mig.is_none()).cloned();
        let Some(gpu) = whole_gpu else { return Enforcement::Unspecified };

        // Whether the driver takes limits is found out by setting one on an empty cgroup.
        if !monitor.driver_enforces_limits
            && let Ok(cgroups) = &self.cgroups
        {
            let probe = cgroups.named(&format!("allot-{}", uuid::Uuid::new_v4()));
            let share =
                GpuShare { uuid: gpu.uuid, request_bytes: 0, limit_bytes: gpu.memory_bytes };
            monitor.driver_enforces_limits =
                probe.create().is_ok() && self.set_memory_limit(monitor, &probe, &share).await;
            probe.destroy().await;
        }
        if monitor.driver_enforces_limits { Enforcement::Hard } else { Enforcement::Watched }
    }

    fn poll_request(&self) -> Request {
        let with_activity = lock(&self.runs).values().any(|run| run.idle_limit().is_some());
        Request::Poll { with_activity }
    }

    pub(super) async fn poll_gpus(&self) {
        let monitor = &mut *self.gpu_monitor.lock().await;
        let has_crashed = !monitor.driver.is_loaded() && !lock(&self.gpus).devices().is_empty();
        let may_restart =
            monitor.restarted_at.is_none_or(|time| time.elapsed() >= RESTART_INTERVAL);
        if has_crashed && may_restart {
            monitor.restarted_at = Some(Instant::now());
            self.ask_driver(monitor, &Request::Survey).await;
        }
        if monitor.driver.is_loaded() {
            self.ask_driver(monitor, &self.poll_request()).await;
            self.publish_inventory();
        }
    }

    /// Returns how each device is used, and who owns each GPU process. There are no measurements
    /// while the driver has a problem.
    pub(super) async fn measure_gpus(&self) -> (Vec<DeviceUsage>, Owners) {
        let monitor = &mut *self.gpu_monitor.lock().await;
        if monitor.driver.is_loaded() && lock(&self.gpus).driver_problem.is_none() {
            self.ask_driver(monitor, &Request::Measure).await;
        }
        (mem::take(&mut monitor.usage), monitor.owners.clone())
    }

    /// Prepares the GPUs for a pod with a fraction that is about to start, and returns how its
    /// limits are enforced.
    pub(super) async fn prepare_fraction(&self, launch: &Launch) -> Enforcement {
        // This poll makes the watchdog take back what others have borrowed of the pod's request.
        self.poll_gpus().await;
        self.sharing_began.notify_one();
        let monitor = &mut *self.gpu_monitor.lock().await;
        let Some(cgroup) = &launch.cgroup else { return Enforcement::Watched };
        if !monitor.driver_enforces_limits {
            return Enforcement::Watched;
        }
        for share in &launch.assignment.gpus {
            if !self.set_memory_limit(monitor, cgroup, share).await {
                return Enforcement::Watched;
            }
        }
        Enforcement::Hard
    }

    /// Asks the driver to hold a cgroup to a share of a GPU, and returns whether it agreed.
    async fn set_memory_limit(
        &self,
        monitor: &mut GpuMonitor,
        cgroup: &Cgroup,
        share: &GpuShare,
    ) -> bool {
        let Some(cgroup) = cgroup.unified() else { return false };
        if lock(&self.gpus).driver_problem.is_some() {
            return false;
        }
        let request = Request::Limit {
            uuid: share.uuid.clone(),
            cgroup,
            guaranteed_bytes: share.request_bytes,
            max_bytes: share.limit_bytes,
        };
        self.ask_driver(monitor, &request).await
    }

    /// Sends a request, and applies whichever reply comes, which may be an overdue one to an
    /// earlier request. Returns true only if the reply says that a limit was set.
    async fn ask_driver(&self, monitor: &mut GpuMonitor, request: &Request) -> bool {
        match monitor.driver.ask(request).await {
            Ok(Reply::Survey(survey)) => lock(&self.gpus).apply_survey(survey),
            Ok(Reply::Poll(poll)) => self.apply_poll(monitor, &poll),
            Ok(Reply::Usage(devices)) => monitor.usage = devices,
            Ok(Reply::LimitSet(is_set)) => return is_set,
            Ok(Reply::Absent(_) | Reply::Failed(_)) => {}
            Err(problem) => lock(&self.gpus).driver_problem = Some(problem),
        }
        false
    }

    fn apply_poll(&self, monitor: &mut GpuMonitor, poll: &Poll) {
        let runs = lock(&self.runs).clone();
        monitor.update_owners(poll, &runs);
        lock(&self.gpus).apply_poll(poll, monitor.foreign_processes(poll), &self.settings);

        let previous_use = mem::take(&mut monitor.used_bytes);
        for device in poll.devices.iter().filter(|device| !device.lost) {
            self.enforce_memory(monitor, device, &runs, &previous_use);
        }

        let busy_pids = poll.devices.iter().flat_map(|device| &device.busy_pids);
        let busy_runs: BTreeSet<_> = busy_pids.filter_map(|pid| monitor.owners.get(pid)).collect();
        monitor.idle_clocks.advance(&runs, |key| busy_runs.contains(&key));
        monitor.polled_runs = runs.into_keys().collect();
    }

    /// Runs the watchdog on one device, and kills the processes of the runs that it selects.
    fn enforce_memory(
        &self,
        monitor: &mut GpuMonitor,
        device: &DeviceStatus,
        runs: &RunMap,
        previous_use: &UsedBytes,
    ) {
        monitor.killed.retain(|pid| monitor.owners.contains_key(pid));
        let mut keys = Vec::new();
        let mut tenants = Vec::new();
        for (key, run) in runs {
            if let Some(tenant) = self.tenant_of(monitor, device, *key, run, previous_use) {
                monitor.used_bytes.insert((*key, device.uuid.clone()), tenant.used);
                keys.push(*key);
                tenants.push(tenant);
            }
        }
        let gpu_bytes = lock(&self.gpus).device(&device.uuid).map_or(0, |gpu| gpu.memory_bytes);
        for (index, reason) in watchdog::select_victims(gpu_bytes, device.free_bytes, &tenants) {
            let key = keys[index];
            self.kill_gpu_processes(monitor, device, key, &runs[&key], &tenants[index], reason);
        }
    }

    /// Describes a run to the watchdog, or returns `None` if it has no fraction of this device.
    /// Under swap, this also marks a run that lacks the hook library as one that cannot be swapped
    /// out.
    fn tenant_of(
        &self,
        monitor: &GpuMonitor,
        device: &DeviceStatus,
        key: RunKey,
        run: &Run,
        previous_use: &UsedBytes,
    ) -> Option<Tenant> {
        let assignment = &run.launch.assignment;
        let share =
            assignment.gpus.iter().find(|gpu| gpu.uuid == device.uuid && gpu.request_bytes > 0)?;
        let is_hooked = assignment.sharing.is_some() && !monitor.unhooked.contains(&key);
        let allowance = if is_hooked { CONTEXT_ALLOWANCE_BYTES } else { 0 };
        let processes = monitor.processes_of(key, device);
        let used = processes.iter().map(|(_, bytes)| bytes.saturating_sub(allowance)).sum();

        // Under swap nothing counts as borrowed. A hooked pod is moved out when others need its
        // memory, and any other pod must keep to its request.
        let mut request = share.request_bytes;
        let mut limit = share.limit_bytes;
        if run.launch.swap().is_some() {
            if is_hooked {
                request = limit;
            } else {
                self.arbiter.pin(key);
                limit = request;
            }
        }

        let is_about_to_start = !monitor.polled_runs.contains(&key) && run.folder.shim().is_none();
        let used_before = if is_about_to_start {
            None
        } else {
            Some(previous_use.get(&(key, device.uuid.clone())).copied().unwrap_or(used))
        };
        Some(Tenant { request, limit, used, used_before })
    }

    fn kill_gpu_processes(
        &self,
        monitor: &mut GpuMonitor,
        device: &DeviceStatus,
        key: RunKey,
        run: &Run,
        tenant: &Tenant,
        reason: KillReason,
    ) {
        let processes = monitor.processes_of(key, device);
        // The reason is recorded first, so that the shim, which supervises the pod, finds it when
        // the pod dies of the kill.
        let used_bytes = processes.iter().map(|(_, bytes)| bytes).sum();
        run.folder.record_kill(&explain_kill(reason, tenant, used_bytes)).ok();

        // A process can be listed again before it has died, and must not be counted twice.
        let mut is_new_kill = false;
        for (pid, _) in &processes {
            is_new_kill |= monitor.killed.insert(*pid);
        }
        if is_new_kill {
            let counter = match reason {
                KillReason::OverLimit => Measure::GpuLimitKills,
                KillReason::Reclaimed => Measure::GpuReclaimKills,
            };
            self.counters.add(key, &device.uuid, counter, 1.0);
        }
        run.record_changed.notify_one();
        for (pid, _) in processes {
            // To `kill`, lower numbers mean init or whole groups of processes.
            if pid > 1 {
                kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
            }
        }
    }
}

fn find_owner(pid: i32, runs: &RunMap) -> Option<RunKey> {
    let cgroups = cgroups_of(pid)?;
    runs.iter().find(|(_, run)| run.owns(pid, &cgroups)).map(|(key, _)| *key)
}

fn explain_kill(reason: KillReason, tenant: &Tenant, used_bytes: u64) -> Finding {
    let used = format_bytes(used_bytes);
    let limit = format_bytes(tenant.limit);
    let request = format_bytes(tenant.request);
    let (code, cause) = match reason {
        KillReason::OverLimit => (codes::GPU_MEMORY_LIMIT, format!("over its limit of {limit}")),
        KillReason::Reclaimed => (
            codes::GPU_MEMORY_RECLAIMED,
            format!("over its request of {request}, and the owner of the rest needed it"),
        ),
    };
    let message = format!("its GPU process was killed: it used {used} of GPU memory, {cause}");
    Finding::new(code, message, "")
}
