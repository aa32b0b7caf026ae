//! The long-running subcommands: the control service, the projections service, the gateway and the
//! agent. `allot up` starts the same ones that production does.

use std::{
    ffi::OsString,
    fs,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, ExitCode},
    time::Duration,
};

use allot_bus::service::read_config;
use allot_client::{Config, ConfigFile};
use allot_gateway::Certificate;
use allot_node_agent::{HollowNode, Runtime, Simulated};
use allot_projections::checked_db::inspection;
use anyhow::Context;
use clap::{Args, Subcommand};
use ipnet::IpNet;
use nix::{
    sys::{prctl, resource, signal::Signal},
    unistd,
};
use tokio::task::JoinSet;
use url::Url;

use crate::{
    agent::Agent,
    output::Output,
    server_parsers::{domain, network, websocket_url},
    signals::stop_signal,
    traces::Traces,
};

/// Hollow agents, which simulate nodes and start no processes, are started this far apart, so that
/// they do not all ask the gateway for credentials at once.
const HOLLOW_AGENT_STAGGER: Duration = Duration::from_millis(1);

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Service {
    /// Run a control service. One of them writes the log, and the others stand by
    Control(Control),
    /// Run a projections service, which answers queries and sends agents their work
    Projections(Projections),
    /// Run a gateway, which serves sign-in, the console, the REST API and workloads
    Gateway(Gateway),
    /// Run a node's agent. Its workloads keep running when it stops
    Agent(Agent),
    /// Run many agents in one process, which report pods as running without starting them
    #[command(hide = true)]
    HollowAgents {
        /// A JSON file with a list of the agents' configurations
        #[arg(long)]
        configs: PathBuf,
        /// The number of GPUs that each agent reports
        #[arg(long)]
        gpus: u32,
        /// Send samples with random values
        #[arg(long)]
        samples: bool,
    },
    /// Check a projections service's store, and report damage through the exit status
    #[command(hide = true, name = inspection::SUBCOMMAND)]
    InspectStore { folder: PathBuf },
    /// Execute a program in such a way that it is killed when its parent exits
    #[command(hide = true)]
    Tether {
        parent: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

impl Service {
    pub fn run(self, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Control(control) => control.run()?,
            Self::Projections(projections) => projections.run()?,
            Self::Gateway(gateway) => gateway.run()?,
            Self::Agent(Agent { tool: Some(tool), .. }) => {
                return Threads::One.runtime()?.block_on(tool.run(output));
            }
            Self::Agent(agent) => {
                agent.hide_token()?;
                serve("agent", Threads::One, until_stopped(agent.run()))?
            }
            Self::HollowAgents { configs, gpus, samples } => serve(
                "agent",
                Threads::One,
                until_stopped(run_hollow_agents(&configs, gpus, samples)),
            )?,
            Self::InspectStore { folder } => {
                // This process holds the store's lock. If it outlived its service, the next service
                // could not open the store.
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                inspection::inspect_in_this_process(&folder)
            }
            Self::Tether { parent, command } => tether(parent, &command)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Control {
    /// The service's configuration file, which `allot init` writes
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// This instance's name, which must differ from that of every other control service
    #[arg(long)]
    name: String,
    /// The folder in which the service records the newest commit that it has seen, so that it can
    /// detect lost commits [default: NAME.state, beside the configuration file]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// A projections service's folder of snapshots, from which this service can start faster
    #[arg(long, value_name = "DIR")]
    snapshots: Option<PathBuf>,
    /// When this service first becomes the leader, make the user `admin` a system administrator
    /// again, with the key in the configuration
    #[arg(long)]
    restore_admin: bool,
}

impl Control {
    fn run(self) -> anyhow::Result<()> {
        let default_folder = || self.config.with_file_name(format!("{}.state", self.name));
        let options = allot_commands::Options {
            config: read_config(&self.config)?,
            folder: self.dir.unwrap_or_else(default_folder),
            name: self.name,
            snapshots: self.snapshots,
            restore_admin: self.restore_admin,
        };
        serve("control", Threads::Workers(2), async {
            allot_commands::run(options, Box::pin(stop_signal()?)).await
        })
    }
}

#[derive(Args)]
pub struct Projections {
    /// The service's configuration file, which `allot init` writes
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// This instance's name, which `allot status` shows
    #[arg(long)]
    name: String,
    /// The folder for the service's data: the usage history, the newest commit that it has seen,
    /// the snapshots and the audit index. The last two can be rebuilt from the log
    #[arg(long)]
    dir: PathBuf,
}

impl Projections {
    fn run(self) -> anyhow::Result<()> {
        let options = allot_projections::Options {
            config: read_config(&self.config)?,
            name: self.name,
            folder: self.dir,
        };
        let workers =
            std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
        serve("projections", Threads::Workers(workers), async {
            allot_projections::run(options, Box::pin(stop_signal()?)).await
        })
    }
}

#[derive(Args)]
pub struct Gateway {
    /// The gateway's configuration file, which `allot init` writes
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// This instance's name, which `allot status` shows
    #[arg(long)]
    name: String,
    /// The IP address and port to listen on, such as 0.0.0.0:443
    #[arg(long, value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Let other gateways that run as the same Unix user listen on the same port
    #[arg(long)]
    share_port: bool,
    /// Serve HTTPS with the certificate chain in this PEM file. The file is reloaded when it
    /// changes
    #[arg(long, value_name = "FILE", requires = "key")]
    certificate: Option<PathBuf>,
    /// The PEM file with the certificate's private key
    #[arg(long, value_name = "FILE", requires = "certificate")]
    key: Option<PathBuf>,
    /// The WebSocket URL of a NATS server. The gateway forwards to this server the connections of
    /// people who have used `allot login`
    #[arg(long, value_name = "URL", value_parser = websocket_url)]
    bus_websocket: Vec<Url>,
    /// The address of a reverse proxy in front of the gateway, whose X-Forwarded-For header is
    /// trusted to give the client's address
    #[arg(long, value_name = "IP[/BITS]", value_parser = network)]
    trusted_proxy: Vec<IpNet>,
    /// The address of a TCP load balancer in front of the gateway, which gives the client's address
    /// with the PROXY protocol
    #[arg(long, value_name = "IP[/BITS]", value_parser = network)]
    load_balancer: Vec<IpNet>,
    /// The most connections to keep open. Further ones are closed at once. One client may use a
    /// quarter of this number
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = 16_384,
        value_parser = clap::value_parser!(u32).range(4..=1_000_000)
    )]
    max_connections: u32,
    /// Give workloads host names under this domain. All of its subdomains must resolve to the
    /// gateway [default: localhost when listening on loopback, and none otherwise]
    #[arg(long, value_name = "DOMAIN", value_parser = domain)]
    workload_domain: Option<String>,
}

impl Gateway {
    fn run(self) -> anyhow::Result<()> {
        let options = allot_gateway::Options {
            config: ConfigFile::load(&self.config)?,
            name: self.name,
            listen: allot_gateway::ListenOptions {
                address: self.listen,
                shares_port: self.share_port,
                certificate: self
                    .certificate
                    .zip(self.key)
                    .map(|(chain, key)| Certificate { chain, key }),
                max_connections: self.max_connections as usize,
                trusted_proxies: self.trusted_proxy,
                load_balancers: self.load_balancer,
            },
            bus_websockets: self.bus_websocket,
            workload_domain: self.workload_domain,
        };
        raise_open_file_limit()?;
        serve("gateway", Threads::One, until_stopped(allot_gateway::run(options)))
    }
}

/// Raises the soft limit to the hard limit, because every connection uses a file descriptor.
fn raise_open_file_limit() -> anyhow::Result<()> {
    let (_, hard_limit) = resource::getrlimit(resource::Resource::RLIMIT_NOFILE)?;
    Ok(resource::setrlimit(resource::Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?)
}

async fn run_hollow_agents(configs_path: &Path, gpus: u32, samples: bool) -> anyhow::Result<()> {
    let configs: Vec<Config> = serde_json::from_slice(&fs::read(configs_path)?)?;
    raise_open_file_limit()?;
    let mut agents = JoinSet::new();
    for config in configs {
        let inventory =
            Simulated { gpus, ..Simulated::default() }.hollow_inventory(&config.login()?);
        let node = HollowNode::new(inventory, samples);
        agents.spawn(allot_node_agent::run(config.into(), Runtime::Hollow(node.into())));
        tokio::time::sleep(HOLLOW_AGENT_STAGGER).await;
    }
    // An agent ends when its node is deleted, and the others must keep running.
    while let Some(ended) = agents.join_next().await {
        if let Err(error) = ended? {
            tracing::error!("a hollow agent has ended: {error:#}");
        }
    }
    Ok(())
}

enum Threads {
    /// Every task runs on the main thread.
    One,
    Workers(usize),
}

impl Threads {
    fn runtime(self) -> std::io::Result<tokio::runtime::Runtime> {
        match self {
            Self::One => tokio::runtime::Builder::new_current_thread().enable_all().build(),
            Self::Workers(count) => tokio::runtime::Builder::new_multi_thread()
                .worker_threads(count)
                .enable_all()
                .build(),
        }
    }
}

fn serve(
    name: &str,
    threads: Threads,
    service: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let _traces = Traces::for_service(name);
    let runtime = threads.runtime()?;
    let outcome = runtime.block_on(service);
    runtime.shutdown_background();
    outcome
}

async fn until_stopped(service: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    tokio::select! {
        ended = service => ended,
        () = stop => Ok(()),
    }
}

fn tether(parent_pid: i32, command: &[OsString]) -> anyhow::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // The signal is not sent if the parent exited before the call above.
    anyhow::ensure!(unistd::getppid().as_raw() == parent_pid, "the parent has already ended");
    let (program, arguments) = command.split_first().context("there is no program")?;
    let error = process::Command::new(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
