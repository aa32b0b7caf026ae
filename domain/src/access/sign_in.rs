//! From a proof of identity to a login. What is slow or needs the network has been done before, off the writer's loop.

use std::sync::Arc;

use allot_bus_schemas::{
    Actor, Claims, EntityType, IdentityProviderSettings, Login, Refusal, Sealed, SecretSet,
    SessionRenewed, SignInFailed, SignInMethod, Subject,
    change::Kind,
    credentials::{ClientId, NEW_PASSWORD},
};

use super::{Member, logins, settings::Lifetimes, subjects};
use crate::{
    State, SubjectId, Time, Transaction,
    names::{check_count, check_text},
    nodes,
};

const MAX_GROUPS: usize = 1_000;

pub enum Proven {
    /// The password matched `hash`.
    Password {
        user: SubjectId,
        hash: String,
        new_hash: Option<String>,
    },
    /// `hash` is of the secret that was given.
    Client {
        id: Option<ClientId>,
        hash: String,
    },
    Sso(Box<Vouched>),
    Join {
        hash: String,
        name: String,
    },
}

/// What the identity provider has just said.
pub struct Vouched {
    /// The settings under which it was asked.
    pub provider: IdentityProviderSettings,
    pub address: Address,
    pub claims: Claims,
    /// Unset if it gave none, or no new one.
    pub refresh_token: Option<Sealed>,
}

/// The names by which the identity provider knows a user.
#[derive(Debug, Default, PartialEq)]
pub struct Address {
    /// The one that it vouches for, or that an administrator has chosen to believe.
    pub verified: Option<String>,
    /// One that it gives without saying whether it has verified it. It only finds a user who is bound to the subject already.
    pub unverified: Option<String>,
}

impl Vouched {
    fn user_name(&self, state: &State) -> Option<&String> {
        let is_bound = |name: &&String| {
            let old = state.user_named(name).and_then(|member| member.claims.as_ref());
            old.is_some_and(|old| {
                old.issuer == self.claims.issuer && old.subject == self.claims.subject
            })
        };
        self.address.unverified.as_ref().filter(is_bound).or(self.address.verified.as_ref())
    }
}

/// The sender gets `refusal`, which tells a stranger nothing. The history gets `failure`, if it was one.
pub struct Denial {
    pub refusal: Refusal,
    pub failure: Option<SignInFailed>,
}

impl From<Refusal> for Box<Denial> {
    fn from(refusal: Refusal) -> Self {
        Self::new(Denial { refusal, failure: None })
    }
}

impl Denial {
    /// The sender is told only that the credentials are wrong.
    pub fn wrong(method: SignInMethod, target: Option<Actor>, reason: &str) -> Box<Self> {
        let message = match method {
            SignInMethod::Password => {
                "the user name or the password is wrong; an administrator can reset the password"
            }
            SignInMethod::JoinToken => {
                "the join token is wrong, used up or expired; `allot node join-token` makes another"
            }
            _ => {
                "the client id or the secret is wrong, or has been replaced or has expired; get a current pair"
            }
        };
        Box::new(Self {
            refusal: Refusal::unauthenticated(message),
            ..*Self::telling(method, target, reason)
        })
    }

    /// For a sender who has shown who they are, and may be told.
    pub fn telling(method: SignInMethod, target: Option<Actor>, reason: &str) -> Box<Self> {
        let refusal = Refusal::unauthenticated(reason);
        let failure =
            SignInFailed { method: method.into(), target, reason: refusal.message.clone() };
        Box::new(Self { refusal, failure: Some(failure) })
    }
}

impl State {
    pub fn user_named(&self, name: &str) -> Option<&Arc<Member>> {
        self.access.members.get(&SubjectId(self.names.get(
            EntityType::User,
            0,
            &name.trim().to_lowercase(),
        )?))
    }
}

