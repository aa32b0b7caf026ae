//! `allot role`: the predefined roles, and custom roles that are built from permission sets.

use allot_bus_schemas::{Answer, ApplyRole, EntityType, RoleView, UpdateRole, action::Kind};
use allot_domain::access::PERMISSION_SETS;
use clap::{Args, Subcommand};
use serde::Serialize;

use crate::{
    objects::{self, Object},
    output::{self, Cell, Output, Rows},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Create a custom role
    #[command(after_help = "Example:\n  \
            allot role create on-call --permission-sets nodesMaintenanceAccess,workloadReadAccess")]
    Create(Definition),
    /// Change a custom role. Fields that you do not give keep their values
    Update(Definition),
    /// Disable a custom role. Its access rules then grant nothing, and new ones are refused
    Disable {
        /// The role's name
        name: String,
    },
    /// Enable a custom role that was disabled
    Enable {
        /// The role's name
        name: String,
    },
    /// List the permission sets from which custom roles are built
    PermissionSets,
    #[command(flatten)]
    Common(objects::Verb),
}

#[derive(Args)]
pub struct Definition {
    /// The role's name
    name: String,
    /// The permission sets that the role grants, separated by commas. `allot role permission-sets`
    /// lists them
    #[arg(long, alias = "permission-set", value_name = "SETS", value_delimiter = ',')]
    permission_sets: Vec<String>,
    /// A description for people to read
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let set_disabled = |name, disabled| {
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
                anyhow::ensure!(
                    description.is_some() || !permission_sets.is_empty(),
                    "there is nothing to change; give --permission-sets or --description"
                );
                Kind::UpdateRole(UpdateRole { name, description, permission_sets, disabled: None })
            }
            Self::Disable { name } => set_disabled(name, true),
            Self::Enable { name } => set_disabled(name, false),
        };
        output.result(&session.send([action]).await?)
    }
}

/// Turns sorted `resource:verb` permissions into one row for each resource, with its verbs.
fn permission_rows(permissions: &[String]) -> Vec<Vec<Cell>> {
    let pairs: Vec<_> =
        permissions.iter().filter_map(|permission| permission.split_once(':')).collect();
    let mut rows = Vec::new();
    for group in pairs.chunk_by(|(left, _), (right, _)| left == right) {
        let (resource, _) = group[0];
        rows.push(vec![resource.into(), Cell::joined(group.iter().map(|(_, verb)| verb))]);
    }
    rows
}

#[derive(Serialize)]
struct PermissionSet {
    name: &'static str,
    permissions: Vec<String>,
}

impl Rows for PermissionSet {
    const COLUMNS: &[&str] = &["name", "resource", "verbs"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let mut rows = permission_rows(&self.permissions);
        for row in &mut rows {
            row.insert(0, self.name.into());
        }
        rows
    }
}

impl Object for RoleView {
    const TYPE: EntityType = EntityType::Role;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.roles
    }

    fn describe(&self) -> String {
        let facts = output::facts([
            ("Role", (&self.name).into()),
            ("Type", role_type(self)),
            ("Description", (&self.description).into()),
            ("Permission sets", Cell::joined(&self.permission_sets)),
            ("Created by", self.created_by.as_ref().into()),
        ]);
        let rows = permission_rows(&self.permissions);
        format!("{facts}\n\n{}", output::custom_table(&["resource", "verbs"], rows))
    }
}

fn role_type(role: &RoleView) -> Cell {
    if role.predefined {
        "predefined".into()
    } else if role.disabled {
        "custom, disabled".into()
    } else {
        "custom".into()
    }
}

impl Rows for RoleView {
    const COLUMNS: &[&str] = &["name", "type", "description"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.name).into(), role_type(self), (&self.description).into()]]
    }
}
