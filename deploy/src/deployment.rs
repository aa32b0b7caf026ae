//! Builds the configuration of the NATS servers and of Allot's services. Both `allot up` and `allot
//! init` use it.

use std::{net::Ipv4Addr, path::Path};

use allot_bus::service::BusConfig;
use allot_bus_schemas::subjects::GATEWAY;
use allot_client::Config;
use allot_commands::{
    ControlConfig,
    credentials::{BusKeys, ServerTrust},
};
use anyhow::Context;
use askama::Template;
use serde::{Deserialize, Serialize};

/// The numbers of NATS servers that a cluster can have. NATS keeps at most five copies of a stream,
/// and an even number tolerates no more failures than the odd number below it.
pub const REPLICA_COUNTS: [usize; 3] = [1, 3, 5];

/// The ports of one NATS server.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ports {
    pub clients: u16,
    pub websockets: u16,
    pub routes: u16,
}

/// The values that fill in a NATS server's configuration file.
#[derive(Template)]
#[template(path = "nats-server.conf", escape = "none")]
pub struct ServerConfig<'a> {
    pub name: &'a str,
    pub address: Ipv4Addr,
    pub ports: Ports,
    /// The `HOST:PORT` route address of every server in the cluster. It is empty for a single
    /// server.
    pub peers: &'a [String],
    /// The JetStream folder, already [`quoted`].
    pub store: String,
    /// The log file, already [`quoted`]. Without one, the server logs to standard error.
    pub log: Option<String>,
    /// The most that the server may store. Without a limit, it may fill the disk.
    pub max_store_bytes: Option<u64>,
    /// The folder with the server's certificate and key. Without one, TLS is off.
    pub certificates: Option<&'a str>,
    pub trust: &'a ServerTrust,
}

/// Quotes a path for a NATS configuration file, whose strings use JSON's syntax.
pub fn quoted(path: &Path) -> anyhow::Result<String> {
    serde_json::to_string(path).context("the folder's name is not UTF-8; choose another")
}

/// A cluster's keys and addresses, from which the configuration of each component is derived.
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
    /// Returns the configuration of a client or an agent that has this private key.
    pub fn client(&self, seed: &str) -> Config {
        Config {
            bus: self.bus.clone(),
            url: self.url.clone(),
            ca: self.ca.clone(),
            seed: seed.to_owned(),
            ..Config::default()
        }
    }

    pub fn admin(&self) -> Config {
        self.client(self.admin_seed)
    }

    /// Returns a service's connection settings. Each replica prefers a different NATS server, so
    /// that the failure of one server does not disconnect all of them.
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
        Ok(Config {
            login: Some(GATEWAY.into()),
            jwt: Some(self.keys.gateway_jwt()?),
            ..self.client(&self.keys.gateway)
        })
    }
}

/// Generates a private key in the NATS seed format.
pub fn new_seed() -> String {
    Config::default().with_another_key().seed
}

/// Returns whether `text` is a plain host name or IPv4 address. Such a name needs no quoting in a
/// path, a systemd unit or a NATS configuration file.
pub fn is_host_name(text: &str) -> bool {
    text.split('.').all(|label| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    })
}
