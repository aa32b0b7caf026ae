//! The views of users, service accounts, roles, rules and what else has to do with access.

use std::sync::Arc;

use allot_bus_schemas::{
    AccessKeyView, AccessRule, AccessRuleView, ActorType, GroupsClaim, Identity,
    IdentityProviderView, JoinTokenView, Permit, Permits, RoleView, SubjectView, Word,
    credentials::ClientId, posix::assigned_id,
};
use allot_domain::{
    Stamp, State, SubjectId,
    access::{
        Grants, Holder, Member, PERMISSION_SETS, PREDEFINED_ROLES, Permissions, Place, RoleOf,
        Sender,
    },
    workloads::built_in_templates,
};

use super::Objects;

fn stamp(state: &State, id: u64) -> Stamp {
    state.stamps.get(&id).cloned().unwrap_or_default()
}

pub fn rule(state: &State, rule: &AccessRule) -> AccessRuleView {
    let (member, role) =
        (state.access.members.get(&SubjectId(rule.subject_id)), RoleOf::rule(state, rule));
    let Stamp { created_by, created_at, .. } = stamp(state, rule.id);
    AccessRuleView {
        id: rule.id,
        subject_type: member.map_or(ActorType::Group.into(), |member| member.actor().r#type),
        subject: member.map_or_else(|| rule.group.clone(), |member| member.name.to_string()),
        role: role.map_or("", RoleOf::name).to_owned(),
        scope: state.scope_text(state.place_or_account(rule.scope_id)),
        lineage: state.place_or_account(rule.scope_id).lineage(),
        role_id: Some(rule.role_id).filter(|id| *id != 0),
        active: !role.is_some_and(RoleOf::is_disabled),
        created_by: created_by.to_string(),
        created_at,
    }
}

/// Keeps a view within a message. `access-rule list` has them all.
const RULES_SHOWN: usize = 200;

pub fn rules_seen<'a>(
    state: &State,
    grants: &Grants,
    rules: impl Iterator<Item = &'a Arc<AccessRule>>,
) -> Vec<AccessRuleView> {
    rules
        .filter(|own| grants.sees(state, own.id))
        .take(RULES_SHOWN)
        .map(|own| rule(state, own))
        .collect()
}

pub fn identity(state: &State, sender: &Sender, grants: &Grants) -> Option<Identity> {
    let (member, login) =
        (state.access.members.get(&SubjectId(sender.actor.id))?, sender.login.as_ref()?);
    let profile = member.profile();
    Some(Identity {
        name: profile.name,
        r#type: sender.actor.r#type,
        method: login.method,
        session_ends_at: login.expires_at,
        uid: profile.uid,
        runs_as_uid: profile.uid.unwrap_or(assigned_id(profile.id)),
        groups_warning: if sender.has_groups() {
            groups_warning(state, member)
        } else {
            String::new()
        },
        gid: profile.gid,
        supplemental_groups: profile.supplemental_groups,
        groups: if sender.has_groups() { member.groups().to_vec() } else { Vec::new() },
        rules: rules_seen(state, grants, grants.rules()),
    })
}

/// A missing claim matters only if the account expects groups.
fn groups_warning(state: &State, member: &Member) -> String {
    let names =
        state.access.provider.as_ref().and_then(|provider| provider.settings.claims.as_ref());
    let expects_groups = || {
        names.is_some_and(|names| !names.groups.is_empty())
            || state.access.rules.values().any(|rule| rule.subject_id == 0)
    };
    match member.claims.as_ref().map(|claims| claims.groups_claim()) {
        Some(GroupsClaim::Overflowed) => {
            "the user is in more groups than the identity provider puts in a token, so no \
            group's rules hold; an administrator can have it send only the groups that are assigned to Allot"
                .into()
        }
        Some(GroupsClaim::Missing) if expects_groups() => {
            "the identity provider sent no groups claim, so no group's rules \
            hold; unless the user is in no group, an administrator can check the provider's scopes and claims"
                .into()
        }
        _ => String::new(),
    }
}

pub fn permits(grants: &Grants) -> Permits {
    let permit = |(place, own): (Place, Permissions)| Permit {
        lineage: place.lineage(),
        permissions: own.iter().map(|own| own.to_string()).collect(),
    };
    Permits {
        permits: grants.by_place().map(permit).collect(),
        permission_sets: PERMISSION_SETS.iter().map(|(name, _)| (*name).to_owned()).collect(),
        built_in_templates: built_in_templates().cloned().collect(),
    }
}

pub fn predefined_role(role: RoleOf<'_>) -> RoleView {
    let description = PREDEFINED_ROLES
        .iter()
        .find(|(own, ..)| own.word() == role.name())
        .map_or("", |(_, text, _)| text);
    RoleView {
        name: role.name().to_owned(),
        description: description.to_owned(),
        predefined: true,
        permissions: role.permissions().iter().map(|permission| permission.to_string()).collect(),
        ..RoleView::default()
    }
}

