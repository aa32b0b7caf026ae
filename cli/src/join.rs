//! Joining a node: the token that an administrator makes, and the agent's use of it.

use std::{path::Path, time::Duration};

use allot_bus_schemas::{
    Answer, CreateJoinToken, EntityType, ErrorCode, JoinProof, JoinTokenView, action::Kind, proof,
};
use allot_client::{Config, ConfigFile, fetch_credentials, secrets, sign_in};
use anyhow::{Context, bail};
use clap::Args;

use crate::{
    arguments::{key_value, lifetime},
    objects::Object,
    output::{self, Cell, Output, Rows},
    session::Session,
};

pub const TOKEN_FLAG: &str = "--join-token";
pub const TOKEN_VARIABLE: &str = "ALLOT_JOIN_TOKEN";
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct NewToken {
    /// At most 30d
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = lifetime)]
    valid_for: u32,
    /// How many nodes may join with it
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    uses: u32,
    /// Set on each node that joins with it
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
}

impl NewToken {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let token = secrets::new_secret(secrets::JOIN_TOKEN)?;
        let command = shlex::try_join(["allot", "agent", "--url", &Session::config()?.config.url, TOKEN_FLAG, &token])?;
        let (hash, labels) = (secrets::hash_secret(&token), self.label.into_iter().collect());
        let create = CreateJoinToken { hash, valid_for_seconds: self.valid_for, uses: self.uses, labels };
        let result = session.send_with_secret([Kind::CreateJoinToken(create)]).await?.pop().unwrap_or_default();
        if !output.is_table() {
            return output.issued(&result, &[("token", token), ("command", command)]);
        }
        result.notes.iter().for_each(|note| output::note(&format!("join token {}: {note}", result.id)));
        output::note("that agent runs containers; add --host-processes for workloads without an image");
        Ok(output::say(&command)?)
    }
}

impl Object for JoinTokenView {
    const TYPE: EntityType = EntityType::JoinToken;

    fn take(answer: Answer) -> Vec<Self> {
        answer.join_tokens
    }
}

impl Rows for JoinTokenView {
    const COLUMNS: &[&str] = &["id", "usesLeft", "expires", "createdBy", "labels"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let labels: Vec<_> = self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let (id, uses, by) = (self.id.into(), self.uses_left.into(), (&self.created_by).into());
        vec![vec![id, uses, Cell::Time(self.expires_at), by, labels.join(", ").into()]]
    }
}

/// How an agent comes by its identity.
#[derive(Args)]
pub struct Joining {
    /// The gateway to join at
    #[arg(long, requires = "join_token")]
    url: Option<String>,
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
                bail!("there is no identity in {}; run the line that `allot node join-token` prints", path.display());
            }
            return Ok(ConfigFile::load(path)?);
        };
        let is_new = !path.exists();
        let mut file = if !is_new {
            ConfigFile::load(path)?
        } else {
            // The key is saved before the cluster hears of it, so that a join whose answer is lost can be finished.
            let file =
                ConfigFile { config: Config::with_new_key(Vec::new(), url.clone()), path: Some(path.to_owned()) };
            file.save().with_context(|| format!("cannot write {}; choose another --dir", path.display()))?;
            file
        };
        if file.config.url != url {
            (file.config.url, file.config.bus, file.config.jwt) = (url, Vec::new(), None);
        }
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
