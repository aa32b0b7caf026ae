//! Checking, creating and changing an asset.

use allot_bus_schemas::{
    ActionResult, ApplyAsset, Asset, EntityType, Outcome, Refusal, Values,
    change::Kind,
    fields::{Field, SPEC, Shape},
    limits::KIB,
};
use serde_json::json;

use super::{credentials::check_keys, imposed, noun_text, parent, result_for, volumes};
use crate::{
    ClusterId, Transaction,
    access::{Grants, find_scope},
    names::{check_count, check_name, check_text, taken},
    policies::tree,
    secrets::{Vault, conceal, open_any, seal_any},
    workloads::check_part_of_spec,
};

const MAX_ASSETS: usize = 200_000;
const MAX_PER_TYPE_AND_SCOPE: usize = 1_000;

/// A config map must be small, because an agent receives all of a pod's config maps in one message.
const MAX_CONFIG_MAP_BYTES: usize = 128 * KIB;

/// Whether this type of asset may specify this top-level field of a workload's spec.
fn may_specify(kind: EntityType, field: &Field) -> bool {
    match kind {
        EntityType::Template => true,
        EntityType::ComputeResource => field.name == "compute",
        EntityType::DataSource => field.name == "storage",
        // An environment describes a pod's program, and not its resources or its placement.
        EntityType::Environment => {
            let others = ["compute", "storage", "nodeAffinityRequired", "nodeType", "tolerations"];
            field.describes_pod && !others.contains(&field.name)
        }
        _ => false,
    }
}

/// Makes the checks that need no state.
pub(crate) fn check_form(apply: &ApplyAsset) -> Result<(), Refusal> {
    use EntityType::{ComputeResource, ConfigMap, DataSource, Environment, Template, Volume};
    let kind = apply.r#type();
    if ![ComputeResource, ConfigMap, DataSource, Environment, Template, Volume].contains(&kind) {
        let problem = "give a type of asset, other than a policy, a credential or a channel";
        return Err(Refusal::invalid(problem).within("type"));
    }
    check_name(&apply.name)?;
    check_text(&apply.description).map_err(|refusal| refusal.within("description"))?;

    let misplaced = |field: &str| {
        let noun = noun_text(kind);
        let problem = format!("no {noun} has that; remove it, or put it in another kind of asset");
        Refusal::invalid(problem).within(field)
    };
    let spec = apply.spec.clone().unwrap_or_default();
    let specified = tree::of(&spec).map_err(|refusal| refusal.within("spec"))?;
    for field in SPEC {
        let Some(value) = specified.get(field.name) else { continue };
        let is_empty_group = matches!(field.shape, Shape::Group(_)) && *value == json!({});
        if !is_empty_group && !may_specify(kind, field) {
            return Err(misplaced(field.name).within("spec"));
        }
    }
    if kind != ConfigMap && !apply.data.is_empty() {
        return Err(misplaced("data"));
    }
    if kind != Volume && !apply.storage_class.is_empty() {
        return Err(misplaced("storageClass"));
    }
    if kind != Volume && !apply.node.is_empty() {
        return Err(misplaced("node"));
    }
    check_keys(&apply.data, MAX_CONFIG_MAP_BYTES).map_err(|refusal| refusal.within("data"))?;
    check_part_of_spec(&spec).map_err(|refusal| refusal.within("spec"))
}

pub(crate) fn apply_asset(
    tx: &mut Transaction,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    apply: &ApplyAsset,
) -> Result<ActionResult, Refusal> {
    check_form(apply)?;
    let state = &tx.state;
    let place = find_scope(state, grants, cluster, &apply.scope)?;
    let old = state.asset_in(apply.r#type(), place.id(), &apply.name);
    let mut asset = Asset {
        r#type: apply.r#type,
        name: apply.name.clone(),
        scope_id: place.id(),
        description: apply.description.clone(),
        spec: apply.spec.clone(),
        data: apply.data.clone(),
        ..Asset::default()
    };
    if apply.r#type() == EntityType::Volume {
        // The account's scope has no cluster, so its volumes go to the one that the command names.
        let cluster = if place.cluster == 0 { cluster } else { ClusterId(place.cluster) };
        let old_volume = old.and_then(|old| old.volume.as_ref());
        asset.volume = Some(volumes::choose_location(tx, cluster, apply, old_volume)?);
    }
    if old.is_some_and(|old| imposed::policy_imposing(state, old.id).is_some()) {
        imposed::check_imposable(&asset)?;
    }
    let mut secrets = Values::default();
    if let Some(spec) = &mut asset.spec {
        conceal("spec", spec, &mut secrets);
    }
    let if_exists = if apply.create_only { IfExists::Refuse } else { IfExists::UpdateIfChanged };
    save(tx, vault, asset, &secrets, if_exists)
}

/// What [`save`] does if an asset with the same name exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfExists {
    Refuse,
    UpdateIfChanged,
    /// Update it without comparing, so that the outcome says nothing about the stored secrets.
    AlwaysUpdate,
}

/// Stores an asset. This fills in its id, and encrypts `secrets` into its field `sealed`.
pub(crate) fn save(
    tx: &mut Transaction,
    vault: &dyn Vault,
    mut asset: Asset,
    secrets: &Values,
    if_exists: IfExists,
) -> Result<ActionResult, Refusal> {
    let state = &tx.state;
    let outcome = match state.asset_in(asset.r#type(), parent(&asset), &asset.name) {
        Some(_) if if_exists == IfExists::Refuse => return Err(taken(&asset.name)),
        Some(old) => {
            asset.id = old.id;
            asset.sealed = old.sealed.clone();
            // Secrets that cannot be decrypted count as different, so that an asset can still be
            // replaced after its sealing key has been lost.
            if if_exists == IfExists::UpdateIfChanged
                && asset == **old
                && open_any(vault, old.sealed.as_ref()).is_ok_and(|stored| stored == *secrets)
            {
                return Ok(result_for(&asset, Outcome::Unchanged));
            }
            Outcome::Updated
        }
        None => {
            check_count(state.assets.len() + 1, MAX_ASSETS, "assets and policies")?;
            let siblings = state.names.children(asset.r#type(), parent(&asset)).count();
            check_count(siblings + 1, MAX_PER_TYPE_AND_SCOPE, "of this type in one scope")?;
            asset.id = state.next_id();
            Outcome::Created
        }
    };
    let result = result_for(&asset, outcome);
    asset.sealed = seal_any(vault, secrets)?;
    let event = if outcome == Outcome::Created { Kind::AssetCreated } else { Kind::AssetUpdated };
    tx.emit(event(Box::new(asset)))?;
    Ok(result)
}
