//! Applies the events about sessions, subjects, roles, access rules and join tokens to the state. A
//! login is a public key that stands for a user, a service account or a node on the bus. A subject,
//! or member, is a user or a service account.

use std::sync::Arc;

use allot_bus_schemas::{
    AccessKey, AccessRule, AccountSettings, Claims, EntityType, IdentityProvider, JoinToken, Login,
    LoginEnded, ProviderSecretSet, Role, SecretSet, SessionRenewed, SignInMethod, Subject,
};

use super::{Access, Expiring, Holder, Key, Member, Provider};
use crate::{Corrupt, NodeId, State, SubjectId, Time};

pub(crate) fn add_login(state: &mut State, login: &Login) -> Result<(), Corrupt> {
    let actor_id = login.actor.unwrap_or_default().id;
    if let Some(node) = state.nodes.get_mut(&NodeId(actor_id)) {
        Arc::make_mut(node).login = login.login.as_str().into();
    }
    let access = &mut state.access;
    if let Some(expires_at) = login.expires_at {
        access.expiring.insert((expires_at, Expiring::Login(login.login.clone())));
    }
    access.logins_by_actor.insert((actor_id, login.login.clone()));
    access.logins.insert(login.login.clone(), Arc::new(login.clone()));
    Ok(())
}

pub(crate) fn sign_in(state: &mut State, login: &Login, time: Time) -> Result<(), Corrupt> {
    add_login(state, login)?;
    let member = state.access.member_mut(login.actor.unwrap_or_default().id)?;
    member.last_sign_in_at = Some(time);
    if let Some(key) = state.access.keys.get_mut(&login.access_key_id) {
        Arc::make_mut(key).last_used_at = Some(time);
    }
    Ok(())
}

pub(crate) fn renew_session(state: &mut State, renewed: &SessionRenewed) -> Result<(), Corrupt> {
    let login = state.access.logins.get_mut(&renewed.login).ok_or(Corrupt::Missing("login", 0))?;
    Arc::make_mut(login).refresh_token.clone_from(&renewed.refresh_token);
    Ok(())
}

/// Ends a login, together with the logins that it created.
pub(crate) fn end_login(state: &mut State, ended: &LoginEnded) -> Result<(), Corrupt> {
    let actor_id = ended.actor.unwrap_or_default().id;
    let is_ended = |login: &Login| login.login == ended.login || login.parent == ended.login;
    state.access.end_logins(actor_id, is_ended);
    Ok(())
}

pub(crate) fn add_join_token(state: &mut State, token: &JoinToken) -> Result<(), Corrupt> {
    state.claim_id(token.id);
    state.access.expiring.insert((token.expires_at, Expiring::JoinToken(token.id)));
    state.access.join_tokens.insert(token.id, Arc::new(token.clone()));
    Ok(())
}

pub(crate) fn use_join_token(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let token = state.access.join_tokens.get_mut(&id).ok_or(Corrupt::Missing("join token", id))?;
    Arc::make_mut(token).uses = token.uses.saturating_sub(1);
    Ok(())
}

pub(crate) fn remove_join_token(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let token = state.access.join_tokens.remove(&id).ok_or(Corrupt::Missing("join token", id))?;
    state.access.expiring.remove(&(token.expires_at, Expiring::JoinToken(id)));
    Ok(())
}

pub(crate) fn set_settings(state: &mut State, settings: &AccountSettings) -> Result<(), Corrupt> {
    state.access.settings = Arc::new(settings.clone());
    Ok(())
}

pub(crate) fn add_user(state: &mut State, user: &Subject) -> Result<(), Corrupt> {
    add_subject(state, EntityType::User, user);
    Ok(())
}

pub(crate) fn add_service_account(state: &mut State, account: &Subject) -> Result<(), Corrupt> {
    add_subject(state, EntityType::ServiceAccount, account);
    Ok(())
}

