//! Findings about the node: what keeps it from taking work, what the agent cannot enforce, and
//! further problems that only `allot agent doctor` looks for.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, sync::atomic::Ordering};

use allot_bus_schemas::{Finding, GpuCondition, Inventory, keys, units::format_bytes};
use nix::{
    sys::resource::{RLIM_INFINITY, Resource, getrlimit},
    unistd::{AccessFlags, access, geteuid},
};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Identity, Node};
use crate::{
    Settings, lock,
    machine::disk,
    pods::{firewall, host_volumes},
};

const RUN_AS_ROOT: &str = "run the agent as root";

fn mode_of(path: &Path) -> Option<u32> {
    Some(fs::metadata(path).ok()?.permissions().mode())
}

/// Checks that only the agent's user can open the file with its key.
pub fn exposed_identity(identity: &Identity) -> Option<Finding> {
    if mode_of(&identity.file)? & 0o077 == 0 {
        return None;
    }
    let path = identity.file.display();
    Some(Finding::new(
        "identity-exposed",
        format!("other users, and so workloads, can read {path}"),
        format!("run `chmod 600 {path}`"),
    ))
}

/// Checks that only the agent's user can write in the `--copy-output-to` folder. Otherwise another
/// user could leave a link there, through which the agent would write and read as root.
pub fn exposed_copies(settings: &Settings) -> Option<Finding> {
    let folder = settings.copy_output_to.as_ref()?;
    if mode_of(folder)? & 0o022 == 0 {
        return None;
    }
    let path = folder.display();
    Some(Finding::new(
        "copies-exposed",
        format!("other users can write in {path}"),
        format!("run `chmod go-w {path}`, or give --copy-output-to a folder of its own"),
    ))
}

impl Node {
    /// Returns the problems that keep the node from taking new work.
    pub(super) fn work_blockers(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        findings.extend(disk::shortage(&self.identity.folder));
        let runs = lock(&self.runs);
        if let Some(run) = runs.values().find(|run| run.is_stuck.load(Ordering::Relaxed)) {
            let pod = run.launch.pod_name();
            let project = &run.launch.assignment.project;
            findings.push(Finding::new(
                "pod-stuck",
                format!("pod {pod} of {project} does not end"),
                "look for hung storage or a hung driver; if need be, reboot",
            ));
        }
        findings
    }

    /// Returns a finding for each kind of isolation or limit that the agent cannot enforce here.
    pub(super) fn enforcement_findings(&self) -> Vec<Finding> {
        let settings = &self.settings;
        let mut findings = Vec::new();
        if settings.shares_user() && !settings.is_personal() {
            findings.push(Finding::new(
                "shared-user",
                "host processes run as the agent's own user, and so can read its key and reach \
                 each other",
                RUN_AS_ROOT,
            ));
        }
        if settings.confines_host_processes() && !firewall::is_available() {
            findings.push(Finding::new(
                "no-firewall",
                "host processes of different users can reach each other's ports",
                "install nftables, and restart the agent",
            ));
        }
        if !geteuid().is_root() {
            findings.push(Finding::new(
                "not-root",
                "without root there are no further networks, and containers have no storage or \
                 probes",
                RUN_AS_ROOT,
            ));
        }
        if !self.enforces_limits() {
            let cause = match &self.cgroups {
                Ok(_) => "the agent's cgroup has no CPU or memory controller to pass down",
                Err(cause) => cause.as_str(),
            };
            findings.push(Finding::new(
                "no-limits",
                format!(
                    "CPU and memory limits cannot be enforced, so pods that have them go \
                     elsewhere: {cause}"
                ),
                "run the agent alone in a cgroup that it may manage, as systemd gives it with \
                 Delegate=yes",
            ));
        }
        let filters_devices = self.cgroups.as_ref().is_ok_and(|cgroups| cgroups.filters_devices);
        if self.has_real_gpus() && settings.runs_host_processes() && !filters_devices {
            findings.push(Finding::new(
                "no-device-filter",
                "host processes are told their GPUs, but can open the others too",
                "run the agent as root, in a cgroup that it may manage",
            ));
        }
        if !settings.nic.is_empty() {
            findings.extend(locked_memory_problem());
        }
        findings
    }

