//! A pod's cgroup, which is beneath the agent's own in every hierarchy. It may be of version 1, 2 or both.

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

const PERIOD_MICROSECONDS: u64 = 100_000;

/// Enough for any data loader, and too few to use up the node's.
pub const MAX_TASKS: u64 = 32_768;

const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Message)]
pub struct Hierarchy {
    #[prost(string, tag = 1)]
    mount: String,
    /// The cgroup that is at the mount point.
    #[prost(string, tag = 2)]
    root: String,
    /// Those that a pod's cgroup has in it.
    #[prost(string, repeated, tag = 3)]
    controllers: Vec<String>,
    #[prost(bool, tag = 4)]
    unified: bool,
    /// The agent's cgroup in it, above which nothing is made or removed.
    #[prost(string, tag = 5)]
    own: String,
}

#[derive(Clone, Message)]
pub struct Cgroup {
    #[prost(message, repeated, tag = 1)]
    hierarchies: Vec<Hierarchy>,
    /// One path for all hierarchies, as a container engine needs it. A bare name is straight beneath the agent's in each.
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
    /// Decides its share when cores are short.
    pub requested_millicores: u64,
    pub millicores: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub pin: Option<&'a Pin>,
}

impl Limits<'_> {
    /// On the scale of version 1, and of the container engines.
    pub fn cpu_shares(&self) -> u64 {
        (self.requested_millicores.saturating_mul(1024) / CORE).clamp(2, 262_144)
    }
}

