//! Watching the GPUs: their health, who is using them, and whether the fractions keep to their memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{Enforcement, Finding, GpuShare, Measure, codes, units::format_bytes};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::time::sleep;

use super::{Node, Run, cgroups_of, idle::IdleClocks};
use crate::{
    cgroups::Cgroup,
    gpus::{
        driver::Driver,
        messages::{DeviceLook, Look, Measured, Reply, Request},
        watchdog::{Tenant, Verdict, judge},
    },
    lock,
    pods::{hook, launch::Launch},
    reconcile::RunKey,
};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY_WHILE_SHARED: Duration = Duration::from_millis(250);
const REVIVE_EVERY: Duration = Duration::from_secs(3);
const SURVEY_EVERY: Duration = Duration::from_secs(30);

/// The hook library lets a pod allocate all of its limit, and cannot see what each process's context takes besides.
const CONTEXT_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct Overseer {
    driver: Driver,
    idle: IdleClocks,
    /// Whose each GPU process was at the last look. One that is ending can no longer be traced.
    owners: BTreeMap<i32, RunKey>,
    /// Those of them that it has killed.
    killed: BTreeSet<i32>,
    /// The runs that should have the hook library, and have been seen to use a GPU without it.
    unhooked: BTreeSet<RunKey>,
    /// What each fraction used of each GPU at the last look.
    used: BTreeMap<(RunKey, String), u64>,
    /// The runs whose processes have been looked for at least once.
    seen: BTreeSet<RunKey>,
    /// Whether the driver has been seen to take a limit.
    takes_limits: bool,
    /// When the helper was last started again after a crash.
    revived_at: Option<Instant>,
    /// Until a sample takes them.
    measured: Vec<Measured>,
}

impl Node {
    /// Never returns.
    pub(crate) async fn keep_watch(self: Arc<Self>) {
        let surveys = async {
            loop {
                sleep(SURVEY_EVERY).await;
                self.survey().await;
            }
        };
        let looks = async {
            while self.has_real_gpus() {
                let is_shared = lock(&self.runs).values().any(|run| run.is_fraction());
                tokio::select! {
                    () = sleep(if is_shared { LOOK_EVERY_WHILE_SHARED } else { LOOK_EVERY }) => self.look().await,
                    () = self.sharing_began.notified() => {}
                }
            }
        };
        tokio::join!(surveys, looks);
    }

    /// Returns how the node keeps fractions to their memory.
    pub(super) async fn survey_gpus(&self) -> Enforcement {
        if !self.has_real_gpus() {
            return Enforcement::Unspecified;
        }
        let overseer = &mut *self.overseer.lock().await;
        self.ask(overseer, &Request::Survey).await;
        if overseer.driver.is_loaded() {
            self.ask(overseer, &self.request_to_look()).await;
        }
        let whole = lock(&self.gpus).devices().iter().find(|device| device.mig.is_none()).cloned();
        let Some(whole) = whole else { return Enforcement::Unspecified };
        if let (false, Ok(cgroups)) = (overseer.takes_limits, &self.cgroups) {
            let trial = cgroups.named(&format!("allot-{}", uuid::Uuid::new_v4()));
            let share =
                GpuShare { uuid: whole.uuid, request_bytes: 0, limit_bytes: whole.memory_bytes };
            overseer.takes_limits =
                trial.create().is_ok() && self.limit(overseer, &trial, &share).await;
            trial.destroy().await;
        }
        if overseer.takes_limits { Enforcement::Hard } else { Enforcement::Watched }
    }

    fn request_to_look(&self) -> Request {
        Request::Look {
            with_activity: lock(&self.runs).values().any(|run| run.idle_limit().is_some()),
        }
    }

    pub(super) async fn look(&self) {
        let overseer = &mut *self.overseer.lock().await;
        let has_crashed = !overseer.driver.is_loaded() && !lock(&self.gpus).devices().is_empty();
        if has_crashed && overseer.revived_at.is_none_or(|then| then.elapsed() >= REVIVE_EVERY) {
            overseer.revived_at = Some(Instant::now());
            self.ask(overseer, &Request::Survey).await;
        }
        if overseer.driver.is_loaded() {
            self.ask(overseer, &self.request_to_look()).await;
            self.publish();
        }
    }

