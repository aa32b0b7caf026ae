//! What a node's operator decides. Each is a flag of `allot agent`, and a variable for a service's environment file.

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
    /// For `allot up`: run these users' host processes as the agent's own user, even if that is root
    #[arg(long, hide = true)]
    pub trust: Vec<String>,
    /// For `allot up`, whose agents share one container engine: where to record who may use private images
    #[arg(long, hide = true)]
    pub image_records: Option<PathBuf>,
    /// Let any container have these: host-path:PATH, host-path-read:PATH, host-network, host-ipc, capability:NAME,
    /// nfs:SERVER, any-user, unconfined
    #[arg(long, env = "ALLOT_ALLOW", value_name = "PRIVILEGES", value_delimiter = ',', value_parser = privilege, help_heading = "Workloads")]
    pub allow: Vec<String>,
    /// Lower UIDs and GIDs, but for the group 100, are the system's, and no workload runs under them
    #[arg(long, env = "ALLOT_LEAST_UID", value_name = "ID", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Workloads")]
    pub least_uid: u32,
    /// podman, docker, the path of either, or none [default: the first that is installed]
    #[arg(
        long,
        env = "ALLOT_CONTAINER_ENGINE",
        value_name = "PROGRAM",
        help_heading = "Workloads"
    )]
    pub container_engine: Option<PathBuf>,
    /// The engine's network that containers join, or none [default: the engine's own]
    #[arg(long, env = "ALLOT_CONTAINER_NETWORK", value_name = "NAME", help_heading = "Workloads")]
    pub container_network: Option<String>,
    /// Where the ports of service type NodePort are published [default: on every address]
    #[arg(long, env = "ALLOT_PUBLISH_ADDRESS", value_name = "IP", help_heading = "Workloads")]
    pub publish_address: Option<IpAddr>,
    /// How much of each run's output is kept
    #[arg(long, env = "ALLOT_OUTPUT_LIMIT", value_name = "SIZE", default_value = "64Mi", value_parser = at_least_a_mebibyte, help_heading = "Workloads")]
    pub output_limit: u64,
    /// How long a finished run's output and files are kept. Files also stay while their workload can run again
    #[arg(long, env = "ALLOT_KEEP_RESULTS_FOR", value_name = "DURATION", default_value = "30d", value_parser = retention, help_heading = "Workloads")]
    pub keep_results_for: Duration,
    /// The most of a pod's files that this node fetches from another. A pod that has more starts afresh
    #[arg(long, env = "ALLOT_MOVE_LIMIT", value_name = "SIZE", default_value = "64Gi", value_parser = at_least_a_mebibyte, help_heading = "Workloads")]
    pub move_limit: u64,
    /// Also write output here, on storage that the cluster's nodes share
    #[arg(long, env = "ALLOT_COPY_OUTPUT_TO", value_name = "DIR", value_parser = absolute, help_heading = "Workloads")]
    pub copy_output_to: Option<PathBuf>,

    /// Keep named volumes of this class in this folder. If other nodes share it, pods' files are kept there too
    #[arg(long, env = "ALLOT_STORAGE_CLASS", value_name = "NAME=DIR", value_delimiter = ',', value_parser = storage_class, help_heading = "Workloads")]
    pub storage_class: Vec<(String, PathBuf)>,

    /// Offer this many simulated GPUs instead of the machine's own
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(..=256), help_heading = "Hardware")]
    pub simulate_gpus: Option<u32>,
    /// Give no work to these, by UUID or by their index in nvidia-smi. With `all`, the driver is not loaded
    #[arg(
        long,
        env = "ALLOT_EXCLUDE_GPUS",
        value_name = "GPUS",
        value_delimiter = ',',
        conflicts_with = "simulate_gpus",
        help_heading = "Hardware"
    )]
    pub exclude_gpus: Vec<String>,
    /// Keep back this many cores for the system
    #[arg(long, env = "ALLOT_RESERVE_CPU", value_name = "CORES", default_value = "0", value_parser = millicores, help_heading = "Hardware")]
    pub reserve_cpu: u64,
    /// Keep back this much memory for the system
    #[arg(long, env = "ALLOT_RESERVE_MEMORY", value_name = "SIZE", default_value = "0", value_parser = units::parse_bytes, help_heading = "Hardware")]
    pub reserve_memory: u64,
    /// [default: single if all devices are MIG devices of one profile, and otherwise mixed]
    #[arg(long, env = "ALLOT_MIG_STRATEGY", value_name = "STRATEGY", help_heading = "Hardware")]
    pub mig_strategy: Option<MigStrategy>,
    /// Take a GPU out of service for these XIDs too
    #[arg(
        long,
        env = "ALLOT_FATAL_XIDS",
        value_name = "XIDS",
        value_delimiter = ',',
        help_heading = "Hardware"
    )]
    pub fatal_xids: Vec<u64>,
    /// Leave a GPU in service after these
    #[arg(
        long,
        env = "ALLOT_IGNORE_XIDS",
        value_name = "XIDS",
        value_delimiter = ',',
        help_heading = "Hardware"
    )]
    pub ignore_xids: Vec<u64>,
    /// How long moving a pod's GPU memory out or back may take, before the pod is requeued
    #[arg(long, env = "ALLOT_SWAP_TIMEOUT", value_name = "DURATION", default_value = "2m", value_parser = swap_timeout, help_heading = "Hardware")]
    pub swap_timeout: Duration,
    /// Offer this many of something that is only counted, such as licences
    #[arg(long, env = "ALLOT_RESOURCE", value_name = "NAME=COUNT", value_delimiter = ',', value_parser = resource, help_heading = "Hardware")]
    pub resource: Vec<(String, u64)>,

    /// Where other nodes reach this one, for gangs [default: the address from which it reaches the bus]
    #[arg(long, env = "ALLOT_ADDRESS", value_name = "IP", help_heading = "Networks")]
    pub address: Option<IpAddr>,
    /// Let containers reach these TCP ports of the cluster's nodes, or of a link-local address: PORT or IP:PORT
    #[arg(
        long,
        env = "ALLOT_OPEN_TO_PODS",
        value_name = "PORTS",
        value_delimiter = ',',
        help_heading = "Networks"
    )]
    pub open_to_pods: Vec<Opening>,
    /// Offer an interface, or its virtual functions if it has any, as an extended resource
    #[arg(long, env = "ALLOT_NIC", value_name = "RESOURCE=INTERFACE", value_delimiter = ',', value_parser = named, help_heading = "Networks")]
    pub nic: Vec<(String, String)>,
    /// The CNI configurations of the networks that pods may name
    #[arg(
        long,
        env = "ALLOT_NETWORKS_DIR",
        value_name = "DIR",
        default_value = "/etc/allot/networks",
        help_heading = "Networks"
    )]
    pub networks_dir: PathBuf,
    /// Where their plugins are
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
    /// As with no flags.
    pub fn usual() -> Result<Self, clap::Error> {
        Self::from_arg_matches(
            &Self::augment_args(clap::Command::new("agent")).try_get_matches_from(["agent"])?,
        )
    }

    /// Nothing is sent: the kernel is only asked which way it would take.
    pub fn find_address(&mut self, bus: &[String]) {
        let towards = |server: &String| {
            let server = server.parse::<async_nats::ServerAddr>().ok()?;
            let server = (server.host(), server.port()).to_socket_addrs().ok()?.next()?;
            let socket =
                UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
            socket.connect(server).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
        };
        self.address = self.address.or_else(|| bus.iter().find_map(towards));
    }

    /// Lets containers call models through a gateway that runs on one of the nodes.
    pub fn open_gateway_to_pods(&mut self, url: &str) {
        let addresses = url::Url::parse(url).ok().and_then(|url| url.socket_addrs(|| None).ok());
        self.open_to_pods.extend(addresses.into_iter().flatten().map(Opening::Address));
    }

    /// Whether this is an agent of `allot up`.
    pub fn is_personal(&self) -> bool {
        !self.trust.is_empty()
    }

    pub(crate) fn runs_host_processes(&self) -> bool {
        self.host_processes || self.is_personal()
    }

    /// Whether anyone's host processes run as the agent's own user.
    pub(crate) fn shares_user(&self) -> bool {
        self.is_personal() || (self.host_processes && !geteuid().is_root())
    }

    /// Whether anyone's host processes run under their own ids.
    pub(crate) fn confines_host_processes(&self) -> bool {
        self.runs_host_processes() && geteuid().is_root()
    }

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

