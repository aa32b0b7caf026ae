//! Giving one spec its defaults, and finding every rule that it then breaks.

use std::cell::LazyCell;

use allot_bus_schemas::{
    ErrorCode, Keyword, Refusal, Violation, Word,
    fields::{self, SPEC, Shape},
};
use serde_json::{Value, json};

use super::{
    Entry, Setting, VARIABLES,
    merge::SYSTEM,
    tree::{self, get, is_excluded, items, overlay},
    values::{ONE, amount, is_void, list, of_amount, same},
};

const MAX_VIOLATIONS: usize = 100;
const VALUE_CHARACTERS: usize = 100;

/// Returns the spec with its defaults, and adds to `violations`. `holder` is the spec's field, such as `masterSpec`.
pub(crate) fn enforce(
    entries: &[Entry],
    holder: &str,
    stated: &Value,
    violations: &mut Vec<Violation>,
) -> Value {
    let settings = |keyword| {
        entries.iter().map(|entry| &entry.setting).filter(move |own| own.keyword == keyword)
    };
    let mut defaults = json!({});
    for default in settings(Keyword::Default).filter(|own| own.attribute.is_empty()) {
        let value =
            if default.item.is_empty() { default.value.clone() } else { json!([default.value]) };
        overlay(SPEC, &mut defaults, &tree::with(&default.field, value));
    }
    tree::drop_excluded(SPEC, &mut defaults);
    let mut spec = defaults.clone();
    overlay(SPEC, &mut spec, stated);
    for default in settings(Keyword::Default).filter(|own| !own.attribute.is_empty()).rev() {
        [&mut spec, &mut defaults].into_iter().for_each(|tree| fill_attribute(tree, default));
    }
    for from in settings(Keyword::DefaultFrom) {
        let Some(mut derived) = derive(from, &spec).map(|value| tree::with(&from.field, value))
        else {
            continue;
        };
        overlay(SPEC, &mut defaults, &derived);
        overlay(SPEC, &mut derived, &spec);
        spec = derived;
    }

    let mut judge = Judge { entries, holder, violations };
    for rule in entries.iter().filter(|entry| !entry.setting.gives_a_default()) {
        let [stated, actual, usual] =
            [stated, &spec, &defaults].map(|tree| get(tree, &rule.setting.field));
        match fields::find(SPEC, &rule.setting.field).map(|field| field.shape) {
            Some(Shape::Items(_)) => judge.items(rule, [stated, actual, usual].map(items)),
            _ => judge.value(
                rule,
                &rule.setting.field,
                stated,
                actual,
                judge.default_of(rule).or(usual),
            ),
        }
    }
    tree::drop_excluded(SPEC, &mut spec);
    spec
}

/// Holds to their `max` and `options` the values that a spec gets without stating them.
pub(crate) fn check_implied(
    entries: &[Entry],
    holder: &str,
    spec: &Value,
    implied: impl FnOnce() -> Value,
    violations: &mut Vec<Violation>,
) {
    let (mut judge, implied) = (Judge { entries, holder, violations }, LazyCell::new(implied));
    for rule in entries
        .iter()
        .filter(|entry| matches!(entry.setting.keyword, Keyword::Max | Keyword::Options))
    {
        let field = &rule.setting.field;
        if get(spec, field).is_none()
            && rule.setting.attribute.is_empty()
            && let Some(value) = get(&implied, field)
        {
            judge.value(rule, field, None, Some(value), None);
        }
    }
}

pub(crate) fn refuse(mut violations: Vec<Violation>) -> Result<(), Refusal> {
    let message = match violations.as_slice() {
        [] => return Ok(()),
        [only] => only.to_string(),
        all => format!(
            "it breaks {} rules. {}",
            all.len(),
            all.iter().map(Violation::to_string).collect::<Vec<_>>().join(". ")
        ),
    };
    violations.truncate(MAX_VIOLATIONS);
    Err(Refusal { violations, ..Refusal::new(ErrorCode::Policy, message) })
}

fn fill_attribute(tree: &mut Value, default: &Setting) {
    let fields = fields::find(SPEC, &default.field).map_or(&[][..], |field| field.shape.fields());
    let all = tree::get_mut(tree, &default.field).and_then(Value::as_array_mut);
    for item in all.into_iter().flatten().filter(|item| !is_excluded(item)) {
        let mut filled = tree::with(&default.attribute, default.value.clone());
        overlay(fields, &mut filled, item);
        *item = filled;
    }
}

fn derive(from: &Setting, spec: &Value) -> Option<Value> {
    let path = from.value["field"].as_str()?;
    let source = amount(fields::find(SPEC, path)?.shape, get(spec, path)?)?;
    Some(of_amount(
        from.shape(),
        source.saturating_mul(amount(Shape::Number, &from.value["factor"])?) / ONE,
    ))
}

