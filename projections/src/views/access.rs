//! The views of users, service accounts, access keys, roles, rules, providers and join tokens.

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

use super::{Objects, non_zero};

/// Returns who created the object and when, or blanks if the state does not record that.
fn stamp(state: &State, id: u64) -> Stamp {
    state.stamps.get(&id).cloned().unwrap_or_default()
}

fn rule_view(state: &State, rule: &AccessRule) -> AccessRuleView {
    // A rule that is for no user or service account is for a group.
    let member = state.access.members.get(&SubjectId(rule.subject_id));
    let role = RoleOf::rule(state, rule);
    let place = state.place_or_account(rule.scope_id);
    let Stamp { created_by, created_at, .. } = stamp(state, rule.id);
    AccessRuleView {
        id: rule.id,
        subject_type: member.map_or(ActorType::Group.into(), |member| member.actor().r#type),
        subject: member.map_or_else(|| rule.group.clone(), |member| member.name.to_string()),
        role: role.map_or("", RoleOf::name).to_owned(),
        scope: state.scope_text(place),
        lineage: place.lineage(),
        role_id: non_zero(rule.role_id),
        active: !role.is_some_and(RoleOf::is_disabled),
        created_by: created_by.to_string(),
        created_at,
    }
}

/// Keeps a view small enough for one message. `allot access-rule list` shows all the rules.
const MAX_RULES_SHOWN: usize = 200;

pub fn rules_seen<'a>(
    state: &State,
    grants: &Grants,
    rules: impl Iterator<Item = &'a Arc<AccessRule>>,
) -> Vec<AccessRuleView> {
    rules
        .filter(|rule| grants.sees(state, rule.id))
        .take(MAX_RULES_SHOWN)
        .map(|rule| rule_view(state, rule))
        .collect()
}

