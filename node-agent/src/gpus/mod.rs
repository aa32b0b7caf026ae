//! The node's real GPUs: what the driver says of them, and which of them may take work.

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
use messages::{Device, Look, Survey};
pub use nvml::has_gpus;

use crate::settings::{MigStrategy, Settings};

/// A process that has just ended can be listed a little longer, when it can no longer be told whose it was.
const FOREIGN_AFTER: Duration = Duration::from_secs(1);

pub enum Trouble {
    Absent(String),
    Failed(String),
    Silent,
}

pub struct Gpus {
    /// `None` until the driver has first answered.
    survey: Option<Survey>,
    pub trouble: Option<Trouble>,
    faults: Faults,
    /// By device: from when on a process that is no pod's counts as using it, and which that is.
    foreign: BTreeMap<String, (Instant, String)>,
    looked_at: Option<Instant>,
    /// The devices that the driver could not be asked about at the last look.
    unseen: Vec<String>,
}

impl Gpus {
    pub fn new(folder: &Path) -> Self {
        let (survey, trouble, foreign, looked_at, unseen) = Default::default();
        Self { survey, trouble, faults: Faults::read(folder), foreign, looked_at, unseen }
    }

    pub fn devices(&self) -> &[Device] {
        self.survey.as_ref().map_or(&[], |survey| &survey.devices)
    }

    pub fn device(&self, uuid: &str) -> Option<&Device> {
        self.devices().iter().find(|device| device.uuid == uuid)
    }

    /// The newest that the driver supports.
    pub fn cuda_version(&self) -> Option<(i32, i32)> {
        self.survey.as_ref()?.cuda_version
    }

    pub fn fault_of(&self, uuid: &str) -> Option<&String> {
        self.faults.of(&self.device(uuid)?.parent)
    }

    /// A GPU that has failed may drop out of the survey. It stays here, so that it is shown with its fault.
    pub fn take_survey(&mut self, mut survey: Survey) {
        let is_listed = |old: &&Device| survey.devices.iter().any(|new| new.parent == old.parent);
        let gone: Vec<_> = self.devices().iter().filter(|old| !is_listed(old)).cloned().collect();
        survey.devices.extend(
            gone.into_iter()
                .filter(|old| survey.incomplete || self.faults.of(&old.parent).is_some()),
        );
        (self.survey, self.trouble) = (Some(survey), None);
    }

    /// `foreign` has, for each device that has one, a process that is no pod's.
    pub fn take_look(
        &mut self,
        look: &Look,
        foreign: BTreeMap<String, String>,
        settings: &Settings,
    ) {
        let now = Instant::now();
        self.foreign.retain(|uuid, _| foreign.contains_key(uuid));
        // The first inventory must not offer it.
        let counts_from = if self.looked_at.is_some() { now + FOREIGN_AFTER } else { now };
        for (uuid, process) in foreign {
            self.foreign.entry(uuid).or_insert((counts_from, process));
        }
        let is_unseen = |uuid: &String| look.devices.iter().all(|seen| seen.uuid != *uuid);
        self.unseen =
            self.devices().iter().map(|device| device.uuid.clone()).filter(is_unseen).collect();
        self.faults.reread();
        for device in self.survey.iter().flat_map(|survey| &survey.devices) {
            if let Some(fault) = faults::diagnose(device, look, settings) {
                self.faults.record(&device.parent, fault);
            }
        }
        (self.looked_at, self.trouble) = (Some(now), None);
    }

    pub fn withholding(&self, device: &Device, settings: &Settings) -> Option<Withholding> {
        let lasted = |counts_from: Instant| self.looked_at >= Some(counts_from);
        let (condition, message) = if settings.exclude_gpus.iter().any(|name| device.is_named(name))
        {
            (GpuCondition::Excluded, "the node's operator keeps it back".to_owned())
        } else if let Some(fault) = self.faults.of(&device.parent) {
            (GpuCondition::Faulty, fault.clone())
        } else if self.trouble.is_some() || self.unseen.contains(&device.uuid) {
            (GpuCondition::DriverSilent, "the driver does not answer".to_owned())
        } else {
            let (_, process) =
                self.foreign.get(&device.uuid).filter(|(counts_from, _)| lasted(*counts_from))?;
            (GpuCondition::ForeignProcess, format!("{process} is using it"))
        };
        Some(Withholding { condition: condition.into(), message })
    }

    /// Fills in the GPUs and their labels, and adds the findings about them.
    pub fn describe(&self, inventory: &mut Inventory, settings: &Settings) {
        inventory.findings.extend(self.trouble.as_ref().map(Trouble::finding));
        let Some(survey) = &self.survey else {
            inventory.gpus_unknown =
                matches!(self.trouble, Some(Trouble::Silent | Trouble::Failed(_)));
            return;
        };
        let profile = |device: &Device| {
            device.mig.as_ref().map(|mig| mig.profile.clone()).unwrap_or_default()
        };
        let uniform = survey.devices.windows(2).all(|pair| profile(&pair[0]) == profile(&pair[1]));
        let mixed =
            settings.mig_strategy.map_or(!uniform, |strategy| strategy == MigStrategy::Mixed);
        let gpu = |device: &Device| Gpu {
            uuid: device.uuid.clone(),
            number: 0,
            model: device.model.clone(),
            memory_bytes: device.memory_bytes,
            numa_node: device.numa_node.unwrap_or(0),
            link_group: device.link_group,
            pcie_group: device.pcie_group,
            mig_profile: profile(device),
            only_by_profile: mixed && device.mig.is_some(),
            withheld: self.withholding(device, settings),
        };
        inventory.gpus = survey.devices.iter().map(gpu).collect();
        inventory.labels = labels::labels(survey, &inventory.gpus);

        if !survey.errors.is_empty() {
            inventory.findings.push(Finding::new(
                "gpu-unusable",
                survey.errors.join("; "),
                "see what nvidia-smi says of it",
            ));
        }
        if let Some(name) = settings
            .exclude_gpus
            .iter()
            .find(|name| !survey.devices.iter().any(|device| device.is_named(name)))
        {
            let message = format!("--exclude-gpus names {name}, which is no GPU of this node");
            inventory.findings.push(Finding::new(
                "unknown-gpu",
                message,
                "`nvidia-smi -L` lists their indexes and UUIDs",
            ));
        }
    }
}

impl Trouble {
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
