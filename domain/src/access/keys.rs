//! Passwords, client secrets and access keys. Only their hashes come here.

use allot_bus_schemas::{
    AccessKey, AccessKeyName, ActionResult, ActorType, CreateAccessKey, EntityType, Id, Outcome,
    Refusal, SecretSet, SetSecret, Subject, change::Kind, credentials::PASSWORD_HASH_PREFIX,
    units::format_time,
};

use super::{
    Grants, Sender,
    settings::Lifetimes,
    subjects::{find_member, kind_word, require_for_ids},
};
use crate::{
    SubjectId, Transaction, name_some,
    names::{check_count, check_name, check_seconds},
    nodes,
    outcome::result,
};

const DAY_MS: i64 = 24 * 3_600_000;
const TEMPORARY_PASSWORD_MS: i64 = 7 * DAY_MS;
const DEFAULT_KEY_MS: i64 = 90 * DAY_MS;
const MAX_KEYS_OF_ONE: usize = 20;
const PASSWORD_HASH_BYTES: usize = 160;

pub(crate) fn check_secret_hash(hash: &str) -> Result<(), Refusal> {
    if hash.len() == 64 && hash.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f')) {
        return Ok(());
    }
    Err(Refusal::invalid("give the secret's SHA-256, as 64 lower-case hex digits").within("hash"))
}

/// Resets a user's password, or rotates a service account's secret.
pub(crate) fn replace(
    tx: &mut Transaction,
    grants: &Grants,
    kind: EntityType,
    set: &SetSecret,
) -> Result<ActionResult, Refusal> {
    let member = find_member(&tx.state, grants, kind, &set.name)?;
    require_for_ids(grants, &Subject::default(), &member.subject)?;
    let mut result = result(kind_word(&member), &member.name, member.subject.id, Outcome::Updated);
    result.notes.extend(nodes::delete_tokens_of(tx, member.subject.id)?);
    let mut secret =
        SecretSet { subject_id: member.subject.id, hash: set.hash.clone(), expires_at: None };
    if !member.is_user {
        check_secret_hash(&set.hash)?;
        tx.emit(Kind::SecretRotated(secret))?;
        return Ok(result);
    }

    if member.subject.sso {
        let problem = format!(
            "{} signs in through the identity provider; reset the password there",
            member.name
        );
        return Err(Refusal::conflict(problem));
    }
    if !set.hash.starts_with(PASSWORD_HASH_PREFIX) || set.hash.len() > PASSWORD_HASH_BYTES {
        return Err(Refusal::invalid(format!(
            "give a PHC string that starts {PASSWORD_HASH_PREFIX}"
        ))
        .within("hash"));
    }
    // Whoever made the reset necessary may have made keys.
    result.notes.extend(
        delete_all(tx, member.subject.id)?
            .map(|names| format!("their access keys ({names}) are deleted")),
    );
    let end = tx.time + TEMPORARY_PASSWORD_MS;
    result.notes.push(format!(
        "the password must be changed at the first sign-in, before {}",
        format_time(end)
    ));
    secret.expires_at = Some(end);
    tx.emit(Kind::PasswordReset(secret))?;
    Ok(result)
}

pub(crate) fn create(
    tx: &mut Transaction,
    sender: &Sender,
    create: &CreateAccessKey,
) -> Result<ActionResult, Refusal> {
    check_name(&create.name)?;
    check_secret_hash(&create.hash)?;
    // Otherwise what expires could renew itself for ever.
    let is_session = sender
        .login
        .as_ref()
        .is_none_or(|login| login.access_key_id == 0 && login.parent.is_empty());
    if sender.actor.r#type() != ActorType::User || !is_session {
        return Err(Refusal::forbidden(
            "only a user who has signed in themselves makes access keys; `allot login` first",
        ));
    }
    let (state, user_id) = (&tx.state, sender.actor.id);
    let longest = Lifetimes::of(state).longest_access_key;
    let lasts = match create.valid_for_seconds {
        0 => DEFAULT_KEY_MS.min(longest),
        seconds => check_seconds(seconds, longest)?,
    };
    if state.names.get(EntityType::AccessKey, user_id, &create.name).is_some() {
        return Err(Refusal::conflict(format!(
            "you have an access key {}; delete it, or choose another name",
            create.name
        )));
    }
    let count = state.names.children(EntityType::AccessKey, user_id).count();
    check_count(count + 1, MAX_KEYS_OF_ONE, "access keys of one user")?;

    let (id, expires_at) = (state.next_id(), tx.time + lasts);
    let mut notes = vec![format!("it expires at {}", format_time(expires_at))];
    if state.member(SubjectId(user_id))?.subject.sso {
        notes.push("it has the rules that name you, and not those of your groups".into());
    }
    let key =
        AccessKey { id, name: create.name.clone(), user_id, hash: create.hash.clone(), expires_at };
    tx.emit(Kind::AccessKeyCreated(key))?;
    Ok(ActionResult { notes, ..result("AccessKey", &create.name, id, Outcome::Created) })
}

pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    key: &AccessKeyName,
) -> Result<ActionResult, Refusal> {
    let user = match key.user.as_str() {
        "" => grants.actor.id,
        name => find_member(&tx.state, grants, EntityType::User, name)?.subject.id,
    };
    let id = tx.state.find(EntityType::AccessKey, user, &key.name)?;
    tx.emit(Kind::AccessKeyDeleted(Id { id }))?;
    Ok(result("AccessKey", &key.name, id, Outcome::Deleted))
}

/// Returns some of their names.
pub(super) fn delete_all(tx: &mut Transaction, user: u64) -> Result<Option<String>, Refusal> {
    let state = tx.state.clone();
    let keys = || {
        state
            .names
            .children(EntityType::AccessKey, user)
            .filter_map(|id| state.access.keys.get(&id))
    };
    keys().try_for_each(|own| tx.emit(Kind::AccessKeyDeleted(Id { id: own.key.id })))?;
    Ok(name_some(keys().map(|own| &own.key.name)))
}
