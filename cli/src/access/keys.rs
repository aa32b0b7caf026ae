//! `allot access-key`: client ids and secrets with which a program acts as a user.

use allot_bus_schemas::{
    AccessKeyName, AccessKeyView, Answer, CreateAccessKey, EntityType, List, action::Kind,
    credentials::ClientId,
};
use allot_client::secrets;
use clap::Subcommand;

use crate::{
    objects::{self, Object, ReadVerb},
    output::{Cell, Output, Rows},
    parsers::positive_seconds,
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Create a client id and secret with which a program can act as you
    #[command(after_help = "Example:\n  allot access-key create laptop --valid-for 30d")]
    Create {
        /// A name for the key
        name: String,
        /// How long the key is valid, such as 30d [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = positive_seconds)]
        valid_for: Option<u32>,
    },
    /// List the keys that you are allowed to see
    #[command(alias = "ls")]
    List {
        /// List only this user's keys
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        at: objects::At,
    },
    /// Show the details of a key
    Describe {
        /// The key's name
        name: String,
        /// The user who owns the key [default: you]
        #[arg(long)]
        user: Option<String>,
        #[command(flatten)]
        at: objects::At,
    },
    /// Delete a key, and end the sessions that were opened with it
    Delete {
        /// The key's name
        name: String,
        /// The user who owns the key [default: you]
        #[arg(long)]
        user: Option<String>,
    },
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Create { name, valid_for } => create(name, valid_for, session, output).await,
            Self::List { user, at } => read(ReadVerb::List(at), user, session, output).await,
            Self::Describe { name, user, at } => {
                read(ReadVerb::Describe { name, at }, user, session, output).await
            }
            Self::Delete { name, user } => {
                let key = AccessKeyName { name, user: user.unwrap_or_default() };
                output.result(&session.send([Kind::DeleteAccessKey(key)]).await?)
            }
        }
    }
}

async fn create(
    name: String,
    valid_for_seconds: Option<u32>,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let secret = secrets::new_secret(secrets::CLIENT_SECRET)?;
    let action = Kind::CreateAccessKey(CreateAccessKey {
        name,
        hash: secrets::hash_secret(&secret),
        valid_for_seconds: valid_for_seconds.unwrap_or(0),
    });
    let result = session.send_with_secret([action]).await?.pop().unwrap_or_default();
    let client_id = ClientId::AccessKey(result.id).text();
    output.issued(&result, &[("clientId", client_id), ("clientSecret", secret)])
}

async fn read(
    verb: ReadVerb,
    user: Option<String>,
    session: &Session,
    output: Output,
) -> anyhow::Result<()> {
    let subject = user.map(|user| format!("user/{user}")).unwrap_or_default();
    verb.run_filtered::<AccessKeyView>(session, output, List { subject, ..List::default() }).await
}

impl Object for AccessKeyView {
    const TYPE: EntityType = EntityType::AccessKey;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.access_keys
    }
}

impl Rows for AccessKeyView {
    const COLUMNS: &[&str] = &["name", "user", "clientId", "expires", "lastUsed"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            (&self.user).into(),
            (&self.client_id).into(),
            Cell::Time(self.expires_at),
            self.last_used_at.map(Cell::Time).into(),
        ]]
    }
}
