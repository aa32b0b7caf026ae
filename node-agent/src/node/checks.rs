//! Findings on what the agent cannot enforce, on what keeps it from taking work, and those that only `allot agent doctor` looks for.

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

const AS_ROOT: &str = "run the agent as root";

pub fn exposed_identity(identity: &Identity) -> Option<Finding> {
    let path = identity.file.display();
    let exposed =
        fs::metadata(&identity.file).is_ok_and(|file| file.permissions().mode() & 0o077 != 0);
    exposed.then(|| {
        Finding::new(
            "identity-exposed",
            format!("other users, and so workloads, can read {path}"),
            format!("run `chmod 600 {path}`"),
        )
    })
}

/// Whoever can write there could leave a link, through which the agent would write and read as root.
pub fn exposed_copies(settings: &Settings) -> Option<Finding> {
    let folder = settings.copy_output_to.as_ref()?;
    let path = folder.display();
    let exposed = fs::metadata(folder).is_ok_and(|folder| folder.permissions().mode() & 0o022 != 0);
    let remedy = format!("run `chmod go-w {path}`, or give --copy-output-to a folder of its own");
    exposed
        .then(|| Finding::new("copies-exposed", format!("other users can write in {path}"), remedy))
}

impl Node {
    /// While there is one, the node takes no new work.
    pub(super) fn hindrances(&self) -> Vec<Finding> {
        let shortage = disk::shortage(&self.identity.folder);
        let runs = lock(&self.runs);
        let stuck = runs.values().find(|run| run.is_stuck.load(Ordering::Relaxed)).map(|run| {
            let message = format!(
                "pod {} of {} does not end",
                run.launch.pod_name(),
                run.launch.assignment.project
            );
            Finding::new(
                "pod-stuck",
                message,
                "look for hung storage or a hung driver; if need be, reboot",
            )
        });
        shortage.into_iter().chain(stuck).collect()
    }

    pub(super) fn unenforced(&self) -> Vec<Finding> {
        let (settings, root, mut findings) = (&self.settings, geteuid().is_root(), Vec::new());
        let mut find = |wanting: bool, code, message: &str, remedy: &str| {
            findings.extend(wanting.then(|| Finding::new(code, message, remedy)))
        };
        find(
            settings.shares_user() && !settings.is_personal(),
            "shared-user",
            "host processes run as the agent's own user, and so can read its key and reach each other",
            AS_ROOT,
        );
        find(
            settings.confines_host_processes() && !firewall::is_available(),
            "no-firewall",
            "host processes of different users can reach each other's ports",
            "install nftables, and restart the agent",
        );
        find(
            !root,
            "not-root",
            "without root there are no further networks, and containers have no storage or probes",
            AS_ROOT,
        );
        let cause = self.cgroups.as_ref().err().map_or(
            "the agent's cgroup has no CPU or memory controller to pass down",
            String::as_str,
        );
        find(
            !self.enforces_limits(),
            "no-limits",
            &format!(
                "CPU and memory limits cannot be enforced, so pods that have them go elsewhere: {cause}"
            ),
            "run the agent alone in a cgroup that it may manage, as systemd gives it with Delegate=yes",
        );
        find(
            self.has_real_gpus()
                && settings.runs_host_processes()
                && !self.cgroups.as_ref().is_ok_and(|cgroups| cgroups.filters_devices),
            "no-device-filter",
            "host processes are told their GPUs, but can open the others too",
            "run the agent as root, in a cgroup that it may manage",
        );
        let can_raise =
            capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_RESOURCE));
        let most = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(_, most)| most);
        find(
            !settings.nic.is_empty() && !can_raise && most != RLIM_INFINITY,
            "locked-memory",
            &format!(
                "the limit on locked memory cannot be raised above {}, which some RDMA programs refuse",
                format_bytes(most)
            ),
            "start the agent with LimitMEMLOCK=infinity",
        );
        findings
    }

    pub(super) fn further_findings(&self, inventory: &Inventory) -> Vec<Finding> {
        let mut findings = Vec::from_iter(
            exposed_identity(&self.identity).into_iter().chain(exposed_copies(&self.settings)),
        );
        for (gpu, why) in
            inventory.gpus.iter().filter_map(|gpu| Some((gpu, gpu.withheld.as_ref()?)))
        {
            let remedy = "reboot; or drain the node, stop the agent, reset the GPU, and run `allot agent clear-faults`";
            let faulty = why.condition() == GpuCondition::Faulty;
            findings.extend(faulty.then(|| {
                Finding::new("gpu-faulty", format!("{}: {}", gpu.uuid, why.message), remedy)
            }));
        }
        if inventory.labels.contains_key(keys::CLIQUE) && inventory.imex_channels == 0 {
            let remedy =
                "create /dev/nvidia-caps-imex-channels/channel1 and onwards, and run nvidia-imex";
            findings.push(Finding::new(
                "no-imex-channels",
                "the node is in an NVLink domain, but has no IMEX channel for gangs",
                remedy,
            ));
        }
        // CUDA would make it by a setuid program, which a pod may not run.
        if !inventory.simulated
            && !inventory.gpus.is_empty()
            && !Path::new("/dev/nvidia-uvm").exists()
        {
            let remedy = "run `nvidia-modprobe -u -c0` at each boot, before the agent";
            findings.push(Finding::new(
                "no-uvm",
                "/dev/nvidia-uvm is missing, so CUDA cannot start in a pod",
                remedy,
            ));
        }
        findings.extend(self.settings.copy_output_to.as_deref().and_then(disk::shortage));
        let folder = &self.identity.folder;
        findings.extend(
            folder
                .ancestors()
                .find(|folder| folder.exists())
                .and_then(|folder| unfit(folder, "--dir")),
        );
        findings.extend(
            self.settings
                .copy_output_to
                .as_ref()
                .and_then(|folder| unfit(folder, "--copy-output-to")),
        );
        let is_closed = |above: &&Path| {
            fs::metadata(above).is_ok_and(|own| own.permissions().mode() & 0o001 == 0)
        };
        if let Some(closed) =
            folder.ancestors().skip(1).find(is_closed).filter(|_| {
                self.settings.confines_host_processes() && !host_volumes::are_supported()
            })
        {
            let message = format!(
                "{} is closed to workloads, which then cannot reach their own folders by name",
                closed.display()
            );
            findings.push(Finding::new("folder-closed", message, "choose another --dir"));
        }
        findings
    }
}

fn unfit(folder: &Path, flag: &str) -> Option<Finding> {
    let message = format!(
        "{} cannot be written: {}",
        folder.display(),
        access(folder, AccessFlags::W_OK).err()?.desc()
    );
    Some(Finding::new(
        "folder-unwritable",
        message,
        format!("let the agent's user write there, or choose another {flag}"),
    ))
}
