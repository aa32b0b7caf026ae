//! What a policy may add to other people's workloads: data sources that it imposes on every
//! workload in its scope, and credentials that its defaults name.

use std::sync::Arc;

use allot_bus_schemas::{Asset, EntityType, Refusal};
use serde_json::Value;

use super::{is_personal, references::uses};
use crate::{State, access::Place, policies::tree};

/// Refuses a policy's default that names a personal credential. Such a default would hand each
/// submitter's credential of that name to a program that they did not choose.
pub(crate) fn check_not_personal(default: &Value) -> Result<(), Refusal> {
    let mut names = vec![
        &default["secret"],
        &default["secret"]["name"],
        &default["passwordSecret"],
        &default["accessKeySecret"],
    ];
    // The default of `imagePullSecrets` is a list of credentials.
    names.extend(tree::items(Some(default)).iter().map(|secret| &secret["name"]));
    if names.into_iter().filter_map(Value::as_str).any(is_personal) {
        return Err(Refusal::invalid(
            "a policy cannot name a personal credential; name a shared one",
        ));
    }
    Ok(())
}

/// Returns a policy that imposes the data source with this id, if there is one.
pub(super) fn policy_imposing(state: &State, id: u64) -> Option<&Arc<Asset>> {
    state.assets.values().find(|policy| policy.imposed_asset_ids.contains(&id))
}

/// Refuses a data source that uses a credential, since a policy may not impose such a source.
pub(super) fn check_imposable(source: &Asset) -> Result<(), Refusal> {
    let Some(spec) = source.spec.as_deref() else { return Ok(()) };
    if uses(spec).iter().any(|used| used.kind == EntityType::Credential) {
        let name = &source.name;
        return Err(Refusal::invalid(format!(
            "the data source {name} cannot both be imposed and use a credential; do without one"
        )));
    }
    Ok(())
}

/// Finds the data source that a policy in `place` wants to impose, by name or else by id.
pub(crate) fn find_imposable(state: &State, place: Place, name: &str) -> Result<u64, Refusal> {
    let source = match state.asset_for(EntityType::DataSource, place, 0, name) {
        Ok(source) => source,
        Err(not_found) => data_source_by_id(state, place, name).ok_or(not_found)?,
    };
    check_imposable(source)?;
    Ok(source.id)
}

fn data_source_by_id<'a>(state: &'a State, place: Place, id: &str) -> Option<&'a Arc<Asset>> {
    let id: u64 = id.parse().ok()?;
    state.assets.get(&id).filter(|asset| {
        asset.r#type() == EntityType::DataSource
            && state.place_or_account(asset.scope_id).contains(place)
    })
}
