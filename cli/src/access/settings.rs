//! `allot settings`: the settings that apply to the whole account.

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
    /// Change the account's settings. Those that you do not give keep their values
    #[command(arg_required_else_help = true)]
    Update {
        /// Let only a workload's creator and administrators enter, change or end it
        #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
        restrict_to_creator: Option<bool>,
        /// How long bus credentials and bearer tokens last, from 5s to 1d. At each renewal, the
        /// identity provider must confirm that the user is still signed in. A new account has 15m
        #[arg(long, value_name = "DURATION")]
        token_lifetime: Option<String>,
        /// How long after signing in a user must sign in again, at most a year. A new account has
        /// 7d
        #[arg(long, value_name = "DURATION")]
        session_lifetime: Option<String>,
        /// The longest time for which an access key can be valid, at most ten years. A new account
        /// has 365d
        #[arg(long, value_name = "DURATION")]
        longest_access_key: Option<String>,
    },
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Describe(At { at }) => {
                let answer = session.ask(question::Kind::Settings(GetSettings { at })).await?;
                let settings = answer.settings.unwrap_or_default();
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
        vec![vec![
            Cell::yes_or_no(self.restrict_to_creator()),
            self.token_lifetime().into(),
            self.session_lifetime().into(),
            self.longest_access_key().into(),
        ]]
    }
}
