//! Creating and changing a credential. Its values are never shown again, to anyone.

use allot_bus_schemas::{
    ActionResult, Asset, AssetName, CredentialType, EntityType, PERSONAL, Refusal, SetCredential,
    Values, Word, credential_keys as keys, limits::KIB,
};

use super::{Saving, find, is_personal, save};
use crate::{
    ClusterId, Transaction,
    access::{Grants, find_scope},
    names::{check_count, check_name, check_text, check_word},
    secrets::{Vault, open_any},
};

const MAX_KEYS: usize = 64;
const CREDENTIAL_BYTES: usize = 64 * KIB;

/// Each comes with the size of its value. A key may become a file's name.
pub(super) fn check_keys<'a>(
    keys: impl Iterator<Item = (&'a String, usize)>,
    most_bytes: usize,
) -> Result<(), Refusal> {
    let (mut count, mut bytes) = (0, 0);
    for (key, size) in keys {
        let is_plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        // It is not quoted, since it may be a value in the wrong place.
        if !is_plain || key.len() > 253 || key.trim_matches('.').is_empty() {
            return Err(Refusal::invalid(
                "a key is not valid; use 1 to 253 letters, digits and the marks - _ .",
            ));
        }
        (count, bytes) = (count + 1, bytes + size);
    }
    check_count(count, MAX_KEYS, "keys")
        .and_then(|()| check_count(bytes, most_bytes, "bytes of values"))
}

pub(crate) fn set_credential(
    tx: &mut Transaction,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    set: &SetCredential,
) -> Result<ActionResult, Refusal> {
    check_name(set.name.strip_prefix(PERSONAL).unwrap_or(&set.name))?;
    let (state, r#type) = (&tx.state, EntityType::Credential.into());
    if is_personal(&set.name) && !set.scope.is_empty() {
        return Err(
            Refusal::invalid("a personal credential has none; leave it out").within("scope")
        );
    }
    let new = Asset {
        r#type,
        name: set.name.clone(),
        credential_type: CredentialType::Generic.into(),
        ..Asset::default()
    };
    let mut credential = match is_personal(&set.name) {
        _ if set.update => {
            let named = AssetName { r#type, name: set.name.clone(), scope: set.scope.clone() };
            Asset::clone(find(state, grants, cluster, &named)?)
        }
        true => Asset { owner_id: grants.actor.id, ..new },
        false => Asset { scope_id: find_scope(state, grants, cluster, &set.scope)?.id(), ..new },
    };
    if let Some(absent) = set.remove.iter().find(|key| !credential.keys.contains(key)) {
        return Err(Refusal::not_found(format!(
            "it has no key {absent:?}; `allot credential describe` lists them"
        )));
    }
    let keeps_some = credential
        .keys
        .iter()
        .any(|key| !set.remove.contains(key) && !set.values.contains_key(key));
    let mut values =
        if keeps_some { open_any(vault, credential.sealed.as_ref())? } else { Values::default() };
    values.values.retain(|key, _| !set.remove.contains(key));
    values.values.extend(set.values.clone());
    check_keys(values.values.iter().map(|(key, value)| (key, value.len())), CREDENTIAL_BYTES)?;
    credential.keys = values.values.keys().cloned().collect();
    credential.description = set.description.clone().unwrap_or(credential.description);
    check_text(&credential.description).map_err(|refusal| refusal.within("description"))?;
    if check_word::<CredentialType>(set.r#type, "type")? != CredentialType::Unspecified {
        credential.credential_type = set.r#type;
    }
    check_has_its_keys(&credential)?;
    // An answer of `unchanged` would let whoever may update it test guesses at its values, by dry runs that leave no trace.
    save(tx, vault, credential, &values, if set.update { Saving::Always } else { Saving::Once })
}

fn check_has_its_keys(credential: &Asset) -> Result<(), Refusal> {
    let needed: &[_] = match credential.credential_type() {
        CredentialType::Registry => &[keys::URL, keys::USERNAME, keys::PASSWORD],
        CredentialType::AccessKey => &[keys::ACCESS_KEY_ID, keys::SECRET_ACCESS_KEY],
        CredentialType::SshKey => &[keys::PRIVATE_KEY],
        CredentialType::Generic | CredentialType::Unspecified => &[],
    };
    if credential.keys.is_empty() {
        return Err(Refusal::invalid("it has no value; give at least one key and its value")
            .within("values"));
    }
    if !needed.iter().all(|key| credential.keys.iter().any(|own| own == key)) {
        let (kind, needed) = (credential.credential_type().word(), needed.join(", "));
        return Err(Refusal::invalid(format!(
            "one of the type {kind} needs the keys {needed}; give them all"
        ))
        .within("values"));
    }
    Ok(())
}