/// The events are the subject's own doing, so this sets the transaction's actor.
pub fn sign_in(tx: &mut Transaction, login: &str, proven: Proven) -> Result<(), Box<Denial>> {
    logins::check_new(tx, login)?;
    let lifetimes = Lifetimes::of(&tx.state);
    let address = tx.origin.as_ref().map(|origin| origin.address.clone()).unwrap_or_default();
    let mut login = Login {
        login: login.into(),
        address,
        expires_at: Some(tx.time + lifetimes.session),
        ..Login::default()
    };
    let (method, member) = match proven {
        Proven::Join { hash, name } => return nodes::join(tx, login, &hash, &name),
        Proven::Password { user, hash, new_hash } => {
            (SignInMethod::Password, by_password(tx, user, &hash, new_hash)?)
        }
        Proven::Client { id: Some(ClientId::AccessKey(id)), hash } => {
            let (member, end) = by_access_key(&tx.state, id, &hash, tx.time)?;
            (login.access_key_id, login.expires_at) = (id, login.expires_at.min(Some(end)));
            (SignInMethod::AccessKey, member)
        }
        Proven::Client { id, hash } => {
            (SignInMethod::ClientSecret, by_secret(&tx.state, id, &hash)?)
        }
        Proven::Sso(vouched) => {
            // Without a refresh token the provider cannot be asked again.
            if vouched.refresh_token.is_none() {
                login.expires_at = Some(tx.time + lifetimes.token);
            }
            login.refresh_token.clone_from(&vouched.refresh_token);
            (SignInMethod::Sso, take_claims(tx, *vouched)?)
        }
    };
    if member.subject.disabled {
        let reason = format!("{} is disabled; ask an administrator", member.name);
        return Err(Denial::telling(method, Some(member.actor()), &reason));
    }
    tx.actor = member.actor();
    logins::make_room_for_another(tx, member.subject.id)?;
    let login = Login { actor: Some(member.actor()), method: method.into(), ..login };
    Ok(tx.emit(Kind::SignedIn(login)).map_err(Refusal::from)?)
}

fn by_password(
    tx: &mut Transaction,
    user: SubjectId,
    hash: &str,
    new_hash: Option<String>,
) -> Result<Arc<Member>, Box<Denial>> {
    let method = SignInMethod::Password;
    let member = tx.state.access.members.get(&user).cloned();
    let secret = member
        .as_ref()
        .and_then(|member| member.secret.clone())
        .filter(|secret| secret.hash == hash);
    let Some((member, secret)) = member.zip(secret) else {
        return Err(Denial::wrong(method, None, "the password was replaced just then"));
    };
    if secret.expires_at.is_some_and(|end| end <= tx.time) {
        let reason = "the temporary password has expired; ask an administrator to reset it";
        return Err(Denial::telling(method, Some(member.actor()), reason));
    }
    match new_hash {
        Some(hash) => {
            tx.actor = member.actor();
            tx.emit(Kind::PasswordSet(SecretSet { subject_id: user.0, hash, expires_at: None }))
                .map_err(Refusal::from)?;
        }
        None if secret.expires_at.is_some() && !member.subject.disabled => {
            return Err(Refusal::unauthenticated("the password is temporary; choose a new one")
                .within(NEW_PASSWORD)
                .into());
        }
        None => {}
    }
    Ok(member)
}

fn by_secret(state: &State, id: Option<ClientId>, hash: &str) -> Result<Arc<Member>, Box<Denial>> {
    let method = SignInMethod::ClientSecret;
    let member = match id {
        Some(ClientId::ServiceAccount(id)) => {
            state.access.members.get(&SubjectId(id)).filter(|member| !member.is_user)
        }
        _ => None,
    };
    let member = member.ok_or_else(|| Denial::wrong(method, None, "no such client id"))?;
    match &member.secret {
        Some(secret) if secret.hash == hash => Ok(member.clone()),
        _ => Err(Denial::wrong(method, Some(member.actor()), "wrong secret")),
    }
}

/// Also returns when the key expires.
fn by_access_key(
    state: &State,
    id: u64,
    hash: &str,
    now: Time,
) -> Result<(Arc<Member>, Time), Box<Denial>> {
    let method = SignInMethod::AccessKey;
    let own = state.access.keys.get(&id).filter(|own| now < own.key.expires_at);
    let key = &own
        .ok_or_else(|| Denial::wrong(method, None, "no such access key, or it has expired"))?
        .key;
    let member = state.member(SubjectId(key.user_id)).map_err(Refusal::from)?;
    if key.hash != hash {
        return Err(Denial::wrong(
            method,
            Some(member.actor()),
            &format!("wrong secret for the access key {}", key.name),
        ));
    }
    Ok((member.clone(), key.expires_at))
}

