//! What someone's access rules add up to: what they may do, what they may see, and what they may pass on.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{AccessRule, Actor, ActorType, DEFAULT, EntityType, Refusal};

use super::{Holder, Noun, Permission, Permissions, Place, Sender, Verb, roles::RoleOf};
use crate::{ClusterId, State, SubjectId, name_some, names::missing, workloads::Workload};

pub struct Grants {
    pub actor: Actor,
    /// The state that the rules are from. Asked about a past state, they still go by where things are in this one.
    present: State,
    held: Vec<Grant>,
}

struct Grant {
    rule: Arc<AccessRule>,
    place: Place,
    permissions: Permissions,
}

impl Grants {
    pub fn of(state: &State, sender: &Sender) -> Self {
        match state
            .access
            .members
            .get(&SubjectId(sender.actor.id))
            .filter(|member| !member.subject.disabled)
        {
            Some(member) => {
                Self::of_holders(state, sender.actor, member.holders(sender.has_groups()))
            }
            None => Self::of_holders(state, sender.actor, []),
        }
    }

    pub fn of_holders(
        state: &State,
        actor: Actor,
        holders: impl IntoIterator<Item = Holder>,
    ) -> Self {
        let grant = |rule: &Arc<AccessRule>| {
            let (place, role) = (state.place(rule.scope_id)?, RoleOf::rule(state, rule)?);
            let permissions = if role.is_disabled() {
                Permissions::NONE
            } else {
                role.permissions().at(place.level())
            };
            Some(Grant { rule: rule.clone(), place, permissions })
        };
        let held = holders
            .into_iter()
            .flat_map(|holder| state.access.rules_of(holder))
            .filter_map(grant)
            .collect();
        Self { actor, present: state.tree_and_access(), held }
    }

    pub fn rules(&self) -> impl Iterator<Item = &Arc<AccessRule>> {
        self.held.iter().map(|grant| &grant.rule)
    }

    /// For each scope in which there is a rule.
    pub fn by_place(&self) -> impl Iterator<Item = (Place, Permissions)> {
        let mut all = BTreeMap::new();
        for grant in &self.held {
            let (_, sum) = all.entry(grant.place.id()).or_insert((grant.place, Permissions::NONE));
            *sum = *sum | grant.permissions;
        }
        all.into_values()
    }

    pub fn rules_allowing(
        &self,
        permission: Permission,
        place: Place,
    ) -> impl Iterator<Item = &Arc<AccessRule>> {
        let reaches = move |from: Place| {
            from.contains(place) || (permission.reaches_up() && place.contains(from))
        };
        let allowing = self
            .held
            .iter()
            .filter(move |grant| grant.permissions.has(permission) && reaches(grant.place));
        allowing.map(|grant| &grant.rule)
    }

    pub fn allows(&self, permission: Permission, place: Place) -> bool {
        self.rules_allowing(permission, place).next().is_some()
    }

    /// The scopes of the rules that give it.
    pub fn places_with(&self, permission: Permission) -> impl Iterator<Item = Place> {
        self.held
            .iter()
            .filter(move |grant| grant.permissions.has(permission))
            .map(|grant| grant.place)
    }

    /// The caller must know of `place` already, since the refusal names it.
    pub fn require(&self, permission: Permission, place: Place) -> Result<(), Refusal> {
        if self.allows(permission, place) {
            return Ok(());
        }
        Err(self
            .lacking(&format!("the permission {permission} in {}", self.present.scope_text(place))))
    }

    pub fn require_somewhere(&self, permission: Permission) -> Result<(), Refusal> {
        let somewhere = self.places_with(permission).next();
        somewhere.map(drop).ok_or_else(|| self.lacking(&format!("the permission {permission}")))
    }

