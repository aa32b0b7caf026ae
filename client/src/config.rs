//! The file with a cluster's address and a login's key. A login is a public key that stands for a
//! user, a service account or a node on the bus.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use allot_bus_schemas::{Credentials, Refusal, credentials::BUS_PATH};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    /// The addresses of the NATS servers, or of the gateway's WebSocket. An empty list is filled in
    /// when the first credentials arrive.
    pub bus: Vec<String>,
    /// The gateway, which renews `jwt`.
    pub url: String,
    /// Certificate authorities, in PEM, that are trusted in addition to the system's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub ca: String,
    /// The secret half of the login's key. It is empty if `jwt` is a bearer token.
    pub seed: String,
    /// The name that identifies the login in NATS subjects, if it is not the public key of `seed`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwt: Option<String>,
    /// When `jwt` expires, in milliseconds since the Unix epoch. It is unset if the JWT never
    /// expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<i64>,
    /// Whether the key belongs to a person's sign-in session, so that signing in again may replace
    /// it. Any other key must not be overwritten, because the file may be its only copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub session: bool,
    /// The cluster that requests are for, if it is not `default`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cluster: String,
    /// The project that the command line takes when it is given none, if it is not `default`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub project: String,
}

impl Config {
    /// Makes a configuration with a new key, which the cluster does not know yet.
    pub fn with_new_key(bus: Vec<String>, url: String) -> Self {
        // A newly generated key pair always has a seed.
        let seed = KeyPair::new_user().seed().unwrap_or_default();
        Self { bus, url, seed, ..Self::default() }
    }

    /// Makes a configuration for the same cluster, with a new key.
    #[must_use]
    pub fn with_another_key(&self) -> Self {
        Self { ca: self.ca.clone(), ..Self::with_new_key(self.bus.clone(), self.url.clone()) }
    }

    /// Makes a configuration that uses a bearer token until it expires. The token is not verified
    /// here, because the bus does that.
    pub fn with_token(bus: Vec<String>, token: &str) -> Result<Self, Refusal> {
        let claims = token.split('.').nth(1).and_then(|claims| URL_SAFE_NO_PAD.decode(claims).ok());
        let claims: Option<serde_json::Value> =
            claims.and_then(|claims| serde_json::from_slice(&claims).ok());
        let claims = claims.unwrap_or_default();
        let login = claims["sub"]
            .as_str()
            .and_then(|key| KeyPair::from_public_key(key).ok())
            .ok_or_else(bad_token)?;
        let expires_at = claims["exp"].as_i64().map(|seconds| seconds.saturating_mul(1000));
        Ok(Self {
            bus,
            login: Some(login.public_key()),
            jwt: Some(token.to_owned()),
            expires_at,
            ..Self::default()
        })
    }

    /// The address at which the gateway passes connections on to the bus.
    pub fn gateway_websocket(&self) -> String {
        format!("{}{BUS_PATH}", self.url.trim_end_matches('/').replacen("http", "ws", 1))
    }

    /// Stores new credentials. The first ones also say how to reach the bus.
    pub fn take(&mut self, credentials: Credentials) {
        self.jwt = Some(credentials.jwt);
        self.expires_at = Some(credentials.expires_at);
        if !self.bus.is_empty() {
            return;
        }
        // A person may be on any network, from which only the gateway's port is reachable.
        if self.session {
            self.bus = vec![self.gateway_websocket()];
            return;
        }
        self.bus = credentials.bus;
        self.trust(&credentials.ca);
    }

    /// Adds certificate authorities, in PEM, to those that are trusted.
    pub fn trust(&mut self, ca: &str) {
        if !self.ca.contains(ca.trim()) {
            self.ca = format!("{}\n{}", self.ca.trim(), ca.trim()).trim_start().to_owned();
        }
    }

    pub fn key(&self) -> Result<KeyPair, Refusal> {
        KeyPair::from_seed(&self.seed).map_err(|_| match self.seed.as_str() {
            "" => bad_token(),
            _ => Refusal::unauthenticated(
                "the configuration's seed is not a NATS key; get a new file",
            ),
        })
    }

    pub fn login(&self) -> Result<String, Refusal> {
        self.login.clone().map_or_else(|| Ok(self.key()?.public_key()), Ok)
    }
}

#[derive(Clone)]
pub struct ConfigFile {
    pub config: Config,
    /// Where renewed credentials are saved for the next program.
    pub path: Option<PathBuf>,
}

impl ConfigFile {
    pub fn load(path: &Path) -> Result<Self, Refusal> {
        let remedy = "`allot login`, or start a cluster with `allot up`, or set ALLOT_CONFIG to \
                      the admin.json of one";
        let unusable = |problem: String| {
            Refusal::unauthenticated(format!("cannot use {}: {problem}; {remedy}", path.display()))
        };
        let text = fs::read(path).map_err(|error| unusable(error.to_string()))?;
        let config = serde_json::from_slice(&text).map_err(|error| unusable(error.to_string()))?;
        Ok(Self { config, path: Some(path.to_owned()) })
    }

    /// Saves only the renewed JWT, unless a later sign-in has replaced the key in the file.
    pub(crate) fn save_renewal(&self) -> io::Result<()> {
        match self.path.as_deref().map(Self::load) {
            Some(Ok(mut file)) if file.config.seed == self.config.seed => {
                file.config.jwt.clone_from(&self.config.jwt);
                file.config.expires_at = self.config.expires_at;
                file.save()
            }
            _ => Ok(()),
        }
    }

    pub fn save(&self) -> io::Result<()> {
        self.path
            .as_ref()
            .map_or(Ok(()), |path| write_private(path, &serde_json::to_vec_pretty(&self.config)?))
    }
}

impl From<Config> for ConfigFile {
    fn from(config: Config) -> Self {
        Self { config, path: None }
    }
}

/// Replaces the file atomically, and lets only its owner read it.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder =
        path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

fn bad_token() -> Refusal {
    Refusal::unauthenticated(
        "the token has expired or is not this cluster's; `allot auth get-token` gives another",
    )
}
