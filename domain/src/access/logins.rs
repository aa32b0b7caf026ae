//! Creating, checking and ending logins.
//!
//! A login is the public key of a NATS user. The private key never leaves the client that made it.
//! A session is a login that expires; an agent's login and the first administrator's do not. A
//! login can also create a short-lived child login for another program, which is called delegation.
//!
//! The bus accepts a login until the login's JWT expires. Revocation does not wait for the JWT to
//! expire, because every request is checked against the state by [`authenticate`].

use std::sync::Arc;

use allot_bus_schemas::{
    ActionResult, ActorType, CreateLogin, Id, Login, LoginEnded, Outcome, Refusal, SignInMethod,
    change::Kind, credentials::MAX_DELEGATION_SECONDS,
};

use super::{Expiring, Sender, settings::Lifetimes};
use crate::{
    State, Time, Transaction,
    names::{check_count, check_seconds},
    outcome::result,
};

const MAX_DELEGATION_MS: i64 = MAX_DELEGATION_SECONDS as i64 * 1000;

/// The lifetime of an agent's JWT. It is longer than a user's by default, because each renewal is a
/// reconnection and there may be many thousands of nodes.
const NODE_TOKEN_MS: i64 = 3_600_000;

const MAX_LOGINS: usize = 500_000;
const MAX_LOGINS_PER_SUBJECT: usize = 1_000;

/// The most objects that one `Expire` action removes, so that its commit stays small.
const MAX_EXPIRED_PER_ACTION: usize = 1_000;

/// The length of a NATS public key in base 32.
const PUBLIC_KEY_CHARACTERS: usize = 56;

/// Returns who sent a request with this login, if the login is still valid.
pub fn authenticate(state: &State, login: &str, now: Time) -> Result<Sender, Refusal> {
    if let Some(login) = state.access.logins.get(login)
        && login.expires_at.is_none_or(|end| now < end)
        && let Some(actor) = login.actor
    {
        return Ok(Sender { actor, login: Some(login.clone()), trace_parent: None });
    }
    Err(Refusal::unauthenticated(
        "this login has expired, was revoked or is for another cluster; `allot login` again, or \
         join a node anew",
    ))
}

