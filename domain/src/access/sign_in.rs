//! Turns a proof of identity into a login: a public key that stands for its owner on the bus.
//!
//! A client makes a key pair, and sends its public key with a password, a client secret, a join
//! token or the result of single sign-on. The control service first does the slow part outside the
//! loop that writes the log: it hashes the secret, or asks the identity provider. It hands the
//! result to [`sign_in`] as a [`VerifiedSignIn`]. The state may have changed in between, so this
//! module checks the proof against the current state before it records the public key as a login.
//!
//! A single sign-on session is checked with the provider again at each renewal ([`recheck`]), and
//! is ended if the provider no longer accepts it ([`end_rejected_session`]).

use std::sync::Arc;

use allot_bus_schemas::{
    Actor, ActorType, Claims, EntityType, IdentityProviderSettings, Login, Refusal, Sealed,
    SecretSet, SessionRenewed, SignInFailed, SignInMethod, Subject,
    change::Kind,
    credentials::{ClientId, NEW_PASSWORD},
};

use super::{Member, Sender, logins, settings::Lifetimes, subjects};
use crate::{
    State, SubjectId, Time, Transaction,
    names::{check_count, check_text},
    nodes,
};

/// The most groups that the identity provider may list for one user.
const MAX_GROUPS: usize = 1_000;

/// What the control service has established about a sign-in request.
pub enum VerifiedSignIn {
    /// The password matched the stored `hash`. `new_hash` is set if the user chose a new password.
    Password { user: SubjectId, hash: String, new_hash: Option<String> },
    /// A client id and a secret were given. `hash` is the hash of that secret, and has not been
    /// compared with the stored one yet.
    Client { id: Option<ClientId>, hash: String },
    /// The identity provider has authenticated the user.
    Sso(Box<ProviderClaims>),
    /// An agent asks to join as the node `name`. `hash` is the hash of the agent's join token.
    Join { hash: String, name: String },
}

/// What the identity provider has just said about a user.
pub struct ProviderClaims {
    /// The provider's settings at the time when it was asked.
    pub provider: IdentityProviderSettings,
    pub address: Address,
    pub claims: Claims,
    /// `None` if the provider gave no refresh token or, at a renewal, no new one.
    pub refresh_token: Option<Sealed>,
}

/// The e-mail address that the identity provider gives for a user. It becomes their user name.
#[derive(Debug, Default, PartialEq)]
pub struct Address {
    /// An address that the provider has verified, or that an administrator has chosen to trust.
    pub verified: Option<String>,
    /// An address that the provider does not say it has verified. It can only find a user who has
    /// signed in before with the same issuer and subject.
    pub unverified: Option<String>,
}

impl ProviderClaims {
    fn user_name(&self, state: &State) -> Option<&String> {
        if let Some(name) = &self.address.unverified
            && let Some(stored) = state.user_named(name).and_then(|user| user.claims.as_ref())
            && stored.issuer == self.claims.issuer
            && stored.subject == self.claims.subject
        {
            return Some(name);
        }
        self.address.verified.as_ref()
    }
}

/// A sign-in that did not succeed.
pub struct Denial {
    /// The answer to the sender. It tells a stranger nothing about which accounts exist.
    pub refusal: Refusal,
    /// The event for the history, with the real reason. It is `None` if the credentials were not at
    /// fault, as when the request was malformed or only needs to be repeated.
    pub failure: Option<SignInFailed>,
}

impl From<Refusal> for Box<Denial> {
    fn from(refusal: Refusal) -> Self {
        Self::new(Denial { refusal, failure: None })
    }
}

impl Denial {
    /// Records `reason` in the history, but tells the sender only that the credentials are wrong.
    pub fn wrong_credentials(
        method: SignInMethod,
        target: Option<Actor>,
        reason: &str,
    ) -> Box<Self> {
        let message = match method {
            SignInMethod::Password => {
                "the user name or the password is wrong; an administrator can reset the password"
            }
            SignInMethod::JoinToken => {
                "the join token is wrong, used up or expired; `allot node join-token` makes another"
            }
            _ => {
                "the client id or the secret is wrong, or has been replaced or has expired; get a \
                 current pair"
            }
        };
        let mut denial = Self::with_reason(method, target, reason);
        denial.refusal = Refusal::unauthenticated(message);
        denial
    }

    /// Records `reason` and tells it to the sender, who must have proved their identity.
    pub fn with_reason(method: SignInMethod, target: Option<Actor>, reason: &str) -> Box<Self> {
        let refusal = Refusal::unauthenticated(reason);
        let failure =
            SignInFailed { method: method.into(), target, reason: refusal.message.clone() };
        Box::new(Self { refusal, failure: Some(failure) })
    }
}

