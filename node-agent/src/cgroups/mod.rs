//! A pod's cgroup, which limits the pod, denies it devices, and proves that its processes are dead.
//!
//! A machine may have cgroups of version 1, with one hierarchy for each group of controllers, of
//! version 2, with one *unified* hierarchy, or both. In every hierarchy, a pod's cgroup is beneath
//! the agent's own, and nothing above the agent's is ever created or removed. A [`Cgroup`] is
//! stored on disk with the pod's other launch settings, so that it can be destroyed after a crash.

mod device_filter;
mod layout;

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use allot_bus_schemas::units::CORE;
pub use layout::Cgroups;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use prost::Message;
use tokio::time::sleep;

/// The period over which a CPU quota applies. It is the kernel's default, on which version 1
/// relies.
const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// The kernel refuses a quota that is far beyond any machine.
const MAX_MILLICORES: u64 = 65_536 * CORE;

/// The range of `cpu.shares` in version 1, and the top of the range of `cpu.weight` in version 2.
const MIN_CPU_SHARES: u64 = 2;
const MAX_CPU_SHARES: u64 = 262_144;
const MAX_CPU_WEIGHT: u64 = 10_000;

/// The limit on a pod's processes and threads. It is enough for any data loader, and too few to use
/// up the node's process ids.
pub const MAX_TASKS: u64 = 32_768;

/// Creation is retried, because another pod's removal can take away a shared parent folder between
/// two steps.
const MAX_CREATE_TRIES: usize = 5;

/// Removal is retried at an interval that doubles between these bounds.
const MIN_DESTROY_INTERVAL: Duration = Duration::from_millis(5);
const MAX_DESTROY_INTERVAL: Duration = Duration::from_millis(500);

/// One mounted cgroup file system.
#[derive(Clone, Message)]
pub struct Hierarchy {
    #[prost(string, tag = 1)]
    mount: String,
    /// The cgroup that is at the mount point.
    #[prost(string, tag = 2)]
    root: String,
    /// The controllers that a pod's cgroup has in this hierarchy.
    #[prost(string, repeated, tag = 3)]
    controllers: Vec<String>,
    /// Whether this is the hierarchy of version 2.
    #[prost(bool, tag = 4)]
    unified: bool,
    /// The agent's cgroup in this hierarchy.
    #[prost(string, tag = 5)]
    agent_cgroup: String,
}

#[derive(Clone, Message)]
pub struct Cgroup {
    #[prost(message, repeated, tag = 1)]
    hierarchies: Vec<Hierarchy>,
    /// An absolute path is the same in all hierarchies, as a container engine needs it. A bare name
    /// is directly beneath the agent's cgroup in each.
    #[prost(string, tag = 2)]
    pub path: String,
}

/// A character device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct DeviceNumber {
    #[prost(uint32, tag = 1)]
    pub major: u32,
    #[prost(uint32, tag = 2)]
    pub minor: u32,
}

/// The cores and the memory of one NUMA node.
#[derive(Clone, Message)]
pub struct Pin {
    #[prost(string, tag = 1)]
    pub cpus: String,
    #[prost(uint32, tag = 2)]
    pub node: u32,
}

#[derive(Default)]
pub struct Limits<'a> {
    /// This decides the pod's share of the CPUs when they are contended.
    pub requested_millicores: u64,
    pub millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub pin: Option<&'a Pin>,
}

impl Limits<'_> {
    /// Returns the pod's share on the scale of version 1, which the container engines use too.
    pub fn cpu_shares(&self) -> u64 {
        let shares = self.requested_millicores.saturating_mul(1024) / CORE;
        shares.clamp(MIN_CPU_SHARES, MAX_CPU_SHARES)
    }

    /// Returns the pod's share on the scale of version 2, onto which shares map linearly.
    fn cpu_weight(&self) -> u64 {
        let above_min = self.cpu_shares() - MIN_CPU_SHARES;
        1 + above_min * (MAX_CPU_WEIGHT - 1) / (MAX_CPU_SHARES - MIN_CPU_SHARES)
    }
}

/// Writes to one of a cgroup's files, and names the file in any error.
fn write(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    fs::write(&path, value.to_string())
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

impl Hierarchy {
    /// Returns a cgroup's folder in the mounted file system.
    fn folder(&self, cgroup: impl AsRef<Path>) -> PathBuf {
        let absolute = self.resolve(cgroup);
        Path::new(&self.mount).join(absolute.strip_prefix(&self.root).unwrap_or(Path::new("")))
    }

    /// Returns a cgroup's absolute path. A relative one is beneath the agent's.
    fn resolve(&self, cgroup: impl AsRef<Path>) -> PathBuf {
        Path::new(&self.agent_cgroup).join(cgroup)
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|name| name == controller)
    }

    /// Returns the folders of a cgroup and of its ancestors beneath the agent's, deepest first.
    /// Usually there is only one.
    fn folders_beneath_agent(&self, cgroup: &str) -> Vec<PathBuf> {
        self.resolve(cgroup)
            .ancestors()
            .take_while(|ancestor| *ancestor != Path::new(&self.agent_cgroup))
            .map(|ancestor| self.folder(ancestor))
            .collect()
    }

    fn create(&self, cgroup: &str) -> io::Result<()> {
        for folder in self.folders_beneath_agent(cgroup).iter().rev() {
            if let Err(error) = fs::create_dir(folder)
                && error.kind() != io::ErrorKind::AlreadyExists
            {
                return Err(error);
            }
            if self.has("cpuset") && !self.unified {
                inherit_cpuset(folder)?;
            }
        }
        Ok(())
    }
}

