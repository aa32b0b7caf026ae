//! Creating and changing a credential. Its values are sealed (encrypted), and no query shows them
//! to a user.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    ActionResult, Asset, AssetName, CredentialType, EntityType, PERSONAL, Refusal, SetCredential,
    Values, Word, credential_keys as keys, limits::KIB,
};

use super::{IfExists, find, is_personal, save};
use crate::{
    ClusterId, State, Transaction,
    access::{Grants, find_scope},
    names::{check_count, check_name, check_text, check_word},
    secrets::{Vault, open_any},
};

const MAX_KEYS: usize = 64;
const MAX_CREDENTIAL_BYTES: usize = 64 * KIB;

/// The longest key, as in Kubernetes.
const MAX_KEY_BYTES: usize = 253;

/// Checks the keys and the total size of a credential or a config map. A key must be safe as a file
/// name, because the asset may be mounted as a folder with one file for each key.
pub(super) fn check_keys(
    values: &BTreeMap<String, impl AsRef<[u8]>>,
    max_bytes: usize,
) -> Result<(), Refusal> {
    for key in values.keys() {
        let is_plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_only_dots = key.chars().all(|c| c == '.');
        // The refusal does not quote the key, which may be a secret typed in the wrong place.
        if !is_plain || is_only_dots || key.len() > MAX_KEY_BYTES {
            return Err(Refusal::invalid(
                "a key is not valid; use 1 to 253 letters, digits and the marks - _ .",
            ));
        }
    }
    check_count(values.len(), MAX_KEYS, "keys")?;
    let total_bytes = values.values().map(|value| value.as_ref().len()).sum();
    check_count(total_bytes, max_bytes, "bytes of values")
}

pub(crate) fn set_credential(
    tx: &mut Transaction,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    set: &SetCredential,
) -> Result<ActionResult, Refusal> {
    check_name(set.name.strip_prefix(PERSONAL).unwrap_or(&set.name))?;
    if is_personal(&set.name) && !set.scope.is_empty() {
        let problem = "a personal credential has no scope; leave it out";
        return Err(Refusal::invalid(problem).within("scope"));
    }
    let mut credential = existing_or_new(&tx.state, grants, cluster, set)?;
    let secrets = changed_values(vault, &credential, set)?;
    check_keys(&secrets.values, MAX_CREDENTIAL_BYTES)?;
    credential.keys = secrets.values.keys().cloned().collect();
    if let Some(description) = &set.description {
        credential.description.clone_from(description);
    }
    check_text(&credential.description).map_err(|refusal| refusal.within("description"))?;
    if check_word::<CredentialType>(set.r#type, "type")? != CredentialType::Unspecified {
        credential.credential_type = set.r#type;
    }
    check_required_keys(&credential).map_err(|refusal| refusal.within("values"))?;
    // An update never answers "unchanged". That answer would let anyone who may update a credential
    // test guesses at its values, with dry runs that leave no trace.
    let if_exists = if set.update { IfExists::AlwaysUpdate } else { IfExists::Refuse };
    save(tx, vault, credential, &secrets, if_exists)
}

/// Returns the credential that `set` updates, or an empty one if `set` creates it.
fn existing_or_new(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    set: &SetCredential,
) -> Result<Asset, Refusal> {
    let r#type = EntityType::Credential.into();
    if set.update {
        let named = AssetName { r#type, name: set.name.clone(), scope: set.scope.clone() };
        return Ok(Asset::clone(find(state, grants, cluster, &named)?));
    }
    let mut credential = Asset {
        r#type,
        name: set.name.clone(),
        credential_type: CredentialType::Generic.into(),
        ..Asset::default()
    };
    if is_personal(&set.name) {
        credential.owner_id = grants.actor.id;
    } else {
        credential.scope_id = find_scope(state, grants, cluster, &set.scope)?.id();
    }
    Ok(credential)
}

/// Returns the credential's values after the removals and additions of `set`.
fn changed_values(
    vault: &dyn Vault,
    credential: &Asset,
    set: &SetCredential,
) -> Result<Values, Refusal> {
    if let Some(absent) = set.remove.iter().find(|key| !credential.keys.contains(key)) {
        return Err(Refusal::not_found(format!(
            "it has no key {absent:?}; `allot credential describe` lists them"
        )));
    }
    // The old values are decrypted only if some of them are kept. A credential whose sealing key
    // has been lost can thus still be replaced as a whole.
    let is_kept = |key: &String| !set.remove.contains(key) && !set.values.contains_key(key);
    let mut secrets = Values::default();
    if credential.keys.iter().any(is_kept) {
        secrets = open_any(vault, credential.sealed.as_ref())?;
    }
    secrets.values.retain(|key, _| is_kept(key));
    secrets.values.extend(set.values.clone());
    Ok(secrets)
}

fn check_required_keys(credential: &Asset) -> Result<(), Refusal> {
    if credential.keys.is_empty() {
        return Err(Refusal::invalid("it has no value; give at least one key and its value"));
    }
    let required: &[_] = match credential.credential_type() {
        CredentialType::Registry => &[keys::URL, keys::USERNAME, keys::PASSWORD],
        CredentialType::AccessKey => &[keys::ACCESS_KEY_ID, keys::SECRET_ACCESS_KEY],
        CredentialType::SshKey => &[keys::PRIVATE_KEY],
        CredentialType::Generic | CredentialType::Unspecified => &[],
    };
    if !required.iter().all(|key| credential.keys.iter().any(|present| present == key)) {
        return Err(Refusal::invalid(format!(
            "a credential of the type {} needs the keys {}; give them all",
            credential.credential_type().word(),
            required.join(", ")
        )));
    }
    Ok(())
}
