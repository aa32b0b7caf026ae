//! Making and ending logins. A login is a public key: its secret half never leaves whoever made it.

use allot_bus_schemas::{
    ActionResult, CreateLogin, Login, LoginEnded, Outcome, Refusal, change::Kind, units::format_duration,
};

use super::Sender;
use crate::{Transaction, decide::result, names::check_count};

const LONGEST_SECONDS: u32 = 24 * 3600;

/// Of those that expire. Each of the others belongs to a node or to the first administrator.
const MOST_TEMPORARY: usize = 10_000;

/// Expiry is spread over commands so that each stays small.
const ENDED_AT_ONCE: usize = 1_000;

pub(crate) fn create_login(
    tx: &mut Transaction,
    sender: Sender,
    create: &CreateLogin,
) -> Result<ActionResult, Refusal> {
    check_new_login(tx, &create.login)?;
    if !(1..=LONGEST_SECONDS).contains(&create.valid_for_seconds) {
        let longest = format_duration(i64::from(LONGEST_SECONDS) * 1000);
        return Err(Refusal::invalid(format!("give a time from 1s to {longest}")).within("validForSeconds"));
    }
    let temporary = tx.state.logins.values().filter(|login| login.expires_at.is_some()).count();
    check_count(temporary + 1, MOST_TEMPORARY, "temporary logins")?;

    // Otherwise a short-lived login could prolong itself for ever.
    let wanted = tx.time + i64::from(create.valid_for_seconds) * 1000;
    let expires_at = Some(sender.expires_at.map_or(wanted, |own_end| own_end.min(wanted)));
    tx.emit(Kind::LoginCreated(Login { login: create.login.clone(), actor: Some(sender.actor), expires_at }))?;
    Ok(result("Login", &create.login, 0, Outcome::Created))
}

/// A login becomes a token in subjects and in the bus's permissions, so it must hold no dot or wildcard.
pub(crate) fn check_new_login(tx: &Transaction, login: &str) -> Result<(), Refusal> {
    let base32 = |c: char| matches!(c, 'A'..='Z' | '2'..='7');
    if login.len() != 56 || !login.starts_with('U') || !login.chars().all(base32) {
        let message = "it is not a NATS user's public key; give the 56 characters that start with U";
        return Err(Refusal::invalid(message).within("login"));
    }
    if tx.state.logins.contains_key(login) {
        return Err(Refusal::conflict("that key is in use; make a new one").within("login"));
    }
    Ok(())
}

pub(crate) fn end_login(tx: &mut Transaction, login: &str) -> Result<(), Refusal> {
    if tx.state.logins.contains_key(login) {
        tx.emit(Kind::LoginEnded(LoginEnded { login: login.to_owned() }))?;
    }
    Ok(())
}

pub(crate) fn expire_logins(tx: &mut Transaction) -> Result<(), Refusal> {
    let state = tx.state.clone();
    let now = tx.time;
    let expired = state.logins.values().filter(|login| login.expires_at.is_some_and(|end| end <= now));
    expired.take(ENDED_AT_ONCE).try_for_each(|login| end_login(tx, &login.login))
}