fn write(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    fs::write(&path, value.to_string())
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

impl Hierarchy {
    fn folder(&self, cgroup: impl AsRef<Path>) -> PathBuf {
        Path::new(&self.mount)
            .join(self.resolve(cgroup).strip_prefix(&self.root).unwrap_or(Path::new("")))
    }

    fn resolve(&self, cgroup: impl AsRef<Path>) -> PathBuf {
        Path::new(&self.own).join(cgroup)
    }

    fn has(&self, controller: &str) -> bool {
        self.controllers.iter().any(|own| own == controller)
    }

    /// The folders from that of `cgroup` up to the agent's, without that. Mostly there is one.
    fn steps_to(&self, cgroup: &str) -> Vec<PathBuf> {
        self.resolve(cgroup)
            .ancestors()
            .take_while(|above| *above != Path::new(&self.own))
            .map(|above| self.folder(above))
            .collect()
    }

    fn create(&self, cgroup: &str) -> io::Result<()> {
        for folder in self.steps_to(cgroup).iter().rev() {
            fs::create_dir(folder).or_else(|error| {
                if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
            })?;
            // In version 1 a new cpuset is empty, and takes no process.
            for file in ["cpuset.cpus", "cpuset.mems"]
                .into_iter()
                .filter(|_| self.has("cpuset") && !self.unified)
            {
                if fs::read_to_string(folder.join(file))?.trim().is_empty() {
                    write(folder, file, fs::read_to_string(folder.join("..").join(file))?)?;
                }
            }
        }
        Ok(())
    }
}

impl Cgroup {
    /// Its folder in the hierarchy that has the controller, and whether that is of version 2.
    fn with(&self, controller: &str) -> Option<(PathBuf, bool)> {
        let hierarchy = self.hierarchies.iter().find(|hierarchy| hierarchy.has(controller))?;
        Some((hierarchy.folder(&self.path), hierarchy.unified))
    }

    pub fn unified(&self) -> Option<PathBuf> {
        self.hierarchies
            .iter()
            .find(|hierarchy| hierarchy.unified)
            .map(|hierarchy| hierarchy.folder(&self.path))
    }

    /// Whether a process with this `/proc/PID/cgroup` is in it.
    pub fn holds(&self, memberships: &str) -> bool {
        let paths =
            || memberships.lines().filter_map(|line| line.splitn(3, ':').nth(2)).map(Path::new);
        self.hierarchies
            .iter()
            .any(|hierarchy| paths().any(|path| path.starts_with(hierarchy.resolve(&self.path))))
    }

    /// For a pod that no engine puts on one path in every hierarchy. Each folder takes time to make and to remove.
    pub fn keep_only_what_is_used(&mut self, is_pinned: bool, denies_devices: bool) {
        let used = ["cpu", "memory", "pids"]
            .into_iter()
            .chain(is_pinned.then_some("cpuset"))
            .chain(denies_devices.then_some("devices"));
        self.hierarchies
            .retain(|hierarchy| hierarchy.unified || used.clone().any(|own| hierarchy.has(own)));
        self.path = self.path.rsplit('/').next().unwrap_or_default().to_owned();
    }

    pub fn create(&self) -> io::Result<()> {
        /// Another pod's removal can take away a folder that the two share, between two steps.
        const TRIES: usize = 5;
        self.hierarchies.iter().try_for_each(|hierarchy| {
            (1..TRIES).fold(hierarchy.create(&self.path), |done, _| {
                done.or_else(|_| hierarchy.create(&self.path))
            })
        })
    }

    pub fn limit(&self, limits: &Limits<'_>) -> io::Result<()> {
        let needed = |controller: &str| {
            self.with(controller)
                .ok_or_else(|| io::Error::other(format!("the node has no {controller} controller")))
        };
        match self.with("cpu") {
            Some((folder, true)) => {
                write(&folder, "cpu.weight", 1 + (limits.cpu_shares() - 2) * 9_999 / 262_142)?
            }
            Some((folder, false)) => write(&folder, "cpu.shares", limits.cpu_shares())?,
            None => {}
        }
        if let Some(millicores) = limits.millicores {
            // The kernel refuses a quota far beyond the machine.
            let quota = millicores.min(CORE << 16) * PERIOD_MICROSECONDS / CORE;
            match needed("cpu")? {
                (folder, true) => {
                    write(&folder, "cpu.max", format!("{quota} {PERIOD_MICROSECONDS}"))?
                }
                (folder, false) => write(&folder, "cpu.cfs_quota_us", quota)?,
            }
        }
        if let Some(bytes) = limits.memory_bytes {
            let (folder, unified) = needed("memory")?;
            let (limit, swap, swap_bytes) = match unified {
                true => ("memory.max", "memory.swap.max", 0),
                false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
            };
            write(&folder, limit, bytes)?;
            if folder.join(swap).exists() {
                write(&folder, swap, swap_bytes)?;
            }
        }
        if let Some(pin) = limits.pin {
            let (folder, _) = needed("cpuset")?;
            write(&folder, "cpuset.cpus", &pin.cpus)
                .and_then(|()| write(&folder, "cpuset.mems", pin.node))?;
        }
        self.with("pids").map_or(Ok(()), |(folder, _)| write(&folder, "pids.max", MAX_TASKS))
    }

    pub fn deny(&self, devices: &[DeviceNumber]) -> io::Result<()> {
        match (self.with("devices"), self.unified()) {
            _ if devices.is_empty() => Ok(()),
            (Some((folder, _)), _) => devices.iter().try_for_each(|device| {
                write(&folder, "devices.deny", format!("c {}:{} rwm", device.major, device.minor))
            }),
            (None, Some(folder)) => device_filter::attach(&folder, devices),
            (None, None) => {
                Err(io::Error::other("the node has neither the devices controller nor cgroup v2"))
            }
        }
    }

    /// Moves this process into it.
    pub fn join(&self) -> io::Result<()> {
        self.hierarchies
            .iter()
            .try_for_each(|hierarchy| write(&hierarchy.folder(&self.path), "cgroup.procs", 0))
    }

    /// Without the cached files that the kernel would drop first.
    pub fn memory_in_use(&self) -> Option<u64> {
        let (folder, unified) = self.with("memory")?;
        let (total, cached) = if unified {
            ("memory.current", "inactive_file ")
        } else {
            ("memory.usage_in_bytes", "total_inactive_file ")
        };
        let read = |file| fs::read_to_string(folder.join(file)).ok();
        let cached = read("memory.stat")?
            .lines()
            .find_map(|line| line.strip_prefix(cached)?.parse().ok())?;
        Some(read(total)?.trim().parse::<u64>().ok()?.saturating_sub(cached))
    }

    /// In version 1 this does not count the cgroups beneath it.
    pub fn ran_out_of_memory(&self) -> bool {
        let Some((folder, unified)) = self.with("memory") else { return false };
        let counts = fs::read_to_string(folder.join(if unified {
            "memory.events"
        } else {
            "memory.oom_control"
        }));
        counts
            .unwrap_or_default()
            .lines()
            .filter_map(|line| line.strip_prefix("oom_kill "))
            .any(|count| count != "0")
    }

    /// Returns when no process is left in it, however long that takes, and it is gone.
    pub async fn destroy(&self) {
        let mut pause = POLL;
        // The kernel removes only an empty cgroup, so this is also the proof that they are dead.
        while !self.try_remove() {
            if self.unified().is_none_or(|folder| write(&folder, "cgroup.kill", 1).is_err()) {
                let folders = self
                    .hierarchies
                    .iter()
                    .flat_map(|hierarchy| with_descendants(hierarchy.folder(&self.path)));
                for listed in folders
                    .filter_map(|folder| fs::read_to_string(folder.join("cgroup.procs")).ok())
                {
                    for pid in
                        listed.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 1)
                    {
                        kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
                    }
                }
            }
            sleep(pause).await;
            pause = (pause * 2).min(100 * POLL);
        }
    }

    /// False while a process is in it.
    fn try_remove(&self) -> bool {
        let mut busy = false;
        for hierarchy in &self.hierarchies {
            let stays = |folder: &PathBuf| {
                fs::remove_dir(folder)
                    .is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
            };
            let own = hierarchy.folder(&self.path);
            if stays(&own) {
                with_descendants(own).iter().rev().for_each(|folder| busy |= stays(folder));
            }
            // Those above it go with the last pod that uses them.
            hierarchy.steps_to(&self.path).iter().skip(1).try_for_each(fs::remove_dir).ok();
        }
        !busy
    }
}