/// Returns when a JWT that is issued now for this login must expire. `bearer` means that the JWT
/// works without the login's private key.
pub fn credentials_end(state: &State, login: &Login, bearer: bool, now: Time) -> Time {
    let is_node = login.actor.is_some_and(|actor| actor.r#type() == ActorType::Node);
    let is_delegated = !login.parent.is_empty();
    let lifetime_ms = if is_node {
        NODE_TOKEN_MS
    } else if is_delegated && !bearer {
        // These credentials are for a plain NATS client, which cannot renew them.
        MAX_DELEGATION_MS
    } else {
        Lifetimes::of(state).token
    };
    capped_by(login, now + lifetime_ms)
}

/// Returns `time`, or the login's expiry if that comes first.
fn capped_by(login: &Login, time: Time) -> Time {
    login.expires_at.map_or(time, |end| end.min(time))
}

fn login_of(sender: &Sender) -> Result<&Arc<Login>, Refusal> {
    let login = sender.login.as_ref();
    login.ok_or_else(|| Refusal::invalid("this takes a login, and the sender has none"))
}

/// Creates a delegated login, which acts as the sender and ends when the sender's session does.
pub(crate) fn create(
    tx: &mut Transaction,
    sender: &Sender,
    create: &CreateLogin,
) -> Result<ActionResult, Refusal> {
    let creator = login_of(sender)?;
    let mut lifetime_ms =
        check_seconds("validForSeconds", create.valid_for_seconds, MAX_DELEGATION_MS)?;
    // A delegated login is never checked with the identity provider, so its lifetime must not
    // exceed the interval at which a session is checked.
    if creator.method() == SignInMethod::Sso {
        lifetime_ms = lifetime_ms.min(Lifetimes::of(&tx.state).token);
    }
    let session = if creator.parent.is_empty() { &creator.login } else { &creator.parent };
    let login = Login {
        login: create.login.clone(),
        // Without the cap, a short-lived login could prolong itself for ever.
        expires_at: Some(capped_by(creator, tx.time + lifetime_ms)),
        parent: session.clone(),
        refresh_token: None,
        ..Login::clone(creator)
    };
    let count = tx.state.access.logins_of(sender.actor.id).count();
    check_count(count + 1, MAX_LOGINS_PER_SUBJECT, "logins of one subject")?;
    check_new(tx, &login.login)?;
    tx.emit(Kind::LoginCreated(login))?;
    Ok(result("Login", &create.login, 0, Outcome::Created))
}

/// Checks that `login` is an unused public key. A login becomes part of NATS subjects and of the
/// bus's permissions, so it must not be able to hold a dot or a wildcard.
pub(crate) fn check_new(tx: &Transaction, login: &str) -> Result<(), Refusal> {
    let is_base32 = login.chars().all(|c| matches!(c, 'A'..='Z' | '2'..='7'));
    if login.len() != PUBLIC_KEY_CHARACTERS || !login.starts_with('U') || !is_base32 {
        let message =
            "it is not a NATS user's public key; give the 56 characters that start with U";
        return Err(Refusal::invalid(message).within("login"));
    }
    if tx.state.access.logins.contains_key(login) {
        return Err(Refusal::conflict("that key is in use; make a new one").within("login"));
    }
    check_count(tx.state.access.logins.len() + 1, MAX_LOGINS, "logins")
}

/// Ends the session that expires first, if the actor has as many logins as are allowed. This way, a
/// CI pipeline that signs in every time and never signs out keeps working.
pub(super) fn end_oldest_if_full(tx: &mut Transaction, actor_id: u64) -> Result<(), Refusal> {
    let access = tx.state.access.clone();
    if access.logins_of(actor_id).count() < MAX_LOGINS_PER_SUBJECT {
        return Ok(());
    }
    let sessions = access.logins_of(actor_id).filter(|login| login.expires_at.is_some());
    if let Some(oldest) = sessions.min_by_key(|login| login.expires_at) {
        end(tx, &oldest.login)?;
    }
    Ok(())
}

pub(crate) fn sign_out(tx: &mut Transaction, sender: &Sender) -> Result<ActionResult, Refusal> {
    let login = login_of(sender)?;
    if login.expires_at.is_none() {
        return Err(Refusal::conflict(
            "this is the first administrator's key, so there is no session to end; to retire it, \
             disable or delete the user",
        ));
    }
    tx.emit(Kind::SignedOut(LoginEnded { login: login.login.clone(), actor: login.actor }))?;
    Ok(result("Login", &login.login, 0, Outcome::Deleted))
}

/// Ends a login, if it still exists.
pub(crate) fn end(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    if let Some(actor) = tx.state.access.logins.get(login).map(|login| login.actor) {
        tx.emit(Kind::LoginEnded(LoginEnded { login: login.to_owned(), actor }))?;
    }
    Ok(())
}

/// Removes expired logins, access keys and join tokens from the state. This is only housekeeping:
/// each of them is refused from the moment it expires, whether or not it has been removed.
pub(crate) fn expire(tx: &mut Transaction) -> Result<(), Refusal> {
    for _ in 0..MAX_EXPIRED_PER_ACTION {
        let Some((expires_at, next)) = tx.state.access.expiring.get_min().cloned() else { break };
        if expires_at > tx.time {
            break;
        }
        match next {
            Expiring::Login(login) => end(tx, &login)?,
            Expiring::Key(id) => tx.emit(Kind::AccessKeyDeleted(Id { id }))?,
            Expiring::JoinToken(id) => tx.emit(Kind::JoinTokenDeleted(Id { id }))?,
        }
    }
    Ok(())
}
