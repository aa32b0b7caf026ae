//! From settings back to a policy as people write it.

use allot_bus_schemas::{
    Asset, Keyword, PolicyView, Refusal, Section, SettingView, Values, Word, WorkloadKind,
    fields::Shape,
};
use serde_json::{Value, json};

use super::{Effective, Setting, merge::settings_of};
use crate::{State, access::Place, secrets::Vault};

/// The defaults of environment variables are empty unless `values` has them.
pub fn view(state: &State, policy: &Asset, values: &Values) -> PolicyView {
    let scope = state.scope_text(state.place_or_account(policy.scope_id));
    let settings = settings_of(policy, values).into_iter().map(|setting| (setting, scope.clone()));
    let imposed = policy.imposed_asset_ids.iter().map(|id| (*id, scope.clone()));
    let stamp = state.stamps.get(&policy.id);
    PolicyView {
        id: Some(policy.id),
        version: state.version_of(policy.id),
        workload_kind: WorkloadKind::from_word(&policy.name).unwrap_or_default().into(),
        created_by: stamp.map(|stamp| stamp.created_by.to_string()),
        updated_at: stamp.map(|stamp| stamp.updated_at),
        scope: scope.clone(),
        lineage: state.place_or_account(policy.scope_id).lineage(),
        ..assemble(state, settings, imposed)
    }
}

pub fn effective_view(
    state: &State,
    vault: &dyn Vault,
    place: Place,
    kind: WorkloadKind,
) -> Result<PolicyView, Refusal> {
    let effective = Effective::at(state, vault, place, kind)?;
    let sections: &[_] = match kind {
        WorkloadKind::Distributed if effective.has_section(Section::Leader) => {
            &[Section::Worker, Section::Master, Section::Leader]
        }
        WorkloadKind::Distributed => &[Section::Worker, Section::Master],
        _ => &[Section::Worker],
    };
    let settings = sections.iter().flat_map(|section| {
        let shown = if sections.len() > 1 { *section } else { Section::Unspecified };
        effective
            .entries(*section)
            .into_iter()
            .map(move |entry| (Setting { section: shown, ..entry.setting }, entry.source))
    });
    let view = assemble(state, settings, effective.imposed.iter().cloned());
    Ok(PolicyView {
        scope: state.scope_text(place),
        lineage: place.lineage(),
        workload_kind: kind.into(),
        ..view
    })
}

fn assemble(
    state: &State,
    settings: impl Iterator<Item = (Setting, String)>,
    imposed: impl Iterator<Item = (u64, String)>,
) -> PolicyView {
    let (mut view, mut defaults, mut rules) = (PolicyView::default(), json!({}), json!({}));
    for (setting, source) in settings {
        write(
            if setting.keyword == Keyword::Default { &mut defaults } else { &mut rules },
            &setting,
        );
        let (field, rule) = (setting.path(), setting.keyword.word().to_owned());
        view.settings.push(SettingView {
            section: setting.section.into(),
            field,
            rule,
            value: setting.stored().value,
            source,
        });
    }
    for (id, source) in imposed {
        let name = state.assets.get(&id).map_or_else(|| id.to_string(), |asset| asset.name.clone());
        let value = json!(name).to_string();
        view.settings.push(SettingView {
            section: 0,
            field: "storage".into(),
            rule: "imposed".into(),
            value,
            source,
        });
        view.imposed_assets.push(name);
    }
    PolicyView { defaults: defaults.to_string(), rules: rules.to_string(), ..view }
}

fn write(document: &mut Value, setting: &Setting) {
    let within = match setting.shape() {
        _ if !setting.attribute.is_empty() => "attributes",
        Shape::Items(_) => "instances",
        _ => "",
    };
    let keyword = if setting.keyword == Keyword::Default { "" } else { setting.keyword.word() };
    let path = [setting.section.word(), &setting.field, within, &setting.attribute, keyword];
    let names = path.iter().flat_map(|part| part.split('.')).filter(|name| !name.is_empty());
    let place = names.fold(document, |inner, name| &mut inner[name]);
    let value = if setting.value.is_null() {
        json!({"name": setting.item, "sealed": true})
    } else {
        setting.value.clone()
    };
    match place {
        _ if setting.item.is_empty() => *place = setting.value.clone(),
        Value::Array(all) => all.push(value),
        _ => *place = json!([value]),
    }
}
