//! Deleting assets and policies: one by name, or all that a scope or a user has.

use allot_bus_schemas::{ActionResult, Asset, AssetName, Entity, Outcome, Refusal, change::Kind};

use super::{TYPES, find, kind_word, references::imposer_of};
use crate::{ClusterId, Transaction, access::Grants, name_some, outcome::result};

pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    named: &AssetName,
) -> Result<ActionResult, Refusal> {
    let state = tx.state.clone();
    let asset = find(&state, grants, cluster, named)?;
    let users = state.workloads.values().filter(|workload| {
        !workload.is_over()
            && workload.submitted.references.iter().any(|reference| reference.id == asset.id)
    });
    if let Some(users) = grants.name_workloads(&state, users) {
        return Err(Refusal::conflict(format!(
            "unfinished workloads use it ({users}); let them finish, or delete them"
        )));
    }
    if let Some(policy) = imposer_of(&state, asset.id) {
        let scope = state.place_or_account(policy.scope_id);
        let scope = if grants.sees(&state, policy.id) {
            state.scope_text(scope)
        } else {
            "another scope".into()
        };
        return Err(Refusal::conflict(format!(
            "the {} policy of {scope} imposes it; change that first",
            policy.name
        )));
    }
    let notes = remove(tx, asset)?.into_iter().collect();
    Ok(ActionResult { notes, ..result(kind_word(asset), &asset.name, asset.id, Outcome::Deleted) })
}

/// `parent` is a scope, a user or a service account. Returns notes on what went.
pub(crate) fn delete_all_in(tx: &mut Transaction, parent: u64) -> Result<Vec<String>, Refusal> {
    let (state, mut notes) = (tx.state.clone(), Vec::new());
    let ids = TYPES.iter().flat_map(|(kind, ..)| state.names.children(*kind, parent));
    let all: Vec<_> = ids.filter_map(|id| state.assets.get(&id)).collect();
    for asset in &all {
        notes.extend(remove(tx, asset)?);
    }
    let names = name_some(all.iter().map(|asset| format!("{} {}", kind_word(asset), asset.name)));
    Ok(names.map(|names| format!("deleted with it: {names}")).into_iter().chain(notes).collect())
}

fn remove(tx: &mut Transaction, asset: &Asset) -> Result<Option<String>, Refusal> {
    tx.emit(Kind::AssetDeleted(Entity { r#type: asset.r#type, id: asset.id }))?;
    Ok(asset.volume.as_ref().map(|volume| {
        format!(
            "the folder {} stays in the storage class {}, for an operator to remove",
            volume.folder, volume.storage_class
        )
    }))
}
