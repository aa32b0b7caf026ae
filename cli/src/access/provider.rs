//! `allot identity-provider`: the OpenID Connect provider that is used for single sign-on.

use allot_bus_schemas::{
    Answer, EntityType, IdentityProviderView, SetProviderSecret, action::Kind,
};
use allot_client::secrets::{Purpose, seal};
use clap::Subcommand;

use super::prompt;
use crate::{
    objects::{self, Object},
    output::{Cell, Output, Rows},
    session::Session,
    status,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Set the client secret with which Allot signs in to the provider. The secret is read from
    /// ALLOT_PROVIDER_SECRET or a prompt
    SetSecret {
        /// The provider's name
        name: String,
        /// Remove the secret, for a client that does not have one
        #[arg(long)]
        none: bool,
    },
    #[command(flatten)]
    Common(objects::Verb),
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Common(verb) => {
                verb.run::<IdentityProviderView>(session, output, Kind::DeleteIdentityProvider)
                    .await
            }
            Self::SetSecret { name, none } => {
                let mut secret = None;
                if !none {
                    let plaintext = prompt::secret("ALLOT_PROVIDER_SECRET", "Client secret")?;
                    let sealing_key = status::get(session).await?.sealing_key;
                    secret = Some(seal(&sealing_key, Purpose::ClientSecret, plaintext.trim())?);
                }
                let action = Kind::SetProviderSecret(SetProviderSecret { name, secret });
                output.result(&session.send_with_secret([action]).await?)
            }
        }
    }
}

impl Object for IdentityProviderView {
    const TYPE: EntityType = EntityType::IdentityProvider;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.identity_providers
    }
}

impl Rows for IdentityProviderView {
    const COLUMNS: &[&str] = &["name", "issuer", "clientId", "hasSecret"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let settings = self.settings.clone().unwrap_or_default();
        vec![vec![
            (&self.name).into(),
            settings.issuer.into(),
            settings.client_id.into(),
            Cell::yes_or_no(self.has_secret),
        ]]
    }
}
