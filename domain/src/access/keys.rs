//! Setting passwords and client secrets, and creating and deleting access keys.
//!
//! The client makes each secret and sends only its hash, so no secret reaches this module or the
//! log.

use allot_bus_schemas::{
    AccessKey, AccessKeyName, ActionResult, ActorType, CreateAccessKey, EntityType, Id, Outcome,
    Refusal, SecretSet, SetSecret, Subject, change::Kind, credentials::PASSWORD_HASH_PREFIX,
    units::format_time,
};

use super::{
    Grants, Member, Sender,
    settings::Lifetimes,
    subjects::{authorize_unix_ids, find_member, result_for},
};
use crate::{
    SubjectId, Transaction,
    names::{check_count, check_name, check_seconds, list_first_names},
    nodes,
    outcome::result,
};

const DAY_MS: i64 = 24 * 3_600_000;
const TEMPORARY_PASSWORD_LIFETIME_MS: i64 = 7 * DAY_MS;
const DEFAULT_KEY_LIFETIME_MS: i64 = 90 * DAY_MS;
const MAX_KEYS_PER_USER: usize = 20;
const MAX_PASSWORD_HASH_BYTES: usize = 160;

/// Checks the form of the hash of a client secret, an access key or a join token.
pub(crate) fn check_secret_hash(hash: &str) -> Result<(), Refusal> {
    if hash.len() == 64 && hash.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f')) {
        return Ok(());
    }
    Err(Refusal::invalid("give the secret's SHA-256, as 64 lower-case hex digits").within("hash"))
}

/// Resets a user's password, or rotates a service account's secret.
///
/// The old secret may have been stolen, so whatever it could have been used to create is deleted
/// too: the join tokens and access keys of that user or service account.
pub(crate) fn replace(
    tx: &mut Transaction,
    grants: &Grants,
    kind: EntityType,
    set: &SetSecret,
) -> Result<ActionResult, Refusal> {
    let member = find_member(&tx.state, grants, kind, &set.name)?;
    // Whoever sets the secret can run workloads with the member's Unix ids.
    authorize_unix_ids(grants, &Subject::default(), &member.subject)?;
    let subject_id = member.subject.id;
    let mut result = result_for(&member, Outcome::Updated);
    result.notes.extend(nodes::delete_tokens_of(tx, subject_id)?);
    if member.is_user {
        result.notes.extend(reset_password(tx, &member, &set.hash)?);
    } else {
        check_secret_hash(&set.hash)?;
        let secret = SecretSet { subject_id, hash: set.hash.clone(), expires_at: None };
        tx.emit(Kind::SecretRotated(secret))?;
    }
    Ok(result)
}

/// Gives the user a temporary password, and returns notes for the administrator.
fn reset_password(tx: &mut Transaction, user: &Member, hash: &str) -> Result<Vec<String>, Refusal> {
    if user.subject.sso {
        return Err(Refusal::conflict(format!(
            "{} signs in through the identity provider; reset the password there",
            user.name
        )));
    }
    if !hash.starts_with(PASSWORD_HASH_PREFIX) || hash.len() > MAX_PASSWORD_HASH_BYTES {
        let problem = format!("give a PHC string that starts {PASSWORD_HASH_PREFIX}");
        return Err(Refusal::invalid(problem).within("hash"));
    }
    let mut notes = Vec::new();
    if let Some(names) = delete_all(tx, user.subject.id)? {
        notes.push(format!("their access keys ({names}) are deleted"));
    }
    let expires_at = tx.time + TEMPORARY_PASSWORD_LIFETIME_MS;
    notes.push(format!(
        "the password must be changed at the first sign-in, before {}",
        format_time(expires_at)
    ));
    tx.emit(Kind::PasswordReset(SecretSet {
        subject_id: user.subject.id,
        hash: hash.to_owned(),
        expires_at: Some(expires_at),
    }))?;
    Ok(notes)
}

/// Creates an access key for the sender.
pub(crate) fn create(
    tx: &mut Transaction,
    sender: &Sender,
    create: &CreateAccessKey,
) -> Result<ActionResult, Refusal> {
    let name = &create.name;
    check_name(name)?;
    check_secret_hash(&create.hash)?;
    // A sender who uses an access key or a delegated login (a short-lived key that was made for
    // another program) may not create keys. Otherwise either credential could outlive its own
    // expiry.
    let is_indirect = sender
        .login
        .as_ref()
        .is_some_and(|login| login.access_key_id != 0 || !login.parent.is_empty());
    if sender.actor.r#type() != ActorType::User || is_indirect {
        return Err(Refusal::forbidden(
            "only a user who has signed in themselves makes access keys; `allot login` first",
        ));
    }
    let state = &tx.state;
    let user_id = sender.actor.id;
    let max_lifetime_ms = Lifetimes::of(state).longest_access_key;
    let lifetime_ms = match create.valid_for_seconds {
        0 => DEFAULT_KEY_LIFETIME_MS.min(max_lifetime_ms),
        seconds => check_seconds("validForSeconds", seconds, max_lifetime_ms)?,
    };
    if state.names.get(EntityType::AccessKey, user_id, name).is_some() {
        return Err(Refusal::conflict(format!(
            "you have an access key {name}; delete it, or choose another name"
        )));
    }
    let count = state.names.children(EntityType::AccessKey, user_id).count();
    check_count(count + 1, MAX_KEYS_PER_USER, "access keys of one user")?;

    let id = state.next_id();
    let expires_at = tx.time + lifetime_ms;
    let mut notes = vec![format!("it expires at {}", format_time(expires_at))];
    if state.member(SubjectId(user_id))?.subject.sso {
        notes.push("it has the rules that name you, and not those of your groups".into());
    }
    let key = AccessKey { id, name: name.clone(), user_id, hash: create.hash.clone(), expires_at };
    tx.emit(Kind::AccessKeyCreated(key))?;
    Ok(ActionResult { notes, ..result("AccessKey", name, id, Outcome::Created) })
}

/// Deletes an access key of the named user, or of the caller if no user is named.
pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    key: &AccessKeyName,
) -> Result<ActionResult, Refusal> {
    let user_id = match key.user.as_str() {
        "" => grants.actor.id,
        name => find_member(&tx.state, grants, EntityType::User, name)?.subject.id,
    };
    let id = tx.state.find(EntityType::AccessKey, user_id, &key.name)?;
    tx.emit(Kind::AccessKeyDeleted(Id { id }))?;
    Ok(result("AccessKey", &key.name, id, Outcome::Deleted))
}

/// Deletes all of a user's access keys. If there were any, returns the first few names.
pub(super) fn delete_all(tx: &mut Transaction, user_id: u64) -> Result<Option<String>, Refusal> {
    let before = tx.state.clone();
    let ids = before.names.children(EntityType::AccessKey, user_id);
    let keys: Vec<_> =
        ids.filter_map(|id| before.access.keys.get(&id)).map(|stored| &stored.key).collect();
    for key in &keys {
        tx.emit(Kind::AccessKeyDeleted(Id { id: key.id }))?;
    }
    Ok(list_first_names(keys.iter().map(|key| &key.name)))
}
