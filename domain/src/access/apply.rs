//! Folds the events of access into the state.

use std::sync::Arc;

use allot_bus_schemas::{
    EntityType, IdentityProvider, Login, SecretSet, SignInMethod, Subject, change::Kind,
};

use super::{Access, Expiring, Holder, Key, Member, Provider};
use crate::{Corrupt, NodeId, State, SubjectId, Time};

pub(crate) fn apply(state: &mut State, kind: &Kind, time: Time) -> Result<(), Corrupt> {
    match kind {
        Kind::LogStarted(started) => {
            (state.incarnation, state.log_version) = (started.incarnation, started.version.max(1))
        }
        Kind::LogVersionRaised(raised) => state.log_version = raised.version,
        Kind::WriterElected(writer) => {
            // The last writer may have recorded only part of a large eviction, which must then be planned again.
            state.inputs += 1;
            state.access.sealing_key = writer.sealing_key.as_str().into();
        }
        Kind::CommandRefused(_)
        | Kind::RefusalsSummarised(_)
        | Kind::Exported(_)
        | Kind::SignInFailed(_)
        | Kind::SignInFailuresSummarised(_) => {}

        Kind::LoginCreated(login) => add_login(state, login),
        Kind::SignedIn(login) => {
            add_login(state, login);
            state.access.member_mut(login.actor.unwrap_or_default().id)?.last_sign_in_at =
                Some(time);
            if let Some(key) = state.access.keys.get_mut(&login.access_key_id) {
                Arc::make_mut(key).last_used_at = Some(time);
            }
        }
        Kind::LoginEnded(ended) | Kind::SignedOut(ended) => {
            let actor = ended.actor.unwrap_or_default().id;
            state.access.end_logins(actor, |login| {
                login.login == ended.login || login.parent == ended.login
            });
        }
        Kind::SessionRenewed(renewed) => {
            let login =
                state.access.logins.get_mut(&renewed.login).ok_or(Corrupt::Missing("login", 0))?;
            Arc::make_mut(login).refresh_token.clone_from(&renewed.refresh_token);
        }

        Kind::JoinTokenCreated(token) => {
            state.claim_id(token.id);
            state.access.expiring.insert((token.expires_at, Expiring::JoinToken(token.id)));
            state.access.join_tokens.insert(token.id, Arc::new(token.clone()));
        }
        Kind::JoinTokenUsed(id) => {
            let token = state
                .access
                .join_tokens
                .get_mut(&id.id)
                .ok_or(Corrupt::Missing("join token", id.id))?;
            Arc::make_mut(token).uses = token.uses.saturating_sub(1);
        }
        Kind::JoinTokenDeleted(id) => {
            let gone = state
                .access
                .join_tokens
                .remove(&id.id)
                .ok_or(Corrupt::Missing("join token", id.id))?;
            state.access.expiring.remove(&(gone.expires_at, Expiring::JoinToken(id.id)));
        }
        _ => {
            state.access.version += 1;
            change_rights(state, kind)?;
        }
    }
    Ok(())
}

fn change_rights(state: &mut State, kind: &Kind) -> Result<(), Corrupt> {
    let access = &mut state.access;
    match kind {
        Kind::SettingsUpdated(settings) => access.settings = Arc::new(settings.clone()),

        Kind::UserCreated(subject) => add_member(state, EntityType::User, subject),
        Kind::ServiceAccountCreated(subject) => {
            add_member(state, EntityType::ServiceAccount, subject)
        }
        Kind::UserUpdated(subject) | Kind::ServiceAccountUpdated(subject) => {
            access.member_mut(subject.id)?.subject = subject.clone();
            access.end_logins(subject.id, |_| subject.disabled);
        }
        Kind::UserDeleted(id) | Kind::ServiceAccountDeleted(id) => {
            let gone = access
                .members
                .remove(&SubjectId(id.id))
                .ok_or(Corrupt::Missing("subject", id.id))?;
            access.end_logins(id.id, |_| true);
            state.names.remove(
                if gone.is_user { EntityType::User } else { EntityType::ServiceAccount },
                0,
                &gone.name,
            );
        }
        Kind::PasswordReset(secret) | Kind::SecretRotated(secret) => {
            access.set_secret(secret, |_| true)?
        }
        Kind::PasswordSet(secret) => access.set_secret(secret, |login| login.access_key_id == 0)?,
        Kind::ClaimsChanged(claims) => {
            access.member_mut(claims.user_id)?.claims = Some(claims.clone())
        }

        Kind::AccessKeyCreated(key) => {
            access.expiring.insert((key.expires_at, Expiring::Key(key.id)));
            access.keys.insert(key.id, Arc::new(Key { key: key.clone(), last_used_at: None }));
            state.claim_name(EntityType::AccessKey, key.user_id, &key.name, key.id);
        }
        Kind::AccessKeyDeleted(id) => {
            let gone = access.keys.remove(&id.id).ok_or(Corrupt::Missing("access key", id.id))?;
            access.expiring.remove(&(gone.key.expires_at, Expiring::Key(id.id)));
            access.end_logins(gone.key.user_id, |login| login.access_key_id == id.id);
            state.names.remove(EntityType::AccessKey, gone.key.user_id, &gone.key.name);
        }

        Kind::RoleCreated(role) | Kind::RoleUpdated(role) => {
            access.roles.insert(role.id, Arc::new(role.clone()));
            state.claim_name(EntityType::Role, 0, &role.name, role.id);
        }
        Kind::RoleDeleted(id) => {
            let gone = access.roles.remove(&id.id).ok_or(Corrupt::Missing("role", id.id))?;
            state.names.remove(EntityType::Role, 0, &gone.name);
        }
        Kind::AccessRuleCreated(rule) => {
            access.rules_by_holder.insert((Holder::of(rule), rule.id));
            access.rules_by_scope.insert((rule.scope_id, rule.id));
            access.rules.insert(rule.id, Arc::new(rule.clone()));
            state.claim_id(rule.id);
        }
        Kind::AccessRuleDeleted(id) => {
            let gone = access.rules.remove(&id.id).ok_or(Corrupt::Missing("access rule", id.id))?;
            access.rules_by_holder.remove(&(Holder::of(&gone), id.id));
            access.rules_by_scope.remove(&(gone.scope_id, id.id));
        }

        Kind::IdentityProviderCreated(provider) | Kind::IdentityProviderUpdated(provider) => {
            set_provider(state, provider)
        }
        Kind::ProviderSecretSet(set) => {
            let provider =
                access.provider.as_mut().ok_or(Corrupt::Missing("identity provider", set.id))?;
            Arc::make_mut(provider).secret.clone_from(&set.secret);
        }
        Kind::IdentityProviderDeleted(id) => {
            let gone =
                access.provider.take().ok_or(Corrupt::Missing("identity provider", id.id))?;
            access.end_sso_logins();
            state.names.remove(EntityType::IdentityProvider, 0, &gone.settings.name);
        }
        _ => return Err(Corrupt::UnknownKind),
    }
    Ok(())
}