    /// With whose each GPU process is. There are none while the driver is in trouble.
    pub(super) async fn measure_gpus(&self) -> (Vec<Measured>, BTreeMap<i32, RunKey>) {
        let overseer = &mut *self.overseer.lock().await;
        if overseer.driver.is_loaded() && lock(&self.gpus).trouble.is_none() {
            self.ask(overseer, &Request::Measure).await;
        }
        (std::mem::take(&mut overseer.measured), overseer.owners.clone())
    }

    /// For a fraction that is about to start: takes back what others have borrowed of its memory, and sets its limits.
    pub(super) async fn make_room_for(&self, launch: &Launch) -> Enforcement {
        self.look().await;
        self.sharing_began.notify_one();
        let overseer = &mut *self.overseer.lock().await;
        let Some(cgroup) = launch.cgroup.as_ref().filter(|_| overseer.takes_limits) else {
            return Enforcement::Watched;
        };
        for share in &launch.assignment.gpus {
            if !self.limit(overseer, cgroup, share).await {
                return Enforcement::Watched;
            }
        }
        Enforcement::Hard
    }

    /// Returns whether it was set.
    async fn limit(&self, overseer: &mut Overseer, cgroup: &Cgroup, share: &GpuShare) -> bool {
        let Some(cgroup) = cgroup.unified().filter(|_| lock(&self.gpus).trouble.is_none()) else {
            return false;
        };
        let (guaranteed_bytes, most_bytes) = (share.request_bytes, share.limit_bytes);
        self.ask(
            overseer,
            &Request::Limit { uuid: share.uuid.clone(), cgroup, guaranteed_bytes, most_bytes },
        )
        .await
    }

    /// Takes in whichever reply comes. If that is to a limit, returns whether it was set.
    async fn ask(&self, overseer: &mut Overseer, request: &Request) -> bool {
        match overseer.driver.ask(request).await {
            Ok(Reply::Survey(survey)) => lock(&self.gpus).take_survey(survey),
            Ok(Reply::Look(look)) => self.take_look(overseer, &look),
            Ok(Reply::Measured(devices)) => overseer.measured = devices,
            Ok(Reply::Limited(set)) => return set,
            Ok(Reply::Absent(_) | Reply::Failed(_)) => {}
            Err(trouble) => lock(&self.gpus).trouble = Some(trouble),
        }
        false
    }

    fn take_look(&self, overseer: &mut Overseer, look: &Look) {
        let runs = lock(&self.runs).clone();
        let pids = look.devices.iter().flat_map(|device| &device.processes).map(|(pid, _)| *pid);
        let known = std::mem::take(&mut overseer.owners);
        overseer.owners = pids
            .filter_map(|pid| {
                Some((pid, known.get(&pid).copied().or_else(|| owner_of(pid, &runs))?))
            })
            .collect();
        for (key, run) in runs.iter().filter(|(_, run)| run.launch.assignment.sharing.is_some()) {
            let mut newcomers = overseer
                .owners
                .iter()
                .filter(|(pid, owner)| *owner == key && !known.contains_key(pid));
            if run.folder.state().lacks_hook
                || newcomers.any(|(pid, _)| hook::is_missing_from(*pid))
            {
                overseer.unhooked.insert(*key);
            }
        }
        overseer.unhooked.retain(|key| runs.contains_key(key));
        let foreign = look.devices.iter().filter_map(|device| {
            let (pid, _) =
                device.processes.iter().find(|(pid, _)| !overseer.owners.contains_key(pid))?;
            let name = fs::read_to_string(format!("/proc/{pid}/comm"))
                .map(|name| format!(" ({})", name.trim()));
            Some((device.uuid.clone(), format!("process {pid}{}", name.unwrap_or_default())))
        });
        lock(&self.gpus).take_look(look, foreign.collect(), &self.settings);

        let before = std::mem::take(&mut overseer.used);
        for device in look.devices.iter().filter(|device| !device.lost) {
            self.police(overseer, device, &runs, &before);
        }
        let busy = || look.devices.iter().flat_map(|device| &device.busy);
        overseer
            .idle
            .advance(&runs, |key| busy().any(|pid| overseer.owners.get(pid) == Some(&key)));
        overseer.seen = runs.into_keys().collect();
    }

