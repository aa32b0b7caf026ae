//! The settings that a node's operator chooses. Each is a flag of `allot agent`, and most are also
//! variables for a service's environment file. The comments on the fields are the text of `--help`.

use std::{
    net::{IpAddr, ToSocketAddrs, UdpSocket},
    path::PathBuf,
    time::Duration,
};

use allot_bus_schemas::{
    Refusal, keys,
    limits::MIB,
    privileges,
    units::{self, CORE},
};
use clap::{Args, FromArgMatches, ValueEnum};
use nix::unistd::geteuid;

use crate::pods::firewall::Opening;

#[derive(Args, Clone)]
pub struct Settings {
    /// Run workloads that have no image as processes of this machine, under their submitter's UID
    #[arg(long, env = "ALLOT_HOST_PROCESSES", help_heading = "Workloads")]
    pub host_processes: bool,

    /// For `allot up`: run these users' host processes as the agent's own user, even if that is
    /// root
    #[arg(long, hide = true)]
    pub trust: Vec<String>,

    /// For `allot up`, whose agents share one container engine: the folder that records who may use
    /// each private image
    #[arg(long, hide = true)]
    pub image_records: Option<PathBuf>,

    /// Let any container on this node have these privileges: host-path:PATH, host-path-read:PATH,
    /// host-network, host-ipc, capability:NAME, nfs:SERVER, any-user, unconfined
    #[arg(
        long,
        env = "ALLOT_ALLOW",
        value_name = "PRIVILEGES",
        value_delimiter = ',',
        value_parser = parse_privilege,
        help_heading = "Workloads"
    )]
    pub allow: Vec<String>,

    /// The lowest UID or GID that a workload may use on this node's files. Lower ids are reserved
    /// for the system, except for the group 100
    #[arg(
        long,
        env = "ALLOT_LEAST_UID",
        value_name = "ID",
        default_value_t = 1000,
        value_parser = clap::value_parser!(u32).range(1..),
        help_heading = "Workloads"
    )]
    pub least_uid: u32,

    /// The container engine: podman, docker, the path of either, or none [default: podman if it is
    /// installed, and otherwise docker]
    #[arg(
        long,
        env = "ALLOT_CONTAINER_ENGINE",
        value_name = "PROGRAM",
        help_heading = "Workloads"
    )]
    pub container_engine: Option<PathBuf>,

    /// The container engine's network that containers join, or none [default: the engine's default]
    #[arg(long, env = "ALLOT_CONTAINER_NETWORK", value_name = "NAME", help_heading = "Workloads")]
    pub container_network: Option<String>,

    /// The address on which ports of the service type NodePort are published [default: every
    /// address]
    #[arg(long, env = "ALLOT_PUBLISH_ADDRESS", value_name = "IP", help_heading = "Workloads")]
    pub publish_address: Option<IpAddr>,

    /// How much of each run's output to keep
    #[arg(
        long,
        env = "ALLOT_OUTPUT_LIMIT",
        value_name = "SIZE",
        default_value = "64Mi",
        value_parser = parse_size_limit,
        help_heading = "Workloads"
    )]
    pub output_limit: u64,

    /// How long to keep a finished run's output and files. Files are also kept for as long as their
    /// workload can run again
    #[arg(
        long,
        env = "ALLOT_KEEP_RESULTS_FOR",
        value_name = "DURATION",
        default_value = "30d",
        value_parser = parse_retention,
        help_heading = "Workloads"
    )]
    pub keep_results_for: Duration,

    /// How much of a pod's files to copy at most when the pod moves here from another node. A pod
    /// that has more starts without its files
    #[arg(
        long,
        env = "ALLOT_MOVE_LIMIT",
        value_name = "SIZE",
        default_value = "64Gi",
        value_parser = parse_size_limit,
        help_heading = "Workloads"
    )]
    pub move_limit: u64,

    /// Also write each run's output to this folder, on storage that the cluster's nodes share
    #[arg(
        long,
        env = "ALLOT_COPY_OUTPUT_TO",
        value_name = "DIR",
        value_parser = parse_absolute_path,
        help_heading = "Workloads"
    )]
    pub copy_output_to: Option<PathBuf>,

    /// Keep the named volumes of the storage class NAME in the folder DIR. If other nodes share
    /// that folder, pods' files are kept there too
    #[arg(
        long,
        env = "ALLOT_STORAGE_CLASS",
        value_name = "NAME=DIR",
        value_delimiter = ',',
        value_parser = parse_storage_class,
        help_heading = "Workloads"
    )]
    pub storage_class: Vec<(String, PathBuf)>,

    /// Offer this many simulated GPUs instead of the machine's own
    #[arg(
        long,
        value_name = "COUNT",
        value_parser = clap::value_parser!(u32).range(..=256),
        help_heading = "Hardware"
    )]
    pub simulate_gpus: Option<u32>,

    /// Give no work to these GPUs, each named by its UUID or by its index in nvidia-smi. With
    /// `all`, the agent does not load the driver
    #[arg(
        long,
        env = "ALLOT_EXCLUDE_GPUS",
        value_name = "GPUS",
        value_delimiter = ',',
        conflicts_with = "simulate_gpus",
        help_heading = "Hardware"
    )]
    pub exclude_gpus: Vec<String>,

    /// Reserve this many cores for the system
    #[arg(
        long,
        env = "ALLOT_RESERVE_CPU",
        value_name = "CORES",
        default_value = "0",
        value_parser = parse_millicores,
        help_heading = "Hardware"
    )]
    pub reserve_cpu: u64,

    /// Reserve this much memory for the system
    #[arg(
        long,
        env = "ALLOT_RESERVE_MEMORY",
        value_name = "SIZE",
        default_value = "0",
        value_parser = units::parse_bytes,
        help_heading = "Hardware"
    )]
    pub reserve_memory: u64,

    /// How MIG devices are offered: with single as plain GPUs, and with mixed only to pods that ask
    /// for their profile [default: single if all devices are MIG devices of one profile, and
    /// otherwise mixed]
    #[arg(long, env = "ALLOT_MIG_STRATEGY", value_name = "STRATEGY", help_heading = "Hardware")]
    pub mig_strategy: Option<MigStrategy>,

    /// Take a GPU out of service after these XID errors, in addition to the built-in list
    #[arg(
        long,
        env = "ALLOT_FATAL_XIDS",
        value_name = "XIDS",
        value_delimiter = ',',
        help_heading = "Hardware"
    )]
    pub fatal_xids: Vec<u64>,

    /// Leave a GPU in service after these XID errors, even if they are on the built-in list
    #[arg(
        long,
        env = "ALLOT_IGNORE_XIDS",
        value_name = "XIDS",
        value_delimiter = ',',
        help_heading = "Hardware"
    )]
    pub ignore_xids: Vec<u64>,

    /// Requeue a pod if swapping its GPU memory out or back takes longer than this
    #[arg(
        long,
        env = "ALLOT_SWAP_TIMEOUT",
        value_name = "DURATION",
        default_value = "2m",
        value_parser = parse_swap_timeout,
        help_heading = "Hardware"
    )]
    pub swap_timeout: Duration,

    /// Offer an extended resource that is only counted, such as licences
    #[arg(
        long,
        env = "ALLOT_RESOURCE",
        value_name = "NAME=COUNT",
        value_delimiter = ',',
        value_parser = parse_resource,
        help_heading = "Hardware"
    )]
    pub resource: Vec<(String, u64)>,

    /// The address at which other nodes reach this one, for distributed workloads [default: the
    /// address from which the agent reaches the bus]
    #[arg(long, env = "ALLOT_ADDRESS", value_name = "IP", help_heading = "Networks")]
    pub address: Option<IpAddr>,

    /// Let containers reach these TCP ports on the cluster's nodes, or on a link-local address.
    /// Write each as PORT or IP:PORT
    #[arg(
        long,
        env = "ALLOT_OPEN_TO_PODS",
        value_name = "PORTS",
        value_delimiter = ',',
        help_heading = "Networks"
    )]
    pub open_to_pods: Vec<Opening>,

    /// Offer a network interface as an extended resource. If it has virtual functions, those are
    /// offered instead
    #[arg(
        long,
        env = "ALLOT_NIC",
        value_name = "RESOURCE=INTERFACE",
        value_delimiter = ',',
        value_parser = parse_name_and_value,
        help_heading = "Networks"
    )]
    pub nic: Vec<(String, String)>,

    /// The folder with the CNI configurations of the additional networks that pods may join
    #[arg(
        long,
        env = "ALLOT_NETWORKS_DIR",
        value_name = "DIR",
        default_value = "/etc/allot/networks",
        help_heading = "Networks"
    )]
    pub networks_dir: PathBuf,

    /// The folders that hold the CNI plugins, separated by colons
    #[arg(
        long,
        env = "CNI_PATH",
        value_name = "DIRS",
        default_value = "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni",
        help_heading = "Networks"
    )]
    pub cni_path: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum MigStrategy {
    Single,
    Mixed,
}