/// The first to sign in with an address keeps it, so a provider that gives it to someone else gives them nothing.
fn take_claims(tx: &mut Transaction, vouched: Vouched) -> Result<Arc<Member>, Box<Denial>> {
    let Some(email) = vouched.user_name(&tx.state).cloned() else {
        let address = vouched.address.unverified.unwrap_or_default();
        let reason = format!(
            "the identity provider does not say that it has verified {address:.254}; an administrator can have it send \
             email_verified, or set trustUnverifiedEmail if users cannot choose their own addresses there"
        );
        return Err(Denial::telling(SignInMethod::Sso, None, &reason));
    };
    let Vouched { provider, mut claims, .. } = vouched;
    let known = tx.state.user_named(&email).cloned();
    let deny = |reason: &str| {
        Denial::telling(SignInMethod::Sso, known.as_ref().map(|member| member.actor()), reason)
    };
    if tx.state.access.provider.as_ref().is_none_or(|now| now.settings != provider) {
        return Err(Refusal::busy(
            "the identity provider's settings were changed just then; try again",
        )
        .into());
    }
    claims.groups.sort();
    claims.groups.dedup();
    let unusable = |refusal: Refusal| {
        deny(&format!("the identity provider's claims cannot be used: {refusal}"))
    };
    check_claims(&claims).map_err(unusable)?;

    let member = match known.clone() {
        Some(member) => member,
        None => {
            tx.actor =
                super::Sender::new(allot_bus_schemas::ActorType::User, tx.state.next_id()).actor;
            let subject =
                Subject { name: email.trim().to_lowercase(), sso: true, ..Subject::default() };
            subjects::create(tx, EntityType::User, subject).map_err(unusable)?
        }
    };
    if !member.subject.sso {
        return Err(deny(&format!(
            "{} is a local user here; sign in with the password",
            member.name
        )));
    }
    let binding =
        member.claims.as_ref().filter(|old| old.issuer == claims.issuer && !old.subject.is_empty());
    if binding.is_some_and(|old| old.subject != claims.subject) {
        return Err(deny(&format!(
            "{} has been someone else's here; an administrator can delete that user",
            member.name
        )));
    }
    claims.user_id = member.subject.id;
    if member.claims.as_ref() != Some(&claims) {
        tx.actor = member.actor();
        tx.emit(Kind::ClaimsChanged(claims)).map_err(Refusal::from)?;
    }
    Ok(member)
}

fn check_claims(claims: &Claims) -> Result<(), Refusal> {
    check_count(claims.groups.len(), MAX_GROUPS, "groups")?;
    claims
        .groups
        .iter()
        .chain([&claims.subject, &claims.first_name, &claims.last_name])
        .try_for_each(|text| check_text(text))?;
    subjects::check_ids(claims.uid, claims.gid, &claims.supplemental_groups)
}

/// Takes in what the provider says of a session's user at a renewal. After a denial, call [`disown`].
pub fn recheck(tx: &mut Transaction, login: &str, vouched: Vouched) -> Result<(), Box<Denial>> {
    let actor = logins::authenticate(&tx.state, login, tx.time)?.actor;
    let member = vouched.user_name(&tx.state).and_then(|name| tx.state.user_named(name));
    if member.map(|member| member.actor()) != Some(actor) {
        let reason = "the identity provider now gives this user another address; sign in again";
        return Err(Denial::telling(SignInMethod::Sso, Some(actor), reason));
    }
    let refresh_token = vouched.refresh_token.clone();
    take_claims(tx, vouched)?;
    match refresh_token {
        Some(refresh_token) => keep_refresh_token(tx, login, refresh_token),
        None => Ok(()),
    }
}

/// Replaces a session's refresh token with the one that the provider has rotated it to.
pub fn keep_refresh_token(
    tx: &mut Transaction,
    login: &str,
    refresh_token: Sealed,
) -> Result<(), Box<Denial>> {
    tx.actor = logins::authenticate(&tx.state, login, tx.time)?.actor;
    let renewed = SessionRenewed {
        login: login.into(),
        actor: Some(tx.actor),
        refresh_token: Some(refresh_token),
    };
    Ok(tx.emit(Kind::SessionRenewed(renewed)).map_err(Refusal::from)?)
}

/// Ends a session that the provider no longer vouches for.
pub fn disown(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    logins::end(tx, login)
}
