//! `allot bus`: credentials for other NATS clients, and the path of a NATS server.

use std::path::PathBuf;

use allot_bus_schemas::{
    CreateLogin,
    action::Kind,
    subjects::{self, Format, Verb as BusVerb},
    units::format_time,
};
use allot_client::{fetch_credentials, write_private};
use anyhow::Context;
use clap::Subcommand;
use serde::Serialize;

use crate::{
    output::{self, Cell, Output, Rows},
    parsers::positive_seconds,
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Create temporary credentials with which any NATS client can act as you
    #[command(after_help = "Example:\n  allot bus credentials --file me.creds -o json > bus.json")]
    Credentials {
        /// Write the JWT and the key to this file in NATS credentials format, instead of printing
        /// them
        #[arg(long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// How long the credentials are valid, at most 24h
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = positive_seconds)]
        valid_for: u32,
    },
    /// Print the path of a supported nats-server, after downloading one if there is none
    #[cfg(feature = "server")]
    Server,
}

/// Everything that a NATS client needs in order to connect and send requests.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConnectionDetails {
    servers: Vec<String>,
    login: String,
    inbox_prefix: String,
    command_subject: String,
    query_subject: String,
    expires_at: String,
    file: Option<PathBuf>,
    jwt: Option<String>,
    seed: Option<String>,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Credentials { file, valid_for } => {
                create_credentials(file, valid_for, session, output).await
            }
            #[cfg(feature = "server")]
            Self::Server => {
                let server = ServerPath { path: allot_deploy::nats_server::find()? };
                output.one(&server, || server.path.display().to_string())
            }
        }
    }
}

async fn create_credentials(
    file: Option<PathBuf>,
    valid_for_seconds: u32,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let file = file.map(std::path::absolute).transpose()?;
    // Check first that the file can be written, so that the cluster does not register a key that is
    // then lost.
    if let Some(folder) = file.as_ref().and_then(|path| path.parent()) {
        tempfile::tempfile_in(folder).with_context(|| {
            format!("cannot write in {}; choose another file", folder.display())
        })?;
    }
    let config = Session::config()?.config.with_another_key();
    let login = config.login()?;
    session
        .send([Kind::CreateLogin(CreateLogin { login: login.clone(), valid_for_seconds })])
        .await?;
    let credentials = fetch_credentials(&config).await?;

    let mut details = ConnectionDetails {
        servers: config.bus,
        inbox_prefix: subjects::inbox_prefix(&login),
        command_subject: subjects::request(&login, BusVerb::Command, Format::Json),
        query_subject: subjects::request(&login, BusVerb::Query, Format::Json),
        login,
        expires_at: format_time(credentials.expires_at),
        file,
        jwt: None,
        seed: None,
    };
    if let Some(path) = &details.file {
        let block = |title: &str, text: &str| {
            format!("-----BEGIN {title}-----\n{text}\n------END {title}------\n")
        };
        let text =
            [block("NATS USER JWT", &credentials.jwt), block("USER NKEY SEED", &config.seed)]
                .join("\n");
        write_private(path, text.as_bytes())
            .with_context(|| format!("cannot write {}", path.display()))?;
    } else {
        details.jwt = Some(credentials.jwt);
        details.seed = Some(config.seed);
    }
    let labels = [
        "Servers",
        "Login",
        "Inbox prefix",
        "Commands",
        "Queries",
        "Expires",
        "File",
        "JWT",
        "Seed",
    ];
    output.one(&details, || {
        output::facts(labels.into_iter().zip(details.rows().into_iter().flatten()))
    })
}

#[cfg(feature = "server")]
#[derive(Serialize)]
struct ServerPath {
    path: PathBuf,
}

#[cfg(feature = "server")]
impl Rows for ServerPath {
    const COLUMNS: &[&str] = &["path"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![self.path.display().to_string().into()]]
    }
}

impl Rows for ConnectionDetails {
    const COLUMNS: &[&str] = &[
        "servers",
        "login",
        "inboxPrefix",
        "commandSubject",
        "querySubject",
        "expiresAt",
        "file",
        "jwt",
        "seed",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.servers.join(",").into(),
            (&self.login).into(),
            (&self.inbox_prefix).into(),
            (&self.command_subject).into(),
            (&self.query_subject).into(),
            (&self.expires_at).into(),
            self.file.as_ref().map(|path| path.display().to_string()).into(),
            self.jwt.as_ref().into(),
            self.seed.as_ref().into(),
        ]]
    }
}