impl Settings {
    /// Returns the settings of an agent that is given no flags. The environment still applies.
    pub fn without_flags() -> Result<Self, clap::Error> {
        let command = Self::augment_args(clap::Command::new("agent"));
        Self::from_arg_matches(&command.try_get_matches_from(["agent"])?)
    }

    /// Fills in the node's address, unless it is set, with the one from which it reaches the bus.
    pub fn find_address(&mut self, bus: &[String]) {
        if self.address.is_none() {
            self.address = bus.iter().find_map(|server| local_address_towards(server));
        }
    }

    /// Lets containers call models through a gateway that runs on one of the nodes.
    pub fn open_gateway_to_pods(&mut self, url: &str) {
        if let Ok(url) = url::Url::parse(url)
            && let Ok(addresses) = url.socket_addrs(|| None)
        {
            self.open_to_pods.extend(addresses.into_iter().map(Opening::Address));
        }
    }

    /// Whether this agent was started by `allot up`.
    pub fn is_personal(&self) -> bool {
        !self.trust.is_empty()
    }

    pub(crate) fn runs_host_processes(&self) -> bool {
        self.host_processes || self.is_personal()
    }

    /// Whether some users' host processes run as the agent's own user.
    pub(crate) fn shares_user(&self) -> bool {
        self.is_personal() || (self.host_processes && !geteuid().is_root())
    }