impl State {
    /// Finds a user by a name as it was typed, in any letter case.
    pub fn user_named(&self, name: &str) -> Option<&Arc<Member>> {
        let id = self.names.get(EntityType::User, 0, &name.trim().to_lowercase())?;
        self.access.members.get(&SubjectId(id))
    }
}

/// Makes `public_key` a login of whoever `verified` identifies. They become the transaction's
/// actor, so the history shows the events as theirs.
pub fn sign_in(
    tx: &mut Transaction,
    public_key: &str,
    verified: VerifiedSignIn,
) -> Result<(), Box<Denial>> {
    logins::check_new(tx, public_key)?;
    let lifetimes = Lifetimes::of(&tx.state);
    let session_end = tx.time + lifetimes.session;
    let mut login =
        Login { login: public_key.into(), expires_at: Some(session_end), ..Login::default() };
    if let Some(origin) = &tx.origin {
        login.address.clone_from(&origin.address);
    }
    let member = match verified {
        VerifiedSignIn::Join { hash, name } => return nodes::join(tx, login, &hash, &name),
        VerifiedSignIn::Password { user, hash, new_hash } => {
            login.set_method(SignInMethod::Password);
            by_password(tx, user, &hash, new_hash)?
        }
        VerifiedSignIn::Client { id: Some(ClientId::AccessKey(id)), hash } => {
            let (user, key_expiry) = by_access_key(&tx.state, id, &hash, tx.time)?;
            login.set_method(SignInMethod::AccessKey);
            login.access_key_id = id;
            login.expires_at = Some(session_end.min(key_expiry));
            user
        }
        VerifiedSignIn::Client { id, hash } => {
            login.set_method(SignInMethod::ClientSecret);
            by_client_secret(&tx.state, id, &hash)?
        }
        VerifiedSignIn::Sso(asserted) => {
            login.set_method(SignInMethod::Sso);
            // Without a refresh token the provider cannot be asked again, so the session is short.
            if asserted.refresh_token.is_none() {
                login.expires_at = Some(tx.time + lifetimes.token);
            }
            login.refresh_token.clone_from(&asserted.refresh_token);
            accept_claims(tx, *asserted)?
        }
    };
    if member.subject.disabled {
        let reason = format!("{} is disabled; ask an administrator", member.name);
        return Err(Denial::with_reason(login.method(), Some(member.actor()), &reason));
    }
    tx.actor = member.actor();
    login.actor = Some(member.actor());
    logins::end_oldest_if_full(tx, member.subject.id)?;
    tx.emit(Kind::SignedIn(login)).map_err(Refusal::from)?;
    Ok(())
}

fn by_password(
    tx: &mut Transaction,
    user_id: SubjectId,
    matched_hash: &str,
    new_hash: Option<String>,
) -> Result<Arc<Member>, Box<Denial>> {
    let method = SignInMethod::Password;
    let replaced =
        || Denial::wrong_credentials(method, None, "the password was replaced during the sign-in");
    let user = tx.state.access.members.get(&user_id).cloned().ok_or_else(replaced)?;
    let password = user.secret.as_ref().filter(|password| password.hash == matched_hash);
    // Only a temporary password, which an administrator has set, expires.
    let expires_at = password.ok_or_else(replaced)?.expires_at;
    if expires_at.is_some_and(|end| end <= tx.time) {
        let reason = "the temporary password has expired; ask an administrator to reset it";
        return Err(Denial::with_reason(method, Some(user.actor()), reason));
    }
    if let Some(hash) = new_hash {
        tx.actor = user.actor();
        let password = SecretSet { subject_id: user_id.0, hash, expires_at: None };
        tx.emit(Kind::PasswordSet(password)).map_err(Refusal::from)?;
    } else if expires_at.is_some() && !user.subject.disabled {
        let refusal = Refusal::unauthenticated("the password is temporary; choose a new one");
        return Err(refusal.within(NEW_PASSWORD).into());
    }
    Ok(user)
}

fn by_client_secret(
    state: &State,
    id: Option<ClientId>,
    hash: &str,
) -> Result<Arc<Member>, Box<Denial>> {
    let method = SignInMethod::ClientSecret;
    let member = match id {
        Some(ClientId::ServiceAccount(id)) => state.access.members.get(&SubjectId(id)),
        _ => None,
    };
    let Some(account) = member.filter(|member| !member.is_user) else {
        return Err(Denial::wrong_credentials(method, None, "no such client id"));
    };
    match &account.secret {
        Some(secret) if secret.hash == hash => Ok(account.clone()),
        _ => Err(Denial::wrong_credentials(method, Some(account.actor()), "wrong secret")),
    }
}

