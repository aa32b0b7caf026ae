//! The long-running subcommands. `allot up` starts the same ones that production does.

use std::{
    ffi::OsString,
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::process::CommandExt,
    path::PathBuf,
    process,
};

use allot_bus::service::read_config;
use allot_client::{Config, ConfigFile, http::is_on_this_machine};
use allot_gateway::Certificate;
use allot_node_agent::{Runtime, Simulated};
use allot_projections::checked_db::inspection;
use anyhow::Context;
use clap::Subcommand;
use ipnet::IpNet;
use nix::{
    sys::{prctl, resource, signal::Signal},
    unistd,
};
use tokio::task::JoinSet;
use url::Url;

use crate::{agent::Agent, signals::stop_signal, traces::Traces};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Service {
    /// Run a control service: one of them writes the log, and the others stand by
    Control {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Different for each control service
        #[arg(long)]
        name: String,
        /// Where it remembers the log's newest head, to notice lost commits [default: NAME.state, beside the configuration]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// A projections service's snapshots, to start faster from
        #[arg(long, value_name = "DIR")]
        snapshots: Option<PathBuf>,
        /// On first leading, make the user `admin` a system administrator again, with the configuration's key
        #[arg(long)]
        restore_admin: bool,
    },
    /// Run a projections service, which answers queries and feeds the agents
    Projections {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[arg(long)]
        name: String,
        /// For its snapshots and its audit index, which can be rebuilt, its usage history, and the log's newest head
        #[arg(long)]
        dir: PathBuf,
    },
    /// Run a gateway, at which people and nodes sign in
    Gateway {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        #[arg(long)]
        name: String,
        #[arg(long, value_name = "ADDRESS")]
        listen: SocketAddr,
        /// Let other gateways of this user listen there too
        #[arg(long)]
        share_port: bool,
        /// Serve HTTPS with this chain, in PEM. It is read again when it changes
        #[arg(long, value_name = "FILE", requires = "key")]
        certificate: Option<PathBuf>,
        /// The certificate's key, in PEM
        #[arg(long, value_name = "FILE", requires = "certificate")]
        key: Option<PathBuf>,
        /// A NATS server's WebSocket, to which those who have signed in with `allot login` are passed on
        #[arg(long, value_name = "URL", value_parser = websocket)]
        bus_websocket: Vec<Url>,
        /// A reverse proxy in front of it, whose X-Forwarded-For gives the client's address
        #[arg(long, value_name = "IP[/BITS]", value_parser = network)]
        trusted_proxy: Vec<IpNet>,
        /// A TCP load balancer in front of it, which gives the client's address by the PROXY protocol
        #[arg(long, value_name = "IP[/BITS]", value_parser = network)]
        load_balancer: Vec<IpNet>,
        /// Further connections are closed at once. One client may have a quarter of these
        #[arg(long, value_name = "COUNT", default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(4..=1_000_000))]
        max_connections: u32,
        /// Workloads get host names beneath this, which must all lead here [default: localhost on loopback, else none]
        #[arg(long, value_name = "DOMAIN", value_parser = domain)]
        workload_domain: Option<String>,
    },
    /// Run a node's agent. Workloads go on when it stops
    Agent(Agent),
    /// Many agents in one process, which start nothing
    #[command(hide = true)]
    HollowAgents {
        /// A JSON list of agents' configurations
        #[arg(long)]
        configs: PathBuf,
        #[arg(long)]
        gpus: u32,
    },
    /// Say by the exit status whether a projections service's store is damaged
    #[command(hide = true, name = inspection::SUBCOMMAND)]
    InspectStore { folder: PathBuf },
    /// Become a program that is killed when its parent ends
    #[command(hide = true)]
    Tether {
        parent: i32,
        #[arg(last = true, required = true)]
        words: Vec<OsString>,
    },
}