fn privilege(text: &str) -> Result<String, Refusal> {
    let problem =
        "only the cluster's administrators allow that, by a policy or by `allot project allow`";
    Some(privileges::read(text)?)
        .filter(|own| own != privileges::PRIVILEGED)
        .ok_or_else(|| Refusal::invalid(problem))
}

fn storage_class(text: &str) -> Result<(String, PathBuf), Refusal> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    let pair = pair.and_then(|(name, folder)| Some((name.to_owned(), absolute(folder).ok()?)));
    pair.ok_or_else(|| Refusal::invalid("write it like shared=/mnt/shared"))
}

fn absolute(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

fn at_least_a_mebibyte(text: &str) -> Result<u64, Refusal> {
    Some(units::parse_bytes(text)?)
        .filter(|bytes| *bytes >= MIB as u64)
        .ok_or_else(|| Refusal::invalid("give at least 1Mi"))
}

fn retention(text: &str) -> Result<Duration, Refusal> {
    let time = Duration::from_millis(units::parse_duration(text)?.unsigned_abs());
    if time.as_secs() >= 1 { Ok(time) } else { Err(Refusal::invalid("give at least 1s")) }
}

fn swap_timeout(text: &str) -> Result<Duration, Refusal> {
    let time = Duration::from_millis(units::parse_duration(text)?.unsigned_abs());
    Some(time)
        .filter(|time| (1..=3600).contains(&time.as_secs()))
        .ok_or_else(|| Refusal::invalid("give from 1s to 1h"))
}

fn millicores(text: &str) -> Result<u64, Refusal> {
    units::from_decimal(
        text.parse().map_err(|_| Refusal::invalid("give a number, such as 2 or 0.5"))?,
        CORE,
    )
}

fn named(text: &str) -> Result<(String, String), Refusal> {
    let plain = |text: &str, marks: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    let pair =
        text.split_once('=').filter(|(name, value)| plain(name, "-_./") && plain(value, "-_."));
    let example = || {
        Refusal::invalid("write a name such as nvidia.com/sriov_resource, then =, then the value")
    };
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or_else(example)
}

fn resource(text: &str) -> Result<(String, u64), Refusal> {
    let (name, count) = named(text)?;
    if name == "nvidia.com/gpu" || name.starts_with(keys::MIG_PREFIX) {
        return Err(Refusal::invalid("the agent finds GPUs by itself; leave it out"));
    }
    Ok((
        name,
        units::parse_bytes(&count)
            .map_err(|_| Refusal::invalid("give a count after =, such as 4"))?,
    ))
}
