//! The command line that creates a pod's container.
//!
//! A submitter's text is only ever the value in `--option=value`, or comes after `--`.

use std::path::{Path, PathBuf};

use allot_bus_schemas::{
    SeccompProfile,
    units::{self, CORE},
};
use anyhow::Context;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use procfs::{Current, Meminfo};
use serde_json::Value;

use super::{
    kept::{DEFAULT_WORKING_DIR, HOME, Kept},
    program,
};
use crate::{
    cgroups::MAX_TASKS,
    machine::engine::Engine,
    pods::{
        gang::Peers,
        launch::Launch,
        shim::Pod,
        starter::{self, Feed},
    },
};

const SHARED_BYTES: u64 = 64 << 20;

/// Docker grants these unasked, and podman does not.
const DROPPED: [&str; 3] = ["AUDIT_WRITE", "MKNOD", "NET_RAW"];

struct Arguments(Vec<String>);

impl Arguments {
    fn flag(&mut self, name: &str, wanted: bool) {
        self.0.extend(wanted.then(|| format!("--{name}")));
    }

    fn each(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        self.0.extend(values.into_iter().map(|value| format!("--{name}={}", value.to_string())));
    }
}

/// `sources` has a mount point for each of its mounts, and `start` is the starter's folder.
pub fn create(
    pod: &Pod,
    engine: &Engine,
    image: &Value,
    kept: &Kept,
    sources: &[PathBuf],
    start: &Path,
    feed: &Feed,
) -> anyhow::Result<Vec<String>> {
    let (launch, spec) = (&pod.launch, pod.launch.spec());
    let mut arguments = Arguments(
        ["create", "--init", "--log-driver=none", "--no-healthcheck"].map(String::from).into(),
    );
    arguments.each("name", [launch.name()]);
    arguments
        .each("label", [format!("allot.pod={}/{}", launch.assignment.project, launch.pod_name())]);
    if !engine.docker {
        arguments.0.extend(
            ["--http-proxy=false", "--systemd=false", "--cgroups=no-conmon"].map(String::from),
        );
    }
    add_resources(&mut arguments, launch, engine)?;
    add_security(&mut arguments, launch, engine);
    add_network(&mut arguments, pod, engine);

    for (mount, source) in spec.mounts().iter().zip(sources) {
        let read_only = if mount.is_writable { "" } else { ",readonly" };
        arguments.each(
            "mount",
            [format!("type=bind,source={},target={}{read_only}", source.display(), mount.path)],
        );
    }
    arguments.each(
        "volume",
        kept.mounts.iter().map(|(folder, path)| format!("{}:{path}:Z", folder.display())),
    );
    if kept.sets_home {
        arguments.each("env", [format!("HOME={HOME}")]);
    }
    arguments.each("env", launch.environment().map(|(name, value)| format!("{name}={value}")));
    // CUDA's images ask NVIDIA's runtime hook for every GPU.
    arguments.each("env", ["NVIDIA_VISIBLE_DEVICES=void"]);

    // The engine would make their mount points as root, and one could be inside shared storage.
    arguments
        .each("image-volume", (!engine.docker && spec.has_shared_storage()).then_some("ignore"));

    arguments.each("volume", [format!("{}:{}:ro,Z", start.display(), starter::IN_CONTAINER)]);
    let host_file = start.join("hostfile");
    arguments.each(
        "volume",
        host_file.exists().then(|| format!("{}:/etc/mpi/hostfile:ro", host_file.display())),
    );
    arguments.flag("interactive", spec.stdin() || spec.tty());
    arguments.flag("tty", spec.tty());
    let id = image["Id"].as_str().context("the image has no id")?;
    arguments.0.extend(["--workdir=/", "--entrypoint=/.allot/starter", "--", id].map(String::from));
    let mode = if kept.working_dir == DEFAULT_WORKING_DIR { "start-with-links" } else { "start" };
    arguments.0.extend(feed.words(mode).into_iter().chain([kept.working_dir.clone()]));
    arguments.0.extend(starter::around(pod, program::words(spec, image)));
    Ok(arguments.0)
}

