//! A real node: its machine, its GPUs and its runs (attempts of pods), and the inventory that they
//! add up to.
//!
//! [`Node`] holds the state that the agent's tasks share. Each module adds the methods for one job:
//!
//! | Modules | Job |
//! |---|---|
//! | [`inventory`], [`checks`] | Work out what the node offers, and what is wrong with it |
//! | [`supplies`], [`plan`], [`lifecycle`] | Take a pod from its assignment to its end |
//! | [`gpu_monitor`], [`idle`], [`arbiter`] | Watch the GPUs, and share them between pods |
//! | [`upkeep`], [`disk_guard`], [`oom_order`], [`network_map`] | Do background work |
//! | [`sample`] | Measure utilization |
//! | [`strays`] | Stop pods whose records are gone |

mod arbiter;
mod checks;
mod disk_guard;
mod gpu_monitor;
mod idle;
mod inventory;
mod lifecycle;
mod network_map;
mod oom_order;
mod plan;
mod run;
pub mod sample;
mod strays;
mod supplies;
mod upkeep;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use allot_bus_schemas::{Finding, Inventory, Output, OutputRequest, Purpose, Refusal, Tunnel};
use arbiter::Arbiter;
use disk_guard::DiskHistory;
use gpu_monitor::GpuMonitor;
use inventory::Machine;
use network_map::CachedMap;
pub use plan::PodFault;
use run::Run;
pub use supplies::Supplies;
use tokio::sync::{Notify, watch};

use crate::{
    Pods, Settings,
    cgroups::Cgroups,
    files::{serve::Source, uploads::Uploads},
    gpus::Gpus,
    lock,
    machine::storage_classes::StorageClasses,
    pods::{folder::Folder, forker::Forker, serve},
    reconcile::RunKey,
    sharing::counters::Counters,
};

pub struct Identity {
    /// The agent's folder.
    pub folder: PathBuf,
    /// The configuration file that holds the agent's key.
    pub file: PathBuf,
    pub login: String,
}

type RunMap = BTreeMap<RunKey, Arc<Run>>;

pub struct Node {
    settings: Settings,
    identity: Identity,
    /// This is `None` for `allot agent doctor`, which can therefore run beside an agent.
    pods: Option<Pods>,
    forker: Forker,
    /// The error says why the agent cannot manage cgroups.
    cgroups: Result<Cgroups, String>,
    storage_classes: StorageClasses,
    machine: Mutex<Machine>,
    gpus: Mutex<Gpus>,
    /// Only the task that holds this lock may ask the driver.
    gpu_monitor: tokio::sync::Mutex<GpuMonitor>,
    /// The runs that may still have a process.
    runs: Mutex<RunMap>,
    arbiter: Arc<Arbiter>,
    counters: Arc<Counters>,
    /// This is notified when a pod with a fraction of a GPU starts, so that the GPUs are polled
    /// more often.
    sharing_began: Notify,
    uploads: Uploads,
    /// See [`crate::files::Store::renaming`].
    renaming: Arc<Mutex<()>>,
    disk_history: Mutex<DiskHistory>,
    network_map: Mutex<CachedMap>,
    inventory: watch::Sender<Inventory>,
}

impl Node {
    /// Surveys the machine, and adopts the runs that an earlier agent left on it.
    ///
    /// Most problems with the machine are not errors here, but findings in the inventory. The
    /// exceptions are files that workloads could use to take the agent over.
    pub async fn open(
        settings: Settings,
        identity: Identity,
        pods: Pods,
    ) -> anyhow::Result<Arc<Self>> {
        if settings.confines_host_processes() {
            refuse_to_start(checks::exposed_identity(&identity))?;
        }
        refuse_to_start(checks::exposed_copies(&settings))?;
        if settings.confines_host_processes() {
            pods.make_passable()?;
        }

        let node = Self::new(settings, identity, Some(pods.clone()));
        for key in pods.unfinished()? {
            let folder = pods.folder(key);
            // A run whose record is unreadable may still have processes, so it is adopted anyway.
            let launch = folder.launch().unwrap_or_default();
            lock(&node.runs).insert(key, Run::new(launch, folder));
        }
        node.storage_classes.await_first_check().await;
        node.survey().await;
        node.stop_strays().await;

        // The arbiter, which runs time slicing and swap, starts here, so that the adopted pods'
        // kernel launches and allocations do not have to wait until the agent has reached the bus.
        let adopted = lock(&node.runs).clone();
        for (key, run) in adopted {
            if let Err(error) = node.arbiter.add_run(key, &run) {
                tracing::warn!("{}: {error:#}", run.launch.pod_name());
            }
        }
        tokio::spawn(node.arbiter.clone().run());
        Ok(Arc::new(node))
    }

