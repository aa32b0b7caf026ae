//! Turns settings back into a policy's document, for display. This is the inverse of `read`.

use allot_bus_schemas::{
    Asset, Keyword, PolicyView, Refusal, Section, SettingView, Values, Word, WorkloadKind,
    fields::Shape,
};
use serde_json::{Value, json};

use super::{Effective, Setting, merge::settings_of};
use crate::{State, access::Place, secrets::Vault};

/// Shows one stored policy. The default of an environment variable is shown as `sealed`
/// (encrypted), unless its value is in `secrets`.
pub fn view(state: &State, policy: &Asset, secrets: &Values) -> PolicyView {
    let place = state.place_or_account(policy.scope_id);
    let scope = state.scope_text(place);
    let mut builder = ViewBuilder::new();
    for setting in settings_of(policy, secrets) {
        builder.add_setting(setting, &scope);
    }
    for &id in &policy.imposed_asset_ids {
        builder.add_imposed(state, id, &scope);
    }
    let stamp = state.stamps.get(&policy.id);
    PolicyView {
        id: Some(policy.id),
        version: state.version_of(policy.id),
        // A stored policy is always named after a kind of workload.
        workload_kind: WorkloadKind::from_word(&policy.name).unwrap_or_default().into(),
        created_by: stamp.map(|stamp| stamp.created_by.to_string()),
        updated_at: stamp.map(|stamp| stamp.updated_at),
        scope,
        lineage: place.lineage(),
        ..builder.finish()
    }
}

/// Shows the policy that results from merging those of `place` and of the scopes above it, with the
/// scope that each setting comes from.
pub fn effective_view(
    state: &State,
    vault: &dyn Vault,
    place: Place,
    kind: WorkloadKind,
) -> Result<PolicyView, Refusal> {
    let effective = Effective::at(state, vault, place, kind)?;
    let is_distributed = kind == WorkloadKind::Distributed;
    let mut sections = vec![Section::Worker];
    if is_distributed {
        sections.push(Section::Master);
        if effective.has_section(Section::Leader) {
            sections.push(Section::Leader);
        }
    }
    let mut builder = ViewBuilder::new();
    for section in sections {
        for mut entry in effective.entries(section) {
            entry.setting.section = if is_distributed { section } else { Section::Unspecified };
            builder.add_setting(entry.setting, &entry.source);
        }
    }
    for (id, source) in &effective.imposed {
        builder.add_imposed(state, *id, source);
    }
    Ok(PolicyView {
        scope: state.scope_text(place),
        lineage: place.lineage(),
        workload_kind: kind.into(),
        ..builder.finish()
    })
}

/// Builds both forms that a view has: the flat list of settings, and the nested documents.
struct ViewBuilder {
    view: PolicyView,
    defaults: Value,
    rules: Value,
}

impl ViewBuilder {
    fn new() -> Self {
        Self { view: PolicyView::default(), defaults: json!({}), rules: json!({}) }
    }

    fn add_setting(&mut self, setting: Setting, source: &str) {
        let document =
            if setting.keyword == Keyword::Default { &mut self.defaults } else { &mut self.rules };
        write(document, &setting);
        self.view.settings.push(SettingView {
            section: setting.section.into(),
            field: setting.path(),
            rule: setting.keyword.word().to_owned(),
            value: setting.into_stored().value,
            source: source.to_owned(),
        });
    }

    fn add_imposed(&mut self, state: &State, id: u64, source: &str) {
        let name = state.assets.get(&id).map_or_else(|| id.to_string(), |asset| asset.name.clone());
        self.view.settings.push(SettingView {
            section: Section::Unspecified.into(),
            field: "storage".into(),
            rule: "imposed".into(),
            value: json!(name).to_string(),
            source: source.to_owned(),
        });
        self.view.imposed_assets.push(name);
    }

    fn finish(self) -> PolicyView {
        PolicyView {
            defaults: self.defaults.to_string(),
            rules: self.rules.to_string(),
            ..self.view
        }
    }
}

/// Writes a setting into the document at `SECTION.FIELD.instances|attributes.ATTRIBUTE.RULE`,
/// leaving out the parts of that path which do not apply.
fn write(document: &mut Value, setting: &Setting) {
    let item_part = if !setting.attribute.is_empty() {
        "attributes"
    } else if matches!(setting.shape(), Shape::Items(_)) {
        "instances"
    } else {
        ""
    };
    let rule = if setting.keyword == Keyword::Default { "" } else { setting.keyword.word() };
    let path = [setting.section.word(), &setting.field, item_part, &setting.attribute, rule];
    let mut target = document;
    for name in path.iter().flat_map(|part| part.split('.')).filter(|name| !name.is_empty()) {
        target = &mut target[name];
    }
    if setting.item.is_empty() {
        *target = setting.value.clone();
        return;
    }
    let item = match &setting.value {
        Value::Null => json!({"name": setting.item, "sealed": true}),
        value => value.clone(),
    };
    match target {
        Value::Array(items) => items.push(item),
        _ => *target = json!([item]),
    }
}
