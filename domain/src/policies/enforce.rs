//! Applies a merged policy to one spec: fills in its defaults, and finds every rule that it breaks.
//!
//! All violations are collected, so that a submitter can fix them in one go. A rule compares up to
//! three versions of a field, which [`Versions`] holds.

use std::{cell::LazyCell, collections::BTreeMap};

use allot_bus_schemas::{
    ErrorCode, Keyword, Refusal, Violation, Word,
    fields::{self, Field, SPEC, Shape},
};
use serde_json::{Value, json};

use super::{
    Entry, Setting,
    merge::SYSTEM,
    setting::MAX_VALUE_CHARACTERS,
    tree::{self, is_excluded, overlay},
    values::{ONE, amount, from_amount, is_blank, same},
};

/// The most violations that a refusal lists in its structured form.
const MAX_VIOLATIONS: usize = 100;

/// A path includes an item's key, which the submitter chose, so it is truncated too.
const MAX_PATH_CHARACTERS: usize = 2 * MAX_VALUE_CHARACTERS;

/// Returns the spec with the policy's defaults filled in, and adds each broken rule to
/// `violations`. `spec_field` names the spec in each violation, and is `spec`, `masterSpec` or
/// `leaderSpec`.
pub(crate) fn enforce(
    entries: &[Entry],
    spec_field: &str,
    submitted: &Value,
    violations: &mut Vec<Violation>,
) -> Value {
    let Filled { mut spec, defaults } = Filled::new(entries, submitted);
    let mut checker = Checker { entries, spec_field, violations };
    for rule in entries.iter().filter(|entry| !entry.setting.gives_a_default()) {
        let field = &rule.setting.field;
        let mut versions = Versions {
            submitted: tree::get(submitted, field),
            effective: tree::get(&spec, field),
            default: tree::get(&defaults, field),
        };
        if let Some(item_fields) = rule.setting.item_fields() {
            checker.check_items(rule, item_fields, versions);
        } else {
            versions.default = checker.sibling(rule, Keyword::Default).or(versions.default);
            checker.check_value(rule, field, versions);
        }
    }
    // Items with `exclude: true` stayed in the spec until now, so that `locked` rules could see
    // them.
    tree::drop_excluded(SPEC, &mut spec);
    spec
}

/// Checks `max` and `options` rules against the values that a spec gets without specifying them,
/// such as a cluster's default CPU request. `implied` computes those, and runs only if needed.
pub(crate) fn check_implied(
    entries: &[Entry],
    spec_field: &str,
    spec: &Value,
    implied: impl FnOnce() -> Value,
    violations: &mut Vec<Violation>,
) {
    let mut checker = Checker { entries, spec_field, violations };
    let implied = LazyCell::new(implied);
    for rule in entries {
        let Setting { keyword, field, attribute, .. } = &rule.setting;
        if matches!(keyword, Keyword::Max | Keyword::Options)
            && attribute.is_empty()
            && tree::get(spec, field).is_none()
            && let Some(value) = tree::get(&implied, field)
        {
            let versions = Versions { submitted: None, effective: Some(value), default: None };
            checker.check_value(rule, field, versions);
        }
    }
}

/// Turns the violations into a refusal, if there are any.
pub(crate) fn refuse(mut violations: Vec<Violation>) -> Result<(), Refusal> {
    let sentences: Vec<_> = violations.iter().map(Violation::to_string).collect();
    let message = match sentences.as_slice() {
        [] => return Ok(()),
        [only] => only.clone(),
        _ => format!("it breaks {} rules. {}", sentences.len(), sentences.join(". ")),
    };
    violations.truncate(MAX_VIOLATIONS);
    Err(Refusal { violations, ..Refusal::new(ErrorCode::Policy, message) })
}

/// The result of applying a policy's defaults.
struct Filled {
    /// The submitted spec, laid over the defaults.
    spec: Value,
    /// The defaults alone.
    defaults: Value,
}

impl Filled {
    fn new(entries: &[Entry], submitted: &Value) -> Self {
        let with_keyword = |keyword| {
            let settings = entries.iter().map(|entry| &entry.setting);
            settings.filter(move |setting| setting.keyword == keyword)
        };

        // First come whole fields and whole items. Narrower scopes are later, and so win.
        let mut defaults = json!({});
        for default in with_keyword(Keyword::Default).filter(|default| default.attribute.is_empty())
        {
            let value = if default.item.is_empty() {
                default.value.clone()
            } else {
                json!([default.value])
            };
            overlay(SPEC, &mut defaults, &tree::nest(&default.field, value));
        }
        tree::drop_excluded(SPEC, &mut defaults);
        let mut spec = defaults.clone();
        overlay(SPEC, &mut spec, submitted);

        // A default for an attribute only fills a gap, so here the narrowest scope must go first.
        for default in with_keyword(Keyword::Default).rev() {
            if !default.attribute.is_empty() {
                fill_attribute(&mut spec, default);
                fill_attribute(&mut defaults, default);
            }
        }

        // Derived defaults come last, because they are computed from the fields filled so far.
        for default_from in with_keyword(Keyword::DefaultFrom) {
            let Some(value) = derive(default_from, &spec) else { continue };
            let mut derived = tree::nest(&default_from.field, value);
            overlay(SPEC, &mut defaults, &derived);
            overlay(SPEC, &mut derived, &spec);
            spec = derived;
        }
        Self { spec, defaults }
    }
}

/// Gives an attribute's default to each item that does not specify that attribute.
fn fill_attribute(spec: &mut Value, default: &Setting) {
    let Some(item_fields) = default.item_fields() else { return };
    let Some(Value::Array(items)) = tree::get_mut(spec, &default.field) else { return };
    for item in items.iter_mut().filter(|item| !is_excluded(item)) {
        let mut filled = tree::nest(&default.attribute, default.value.clone());
        overlay(item_fields, &mut filled, item);
        *item = filled;
    }
}

