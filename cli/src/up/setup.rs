//! The keys, ports and configuration files of a cluster on one machine.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{DirBuilder, File},
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    os::unix::fs::DirBuilderExt,
    path::Path,
    thread,
    time::Duration,
};

use allot_bus_schemas::subjects::GATEWAY;
use allot_client::{Config, ConfigFile, write_private};
use allot_commands::{ControlConfig, credentials::BusKeys};
use allot_projections::bus::{BusConfig, read_config};
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::Layout;

pub const BUS_NAME: &str = "bus-1";

const SERVER_TEMPLATE: &str = include_str!("../../../deploy/nats-server.conf");

/// Below the ports that Linux gives to outgoing connections, so that none takes ours during a restart.
const FREE_PORTS: Range<u16> = 20_000..32_000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Nodes {
    ThisMachine,
    Simulated { count: u32, gpus: u32, hollow: bool },
}

impl Nodes {
    pub fn names(self) -> Vec<String> {
        match self {
            Self::ThisMachine => vec!["local".into()],
            Self::Simulated { count, .. } => (1..=count).map(|number| format!("node-{number}")).collect(),
        }
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Simulated { count, gpus, hollow } = *self else { return f.write_str("this machine's GPUs") };
        let plural = |count| if count == 1 { "" } else { "s" };
        let kind = if hollow { "hollow" } else { "simulated" };
        write!(f, "{count} {kind} node{} of {gpus} GPU{}", plural(count), plural(gpus))
    }
}

/// What is kept from one start to the next.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    keys: BusKeys,
    admin_seed: String,
    /// Of every node that was enrolled and has not been removed.
    pub node_seeds: BTreeMap<String, String>,
    pub nodes: Nodes,
    bus_port: u16,
    pub gateway_port: u16,
    pub has_first_project: bool,
}

pub struct Setup {
    pub layout: Layout,
    pub record: Record,
    _lock: File,
}

impl Setup {
    /// `choose_nodes` is given the nodes of the last start.
    pub fn prepare(
        layout: &Layout,
        port: u16,
        choose_nodes: impl FnOnce(Option<Nodes>) -> anyhow::Result<Nodes>,
    ) -> anyhow::Result<Self> {
        let root = layout.root().display();
        for folder in [layout.config(""), layout.bus(), layout.volumes()] {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            created.with_context(|| format!("cannot write in {root}; choose another with --dir"))?;
        }
        let lock = File::create(layout.root().join("lock"))?;
        ensure!(
            lock.try_lock().is_ok(),
            "another `allot up` is using {root}; stop it, or choose another folder with --dir"
        );

        let last: Option<Record> = layout.record().exists().then(|| read_config(&layout.record())).transpose()?;
        let orphaned = last.is_none() && layout.bus().join("jetstream").exists();
        ensure!(
            !orphaned,
            "{root} has a log but no cluster.json with its keys; restore that file, or choose another folder"
        );
        let nodes = choose_nodes(last.as_ref().map(|last| last.nodes))?;
        let mut record = match last {
            Some(last) => Record { nodes, ..last },
            None => {
                let (keys, node_seeds) = (BusKeys::generate()?, BTreeMap::new());
                Record {
                    keys,
                    admin_seed: new_seed(),
                    node_seeds,
                    nodes,
                    bus_port: 0,
                    gateway_port: 0,
                    has_first_project: false,
                }
            }
        };
        ensure!(port == 0 || is_free(port), "port {port} is in use; choose another with --port, or 0 for any");
        record.gateway_port = if port == 0 { free_port(record.gateway_port, 0)? } else { port };
        record.bus_port = free_port(record.bus_port, record.gateway_port)?;
        for name in nodes.names() {
            record.node_seeds.entry(name).or_insert_with(new_seed);
        }

        let setup = Self { layout: layout.clone(), record, _lock: lock };
        setup.save()?;
        setup.write_configs()?;
        Ok(setup)
    }

    pub fn rotate_sealing_key(&mut self) -> anyhow::Result<()> {
        self.record.keys.rotate_sealing_key()?;
        self.save().and_then(|()| self.write_configs())
    }

    pub fn save(&self) -> anyhow::Result<()> {
        write_json(&self.layout.record(), &self.record)
    }

