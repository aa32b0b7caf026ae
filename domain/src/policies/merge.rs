//! Combines the policies of a scope and of the scopes above it into one list of settings.
//!
//! The policies are layered from the widest scope to the narrowest, on top of a few built-in
//! settings. Where two settings have the same slot (they decide the same thing, such as one field's
//! `max`), the narrower scope wins. The exception is the rules about `security` and `compute`,
//! which are called strict: there the wider scope wins, so that a project cannot loosen what its
//! department or cluster has set. The built-in settings are never strict, and any policy may
//! replace them.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    Asset, EntityType, Keyword, Refusal, Section, Values, Word, WorkloadKind, privileges,
};
use serde_json::json;

use super::{PRIVILEGED, Setting, setting::Slot, tree};
use crate::{
    ProjectId, State,
    access::Place,
    secrets::{Vault, open_any},
    workloads::{DEFAULT_GRACE_SECONDS, DEFAULT_LONGEST_GRACE_SECONDS},
};

/// The source that is shown for the built-in settings.
pub(super) const SYSTEM: &str = "system";

/// The fields whose defaults a master never inherits from the workers.
const NOT_INHERITED: [&str; 4] = ["probes", "ports", "stdin", "tty"];

/// A setting of the merged policy.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(super) setting: Setting,
    /// The scope that it comes from, as text.
    pub(super) source: String,
    /// The index of its layer: 0 for the built-in settings, and greater for each narrower scope.
    depth: usize,
}

impl Entry {
    /// Whether this is a default for the whole of `field` that was written in exactly this section.
    pub fn sets(&self, section: Section, field: &str) -> bool {
        let setting = &self.setting;
        setting.section == section && setting.keyword == Keyword::Default && setting.path() == field
    }

    /// Whether this is a rule that the layer at `depth` cannot override.
    fn binds(&self, depth: usize) -> bool {
        self.setting.is_strict() && self.depth > 0 && self.depth < depth
    }
}

/// One scope's policy.
struct Layer {
    source: String,
    settings: Vec<Setting>,
}

/// All the policies that apply to one kind of workload in one scope.
pub(crate) struct Effective {
    /// The policies, from the widest scope to the narrowest.
    layers: Vec<Layer>,
    /// The ids of the data sources that are added to every workload, each with the widest scope
    /// that imposes it.
    pub imposed: Vec<(u64, String)>,
}

/// Returns the name under which the policy for this kind of workload is stored.
pub(crate) fn name_for(kind: WorkloadKind) -> String {
    kind.word().to_ascii_lowercase()
}

/// Returns the key, among a policy's sealed (encrypted) values, for the value of the setting at
/// this index.
pub(super) fn sealed_key(index: usize) -> String {
    index.to_string()
}

/// Parses a stored policy's settings. A sealed value that is not in `secrets` stays null.
pub(super) fn settings_of(policy: &Asset, secrets: &Values) -> Vec<Setting> {
    let mut settings: Vec<_> = policy.settings.iter().map(Setting::from_stored).collect();
    for (index, setting) in settings.iter_mut().enumerate() {
        if let Some(json) = secrets.values.get(&sealed_key(index))
            && let Ok(value) = serde_json::from_slice(json)
        {
            setting.value = value;
        }
    }
    settings
}

fn built_in_layer(state: &State, place: Place) -> Layer {
    const GRACE_PERIOD: &str = "terminationGracePeriodSeconds";
    let project = state.projects.get(&ProjectId(place.project));
    let allows_privileged = project
        .is_some_and(|project| project.allow.iter().any(|word| word == privileges::PRIVILEGED));
    let settings = vec![
        Setting::new(PRIVILEGED, Keyword::CanEdit, json!(allows_privileged)),
        Setting::new(GRACE_PERIOD, Keyword::Max, json!(DEFAULT_LONGEST_GRACE_SECONDS)),
        Setting::new(GRACE_PERIOD, Keyword::Default, json!(DEFAULT_GRACE_SECONDS)),
    ];
    Layer { source: SYSTEM.into(), settings }
}

impl Effective {
    /// Collects the policies of this place and of the places above it.
    pub fn at(
        state: &State,
        vault: &dyn Vault,
        place: Place,
        kind: WorkloadKind,
    ) -> Result<Self, Refusal> {
        let name = name_for(kind);
        let mut layers = vec![built_in_layer(state, place)];
        let mut imposed = Vec::<(u64, String)>::new();
        for scope in place.and_above().into_iter().rev() {
            let Some(policy) = state.asset_in(EntityType::Policy, scope.id(), &name) else {
                continue;
            };
            let source = state.scope_text(scope);
            for &id in &policy.imposed_asset_ids {
                if imposed.iter().all(|(other_id, _)| *other_id != id) {
                    imposed.push((id, source.clone()));
                }
            }
            let secrets = open_any(vault, policy.sealed.as_ref())?;
            layers.push(Layer { source, settings: settings_of(policy, &secrets) });
        }
        Ok(Self { layers, imposed })
    }

