//! Storing a scope's policy for one kind of workload.

use allot_bus_schemas::{
    ActionResult, ApplyPolicy, Asset, EntityType, Keyword, Refusal, Section, Values, Word,
};

use super::{
    ENVIRONMENT_VARIABLES, Effective, PRIVILEGED, Setting,
    merge::{name_for, sealed_key},
    read, tree,
};
use crate::{
    ClusterId, State, Transaction,
    access::{Grants, Place, find_scope},
    assets::{self, IfExists},
    secrets::Vault,
};

pub(crate) fn set(
    tx: &mut Transaction,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    apply: &ApplyPolicy,
) -> Result<ActionResult, Refusal> {
    let place = find_scope(&tx.state, grants, cluster, &apply.scope)?;
    let parsed = read(apply)?;
    let mut policy = Asset {
        r#type: EntityType::Policy.into(),
        name: name_for(apply.workload_kind()),
        scope_id: place.id(),
        ..Asset::default()
    };
    for name in &apply.imposed_assets {
        let id = assets::find_imposable(&tx.state, place, name)
            .map_err(|refusal| refusal.within("imposedAssets"))?;
        policy.imposed_asset_ids.push(id);
    }
    let mut secrets = Values::default();
    for (index, mut setting) in parsed.settings.iter().cloned().enumerate() {
        if setting.keyword == Keyword::Default {
            check_not_personal(&setting)?;
            if setting.field == ENVIRONMENT_VARIABLES {
                let json = setting.value.take().to_string();
                secrets.values.insert(sealed_key(index), json.into_bytes());
            }
        }
        policy.settings.push(setting.into_stored());
    }
    let mut result = assets::save(tx, vault, policy, &secrets, IfExists::UpdateIfChanged)?;

    let scope = tx.state.scope_text(place);
    let effective = Effective::at(&tx.state, vault, place, apply.workload_kind())?;
    result.name = format!("{} in {scope}", result.name);
    result.notes = parsed.warnings;
    result.notes.extend(overruled_warnings(&effective, &scope, &parsed.settings));
    Ok(result)
}

fn check_not_personal(default: &Setting) -> Result<(), Refusal> {
    // An attribute's default is checked as an item that has only this attribute.
    let value = match default.attribute.as_str() {
        "" => default.value.clone(),
        attribute => tree::nest(attribute, default.value.clone()),
    };
    assets::check_not_personal(&value)
        .map_err(|refusal| refusal.within(&default.path()).within("defaults"))
}

/// Warns about each of a scope's settings that a wider scope's rule overrules, and that is
/// therefore missing from the merged policy.
fn overruled_warnings(effective: &Effective, scope: &str, settings: &[Setting]) -> Vec<String> {
    let slots_in_effect: Vec<_> = [Section::Worker, Section::Master, Section::Leader]
        .into_iter()
        .flat_map(|section| effective.entries(section))
        .filter(|entry| entry.source == scope)
        .map(|entry| entry.setting.slot())
        .collect();
    let mut warnings = Vec::new();
    for setting in settings {
        if !slots_in_effect.contains(&setting.slot()) {
            warnings.push(format!(
                "the {} of {} has no effect here: a wider scope's rule wins",
                setting.keyword.word(),
                setting.path()
            ));
        }
    }
    warnings
}

/// Whether `apply` allows privileged containers in a way that the scope's stored policy does not.
pub(crate) fn newly_allows_privileged(
    state: &State,
    place: Place,
    apply: &ApplyPolicy,
) -> Result<bool, Refusal> {
    let allows_privileged = |setting: &Setting| {
        setting.field == PRIVILEGED
            && setting.value == true
            && matches!(setting.keyword, Keyword::Default | Keyword::CanEdit)
    };
    let name = name_for(apply.workload_kind());
    let old_settings = match state.asset_in(EntityType::Policy, place.id(), &name) {
        Some(old) => old.settings.iter().map(Setting::from_stored).collect(),
        None => Vec::new(),
    };
    let new_settings = read(apply)?.settings;
    Ok(new_settings.iter().any(|new| allows_privileged(new) && !old_settings.contains(new)))
}
