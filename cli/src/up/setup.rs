//! The keys, ports and configuration files of a cluster on one machine.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    net::{Ipv4Addr, TcpListener},
    ops::Range,
    thread,
    time::Duration,
};

use allot_bus::service::read_config;
use allot_client::ConfigFile;
use allot_commands::credentials::BusKeys;
use anyhow::{Context, ensure};
use askama::Template;
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::deployment::{
    Deployment, Ports, Server, make_folder, new_seed, quoted, write_json, write_text,
};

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
            Self::Simulated { count, .. } => {
                (1..=count).map(|number| format!("node-{number}")).collect()
            }
        }
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Simulated { count, gpus, hollow } = *self else {
            return f.write_str("this machine's GPUs");
        };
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
    /// One for each replica.
    pub servers: Vec<Ports>,
    pub gateway_port: u16,
    pub has_first_project: bool,
}

pub struct Setup {
    pub layout: Layout,
    pub record: Record,
    _lock: File,
}

impl Setup {
    /// `choose_nodes` is given the nodes of the last start. Without `replicas` there are as many as then, or one.
    pub fn prepare(
        layout: &Layout,
        port: u16,
        replicas: Option<usize>,
        choose_nodes: impl FnOnce(Option<Nodes>) -> anyhow::Result<Nodes>,
    ) -> anyhow::Result<Self> {
        let root = layout.root().display();
        for folder in [layout.config(""), layout.volumes()] {
            make_folder(&folder)
                .with_context(|| format!("cannot write in {root}; choose another with --dir"))?;
        }
        let lock = File::create(layout.root().join("lock"))?;
        ensure!(
            lock.try_lock().is_ok(),
            "another `allot up` is using {root}; stop it, or choose another folder with --dir"
        );

        let last: Option<Record> =
            layout.record().exists().then(|| read_config(&layout.record())).transpose()?;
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
                    servers: vec![Ports::default(); replicas.unwrap_or(1)],
                    gateway_port: 0,
                    has_first_project: false,
                }
            }
        };
        let had = record.servers.len();
        ensure!(
            replicas.is_none_or(|wanted| wanted == had),
            "{root} was made with --replicas {had}; choose another folder with --dir, and restore a backup there"
        );
        ensure!(
            port == 0 || is_free(port),
            "port {port} is in use; choose another with --port, or 0 for any"
        );
        record.gateway_port = if port == 0 { free_port(record.gateway_port, &[])? } else { port };
        let mut taken = vec![record.gateway_port];
        for port in record
            .servers
            .iter_mut()
            .flat_map(|own| [&mut own.clients, &mut own.websockets, &mut own.routes])
        {
            *port = free_port(*port, &taken)?;
            taken.push(*port);
        }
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

    pub fn deployment(&self) -> Deployment<'_> {
        let Record { keys, admin_seed, servers, gateway_port, .. } = &self.record;
        Deployment {
            keys,
            admin_seed,
            bus: servers
                .iter()
                .map(|ports| format!("nats://127.0.0.1:{}", ports.clients))
                .collect(),
            replicas: servers.len(),
            max_store_bytes: None,
            url: format!("http://127.0.0.1:{gateway_port}"),
            ca: String::new(),
        }
    }

    fn write_configs(&self) -> anyhow::Result<()> {
        let (layout, deployment) = (&self.layout, self.deployment());
        for replica in 0..deployment.replicas {
            self.write_server(replica)?;
            write_json(
                &layout.replica_config("control", replica, "json"),
                &deployment.control(replica)?,
            )?;
            write_json(
                &layout.replica_config("projections", replica, "json"),
                &deployment.service(replica)?,
            )?;
        }
        write_json(&layout.config("gateway.json"), &deployment.gateway()?)?;
        write_json(&layout.admin_config(), &deployment.admin())?;

        let names = self.record.nodes.names();
        let mut agents = names
            .iter()
            .filter_map(|name| Some((name, deployment.client(self.record.node_seeds.get(name)?))));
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

    fn write_server(&self, replica: usize) -> anyhow::Result<()> {
        let (servers, folder) = (&self.record.servers, self.layout.of_replica("bus", replica));
        let peers: Vec<_> = servers
            .iter()
            .filter(|_| servers.len() > 1)
            .map(|ports| format!("127.0.0.1:{}", ports.routes))
            .collect();
        let server = Server {
            name: &replica_name("bus", replica),
            address: Ipv4Addr::LOCALHOST,
            ports: servers[replica],
            peers: &peers,
            store: quoted(&folder)?,
            log: Some(quoted(&folder.join("server.log"))?),
            max_store_bytes: None,
            certificates: None,
            trust: &self.record.keys.server_trust()?,
        };
        make_folder(&folder)?;
        write_text(&self.layout.replica_config("bus", replica, "conf"), &server.render()?)
    }
}

pub fn replica_name(kind: &str, replica: usize) -> String {
    format!("{kind}-{}", replica + 1)
}

/// A service of a cluster that has only just been killed may hold its port for a moment more.
fn is_free(port: u16) -> bool {
    (0..20).any(|tries| {
        thread::sleep(Duration::from_millis(if tries == 0 { 0 } else { 50 }));
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
    })
}

fn free_port(last: u16, taken: &[u16]) -> anyhow::Result<u16> {
    if last != 0 && !taken.contains(&last) && is_free(last) {
        return Ok(last);
    }
    let start = uuid::Uuid::now_v7().as_u128() as u32 as usize % FREE_PORTS.len();
    let mut ports = FREE_PORTS.cycle().skip(start).take(FREE_PORTS.len());
    ports
        .find(|port| {
            !taken.contains(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()
        })
        .context("no port on loopback is free")
}