/// In version 1 a new cpuset is empty, and takes no process until it has CPUs and memory nodes.
fn inherit_cpuset(folder: &Path) -> io::Result<()> {
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if fs::read_to_string(folder.join(file))?.trim().is_empty() {
            write(folder, file, fs::read_to_string(folder.join("..").join(file))?)?;
        }
    }
    Ok(())
}

/// A cgroup's folder in the hierarchy that has one particular controller.
struct Controller {
    folder: PathBuf,
    unified: bool,
}

impl Controller {
    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.folder.join(file)).ok()
    }

    /// Reads one number from a file whose lines are `KEY NUMBER`.
    fn read_counter(&self, file: &str, key: &str) -> Option<u64> {
        let text = self.read(file)?;
        text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
    }

    fn write(&self, file: &str, value: impl ToString) -> io::Result<()> {
        write(&self.folder, file, value)
    }

    /// Writes to a file that the kernel has only if it accounts for swap.
    fn write_if_present(&self, file: &str, value: u64) -> io::Result<()> {
        if self.folder.join(file).exists() { self.write(file, value) } else { Ok(()) }
    }
}

impl Cgroup {
    fn controller(&self, name: &str) -> Option<Controller> {
        let hierarchy = self.hierarchies.iter().find(|hierarchy| hierarchy.has(name))?;
        Some(Controller { folder: hierarchy.folder(&self.path), unified: hierarchy.unified })
    }

    fn required_controller(&self, name: &str) -> io::Result<Controller> {
        self.controller(name)
            .ok_or_else(|| io::Error::other(format!("the node has no {name} controller")))
    }

    /// Returns the cgroup's folder in the hierarchy of version 2, if there is one.
    pub fn unified(&self) -> Option<PathBuf> {
        let hierarchy = self.hierarchies.iter().find(|hierarchy| hierarchy.unified)?;
        Some(hierarchy.folder(&self.path))
    }

    /// Returns whether a process with this `/proc/PID/cgroup` is in the cgroup, or beneath it.
    pub fn holds(&self, memberships: &str) -> bool {
        let paths =
            || memberships.lines().filter_map(|line| line.splitn(3, ':').nth(2)).map(Path::new);
        self.hierarchies
            .iter()
            .any(|hierarchy| paths().any(|path| path.starts_with(hierarchy.resolve(&self.path))))
    }

    /// Reduces the cgroup to the fewest folders, since each takes time to create and to remove.
    /// This is only for a pod that is not a container, since a container engine needs the same path
    /// in every hierarchy.
    pub fn keep_only_what_is_used(&mut self, is_pinned: bool, denies_devices: bool) {
        let mut used = vec!["cpu", "memory", "pids"];
        if is_pinned {
            used.push("cpuset");
        }
        if denies_devices {
            used.push("devices");
        }
        self.hierarchies
            .retain(|hierarchy| hierarchy.unified || used.iter().any(|name| hierarchy.has(name)));
        if let Some((_parent, name)) = self.path.rsplit_once('/') {
            self.path = name.to_owned();
        }
    }

    pub fn create(&self) -> io::Result<()> {
        for hierarchy in &self.hierarchies {
            let mut tries = 1;
            while let Err(error) = hierarchy.create(&self.path) {
                if tries == MAX_CREATE_TRIES {
                    return Err(error);
                }
                tries += 1;
            }
        }
        Ok(())
    }

    /// Applies the limits. It fails if the node lacks the controller for one that the pod
    /// specifies.
    pub fn limit(&self, limits: &Limits<'_>) -> io::Result<()> {
        match self.controller("cpu") {
            Some(cpu) if cpu.unified => cpu.write("cpu.weight", limits.cpu_weight())?,
            Some(cpu) => cpu.write("cpu.shares", limits.cpu_shares())?,
            None => {}
        }
        if let Some(millicores) = limits.millicores {
            let quota = millicores.min(MAX_MILLICORES) * CPU_PERIOD_MICROSECONDS / CORE;
            let cpu = self.required_controller("cpu")?;
            if cpu.unified {
                cpu.write("cpu.max", format!("{quota} {CPU_PERIOD_MICROSECONDS}"))?;
            } else {
                cpu.write("cpu.cfs_quota_us", quota)?;
            }
        }
        if let Some(bytes) = limits.memory_bytes {
            // The pod gets no swap. Version 1 limits memory and swap together.
            let memory = self.required_controller("memory")?;
            if memory.unified {
                memory.write("memory.max", bytes)?;
                memory.write_if_present("memory.swap.max", 0)?;
            } else {
                memory.write("memory.limit_in_bytes", bytes)?;
                memory.write_if_present("memory.memsw.limit_in_bytes", bytes)?;
            }
        }
        if let Some(pin) = limits.pin {
            let cpuset = self.required_controller("cpuset")?;
            cpuset.write("cpuset.cpus", &pin.cpus)?;
            cpuset.write("cpuset.mems", pin.node)?;
        }
        if let Some(pids) = self.controller("pids") {
            pids.write("pids.max", MAX_TASKS)?;
        }
        Ok(())
    }