    /// Returns what an agent with these settings would report, with further findings for its
    /// operator. This stops no process.
    pub async fn examine(settings: Settings, identity: Identity) -> Inventory {
        let node = Self::new(settings, identity, None);
        node.storage_classes.await_first_check().await;
        node.survey().await;
        let mut inventory = node.inventory.borrow().clone();
        inventory.findings.extend(node.doctor_findings(&inventory));
        inventory
    }

    fn new(settings: Settings, identity: Identity, pods: Option<Pods>) -> Self {
        let counters = Arc::<Counters>::default();
        Self {
            arbiter: Arc::new(Arbiter::new(settings.swap_timeout, counters.clone())),
            counters,
            cgroups: Cgroups::find().map_err(|error| error.to_string()),
            storage_classes: StorageClasses::watch(&settings.storage_class),
            forker: Forker::default(),
            machine: Mutex::default(),
            gpus: Mutex::new(Gpus::new(&identity.folder)),
            gpu_monitor: tokio::sync::Mutex::default(),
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

    /// Returns the runs that [`Self::open`] found, if called before any other is started.
    pub(crate) fn adopted(&self) -> Vec<RunKey> {
        lock(&self.runs).keys().copied().collect()
    }

    pub(crate) fn folder(&self, key: RunKey) -> Folder {
        Pods::folder_in(&self.identity.folder, key)
    }

    /// Finds the stored files that a tunnel leads to.
    pub(crate) async fn find_files(&self, tunnel: Tunnel) -> Result<Source, Refusal> {
        // A node that comes back may still be stopping a run that the cluster already counts as
        // ended.
        let is_move =
            tunnel.passage.as_ref().is_some_and(|passage| passage.purpose() == Purpose::Move);
        if is_move && let Some(wanted) = tunnel.run {
            let is_same_pod = |(_, run): &RunKey| {
                run.workload_id == wanted.workload_id && run.index == wanted.index
            };
            if lock(&self.runs).keys().any(is_same_pod) {
                return Err(Refusal::busy("the pod is still stopping there"));
            }
        }
        let store = self.store();
        let user_name = tunnel.files.as_ref().map_or("", |files| &files.user_name);
        let switches_user = self.settings.switches_user_for(user_name);
        let found =
            tokio::task::spawn_blocking(move || Source::find(&store, &tunnel, switches_user)).await;
        found.unwrap_or_else(|error| Err(Refusal::unavailable(error.to_string())))
    }

    pub(crate) async fn read_output(&self, request: OutputRequest) -> Output {
        let key = (request.placed_at, request.run.unwrap_or_default());
        let copy = self.output_copy(key, &request.project, &request.workload);
        serve::read(self.folder(key), copy, request).await
    }

    /// Returns where a run's output is copied to on shared storage, if the operator wants that.
    fn output_copy(&self, key: RunKey, project: &str, workload: &str) -> Option<PathBuf> {
        let shared = self.settings.copy_output_to.as_ref()?;
        Some(serve::copy_in(shared, project, workload, key))
    }
}

fn refuse_to_start(finding: Option<Finding>) -> anyhow::Result<()> {
    match finding {
        Some(Finding { message, remedy, .. }) => anyhow::bail!("{message}; {remedy}"),
        None => Ok(()),
    }
}