    fn settings_in(&self, section: Section) -> impl Iterator<Item = &Setting> {
        let settings = self.layers.iter().flat_map(|layer| &layer.settings);
        settings.filter(move |setting| setting.section == section)
    }

    pub(super) fn has_section(&self, section: Section) -> bool {
        self.settings_in(section).next().is_some()
    }

    /// Returns the merged settings for a section's pods, from the widest scope to the narrowest.
    pub fn entries(&self, section: Section) -> Vec<Entry> {
        self.entries_inheriting(section, |_| true)
    }

    /// Like [`Self::entries`], but a master inherits the workers' defaults only for the fields that
    /// `may_inherit` accepts.
    pub fn entries_inheriting(
        &self,
        section: Section,
        may_inherit: impl Fn(&str) -> bool,
    ) -> Vec<Entry> {
        let mut merged = Merged::default();
        for (depth, layer) in self.layers.iter().enumerate() {
            let inherited = layer.settings.iter().filter(|setting| {
                section == Section::Master
                    && self.master_inherits(setting)
                    && may_inherit(&setting.field)
            });
            for setting in Setting::for_pods(&layer.settings, section).chain(inherited) {
                merged.add(Entry { setting: setting.clone(), source: layer.source.clone(), depth });
            }
        }
        merged.entries.sort_by_key(|entry| entry.depth);
        merged.entries
    }

    /// Whether a master inherits this setting. It inherits a default of the `worker` section,
    /// unless a `master` section has a competing default, or a rule that the default would break.
    fn master_inherits(&self, default: &Setting) -> bool {
        let is_inheritable = default.section == Section::Worker
            && default.gives_a_default()
            && default.describes_pod()
            && !NOT_INHERITED.iter().any(|field| default.field.starts_with(field));
        is_inheritable && !self.settings_in(Section::Master).any(|other| rejects(other, default))
    }
}

/// Whether a setting of the `master` section keeps the master from inheriting one of the workers'
/// defaults.
fn rejects(master: &Setting, default: &Setting) -> bool {
    if master.gives_a_default() {
        return master.slot() == default.slot() || master.conflicts_with(default);
    }
    let is_same_field = master.field == default.field && master.attribute == default.attribute;
    freezes(master, default)
        || forbids_adding(master, default)
        || (is_same_field && master.range_remedy(None, &default.value).is_some())
}

/// The settings that have been merged so far, with one for each slot.
#[derive(Default)]
struct Merged {
    entries: Vec<Entry>,
    index_by_slot: BTreeMap<Slot, usize>,
}

impl Merged {
    /// Adds the entry, or replaces the one in its slot, unless a strict rule overrules it.
    fn add(&mut self, new: Entry) {
        let slot = new.setting.slot();
        let index = self.index_by_slot.get(&slot).copied();
        let is_overruled = if new.setting.gives_a_default() {
            // A rule that holds a field to its default would mean nothing if a narrower scope could
            // change the default.
            self.entries.iter().filter(|rule| rule.binds(new.depth)).any(|rule| {
                freezes(&rule.setting, &new.setting)
                    || (index.is_none() && forbids_adding(&rule.setting, &new.setting))
            })
        } else {
            index.is_some_and(|index| self.entries[index].binds(new.depth))
        };
        if is_overruled {
            return;
        }
        match index {
            Some(index) => self.entries[index] = new,
            None => {
                self.index_by_slot.insert(slot, self.entries.len());
                self.entries.push(new);
            }
        }
    }
}

/// Whether the rule forbids changing what the default would set.
fn freezes(rule: &Setting, default: &Setting) -> bool {
    if !tree::is_within(&default.field, &rule.field) {
        return false;
    }
    match (rule.keyword, rule.value.as_bool()) {
        (Keyword::CanEdit, Some(false)) | (Keyword::Blocked, Some(true)) => {
            rule.attribute.is_empty()
                || default.attribute == rule.attribute
                || tree::get(&default.value, &rule.attribute).is_some()
        }
        _ => rule.locks(&default.item),
    }
}

/// Whether the default is an item of a list to which the rule allows no additions.
fn forbids_adding(rule: &Setting, default: &Setting) -> bool {
    rule.keyword == Keyword::CanAdd
        && rule.value == false
        && !default.item.is_empty()
        && tree::is_within(&default.field, &rule.field)
}