    pub(super) fn lacking(&self, what: &str) -> Refusal {
        if self.actor.r#type() == ActorType::Node {
            return Refusal::forbidden(format!(
                "this takes {what}, and an agent may only report on its own node"
            ));
        }
        Refusal::forbidden(format!(
            "{} lacks {what}; `allot whoami` shows your roles, and an administrator can give you another",
            self.present.name_of(self.actor)
        ))
    }

    /// Those of the permissions that a rule in this place would give, and that the caller does not hold there.
    pub fn shortfall(&self, permissions: Permissions, place: Place) -> Option<String> {
        let (own, wanted) = (self.permissions_in(place), permissions.at(place.level()).iter());
        name_some(
            wanted
                .filter(|permission| !own.has(*permission))
                .map(|permission| permission.to_string()),
        )
    }

    /// Whether the caller holds all that these rules give, or would give once their roles were enabled.
    pub fn cover<'a>(&self, rules: impl IntoIterator<Item = &'a Arc<AccessRule>>) -> bool {
        rules.into_iter().all(|rule| {
            let permissions =
                RoleOf::rule(&self.present, rule).map_or(Permissions::NONE, RoleOf::permissions);
            self.shortfall(permissions, self.present.place_or_account(rule.scope_id)).is_none()
        })
    }

    /// All that the caller may do in this place by rules in it or above it.
    pub fn permissions_in(&self, place: Place) -> Permissions {
        let around = self.held.iter().filter(|grant| grant.place.contains(place));
        around.fold(Permissions::NONE, |own, grant| own | grant.permissions)
    }

    /// Where a scope is today, or else where it was in `state`.
    pub fn place(&self, state: &State, scope: u64) -> Place {
        self.place_today(scope).unwrap_or_else(|| state.place_or_account(scope))
    }

    pub fn place_today(&self, scope: u64) -> Option<Place> {
        self.present.place(scope)
    }

    pub fn reads(&self, noun: Noun, state: &State, scope: u64) -> bool {
        self.allows(Permission(noun, Verb::Read), self.place(state, scope))
    }

    pub fn sees_workload(&self, state: &State, workload: &Workload) -> bool {
        self.reads(Noun::Workloads, state, workload.project().0)
    }

    /// For messages. `None` if there are none.
    pub fn name_workloads<'a>(
        &self,
        state: &State,
        workloads: impl Iterator<Item = &'a Arc<Workload>>,
    ) -> Option<String> {
        let mut hidden = false;
        let seen = workloads.filter(|workload| {
            let sees = self.sees_workload(state, workload);
            hidden |= !sees;
            sees
        });
        let named = name_some(seen.map(|workload| state.full_name(workload)));
        named.or_else(|| hidden.then(|| "you may not see them".to_owned()))
    }

    /// Whether the caller may read the object with this id in `state`. Everyone may read what is their own.
    pub fn sees(&self, state: &State, id: u64) -> bool {
        if let Some(personal) = state.assets.get(&id).filter(|asset| asset.owner_id != 0) {
            return personal.owner_id == self.actor.id;
        }
        let is_own = id == self.actor.id
            || state.access.keys.get(&id).is_some_and(|own| own.key.user_id == self.actor.id)
            || state.access.rules.get(&id).is_some_and(|rule| rule.subject_id == self.actor.id)
            || self.held.iter().any(|grant| grant.rule.id == id);
        let verb = if state.access.join_tokens.contains_key(&id) { Verb::Join } else { Verb::Read };
        // A user or service account may have been moved since.
        let guard = self.present.guard_of(id).or_else(|| state.guard_of(id));
        is_own
            || guard.is_some_and(|(noun, scope)| {
                self.allows(Permission(noun, verb), self.place(state, scope))
            })
    }

    /// Whether the caller may learn that it exists. Having a rule in or beneath a scope tells that much.
    pub fn knows(&self, state: &State, id: u64) -> bool {
        let Some(place) = state.place(id).map(|_| self.place(state, id)) else {
            return self.sees(state, id);
        };
        let is_cluster = place.cluster == id;
        let tells = |grant: &Grant| {
            place.contains(grant.place) || (is_cluster && grant.place == Place::ACCOUNT)
        };
        self.held.iter().any(tells)
            || self.sees(state, id)
            || (is_cluster && state.cluster_name(id) == DEFAULT)
    }

    /// What is hidden from the caller gets the same answer as what does not exist.
    pub fn find(
        &self,
        state: &State,
        kind: EntityType,
        parent: u64,
        name: &str,
    ) -> Result<u64, Refusal> {
        Some(state.find(kind, parent, name)?)
            .filter(|id| self.knows(state, *id))
            .ok_or_else(|| missing(kind, name))
    }

    pub fn find_cluster(&self, state: &State, name: &str) -> Result<ClusterId, Refusal> {
        match name {
            "" | DEFAULT => state.find_cluster(name),
            name => self.find(state, EntityType::Cluster, 0, name).map(ClusterId),
        }
    }
}
