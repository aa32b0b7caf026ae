//! Making and ending logins. A login is a public key: its secret half never leaves whoever made it.

use std::sync::Arc;

use allot_bus_schemas::{
    ActionResult, ActorType, CreateLogin, Id, Login, LoginEnded, Outcome, Refusal, SignInMethod,
    change::Kind,
};

use super::{Expiring, Sender, settings::Lifetimes};
use crate::{
    State, Time, Transaction,
    names::{check_count, check_seconds},
    outcome::result,
};

const MAX_DELEGATION_MS: i64 = allot_bus_schemas::credentials::MAX_DELEGATION_SECONDS as i64 * 1000;

/// Longer than a user's, since each renewal is a reconnection and there may be many thousands of nodes.
const NODE_TOKEN_MS: i64 = 3_600_000;

const MAX_LOGINS: usize = 500_000;
const MAX_LOGINS_OF_ONE: usize = 1_000;

/// Expiry is spread over commands so that each stays small.
const ENDED_AT_ONCE: usize = 1_000;

pub fn authenticate(state: &State, login: &str, now: Time) -> Result<Sender, Refusal> {
    let current =
        state.access.logins.get(login).filter(|login| login.expires_at.is_none_or(|end| now < end));
    current.and_then(|login| Some(Sender { actor: login.actor?, login: Some(login.clone()), trace_parent: None })).ok_or_else(|| {
        Refusal::unauthenticated(
            "this login has expired, was revoked or is for another cluster; `allot login` again, or join a node anew",
        )
    })
}

/// When a JWT that is minted now must expire. Revocation does not wait for that: every request is checked.
pub fn credentials_end(state: &State, login: &Login, bearer: bool, now: Time) -> Time {
    let lifetime = match login.actor.unwrap_or_default().r#type() {
        ActorType::Node => NODE_TOKEN_MS,
        // It is for a plain NATS client, which cannot renew.
        _ if !login.parent.is_empty() && !bearer => MAX_DELEGATION_MS,
        _ => Lifetimes::of(state).token,
    };
    login.expires_at.unwrap_or(Time::MAX).min(now + lifetime)
}

fn own_login(sender: &Sender) -> Result<&Arc<Login>, Refusal> {
    sender
        .login
        .as_ref()
        .ok_or_else(|| Refusal::invalid("this takes a login, and the sender has none"))
}

pub(crate) fn create(
    tx: &mut Transaction,
    sender: &Sender,
    create: &CreateLogin,
) -> Result<ActionResult, Refusal> {
    let own = own_login(sender)?;
    let mut lasts = check_seconds(create.valid_for_seconds, MAX_DELEGATION_MS)?;
    // Nobody asks the identity provider about it again.
    if own.method() == SignInMethod::Sso {
        lasts = lasts.min(Lifetimes::of(&tx.state).token);
    }
    let login = Login {
        login: create.login.clone(),
        // Otherwise a short-lived login could prolong itself for ever.
        expires_at: Some(own.expires_at.unwrap_or(Time::MAX).min(tx.time + lasts)),
        parent: if own.parent.is_empty() { own.login.clone() } else { own.parent.clone() },
        refresh_token: None,
        ..Login::clone(own)
    };
    check_count(
        tx.state.access.logins_of(sender.actor.id).count() + 1,
        MAX_LOGINS_OF_ONE,
        "logins of one subject",
    )?;
    check_new(tx, &login.login)?;
    tx.emit(Kind::LoginCreated(login))?;
    Ok(result("Login", &create.login, 0, Outcome::Created))
}

/// A login becomes a token in subjects and in the bus's permissions, so it must hold no dot or wildcard.
pub(crate) fn check_new(tx: &Transaction, login: &str) -> Result<(), Refusal> {
    let base32 = |c: char| matches!(c, 'A'..='Z' | '2'..='7');
    if login.len() != 56 || !login.starts_with('U') || !login.chars().all(base32) {
        let message =
            "it is not a NATS user's public key; give the 56 characters that start with U";
        return Err(Refusal::invalid(message).within("login"));
    }
    if tx.state.access.logins.contains_key(login) {
        return Err(Refusal::conflict("that key is in use; make a new one").within("login"));
    }
    check_count(tx.state.access.logins.len() + 1, MAX_LOGINS, "logins")
}

/// A pipeline that signs in for each run and never signs out loses its oldest session, rather than its newest.
pub(super) fn make_room_for_another(tx: &mut Transaction, actor: u64) -> Result<(), Refusal> {
    let access = tx.state.access.clone();
    let oldest = || {
        access.logins_of(actor).filter_map(|login| Some((login.expires_at?, &login.login))).min()
    };
    match (access.logins_of(actor).count() >= MAX_LOGINS_OF_ONE).then(oldest).flatten() {
        Some((_, login)) => end(tx, login),
        None => Ok(()),
    }
}

pub(crate) fn sign_out(tx: &mut Transaction, sender: &Sender) -> Result<ActionResult, Refusal> {
    let own = own_login(sender)?;
    if own.expires_at.is_none() {
        return Err(Refusal::conflict(
            "this is the first administrator's key and no session; to retire it, disable or delete the user",
        ));
    }
    tx.emit(Kind::SignedOut(LoginEnded { login: own.login.clone(), actor: own.actor }))?;
    Ok(result("Login", &own.login, 0, Outcome::Deleted))
}

pub(crate) fn end(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    if let Some(actor) = tx.state.access.logins.get(login).map(|login| login.actor) {
        tx.emit(Kind::LoginEnded(LoginEnded { login: login.to_owned(), actor }))?;
    }
    Ok(())
}

/// Logins, access keys and join tokens. Each is refused from the moment its time is up; this only tidies.
pub(crate) fn expire(tx: &mut Transaction) -> Result<(), Refusal> {
    for _ in 0..ENDED_AT_ONCE {
        match tx.state.access.expiring.get_min().filter(|(end, _)| *end <= tx.time).cloned() {
            Some((_, Expiring::Login(login))) => end(tx, &login)?,
            Some((_, Expiring::Key(id))) => tx.emit(Kind::AccessKeyDeleted(Id { id }))?,
            Some((_, Expiring::JoinToken(id))) => tx.emit(Kind::JoinTokenDeleted(Id { id }))?,
            None => break,
        }
    }
    Ok(())
}
