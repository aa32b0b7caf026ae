//! The kinds of scope and of subject that Run:ai's access rules, assets and policies name.

use allot_bus_schemas::{ApplyAccessRule, Lineage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The id of Allot's one account, which Run:ai would call a tenant.
pub const TENANT_ID: u64 = 1;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum ScopeType {
    /// The same as `tenant`.
    System,
    Tenant,
    Cluster,
    Department,
    Project,
}

/// A scope as Run:ai identifies it.
pub struct ScopeId {
    pub scope_type: ScopeType,
    pub id: u64,
}

impl ScopeId {
    /// Returns the narrowest scope in a lineage, which lists an object's cluster, department and
    /// project.
    pub fn of(lineage: Option<Lineage>) -> Self {
        match lineage.unwrap_or_default() {
            Lineage { project_id: Some(id), .. } => Self { scope_type: ScopeType::Project, id },
            Lineage { department_id: Some(id), .. } => {
                Self { scope_type: ScopeType::Department, id }
            }
            Lineage { cluster_id: Some(id), .. } => Self { scope_type: ScopeType::Cluster, id },
            _ => Self { scope_type: ScopeType::Tenant, id: TENANT_ID },
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SubjectType {
    User,
    /// The same as `service-account`.
    App,
    ServiceAccount,
    Group,
}

impl SubjectType {
    /// Makes the rule that gives a subject of this type a role in a scope. The arguments are names,
    /// not ids.
    pub fn rule(self, subject: &str, role: &str, scope: &str) -> ApplyAccessRule {
        let mut rule = ApplyAccessRule {
            role: role.into(),
            scope: scope.into(),
            ..ApplyAccessRule::default()
        };
        match self {
            Self::User => rule.user = subject.into(),
            Self::App | Self::ServiceAccount => rule.service_account = subject.into(),
            Self::Group => rule.group = subject.into(),
        }
        rule
    }
}