pub fn identity(state: &State, sender: &Sender, grants: &Grants) -> Option<Identity> {
    let member = state.access.members.get(&SubjectId(sender.actor.id))?;
    let login = sender.login.as_ref()?;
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

/// Explains why the access rules of a user's groups do not apply. The text is empty if nothing is
/// wrong.
fn groups_warning(state: &State, member: &Member) -> String {
    let warning = match member.claims.as_ref().map(|claims| claims.groups_claim()) {
        Some(GroupsClaim::Overflowed) => {
            "the user is in more groups than the identity provider puts in a token, so no group's \
             rules hold; an administrator can have it send only the groups that are assigned to \
             Allot"
        }
        Some(GroupsClaim::Missing) if account_uses_groups(state) => {
            "the identity provider sent no groups claim, so no group's rules hold; unless the user \
             is in no group, an administrator can check the provider's scopes and claims"
        }
        _ => "",
    };
    warning.to_owned()
}

fn account_uses_groups(state: &State) -> bool {
    let claim_names =
        state.access.provider.as_ref().and_then(|provider| provider.settings.claims.as_ref());
    claim_names.is_some_and(|names| !names.groups.is_empty())
        || state.access.rules.values().any(|rule| rule.subject_id == 0)
}

pub fn permits(grants: &Grants) -> Permits {
    let permit = |(place, permissions): (Place, Permissions)| Permit {
        lineage: place.lineage(),
        permissions: permissions.iter().map(|permission| permission.to_string()).collect(),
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
        .find(|(predefined, ..)| predefined.word() == role.name())
        .map_or("", |(_, description, _)| description);
    RoleView {
        name: role.name().to_owned(),
        description: description.to_owned(),
        predefined: true,
        permissions: role.permissions().iter().map(|permission| permission.to_string()).collect(),
        ..RoleView::default()
    }
}

impl Objects<'_> {
    pub fn users(&self) -> impl Iterator<Item = (u64, SubjectView)> {
        self.members(|member| member.is_user)
    }

    pub fn service_accounts(&self) -> impl Iterator<Item = (u64, SubjectView)> {
        self.members(|member| !member.is_user)
    }

    fn members(&self, is_wanted: fn(&Member) -> bool) -> impl Iterator<Item = (u64, SubjectView)> {
        let members = self.state().access.members.range(self.range(SubjectId));
        members
            .filter(move |(id, member)| is_wanted(member) && self.sees(id.0))
            .map(|(id, member)| (id.0, self.member(member)))
    }

    fn member(&self, member: &Member) -> SubjectView {
        let state = self.state();
        let profile = member.profile();
        let id = profile.id;
        let Stamp { created_by, created_at, updated_at } = stamp(state, id);
        let rules = member.holders(true).flat_map(|holder| state.access.rules_of(holder));
        let client_id =
            if member.is_user { None } else { Some(ClientId::ServiceAccount(id).text()) };
        let has_temporary_password =
            member.secret.as_ref().is_some_and(|secret| secret.expires_at.is_some());
        let now = self.explainer.now();
        let sessions = state
            .access
            .logins_of(id)
            .filter(|login| login.expires_at.is_some_and(|expires_at| now < expires_at));
        SubjectView {
            id,
            name: profile.name,
            r#type: member.actor().r#type,
            client_id,
            version: state.version_of(id),
            sso: profile.sso,
            disabled: profile.disabled,
            scope: state.scope_text(state.place_or_account(profile.scope_id)),
            first_name: profile.first_name,
            last_name: profile.last_name,
            description: profile.description,
            uid: profile.uid,
            runs_as_uid: profile.uid.unwrap_or(assigned_id(id)),
            groups_warning: groups_warning(state, member),
            gid: profile.gid,
            supplemental_groups: profile.supplemental_groups,
            groups: member.groups().to_vec(),
            has_secret: member.secret.is_some(),
            must_change_password: has_temporary_password,
            last_sign_in_at: member.last_sign_in_at,
            sessions: sessions.count() as u64,
            rules: rules_seen(state, self.grants, rules),
            created_by: created_by.to_string(),
            created_at,
            updated_at,
        }
    }

    /// Lists the access keys of the user with this id, or of all users if it is `None`.
    pub fn keys(&self, user: Option<u64>) -> impl Iterator<Item = (u64, AccessKeyView)> {
        let state = self.state();
        let keys = state.access.keys.range(self.ids.clone()).filter(move |(id, stored)| {
            user.is_none_or(|user| user == stored.key.user_id) && self.sees(**id)
        });
        keys.map(|(id, stored)| {
            let owner = state.access.members.get(&SubjectId(stored.key.user_id));
            let view = AccessKeyView {
                id: *id,
                name: stored.key.name.clone(),
                user: owner.map(|owner| owner.name.to_string()).unwrap_or_default(),
                client_id: ClientId::AccessKey(*id).text(),
                created_at: stamp(state, *id).created_at,
                expires_at: stored.key.expires_at,
                last_used_at: stored.last_used_at,
            };
            (*id, view)
        })
    }

    /// Lists the predefined roles first, as if their id were 0, and then the custom ones.
    pub fn roles(&self) -> impl Iterator<Item = (u64, RoleView)> {
        let predefined = if self.ids.contains(&0) { &PREDEFINED_ROLES[..] } else { &[] };
        let predefined =
            predefined.iter().map(|(role, ..)| (0, predefined_role(RoleOf::Predefined(*role))));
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
        predefined.chain(custom)
    }

    pub fn rules(
        &self,
        holder: Option<Holder>,
        within: Place,
    ) -> impl Iterator<Item = (u64, AccessRuleView)> {
        let state = self.state();
        let rules = state.access.rules.range(self.ids.clone()).filter(move |(id, rule)| {
            holder.as_ref().is_none_or(|holder| *holder == Holder::of(rule))
                && within.contains(state.place_or_account(rule.scope_id))
                && self.sees(**id)
        });
        rules.map(|(id, rule)| (*id, rule_view(state, rule)))
    }

    /// An account has at most one identity provider.
    pub fn providers(&self) -> impl Iterator<Item = (u64, IdentityProviderView)> {
        self.state().access.provider.iter().map(|provider| {
            let view = IdentityProviderView {
                id: provider.id,
                name: provider.settings.name.clone(),
                settings: Some(provider.settings.clone()),
                has_secret: provider.secret.is_some(),
            };
            (provider.id, view)
        })
    }

    pub fn join_tokens(&self) -> impl Iterator<Item = (u64, JoinTokenView)> {
        let tokens = self.state().access.join_tokens.range(self.ids.clone());
        tokens.filter(|(_, token)| token.cluster_id == self.cluster.0).map(|(id, token)| {
            let Stamp { created_by, created_at, .. } = stamp(self.state(), *id);
            let view = JoinTokenView {
                id: *id,
                uses_left: token.uses,
                labels: token.labels.clone(),
                expires_at: token.expires_at,
                created_by: created_by.to_string(),
                created_at,
            };
            (*id, view)
        })
    }
}
