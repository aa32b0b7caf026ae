//! `allot agent`: runs a node's agent, or one of the tools that check a node.

mod join;
mod location;
mod tools;

use std::{env, os::unix::process::CommandExt, process::Command};

use allot_node_agent::{Node, Pods, Runtime, Settings};
use anyhow::Context;
use clap::Args;
use join::{JoinFlags, TOKEN_VARIABLE};
use location::Location;
use tools::{NodeReport, Tool};

use crate::join_tokens::TOKEN_FLAG;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Agent {
    #[command(subcommand)]
    pub tool: Option<Tool>,
    #[command(flatten)]
    join: JoinFlags,
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    settings: Box<Settings>,
}

impl Agent {
    /// If the join token is on the command line, executes this program again with the token in the
    /// environment instead. Workloads can read the agent's command line, but not its environment.
    pub fn hide_token(&self) -> anyhow::Result<()> {
        let mut arguments: Vec<_> = env::args_os().collect();
        let flag_index = arguments
            .iter()
            .position(|argument| argument.as_encoded_bytes().starts_with(TOKEN_FLAG.as_bytes()));
        let (Some(flag_index), Some(token)) = (flag_index, self.join.token()) else {
            return Ok(());
        };
        // `--join-token=TOKEN` is one argument, and `--join-token TOKEN` is two.
        if arguments.remove(flag_index) == TOKEN_FLAG {
            arguments.remove(flag_index);
        }
        let error = Command::new(env::current_exe()?)
            .arg0(&arguments[0])
            .args(&arguments[1..])
            .env(TOKEN_VARIABLE, token)
            .exec();
        Err(error).context("cannot restart the agent to hide its join token")
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut identity = self.location.into_identity()?;
        // The pods' folder is opened before joining, so that a machine that cannot run pods does
        // not use up a token.
        let pods = Pods::open(&identity.folder)?;
        let config = self.join.load_or_join(&identity.file).await?;
        identity.login = config.config.login()?;
        self.settings.find_address(&config.config.bus);
        self.settings.open_gateway_to_pods(&config.config.url);
        let is_personal = self.settings.is_personal();
        let node = Node::open(*self.settings, identity, pods).await?;
        // The agents of `allot up` share the user's terminal, and would clutter it.
        if !is_personal {
            eprintln!("{}", NodeReport::new(node.inventory().borrow().clone()).to_text());
        }
        allot_node_agent::run(config, Runtime::Host(node)).await
    }
}
