//! A real node: its machine, its GPUs and its runs, and the inventory that they add up to.

mod arbiter;
mod checks;
mod idle;
mod inventory;
mod oversee;
mod plan;
pub mod sample;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use allot_bus_schemas::{
    Assignment, EndCause, Enforcement, Finding, Gang, Inventory, Output, OutputRequest, PodEnd, PodSecrets, Refusal,
    codes,
};
use arbiter::Arbiter;
use inventory::Machine;
use nix::unistd::Pid;
use oversee::Overseer;
use tokio::sync::{Notify, oneshot, watch};

use crate::{
    Pods, Settings,
    cgroups::Cgroups,
    gpus::Gpus,
    lock,
    machine::storage_classes::StorageClasses,
    pods::{
        self,
        folder::{Exit, Folder},
        forker::Forker,
        gang::overlay,
        hook,
        launch::Launch,
        network, serve, tree,
        watch::{Progress, Shepherd},
    },
    reconcile::RunKey,
    sharing::counts::Counts,
};

/// A pod that is still there this long after its grace period is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

const AWAIT_START_EVERY: Duration = Duration::from_millis(200);

pub struct Identity {
    /// The agent's folder.
    pub folder: PathBuf,
    /// With its key.
    pub file: PathBuf,
    pub login: String,
}

pub struct Node {
    settings: Settings,
    identity: Identity,
    /// The doctor has none, and so can run beside an agent.
    pods: Option<Pods>,
    cgroups: Result<Cgroups, String>,
    forker: Forker,
    storage_classes: StorageClasses,
    machine: Mutex<Machine>,
    gpus: Mutex<Gpus>,
    /// Whoever holds it is the one who asks the driver.
    overseer: tokio::sync::Mutex<Overseer>,
    /// Those that may still have a process.
    runs: Mutex<BTreeMap<RunKey, Arc<Run>>>,
    arbiter: Arc<Arbiter>,
    counts: Arc<Counts>,
    /// Notified when a fraction starts, which calls for looking at the GPUs more often.
    sharing_began: Notify,
    disk_ran_low: Notify,
    inventory: watch::Sender<Inventory>,
}

struct Run {
    launch: Launch,
    folder: Folder,
    noted: Notify,
    is_stuck: AtomicBool,
    /// Held while it is told of new peers, so that the latest come last.
    regrouping: tokio::sync::Mutex<()>,
}

impl Run {
    fn new(launch: Launch, folder: Folder) -> Arc<Self> {
        Arc::new(Self {
            launch,
            folder,
            noted: Notify::new(),
            is_stuck: AtomicBool::new(false),
            regrouping: Default::default(),
        })
    }

    fn is_fraction(&self) -> bool {
        self.launch.assignment.gpus.iter().any(|gpu| gpu.request_bytes > 0)
    }

    /// Of a process with this `/proc/PID/cgroup`. It goes by that, which for a container has its id, or else by the shepherd.
    fn owns(&self, pid: i32, cgroups: &str) -> bool {
        match &self.launch.cgroup {
            Some(cgroup) => cgroup.holds(cgroups),
            None => match self.folder.state() {
                state if state.container.is_empty() => {
                    self.folder.shepherd().is_some_and(|shepherd| tree::is_beneath(Pid::from_raw(pid), shepherd))
                }
                state => cgroups.contains(&state.container),
            },
        }
    }

    fn has_process(&self, pid: i32) -> bool {
        cgroups_of(pid).is_some_and(|cgroups| self.owns(pid, &cgroups))
    }
}

fn cgroups_of(pid: i32) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()
}

