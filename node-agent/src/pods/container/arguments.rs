//! The command line that creates a pod's container.
//!
//! A submitter's text is only ever the value in `--option=value`, or comes after `--`, so the
//! engine can never take it for an option.

use std::{fmt::Display, path::Path};

use allot_bus_schemas::{
    SeccompProfile, WorkloadSpec,
    units::{self, CORE},
};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use procfs::{Current, Meminfo};

use super::{
    Image, Mounts,
    kept::{DEFAULT_WORKING_DIR, HOME},
};
use crate::{
    cgroups::MAX_TASKS,
    machine::engine::Engine,
    pods::{
        gang::Peers,
        launch::Launch,
        shim::Pod,
        starter::{self, VariablePipe},
    },
};

/// The size of `/dev/shm` unless the spec asks for a large one. It is the engines' own default.
const DEFAULT_SHM_BYTES: u64 = 64 << 20;

/// Docker grants these capabilities by default, and podman does not.
const DROPPED_CAPABILITIES: [&str; 3] = ["AUDIT_WRITE", "MKNOD", "NET_RAW"];

/// The limit for a DNS label.
const MAX_HOSTNAME_BYTES: usize = 63;

struct Arguments(Vec<String>);

impl Arguments {
    fn flag(&mut self, name: &str) {
        self.0.push(format!("--{name}"));
    }

    fn option(&mut self, name: &str, value: impl Display) {
        self.0.push(format!("--{name}={value}"));
    }
}

/// Returns the engine's arguments. `pipe` will carry the pod's variables to the starter, the small
/// program that runs first in the container and then executes the pod's command.
pub(super) fn create(
    pod: &Pod,
    engine: &Engine,
    image: &Image,
    mounts: &Mounts,
    starter_folder: &Path,
    pipe: &VariablePipe,
) -> anyhow::Result<Vec<String>> {
    let launch = &pod.launch;
    let spec = launch.spec();
    let mut arguments = Arguments(vec!["create".to_owned()]);
    arguments.flag("init");
    arguments.option("log-driver", "none");
    arguments.flag("no-healthcheck");
    arguments.option("name", launch.name());
    let label = format!("allot.pod={}/{}", launch.assignment.project, launch.pod_name());
    arguments.option("label", label);
    if !engine.docker {
        arguments.option("http-proxy", false);
        arguments.option("systemd", false);
        arguments.option("cgroups", "no-conmon");
    }
    add_resources(&mut arguments, launch, engine)?;
    add_ulimits(&mut arguments, launch)?;
    add_security(&mut arguments, launch, engine);
    add_network(&mut arguments, pod, engine);
    add_mounts(&mut arguments, &spec, engine, mounts, starter_folder);

    if mounts.kept.sets_home {
        arguments.option("env", format!("HOME={HOME}"));
    }
    for (name, value) in launch.environment() {
        arguments.option("env", format!("{name}={value}"));
    }
    // CUDA's images ask NVIDIA's runtime hook for every GPU.
    arguments.option("env", "NVIDIA_VISIBLE_DEVICES=void");
    if spec.stdin() || spec.tty() {
        arguments.flag("interactive");
    }
    if spec.tty() {
        arguments.flag("tty");
    }

    // The starter changes to the working directory itself, with the rights of the pod's user.
    arguments.option("workdir", "/");
    arguments.option("entrypoint", starter::path(pod, "starter"));
    let working_dir = mounts.kept.working_dir.as_str();
    let mode = if working_dir == DEFAULT_WORKING_DIR { "start-with-links" } else { "start" };
    let mut all = arguments.0;
    all.extend(["--", image.id()?, mode, &pipe.path_in_container(), working_dir].map(String::from));
    all.extend(starter::wrap_mpi_worker(pod, command_line(spec, image)));
    Ok(all)
}

/// Returns what the container runs. The image fills the spec's gaps, as it would for the engine.
fn command_line(spec: WorkloadSpec, image: &Image) -> Vec<String> {
    if !spec.command.is_empty() {
        return [spec.command, spec.args].concat();
    }
    let args = if spec.args.is_empty() { image.default_args() } else { spec.args };
    [image.entrypoint(), args].concat()
}

fn add_mounts(
    arguments: &mut Arguments,
    spec: &WorkloadSpec,
    engine: &Engine,
    mounts: &Mounts,
    starter_folder: &Path,
) {
    for (mount, source) in spec.mounts().iter().zip(&mounts.sources) {
        let read_only = if mount.is_writable { "" } else { ",readonly" };
        let bind =
            format!("type=bind,source={},target={}{read_only}", source.display(), mount.path);
        arguments.option("mount", bind);
    }
    for (folder, path) in &mounts.kept.mounts {
        arguments.option("volume", format!("{}:{path}:Z", folder.display()));
    }
    // The engine would create the mount points of an image's volumes as root, and one of them could
    // be inside shared storage.
    if !engine.docker && spec.has_shared_storage() {
        arguments.option("image-volume", "ignore");
    }
    let starter = format!("{}:{}:ro,Z", starter_folder.display(), starter::IN_CONTAINER);
    arguments.option("volume", starter);
    let host_file = starter_folder.join("hostfile");
    if host_file.exists() {
        arguments.option("volume", format!("{}:/etc/mpi/hostfile:ro", host_file.display()));
    }
}