    /// Denies the cgroup's processes all access to these devices.
    pub fn deny(&self, devices: &[DeviceNumber]) -> io::Result<()> {
        if devices.is_empty() {
            return Ok(());
        }
        if let Some(controller) = self.controller("devices") {
            for DeviceNumber { major, minor } in devices {
                controller.write("devices.deny", format!("c {major}:{minor} rwm"))?;
            }
            return Ok(());
        }
        match self.unified() {
            Some(folder) => device_filter::attach(&folder, devices),
            None => {
                Err(io::Error::other("the node has neither the devices controller nor cgroup v2"))
            }
        }
    }

    /// Moves the calling process into the cgroup.
    pub fn join(&self) -> io::Result<()> {
        for hierarchy in &self.hierarchies {
            write(&hierarchy.folder(&self.path), "cgroup.procs", 0)?;
        }
        Ok(())
    }

    /// Returns the bytes in use, without the cached files that the kernel would drop first.
    pub fn memory_in_use(&self) -> Option<u64> {
        let memory = self.controller("memory")?;
        let total_file = if memory.unified { "memory.current" } else { "memory.usage_in_bytes" };
        let cached_key = if memory.unified { "inactive_file" } else { "total_inactive_file" };
        let cached_bytes = memory.read_counter("memory.stat", cached_key)?;
        let total_bytes: u64 = memory.read(total_file)?.trim().parse().ok()?;
        Some(total_bytes.saturating_sub(cached_bytes))
    }

    /// Returns whether the kernel has killed a process of the cgroup for lack of memory. Version 1
    /// does not count kills in the cgroups beneath it.
    pub fn ran_out_of_memory(&self) -> bool {
        let Some(memory) = self.controller("memory") else { return false };
        let file = if memory.unified { "memory.events" } else { "memory.oom_control" };
        memory.read_counter(file, "oom_kill").is_some_and(|kills| kills > 0)
    }

    /// Kills all the cgroup's processes and removes it, however long that takes.
    pub async fn destroy(&self) {
        let mut interval = MIN_DESTROY_INTERVAL;
        // The kernel removes only an empty cgroup, so the removal proves that the processes are
        // dead.
        while !self.try_remove() {
            self.kill_all();
            sleep(interval).await;
            interval = (interval * 2).min(MAX_DESTROY_INTERVAL);
        }
    }

    fn kill_all(&self) {
        // Only version 2 has `cgroup.kill`, and only in newer kernels.
        if self.unified().is_some_and(|folder| write(&folder, "cgroup.kill", 1).is_ok()) {
            return;
        }
        for hierarchy in &self.hierarchies {
            for folder in with_descendants(hierarchy.folder(&self.path)) {
                let Ok(pids) = fs::read_to_string(folder.join("cgroup.procs")) else { continue };
                // Signalling a lower number would reach init or the caller's own process group.
                for pid in pids.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 1) {
                    kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
                }
            }
        }
    }

    /// Removes as much of the cgroup as it can. Returns false while a process is in it.
    fn try_remove(&self) -> bool {
        let mut is_removed = true;
        for hierarchy in &self.hierarchies {
            let folder = hierarchy.folder(&self.path);
            if !remove_unless_busy(&folder) {
                // It may be busy only because an engine has created cgroups beneath it.
                for descendant in with_descendants(folder).iter().rev() {
                    is_removed &= remove_unless_busy(descendant);
                }
            }
            // A shared ancestor is removed with the last pod that uses it.
            for ancestor in hierarchy.folders_beneath_agent(&self.path).iter().skip(1) {
                if fs::remove_dir(ancestor).is_err() {
                    break;
                }
            }
        }
        is_removed
    }
}

/// Returns false only if a process or another cgroup is in the way. Retrying would not cure any
/// other error.
fn remove_unless_busy(folder: &Path) -> bool {
    !fs::remove_dir(folder).is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
}

/// Returns the folder and all the folders beneath it, each after its parent.
fn with_descendants(folder: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut folders = vec![folder];
    for entry in entries {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            folders.extend(with_descendants(entry.path()));
        }
    }
    folders
}

#[cfg(test)]
mod tests;
