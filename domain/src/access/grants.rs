//! What a caller's access rules add up to: what they may do, see, and grant to others.
//!
//! A rule gives a role's permissions in its scope and in every scope beneath it. Rules only add
//! permissions, and none takes any away. An object that a caller may not see is reported exactly as
//! if it did not exist.
//!
//! A [`Place`] is where a scope stands in the tree of account, clusters, departments and projects.
//! A member is a user or a service account.
//!
//! Some methods take a `state`, which may be a past one. The rules, and the position of each scope
//! in the tree, always come from the current state. So whoever loses access to a project loses
//! access to its history too.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{AccessRule, Actor, ActorType, DEFAULT, EntityType, Refusal};

use super::{Holder, Noun, Permission, Permissions, Place, Sender, Verb, roles::RoleOf};
use crate::{
    ClusterId, State, SubjectId,
    names::{list_first_names, missing},
    workloads::Workload,
};

pub struct Grants {
    pub actor: Actor,
    /// The state that the rules came from, reduced to its scopes and its access objects.
    current: State,
    grants: Vec<Grant>,
}

/// One access rule, with its scope and its role looked up.
struct Grant {
    rule: Arc<AccessRule>,
    place: Place,
    permissions: Permissions,
}

impl Grant {
    fn of(state: &State, rule: &Arc<AccessRule>) -> Option<Self> {
        let place = state.place(rule.scope_id)?;
        let role = RoleOf::rule(state, rule)?;
        let permissions = if role.is_disabled() {
            Permissions::NONE
        } else {
            role.permissions().at(place.level())
        };
        Some(Self { rule: rule.clone(), place, permissions })
    }

    fn allows(&self, permission: Permission, place: Place) -> bool {
        self.permissions.has(permission)
            && (self.place.contains(place)
                || (permission.reaches_up() && place.contains(self.place)))
    }
}

impl Grants {
    /// Collects the sender's rules. Agents, the control service and disabled members have none.
    pub fn of(state: &State, sender: &Sender) -> Self {
        match state.access.members.get(&SubjectId(sender.actor.id)) {
            Some(member) if !member.subject.disabled => {
                Self::of_holders(state, sender.actor, member.holders(sender.has_groups()))
            }
            _ => Self::of_holders(state, sender.actor, []),
        }
    }

    pub fn of_holders(
        state: &State,
        actor: Actor,
        holders: impl IntoIterator<Item = Holder>,
    ) -> Self {
        let rules = holders.into_iter().flat_map(|holder| state.access.rules_of(holder));
        let grants = rules.filter_map(|rule| Grant::of(state, rule)).collect();
        Self { actor, current: state.tree_and_access(), grants }
    }

