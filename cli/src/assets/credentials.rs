//! `allot credential`.

use allot_bus_schemas::{CredentialType, EntityType, PERSONAL, SetCredential, action::Kind};
use anyhow::ensure;
use clap::{Args, Subcommand};

use super::{Common, SCOPE_HELP, Values};
use crate::{arguments::word, output::Output, session::Session};

const EXAMPLES: &str = "Examples:
  allot credential create hub --scope project/vision --from-file token=hub.txt
  allot credential create my/wandb --from-env key=WANDB_API_KEY
  allot credential create ngc --scope account --type registry --from-literal url=nvcr.io \\
    --from-literal 'username=$oauthtoken' --from-env password=NGC_KEY";

#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Verb {
    /// Create one for every project in or beneath a scope, or as my/NAME for you alone. Nothing shows its values
    #[command(after_help = EXAMPLES)]
    Create(Setting),
    /// Change some of its values, for the pods that start from now on
    #[command(
        after_help = "Example:\n  allot credential update hub --scope project/vision --from-file token=new.txt"
    )]
    Update {
        #[command(flatten)]
        setting: Setting,
        /// Take this key away
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
    },
    #[command(flatten)]
    Common(Common),
}

#[derive(Args)]
pub struct Setting {
    /// Its name
    name: String,
    #[arg(long, help = SCOPE_HELP)]
    scope: Option<String>,
    /// generic; registry, with the keys url, username and password; access-key, with accessKeyId and secretAccessKey;
    /// or ssh-key, with privateKey and knownHosts
    #[arg(long, value_name = "TYPE", value_parser = word::<CredentialType>)]
    r#type: Option<CredentialType>,
    /// For people
    #[arg(long)]
    description: Option<String>,
    #[command(flatten)]
    values: Values,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (Setting { name, scope, r#type, description, values }, update, remove) = match self {
            Self::Common(verb) => return verb.run(session, output, EntityType::Credential).await,
            Self::Create(setting) => (setting, false, Vec::new()),
            Self::Update { setting, remove } => (setting, true, remove),
        };
        ensure!(
            update || scope.is_some() || name.starts_with(PERSONAL),
            "say whose it is: give --scope, or call it {PERSONAL}{name} to keep it to yourself"
        );
        let (scope, r#type, values) =
            (scope.unwrap_or_default(), r#type.unwrap_or_default().into(), values.read()?);
        let set = SetCredential { name, scope, description, r#type, values, update, remove };
        output.result(&session.send([Kind::SetCredential(set)]).await?)
    }
}
