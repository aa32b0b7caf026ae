//! The node's real GPUs: what the driver says about them, and which of them may take work.
//!
//! NVIDIA's management library runs in a helper process ([`nvml`]), which the agent asks through
//! [`driver`] with the [`messages`] that both share. [`Gpus`] keeps the latest answers. A GPU that
//! may take no work stays in the inventory, and is *withheld* there with the reason.

pub mod cuda;
pub mod driver;
mod faults;
mod labels;
pub mod messages;
pub mod nvml;
pub mod watchdog;

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use allot_bus_schemas::{Finding, Gpu, GpuCondition, Inventory, Withholding};
use faults::Faults;
pub use faults::clear_faults;
use messages::{Device, Poll, Survey};
pub use nvml::has_gpus;

use crate::settings::{MigStrategy, Settings};

/// How long a process that belongs to no pod must use a GPU before the GPU is withheld. The driver
/// can list a pod's process for a moment after its end, when its owner can no longer be found.
const FOREIGN_PROCESS_GRACE: Duration = Duration::from_secs(1);

pub enum DriverProblem {
    /// The driver is not installed, or not loaded.
    Absent(String),
    Failed(String),
    /// The driver has not answered in time.
    Silent,
}

/// A process that uses a GPU and belongs to no pod.
struct ForeignProcess {
    description: String,
    /// The GPU is withheld if a poll at or after this time still finds a foreign process.
    counts_from: Instant,
}

pub struct Gpus {
    /// The driver's list of devices. This is `None` until the driver has answered once.
    survey: Option<Survey>,
    pub driver_problem: Option<DriverProblem>,
    faults: Faults,
    /// The key is the UUID of the device.
    foreign_processes: BTreeMap<String, ForeignProcess>,
    polled_at: Option<Instant>,
    /// The UUIDs of the devices that were missing from the last poll.
    unpolled: Vec<String>,
}

impl Gpus {
    /// `folder` is the agent's data folder, where faults are recorded.
    pub fn new(folder: &Path) -> Self {
        Self {
            survey: None,
            driver_problem: None,
            faults: Faults::read(folder),
            foreign_processes: BTreeMap::new(),
            polled_at: None,
            unpolled: Vec::new(),
        }
    }

    pub fn devices(&self) -> &[Device] {
        self.survey.as_ref().map_or(&[], |survey| &survey.devices)
    }

    pub fn device(&self, uuid: &str) -> Option<&Device> {
        self.devices().iter().find(|device| device.uuid == uuid)
    }

    /// Returns the newest version of CUDA that the driver supports.
    pub fn cuda_version(&self) -> Option<(i32, i32)> {
        self.survey.as_ref()?.cuda_version
    }

    pub fn fault_of(&self, uuid: &str) -> Option<&String> {
        self.faults.of(&self.device(uuid)?.parent)
    }

    pub fn apply_survey(&mut self, mut survey: Survey) {
        // A GPU that has failed may drop out of the survey. It is kept, so that it is still shown
        // with its fault.
        let mut kept = Vec::new();
        for old in self.devices() {
            let is_listed = survey.devices.iter().any(|new| new.parent == old.parent);
            if !is_listed && (survey.incomplete || self.faults.of(&old.parent).is_some()) {
                kept.push(old.clone());
            }
        }
        survey.devices.extend(kept);
        self.survey = Some(survey);
        self.driver_problem = None;
    }

    /// `foreign` describes a process that belongs to no pod, for each device that has one.
    pub fn apply_poll(
        &mut self,
        poll: &Poll,
        foreign: BTreeMap<String, String>,
        settings: &Settings,
    ) {
        let now = Instant::now();
        self.foreign_processes.retain(|uuid, _| foreign.contains_key(uuid));
        // The first poll allows no grace, so that the first inventory does not offer a GPU in use.
        let counts_from = if self.polled_at.is_some() { now + FOREIGN_PROCESS_GRACE } else { now };
        for (uuid, description) in foreign {
            let process = ForeignProcess { description, counts_from };
            self.foreign_processes.entry(uuid).or_insert(process);
        }

        let uuids = self.devices().iter().map(|device| device.uuid.clone());
        self.unpolled = uuids.filter(|uuid| poll.device(uuid).is_none()).collect();

        self.faults.reread();
        if let Some(survey) = &self.survey {
            for device in &survey.devices {
                if let Some(fault) = faults::diagnose(device, poll, settings) {
                    self.faults.record(&device.parent, fault);
                }
            }
        }
        self.polled_at = Some(now);
        self.driver_problem = None;
    }

