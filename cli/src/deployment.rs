//! The configuration of the servers and the services, for `allot up` and `allot init` alike.

use std::{fs::DirBuilder, io, net::Ipv4Addr, os::unix::fs::DirBuilderExt, path::Path};

use allot_bus::service::BusConfig;
use allot_bus_schemas::subjects::GATEWAY;
use allot_client::{Config, write_private};
use allot_commands::{
    ControlConfig,
    credentials::{BusKeys, ServerTrust},
};
use anyhow::Context;
use askama::Template;
use serde::{Deserialize, Serialize};

pub const REPLICAS: [usize; 3] = [1, 3, 5];

/// Of one NATS server.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ports {
    pub clients: u16,
    pub websockets: u16,
    pub routes: u16,
}

#[derive(Template)]
#[template(path = "nats-server.conf", escape = "none")]
pub struct Server<'a> {
    pub name: &'a str,
    pub address: Ipv4Addr,
    pub ports: Ports,
    /// The hosts and route ports of all the servers, unless it is alone.
    pub peers: &'a [String],
    /// Both are [`quoted`].
    pub store: String,
    pub log: Option<String>,
    /// Without one, the disk is the limit.
    pub max_store_bytes: Option<u64>,
    /// The folder of its certificate. Without one there is no TLS.
    pub certificates: Option<&'a str>,
    pub trust: &'a ServerTrust,
}

/// The server's strings are quoted as JSON's are.
pub fn quoted(path: &Path) -> anyhow::Result<String> {
    serde_json::to_string(path).context("the folder's name is not UTF-8; choose another")
}

/// A cluster's keys, and where it is reached.
pub struct Deployment<'a> {
    pub keys: &'a BusKeys,
    pub admin_seed: &'a str,
    pub bus: Vec<String>,
    pub replicas: usize,
    pub max_store_bytes: Option<u64>,
    pub url: String,
    pub ca: String,
}

impl Deployment<'_> {
    pub fn client(&self, seed: &str) -> Config {
        let (bus, url, ca) = (self.bus.clone(), self.url.clone(), self.ca.clone());
        Config { bus, url, ca, seed: seed.to_owned(), ..Config::default() }
    }

    pub fn admin(&self) -> Config {
        self.client(self.admin_seed)
    }

    /// Each replica of a service prefers another server, so that no one server's fault takes them all.
    pub fn service(&self, replica: usize) -> anyhow::Result<BusConfig> {
        let [internal_jwt, public_jwt] = self.keys.service_jwts()?;
        let Config { mut bus, seed, ca, .. } = self.client(&self.keys.service);
        bus.rotate_left(replica % self.bus.len());
        Ok(BusConfig {
            bus,
            ca,
            replicas: self.replicas,
            max_store_bytes: self.max_store_bytes,
            seed,
            internal_jwt,
            public_jwt,
        })
    }

    pub fn control(&self, replica: usize) -> anyhow::Result<ControlConfig> {
        Ok(ControlConfig {
            bus: self.service(replica)?,
            clients_account: self.keys.clients_account.clone(),
            sealing_key: self.keys.sealing.clone(),
            earlier_sealing_keys: self.keys.earlier_sealing.clone(),
            admin_login: self.admin().login()?,
        })
    }

    pub fn gateway(&self) -> anyhow::Result<Config> {
        let (login, jwt) = (Some(GATEWAY.into()), Some(self.keys.gateway_jwt()?));
        Ok(Config { login, jwt, ..self.client(&self.keys.gateway) })
    }
}

pub fn new_seed() -> String {
    Config::default().with_another_key().seed
}

pub fn write_text(path: &Path, text: &str) -> anyhow::Result<()> {
    write_private(path, text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    write_text(path, &serde_json::to_string_pretty(value)?)
}

/// Only its owner may enter it.
pub fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// NATS keeps five copies at most, and an even number survives no more faults than the odd one below it.
pub fn replicas(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|count| REPLICAS.contains(count)).ok_or("give 1, 3 or 5")
}

/// Such a name needs no quoting in a path, a unit or a server's configuration.
pub fn is_host_name(text: &str) -> bool {
    text.split('.').all(|label| {
        !label.is_empty() && label.bytes().all(|own| own.is_ascii_alphanumeric() || own == b'-')
    })
}
