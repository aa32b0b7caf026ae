//! Creating, changing and deleting custom roles, and looking up a role of either kind.

use allot_bus_schemas::{
    AccessRule, ActionResult, ApplyRole, EntityType, Id, Outcome, PredefinedRole, Refusal, Role,
    UpdateRole, Word, change::Kind,
};

use super::{Grants, PREDEFINED_ROLES, Permissions, Place, catalog::permission_set, rules};
use crate::{
    State, Transaction,
    names::{check_count, check_name, check_text},
    outcome::{result, save},
};

const MAX_ROLES: usize = 1_000;

/// A role that has been looked up, whether predefined or custom.
#[derive(Clone, Copy)]
pub enum RoleOf<'a> {
    Predefined(PredefinedRole),
    Custom(&'a Role),
}

impl<'a> RoleOf<'a> {
    /// Returns the role that an access rule gives.
    pub fn rule(state: &'a State, rule: &AccessRule) -> Option<Self> {
        match rule.role_id {
            0 => Some(Self::Predefined(rule.predefined_role())),
            id => state.access.roles.get(&id).map(|role| Self::Custom(role)),
        }
    }

    /// Finds a role by name. Custom roles are tried first, so that a predefined role that is added
    /// in a later version never takes over an existing name.
    pub fn named(state: &'a State, name: &str) -> Result<Self, Refusal> {
        if let Some(id) = state.names.get(EntityType::Role, 0, name)
            && let Some(role) = state.access.roles.get(&id)
        {
            return Ok(Self::Custom(role));
        }
        PredefinedRole::from_word(&name.replace(' ', "-")).map(Self::Predefined).map_err(
            |problem| {
                Refusal::not_found(format!("the role {problem}, or one from `allot role list`"))
            },
        )
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Predefined(role) => role.word(),
            Self::Custom(role) => &role.name,
        }
    }

    pub fn is_disabled(self) -> bool {
        matches!(self, Self::Custom(role) if role.disabled)
    }

    pub fn permissions(self) -> Permissions {
        match self {
            Self::Predefined(role) => {
                let entry = PREDEFINED_ROLES.iter().find(|(predefined, ..)| *predefined == role);
                entry.map_or(Permissions::NONE, |(.., permissions)| *permissions)
            }
            Self::Custom(role) => {
                let sets = role.permission_sets.iter().filter_map(|name| permission_set(name));
                sets.map(|(_, permissions)| *permissions).collect()
            }
        }
    }
}

/// Checks a role's manifest, and returns the role without an id. Its permission sets are sorted and
/// spelled as in the catalog, so that equal roles compare as equal.
pub(crate) fn read(apply: &ApplyRole) -> Result<Role, Refusal> {
    check_name(&apply.name)?;
    check_text(&apply.description).map_err(|refusal| refusal.within("description"))?;
    let refuse = |problem: &str| {
        Refusal::invalid(format!("{problem}; `allot role permission-sets` lists them"))
            .within("permissionSets")
    };
    let mut permission_sets = Vec::new();
    for name in &apply.permission_sets {
        let Some(&(catalog_name, _)) = permission_set(name) else {
            return Err(refuse(&format!("there is no set {name:?}")));
        };
        permission_sets.push(catalog_name.to_owned());
    }
    permission_sets.sort();
    permission_sets.dedup();
    if permission_sets.is_empty() {
        return Err(refuse("a role needs at least one permission set"));
    }
    Ok(Role {
        id: 0,
        name: apply.name.clone(),
        description: apply.description.clone(),
        permission_sets,
        disabled: apply.disabled(),
    })
}

fn find_custom(state: &State, name: &str) -> Result<Role, Refusal> {
    match RoleOf::named(state, name)? {
        RoleOf::Custom(role) => Ok(role.clone()),
        RoleOf::Predefined(role) => Err(Refusal::conflict(format!(
            "the role {} is predefined, and stays as it is; make one of your own, under \
             another name",
            role.word()
        ))),
    }
}

/// Requires the caller to hold the role's permissions in the whole account, because rules in any
/// scope may use the role.
fn require_permissions_of(grants: &Grants, role: &Role) -> Result<(), Refusal> {
    match grants.shortfall(RoleOf::Custom(role).permissions(), Place::ACCOUNT) {
        Some(missing) => {
            Err(grants.lacking(&format!("{missing} in account, which the role gives")))
        }
        None => Ok(()),
    }
}

pub(crate) fn apply(
    tx: &mut Transaction,
    grants: &Grants,
    apply: &ApplyRole,
) -> Result<ActionResult, Refusal> {
    let mut new = read(apply)?;
    let exists = RoleOf::named(&tx.state, &apply.name).is_ok();
    let old = if exists { Some(find_custom(&tx.state, &apply.name)?) } else { None };
    if let Some(old) = &old {
        if apply.create_only {
            return Err(Refusal::conflict(format!(
                "role {} exists; choose another name, or `allot role update` it",
                apply.name
            )));
        }
        require_permissions_of(grants, old)?;
        new.disabled = apply.disabled.unwrap_or(old.disabled);
    }
    require_permissions_of(grants, &new)?;
    let id = old.as_ref().map_or(tx.state.next_id(), |old| old.id);
    let outcome = save(tx, old.as_ref(), Role { id, ..new }, Kind::RoleCreated, Kind::RoleUpdated)?;
    check_count(tx.state.access.roles.len(), MAX_ROLES, "custom roles")?;
    Ok(result("Role", &apply.name, id, outcome))
}

pub(crate) fn update(
    tx: &mut Transaction,
    grants: &Grants,
    update: &UpdateRole,
) -> Result<ActionResult, Refusal> {
    let old = find_custom(&tx.state, &update.name)?;
    let update = update.clone();
    let merged = ApplyRole {
        name: old.name,
        description: update.description.unwrap_or(old.description),
        permission_sets: if update.permission_sets.is_empty() {
            old.permission_sets
        } else {
            update.permission_sets
        },
        disabled: update.disabled,
        create_only: false,
    };
    apply(tx, grants, &merged)
}

/// Deletes a custom role. If access rules still use the role, it must be disabled first, and those
/// rules are deleted with it.
pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let role = find_custom(&tx.state, name)?;
    require_permissions_of(grants, &role)?;
    let all_rules = tx.state.access.rules.values();
    let rules: Vec<_> = all_rules.filter(|rule| rule.role_id == role.id).cloned().collect();
    if !role.disabled && !rules.is_empty() {
        return Err(Refusal::conflict(format!(
            "access rules use the role {name}; delete them, or `allot role disable {name}` and \
             then delete it with them"
        )));
    }
    let mut notes = Vec::new();
    notes.extend(rules::delete_all(tx, rules.iter())?);
    tx.emit(Kind::RoleDeleted(Id { id: role.id }))?;
    Ok(ActionResult { notes, ..result("Role", name, role.id, Outcome::Deleted) })
}