/// Each comes after the one that holds it.
fn with_descendants(folder: PathBuf) -> Vec<PathBuf> {
    let inner = fs::read_dir(&folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let inner: Vec<_> = inner.flat_map(|entry| with_descendants(entry.path())).collect();
    [vec![folder], inner].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_process_is_straight_beneath_the_agent_in_each_hierarchy() {
        let mount = tempfile::tempdir().unwrap();
        let hierarchy = |controller: &str, own: &str| {
            let mount = mount.path().join(controller);
            fs::create_dir_all(mount.join(&own[1..])).unwrap();
            let (mount, controllers) = (mount.to_str().unwrap().into(), vec![controller.into()]);
            Hierarchy { mount, root: "/".into(), controllers, unified: false, own: own.into() }
        };
        let hierarchies =
            vec![hierarchy("cpu", "/"), hierarchy("memory", "/a/b"), hierarchy("freezer", "/")];
        let mut cgroup = Cgroup { hierarchies, path: "/a/b/pod".into() };
        assert!(cgroup.holds("1:cpu:/a/b/pod/container\n"));

        cgroup.keep_only_what_is_used(false, false);
        cgroup.create().unwrap();
        let exists = |path| mount.path().join(path).exists();
        assert_eq!(
            ["cpu/pod", "memory/a/b/pod", "cpu/a", "freezer/pod"].map(exists),
            [true, true, false, false]
        );
        let memberships =
            ["2:memory:/a/b/pod\n", "1:cpu:/pod\n", "1:cpu:/pod2\n", "1:cpu:/other/pod\n"];
        assert_eq!(memberships.map(|own| cgroup.holds(own)), [true, true, false, false]);
        assert!(cgroup.try_remove());
        assert_eq!(["cpu/pod", "memory/a/b/pod", "memory/a/b"].map(exists), [false, false, true]);
    }

    /// On a plain folder, since a machine whose controllers are of version 1 cannot have them in version 2.
    #[test]
    fn version_2_gets_its_own_files_and_units() {
        let mount = tempfile::tempdir().unwrap();
        let hierarchy = Hierarchy {
            mount: mount.path().to_str().unwrap().into(),
            root: "/".into(),
            controllers: ["cpu", "cpuset", "memory", "pids"].map(String::from).into(),
            unified: true,
            own: "/".into(),
        };
        let cgroup = Cgroup { hierarchies: vec![hierarchy], path: "/pod".into() };
        cgroup.create().unwrap();
        let pin = Pin { cpus: "4,5".into(), node: 1 };
        let limits = Limits {
            requested_millicores: 1_000,
            millicores: Some(1_500),
            memory_bytes: Some(1 << 30),
            pin: Some(&pin),
        };
        cgroup.limit(&limits).unwrap();
        let written =
            ["cpu.weight", "cpu.max", "memory.max", "cpuset.cpus", "cpuset.mems", "pids.max"]
                .map(|file| fs::read_to_string(mount.path().join("pod").join(file)).unwrap());
        assert_eq!(written, ["39", "150000 100000", "1073741824", "4,5", "1", "32768"]);

        for (events, expected) in
            [("oom 1\noom_kill 0\n", false), ("oom 1\noom_kill 2\noom_group_kill 0\n", true)]
        {
            fs::write(mount.path().join("pod/memory.events"), events).unwrap();
            assert_eq!(cgroup.ran_out_of_memory(), expected);
        }
    }
}
