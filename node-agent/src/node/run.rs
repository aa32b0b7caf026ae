//! What the agent keeps in memory about a run (one attempt of a pod) that may still have a process.

use std::sync::{Arc, Mutex, atomic::AtomicBool};

use nix::unistd::Pid;
use tokio::sync::Notify;

use super::network_map::FirewallAddresses;
use crate::pods::{
    folder::Folder,
    launch::Launch,
    tree::{self, Member, Table},
};

pub(super) struct Run {
    pub launch: Launch,
    pub folder: Folder,
    /// This is notified when the agent has written something to the run's folder that changes the
    /// status.
    pub record_changed: Notify,
    /// Whether the run is still there long after it was told to stop.
    pub is_stuck: AtomicBool,
    pub has_filled_disk: AtomicBool,
    /// This is held while the run is told of new peers, so that an older list of peers never
    /// replaces a newer one.
    pub peer_update: tokio::sync::Mutex<()>,
    /// The addresses that this agent last loaded into the run's firewall.
    pub firewall: Mutex<FirewallAddresses>,
}

impl Run {
    pub fn new(launch: Launch, folder: Folder) -> Arc<Self> {
        Arc::new(Self {
            launch,
            folder,
            record_changed: Notify::new(),
            is_stuck: AtomicBool::new(false),
            has_filled_disk: AtomicBool::new(false),
            peer_update: Default::default(),
            firewall: Mutex::default(),
        })
    }

    /// Whether the run has a fraction of a GPU, rather than whole GPUs or none.
    pub fn has_fraction(&self) -> bool {
        self.launch.assignment.gpus.iter().any(|gpu| gpu.request_bytes > 0)
    }

    pub fn has_process(&self, pid: i32) -> bool {
        cgroups_of(pid).is_some_and(|cgroups| self.owns(pid, &cgroups))
    }

    /// Whether a process belongs to the run. `cgroups` is the text of its `/proc/PID/cgroup`.
    pub fn owns(&self, pid: i32, cgroups: &str) -> bool {
        if let Some(cgroup) = &self.launch.cgroup {
            return cgroup.holds(cgroups);
        }
        let container_id = self.folder.state().container;
        if !container_id.is_empty() {
            // The engine names a container's cgroup after the container's id.
            return cgroups.contains(&container_id);
        }
        self.folder.shim().is_some_and(|shim| tree::is_beneath(Pid::from_raw(pid), shim))
    }

    /// Takes the run's processes out of the table, and returns them.
    pub fn processes(&self, table: &mut Table) -> Vec<Member> {
        // Once the run has ended, the recorded process ids may be another program's.
        if !self.folder.has_shim() {
            return Vec::new();
        }
        if self.launch.engine.is_some() {
            return table.members(self.folder.state().container_pid, true);
        }
        match self.folder.shim() {
            Some(shim) => table.members(shim.as_raw(), false),
            None => Vec::new(),
        }
    }
}

/// Reads `/proc/PID/cgroup`, or returns `None` if the process has ended.
pub(super) fn cgroups_of(pid: i32) -> Option<String> {
    std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()
}