fn add_resources(
    arguments: &mut Arguments,
    launch: &Launch,
    engine: &Engine,
) -> anyhow::Result<()> {
    let limits = launch.limits();
    arguments.each("device", &launch.devices);
    arguments.each("cgroup-parent", launch.cgroup.iter().map(|cgroup| &cgroup.path));
    // Without root, an engine refuses those for which its user has no controller.
    if engine.docker || engine.takes_cgroup {
        arguments.each("pids-limit", [MAX_TASKS]);
        arguments.each("cpu-shares", [limits.cpu_shares()]);
    }
    // Docker refuses more cores than the machine has.
    let cores = std::thread::available_parallelism()?.get() as u64 * CORE;
    arguments.each(
        "cpus",
        limits.millicores.map(|millicores| units::to_decimal(millicores.min(cores), CORE)),
    );
    // An engine without privileges cannot go below its own.
    let lowest = procfs::process::Process::myself()?.oom_score_adj()?;
    arguments.each("oom-score-adj", [launch.oom_score_adj.max(lowest.into())]);
    arguments.each("memory", limits.memory_bytes);
    arguments.each("memory-swap", limits.memory_bytes);
    arguments.each("cpuset-cpus", limits.pin.map(|pin| &pin.cpus));
    arguments.each("cpuset-mems", limits.pin.map(|pin| pin.node));
    let large = launch.spec().compute.is_some_and(|compute| compute.large_shm_request());
    let shared_bytes = if large {
        limits.memory_bytes.unwrap_or(Meminfo::current()?.mem_total)
    } else {
        SHARED_BYTES
    };
    arguments.each("shm-size", (!launch.security().host_ipc()).then_some(shared_bytes));
    // The engines' own defaults are beyond what an agent without CAP_SYS_RESOURCE can give. Podman also lowers its own
    // limit on processes to the number of ids that there are.
    let hard = |resource| getrlimit(resource).map(|(_, most)| most);
    let processes =
        hard(Resource::RLIMIT_NPROC)?.min(procfs::sys::kernel::pid_max()?.unsigned_abs().into());
    let locked = launch.locks_memory().then_some(("memlock", hard(Resource::RLIMIT_MEMLOCK)?));
    for (name, most) in
        [("nofile", hard(Resource::RLIMIT_NOFILE)?), ("nproc", processes)].into_iter().chain(locked)
    {
        let most = if most == RLIM_INFINITY { "-1".to_owned() } else { most.to_string() };
        arguments.each("ulimit", [format!("{name}={most}:{most}")]);
    }
    Ok(())
}

fn add_security(arguments: &mut Arguments, launch: &Launch, engine: &Engine) {
    let (security, user) = (launch.security(), launch.user());
    // Given a GID, the engines add none of the groups that the image has for the UID.
    arguments.each(
        "user",
        user.uid.map(|uid| user.gid.map_or(uid.to_string(), |gid| format!("{uid}:{gid}"))),
    );
    arguments.each("group-add", user.groups);
    arguments.flag("privileged", security.privileged());
    if !security.privileged() {
        arguments.each(
            "cap-drop",
            DROPPED.into_iter().filter(|name| !security.capabilities.iter().any(|own| own == name)),
        );
        arguments.each("cap-add", &security.capabilities);
        arguments.each(
            "security-opt",
            (!security.allow_privilege_escalation()).then_some("no-new-privileges"),
        );
    }
    arguments.each(
        "security-opt",
        (security.seccomp_profile_type() == SeccompProfile::Unconfined)
            .then_some("seccomp=unconfined"),
    );
    arguments.each("ipc", security.host_ipc().then_some("host"));
    arguments.flag("read-only", security.read_only_root_filesystem());
    // As podman does by itself.
    let has_tmp = launch.spec().mounts().iter().any(|mount| mount.path == "/tmp");
    arguments.each(
        "tmpfs",
        (security.read_only_root_filesystem() && engine.docker && !has_tmp).then_some("/tmp:exec"),
    );
}

fn add_network(arguments: &mut Arguments, pod: &Pod, engine: &Engine) {
    let launch = &pod.launch;
    let network = if launch.is_on_node_network() { "host" } else { &engine.network };
    let peers = Peers::of(launch);
    arguments.each(
        "add-host",
        peers.iter().flat_map(Peers::names).map(|(name, address)| format!("{name}:{address}")),
    );
    arguments.each("network", Some(network).filter(|name| !name.is_empty()));
    let name = launch.pod_name();
    arguments.each(
        "hostname",
        (network != "host").then(|| name[name.len().saturating_sub(63)..].trim_start_matches('-')),
    );
    for port in launch.spec().ports {
        let address = if port.is_public() { &launch.publish_address } else { "127.0.0.1" };
        let external = pod.ports.external(&port).map(|port| port.to_string()).unwrap_or_default();
        let before: String = match (address, external.as_str()) {
            ("", "") => String::new(),
            ("", external) => format!("{external}:"),
            (address, external) => format!("{address}:{external}:"),
        };
        arguments.each("publish", [format!("{before}{}/tcp", port.container)]);
    }
}
