//! A real node: its machine, its GPUs and its runs, and the inventory that they add up to.

mod arbiter;
mod checks;
mod disk_guard;
mod idle;
mod inventory;
mod network_map;
mod oom_order;
mod oversee;
mod plan;
pub mod sample;
mod strays;
mod supplies;
mod upkeep;

use std::{
    collections::BTreeMap,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use allot_bus_schemas::{
    Assignment, EndCause, Enforcement, Finding, Gang, Inventory, Output, OutputRequest, PodEnd,
    Refusal, Tunnel, codes,
};
use arbiter::Arbiter;
use disk_guard::DiskHistory;
use inventory::Machine;
use network_map::{KnownMap, Loaded};
use nix::unistd::Pid;
use oversee::Overseer;
pub use plan::PodsOwnFault;
pub use supplies::Supplies;
use tokio::sync::{Notify, oneshot, watch};

use crate::{
    Pods, Settings,
    cgroups::Cgroups,
    files::{FilesFolder, serve::Source, uploads::Uploads},
    gpus::Gpus,
    lock,
    machine::storage_classes::StorageClasses,
    pods::{
        self,
        folder::{Exit, Folder, PASSABLE},
        gang::overlay,
        hook,
        launch::Launch,
        network, serve,
        tree::{self, Member, Table},
        watch::{Progress, Shim},
    },
    reconcile::RunKey,
    sharing::counts::Counts,
};

/// A pod that is still there this long after its grace period is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(30);

/// How often a live run is checked for still having its folder.
const CHECK_RECORDS_EVERY: Duration = Duration::from_secs(2);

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
    uploads: Uploads,
    /// See [`crate::files::Store::renaming`].
    renaming: Arc<Mutex<()>>,
    disk_history: Mutex<DiskHistory>,
    network_map: Mutex<KnownMap>,
    inventory: watch::Sender<Inventory>,
}

struct Run {
    launch: Launch,
    folder: Folder,
    noted: Notify,
    is_stuck: AtomicBool,
    has_filled_disk: AtomicBool,
    /// Held while it is told of new peers, so that the latest come last.
    regrouping: tokio::sync::Mutex<()>,
    firewall: Mutex<Loaded>,
}

impl Run {
    fn new(launch: Launch, folder: Folder) -> Arc<Self> {
        Arc::new(Self {
            launch,
            folder,
            noted: Notify::new(),
            is_stuck: AtomicBool::new(false),
            has_filled_disk: AtomicBool::new(false),
            regrouping: Default::default(),
            firewall: Mutex::default(),
        })
    }

    fn is_fraction(&self) -> bool {
        self.launch.assignment.gpus.iter().any(|gpu| gpu.request_bytes > 0)
    }

    /// Of a process with this `/proc/PID/cgroup`. It goes by that, which for a container has its id, or else by the shim.
    fn owns(&self, pid: i32, cgroups: &str) -> bool {
        match &self.launch.cgroup {
            Some(cgroup) => cgroup.holds(cgroups),
            None => match self.folder.state() {
                state if state.container.is_empty() => self
                    .folder
                    .shim()
                    .is_some_and(|shim| tree::is_beneath(Pid::from_raw(pid), shim)),
                state => cgroups.contains(&state.container),
            },
        }
    }

