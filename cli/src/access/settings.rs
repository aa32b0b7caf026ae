//! `allot settings`.

use allot_bus_schemas::{AccountSettings, GetSettings, action, question};
use clap::Subcommand;

use crate::{
    objects::At,
    output::{self, Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Show the account's settings
    #[command(alias = "list")]
    Describe(At),
    /// Change them. What is not given stays
    #[command(arg_required_else_help = true)]
    Update {
        /// Keep entering, changing and ending a workload to its creator and administrators
        #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        restrict_to_creator: Option<bool>,
        /// Of bus credentials and bearer tokens; the identity provider is asked again at each renewal
        #[arg(long, value_name = "DURATION")]
        token_lifetime: Option<String>,
        /// From signing in until having to sign in again
        #[arg(long, value_name = "DURATION")]
        session_lifetime: Option<String>,
        #[arg(long, value_name = "DURATION")]
        longest_access_key: Option<String>,
    },
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Describe(At { at }) => {
                let settings = session
                    .ask(question::Kind::Settings(GetSettings { at }))
                    .await?
                    .settings
                    .unwrap_or_default();
                let values = settings.rows().into_iter().flatten();
                output.one(&settings, || {
                    output::facts(AccountSettings::COLUMNS.iter().copied().zip(values))
                })
            }
            Self::Update {
                restrict_to_creator,
                token_lifetime,
                session_lifetime,
                longest_access_key,
            } => {
                let update = AccountSettings {
                    restrict_to_creator,
                    token_lifetime,
                    session_lifetime,
                    longest_access_key,
                };
                output.result(&session.send([action::Kind::UpdateSettings(update)]).await?)
            }
        }
    }
}

impl Rows for AccountSettings {
    const COLUMNS: &[&str] =
        &["restrictToCreator", "tokenLifetime", "sessionLifetime", "longestAccessKey"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let times = [self.token_lifetime(), self.session_lifetime(), self.longest_access_key()]
            .map(Cell::from);
        vec![[Cell::yes_or_no(self.restrict_to_creator())].into_iter().chain(times).collect()]
    }
}