fn add_subject(state: &mut State, kind: EntityType, subject: &Subject) {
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

pub(crate) fn update_subject(state: &mut State, subject: &Subject) -> Result<(), Corrupt> {
    state.access.member_mut(subject.id)?.subject = subject.clone();
    if subject.disabled {
        state.access.end_logins(subject.id, |_| true);
    }
    Ok(())
}

pub(crate) fn remove_subject(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let access = &mut state.access;
    let member = access.members.remove(&SubjectId(id)).ok_or(Corrupt::Missing("subject", id))?;
    access.end_logins(id, |_| true);
    let kind = if member.is_user { EntityType::User } else { EntityType::ServiceAccount };
    state.names.remove(kind, 0, &member.name);
    Ok(())
}

/// Replaces a user's password or a service account's secret, and ends all their sessions. A session
/// is a login that expires.
pub(crate) fn reset_secret(state: &mut State, secret: &SecretSet) -> Result<(), Corrupt> {
    state.access.member_mut(secret.subject_id)?.secret = Some(secret.clone());
    state.access.end_logins(secret.subject_id, |login| login.expires_at.is_some());
    Ok(())
}

/// Applies a user's change of their own password. The sessions of their access keys continue.
pub(crate) fn set_password(state: &mut State, secret: &SecretSet) -> Result<(), Corrupt> {
    state.access.member_mut(secret.subject_id)?.secret = Some(secret.clone());
    let is_ended = |login: &Login| login.expires_at.is_some() && login.access_key_id == 0;
    state.access.end_logins(secret.subject_id, is_ended);
    Ok(())
}

pub(crate) fn set_claims(state: &mut State, claims: &Claims) -> Result<(), Corrupt> {
    state.access.member_mut(claims.user_id)?.claims = Some(claims.clone());
    Ok(())
}

pub(crate) fn add_key(state: &mut State, key: &AccessKey) -> Result<(), Corrupt> {
    state.access.expiring.insert((key.expires_at, Expiring::Key(key.id)));
    state.access.keys.insert(key.id, Arc::new(Key { key: key.clone(), last_used_at: None }));
    state.claim_name(EntityType::AccessKey, key.user_id, &key.name, key.id);
    Ok(())
}

pub(crate) fn remove_key(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let removed = state.access.keys.remove(&id).ok_or(Corrupt::Missing("access key", id))?;
    let key = &removed.key;
    state.access.expiring.remove(&(key.expires_at, Expiring::Key(id)));
    state.access.end_logins(key.user_id, |login| login.access_key_id == id);
    state.names.remove(EntityType::AccessKey, key.user_id, &key.name);
    Ok(())
}

pub(crate) fn set_role(state: &mut State, role: &Role) -> Result<(), Corrupt> {
    state.access.roles.insert(role.id, Arc::new(role.clone()));
    state.claim_name(EntityType::Role, 0, &role.name, role.id);
    Ok(())
}

pub(crate) fn remove_role(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let role = state.access.roles.remove(&id).ok_or(Corrupt::Missing("role", id))?;
    state.names.remove(EntityType::Role, 0, &role.name);
    Ok(())
}

pub(crate) fn add_rule(state: &mut State, rule: &AccessRule) -> Result<(), Corrupt> {
    state.access.rules_by_holder.insert((Holder::of(rule), rule.id));
    state.access.rules_by_scope.insert((rule.scope_id, rule.id));
    state.access.rules.insert(rule.id, Arc::new(rule.clone()));
    state.claim_id(rule.id);
    Ok(())
}

pub(crate) fn remove_rule(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let rule = state.access.rules.remove(&id).ok_or(Corrupt::Missing("access rule", id))?;
    state.access.rules_by_holder.remove(&(Holder::of(&rule), id));
    state.access.rules_by_scope.remove(&(rule.scope_id, id));
    Ok(())
}

/// Sets the identity provider. The client secret and the single sign-on sessions belong to one
/// issuer and client id, so they are dropped if either of those changes.
pub(crate) fn set_provider(state: &mut State, provider: &IdentityProvider) -> Result<(), Corrupt> {
    let settings = provider.settings.clone().unwrap_or_default();
    state.claim_name(EntityType::IdentityProvider, 0, &settings.name, provider.id);
    let access = &mut state.access;
    let secret = match access.provider.take() {
        Some(old) if old.is_same_client(&settings) => old.secret.clone(),
        _ => {
            access.end_sso_logins();
            None
        }
    };
    if provider.forgets_subjects {
        access.forget_subject_claims();
    }
    access.provider = Some(Arc::new(Provider { id: provider.id, settings, secret }));
    Ok(())
}

pub(crate) fn set_provider_secret(
    state: &mut State,
    event: &ProviderSecretSet,
) -> Result<(), Corrupt> {
    let provider =
        state.access.provider.as_mut().ok_or(Corrupt::Missing("identity provider", event.id))?;
    Arc::make_mut(provider).secret.clone_from(&event.secret);
    Ok(())
}

pub(crate) fn remove_provider(state: &mut State, id: u64) -> Result<(), Corrupt> {
    let provider = state.access.provider.take().ok_or(Corrupt::Missing("identity provider", id))?;
    state.access.end_sso_logins();
    state.names.remove(EntityType::IdentityProvider, 0, &provider.settings.name);
    Ok(())
}

impl Access {
    fn member_mut(&mut self, id: u64) -> Result<&mut Member, Corrupt> {
        let member = self.members.get_mut(&SubjectId(id)).ok_or(Corrupt::Missing("subject", id))?;
        Ok(Arc::make_mut(member))
    }

    /// Clears each user's `sub` claim, which a provider may make different for each client.
    fn forget_subject_claims(&mut self) {
        for (id, mut member) in self.members.clone() {
            if member.claims.is_none() {
                continue;
            }
            if let Some(claims) = &mut Arc::make_mut(&mut member).claims {
                claims.subject.clear();
            }
            self.members.insert(id, member);
        }
    }

    fn end_logins(&mut self, actor_id: u64, is_ended: impl Fn(&Login) -> bool) {
        let ended: Vec<_> =
            self.logins_of(actor_id).filter(|login| is_ended(login)).cloned().collect();
        for login in &ended {
            self.remove_login(login);
        }
    }

    fn end_sso_logins(&mut self) {
        for login in self.logins.clone().values() {
            if login.method() == SignInMethod::Sso {
                self.remove_login(login);
            }
        }
    }

    fn remove_login(&mut self, login: &Login) {
        self.logins.remove(&login.login);
        self.logins_by_actor.remove(&(login.actor.unwrap_or_default().id, login.login.clone()));
        if let Some(expires_at) = login.expires_at {
            self.expiring.remove(&(expires_at, Expiring::Login(login.login.clone())));
        }
    }
}
