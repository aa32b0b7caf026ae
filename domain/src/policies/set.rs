//! Setting a policy.

use allot_bus_schemas::{
    ActionResult, ApplyPolicy, Asset, EntityType, Keyword, Refusal, Section, Values, Word,
};

use super::{
    Effective, PRIVILEGED, Setting, VARIABLES,
    merge::{name_for, sealed_as},
    read,
};
use crate::{
    ClusterId, State, Transaction,
    access::{Grants, Place, find_scope},
    assets,
    secrets::Vault,
};

pub(crate) fn set(
    tx: &mut Transaction,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    apply: &ApplyPolicy,
) -> Result<ActionResult, Refusal> {
    let (place, read) = (find_scope(&tx.state, grants, cluster, &apply.scope)?, read(apply)?);
    let imposed =
        apply.imposed_assets.iter().map(|name| assets::find_imposable(&tx.state, place, name));
    let mut policy = Asset {
        r#type: EntityType::Policy.into(),
        name: name_for(apply.workload_kind()),
        scope_id: place.id(),
        imposed_asset_ids: imposed
            .collect::<Result<_, _>>()
            .map_err(|refusal| refusal.within("imposedAssets"))?,
        ..Asset::default()
    };
    let mut values = Values::default();
    for (number, mut setting) in read.settings.iter().cloned().enumerate() {
        if setting.keyword == Keyword::Default {
            assets::check_not_personal(&in_its_item(&setting))
                .map_err(|refusal| refusal.within(&setting.path()).within("defaults"))?;
        }
        if setting.keyword == Keyword::Default && setting.field == VARIABLES {
            values.values.insert(sealed_as(number), setting.value.take().to_string().into_bytes());
        }
        policy.settings.push(setting.stored());
    }
    let mut result = assets::save(tx, vault, policy, &values, assets::Saving::IfChanged)?;
    result.name = format!("{} in {}", result.name, tx.state.scope_text(place));
    let effective = Effective::at(&tx.state, vault, place, apply.workload_kind())?;
    result.notes = read.warnings;
    result.notes.extend(overruled(&effective, &tx.state.scope_text(place), &read.settings));
    Ok(result)
}

fn in_its_item(setting: &Setting) -> serde_json::Value {
    match setting.attribute.as_str() {
        "" => setting.value.clone(),
        attribute => super::tree::with(attribute, setting.value.clone()),
    }
}

fn overruled(effective: &Effective, scope: &str, settings: &[Setting]) -> Vec<String> {
    let sections = [Section::Worker, Section::Master, Section::Leader]
        .map(|section| effective.entries(section));
    let holds = |setting: &&Setting| {
        let slot = setting.slot();
        sections.iter().flatten().any(|entry| entry.source == scope && entry.setting.slot() == slot)
    };
    let warning = |setting: &Setting| {
        format!(
            "the {} of {} has no effect here: a wider scope's rule wins",
            setting.keyword.word(),
            setting.path()
        )
    };
    settings.iter().filter(|setting| !holds(setting)).map(warning).collect()
}

/// Whether it would allow privileged containers in a way that the scope's policy does not yet.
pub(crate) fn newly_allows_privileged(
    state: &State,
    place: Place,
    apply: &ApplyPolicy,
) -> Result<bool, Refusal> {
    let allows = |own: &Setting| {
        own.field == PRIVILEGED
            && own.value == true
            && matches!(own.keyword, Keyword::Default | Keyword::CanEdit)
    };
    let old = state.asset_in(EntityType::Policy, place.id(), &name_for(apply.workload_kind()));
    let old: Vec<_> = old.iter().flat_map(|policy| &policy.settings).map(Setting::of).collect();
    Ok(read(apply)?.settings.iter().any(|setting| allows(setting) && !old.contains(setting)))
}
