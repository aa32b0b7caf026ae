//! `allot identity-provider`.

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
    /// Set the secret of Allot's client at the provider, from ALLOT_PROVIDER_SECRET or a prompt
    SetSecret {
        name: String,
        /// The client has none
        #[arg(long)]
        none: bool,
    },
    #[command(flatten)]
    Common(objects::Verb),
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (name, secret) = match self {
            Self::Common(verb) => {
                return verb
                    .run::<IdentityProviderView>(session, output, Kind::DeleteIdentityProvider)
                    .await;
            }
            Self::SetSecret { name, none: true } => (name, None),
            Self::SetSecret { name, none: false } => {
                let secret = prompt::secret("ALLOT_PROVIDER_SECRET", "Client secret")?;
                (
                    name,
                    Some(seal(
                        &status::get(session).await?.sealing_key,
                        Purpose::ClientSecret,
                        secret.trim(),
                    )?),
                )
            }
        };
        output.result(
            &session
                .send_with_secret([Kind::SetProviderSecret(SetProviderSecret { name, secret })])
                .await?,
        )
    }
}

impl Object for IdentityProviderView {
    const TYPE: EntityType = EntityType::IdentityProvider;

    fn take(answer: Answer) -> Vec<Self> {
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