impl Node {
    /// Takes up the runs that it finds. What is wrong with the machine is no error, but a finding in the inventory.
    pub async fn open(settings: Settings, identity: Identity, pods: Pods) -> anyhow::Result<Arc<Self>> {
        let confines = settings.host_processes && settings.switches_user();
        let exposed = checks::exposed_identity(&identity).filter(|_| confines).or(checks::exposed_copies(&settings));
        if let Some(Finding { message, remedy, .. }) = exposed {
            anyhow::bail!("{message}; {remedy}");
        }
        if confines {
            pods.make_passable()?;
        }
        let node = Self::new(settings, identity, Some(pods.clone()));
        for (key, folder) in pods.unfinished()?.into_iter().map(|key| (key, pods.folder(key))) {
            let launch = folder.launch().unwrap_or_default();
            lock(&node.runs).insert(key, Run::new(launch, folder));
        }
        node.storage_classes.first_look().await;
        node.survey().await;
        // Here, since their launches and allocations should not wait for the bus.
        for (key, run) in lock(&node.runs).clone() {
            node.arbiter
                .take_up(key, &run)
                .unwrap_or_else(|error| tracing::warn!("{}: {error:#}", run.launch.pod_name()));
        }
        tokio::spawn(node.arbiter.clone().keep_order());
        Ok(Arc::new(node))
    }

    /// What an agent with these settings would report, with what else its operator should know. It stops no process.
    pub async fn examine(settings: Settings, identity: Identity) -> Inventory {
        let node = Self::new(settings, identity, None);
        node.storage_classes.first_look().await;
        node.survey().await;
        let mut inventory = node.inventory.borrow().clone();
        inventory.findings.extend(node.further_findings(&inventory));
        inventory
    }

    fn new(settings: Settings, identity: Identity, pods: Option<Pods>) -> Self {
        let counts = Arc::<Counts>::default();
        Self {
            arbiter: Arc::new(Arbiter::new(settings.swap_timeout, counts.clone())),
            counts,
            cgroups: Cgroups::find().map_err(|error| error.to_string()),
            forker: Forker::default(),
            storage_classes: StorageClasses::watch(&settings.storage_class),
            machine: Mutex::default(),
            gpus: Mutex::new(Gpus::new(&identity.folder)),
            overseer: tokio::sync::Mutex::default(),
            runs: Mutex::default(),
            sharing_began: Notify::new(),
            disk_ran_low: Notify::new(),
            inventory: watch::Sender::default(),
            settings,
            identity,
            pods,
        }
    }

    pub fn inventory(&self) -> watch::Receiver<Inventory> {
        self.inventory.subscribe()
    }

    pub(crate) fn adopted(&self) -> Vec<RunKey> {
        lock(&self.runs).keys().copied().collect()
    }

    pub(crate) fn folder(&self, key: RunKey) -> Folder {
        Pods::folder_in(&self.identity.folder, key)
    }

    /// Sees one run through: from its record if it has one, and else from its start.
    pub(crate) async fn run(
        &self,
        key: RunKey,
        assignment: Option<Assignment>,
        secrets: Result<PodSecrets, Refusal>,
        stop: oneshot::Receiver<()>,
        tell: impl Fn(Progress),
    ) {
        let folder = self.folder(key);
        let gpus: Vec<_> =
            assignment.iter().flat_map(|assignment| &assignment.gpus).map(|gpu| gpu.uuid.clone()).collect();
        let shepherd = match assignment.filter(|assignment| !(folder.exists() || assignment.stop || assignment.started))
        {
            Some(assignment) => self.start(key, assignment, secrets).await.map(Some),
            None => Ok(None),
        };
        let run = lock(&self.runs).get(&key).cloned();
        let mut end = match shepherd {
            Ok(shepherd) => {
                let ((pass_on, passed_on), never) = (oneshot::channel(), Notify::new());
                let noted = run.as_ref().map_or(&never, |run| &run.noted);
                tokio::select! {
                    end = pods::watch::see_through(&folder, shepherd, passed_on, noted, &tell) => end,
                    end = self.time_the_stop(run.as_deref(), stop, pass_on) => end,
                }
            }
            Err(error) => give_up(&folder, run.as_deref(), &error).await,
        };
        let gpus = run.map_or(gpus, |run| run.launch.assignment.gpus.iter().map(|gpu| gpu.uuid.clone()).collect());
        self.arbiter.let_go(key);
        if let Some((why, _)) = folder.kill().filter(|(why, _)| why.code == codes::SWAP_FAILED) {
            end = if end.is_success() { end } else { interrupted(end, why.message) };
        }
        if end.cause() == EndCause::Exited && !end.is_success() && !gpus.is_empty() {
            // A program mostly dies of its GPU's fault before the agent has looked, and that is no failure of its own.
            self.look().await;
            if let Some(fault) = gpus.iter().find_map(|uuid| lock(&self.gpus).fault_of(uuid).cloned()) {
                end = interrupted(end, format!("its GPU failed: {fault}"));
            }
        }
        lock(&self.runs).remove(&key);
        self.counts.forget(key);
        self.publish();
        tell(Progress::Ended(end));
    }

