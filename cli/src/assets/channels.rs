//! `allot channel`.

use std::path::PathBuf;

use allot_bus_schemas::{Channel, ChannelType, EntityType, SetChannel, action::Kind};
use clap::{ArgGroup, Args, Subcommand};

use super::{Common, SCOPE_HELP};
use crate::{arguments::lifetime, output::Output, session::Session};

const EXAMPLES: &str = "Examples:
  allot channel set ops --slack \"$SLACK_URL\" --events node-lost,gpu-fault
  allot channel set ci --scope project/vision --webhook https://ci.example.com/allot --secret-file key.txt
  allot channel set owners --smtp smtp://mail.example.com:587 --from allot@example.com --to-creator \\
    --events failed,evicted,time-limit-near";

#[derive(Subcommand)]
pub enum Verb {
    /// Create or replace one. It is sent a first message at once
    #[command(after_help = EXAMPLES)]
    Set(Box<Setting>),
    #[command(flatten)]
    Common(Common),
}

#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true))]
pub struct Setting {
    /// Its name
    name: String,
    #[arg(long, default_value = "account", help = format!("It hears of what is in this: {SCOPE_HELP}"))]
    scope: String,
    /// For people
    #[arg(long, default_value = "", hide_default_value = true)]
    description: String,
    /// Post each notice here as JSON
    #[arg(long, value_name = "URL", group = "destination")]
    webhook: Option<String>,
    /// Post each message to this incoming webhook of Slack's
    #[arg(long, value_name = "URL", group = "destination")]
    slack: Option<String>,
    /// Send e-mail through this server: smtp://HOST:PORT, or smtps://HOST:PORT for TLS from the start
    #[arg(long, value_name = "URL", group = "destination", requires = "from")]
    smtp: Option<String>,
    /// The sender of e-mail
    #[arg(long, value_name = "ADDRESS")]
    from: Option<String>,
    /// Its recipients
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    to: Vec<String>,
    /// Also send it to each workload's creator
    #[arg(long)]
    to_creator: bool,
    /// At the e-mail server
    #[arg(long)]
    username: Option<String>,
    /// Has that user's password, or the key with which a webhook's bodies are signed; - for standard input
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// submitted, running, completed, failed, stopped, evicted, deleted, time-limit-near, node-lost, node-back, gpu-fault
    /// [default: all]
    #[arg(long, value_name = "EVENT", value_delimiter = ',')]
    events: Vec<String>,
    /// How long before a time limit to warn [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    warn: Option<u32>,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let own = match self {
            Self::Common(verb) => return verb.run(session, output, EntityType::Channel).await,
            Self::Set(setting) => *setting,
        };
        let stated = [
            (ChannelType::Webhook, own.webhook),
            (ChannelType::Slack, own.slack),
            (ChannelType::Email, own.smtp),
        ];
        let (kind, url) =
            stated.into_iter().find_map(|(kind, url)| Some((kind, url?))).unwrap_or_default();
        let channel = Channel {
            r#type: kind.into(),
            events: own.events,
            warn_seconds: own.warn.unwrap_or(0),
            url,
            from: own.from.unwrap_or_default(),
            to: own.to,
            to_creator: own.to_creator,
            username: own.username.unwrap_or_default(),
        };
        let secret =
            own.secret_file.map(|path| super::read_value(&path)).transpose()?.unwrap_or_default();
        let secret = String::from_utf8(secret)?.trim_end_matches(['\r', '\n']).to_owned();
        let set = SetChannel {
            name: own.name,
            scope: own.scope,
            description: own.description,
            channel: Some(channel),
            secret,
        };
        output.result(&session.send([Kind::SetChannel(Box::new(set))]).await?)
    }
}
