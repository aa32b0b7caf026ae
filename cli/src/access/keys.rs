//! `allot access-key`.

use allot_bus_schemas::{
    AccessKeyName, AccessKeyView, Answer, CreateAccessKey, EntityType, List, action::Kind,
    credentials::ClientId,
};
use allot_client::secrets;
use clap::Subcommand;

use crate::{
    arguments::lifetime,
    objects::{self, Object, ReadVerb},
    output::{Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Make a client id and secret with which a program acts as you
    #[command(after_help = "Example:\n  allot access-key create laptop --valid-for 30d")]
    Create {
        name: String,
        /// [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = lifetime)]
        valid_for: Option<u32>,
    },
    /// List those that you may see
    #[command(alias = "ls")]
    List {
        /// Only this user's
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        at: objects::At,
    },
    /// Show one in full
    Describe {
        name: String,
        /// Whose it is [default: yours]
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        at: objects::At,
    },
    /// Delete one. Its sessions end
    Delete {
        name: String,
        /// Whose it is [default: yours]
        #[arg(long)]
        user: Option<String>,
    },
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (verb, user) = match self {
            Self::List { user, at } => (ReadVerb::List(at), user),
            Self::Describe { name, user, at } => (ReadVerb::Describe { name, at }, user),
            Self::Delete { name, user } => {
                let key = AccessKeyName { name, user: user.unwrap_or_default() };
                return output.result(&session.send([Kind::DeleteAccessKey(key)]).await?);
            }
            Self::Create { name, valid_for } => {
                let secret = secrets::new_secret(secrets::CLIENT_SECRET)?;
                let create = CreateAccessKey {
                    name,
                    hash: secrets::hash_secret(&secret),
                    valid_for_seconds: valid_for.unwrap_or(0),
                };
                let result = session
                    .send_with_secret([Kind::CreateAccessKey(create)])
                    .await?
                    .pop()
                    .unwrap_or_default();
                return output.issued(
                    &result,
                    &[
                        ("clientId", ClientId::AccessKey(result.id).text()),
                        ("clientSecret", secret),
                    ],
                );
            }
        };
        let subject = user.map(|user| format!("user/{user}")).unwrap_or_default();
        verb.run_with::<AccessKeyView>(session, output, List { subject, ..List::default() }).await
    }
}

impl Object for AccessKeyView {
    const TYPE: EntityType = EntityType::AccessKey;

    fn take(answer: Answer) -> Vec<Self> {
        answer.access_keys
    }
}

impl Rows for AccessKeyView {
    const COLUMNS: &[&str] = &["name", "user", "clientId", "expires", "lastUsed"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let times = [Cell::Time(self.expires_at), self.last_used_at.map(Cell::Time).into()];
        vec![
            [&self.name, &self.user, &self.client_id]
                .map(Cell::from)
                .into_iter()
                .chain(times)
                .collect(),
        ]
    }
}
