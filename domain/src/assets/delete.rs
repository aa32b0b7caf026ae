//! Deleting assets and policies: one by name, or all that belong to a scope, a user or a service
//! account.

use allot_bus_schemas::{ActionResult, Asset, AssetName, Entity, Outcome, Refusal, change::Kind};

use super::{TYPES, find, imposed::policy_imposing, manifest_kind, result_for};
use crate::{ClusterId, Transaction, access::Grants, names::list_first_names};

/// Deletes an asset, unless an unfinished workload uses it or a policy imposes it (adds it to every
/// workload in the policy's scope).
pub(crate) fn delete(
    tx: &mut Transaction,
    grants: &Grants,
    cluster: ClusterId,
    named: &AssetName,
) -> Result<ActionResult, Refusal> {
    let before = tx.state.clone();
    let asset = find(&before, grants, cluster, named)?;
    let workloads = before.workloads.values().filter(|workload| {
        !workload.is_over()
            && workload.submitted.references.iter().any(|reference| reference.id == asset.id)
    });
    if let Some(names) = grants.name_workloads(&before, workloads) {
        return Err(Refusal::conflict(format!(
            "unfinished workloads use it ({names}); let them finish, or delete them"
        )));
    }
    if let Some(policy) = policy_imposing(&before, asset.id) {
        let scope = if grants.sees(&before, policy.id) {
            before.scope_text(before.place_or_account(policy.scope_id))
        } else {
            "another scope".into()
        };
        return Err(Refusal::conflict(format!(
            "the {} policy of {scope} imposes it; change that first",
            policy.name
        )));
    }
    let mut result = result_for(asset, Outcome::Deleted);
    remove(tx, asset, &mut result.notes)?;
    Ok(result)
}

/// Deletes every asset of a scope or a member that is being deleted, and returns notes on them.
pub(crate) fn delete_all_in(tx: &mut Transaction, parent: u64) -> Result<Vec<String>, Refusal> {
    let before = tx.state.clone();
    let ids = TYPES.iter().flat_map(|entry| before.names.children(entry.entity_type, parent));
    let assets: Vec<_> = ids.filter_map(|id| before.assets.get(&id)).collect();
    let mut notes = Vec::new();
    let labels = assets.iter().map(|asset| format!("{} {}", manifest_kind(asset), asset.name));
    if let Some(names) = list_first_names(labels) {
        notes.push(format!("deleted with it: {names}"));
    }
    for asset in assets {
        remove(tx, asset, &mut notes)?;
    }
    Ok(notes)
}

fn remove(tx: &mut Transaction, asset: &Asset, notes: &mut Vec<String>) -> Result<(), Refusal> {
    tx.emit(Kind::AssetDeleted(Entity { r#type: asset.r#type, id: asset.id }))?;
    if let Some(volume) = &asset.volume {
        notes.push(format!(
            "the folder {} stays in the storage class {}, for an operator to remove",
            volume.folder, volume.storage_class
        ));
    }
    Ok(())
}