impl Service {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Tether { parent, words } => tether(parent, &words),
            Self::InspectStore { folder } => {
                // It holds the store's lock, which the next service will need.
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                inspection::inspect_in_this_process(&folder)
            }
            Self::Control { config, name, dir, snapshots, restore_admin } => {
                let folder = dir.unwrap_or_else(|| config.with_file_name(format!("{name}.state")));
                let options = allot_commands::Options {
                    config: read_config(&config)?,
                    name,
                    folder,
                    snapshots,
                    restore_admin,
                };
                serve("control", 2, async { allot_commands::run(options, stop_signal()?).await })
            }
            Self::Projections { config, name, dir } => {
                let options =
                    allot_projections::Options { config: read_config(&config)?, name, folder: dir };
                let threads =
                    std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
                serve("projections", threads, async {
                    allot_projections::run(options, stop_signal()?).await
                })
            }
            Self::Gateway {
                config,
                name,
                listen,
                share_port,
                certificate,
                key,
                bus_websocket,
                trusted_proxy,
                load_balancer,
                max_connections,
                workload_domain,
            } => {
                let options = allot_gateway::Options {
                    config: ConfigFile::load(&config)?,
                    name,
                    listen: allot_gateway::ListenOptions {
                        address: listen,
                        shares_port: share_port,
                        certificate: certificate
                            .zip(key)
                            .map(|(chain, key)| Certificate { chain, key }),
                        max_connections: max_connections as usize,
                        trusted_proxies: trusted_proxy,
                        load_balancers: load_balancer,
                    },
                    bus_websockets: bus_websocket,
                    workload_domain,
                };
                allow_many_files()?;
                serve("gateway", 0, until_stopped(allot_gateway::run(options)))
            }
            Self::Agent(agent) => {
                agent.hide_token().and_then(|()| serve("agent", 0, until_stopped(agent.run())))
            }
            Self::HollowAgents { configs, gpus } => serve(
                "agent",
                0,
                until_stopped(hollow_agents(serde_json::from_slice(&fs::read(configs)?)?, gpus)),
            ),
        }
    }
}

/// An address stands for the network that has only that address.
pub fn network(text: &str) -> Result<IpNet, &'static str> {
    let address = text.parse::<IpAddr>().map(IpNet::from);
    address.or_else(|_| text.parse()).map_err(|_| "write it like 192.0.2.7 or 192.0.2.0/24")
}

pub fn websocket(text: &str) -> Result<Url, &'static str> {
    let is_safe = |url: &Url| {
        url.scheme() == "wss" || (url.scheme() == "ws" && is_on_this_machine(url.as_str()))
    };
    Url::parse(text).ok().filter(is_safe).ok_or("give wss://HOST:PORT, or ws:// on loopback")
}

pub fn domain(text: &str) -> Result<String, &'static str> {
    match url::Host::parse(text.trim_start_matches("*.")) {
        Ok(url::Host::Domain(domain)) if crate::deployment::is_host_name(&domain) => Ok(domain),
        _ => Err("give a domain, such as allot-apps.example.com"),
    }
}

/// Each connection is one.
fn allow_many_files() -> anyhow::Result<()> {
    let (_, most) = resource::getrlimit(resource::Resource::RLIMIT_NOFILE)?;
    Ok(resource::setrlimit(resource::Resource::RLIMIT_NOFILE, most, most)?)
}

async fn hollow_agents(configs: Vec<Config>, gpus: u32) -> anyhow::Result<()> {
    /// Keeps the agents from all asking the gateway for credentials at once.
    const STAGGER: std::time::Duration = std::time::Duration::from_millis(1);

    allow_many_files()?;
    let mut agents = JoinSet::new();
    for config in configs {
        let inventory =
            Simulated { gpus, ..Simulated::default() }.hollow_inventory(&config.login()?);
        agents.spawn(allot_node_agent::run(config.into(), Runtime::Hollow(inventory.into())));
        tokio::time::sleep(STAGGER).await;
    }
    // One node that was deleted must not take the others down.
    while let Some(ended) = agents.join_next().await {
        ended?.unwrap_or_else(|error| tracing::error!("a hollow agent has ended: {error:#}"));
    }
    Ok(())
}

/// With no worker threads, everything runs on this one.
fn serve(
    name: &str,
    workers: usize,
    service: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let _traces = Traces::start(&format!("allot-{name}"), true);
    // A service that has lost one of its tasks would answer from a state that no longer moves. It is better restarted.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(101);
    }));
    limit_arenas(workers);
    let runtime = match workers {
        0 => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        workers => tokio::runtime::Builder::new_multi_thread()
            .worker_threads(workers)
            .enable_all()
            .build()?,
    };
    let outcome = runtime.block_on(service);
    runtime.shutdown_background();
    outcome
}

/// Tasks move between threads, and glibc would give each thread an arena that stays as large as it has ever been.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code, reason = "no safe call tunes the allocator")]
fn limit_arenas(workers: usize) {
    // SAFETY: it takes two numbers, and may be called at any time.
    unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, workers.max(2) as i32) };
}

#[cfg(not(target_env = "gnu"))]
fn limit_arenas(_: usize) {}

async fn until_stopped(service: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    tokio::select! {
        ended = service => ended,
        () = stop => Ok(()),
    }
}

fn tether(parent: i32, words: &[OsString]) -> anyhow::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    anyhow::ensure!(unistd::getppid().as_raw() == parent, "the parent has already ended");
    let (program, arguments) = words.split_first().context("there is no program")?;
    Err(process::Command::new(program).args(arguments).exec())
        .with_context(|| format!("cannot run {}", program.display()))
}
