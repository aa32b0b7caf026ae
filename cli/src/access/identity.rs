//! `allot whoami` and `allot auth`: who the caller is, and a token that proves it.

use allot_bus_schemas::{GetIdentity, Identity, Refusal, Word, question, units::format_time};
use allot_client::{Client, ConfigFile, fetch_token};
use clap::Subcommand;
use serde::Serialize;

use super::rules::roles_of;
use crate::{
    output::{self, Cell, Output, Rows},
    session::Session,
};

/// Asks the cluster whom the configuration signs in as.
pub(super) async fn fetch(config: impl Into<ConfigFile>) -> Result<Identity, Refusal> {
    let mut file = config.into();
    // The caller may have lost access to the cluster that `allot cluster set` chose, so that choice
    // is ignored. An identity belongs to the whole account anyway.
    file.config.cluster.clear();
    let client = Client::connect(file).await?;
    let answer = client.ask_all(question::Kind::Identity(GetIdentity {})).await?;
    Ok(answer.identity.unwrap_or_default())
}

pub async fn whoami(output: Output) -> anyhow::Result<()> {
    let identity = fetch(Session::config()?).await?;
    print(&identity, output)
}

pub(super) fn print(identity: &Identity, output: Output) -> anyhow::Result<()> {
    if !identity.groups_warning.is_empty() {
        output::note(&format!("warning: {}", identity.groups_warning));
    }
    output.one(identity, || to_text(identity))
}

fn to_text(identity: &Identity) -> String {
    let facts = output::facts([
        ("Signed in as", (&identity.name).into()),
        ("Type", identity.r#type().word().into()),
        ("By", identity.method().word().into()),
        ("Until", identity.session_ends_at.map(Cell::Time).into()),
        ("UID", identity.runs_as_uid.into()),
        ("GID", identity.gid.into()),
        ("Groups", Cell::joined(&identity.groups)),
    ]);
    if identity.rules.is_empty() {
        return format!("{facts}\n\nYou have no role yet. An administrator can give you one.");
    }
    format!("{facts}\n\n{}", output::table(&identity.rules))
}

impl Rows for Identity {
    const COLUMNS: &[&str] = &["name", "type", "method", "sessionEndsAt", "groups", "roles"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            self.r#type().word().into(),
            self.method().word().into(),
            self.session_ends_at.map(Cell::Time).into(),
            Cell::joined(&self.groups),
            roles_of(&self.rules),
        ]]
    }
}

#[derive(Subcommand)]
pub enum AuthVerb {
    /// Print a short-lived token that acts as you, for an `Authorization: Bearer` header
    GetToken,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Token {
    access_token: String,
    expires_at: String,
}

impl Rows for Token {
    const COLUMNS: &[&str] = &["accessToken", "expiresAt"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.access_token).into(), (&self.expires_at).into()]]
    }
}

impl AuthVerb {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let credentials = fetch_token(&Session::config()?.config).await?;
        let token = Token {
            access_token: credentials.jwt,
            expires_at: format_time(credentials.expires_at),
        };
        output.one(&token, || token.access_token.clone())
    }
}