fn add_member(state: &mut State, kind: EntityType, subject: &Subject) {
    state.claim_name(kind, 0, &subject.name, subject.id);
    let member = Member {
        subject: subject.clone(),
        name: subject.name.as_str().into(),
        is_user: kind == EntityType::User,
        secret: None,
        claims: None,
        last_sign_in_at: None,
    };
    state.access.members.insert(SubjectId(subject.id), Arc::new(member));
}

fn add_login(state: &mut State, login: &Login) {
    let (access, actor) = (&mut state.access, login.actor.unwrap_or_default().id);
    if let Some(node) = state.nodes.get_mut(&NodeId(actor)) {
        Arc::make_mut(node).login = login.login.as_str().into();
    }
    access.expiring.extend(login.expires_at.map(|end| (end, Expiring::Login(login.login.clone()))));
    access.logins_by_actor.insert((actor, login.login.clone()));
    access.logins.insert(login.login.clone(), Arc::new(login.clone()));
}

fn set_provider(state: &mut State, provider: &IdentityProvider) {
    let settings = provider.settings.clone().unwrap_or_default();
    state.claim_name(EntityType::IdentityProvider, 0, &settings.name, provider.id);
    let same = state.access.provider.take().filter(|old| old.is_same_client(&settings));
    if same.is_none() {
        state.access.end_sso_logins();
    }
    if provider.forgets_subjects {
        let members = state.access.members.clone();
        for (id, _) in members.iter().filter(|(_, member)| member.claims.is_some()) {
            if let Some(claims) = state
                .access
                .members
                .get_mut(id)
                .and_then(|member| Arc::make_mut(member).claims.as_mut())
            {
                claims.subject.clear();
            }
        }
    }
    let secret = same.and_then(|old| old.secret.clone());
    state.access.provider = Some(Arc::new(Provider { id: provider.id, settings, secret }));
}

impl Access {
    fn member_mut(&mut self, id: u64) -> Result<&mut Member, Corrupt> {
        self.members
            .get_mut(&SubjectId(id))
            .map(Arc::make_mut)
            .ok_or(Corrupt::Missing("subject", id))
    }

    fn set_secret(
        &mut self,
        secret: &SecretSet,
        ends: impl Fn(&Login) -> bool,
    ) -> Result<(), Corrupt> {
        self.member_mut(secret.subject_id)?.secret = Some(secret.clone());
        self.end_logins(secret.subject_id, |login| login.expires_at.is_some() && ends(login));
        Ok(())
    }

    fn end_logins(&mut self, actor: u64, ends: impl Fn(&Login) -> bool) {
        let ending: Vec<_> = self.logins_of(actor).filter(|login| ends(login)).cloned().collect();
        ending.iter().for_each(|login| self.remove_login(login));
    }

    fn end_sso_logins(&mut self) {
        let all = self.logins.clone();
        all.values()
            .filter(|login| login.method() == SignInMethod::Sso)
            .for_each(|login| self.remove_login(login));
    }

    fn remove_login(&mut self, login: &Login) {
        self.logins.remove(&login.login);
        self.logins_by_actor.remove(&(login.actor.unwrap_or_default().id, login.login.clone()));
        if let Some(end) = login.expires_at {
            self.expiring.remove(&(end, Expiring::Login(login.login.clone())));
        }
    }
}