    /// Never returns.
    async fn time_the_stop<T>(
        &self,
        run: Option<&Run>,
        stop: oneshot::Receiver<()>,
        pass_on: oneshot::Sender<()>,
    ) -> T {
        if stop.await.is_ok()
            && pass_on.send(()).is_ok()
            && let Some(run) = run
        {
            tokio::time::sleep(Duration::from_secs(run.launch.assignment.grace_seconds.into()) + STUCK_AFTER).await;
            run.is_stuck.store(true, Ordering::Relaxed);
            self.publish();
        }
        std::future::pending().await
    }

    async fn start(
        &self,
        key: RunKey,
        assignment: Assignment,
        secrets: Result<PodSecrets, Refusal>,
    ) -> anyhow::Result<Shepherd> {
        let secrets = secrets.map_err(|refusal| plan::PodsOwnFault(refusal.to_string()))?;
        let (folder, mut launch) = (self.folder(key), self.plan(key, assignment)?);
        // Before anything is made, so that whatever is made can be found again.
        let held = folder.create(&launch)?;
        let run = Run::new(launch.clone(), folder.clone());
        lock(&self.runs).insert(key, run.clone());
        launch.cgroup.iter().try_for_each(|cgroup| cgroup.create())?;
        if run.is_fraction() && self.has_real_gpus() {
            let enforcement = self.make_room_for(&launch).await;
            let is_hooked = hook::install(&folder, &launch)?;
            launch.set_enforcement(if is_hooked && enforcement == Enforcement::Watched {
                Enforcement::Cooperative
            } else {
                enforcement
            });
            self.arbiter.take_up(key, &run)?;
            folder.record_launch(&launch)?;
        }
        Ok(pods::watch::spawn(&self.forker, &folder, held, &secrets).await?)
    }

    /// Tells a pod of the peers that its gang has now, once it has started.
    pub(crate) async fn regroup(&self, key: RunKey, gang: Gang, is_over: impl Fn() -> bool) {
        let run = loop {
            match lock(&self.runs).get(&key).filter(|run| run.folder.state().started) {
                Some(run) => break run.clone(),
                None if is_over() => return,
                None => {}
            }
            tokio::time::sleep(AWAIT_START_EVERY).await;
        };
        let (_turn, Some(namespace)) = (run.regrouping.lock().await, network::namespace(&run.launch)) else { return };
        if let Err(error) = overlay::introduce(&gang, key.1.index, &namespace).await {
            tracing::warn!("{} cannot be told of its peers: {error:#}", run.launch.pod_name());
        }
    }

    pub(crate) async fn read_output(&self, request: OutputRequest) -> Output {
        let key = (request.placed_at, request.run.unwrap_or_default());
        let copy = self
            .settings
            .copy_output_to
            .as_ref()
            .map(|shared| serve::copy_in(shared, &request.project, &request.workload, key));
        serve::read(self.folder(key), copy, request).await
    }
}

/// It is no fault of the pod's, which is queued again.
fn interrupted(end: PodEnd, message: String) -> PodEnd {
    PodEnd { cause: EndCause::Interrupted.into(), message, code: String::new(), ..end }
}

async fn give_up(folder: &Folder, run: Option<&Run>, error: &anyhow::Error) -> PodEnd {
    let exit = if error.is::<plan::PodsOwnFault>() { Exit::not_started(error) } else { Exit::turned_away(error) };
    match run {
        Some(run) => drop(pods::release(folder, &run.launch).await),
        None => drop(folder.create(&Launch::default())),
    }
    folder.record_exit(&exit).ok();
    exit.end
}