    pub fn rules(&self) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.grants.iter().map(|grant| &grant.rule)
    }

    /// Returns each scope in which the caller has rules, with what those rules give together.
    pub fn by_place(&self) -> impl Iterator<Item = (Place, Permissions)> {
        let mut by_scope_id = BTreeMap::new();
        for grant in &self.grants {
            let (_, permissions) =
                by_scope_id.entry(grant.place.id()).or_insert((grant.place, Permissions::NONE));
            *permissions = *permissions | grant.permissions;
        }
        by_scope_id.into_values()
    }

    pub fn rules_allowing(
        &self,
        permission: Permission,
        place: Place,
    ) -> impl Iterator<Item = &Arc<AccessRule>> {
        let allowing = self.grants.iter().filter(move |grant| grant.allows(permission, place));
        allowing.map(|grant| &grant.rule)
    }

    pub fn allows(&self, permission: Permission, place: Place) -> bool {
        self.grants.iter().any(|grant| grant.allows(permission, place))
    }

    /// Returns the scopes of the rules that give the permission.
    pub fn places_with(&self, permission: Permission) -> impl Iterator<Item = Place> {
        let giving = self.grants.iter().filter(move |grant| grant.permissions.has(permission));
        giving.map(|grant| grant.place)
    }

    pub(super) fn holds_somewhere(&self, permission: Permission) -> bool {
        self.grants.iter().any(|grant| grant.permissions.has(permission))
    }

    /// Requires the permission in a place. The refusal names the place, so pass only one that the
    /// caller may know of.
    pub fn require(&self, permission: Permission, place: Place) -> Result<(), Refusal> {
        if self.allows(permission, place) {
            return Ok(());
        }
        let scope = self.current.scope_text(place);
        Err(self.lacking(&format!("the permission {permission} in {scope}")))
    }

    pub fn require_somewhere(&self, permission: Permission) -> Result<(), Refusal> {
        if self.holds_somewhere(permission) {
            return Ok(());
        }
        Err(self.lacking(&format!("the permission {permission}")))
    }

    /// Builds the refusal that says the caller lacks `what`.
    pub(super) fn lacking(&self, what: &str) -> Refusal {
        if self.actor.r#type() == ActorType::Node {
            return Refusal::forbidden(format!(
                "this takes {what}, and an agent may only report on its own node"
            ));
        }
        Refusal::forbidden(format!(
            "{} lacks {what}; `allot whoami` shows your roles, and an administrator can give you \
             another",
            self.current.name_of(self.actor)
        ))
    }

    /// Names the permissions that a rule with `permissions` would give in `place`, but that the
    /// caller does not hold there. Returns `None` if the caller holds them all.
    pub fn shortfall(&self, permissions: Permissions, place: Place) -> Option<String> {
        let held = self.permissions_in(place);
        let given = permissions.at(place.level());
        let not_held = given.iter().filter(|permission| !held.has(*permission));
        list_first_names(not_held.map(|permission| permission.to_string()))
    }

    /// Whether the caller holds everything that these rules give. A disabled role counts in full,
    /// because it may be enabled again.
    pub fn cover<'a>(&self, rules: impl IntoIterator<Item = &'a Arc<AccessRule>>) -> bool {
        rules.into_iter().all(|rule| {
            let role = RoleOf::rule(&self.current, rule);
            let permissions = role.map_or(Permissions::NONE, RoleOf::permissions);
            self.shortfall(permissions, self.current.place_or_account(rule.scope_id)).is_none()
        })
    }

    /// Returns everything that the caller's rules in this place, or above it, give.
    pub fn permissions_in(&self, place: Place) -> Permissions {
        let enclosing = self.grants.iter().filter(|grant| grant.place.contains(place));
        enclosing.map(|grant| grant.permissions).collect()
    }

    /// Returns a scope's current place. If it has been deleted, returns its place in `state`.
    pub fn place(&self, state: &State, scope: u64) -> Place {
        self.place_today(scope).unwrap_or_else(|| state.place_or_account(scope))
    }

    /// Returns a scope's current place, or `None` if it has been deleted.
    pub fn place_today(&self, scope: u64) -> Option<Place> {
        self.current.place(scope)
    }

    /// Whether the caller may read the objects that `noun` guards in this scope.
    pub fn reads(&self, noun: Noun, state: &State, scope: u64) -> bool {
        self.allows(Permission(noun, Verb::Read), self.place(state, scope))
    }

    pub fn sees_workload(&self, state: &State, workload: &Workload) -> bool {
        self.reads(Noun::Workloads, state, workload.project().0)
    }

    /// Names some of the workloads for a message, leaving out those that the caller may not see.
    /// Returns `None` only if there are no workloads at all.
    pub fn name_workloads<'a>(
        &self,
        state: &State,
        workloads: impl Iterator<Item = &'a Arc<Workload>>,
    ) -> Option<String> {
        let mut workloads = workloads.peekable();
        workloads.peek()?;
        let visible = workloads.filter(|workload| self.sees_workload(state, workload));
        let names = list_first_names(visible.map(|workload| state.full_name(workload)));
        Some(names.unwrap_or_else(|| "you may not see them".to_owned()))
    }

    /// Whether the caller may read the object that has this id in `state`.
    pub fn sees(&self, state: &State, id: u64) -> bool {
        // A personal credential is hidden from everyone but its owner, administrators included.
        if let Some(asset) = state.assets.get(&id)
            && asset.owner_id != 0
        {
            return asset.owner_id == self.actor.id;
        }
        if self.belongs_to_caller(state, id) {
            return true;
        }
        // The current state comes first, because a member may have moved to another scope since.
        let Some((noun, scope)) =
            self.current.permission_scope_of(id).or_else(|| state.permission_scope_of(id))
        else {
            return false;
        };
        let verb = if state.access.join_tokens.contains_key(&id) { Verb::Join } else { Verb::Read };
        self.allows(Permission(noun, verb), self.place(state, scope))
    }

    /// Whether the id is the caller's, or that of one of their access keys or rules.
    fn belongs_to_caller(&self, state: &State, id: u64) -> bool {
        let caller = self.actor.id;
        id == caller
            || state.access.keys.get(&id).is_some_and(|stored| stored.key.user_id == caller)
            || state.access.rules.get(&id).is_some_and(|rule| rule.subject_id == caller)
            || self.rules().any(|rule| rule.id == id)
    }

    /// Whether the caller may learn that the object exists. That is true of all that they may read,
    /// and of each scope in or beneath which they have a rule.
    pub fn knows(&self, state: &State, id: u64) -> bool {
        let is_scope = state.place(id).is_some();
        if !is_scope {
            return self.sees(state, id);
        }
        let place = self.place(state, id);
        let is_cluster = place.cluster == id;
        // A rule in the account reveals every cluster, and the cluster `default` is no secret.
        let reveals_it = |grant: &Grant| {
            place.contains(grant.place) || (is_cluster && grant.place == Place::ACCOUNT)
        };
        self.grants.iter().any(reveals_it)
            || self.sees(state, id)
            || (is_cluster && state.cluster_name(id) == DEFAULT)
    }

    /// Like [`State::find`], but an object that is hidden from the caller is reported as not found.
    pub fn find(
        &self,
        state: &State,
        kind: EntityType,
        parent: u64,
        name: &str,
    ) -> Result<u64, Refusal> {
        let id = state.find(kind, parent, name)?;
        if self.knows(state, id) { Ok(id) } else { Err(missing(kind, name)) }
    }

    pub fn find_cluster(&self, state: &State, name: &str) -> Result<ClusterId, Refusal> {
        match name {
            "" | DEFAULT => state.find_cluster(name),
            name => self.find(state, EntityType::Cluster, 0, name).map(ClusterId),
        }
    }
}
