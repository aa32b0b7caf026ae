//! `allot channel`: the destinations to which the cluster sends notifications.

use std::path::PathBuf;

use allot_bus_schemas::{Channel, ChannelType, EntityType, SetChannel, action::Kind};
use clap::{ArgGroup, Args, Subcommand};

use super::{common::CommonVerb, values::read_value};
use crate::{output::Output, parsers::positive_seconds, session::Session};

const EXAMPLES: &str = "Examples:
  allot channel set ops --slack \"$SLACK_URL\" --events node-lost,gpu-fault
  allot channel set ci --scope project/vision --webhook https://ci.example.com/allot \\
    --secret-file key.txt
  allot channel set owners --smtp smtp://mail.example.com:587 --from allot@example.com \\
    --to-creator --events failed,evicted,time-limit-near";

#[derive(Subcommand)]
pub enum Verb {
    /// Create or replace a channel, and send it a first message at once
    #[command(after_help = EXAMPLES)]
    Set(Box<ChannelFlags>),
    #[command(flatten)]
    Common(CommonVerb),
}

#[derive(Args)]
#[command(group = ArgGroup::new("destination").required(true))]
pub struct ChannelFlags {
    /// The channel's name
    name: String,
    /// Notify about events in this scope: account, cluster/NAME, department/NAME or project/NAME
    #[arg(long, default_value = "account")]
    scope: String,
    /// A description for people to read
    #[arg(long, default_value = "", hide_default_value = true)]
    description: String,
    /// Post each notification to this URL as JSON
    #[arg(long, value_name = "URL", group = "destination")]
    webhook: Option<String>,
    /// Post each notification to this Slack incoming webhook
    #[arg(long, value_name = "URL", group = "destination")]
    slack: Option<String>,
    /// Send e-mail through this server: smtp://HOST:PORT, or smtps://HOST:PORT to use TLS from the
    /// start
    #[arg(long, value_name = "URL", group = "destination", requires = "from")]
    smtp: Option<String>,
    /// The address that e-mail is sent from
    #[arg(long, value_name = "ADDRESS")]
    from: Option<String>,
    /// The addresses that e-mail is sent to, separated by commas
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    to: Vec<String>,
    /// Also send e-mail about a workload to the user who created it
    #[arg(long)]
    to_creator: bool,
    /// The user name for signing in to the e-mail server
    #[arg(long)]
    username: Option<String>,
    /// A file with the e-mail password, or with the key that signs a webhook's requests. Use `-`
    /// for standard input
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// The events to notify about, separated by commas: submitted, running, completed, failed,
    /// stopped, evicted, deleted, time-limit-near, node-lost, node-back, gpu-fault [default: all]
    #[arg(long, value_name = "EVENT", value_delimiter = ',')]
    events: Vec<String>,
    /// How long before a workload's time limit to send time-limit-near [default: 30m]
    #[arg(long, value_name = "DURATION", value_parser = positive_seconds)]
    warn: Option<u32>,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Common(verb) => verb.run(session, output, EntityType::Channel).await,
            Self::Set(flags) => output.result(&session.send([flags.into_action()?]).await?),
        }
    }
}

impl ChannelFlags {
    fn into_action(self) -> anyhow::Result<Kind> {
        // Clap makes sure that exactly one destination is given.
        let (channel_type, url) = if let Some(url) = self.webhook {
            (ChannelType::Webhook, url)
        } else if let Some(url) = self.slack {
            (ChannelType::Slack, url)
        } else {
            (ChannelType::Email, self.smtp.unwrap_or_default())
        };
        let channel = Channel {
            r#type: channel_type.into(),
            events: self.events,
            warn_seconds: self.warn.unwrap_or(0),
            url,
            from: self.from.unwrap_or_default(),
            to: self.to,
            to_creator: self.to_creator,
            username: self.username.unwrap_or_default(),
        };
        let secret = match self.secret_file {
            Some(path) => String::from_utf8(read_value(&path)?)?,
            None => String::new(),
        };
        Ok(Kind::SetChannel(Box::new(SetChannel {
            name: self.name,
            scope: self.scope,
            description: self.description,
            channel: Some(channel),
            secret: secret.trim_end_matches(['\r', '\n']).to_owned(),
        })))
    }
}
