//! Creating and changing an asset.

use allot_bus_schemas::{
    ActionResult, ApplyAsset, Asset, EntityType, Outcome, Refusal, Values,
    change::Kind,
    fields::{Field, SPEC, Shape},
    limits::KIB,
};

use super::{credentials::check_keys, kind_word, noun_text, parent, references, volumes};
use crate::{
    ClusterId, Transaction,
    access::{Grants, find_scope},
    names::{check_count, check_name, check_text, taken},
    outcome::result,
    policies::tree,
    secrets::{Vault, conceal, open_any, seal_any},
    workloads::check_part_of_spec,
};

const MAX_ASSETS: usize = 200_000;
const MAX_OF_A_TYPE_IN_A_SCOPE: usize = 1_000;

/// A pod is sent all that it uses in one message.
const CONFIG_BYTES: usize = 128 * KIB;

/// Whether a field at the top of a spec belongs in this type of asset.
fn may_have(kind: EntityType, field: &str) -> bool {
    let is_placement = ["nodeAffinityRequired", "nodeType", "tolerations"].contains(&field);
    let describes_pod = SPEC.iter().any(|own| own.name == field && own.describes_pod);
    match kind {
        EntityType::ComputeResource => field == "compute",
        EntityType::DataSource => field == "storage",
        EntityType::Environment => {
            describes_pod && !is_placement && !["compute", "storage"].contains(&field)
        }
        _ => kind == EntityType::Template,
    }
}

pub(crate) fn check_form(apply: &ApplyAsset) -> Result<(), Refusal> {
    use EntityType::{ComputeResource, ConfigMap, DataSource, Environment, Template, Volume};
    let kind = apply.r#type();
    if ![ComputeResource, ConfigMap, DataSource, Environment, Template, Volume].contains(&kind) {
        return Err(Refusal::invalid(
            "give a type of asset, other than a policy, a credential or a channel",
        )
        .within("type"));
    }
    check_name(&apply.name)?;
    check_text(&apply.description).map_err(|refusal| refusal.within("description"))?;
    let spec = apply.spec.clone().unwrap_or_default();
    let stated = tree::of(&spec).map_err(|refusal| refusal.within("spec"))?;
    let is_stated = |field: &&Field| {
        stated.get(field.name).is_some_and(|value| {
            !matches!(field.shape, Shape::Group(_)) || *value != serde_json::json!({})
        })
    };
    let in_spec = SPEC
        .iter()
        .filter(is_stated)
        .map(|field| (format!("spec.{}", field.name), may_have(kind, field.name)));
    let others = [
        ("data", apply.data.is_empty() || kind == ConfigMap),
        ("storageClass", apply.storage_class.is_empty() || kind == Volume),
        ("node", apply.node.is_empty() || kind == Volume),
    ];
    if let Some((field, _)) =
        in_spec.chain(others.map(|(field, fits)| (field.to_owned(), fits))).find(|(_, fits)| !fits)
    {
        let problem = format!(
            "no {} has that; remove it, or put it in another kind of asset",
            noun_text(kind)
        );
        return Err(Refusal::invalid(problem).within(&field));
    }
    check_keys(apply.data.iter().map(|(key, text)| (key, text.len())), CONFIG_BYTES)
        .map_err(|refusal| refusal.within("data"))?;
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
    let (state, kind) = (&tx.state, apply.r#type());
    let place = find_scope(state, grants, cluster, &apply.scope)?;
    let old = state.asset_in(kind, place.id(), &apply.name);
    let mut asset = Asset {
        r#type: apply.r#type,
        name: apply.name.clone(),
        scope_id: place.id(),
        description: apply.description.clone(),
        spec: apply.spec.clone(),
        data: apply.data.clone(),
        ..Asset::default()
    };
    if kind == EntityType::Volume {
        let cluster = if place.cluster == 0 { cluster } else { ClusterId(place.cluster) };
        asset.volume =
            Some(volumes::place(tx, cluster, apply, old.and_then(|old| old.volume.as_ref()))?);
    }
    if old.is_some_and(|old| references::imposer_of(state, old.id).is_some()) {
        references::check_imposable(&asset)?;
    }
    let mut values = Values::default();
    asset.spec.iter_mut().for_each(|spec| conceal("spec", spec, &mut values));
    save(
        tx,
        vault,
        asset,
        &values,
        if apply.create_only { Saving::Once } else { Saving::IfChanged },
    )
}

/// What to do if the name is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Saving {
    Once,
    IfChanged,
    Always,
}

/// It gives the asset its id and its sealed values.
pub(crate) fn save(
    tx: &mut Transaction,
    vault: &dyn Vault,
    mut asset: Asset,
    values: &Values,
    saving: Saving,
) -> Result<ActionResult, Refusal> {
    let (state, kind) = (&tx.state, asset.r#type());
    let outcome = match state.asset_in(kind, parent(&asset), &asset.name) {
        Some(_) if saving == Saving::Once => return Err(taken(&asset.name)),
        Some(old) => {
            (asset.id, asset.sealed) = (old.id, old.sealed.clone());
            // One whose key is lost can still be replaced.
            let is_same = saving == Saving::IfChanged
                && asset == **old
                && open_any(vault, old.sealed.as_ref()).is_ok_and(|old| old == *values);
            if is_same { Outcome::Unchanged } else { Outcome::Updated }
        }
        None => {
            check_count(state.assets.len() + 1, MAX_ASSETS, "assets and policies")?;
            let siblings = state.names.children(kind, parent(&asset)).count();
            check_count(siblings + 1, MAX_OF_A_TYPE_IN_A_SCOPE, "of this type in one scope")?;
            asset.id = state.next_id();
            Outcome::Created
        }
    };
    let result = result(kind_word(&asset), &asset.name, asset.id, outcome);
    if outcome != Outcome::Unchanged {
        let event =
            if outcome == Outcome::Created { Kind::AssetCreated } else { Kind::AssetUpdated };
        tx.emit(event(Box::new(Asset { sealed: seal_any(vault, values)?, ..asset })))?;
    }
    Ok(result)
}
