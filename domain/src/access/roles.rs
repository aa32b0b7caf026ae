//! Custom roles, and finding any role by its name or its rule.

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

#[derive(Clone, Copy)]
pub enum RoleOf<'a> {
    Predefined(PredefinedRole),
    Custom(&'a Role),
}

impl<'a> RoleOf<'a> {
    pub fn rule(state: &'a State, rule: &AccessRule) -> Option<Self> {
        match rule.role_id {
            0 => Some(Self::Predefined(rule.predefined_role())),
            id => state.access.roles.get(&id).map(|role| Self::Custom(role)),
        }
    }

    /// A custom role comes first, so that a role that a later version predefines never takes over its name.
    pub fn named(state: &'a State, name: &str) -> Result<Self, Refusal> {
        let custom = state.find(EntityType::Role, 0, name).map(|id| state.access.roles.get(&id));
        match (custom, PredefinedRole::from_word(&name.replace(' ', "-"))) {
            (Ok(Some(role)), _) => Ok(Self::Custom(role)),
            (_, Ok(role)) => Ok(Self::Predefined(role)),
            (_, Err(problem)) => Err(Refusal::not_found(format!(
                "the role {problem}, or one from `allot role list`"
            ))),
        }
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
            Self::Predefined(role) => PREDEFINED_ROLES
                .iter()
                .find(|(own, ..)| *own == role)
                .map_or(Permissions::NONE, |(.., set)| *set),
            Self::Custom(role) => {
                let sets = role.permission_sets.iter().filter_map(|name| permission_set(name));
                sets.fold(Permissions::NONE, |all, (_, set)| all | *set)
            }
        }
    }
}

/// Without its id. The sets are in order, in their own spelling.
pub(crate) fn read(apply: &ApplyRole) -> Result<Role, Refusal> {
    check_name(&apply.name)?;
    check_text(&apply.description).map_err(|refusal| refusal.within("description"))?;
    let remedy = |problem: String| {
        Refusal::invalid(format!("{problem}; `allot role permission-sets` lists them"))
            .within("permissionSets")
    };
    let known = |name: &String| {
        permission_set(name)
            .map(|(name, _)| (*name).to_owned())
            .ok_or_else(|| remedy(format!("there is no set {name:?}")))
    };
    let mut permission_sets =
        apply.permission_sets.iter().map(known).collect::<Result<Vec<_>, _>>()?;
    permission_sets.sort();
    permission_sets.dedup();
    if permission_sets.is_empty() {
        return Err(remedy("a role needs at least one permission set".into()));
    }
    let (name, description) = (apply.name.clone(), apply.description.clone());
    Ok(Role { id: 0, name, description, permission_sets, disabled: apply.disabled() })
}

fn find_custom(state: &State, name: &str) -> Result<Role, Refusal> {
    match RoleOf::named(state, name)? {
        RoleOf::Custom(role) => Ok(role.clone()),
        RoleOf::Predefined(role) => Err(Refusal::conflict(format!(
            "the role {} is predefined, and stays as it is; make one of your own, under another name",
            role.word()
        ))),
    }
}

/// A role may be in use in any scope, so it takes holding its permissions in the whole account.
fn require_all_of(grants: &Grants, role: &Role) -> Result<(), Refusal> {
    let shortfall = grants.shortfall(RoleOf::Custom(role).permissions(), Place::ACCOUNT);
    shortfall.map_or(Ok(()), |lacking| {
        Err(grants.lacking(&format!("{lacking} in account, which the role gives")))
    })
}

pub(crate) fn apply(
    tx: &mut Transaction,
    grants: &Grants,
    apply: &ApplyRole,
) -> Result<ActionResult, Refusal> {
    let stated = read(apply)?;
    let old = RoleOf::named(&tx.state, &apply.name)
        .is_ok()
        .then(|| find_custom(&tx.state, &apply.name))
        .transpose()?;
    if old.is_some() && apply.create_only {
        return Err(Refusal::conflict(format!(
            "role {} exists; choose another name, or `allot role update` it",
            apply.name
        )));
    }
    old.iter().chain([&stated]).try_for_each(|role| require_all_of(grants, role))?;
    let id = old.as_ref().map_or(tx.state.next_id(), |old| old.id);
    let disabled = apply.disabled.unwrap_or(old.as_ref().is_some_and(|old| old.disabled));
    let outcome = save(
        tx,
        old.as_ref(),
        Role { id, disabled, ..stated },
        Kind::RoleCreated,
        Kind::RoleUpdated,
    )?;
    check_count(tx.state.access.roles.len(), MAX_ROLES, "custom roles")?;
    Ok(result("Role", &apply.name, id, outcome))
}

pub(crate) fn update(
    tx: &mut Transaction,
    grants: &Grants,
    update: &UpdateRole,
) -> Result<ActionResult, Refusal> {
    let (old, update) = (find_custom(&tx.state, &update.name)?, update.clone());
    let whole = ApplyRole {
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
    apply(tx, grants, &whole)
}

pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let (role, access) = (find_custom(&tx.state, name)?, tx.state.access.clone());
    require_all_of(grants, &role)?;
    let using = || access.rules.values().filter(|rule| rule.role_id == role.id);
    if !role.disabled && using().next().is_some() {
        return Err(Refusal::conflict(format!(
            "access rules use the role {name}; delete them, or `allot role disable {name}` and then delete it with them"
        )));
    }
    let notes = rules::delete_all(tx, using())?.into_iter().collect();
    tx.emit(Kind::RoleDeleted(Id { id: role.id }))?;
    Ok(ActionResult { notes, ..result("Role", name, role.id, Outcome::Deleted) })
}