    /// Whether some users' host processes run under those users' own ids.
    pub(crate) fn confines_host_processes(&self) -> bool {
        self.runs_host_processes() && geteuid().is_root()
    }

    /// Whether only the trusted users may run anything here, because others cannot be confined.
    pub(crate) fn refuses_untrusted(&self) -> bool {
        self.is_personal() && !geteuid().is_root()
    }

    pub(crate) fn trusts(&self, user: &str) -> bool {
        self.trust.iter().any(|trusted| trusted == user)
    }

    pub(crate) fn switches_user_for(&self, user: &str) -> bool {
        geteuid().is_root() && !self.trusts(user)
    }
}

/// Asks the kernel which source address it would use to reach a server. Connecting a UDP socket
/// sends nothing.
fn local_address_towards(server: &str) -> Option<IpAddr> {
    let server = server.parse::<async_nats::ServerAddr>().ok()?;
    let server = (server.host(), server.port()).to_socket_addrs().ok()?.next()?;
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(server).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Whether the text is not empty, and has only ASCII letters, digits and the given punctuation.
fn is_name(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn parse_privilege(text: &str) -> Result<String, Refusal> {
    let privilege = privileges::read(text)?;
    if privilege == privileges::PRIVILEGED {
        return Err(Refusal::invalid(
            "only the cluster's administrators allow that, by a policy or by `allot project allow`",
        ));
    }
    Ok(privilege)
}

fn parse_storage_class(text: &str) -> Result<(String, PathBuf), Refusal> {
    if let Some((name, folder)) = text.split_once('=')
        && is_name(name, "-_.")
        && let Ok(folder) = parse_absolute_path(folder)
    {
        return Ok((name.to_owned(), folder));
    }
    Err(Refusal::invalid("write it like shared=/mnt/shared"))
}

fn parse_absolute_path(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

fn parse_size_limit(text: &str) -> Result<u64, Refusal> {
    let bytes = units::parse_bytes(text)?;
    if bytes < MIB as u64 {
        return Err(Refusal::invalid("give at least 1Mi"));
    }
    Ok(bytes)
}

fn parse_duration(text: &str) -> Result<Duration, Refusal> {
    Ok(Duration::from_millis(units::parse_duration(text)?.unsigned_abs()))
}

fn parse_retention(text: &str) -> Result<Duration, Refusal> {
    let retention = parse_duration(text)?;
    if retention.as_secs() < 1 {
        return Err(Refusal::invalid("give at least 1s"));
    }
    Ok(retention)
}

fn parse_swap_timeout(text: &str) -> Result<Duration, Refusal> {
    let timeout = parse_duration(text)?;
    if !(1..=3600).contains(&timeout.as_secs()) {
        return Err(Refusal::invalid("give from 1s to 1h"));
    }
    Ok(timeout)
}

fn parse_millicores(text: &str) -> Result<u64, Refusal> {
    let cores = text.parse().map_err(|_| Refusal::invalid("give a number, such as 2 or 0.5"))?;
    units::from_decimal(cores, CORE)
}

fn parse_name_and_value(text: &str) -> Result<(String, String), Refusal> {
    match text.split_once('=') {
        Some((name, value)) if is_name(name, "-_./") && is_name(value, "-_.") => {
            Ok((name.to_owned(), value.to_owned()))
        }
        _ => Err(Refusal::invalid(
            "write a name such as nvidia.com/sriov_resource, then =, then the value",
        )),
    }
}

fn parse_resource(text: &str) -> Result<(String, u64), Refusal> {
    let (name, count) = parse_name_and_value(text)?;
    if name == "nvidia.com/gpu" || name.starts_with(keys::MIG_PREFIX) {
        return Err(Refusal::invalid("the agent finds GPUs by itself; leave it out"));
    }
    let count = units::parse_bytes(&count)
        .map_err(|_| Refusal::invalid("give a count after =, such as 4"))?;
    Ok((name, count))
}
