//! `allot access-rule`.

use allot_bus_schemas::{
    AccessRuleView, Answer, ApplyAccessRule, EntityType, List, Named, Word, action::Kind,
};
use clap::{Args, Subcommand};

use super::joined;
use crate::{
    objects::{At, Object, ReadVerb},
    output::{Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Give a user, group or service account a role in a scope
    #[command(
        mut_group("Holder", |group| group.required(true)),
        after_help = "Example:\n  allot access-rule create --group vision --role ai-practitioner --scope project/vision"
    )]
    Create {
        #[command(flatten)]
        holder: Holder,
        /// One from `allot role list`
        #[arg(long)]
        role: String,
        /// account, cluster/NAME, department/NAME or project/NAME
        #[arg(long)]
        scope: String,
    },
    /// List those that you may see
    #[command(alias = "ls")]
    List {
        #[command(flatten)]
        holder: Holder,
        /// Only those in this scope or beneath it
        #[arg(long)]
        scope: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show one in full
    Describe {
        id: u64,
        #[command(flatten)]
        at: At,
    },
    /// Delete one. That takes effect at once
    Delete { id: u64 },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Holder {
    #[arg(long, value_name = "EMAIL")]
    user: Option<String>,
    /// As the identity provider names it
    #[arg(long)]
    group: Option<String>,
    #[arg(long, value_name = "NAME")]
    service_account: Option<String>,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let action = match self {
            Self::List { holder: Holder { user, group, service_account }, scope, at } => {
                let stated =
                    [("user", user), ("group", group), ("service-account", service_account)];
                let subject =
                    stated.into_iter().find_map(|(kind, name)| Some(format!("{kind}/{}", name?)));
                let filter = List {
                    subject: subject.unwrap_or_default(),
                    scope: scope.unwrap_or_default(),
                    ..List::default()
                };
                return ReadVerb::List(at)
                    .run_with::<AccessRuleView>(session, output, filter)
                    .await;
            }
            Self::Describe { id, at } => {
                return ReadVerb::Describe { name: id.to_string(), at }
                    .run::<AccessRuleView>(session, output)
                    .await;
            }
            Self::Delete { id } => Kind::DeleteAccessRule(Named { name: id.to_string() }),
            Self::Create { holder: Holder { user, group, service_account }, role, scope } => {
                let [user, group, service_account] =
                    [user, group, service_account].map(Option::unwrap_or_default);
                Kind::ApplyAccessRule(ApplyAccessRule { user, group, service_account, role, scope })
            }
        };
        output.result(&session.send([action]).await?)
    }
}

pub fn roles_of(rules: &[AccessRuleView]) -> Cell {
    joined(
        &rules
            .iter()
            .filter(|rule| rule.active)
            .map(|rule| format!("{} in {}", rule.role, rule.scope))
            .collect::<Vec<_>>(),
    )
}

impl Object for AccessRuleView {
    const TYPE: EntityType = EntityType::AccessRule;

    fn take(answer: Answer) -> Vec<Self> {
        answer.access_rules
    }
}

impl Rows for AccessRuleView {
    const COLUMNS: &[&str] = &["id", "type", "subject", "role", "scope", "createdBy", "created"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.id.into(),
            self.subject_type().word().into(),
            (&self.subject).into(),
            format!("{}{}", self.role, if self.active { "" } else { " (disabled)" }).into(),
            (&self.scope).into(),
            (&self.created_by).into(),
            Cell::Time(self.created_at),
        ]]
    }
}
