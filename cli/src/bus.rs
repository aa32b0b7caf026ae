//! `allot bus`: what another NATS client needs.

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
    arguments::lifetime,
    output::{self, Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Make credentials with which any NATS client acts as you for a while
    #[command(after_help = "Example:\n  allot bus credentials --file me.creds -o json > bus.json")]
    Credentials {
        /// Write the JWT and the key here, as a NATS credentials file, instead of printing them
        #[arg(long, value_name = "FILE")]
        file: Option<PathBuf>,
        /// At most 24h
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = lifetime)]
        valid_for: u32,
    },
    /// Print the path of a nats-server that is new enough, and fetch one first if there is none
    #[cfg(feature = "server")]
    Server,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Access {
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
                Self::credentials(file, valid_for, session, output).await
            }
            #[cfg(feature = "server")]
            Self::Server => crate::up::nats_server::show(output),
        }
    }

    async fn credentials(
        file: Option<PathBuf>,
        valid_for: u32,
        session: &Session,
        output: Output,
    ) -> anyhow::Result<()> {
        let file = file.map(std::path::absolute).transpose()?;
        // A login that could not be saved would be valid all the same.
        if let Some(folder) = file.as_ref().and_then(|path| path.parent()) {
            tempfile::tempfile_in(folder).with_context(|| {
                format!("cannot write in {}; choose another file", folder.display())
            })?;
        }
        let config = Session::config()?.config.with_another_key();
        let login = config.login()?;
        session
            .send([Kind::CreateLogin(CreateLogin {
                login: login.clone(),
                valid_for_seconds: valid_for,
            })])
            .await?;
        let credentials = fetch_credentials(&config).await?;

        if let Some(path) = &file {
            let block = |title: &str, text: &str| {
                format!("-----BEGIN {title}-----\n{text}\n------END {title}------\n")
            };
            let text =
                [block("NATS USER JWT", &credentials.jwt), block("USER NKEY SEED", &config.seed)]
                    .join("\n");
            write_private(path, text.as_bytes())
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let access = Access {
            servers: config.bus,
            inbox_prefix: subjects::inbox_prefix(&login),
            command_subject: subjects::request(&login, BusVerb::Command, Format::Json),
            query_subject: subjects::request(&login, BusVerb::Query, Format::Json),
            login,
            expires_at: format_time(credentials.expires_at),
            jwt: file.is_none().then_some(credentials.jwt),
            seed: file.is_none().then_some(config.seed),
            file,
        };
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
        output.one(&access, || {
            output::facts(labels.into_iter().zip(access.rows().into_iter().flatten()))
        })
    }
}

impl Rows for Access {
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
        let always = [
            &self.servers.join(","),
            &self.login,
            &self.inbox_prefix,
            &self.command_subject,
            &self.query_subject,
            &self.expires_at,
        ];
        let file = self.file.as_ref().map(|path| path.display().to_string());
        vec![
            always
                .map(Cell::from)
                .into_iter()
                .chain([file.into(), self.jwt.as_ref().into(), self.seed.as_ref().into()])
                .collect(),
        ]
    }
}