    /// Returns the findings that `allot agent doctor` adds to those in the inventory.
    pub(super) fn doctor_findings(&self, inventory: &Inventory) -> Vec<Finding> {
        let mut findings = Vec::new();
        findings.extend(exposed_identity(&self.identity));
        findings.extend(exposed_copies(&self.settings));
        findings.extend(gpu_problems(inventory));

        let copies = self.settings.copy_output_to.as_deref();
        if let Some(copies) = copies {
            findings.extend(disk::shortage(copies));
        }
        // The agent creates its folder if need be, so the nearest existing one must be writable.
        if let Some(folder) = self.identity.folder.ancestors().find(|folder| folder.exists()) {
            findings.extend(unwritable_folder(folder, "--dir"));
        }
        if let Some(copies) = copies {
            findings.extend(unwritable_folder(copies, "--copy-output-to"));
        }
        findings.extend(self.closed_ancestor());
        findings
    }

    /// Checks that other users may pass through every folder above the agent's. That does not
    /// matter where host processes get their own view of the file system.
    fn closed_ancestor(&self) -> Option<Finding> {
        let is_closed = |folder: &&Path| mode_of(folder).is_some_and(|mode| mode & 0o001 == 0);
        let closed = self.identity.folder.ancestors().skip(1).find(is_closed)?;
        if !self.settings.confines_host_processes() || host_volumes::are_supported() {
            return None;
        }
        let message = format!(
            "{} is closed to workloads, which then cannot reach their own folders by name",
            closed.display()
        );
        Some(Finding::new("folder-closed", message, "choose another --dir"))
    }
}

fn locked_memory_problem() -> Option<Finding> {
    let can_raise_limit =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE));
    let max_bytes = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(_soft, hard)| hard);
    if can_raise_limit || max_bytes == RLIM_INFINITY {
        return None;
    }
    let message = format!(
        "the limit on locked memory cannot be raised above {}, which some RDMA programs refuse",
        format_bytes(max_bytes)
    );
    Some(Finding::new("locked-memory", message, "start the agent with LimitMEMLOCK=infinity"))
}

fn gpu_problems(inventory: &Inventory) -> Vec<Finding> {
    let mut findings = Vec::new();
    for gpu in &inventory.gpus {
        if let Some(reason) = &gpu.withheld
            && reason.condition() == GpuCondition::Faulty
        {
            findings.push(Finding::new(
                "gpu-faulty",
                format!("{}: {}", gpu.uuid, reason.message),
                "reboot; or drain the node, stop the agent, reset the GPU, and run \
                 `allot agent clear-faults`",
            ));
        }
    }
    if inventory.labels.contains_key(keys::CLIQUE) && inventory.imex_channels == 0 {
        findings.push(Finding::new(
            "no-imex-channels",
            "the node is in an NVLink domain, but has no IMEX channel for gangs",
            "create /dev/nvidia-caps-imex-channels/channel1 and onwards, and run nvidia-imex",
        ));
    }
    // CUDA would create this device with a setuid program, which a pod may not run.
    let has_real_gpus = !inventory.simulated && !inventory.gpus.is_empty();
    if has_real_gpus && !Path::new("/dev/nvidia-uvm").exists() {
        findings.push(Finding::new(
            "no-uvm",
            "/dev/nvidia-uvm is missing, so CUDA cannot start in a pod",
            "run `nvidia-modprobe -u -c0` at each boot, before the agent",
        ));
    }
    findings
}

fn unwritable_folder(folder: &Path, flag: &str) -> Option<Finding> {
    let error = access(folder, AccessFlags::W_OK).err()?;
    Some(Finding::new(
        "folder-unwritable",
        format!("{} cannot be written: {}", folder.display(), error.desc()),
        format!("let the agent's user write there, or choose another {flag}"),
    ))
}
