//! The file with a cluster's address and a login's key.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use allot_bus_schemas::{ErrorCode, Refusal};
use nkeys::KeyPair;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    /// The NATS servers.
    pub bus: Vec<String>,
    /// The gateway, which renews `jwt`.
    pub url: String,
    /// The secret half of the login's key.
    pub seed: String,
    /// The login's token in subjects, if it is not the public key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwt: Option<String>,
    /// Of `jwt`, in milliseconds since the Unix epoch. Unset if it never expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<i64>,
}

impl Config {
    /// With a key of its own, which the cluster does not know yet.
    pub fn with_new_key(bus: Vec<String>, url: String) -> Self {
        Self { bus, url, seed: KeyPair::new_user().seed().unwrap_or_default(), ..Self::default() }
    }

    pub fn key(&self) -> Result<KeyPair, Refusal> {
        KeyPair::from_seed(&self.seed)
            .map_err(|_| unauthenticated("the configuration's seed is not a NATS key; get a new file"))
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
        let remedy = "start a cluster with `allot up`, or set ALLOT_CONFIG to the admin.json of one";
        let unusable =
            |problem: String| unauthenticated(&format!("cannot use {}: {problem}; {remedy}", path.display()));
        let text = fs::read(path).map_err(|error| unusable(error.to_string()))?;
        let config = serde_json::from_slice(&text).map_err(|error| unusable(error.to_string()))?;
        Ok(Self { config, path: Some(path.to_owned()) })
    }

    pub fn save(&self) -> io::Result<()> {
        self.path.as_ref().map_or(Ok(()), |path| write_private(path, &serde_json::to_vec_pretty(&self.config)?))
    }
}

impl From<Config> for ConfigFile {
    fn from(config: Config) -> Self {
        Self { config, path: None }
    }
}

/// Replaces the file whole or not at all, and lets only its owner read it.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

pub(crate) fn unauthenticated(message: &str) -> Refusal {
    Refusal::new(ErrorCode::Unauthenticated, message)
}
