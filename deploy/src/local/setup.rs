//! Prepares the keys, ports and configuration files of a cluster on one machine.
//!
//! `cluster.json` holds everything that must survive a restart. The other configuration files are
//! generated from it at every start. A lock file keeps a second `allot up` out of the folder.

use std::{collections::BTreeMap, fs::File, net::Ipv4Addr};

use allot_bus::service::read_config;
use allot_client::ConfigFile;
use allot_commands::credentials::BusKeys;
use anyhow::{Context, ensure};
use askama::Template;
use serde::{Deserialize, Serialize};

use super::{
    layout::Layout,
    nodes::Nodes,
    ports::{becomes_free, choose_port},
};
use crate::{
    deployment::{Deployment, Ports, ServerConfig, new_seed, quoted},
    files::{make_folder, write_json, write_text},
};

/// The contents of `cluster.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    keys: BusKeys,
    admin_seed: String,
    /// The private key of every node that was enrolled and has not been removed, by name.
    pub node_seeds: BTreeMap<String, String>,
    pub nodes: Nodes,
    /// The ports of each replica's NATS server.
    pub servers: Vec<Ports>,
    pub gateway_port: u16,
    /// Whether the project `default` has been created, which also shows that a cluster has run in
    /// this folder before.
    pub has_first_project: bool,
}

impl Record {
    fn new(nodes: Nodes, replicas: usize) -> anyhow::Result<Self> {
        Ok(Self {
            keys: BusKeys::generate()?,
            admin_seed: new_seed(),
            node_seeds: BTreeMap::new(),
            nodes,
            servers: vec![Ports::default(); replicas],
            gateway_port: 0,
            has_first_project: false,
        })
    }

    /// Returns `None` if the folder has never held a cluster.
    fn load(layout: &Layout) -> anyhow::Result<Option<Self>> {
        if layout.record().exists() {
            return Ok(Some(read_config(&layout.record())?));
        }
        ensure!(
            !layout.bus().join("jetstream").exists(),
            "{} has a log but no cluster.json with its keys; restore that file, or choose another \
             folder",
            layout.root().display()
        );
        Ok(None)
    }

    /// Keeps the ports of the previous start where they are still free.
    fn assign_ports(&mut self, gateway_port: u16) -> anyhow::Result<()> {
        if gateway_port == 0 {
            self.gateway_port = choose_port(self.gateway_port, &[])?;
        } else {
            ensure!(
                becomes_free(gateway_port),
                "port {gateway_port} is in use; choose another with --port, or 0 for any"
            );
            self.gateway_port = gateway_port;
        }
        let mut taken = vec![self.gateway_port];
        for server in &mut self.servers {
            for port in [&mut server.clients, &mut server.websockets, &mut server.routes] {
                *port = choose_port(*port, &taken)?;
                taken.push(*port);
            }
        }
        Ok(())
    }
}

/// A folder that is locked, and ready for a cluster to start in.
pub struct Setup {
    pub(super) layout: Layout,
    pub(super) record: Record,
    /// Whether hollow nodes, which only pretend to run pods, send made-up measurements of their
    /// resource usage, to put load on the services.
    pub hollow_nodes_send_samples: bool,
    _lock: File,
}

impl Setup {
    /// Locks the folder and writes its configuration.
    ///
    /// A `gateway_port` of 0 picks a free port. `replicas` defaults to the folder's previous
    /// number, or to one. `choose_nodes` is given the nodes of the previous start, if there was
    /// one.
    pub fn prepare(
        layout: &Layout,
        gateway_port: u16,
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

        let previous = Record::load(layout)?;
        let nodes = choose_nodes(previous.as_ref().map(|record| record.nodes))?;
        let mut record = match previous {
            Some(previous) => Record { nodes, ..previous },
            None => Record::new(nodes, replicas.unwrap_or(1))?,
        };
        let existing_replicas = record.servers.len();
        ensure!(
            replicas.is_none_or(|wanted| wanted == existing_replicas),
            "{root} was made with --replicas {existing_replicas}; choose another folder with \
             --dir, and restore a backup there"
        );
        record.assign_ports(gateway_port)?;
        for name in nodes.names() {
            record.node_seeds.entry(name).or_insert_with(new_seed);
        }

        let setup =
            Self { layout: layout.clone(), record, hollow_nodes_send_samples: false, _lock: lock };
        setup.save()?;
        setup.write_configs()?;
        Ok(setup)
    }

    pub fn rotate_sealing_key(&mut self) -> anyhow::Result<()> {
        self.record.keys.rotate_sealing_key()?;
        self.save()?;
        self.write_configs()
    }

    pub(super) fn save(&self) -> anyhow::Result<()> {
        write_json(&self.layout.record(), &self.record)
    }

    pub(super) fn deployment(&self) -> Deployment<'_> {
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
        let layout = &self.layout;
        let deployment = self.deployment();
        for replica in 0..deployment.replicas {
            self.write_server_config(replica)?;
            let path_for = |service| layout.replica_config(service, replica, "json");
            write_json(&path_for("control"), &deployment.control(replica)?)?;
            write_json(&path_for("projections"), &deployment.service(replica)?)?;
        }
        write_json(&layout.config("gateway.json"), &deployment.gateway()?)?;
        write_json(&layout.admin_config(), &deployment.admin())?;

        let names = self.record.nodes.names();
        let agent_config = |name: &String| deployment.client(&self.record.node_seeds[name]);
        if self.record.nodes.are_hollow() {
            let configs: Vec<_> = names.iter().map(agent_config).collect();
            return write_json(&layout.config("hollow-agents.json"), &configs);
        }
        for name in &names {
            ConfigFile { config: agent_config(name), path: Some(layout.agent_config(name)) }
                .save()?;
        }
        Ok(())
    }

    fn write_server_config(&self, replica: usize) -> anyhow::Result<()> {
        let servers = &self.record.servers;
        let folder = self.layout.of_replica("bus", replica);
        let mut peers = Vec::new();
        if servers.len() > 1 {
            peers.extend(servers.iter().map(|ports| format!("127.0.0.1:{}", ports.routes)));
        }
        let config = ServerConfig {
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
        write_text(&self.layout.replica_config("bus", replica, "conf"), &config.render()?)
    }
}

/// Returns the name that `allot status` shows for a replica, such as `control-1`.
pub(super) fn replica_name(service: &str, replica: usize) -> String {
    format!("{service}-{}", replica + 1)
}