impl Objects<'_> {
    pub fn members(&self, users: bool) -> impl Iterator<Item = (u64, SubjectView)> {
        let members = self.state().access.members.range(self.range(SubjectId));
        let wanted = members.filter(move |(id, member)| member.is_user == users && self.sees(id.0));
        wanted.map(|(id, member)| (id.0, self.member(member)))
    }

    fn member(&self, member: &Member) -> SubjectView {
        let (state, own) = (self.state(), member.profile());
        let Stamp { created_by, created_at, updated_at } = stamp(state, own.id);
        let rules = member.holders(true).flat_map(|holder| state.access.rules_of(holder));
        let is_current = |end: i64| self.explainer.now() < end;
        SubjectView {
            id: own.id,
            name: own.name,
            r#type: member.actor().r#type,
            client_id: (!member.is_user).then(|| ClientId::ServiceAccount(own.id).text()),
            version: state.version_of(own.id),
            sso: own.sso,
            disabled: own.disabled,
            scope: state.scope_text(state.place_or_account(own.scope_id)),
            first_name: own.first_name,
            last_name: own.last_name,
            description: own.description,
            uid: own.uid,
            runs_as_uid: own.uid.unwrap_or(assigned_id(own.id)),
            groups_warning: groups_warning(state, member),
            gid: own.gid,
            supplemental_groups: own.supplemental_groups,
            groups: member.groups().to_vec(),
            has_secret: member.secret.is_some(),
            must_change_password: member
                .secret
                .as_ref()
                .is_some_and(|secret| secret.expires_at.is_some()),
            last_sign_in_at: member.last_sign_in_at,
            sessions: state
                .access
                .logins_of(own.id)
                .filter(|login| login.expires_at.is_some_and(is_current))
                .count() as u64,
            rules: rules_seen(state, self.grants, rules),
            created_by: created_by.to_string(),
            created_at,
            updated_at,
        }
    }

    /// `user` keeps the list to one user's.
    pub fn keys(&self, user: Option<u64>) -> impl Iterator<Item = (u64, AccessKeyView)> {
        let state = self.state();
        let keys = state.access.keys.range(self.ids.clone());
        keys.filter(move |(id, own)| {
            user.is_none_or(|user| user == own.key.user_id) && self.sees(**id)
        })
        .map(|(id, own)| {
            let view = AccessKeyView {
                id: *id,
                name: own.key.name.clone(),
                user: state
                    .access
                    .members
                    .get(&SubjectId(own.key.user_id))
                    .map(|user| user.name.to_string())
                    .unwrap_or_default(),
                client_id: ClientId::AccessKey(*id).text(),
                created_at: stamp(state, *id).created_at,
                expires_at: own.key.expires_at,
                last_used_at: own.last_used_at,
            };
            (*id, view)
        })
    }

    /// The predefined ones come first, as if their id were 0.
    pub fn roles(&self) -> impl Iterator<Item = (u64, RoleView)> {
        let predefined = PREDEFINED_ROLES.iter().filter(|_| self.ids.contains(&0));
        let custom = self.state().access.roles.range(self.ids.clone()).map(|(id, role)| {
            let Stamp { created_by, created_at, updated_at } = stamp(self.state(), *id);
            let view = RoleView {
                id: Some(*id),
                description: role.description.clone(),
                version: self.state().version_of(*id),
                predefined: false,
                disabled: role.disabled,
                permission_sets: role.permission_sets.clone(),
                created_by: Some(created_by.to_string()),
                created_at: Some(created_at),
                updated_at: Some(updated_at),
                ..predefined_role(RoleOf::Custom(role))
            };
            (*id, view)
        });
        predefined.map(|(role, ..)| (0, predefined_role(RoleOf::Predefined(*role)))).chain(custom)
    }

    pub fn rules(
        &self,
        holder: Option<Holder>,
        within: Place,
    ) -> impl Iterator<Item = (u64, AccessRuleView)> {
        let state = self.state();
        let wanted = state.access.rules.range(self.ids.clone()).filter(move |(id, own)| {
            holder.as_ref().is_none_or(|holder| *holder == Holder::of(own))
                && within.contains(state.place_or_account(own.scope_id))
                && self.sees(**id)
        });
        wanted.map(|(id, own)| (*id, rule(state, own)))
    }

    pub fn providers(&self) -> impl Iterator<Item = (u64, IdentityProviderView)> {
        self.state().access.provider.iter().map(|own| {
            let (name, settings) = (own.settings.name.clone(), Some(own.settings.clone()));
            (
                own.id,
                IdentityProviderView {
                    id: own.id,
                    name,
                    settings,
                    has_secret: own.secret.is_some(),
                },
            )
        })
    }

    pub fn join_tokens(&self) -> impl Iterator<Item = (u64, JoinTokenView)> {
        let tokens = self.state().access.join_tokens.range(self.ids.clone());
        tokens.filter(|(_, token)| token.cluster_id == self.cluster.0).map(|(id, token)| {
            let Stamp { created_by, created_at, .. } = stamp(self.state(), *id);
            let (labels, created_by) = (token.labels.clone(), created_by.to_string());
            (
                *id,
                JoinTokenView {
                    id: *id,
                    uses_left: token.uses,
                    labels,
                    expires_at: token.expires_at,
                    created_by,
                    created_at,
                },
            )
        })
    }
}
