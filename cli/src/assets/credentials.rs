//! `allot credential`: secrets that workloads use. Their values can be set but never read back.

use allot_bus_schemas::{CredentialType, EntityType, PERSONAL, SetCredential, action::Kind};
use anyhow::ensure;
use clap::{Args, Subcommand};

use super::{
    common::{CommonVerb, SCOPE_HELP},
    values::Values,
};
use crate::{output::Output, parsers::word, session::Session};

const EXAMPLES: &str = "Examples:
  allot credential create hub --scope project/vision --from-file token=hub.txt
  allot credential create my/wandb --from-env key=WANDB_API_KEY
  allot credential create ngc --scope account --type registry --from-literal url=nvcr.io \\
    --from-literal 'username=$oauthtoken' --from-env password=NGC_KEY";

#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Verb {
    /// Create a credential for every project in or beneath a scope. Name it my/NAME to keep it to
    /// yourself. No command shows its values
    #[command(after_help = EXAMPLES)]
    Create(CredentialFlags),
    /// Change some of a credential's values. Pods that have already started keep the old values
    #[command(after_help = "Example:\n  \
            allot credential update hub --scope project/vision --from-file token=new.txt")]
    Update {
        #[command(flatten)]
        flags: CredentialFlags,
        /// Remove this key from the credential
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
    },
    #[command(flatten)]
    Common(CommonVerb),
}

#[derive(Args)]
pub struct CredentialFlags {
    /// The credential's name, or my/NAME for a personal one
    name: String,
    #[arg(long, help = SCOPE_HELP)]
    scope: Option<String>,
    /// The type, which determines the keys: generic (any keys), registry (url, username and
    /// password), access-key (accessKeyId and secretAccessKey) or ssh-key (privateKey and
    /// knownHosts)
    #[arg(long, value_name = "TYPE", value_parser = word::<CredentialType>)]
    r#type: Option<CredentialType>,
    /// A description for people to read
    #[arg(long)]
    description: Option<String>,
    #[command(flatten)]
    values: Values,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let action = match self {
            Self::Common(verb) => return verb.run(session, output, EntityType::Credential).await,
            Self::Create(flags) => {
                ensure!(
                    flags.scope.is_some() || flags.name.starts_with(PERSONAL),
                    "say whose it is: give --scope, or call it {PERSONAL}{} to keep it to yourself",
                    flags.name
                );
                flags.into_action()?
            }
            Self::Update { flags, remove } => {
                SetCredential { update: true, remove, ..flags.into_action()? }
            }
        };
        output.result(&session.send([Kind::SetCredential(action)]).await?)
    }
}

impl CredentialFlags {
    fn into_action(self) -> anyhow::Result<SetCredential> {
        Ok(SetCredential {
            name: self.name,
            scope: self.scope.unwrap_or_default(),
            description: self.description,
            r#type: self.r#type.unwrap_or_default().into(),
            values: self.values.read()?,
            update: false,
            remove: Vec::new(),
        })
    }
}
