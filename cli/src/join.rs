//! The token that an administrator makes for nodes to join with.

use allot_bus_schemas::{Answer, CreateJoinToken, EntityType, JoinTokenView, action::Kind};
use allot_client::secrets;
use clap::Args;

use crate::{
    arguments::{key_value, lifetime},
    objects::Object,
    output::{self, Cell, Output, Rows},
    session::Session,
};

pub const TOKEN_FLAG: &str = "--join-token";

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
        let own = Session::config()?.config;
        let command = shlex::try_join(["allot", "agent", "--url", &own.url, TOKEN_FLAG, &token])?;
        let (hash, labels) = (secrets::hash_secret(&token), self.label.into_iter().collect());
        let create =
            CreateJoinToken { hash, valid_for_seconds: self.valid_for, uses: self.uses, labels };
        let result = session
            .send_with_secret([Kind::CreateJoinToken(create)])
            .await?
            .pop()
            .unwrap_or_default();
        if !output.is_table() {
            return output.issued(&result, &[("token", token), ("command", command)]);
        }
        result
            .notes
            .iter()
            .for_each(|note| output::note(&format!("join token {}: {note}", result.id)));
        if !own.ca.is_empty() {
            output::note(
                "if the gateway's authority is private, copy its ca.pem to the node, and add --ca-file",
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

    fn take(answer: Answer) -> Vec<Self> {
        answer.join_tokens
    }
}

impl Rows for JoinTokenView {
    const COLUMNS: &[&str] = &["id", "usesLeft", "expires", "createdBy", "labels"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let labels: Vec<_> =
            self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let (id, uses, by) = (self.id.into(), self.uses_left.into(), (&self.created_by).into());
        vec![vec![id, uses, Cell::Time(self.expires_at), by, labels.join(", ").into()]]
    }
}
