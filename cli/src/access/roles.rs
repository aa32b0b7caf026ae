//! `allot role`.

use allot_bus_schemas::{Answer, ApplyRole, EntityType, RoleView, UpdateRole, action::Kind};
use allot_domain::access::PERMISSION_SETS;
use clap::{Args, Subcommand};
use serde::Serialize;

use super::joined;
use crate::{
    objects::{self, Object},
    output::{self, Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Create a custom role
    #[command(
        after_help = "Example:\n  allot role create on-call --permission-sets nodesMaintenanceAccess,workloadReadAccess"
    )]
    Create(Definition),
    /// Change a custom role. What is not given stays
    Update(Definition),
    /// Make a custom role's rules give nothing, and refuse new ones
    Disable { name: String },
    /// Undo that
    Enable { name: String },
    /// List the sets that custom roles are made of
    PermissionSets,
    #[command(flatten)]
    Common(objects::Verb),
}

#[derive(Args)]
pub struct Definition {
    name: String,
    #[arg(long, alias = "permission-set", value_name = "SETS", value_delimiter = ',')]
    permission_sets: Vec<String>,
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let switch = |name, disabled| {
            Kind::UpdateRole(UpdateRole { name, disabled: Some(disabled), ..UpdateRole::default() })
        };
        let action = match self {
            Self::Common(verb) => {
                return verb.run::<RoleView>(session, output, Kind::DeleteRole).await;
            }
            Self::PermissionSets => {
                let sets = PERMISSION_SETS.iter().map(|(name, set)| PermissionSet {
                    name,
                    permissions: set.iter().map(|permission| permission.to_string()).collect(),
                });
                return output.list(&sets.collect::<Vec<_>>());
            }
            Self::Create(Definition { name, permission_sets, description }) => {
                let description = description.unwrap_or_default();
                Kind::ApplyRole(ApplyRole {
                    name,
                    description,
                    permission_sets,
                    disabled: None,
                    create_only: true,
                })
            }
            Self::Update(Definition { name, permission_sets, description }) => {
                let stated = description.is_some() || !permission_sets.is_empty();
                anyhow::ensure!(
                    stated,
                    "there is nothing to change; give --permission-sets or --description"
                );
                Kind::UpdateRole(UpdateRole { name, description, permission_sets, disabled: None })
            }
            Self::Disable { name } => switch(name, true),
            Self::Enable { name } => switch(name, false),
        };
        output.result(&session.send([action]).await?)
    }
}

/// Each noun with its verbs, which come together.
fn by_noun(permissions: &[String]) -> Vec<(&str, Vec<&str>)> {
    let pairs: Vec<_> =
        permissions.iter().filter_map(|permission| permission.split_once(':')).collect();
    pairs
        .chunk_by(|a, b| a.0 == b.0)
        .map(|pairs| (pairs[0].0, pairs.iter().map(|pair| pair.1).collect()))
        .collect()
}

#[derive(Serialize)]
struct PermissionSet {
    name: &'static str,
    permissions: Vec<String>,
}

impl Rows for PermissionSet {
    const COLUMNS: &[&str] = &["name", "resource", "verbs"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let row =
            |(noun, verbs): (&str, Vec<&str>)| vec![self.name.into(), noun.into(), joined(&verbs)];
        by_noun(&self.permissions).into_iter().map(row).collect()
    }
}

impl Object for RoleView {
    const TYPE: EntityType = EntityType::Role;

    fn take(answer: Answer) -> Vec<Self> {
        answer.roles
    }

    fn describe(&self) -> String {
        let facts = output::facts([
            ("Role", (&self.name).into()),
            ("Type", kind(self)),
            ("Description", (&self.description).into()),
            ("Permission sets", joined(&self.permission_sets)),
            ("Created by", self.created_by.as_ref().into()),
        ]);
        let rows = by_noun(&self.permissions)
            .into_iter()
            .map(|(noun, verbs)| vec![noun.into(), joined(&verbs)]);
        format!("{facts}\n\n{}", output::render(&["resource", "verbs"], rows, &mut Vec::new()))
    }
}

fn kind(role: &RoleView) -> Cell {
    match (role.predefined, role.disabled) {
        (true, _) => "predefined".into(),
        (false, false) => "custom".into(),
        (false, true) => "custom, disabled".into(),
    }
}

impl Rows for RoleView {
    const COLUMNS: &[&str] = &["name", "type", "description"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.name).into(), kind(self), (&self.description).into()]]
    }
}
