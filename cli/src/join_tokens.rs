//! `allot node join-token`: creates the tokens with which machines join a cluster.

use allot_bus_schemas::{Answer, CreateJoinToken, EntityType, JoinTokenView, action::Kind};
use allot_client::secrets;
use clap::Args;

use crate::{
    objects::Object,
    output::{self, Cell, Output, Rows},
    parsers::{key_value, positive_seconds},
    session::Session,
};

pub const TOKEN_FLAG: &str = "--join-token";

#[derive(Args)]
pub struct NewJoinToken {
    /// How long the token is valid, at most 30d
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = positive_seconds)]
    valid_for: u32,
    /// The number of nodes that can join with the token
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = 1,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    uses: u32,
    /// Set this label on each node that joins with the token
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    label: Vec<(String, String)>,
}

impl NewJoinToken {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let token = secrets::new_secret(secrets::JOIN_TOKEN)?;
        let config = Session::config()?.config;
        let command =
            shlex::try_join(["allot", "agent", "--url", &config.url, TOKEN_FLAG, &token])?;
        let action = Kind::CreateJoinToken(CreateJoinToken {
            hash: secrets::hash_secret(&token),
            valid_for_seconds: self.valid_for,
            uses: self.uses,
            labels: self.label.into_iter().collect(),
        });
        let result = session.send_with_secret([action]).await?.pop().unwrap_or_default();
        if !output.is_table() {
            return output.issued(&result, &[("token", token), ("command", command)]);
        }
        // Only the command goes to standard output, so that it can be piped to a shell on the node.
        for note in &result.notes {
            output::note(&format!("join token {}: {note}", result.id));
        }
        if !config.ca.is_empty() {
            output::note(
                "if the gateway's authority is private, copy its ca.pem to the node, and add \
                 --ca-file",
            );
        }
        output::note(
            "that agent runs containers; add --host-processes for workloads without an image",
        );
        Ok(output::say(&command)?)
    }
}

impl Object for JoinTokenView {
    const TYPE: EntityType = EntityType::JoinToken;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.join_tokens
    }
}

impl Rows for JoinTokenView {
    const COLUMNS: &[&str] = &["id", "usesLeft", "expires", "createdBy", "labels"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.id.into(),
            self.uses_left.into(),
            Cell::Time(self.expires_at),
            (&self.created_by).into(),
            Cell::joined(self.labels.iter().map(|(key, value)| format!("{key}={value}"))),
        ]]
    }
}