/// Computes a `defaultFrom`: another field's amount times a factor. Returns `None` if that field
/// has no value.
fn derive(default_from: &Setting, spec: &Value) -> Option<Value> {
    let path = default_from.value["field"].as_str()?;
    let source = amount(fields::find(SPEC, path)?.shape, tree::get(spec, path)?)?;
    let factor = amount(Shape::Number, &default_from.value["factor"])?;
    Some(from_amount(default_from.shape(), source.saturating_mul(factor) / ONE))
}

/// The versions of one field or attribute that a rule can compare. `None` means that it is absent.
#[derive(Clone, Copy)]
struct Versions<'a> {
    /// What the submitter wrote.
    submitted: Option<&'a Value>,
    /// What the workload would get, with the defaults filled in.
    effective: Option<&'a Value>,
    /// What the policy alone would give.
    default: Option<&'a Value>,
}

/// Checks the rules for one spec, and collects the violations.
struct Checker<'a, 'b> {
    entries: &'a [Entry],
    spec_field: &'a str,
    violations: &'b mut Vec<Violation>,
}

impl<'a> Checker<'a, '_> {
    /// Returns the value of the setting with this keyword for the same field and attribute as
    /// `rule`.
    fn sibling(&self, rule: &Entry, keyword: Keyword) -> Option<&'a Value> {
        let mut settings = self.entries.iter().map(|entry| &entry.setting);
        let sibling = settings.find(|setting| {
            setting.keyword == keyword
                && setting.field == rule.setting.field
                && setting.attribute == rule.setting.attribute
                && setting.item.is_empty()
        })?;
        Some(&sibling.value)
    }

    fn report(&mut self, rule: &Entry, path: &str, value: Option<&Value>, mut remedy: String) {
        if rule.source == SYSTEM {
            remedy.push_str(", or ask an administrator for a policy that allows it");
        }
        let path: String = path.chars().take(MAX_PATH_CHARACTERS).collect();
        self.violations.push(Violation {
            field: format!("{}.{path}", self.spec_field),
            value: value.map_or_else(String::new, |value| rule.setting.display(value)),
            rule: rule.setting.keyword.word().to_owned(),
            source: rule.source.clone(),
            message: remedy,
        });
    }

    fn check_value(&mut self, rule: &Entry, path: &str, versions: Versions<'_>) {
        if let Some(remedy) = self.remedy(rule, versions) {
            self.report(rule, path, versions.effective, remedy);
        }
    }

    /// Returns what the submitter should do, if the value breaks the rule.
    fn remedy(&self, rule: &Entry, versions: Versions<'_>) -> Option<String> {
        let Versions { submitted, effective, default } = versions;
        let setting = &rule.setting;
        match (setting.keyword, setting.value.as_bool()) {
            (Keyword::CanEdit, Some(false)) if !same(setting.shape(), effective, default) => {
                Some(match default {
                    Some(default) => format!("leave it as {}", setting.display(default)),
                    None => "leave it out".to_owned(),
                })
            }
            (Keyword::Blocked, Some(true)) if !is_blank(submitted) => {
                Some("leave it out".to_owned())
            }
            // An explicit `false` is blank, but it does count as a value for a required field.
            (Keyword::Required, Some(true))
                if is_blank(effective) && effective != Some(&Value::Bool(false)) =>
            {
                Some("give it a value".to_owned())
            }
            _ => setting.range_remedy(self.sibling(rule, Keyword::Min), effective?),
        }
    }

    /// Checks a rule on an itemized field (a list whose items have keys) against each of that
    /// field's items.
    fn check_items(&mut self, rule: &Entry, item_fields: &'static [Field], lists: Versions<'_>) {
        let setting = &rule.setting;
        let submitted_items = by_key(item_fields, lists.submitted);
        let default_items = by_key(item_fields, lists.default);
        for item in tree::items(lists.effective) {
            let key = tree::key(item_fields, item);
            let path = format!("{}[{key}]", setting.field);
            let default_item = default_items.get(&key).copied();
            match setting.keyword {
                Keyword::Locked => {
                    if setting.locks(&key) && !matches_default(item_fields, item, default_item) {
                        self.report(
                            rule,
                            &path,
                            Some(item),
                            "neither change nor exclude it".into(),
                        );
                    }
                }
                _ if is_excluded(item) => {}
                Keyword::CanAdd => {
                    if setting.value == false && default_item.is_none() {
                        let remedy =
                            "the policy does not allow adding items; remove this one".into();
                        self.report(rule, &path, Some(item), remedy);
                    }
                }
                _ => {
                    let attribute = &setting.attribute;
                    let submitted_item = submitted_items.get(&key);
                    let default = default_item.and_then(|item| tree::get(item, attribute));
                    let versions = Versions {
                        submitted: submitted_item.and_then(|item| tree::get(item, attribute)),
                        effective: tree::get(item, attribute),
                        default: default.or(self.sibling(rule, Keyword::Default)),
                    };
                    self.check_value(rule, &format!("{path}.{attribute}"), versions);
                }
            }
        }
    }
}

fn by_key<'a>(item_fields: &[Field], list: Option<&'a Value>) -> BTreeMap<String, &'a Value> {
    tree::items(list).iter().map(|item| (tree::key(item_fields, item), item)).collect()
}

/// Whether an item equals the policy's default item. If the policy has no such default, the item
/// matches only if it is excluded.
fn matches_default(item_fields: &'static [Field], item: &Value, default: Option<&Value>) -> bool {
    match default {
        Some(_) => !is_excluded(item) && same(Shape::Group(item_fields), Some(item), default),
        None => is_excluded(item),
    }
}