/// Returns the key's user, and the time at which the key expires.
fn by_access_key(
    state: &State,
    id: u64,
    hash: &str,
    now: Time,
) -> Result<(Arc<Member>, Time), Box<Denial>> {
    let method = SignInMethod::AccessKey;
    let key = state.access.keys.get(&id).map(|stored| &stored.key);
    let Some(key) = key.filter(|key| now < key.expires_at) else {
        return Err(Denial::wrong_credentials(
            method,
            None,
            "no such access key, or it has expired",
        ));
    };
    let user = state.member(SubjectId(key.user_id)).map_err(Refusal::from)?;
    if key.hash != hash {
        let reason = format!("wrong secret for the access key {}", key.name);
        return Err(Denial::wrong_credentials(method, Some(user.actor()), &reason));
    }
    Ok((user.clone(), key.expires_at))
}

/// Finds or creates the user whom the identity provider describes, and stores their claims.
fn accept_claims(
    tx: &mut Transaction,
    asserted: ProviderClaims,
) -> Result<Arc<Member>, Box<Denial>> {
    let Some(email) = asserted.user_name(&tx.state).cloned() else {
        let address = asserted.address.unverified.unwrap_or_default();
        let reason = format!(
            "the identity provider does not say that it has verified {address:.254}; an \
             administrator can have it send email_verified, or set trustUnverifiedEmail if users \
             cannot choose their own addresses there"
        );
        return Err(Denial::with_reason(SignInMethod::Sso, None, &reason));
    };
    let ProviderClaims { provider, mut claims, .. } = asserted;
    if tx.state.access.provider.as_ref().is_none_or(|current| current.settings != provider) {
        let problem = "the identity provider's settings were changed during the sign-in; try \
                       again";
        return Err(Refusal::busy(problem).into());
    }
    let existing = tx.state.user_named(&email).cloned();
    let target = existing.as_ref().map(|user| user.actor());
    let deny = |reason: String| Denial::with_reason(SignInMethod::Sso, target, &reason);
    let deny_claims = |refusal: Refusal| {
        deny(format!("the identity provider's claims cannot be used: {refusal}"))
    };
    claims.groups.sort();
    claims.groups.dedup();
    check_claims(&claims).map_err(deny_claims)?;

    let user = match existing {
        Some(user) => user,
        None => create_sso_user(tx, &email).map_err(deny_claims)?,
    };
    let name = &user.name;
    if !user.subject.sso {
        return Err(deny(format!("{name} is a local user here; sign in with the password")));
    }
    // A user is bound to the provider's subject at their first sign-in. If the provider later gives
    // the address to another person, that person does not inherit the user's access.
    if let Some(stored) = &user.claims
        && stored.issuer == claims.issuer
        && !stored.subject.is_empty()
        && stored.subject != claims.subject
    {
        return Err(deny(format!(
            "the user {name} is linked to someone else's account at the identity provider; an \
             administrator can delete that user"
        )));
    }
    claims.user_id = user.subject.id;
    if user.claims.as_ref() != Some(&claims) {
        tx.actor = user.actor();
        tx.emit(Kind::ClaimsChanged(claims)).map_err(Refusal::from)?;
    }
    Ok(user)
}

fn create_sso_user(tx: &mut Transaction, email: &str) -> Result<Arc<Member>, Refusal> {
    // The history shows the new user as the actor. They get the next id.
    tx.actor = Sender::new(ActorType::User, tx.state.next_id()).actor;
    let subject = Subject { name: email.trim().to_lowercase(), sso: true, ..Subject::default() };
    subjects::create(tx, EntityType::User, subject)
}

fn check_claims(claims: &Claims) -> Result<(), Refusal> {
    check_count(claims.groups.len(), MAX_GROUPS, "groups")?;
    for text in claims.groups.iter().chain([&claims.subject, &claims.first_name, &claims.last_name])
    {
        check_text(text)?;
    }
    subjects::check_ids(claims.uid, claims.gid, &claims.supplemental_groups)
}

/// Stores what the provider says about a session's user when the session is renewed. If this
/// returns a denial, the caller must end the session with [`end_rejected_session`].
pub fn recheck(
    tx: &mut Transaction,
    login: &str,
    asserted: ProviderClaims,
) -> Result<(), Box<Denial>> {
    let actor = logins::authenticate(&tx.state, login, tx.time)?.actor;
    let user = asserted.user_name(&tx.state).and_then(|name| tx.state.user_named(name));
    if user.is_none_or(|user| user.actor() != actor) {
        let reason = "the identity provider now gives this user another address; sign in again";
        return Err(Denial::with_reason(SignInMethod::Sso, Some(actor), reason));
    }
    let refresh_token = asserted.refresh_token.clone();
    accept_claims(tx, asserted)?;
    if let Some(refresh_token) = refresh_token {
        keep_refresh_token(tx, login, refresh_token)?;
    }
    Ok(())
}

/// Replaces a session's refresh token with the new one that the provider has issued.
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
    tx.emit(Kind::SessionRenewed(renewed)).map_err(Refusal::from)?;
    Ok(())
}

/// Ends a session that the identity provider no longer accepts.
pub fn end_rejected_session(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    logins::end(tx, login)
}