    pub fn client_config(&self, seed: &str) -> Config {
        let (bus, url) = (
            format!("nats://127.0.0.1:{}", self.record.bus_port),
            format!("http://127.0.0.1:{}", self.record.gateway_port),
        );
        Config { bus: vec![bus], url, seed: seed.to_owned(), ..Config::default() }
    }

    pub fn bus_config(&self) -> anyhow::Result<BusConfig> {
        let [internal_jwt, public_jwt] = self.record.keys.service_jwts()?;
        let Config { bus, seed, .. } = self.client_config(&self.record.keys.service);
        Ok(BusConfig { bus, seed, internal_jwt, public_jwt })
    }

    fn write_configs(&self) -> anyhow::Result<()> {
        let (layout, keys) = (&self.layout, &self.record.keys);
        write_private(&layout.config("bus.conf"), self.server_config()?.as_bytes())?;
        let admin = self.client_config(&self.record.admin_seed);
        let control = ControlConfig {
            bus: self.bus_config()?,
            clients_account: keys.clients_account.clone(),
            sealing_key: keys.sealing.clone(),
            earlier_sealing_keys: keys.earlier_sealing.clone(),
            admin_login: admin.login()?,
        };
        write_json(&layout.config("control.json"), &control)?;
        write_json(&layout.config("projections.json"), &control.bus)?;
        let gateway =
            Config { login: Some(GATEWAY.into()), jwt: Some(keys.gateway_jwt()?), ..self.client_config(&keys.gateway) };
        write_json(&layout.config("gateway.json"), &gateway)?;
        write_json(&layout.admin_config(), &admin)?;

        let names = self.record.nodes.names();
        let mut agents =
            names.iter().filter_map(|name| Some((name, self.client_config(self.record.node_seeds.get(name)?))));
        if matches!(self.record.nodes, Nodes::Simulated { hollow: true, .. }) {
            return write_json(
                &layout.config("hollow-agents.json"),
                &agents.map(|(_, config)| config).collect::<Vec<_>>(),
            );
        }
        agents.try_for_each(|(name, config)| {
            Ok(ConfigFile { config, path: Some(layout.config(&format!("{name}.json"))) }.save()?)
        })
    }

    fn server_config(&self) -> anyhow::Result<String> {
        let trust = self.record.keys.server_trust()?;
        // The server's strings are quoted as JSON's are.
        let quoted =
            |path: &Path| serde_json::to_string(path).context("the folder's name is not UTF-8; choose another");
        let accounts: Vec<_> = trust.accounts.iter().map(|(key, jwt)| format!("  {key}: {jwt:?}")).collect();
        let values = BTreeMap::from([
            ("NAME", format!("{BUS_NAME:?}")),
            ("LISTEN", format!("\"127.0.0.1:{}\"", self.record.bus_port)),
            ("LOG", quoted(&self.layout.bus().join("server.log"))?),
            ("STORE", quoted(&self.layout.bus())?),
            ("OPERATOR", format!("{:?}", trust.operator_jwt)),
            ("SYSTEM_ACCOUNT", format!("{:?}", trust.system_account)),
            ("ACCOUNTS", accounts.join("\n")),
        ]);
        Ok(SERVER_TEMPLATE.split('@').map(|part| values.get(part).map_or(part, String::as_str)).collect())
    }
}

fn new_seed() -> String {
    Config::with_new_key(Vec::new(), String::new()).seed
}

fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write_private(path, &serde_json::to_vec_pretty(value)?).with_context(|| format!("cannot write {}", path.display()))
}

/// A service of a cluster that has only just been killed may hold its port for a moment more.
fn is_free(port: u16) -> bool {
    (0..20).any(|tries| {
        thread::sleep(Duration::from_millis(if tries == 0 { 0 } else { 50 }));
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
    })
}

fn free_port(last: u16, other_than: u16) -> anyhow::Result<u16> {
    if last != 0 && last != other_than && is_free(last) {
        return Ok(last);
    }
    let start = uuid::Uuid::now_v7().as_u128() as u32 as usize % FREE_PORTS.len();
    let mut ports = FREE_PORTS.cycle().skip(start).take(FREE_PORTS.len());
    ports
        .find(|port| *port != other_than && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .context("no port on loopback is free")
}