/// What the rule asks for, if it is one about a value's range and the value is outside it. Steps count from `min`.
pub(super) fn unmet(rule: &Setting, min: Option<&Value>, value: &Value) -> Option<String> {
    let (shape, bound) = (rule.shape(), show(rule, Some(&rule.value)));
    let amounts = amount(shape, value).zip(amount(shape, &rule.value));
    match rule.keyword {
        Keyword::Min => {
            amounts.filter(|(own, min)| own < min).map(|_| format!("give at least {bound}"))
        }
        Keyword::Max => {
            amounts.filter(|(own, max)| own > max).map(|_| format!("give at most {bound}"))
        }
        Keyword::Step => {
            let start = min.and_then(|min| amount(shape, min)).unwrap_or(0);
            let from = min.map_or_else(|| "0".to_owned(), tree::text);
            amounts
                .filter(|(own, step)| !own.abs_diff(start).is_multiple_of(*step))
                .map(|_| format!("give {from} plus a multiple of {bound}"))
        }
        Keyword::Options => {
            let options = || list(&rule.value).iter().map(|option| &option["value"]);
            let is_offered = |own| options().any(|option| same(shape, Some(option), Some(own)));
            let fits = if let Shape::List = shape {
                list(value).iter().all(is_offered)
            } else {
                is_offered(value)
            };
            let named = || {
                crate::name_some(options().map(|option| show(rule, Some(option))))
                    .unwrap_or_default()
            };
            (!fits).then(|| format!("use one of {}", named()))
        }
        _ => None,
    }
}

/// Refusals are kept in the log, so that of an environment variable is never shown.
fn show(rule: &Setting, value: Option<&Value>) -> String {
    let text = match value {
        None => return String::new(),
        Some(_) if rule.field == VARIABLES && rule.attribute != "name" => "(hidden)".to_owned(),
        Some(Value::Array(all)) if all.iter().all(Value::is_string) => {
            all.iter().map(tree::text).collect::<Vec<_>>().join(" ")
        }
        Some(value) => tree::text(value),
    };
    text.chars().take(VALUE_CHARACTERS).collect()
}

struct Judge<'a, 'b> {
    entries: &'a [Entry],
    holder: &'a str,
    violations: &'b mut Vec<Violation>,
}

impl<'a> Judge<'a, '_> {
    fn beside(&self, rule: &Entry, keyword: Keyword) -> Option<&'a Value> {
        let (rule, mut all) = (&rule.setting, self.entries.iter().map(|entry| &entry.setting));
        let is_it = |own: &&Setting| {
            own.keyword == keyword
                && own.field == rule.field
                && own.attribute == rule.attribute
                && own.item.is_empty()
        };
        all.find(is_it).map(|own| &own.value)
    }

    fn default_of(&self, rule: &Entry) -> Option<&'a Value> {
        self.beside(rule, Keyword::Default)
    }

    fn report(&mut self, rule: &Entry, path: &str, value: Option<&Value>, mut message: String) {
        if rule.source == SYSTEM {
            message.push_str(", or ask an administrator for a policy that allows it");
        }
        self.violations.push(Violation {
            field: format!(
                "{}.{}",
                self.holder,
                path.chars().take(2 * VALUE_CHARACTERS).collect::<String>()
            ),
            value: show(&rule.setting, value),
            rule: rule.setting.keyword.word().to_owned(),
            source: rule.source.clone(),
            message,
        });
    }

    fn value(
        &mut self,
        rule: &Entry,
        path: &str,
        stated: Option<&Value>,
        actual: Option<&Value>,
        usual: Option<&Value>,
    ) {
        let setting = &rule.setting;
        let demand = match (setting.keyword, &setting.value) {
            (Keyword::CanEdit, Value::Bool(false)) if !same(setting.shape(), actual, usual) => {
                Some(match usual {
                    Some(_) => format!("leave it as {}", show(setting, usual)),
                    None => "leave it out".to_owned(),
                })
            }
            (Keyword::Blocked, Value::Bool(true)) if !is_void(stated) => {
                Some("leave it out".to_owned())
            }
            (Keyword::Required, Value::Bool(true))
                if is_void(actual) && actual.is_none_or(|own| *own != false) =>
            {
                Some("give it a value".to_owned())
            }
            _ => actual.and_then(|actual| unmet(setting, self.beside(rule, Keyword::Min), actual)),
        };
        if let Some(demand) = demand {
            self.report(rule, path, actual, demand);
        }
    }

    fn items(&mut self, rule: &Entry, [stated, actual, usual]: [&[Value]; 3]) {
        let setting = &rule.setting;
        let fields =
            fields::find(SPEC, &setting.field).map_or(&[][..], |field| field.shape.fields());
        let by_key = |all: &'_ [Value]| -> std::collections::BTreeMap<_, _> {
            all.iter().map(|item| (tree::key(fields, item), item.clone())).collect()
        };
        let (stated, usual) = (by_key(stated), by_key(usual));
        for item in actual {
            let key = tree::key(fields, item);
            let (path, default) = (format!("{}[{key}]", setting.field), usual.get(&key));
            match setting.keyword {
                Keyword::Locked if list(&setting.value).iter().any(|locked| *locked == key) => {
                    let is_kept = if is_excluded(item) {
                        default.is_none()
                    } else {
                        default.is_some() && same(Shape::Group(fields), Some(item), default)
                    };
                    if !is_kept {
                        self.report(
                            rule,
                            &path,
                            Some(item),
                            "neither change nor exclude it".into(),
                        );
                    }
                }
                _ if is_excluded(item) => {}
                Keyword::CanAdd if setting.value == false && default.is_none() => {
                    self.report(rule, &path, Some(item), "add none beyond the policy's own".into());
                }
                Keyword::CanAdd | Keyword::Locked => {}
                _ => {
                    let [stated, actual, usual] = [stated.get(&key), Some(item), default]
                        .map(|item| get(item?, &setting.attribute));
                    let path = format!("{path}.{}", setting.attribute);
                    self.value(rule, &path, stated, actual, usual.or(self.default_of(rule)));
                }
            }
        }
    }
}
