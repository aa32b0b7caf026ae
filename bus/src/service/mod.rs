//! A service's two connections to NATS.
//!
//! The `internal` connection is in the services' NATS account, which has JetStream. The `public`
//! one is in the account of clients and agents. Two accounts are needed because permissions alone
//! cannot protect a stream: anyone in the stream's account could get a reply written to it, by
//! naming its subject as a reply subject.

mod survey;

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, ensure};
use async_nats::{AuthError, Client, ConnectOptions};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::survey::Server;
use crate::{retry::with_jitter, servers::reach};

/// Servers older than this can lose whole streams, or silently ignore the setting that makes them
/// fsync before they acknowledge.
pub const OLDEST_SERVER: semver::Version = semver::Version::new(2, 10, 27);

/// Servers older than this get no fixes, can be crashed without a sign-in, and may delete the log
/// after their disks were full.
pub const SUPPORTED_SERVER: semver::Version = semver::Version::new(2, 15, 0);

/// On this subject the projections services send the leading control service events for the audit
/// trail, such as a refused query. An empty reply means that the event is recorded.
pub const AUDIT_REPORTS: &str = "allot.witnessed";

const RECONNECT_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BusConfig {
    /// The servers are tried in this order, so that the services can be spread over them.
    pub bus: Vec<String>,
    /// These authorities, in PEM, are trusted in addition to the system's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ca: String,
    /// How many servers keep each stream.
    pub replicas: usize,
    /// The servers' `max_file_store`, if Allot has set one. A client cannot ask them for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_store_bytes: Option<u64>,
    /// The service's private NATS key.
    pub seed: String,
    /// Both JWTs are for the key in `seed`: one in the services' account, and one in the clients'.
    pub internal_jwt: String,
    pub public_jwt: String,
}

#[derive(Clone)]
pub struct Bus {
    pub internal: Client,
    pub public: Client,
    pub replicas: usize,
    /// The servers that answered the last [`Self::survey_servers`].
    pub(crate) servers: Arc<Mutex<Vec<Server>>>,
}

pub fn read_config<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let text = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&text)
        .with_context(|| format!("{} is not this service's configuration", path.display()))
}

impl Bus {
    pub async fn connect(config: &BusConfig, name: &str) -> anyhow::Result<Self> {
        let internal = connect(config, &config.internal_jwt, name).await?;
        let version = internal.server_info().version;
        ensure!(
            semver::Version::parse(&version).is_ok_and(|version| version >= OLDEST_SERVER),
            "the bus runs nats-server {version}, which can lose acknowledged writes; upgrade to \
             {SUPPORTED_SERVER} or later"
        );
        let public = connect(config, &config.public_jwt, name).await?;
        Ok(Self { internal, public, replicas: config.replicas, servers: Arc::default() })
    }
}

async fn connect(config: &BusConfig, jwt: &str, name: &str) -> anyhow::Result<Client> {
    let key = Arc::new(
        KeyPair::from_seed(&config.seed).context("the configuration's seed is not a NATS key")?,
    );
    let sign = move |nonce: Vec<u8>| std::future::ready(key.sign(&nonce).map_err(AuthError::new));
    let options = ConnectOptions::with_jwt(jwt.to_owned(), sign)
        .name(name)
        .retain_servers_order()
        .reconnect_delay_callback(|tries| {
            if tries <= 1 { Duration::ZERO } else { with_jitter(RECONNECT_DELAY) }
        });
    let options = reach(options, &config.bus, &config.ca)?;
    options
        .connect(&config.bus)
        .await
        .with_context(|| format!("cannot reach the bus at {}", config.bus.join(", ")))
}