    /// Takes its processes out of the table.
    fn processes(&self, table: &mut Table) -> Vec<Member> {
        // Once the run has ended, the recorded process ids may be another program's.
        if !self.folder.is_tended() {
            return Vec::new();
        }
        match (&self.launch.engine, self.folder.shim()) {
            (Some(_), _) => table.members(self.folder.state().container_pid, true),
            (None, Some(shim)) => table.members(shim.as_raw(), false),
            (None, None) => Vec::new(),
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
    pub async fn open(
        settings: Settings,
        identity: Identity,
        pods: Pods,
    ) -> anyhow::Result<Arc<Self>> {
        let confines = settings.confines_host_processes();
        let exposed = checks::exposed_identity(&identity)
            .filter(|_| confines)
            .or(checks::exposed_copies(&settings));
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
        node.stop_strays().await;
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
            storage_classes: StorageClasses::watch(&settings.storage_class),
            machine: Mutex::default(),
            gpus: Mutex::new(Gpus::new(&identity.folder)),
            overseer: tokio::sync::Mutex::default(),
            runs: Mutex::default(),
            sharing_began: Notify::new(),
            uploads: Uploads::new(&identity.folder),
            renaming: Arc::default(),
            disk_history: Mutex::default(),
            network_map: Mutex::default(),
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

    fn should_start(&self, key: RunKey, assignment: &Assignment) -> bool {
        !(assignment.stop || assignment.started || self.folder(key).exists())
    }

    /// The stored files that a tunnel leads to.
    pub(crate) async fn find_files(&self, tunnel: Tunnel) -> Result<Source, Refusal> {
        // A node that comes back may still be stopping a run that the log has given up on.
        let is_same_pod = |key: &RunKey| {
            tunnel
                .run
                .is_some_and(|run| (run.workload_id, run.index) == (key.1.workload_id, key.1.index))
        };
        let is_move = tunnel
            .passage
            .as_ref()
            .is_some_and(|passage| passage.purpose() == allot_bus_schemas::Purpose::Move);
        if is_move && lock(&self.runs).keys().any(is_same_pod) {
            return Err(Refusal::busy("the pod is still stopping there"));
        }
        let store = self.store();
        let user_name = tunnel.files.as_ref().map_or("", |files| &files.user_name);
        let switches_user = self.settings.switches_user_for(user_name);
        let found =
            tokio::task::spawn_blocking(move || Source::find(&store, &tunnel, switches_user)).await;
        found.unwrap_or_else(|error| Err(Refusal::unavailable(error.to_string())))
    }

    /// Sees one run through: from its record if it has one, and else from its start.
    pub(crate) async fn run(
        &self,
        key: RunKey,
        assignment: Option<Assignment>,
        supplies: anyhow::Result<Supplies>,
        stop: oneshot::Receiver<()>,
        tell: impl Fn(Progress),
    ) {
        let folder = self.folder(key);
        let gpus: Vec<_> = assignment
            .iter()
            .flat_map(|assignment| &assignment.gpus)
            .map(|gpu| gpu.uuid.clone())
            .collect();
        let shim = match assignment.filter(|assignment| self.should_start(key, assignment)) {
            Some(assignment) => self.start(key, assignment, supplies).await.map(Some),
            None => Ok(None),
        };
        let run = lock(&self.runs).get(&key).cloned();
        let mut end = match shim {
            Ok(shim) => {
                let ((pass_on, passed_on), never) = (oneshot::channel(), Notify::new());
                let noted = run.as_ref().map_or(&never, |run| &run.noted);
                tokio::select! {
                    end = pods::watch::see_through(&folder, shim, passed_on, noted, &tell) => end,
                    end = self.time_the_stop(run.as_deref(), stop, pass_on) => end,
                    () = records_are_lost(&folder) => Exit::interrupted(true).end,
                }
            }
            Err(error) => give_up(&folder, run.as_deref(), &error).await,
        };
        if let Some(run) = &run {
            end = self.stop_if_unrecorded(run, end).await;
            end = self.judge_disk_failure(key, run, end).await;
        }
        mark_files_used(&folder, run.as_deref());
        let gpus = run.map_or(gpus, |run| {
            run.launch.assignment.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()
        });
        self.arbiter.let_go(key);
        if let Some((why, _)) = folder.kill().filter(|(why, _)| why.code == codes::SWAP_FAILED) {
            end = if end.is_success() { end } else { interrupted(end, why.message) };
        }
        if end.cause() == EndCause::Exited && !end.is_success() && !gpus.is_empty() {
            // A program mostly dies of its GPU's fault before the agent has looked, and that is no failure of its own.
            self.look().await;
            if let Some(fault) =
                gpus.iter().find_map(|uuid| lock(&self.gpus).fault_of(uuid).cloned())
            {
                end = interrupted(end, format!("its GPU failed: {fault}"));
            }
        }
        lock(&self.runs).remove(&key);
        self.counts.forget(key);
        self.publish();
        tell(Progress::Ended(end));
    }

    /// A run whose folder was removed can no longer be followed. Its GPUs stay taken until it has been stopped.
    async fn stop_if_unrecorded(&self, run: &Run, end: PodEnd) -> PodEnd {
        if run.folder.has_records() {
            return end;
        }
        let name = run.folder.path().file_name().unwrap_or_default();
        let records = Pods::runs_in(&self.identity.folder).join(name);
        let grace = Duration::from_secs(run.launch.assignment.grace_seconds.into());
        strays::stop(&records, std::slice::from_ref(&run.launch), grace).await;
        let end =
            interrupted(end, format!("its folder {} was removed", run.folder.path().display()));
        run.folder.record_exit(&Exit { started: true, end: end.clone() }).ok();
        end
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
            tokio::time::sleep(
                Duration::from_secs(run.launch.assignment.grace_seconds.into()) + STUCK_AFTER,
            )
            .await;
            run.is_stuck.store(true, Ordering::Relaxed);
            self.publish();
        }
        std::future::pending().await
    }

    async fn start(
        &self,
        key: RunKey,
        assignment: Assignment,
        supplies: anyhow::Result<Supplies>,
    ) -> anyhow::Result<Shim> {
        let Supplies { secrets, files, upload } = supplies?;
        let folder = self.folder(key);
        let mut launch = self.plan(key, assignment)?;
        launch.upload_archive = upload.unwrap_or_default().to_string_lossy().into_owned();
        if let Some(files) = files {
            launch.files = files.folder.path().to_string_lossy().into_owned();
            launch.fresh_start = files.fresh_start;
            if launch.switch_user {
                let open_up = move || {
                    std::fs::set_permissions(
                        files.folder.path(),
                        PermissionsExt::from_mode(PASSABLE),
                    )
                };
                tokio::task::spawn_blocking(open_up).await??;
            }
        }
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
        Ok(pods::watch::spawn(&folder, held, &secrets).await?)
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
        let (_turn, Some(namespace)) =
            (run.regrouping.lock().await, network::namespace(&run.launch))
        else {
            return;
        };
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

async fn records_are_lost(folder: &Folder) {
    loop {
        tokio::time::sleep(CHECK_RECORDS_EVERY).await;
        if !folder.has_records() {
            return;
        }
    }
}

/// Files are kept for a time that counts from the end of their last run. This does not wait for shared storage.
fn mark_files_used(folder: &Folder, run: Option<&Run>) {
    let files = run
        .map_or_else(|| folder.launch().unwrap_or_default().files, |run| run.launch.files.clone());
    if !files.is_empty() {
        tokio::task::spawn_blocking(move || FilesFolder::at(files).mark_used());
    }
}

/// It is no fault of the pod's, which is queued again.
fn interrupted(end: PodEnd, message: String) -> PodEnd {
    PodEnd { cause: EndCause::Interrupted.into(), message, code: String::new(), ..end }
}

async fn give_up(folder: &Folder, run: Option<&Run>, error: &anyhow::Error) -> PodEnd {
    let exit = if error.is::<PodsOwnFault>() {
        Exit::not_started(error)
    } else {
        Exit::turned_away(error)
    };
    match run {
        Some(run) => drop(pods::release(folder, &run.launch).await),
        None => drop(folder.create(&Launch::default())),
    }
    folder.record_exit(&exit).ok();
    exit.end
}
