//! What the policies of a scope and of those above it add up to.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Asset, EntityType, Keyword, PolicySetting, Refusal, Section, Values, Word, WorkloadKind,
};
use serde_json::{Value, json};

use super::{PRIVILEGED, Setting, enforce::unmet, tree};
use crate::{
    ProjectId, State,
    access::Place,
    secrets::{Vault, open_any},
    workloads::{DEFAULT_GRACE_SECONDS, DEFAULT_LONGEST_GRACE_SECONDS},
};

pub(super) const SYSTEM: &str = "system";

#[derive(Clone)]
pub(crate) struct Entry {
    pub(super) setting: Setting,
    /// Its scope, as text.
    pub(super) source: String,
    /// 0 for the system, and greater for each narrower scope.
    depth: usize,
}

pub(crate) struct Effective {
    /// Widest first, each with its scope as text.
    layers: Vec<(String, Vec<Setting>)>,
    /// The ids of data sources, each with the scope that imposes it.
    pub imposed: Vec<(u64, String)>,
}

pub(crate) fn name_for(kind: WorkloadKind) -> String {
    kind.word().to_ascii_lowercase()
}

/// Where a sealed setting's value is among the policy's.
pub(super) fn sealed_as(place: usize) -> String {
    place.to_string()
}

/// A value that `values` lacks stays null.
pub(super) fn settings_of(policy: &Asset, values: &Values) -> Vec<Setting> {
    let setting = |(place, stored): (usize, &PolicySetting)| {
        let setting = Setting::of(stored);
        let opened =
            values.values.get(&sealed_as(place)).and_then(|text| serde_json::from_slice(text).ok());
        Setting { value: opened.unwrap_or(setting.value), ..setting }
    };
    policy.settings.iter().enumerate().map(setting).collect()
}

fn system(state: &State, place: Place) -> Vec<Setting> {
    let project = state.projects.get(&ProjectId(place.project));
    let is_allowed = project.is_some_and(|own| {
        own.allow.iter().any(|word| word == allot_bus_schemas::privileges::PRIVILEGED)
    });
    let setting = |field: &str, keyword, value| Setting {
        field: field.into(),
        keyword,
        value,
        ..Setting::of(&Default::default())
    };
    vec![
        setting(PRIVILEGED, Keyword::CanEdit, json!(is_allowed)),
        setting(
            "terminationGracePeriodSeconds",
            Keyword::Max,
            json!(DEFAULT_LONGEST_GRACE_SECONDS),
        ),
        setting("terminationGracePeriodSeconds", Keyword::Default, json!(DEFAULT_GRACE_SECONDS)),
    ]
}

impl Effective {
    pub fn at(
        state: &State,
        vault: &dyn Vault,
        place: Place,
        kind: WorkloadKind,
    ) -> Result<Self, Refusal> {
        let mut effective =
            Self { layers: vec![(SYSTEM.into(), system(state, place))], imposed: Vec::new() };
        for scope in place.and_above().into_iter().rev() {
            let Some(policy) = state.asset_in(EntityType::Policy, scope.id(), &name_for(kind))
            else {
                continue;
            };
            let (source, values) =
                (state.scope_text(scope), open_any(vault, policy.sealed.as_ref())?);
            for id in &policy.imposed_asset_ids {
                if effective.imposed.iter().all(|(other, _)| other != id) {
                    effective.imposed.push((*id, source.clone()));
                }
            }
            effective.layers.push((source, settings_of(policy, &values)));
        }
        Ok(effective)
    }

    pub(super) fn has_section(&self, section: Section) -> bool {
        self.layers
            .iter()
            .flat_map(|(_, settings)| settings)
            .any(|setting| setting.section == section)
    }

    /// Those that hold for the section's pods, widest first.
    pub fn entries(&self, section: Section) -> Vec<Entry> {
        self.entries_lending(section, |_| true)
    }

    /// The same, where a master gets the workers' defaults only for the fields that `is_lent` allows.
    pub fn entries_lending(&self, section: Section, is_lent: impl Fn(&str) -> bool) -> Vec<Entry> {
        let (mut entries, mut slots) = (Vec::<Entry>::new(), BTreeMap::<_, usize>::new());
        for (depth, (source, settings)) in self.layers.iter().enumerate() {
            let lent = settings.iter().filter(|setting| {
                section == Section::Master
                    && self.master_inherits(setting)
                    && is_lent(&setting.field)
            });
            for setting in Setting::of_pods(settings, section).chain(lent) {
                let is_binding =
                    |entry: &&Entry| entry.setting.is_strict() && (1..depth).contains(&entry.depth);
                let place = slots.get(&setting.slot()).copied();
                let is_overruled = match setting.gives_a_default() {
                    true => entries
                        .iter()
                        .filter(is_binding)
                        .any(|rule| pins(&rule.setting, setting, place.is_none())),
                    false => place.is_some_and(|place| is_binding(&&entries[place])),
                };
                let entry = Entry { setting: setting.clone(), source: source.clone(), depth };
                match place {
                    _ if is_overruled => {}
                    Some(place) => entries[place] = entry,
                    None => {
                        slots.insert(setting.slot(), entries.len());
                        entries.push(entry);
                    }
                }
            }
        }
        entries.sort_by_key(|entry| entry.depth);
        entries
    }

    /// A master gets a default of the workers', unless its own section has another, or a rule that this would break.
    fn master_inherits(&self, default: &Setting) -> bool {
        let is_for_one_pod = ["probes", "ports", "stdin", "tty"]
            .iter()
            .any(|field| default.field.starts_with(field));
        if default.section != Section::Worker
            || !default.gives_a_default()
            || !default.describes_pod()
            || is_for_one_pod
        {
            return false;
        }
        let all = self.layers.iter().flat_map(|(_, settings)| settings);
        all.filter(|setting| setting.section == Section::Master).all(|setting| {
            if setting.gives_a_default() {
                return setting.slot() != default.slot() && !setting.rules_out(default);
            }
            let is_about_it =
                setting.field == default.field && setting.attribute == default.attribute;
            !pins(setting, default, true)
                && !(is_about_it && unmet(setting, None, &default.value).is_some())
        })
    }
}

/// A rule that holds a value to its default would mean nothing if a narrower scope could change the default.
fn pins(rule: &Setting, default: &Setting, is_new: bool) -> bool {
    let is_within = default
        .field
        .strip_prefix(&rule.field)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    let has_attribute = || {
        default.attribute == rule.attribute || tree::get(&default.value, &rule.attribute).is_some()
    };
    is_within
        && match (rule.keyword, &rule.value) {
            (Keyword::CanEdit, Value::Bool(false)) | (Keyword::Blocked, Value::Bool(true)) => {
                rule.attribute.is_empty() || has_attribute()
            }
            (Keyword::CanAdd, Value::Bool(false)) => is_new && !default.item.is_empty(),
            (Keyword::Locked, Value::Array(keys)) => keys.iter().any(|key| *key == default.item),
            _ => false,
        }
}

impl Entry {
    /// Whether it is the section's own default for a plain field at the top of the spec.
    pub fn sets(&self, section: Section, field: &str) -> bool {
        let setting = &self.setting;
        setting.section == section && setting.keyword == Keyword::Default && setting.path() == field
    }
}
