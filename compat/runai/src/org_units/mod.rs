//! Departments and projects, which Run:ai calls organizational units.
//!
//! A department has a subset of a project's fields, so both are held in an `ApplyProject` until
//! [`apply_action`] makes the action for one or the other.

mod quotas;
mod scheduling_rules;

use allot_bus_schemas::{ApplyDepartment, ApplyProject, EntityType, Refusal, action::Kind};
pub use quotas::{PoolNames, Resources, read_quotas, show_quotas};
pub use scheduling_rules::{NodeTypes, TimeLimits};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OrgUnitFields {
    /// Only for a new department or project.
    pub name: Option<String>,
    /// Only for a new department or project.
    pub cluster_id: Option<String>,
    /// The department of a new project.
    pub parent_id: Option<String>,
    #[serde(default)]
    resources: Vec<Resources>,
    /// Only for a project.
    default_node_pools: Option<Vec<String>>,
    scheduling_rules: Option<TimeLimits>,
    node_types: Option<NodeTypes>,
}

impl OrgUnitFields {
    /// Replaces each setting of `unit` that Run:ai has a field for, and keeps the rest. The caller
    /// must apply the name and the ids.
    pub fn apply_to(self, unit: &mut ApplyProject, pools: &PoolNames) -> Result<(), Refusal> {
        unit.quota = read_quotas(self.resources, &unit.quota, pools)?;
        unit.default_node_pools = self.default_node_pools.unwrap_or_default();
        unit.scheduling_rules = scheduling_rules::replace(
            unit.scheduling_rules.take().unwrap_or_default(),
            self.scheduling_rules.unwrap_or_default(),
            self.node_types.unwrap_or_default(),
        );
        Ok(())
    }
}

/// Makes the action that applies `unit` as a project or as a department, as `kind` says.
pub fn apply_action(kind: EntityType, unit: ApplyProject) -> Result<Kind, Refusal> {
    if kind == EntityType::Project {
        return Ok(Kind::ApplyProject(unit));
    }
    into_department(unit).map(Kind::ApplyDepartment)
}

pub(crate) fn into_department(unit: ApplyProject) -> Result<ApplyDepartment, Refusal> {
    if !unit.department.is_empty() || !unit.default_node_pools.is_empty() {
        return Err(Refusal::invalid(
            "a department has no parentId and no defaultNodePools; leave them out",
        ));
    }
    let ApplyProject { name, quota, create_only, scheduling_rules, .. } = unit;
    Ok(ApplyDepartment { name, quota, create_only, scheduling_rules })
}

/// Puts the old text back if the new text means the same amount.
///
/// Allot keeps a size or a duration as it was written, such as `16Gi`, but Run:ai's fields are
/// numbers. Without this, sending back an object as it was read would count as a change.
fn keep_spelling<T: PartialEq>(
    new: &mut Option<String>,
    old: Option<&str>,
    parse: fn(&str) -> Result<T, Refusal>,
) {
    if let (Some(new), Some(old)) = (new, old)
        && let (Ok(new_amount), Ok(old_amount)) = (parse(new), parse(old))
        && new_amount == old_amount
    {
        *new = old.to_owned();
    }
}
