//! Gives an agent its identity, by loading it or by joining a cluster with a token.
//!
//! A node's identity is a key that the node generates. Joining sends the public key and the token
//! to the gateway. The key is saved before it is sent, and the agent always tries the key before
//! the token. So if the answer to a join is lost, or the agent is started with the same flags
//! again, no second use of the token is needed.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use allot_bus_schemas::{ErrorCode, JoinProof, Refusal, proof};
use allot_client::{Config, ConfigFile, fetch_credentials, sign_in, tls};
use anyhow::{Context, ensure};
use clap::Args;

use crate::output;

pub const TOKEN_VARIABLE: &str = "ALLOT_JOIN_TOKEN";
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct JoinFlags {
    /// The URL of the gateway through which to join
    #[arg(long, requires = "join_token")]
    url: Option<String>,
    /// A PEM file with the private certificate authority that signed the gateway's certificate
    #[arg(long, value_name = "FILE", requires = "url")]
    ca_file: Option<PathBuf>,
    /// The token from `allot node join-token`. It is not used if the cluster already knows this
    /// node's identity
    #[arg(
        long,
        value_name = "TOKEN",
        env = TOKEN_VARIABLE,
        hide_env_values = true,
        requires = "url"
    )]
    join_token: Option<String>,
    /// The node's name in the cluster [default: this machine's host name]
    #[arg(long, requires = "join_token")]
    name: Option<String>,
}

impl JoinFlags {
    pub fn token(&self) -> Option<&str> {
        self.join_token.as_deref()
    }

    /// Returns the identity in the file at `path`. With a token, this first joins the cluster if
    /// the cluster does not know that identity.
    pub async fn load_or_join(self, path: &Path) -> anyhow::Result<ConfigFile> {
        let (Some(url), Some(token)) = (self.url, self.join_token) else {
            return load_identity(path).await;
        };
        let ca = self.ca_file.as_deref().map(tls::read_ca).transpose()?;
        let is_new = !path.exists();
        let mut file = if is_new { create_identity(path, &url)? } else { ConfigFile::load(path)? };
        if file.config.url != url {
            // The addresses and credentials in the file came from a different gateway.
            file.config.url = url;
            file.config.bus.clear();
            file.config.jwt = None;
        }
        if let Some(ca) = ca {
            file.config.trust(&ca);
        }
        let name = match self.name {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().to_lowercase(),
        };
        let proof = JoinProof { token, name };
        while let Err(refusal) = sign_in_or_join(&mut file.config, &proof).await {
            if !refusal.is_transient() {
                // The cluster never accepted this key, so the file would only be misleading.
                if is_new {
                    fs::remove_file(path).ok();
                }
                return Err(refusal.into());
            }
            tracing::warn!("still trying: {refusal}");
            tokio::time::sleep(RETRY_DELAY).await;
        }
        file.save().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(file)
    }
}

async fn load_identity(path: &Path) -> anyhow::Result<ConfigFile> {
    ensure!(
        path.exists(),
        "there is no identity in {}; run the line that `allot node join-token` prints",
        path.display()
    );
    let mut file = ConfigFile::load(path)?;
    // The file lacks the bus's addresses if a join was interrupted, or if `allot node enroll` wrote
    // it while connected through a gateway.
    if file.config.bus.is_empty() {
        file.config.take(fetch_credentials(&file.config).await?);
        file.save().with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(file)
}

fn create_identity(path: &Path, url: &str) -> anyhow::Result<ConfigFile> {
    let config = Config::with_new_key(Vec::new(), url.to_owned());
    let file = ConfigFile { config, path: Some(path.to_owned()) };
    file.save()
        .with_context(|| format!("cannot write {}; choose another --dir", path.display()))?;
    Ok(file)
}

/// Gets credentials for the key in `config`, and uses the token only if the cluster does not know
/// that key.
async fn sign_in_or_join(config: &mut Config, proof: &JoinProof) -> Result<(), Refusal> {
    match fetch_credentials(config).await {
        Ok(credentials) => config.take(credentials),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
            sign_in(config, proof::Kind::Join(proof.clone())).await?;
            output::note(&format!("joined as {}", proof.name));
        }
        Err(refusal) => return Err(refusal),
    }
    Ok(())
}
