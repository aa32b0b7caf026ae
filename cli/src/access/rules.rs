//! `allot access-rule`: rules that give a user, group or service account a role in a scope.

use allot_bus_schemas::{
    AccessRuleView, Answer, ApplyAccessRule, EntityType, List, Named, Word, action::Kind,
};
use clap::{Args, Subcommand};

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
        after_help = "Example:\n  \
            allot access-rule create --group vision --role ai-practitioner --scope project/vision"
    )]
    Create {
        #[command(flatten)]
        holder: Holder,
        /// The role to give. `allot role list` lists them
        #[arg(long)]
        role: String,
        /// Where the role applies: account, cluster/NAME, department/NAME or project/NAME
        #[arg(long)]
        scope: String,
    },
    /// List the rules that you are allowed to see
    #[command(alias = "ls")]
    List {
        #[command(flatten)]
        holder: Holder,
        /// List only the rules in this scope or beneath it
        #[arg(long)]
        scope: Option<String>,
        #[command(flatten)]
        at: At,
    },
    /// Show the details of a rule
    Describe {
        /// The rule's id, as `list` shows it
        id: u64,
        #[command(flatten)]
        at: At,
    },
    /// Delete a rule. The access that it gave ends at once
    Delete {
        /// The rule's id, as `list` shows it
        id: u64,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct Holder {
    /// The user who holds the role
    #[arg(long, value_name = "EMAIL")]
    user: Option<String>,
    /// The group that holds the role, as the identity provider names it
    #[arg(long)]
    group: Option<String>,
    /// The service account that holds the role
    #[arg(long, value_name = "NAME")]
    service_account: Option<String>,
}

impl Holder {
    /// Returns the holder as `TYPE/NAME`, or an empty string if no flag names one.
    fn into_filter(self) -> String {
        match self {
            Self { user: Some(name), .. } => format!("user/{name}"),
            Self { group: Some(name), .. } => format!("group/{name}"),
            Self { service_account: Some(name), .. } => format!("service-account/{name}"),
            _ => String::new(),
        }
    }
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let action = match self {
            Self::List { holder, scope, at } => {
                let filter = List {
                    subject: holder.into_filter(),
                    scope: scope.unwrap_or_default(),
                    ..List::default()
                };
                return ReadVerb::List(at)
                    .run_filtered::<AccessRuleView>(session, output, filter)
                    .await;
            }
            Self::Describe { id, at } => {
                return ReadVerb::Describe { name: id.to_string(), at }
                    .run::<AccessRuleView>(session, output)
                    .await;
            }
            Self::Delete { id } => Kind::DeleteAccessRule(Named { name: id.to_string() }),
            Self::Create { holder, role, scope } => Kind::ApplyAccessRule(ApplyAccessRule {
                user: holder.user.unwrap_or_default(),
                group: holder.group.unwrap_or_default(),
                service_account: holder.service_account.unwrap_or_default(),
                role,
                scope,
            }),
        };
        output.result(&session.send([action]).await?)
    }
}

/// Lists the active rules as "ROLE in SCOPE".
pub fn roles_of(rules: &[AccessRuleView]) -> Cell {
    let active = rules.iter().filter(|rule| rule.active);
    Cell::joined(active.map(|rule| format!("{} in {}", rule.role, rule.scope)))
}

impl Object for AccessRuleView {
    const TYPE: EntityType = EntityType::AccessRule;

    fn from_answer(answer: Answer) -> Vec<Self> {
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
