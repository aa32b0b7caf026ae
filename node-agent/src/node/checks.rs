//! Findings on what the agent cannot enforce, and those that only `allot agent doctor` looks for.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use allot_bus_schemas::{Finding, GpuCondition, Inventory, keys, units::format_bytes};
use nix::{
    sys::{
        resource::{RLIM_INFINITY, Resource, getrlimit},
        statvfs::statvfs,
    },
    unistd::{AccessFlags, access, geteuid},
};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Identity, Node};

const LEAST_FREE_BYTES: u64 = 1 << 30;
const AS_ROOT: &str = "run the agent as root";

pub fn exposed_identity(identity: &Identity) -> Option<Finding> {
    let path = identity.file.display();
    let exposed = fs::metadata(&identity.file).is_ok_and(|file| file.permissions().mode() & 0o077 != 0);
    exposed.then(|| {
        Finding::new(
            "identity-exposed",
            format!("other users, and so workloads, can read {path}"),
            format!("run `chmod 600 {path}`"),
        )
    })
}

impl Node {
    pub(super) fn unenforced(&self) -> Vec<Finding> {
        let (settings, root, mut findings) = (&self.settings, geteuid().is_root(), Vec::new());
        let mut find = |wanting: bool, code, message: &str, remedy: &str| {
            findings.extend(wanting.then(|| Finding::new(code, message, remedy)))
        };
        find(
            settings.shares_user(),
            "shared-user",
            "host processes run as the agent's own user, and so can read its key and reach each other",
            if settings.run_as_self { "use `allot up` only among people who trust each other" } else { AS_ROOT },
        );
        find(
            !root,
            "not-root",
            "without root there are no further networks, and containers have no host paths or probes",
            AS_ROOT,
        );
        let cause = self
            .cgroups
            .as_ref()
            .err()
            .map_or("the agent's cgroup has no CPU or memory controller to pass down", String::as_str);
        find(
            !self.enforces_limits(),
            "no-limits",
            &format!("CPU and memory limits cannot be enforced, so pods that have them go elsewhere: {cause}"),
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
        let can_raise = capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::SYS_RESOURCE));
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
        let mut findings = Vec::from_iter(exposed_identity(&self.identity));
        for (gpu, why) in inventory.gpus.iter().filter_map(|gpu| Some((gpu, gpu.withheld.as_ref()?))) {
            let remedy = "reboot; or drain the node, reset the GPU with nvidia-smi, and run `allot agent clear-faults`";
            let faulty = why.condition() == GpuCondition::Faulty;
            findings
                .extend(faulty.then(|| Finding::new("gpu-faulty", format!("{}: {}", gpu.uuid, why.message), remedy)));
        }
        if inventory.labels.contains_key(keys::CLIQUE) && inventory.imex_channels == 0 {
            let remedy = "create /dev/nvidia-caps-imex-channels/channel1 and onwards, and run nvidia-imex";
            findings.push(Finding::new(
                "no-imex-channels",
                "the node is in an NVLink domain, but has no IMEX channel for gangs",
                remedy,
            ));
        }
        let folder = &self.identity.folder;
        findings.extend(folder.ancestors().find(|folder| folder.exists()).and_then(|folder| unfit(folder, "--dir")));
        findings.extend(self.settings.copy_output_to.as_ref().and_then(|folder| unfit(folder, "--copy-output-to")));
        let is_closed = |above: &&Path| fs::metadata(above).is_ok_and(|own| own.permissions().mode() & 0o001 == 0);
        if let Some(closed) = folder
            .ancestors()
            .skip(1)
            .find(is_closed)
            .filter(|_| self.settings.host_processes && self.settings.switches_user())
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
    let free = statvfs(folder).map_or(0, |disk| disk.blocks_available() * disk.fragment_size());
    let (code, problem) = match access(folder, AccessFlags::W_OK) {
        Err(error) => ("folder-unwritable", format!("cannot be written: {}", error.desc())),
        Ok(()) if free < LEAST_FREE_BYTES => ("disk-full", format!("has only {} free", format_bytes(free))),
        Ok(()) => return None,
    };
    Some(Finding::new(code, format!("{} {problem}", folder.display()), format!("mend that, or choose another {flag}")))
}