    /// Returns why a device may take no work, or `None` if it may.
    pub fn withholding(&self, device: &Device, settings: &Settings) -> Option<Withholding> {
        let withheld = |condition: GpuCondition, message: &str| {
            Some(Withholding { condition: condition.into(), message: message.to_owned() })
        };
        if device.is_excluded(settings) {
            return withheld(GpuCondition::Excluded, "the node's operator keeps it back");
        }
        if let Some(fault) = self.faults.of(&device.parent) {
            return withheld(GpuCondition::Faulty, fault);
        }
        if self.driver_problem.is_some() || self.unpolled.contains(&device.uuid) {
            return withheld(GpuCondition::DriverSilent, "the driver does not answer");
        }
        if let Some(process) = self.foreign_processes.get(&device.uuid)
            && self.polled_at >= Some(process.counts_from)
        {
            let message = format!("{} is using it", process.description);
            return withheld(GpuCondition::ForeignProcess, &message);
        }
        None
    }

    /// Fills in the inventory's GPUs and labels, and adds the findings about the GPUs.
    pub fn describe(&self, inventory: &mut Inventory, settings: &Settings) {
        if let Some(problem) = &self.driver_problem {
            inventory.findings.push(problem.finding());
        }
        let Some(survey) = &self.survey else {
            inventory.gpus_unknown = matches!(
                self.driver_problem,
                Some(DriverProblem::Silent | DriverProblem::Failed(_))
            );
            return;
        };

        let has_one_profile =
            survey.devices.windows(2).all(|pair| pair[0].mig_profile() == pair[1].mig_profile());
        let default_strategy =
            if has_one_profile { MigStrategy::Single } else { MigStrategy::Mixed };
        let strategy = settings.mig_strategy.unwrap_or(default_strategy);
        let describe_device = |device: &Device| Gpu {
            uuid: device.uuid.clone(),
            number: 0,
            model: device.model.clone(),
            memory_bytes: device.memory_bytes,
            numa_node: device.numa_node.unwrap_or(0),
            link_group: device.link_group,
            pcie_group: device.pcie_group,
            mig_profile: device.mig_profile().to_owned(),
            only_by_profile: strategy == MigStrategy::Mixed && device.mig.is_some(),
            withheld: self.withholding(device, settings),
        };
        inventory.gpus = survey.devices.iter().map(describe_device).collect();
        inventory.labels = labels::labels(survey, &inventory.gpus);

        if !survey.errors.is_empty() {
            inventory.findings.push(Finding::new(
                "gpu-unusable",
                survey.errors.join("; "),
                "see what nvidia-smi says of it",
            ));
        }
        let is_unknown = |name: &&String| !survey.devices.iter().any(|gpu| gpu.is_named(name));
        if let Some(name) = settings.exclude_gpus.iter().find(is_unknown) {
            inventory.findings.push(Finding::new(
                "unknown-gpu",
                format!("--exclude-gpus names {name}, which is no GPU of this node"),
                "`nvidia-smi -L` lists their indexes and UUIDs",
            ));
        }
    }
}

impl Device {
    pub fn is_excluded(&self, settings: &Settings) -> bool {
        settings.exclude_gpus.iter().any(|name| self.is_named(name))
    }

    /// Whether the name is the device's UUID, or the UUID or the index of its whole GPU.
    fn is_named(&self, name: &str) -> bool {
        let name = name.trim();
        self.uuid.eq_ignore_ascii_case(name)
            || self.parent.eq_ignore_ascii_case(name)
            || name.parse() == Ok(self.index)
    }

    /// The profile is empty for a whole GPU.
    fn mig_profile(&self) -> &str {
        self.mig.as_ref().map_or("", |mig| &mig.profile)
    }
}

impl DriverProblem {
    fn finding(&self) -> Finding {
        match self {
            Self::Absent(cause) => Finding::new(
                "driver-missing",
                format!("NVIDIA's driver is not there ({cause})"),
                "install and load it, or on a machine without GPUs give --exclude-gpus all",
            ),
            Self::Failed(cause) => Finding::new(
                "driver-failed",
                format!("NVIDIA's driver fails ({cause})"),
                "see what nvidia-smi says; after an upgrade of the driver, reboot",
            ),
            Self::Silent => Finding::new(
                "driver-silent",
                "NVIDIA's driver does not answer, so the GPUs take no new work",
                "look at `dmesg`; if nvidia-smi hangs too, drain the node and reboot it",
            ),
        }
    }
}
