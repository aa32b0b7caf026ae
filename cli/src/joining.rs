//! An agent's use of a join token.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use allot_bus_schemas::{ErrorCode, JoinProof, proof};
use allot_client::{Config, ConfigFile, fetch_credentials, sign_in, tls};
use anyhow::{Context, bail};
use clap::Args;

use crate::output;

pub const TOKEN_VARIABLE: &str = "ALLOT_JOIN_TOKEN";
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// How an agent comes by its identity.
#[derive(Args)]
pub struct Joining {
    /// The gateway to join at
    #[arg(long, requires = "join_token")]
    url: Option<String>,
    /// The private authority that signed the gateway's certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "url")]
    ca_file: Option<PathBuf>,
    /// From `allot node join-token`. It is not used while the node has an identity that the cluster knows
    #[arg(long, value_name = "TOKEN", env = TOKEN_VARIABLE, hide_env_values = true, requires = "url")]
    join_token: Option<String>,
    /// The name to join under [default: this machine's]
    #[arg(long, requires = "join_token")]
    name: Option<String>,
}

impl Joining {
    pub fn token(&self) -> Option<&str> {
        self.join_token.as_deref()
    }

    pub async fn identity(self, path: &Path) -> anyhow::Result<ConfigFile> {
        let Some((url, token)) = self.url.zip(self.join_token) else {
            if !path.exists() {
                bail!(
                    "there is no identity in {}; run the line that `allot node join-token` prints",
                    path.display()
                );
            }
            let mut file = ConfigFile::load(path)?;
            if file.config.bus.is_empty() {
                file.config.take(fetch_credentials(&file.config).await?);
                file.save().with_context(|| format!("cannot write {}", path.display()))?;
            }
            return Ok(file);
        };
        let ca = self.ca_file.as_deref().map(tls::read_ca).transpose()?;
        let is_new = !path.exists();
        let mut file = if !is_new {
            ConfigFile::load(path)?
        } else {
            // The key is saved before the cluster hears of it, so that a join whose answer is lost can be finished.
            let file = ConfigFile {
                config: Config::with_new_key(Vec::new(), url.clone()),
                path: Some(path.to_owned()),
            };
            file.save().with_context(|| {
                format!("cannot write {}; choose another --dir", path.display())
            })?;
            file
        };
        if file.config.url != url {
            (file.config.url, file.config.bus, file.config.jwt) = (url, Vec::new(), None);
        }
        ca.into_iter().for_each(|ca| file.config.trust(&ca));
        let name = match self.name {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().to_lowercase(),
        };
        let proof = JoinProof { token, name };
        loop {
            let outcome = match fetch_credentials(&file.config).await {
                Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
                    sign_in(&mut file.config, proof::Kind::Join(proof.clone()))
                        .await
                        .inspect(|()| output::note(&format!("joined as {}", proof.name)))
                }
                known => known.map(|credentials| file.config.take(credentials)),
            };
            match outcome {
                Err(refusal) if refusal.is_transient() => tracing::warn!("still trying: {refusal}"),
                Ok(()) => break,
                Err(refusal) => {
                    if is_new {
                        std::fs::remove_file(path).ok();
                    }
                    return Err(refusal.into());
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
        file.save().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(file)
    }
}