fn add_resources(
    arguments: &mut Arguments,
    launch: &Launch,
    engine: &Engine,
) -> anyhow::Result<()> {
    let limits = launch.limits();
    for device in &launch.devices {
        arguments.option("device", device);
    }
    if let Some(cgroup) = &launch.cgroup {
        arguments.option("cgroup-parent", &cgroup.path);
    }
    // Without root, an engine refuses limits for which its user has no controller.
    if engine.docker || engine.takes_cgroup {
        arguments.option("pids-limit", MAX_TASKS);
        arguments.option("cpu-shares", limits.cpu_shares());
    }
    if let Some(millicores) = limits.millicores {
        // Docker refuses more cores than the machine has.
        let machine_millicores = std::thread::available_parallelism()?.get() as u64 * CORE;
        arguments.option("cpus", units::to_decimal(millicores.min(machine_millicores), CORE));
    }
    // An engine without privileges cannot go below its own score, which it inherits from the shim
    // (this process, which supervises the pod).
    let min_oom_score_adj = procfs::process::Process::myself()?.oom_score_adj()?;
    arguments.option("oom-score-adj", launch.oom_score_adj.max(min_oom_score_adj.into()));
    if let Some(bytes) = limits.memory_bytes {
        arguments.option("memory", bytes);
        // This is the limit on memory and swap together, so the pod gets no swap.
        arguments.option("memory-swap", bytes);
    }
    if let Some(pin) = limits.pin {
        arguments.option("cpuset-cpus", &pin.cpus);
        arguments.option("cpuset-mems", pin.node);
    }
    if !launch.security().host_ipc() {
        let wants_large = launch.spec().compute.is_some_and(|compute| compute.large_shm_request());
        let shm_bytes = match limits.memory_bytes {
            _ if !wants_large => DEFAULT_SHM_BYTES,
            Some(bytes) => bytes,
            None => Meminfo::current()?.mem_total,
        };
        arguments.option("shm-size", shm_bytes);
    }
    Ok(())
}

/// Gives the container the shim's own hard limits. The engines' defaults are beyond what an agent
/// without `CAP_SYS_RESOURCE` can give.
fn add_ulimits(arguments: &mut Arguments, launch: &Launch) -> anyhow::Result<()> {
    let hard_limit = |resource| getrlimit(resource).map(|(_soft, hard)| hard);
    let mut add = |name: &str, limit| {
        let limit = if limit == RLIM_INFINITY { "-1".to_owned() } else { format!("{limit}") };
        arguments.option("ulimit", format!("{name}={limit}:{limit}"));
    };
    add("nofile", hard_limit(Resource::RLIMIT_NOFILE)?);
    // Podman lowers its own limit on processes to the number of process ids that there are.
    let pid_max = procfs::sys::kernel::pid_max()?.unsigned_abs();
    add("nproc", hard_limit(Resource::RLIMIT_NPROC)?.min(pid_max.into()));
    if launch.locks_memory() {
        add("memlock", hard_limit(Resource::RLIMIT_MEMLOCK)?);
    }
    Ok(())
}

fn add_security(arguments: &mut Arguments, launch: &Launch, engine: &Engine) {
    let user = launch.user();
    // Given a GID, the engines add none of the groups that the image has for the UID.
    match (user.uid, user.gid) {
        (Some(uid), Some(gid)) => arguments.option("user", format!("{uid}:{gid}")),
        (Some(uid), None) => arguments.option("user", uid),
        (None, _) => {}
    }
    for group in user.groups {
        arguments.option("group-add", group);
    }

    let security = launch.security();
    if security.privileged() {
        arguments.flag("privileged");
    } else {
        for capability in DROPPED_CAPABILITIES {
            if !security.capabilities.iter().any(|requested| requested == capability) {
                arguments.option("cap-drop", capability);
            }
        }
        for capability in &security.capabilities {
            arguments.option("cap-add", capability);
        }
        if !security.allow_privilege_escalation() {
            arguments.option("security-opt", "no-new-privileges");
        }
    }
    if security.seccomp_profile_type() == SeccompProfile::Unconfined {
        arguments.option("security-opt", "seccomp=unconfined");
    }
    if security.host_ipc() {
        arguments.option("ipc", "host");
    }
    if security.read_only_root_filesystem() {
        arguments.flag("read-only");
        // Podman provides a writable `/tmp` by itself.
        let mounts_tmp = launch.spec().mounts().iter().any(|mount| mount.path == "/tmp");
        if engine.docker && !mounts_tmp {
            arguments.option("tmpfs", "/tmp:exec");
        }
    }
}

fn add_network(arguments: &mut Arguments, pod: &Pod, engine: &Engine) {
    let launch = &pod.launch;
    if let Some(peers) = Peers::of(launch) {
        for (name, address) in peers.host_entries() {
            arguments.option("add-host", format!("{name}:{address}"));
        }
    }
    let network = if launch.is_on_node_network() { "host" } else { &engine.network };
    if !network.is_empty() {
        arguments.option("network", network);
    }
    if network != "host" {
        // A long name is cut at the front, because its end has the pod's number.
        let name = launch.pod_name();
        let end = &name[name.len().saturating_sub(MAX_HOSTNAME_BYTES)..];
        arguments.option("hostname", end.trim_start_matches('-'));
    }
    for port in launch.spec().ports {
        let address = if port.is_public() { &launch.publish_address } else { "127.0.0.1" };
        let on_node = match (address, pod.ports.external(&port)) {
            ("", None) => String::new(),
            ("", Some(external)) => format!("{external}:"),
            (address, None) => format!("{address}::"),
            (address, Some(external)) => format!("{address}:{external}:"),
        };
        arguments.option("publish", format!("{on_node}{}/tcp", port.container));
    }
}