    fn police(
        &self,
        overseer: &mut Overseer,
        device: &DeviceLook,
        runs: &BTreeMap<RunKey, Arc<Run>>,
        before: &BTreeMap<(RunKey, String), u64>,
    ) {
        let (owners, killed) = (&overseer.owners, &mut overseer.killed);
        killed.retain(|pid| owners.contains_key(pid));
        let processes = |key: RunKey| {
            device.processes.iter().filter(move |(pid, _)| owners.get(pid) == Some(&key))
        };
        let tenant = |(key, run): (&RunKey, &Arc<Run>)| {
            let share = run
                .launch
                .assignment
                .gpus
                .iter()
                .find(|gpu| gpu.uuid == device.uuid && gpu.request_bytes > 0)?;
            let is_hooked =
                run.launch.assignment.sharing.is_some() && !overseer.unhooked.contains(key);
            let uncounted = if is_hooked { CONTEXT_BYTES } else { 0 };
            let used = processes(*key).map(|(_, bytes)| bytes.saturating_sub(uncounted)).sum();
            // Under swap nothing is borrowed: a pod either makes way when others need it to, or keeps to its request.
            let (request, limit) = match run.launch.swap() {
                None => (share.request_bytes, share.limit_bytes),
                Some(_) if is_hooked => (share.limit_bytes, share.limit_bytes),
                Some(_) => {
                    self.arbiter.pin(*key);
                    (share.request_bytes, share.request_bytes)
                }
            };
            let is_new = !overseer.seen.contains(key) && run.folder.shim().is_none();
            let used_before = (!is_new)
                .then(|| before.get(&(*key, device.uuid.clone())).copied().unwrap_or(used));
            Some(((*key, run.clone()), Tenant { request, limit, used, used_before }))
        };
        let (sharers, tenants): (Vec<_>, Vec<_>) = runs.iter().filter_map(tenant).unzip();
        let gpu_bytes = lock(&self.gpus).device(&device.uuid).map_or(0, |own| own.memory_bytes);
        for (place, verdict) in judge(gpu_bytes, device.free_bytes, &tenants) {
            let (key, run) = &sharers[place];
            // First, so that the shim finds it when the pod dies of the kill.
            let used = processes(*key).map(|(_, bytes)| bytes).sum();
            run.folder.record_kill(&explain(verdict, &Tenant { used, ..tenants[place] })).ok();
            // A process can be listed again before it has died.
            if processes(*key).filter(|(pid, _)| killed.insert(*pid)).count() > 0 {
                let counter = if verdict == Verdict::OverLimit {
                    Measure::GpuLimitKills
                } else {
                    Measure::GpuReclaimKills
                };
                self.counts.add(*key, &device.uuid, counter, 1.0);
            }
            run.noted.notify_one();
            for (pid, _) in processes(*key).filter(|(pid, _)| *pid > 1) {
                kill(Pid::from_raw(*pid), Signal::SIGKILL).ok();
            }
        }
        overseer.used.extend(
            sharers
                .iter()
                .zip(&tenants)
                .map(|((key, _), tenant)| ((*key, device.uuid.clone()), tenant.used)),
        );
    }
}

fn owner_of(pid: i32, runs: &BTreeMap<RunKey, Arc<Run>>) -> Option<RunKey> {
    let cgroups = cgroups_of(pid)?;
    runs.iter().find(|(_, run)| run.owns(pid, &cgroups)).map(|(key, _)| *key)
}

fn explain(verdict: Verdict, tenant: &Tenant) -> Finding {
    let [used, limit, request] = [tenant.used, tenant.limit, tenant.request].map(format_bytes);
    let (code, why) = match verdict {
        Verdict::OverLimit => (codes::GPU_MEMORY_LIMIT, format!("over its limit of {limit}")),
        Verdict::Reclaimed => (
            codes::GPU_MEMORY_RECLAIMED,
            format!("over its request of {request}, and the owner of the rest needed it"),
        ),
    };
    Finding::new(
        code,
        format!("its GPU process was killed: it used {used} of GPU memory, {why}"),
        "",
    )
}
