//! Parses a policy's document into a flat list of settings.
//!
//! The document has two parts, `defaults` and `rules`, and each is nested like a workload's spec:
//!
//! ```yaml
//! defaults:
//!   compute: {cpuCoreLimit: 2}
//!   environmentVariables:
//!     instances: [{name: REGION, value: west}]
//! rules:
//!   compute:
//!     cpuCoreLimit: {max: 8}
//!   environmentVariables:
//!     instances: {locked: [REGION]}
//!     attributes:
//!       value: {required: true}
//! ```
//!
//! For distributed workloads, either part may begin with the sections `worker`, `master` and
//! `leader`.

use allot_bus_schemas::{
    ApplyPolicy, Keyword, Refusal, Section, Word, WorkloadKind,
    fields::{self, Field, SPEC, Shape},
};
use serde_json::{Value, json};

use super::{
    Setting, contradictions, tree,
    values::{self, amount, entries, field_named, list},
};
use crate::names::{check_count, check_word};

/// The most settings in one policy. Every submission is checked against all of them.
const MAX_SETTINGS: usize = 500;
const MAX_IMPOSED_ASSETS: usize = 32;

#[derive(Default)]
pub(crate) struct ParsedPolicy {
    pub(super) settings: Vec<Setting>,
    /// Notes on the parts of the document that were left out.
    pub(super) warnings: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Defaults,
    Rules,
}

/// The parser's position in the document.
#[derive(Clone)]
struct Cursor {
    part: Part,
    section: Section,
    /// The path of the field so far.
    field: String,
    /// The path of the attribute so far, once the parser is inside `attributes`.
    attribute: Option<String>,
}

impl Cursor {
    fn at_top(part: Part, section: Section) -> Self {
        Self { part, section, field: String::new(), attribute: None }
    }

    fn descend(&self, field: &Field) -> Self {
        let mut next = self.clone();
        let path = next.attribute.as_mut().unwrap_or(&mut next.field);
        if !path.is_empty() {
            path.push('.');
        }
        path.push_str(field.name);
        next
    }

    fn setting(&self, keyword: Keyword, value: Value) -> Setting {
        Setting {
            section: self.section,
            attribute: self.attribute.clone().unwrap_or_default(),
            ..Setting::new(&self.field, keyword, value)
        }
    }
}

/// Parses and checks a policy. This needs no state.
pub(crate) fn read(policy: &ApplyPolicy) -> Result<ParsedPolicy, Refusal> {
    let kind = check_word(policy.workload_kind, "workloadKind")?;
    if kind == WorkloadKind::Unspecified {
        let problem = "it is missing; give one such as Training";
        return Err(Refusal::invalid(problem).within("workloadKind"));
    }
    check_count(policy.imposed_assets.len(), MAX_IMPOSED_ASSETS, "imposed assets")?;
    let mut parsed = ParsedPolicy::default();
    parsed
        .read_part(Part::Defaults, kind, &policy.defaults)
        .map_err(|refusal| refusal.within("defaults"))?;
    parsed
        .read_part(Part::Rules, kind, &policy.rules)
        .map_err(|refusal| refusal.within("rules"))?;
    parsed.warnings.sort();
    parsed.warnings.dedup();
    contradictions::check(&parsed.settings)?;
    Ok(parsed)
}

/// Calls `read` on each entry of a mapping, and adds the entry's key to the path of a refusal.
fn for_each_entry(
    mapping: &Value,
    mut read: impl FnMut(&str, &Value) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    for (name, value) in entries(mapping)? {
        read(name, value).map_err(|refusal| refusal.within(name))?;
    }
    Ok(())
}

impl ParsedPolicy {
    fn read_part(&mut self, part: Part, kind: WorkloadKind, json: &str) -> Result<(), Refusal> {
        if json.is_empty() {
            return Ok(());
        }
        let document =
            serde_json::from_str(json).map_err(|_| Refusal::invalid("it is not JSON"))?;
        for_each_entry(&document, |name, value| match Section::from_word(name) {
            Ok(section) if kind == WorkloadKind::Distributed => {
                self.read_group(&Cursor::at_top(part, section), SPEC, value)
            }
            Ok(_) => Err(Refusal::invalid(
                "only a policy for distributed workloads has sections; move its fields up",
            )),
            Err(_) => {
                self.read_field(&Cursor::at_top(part, Section::Unspecified), SPEC, name, value)
            }
        })
    }

    fn read_group(
        &mut self,
        at: &Cursor,
        fields: &'static [Field],
        mapping: &Value,
    ) -> Result<(), Refusal> {
        for_each_entry(mapping, |name, value| self.read_field(at, fields, name, value))
    }

    fn read_field(
        &mut self,
        parent: &Cursor,
        fields: &'static [Field],
        name: &str,
        value: &Value,
    ) -> Result<(), Refusal> {
        let Some(field) = field_named(fields, name, &mut self.warnings)? else { return Ok(()) };
        if field.name == tree::EXCLUDE {
            return Err(Refusal::invalid(
                "`exclude` can be set only on one item under `instances`; \
                                         use `locked` instead",
            ));
        }
        let at = &parent.descend(field);
        match field.shape {
            Shape::Items(item_fields) => self.read_itemized(at, item_fields, value),
            // A group holds either its fields or, under `rules`, rules about the group as a whole.
            Shape::Group(inner) if at.part == Part::Defaults || !names_a_rule(value) => {
                self.read_group(at, inner, value)
            }
            shape if at.part == Part::Rules => self.read_rules(at, shape, value),
            shape => {
                let default = values::read(shape, value, &mut self.warnings)?;
                self.add(at.setting(Keyword::Default, default))
            }
        }
    }

    /// Reads the settings of an itemized field, which is a list whose items have keys. `instances`
    /// is about whole items, and `attributes` is about one field of every item.
    fn read_itemized(
        &mut self,
        at: &Cursor,
        item_fields: &'static [Field],
        value: &Value,
    ) -> Result<(), Refusal> {
        // Default items may be listed directly, without the key `instances`.
        if value.is_array() && at.part == Part::Defaults {
            return self.read_default_items(at, item_fields, value);
        }
        for_each_entry(value, |name, value| match (name.to_ascii_lowercase().as_str(), at.part) {
            ("attributes", _) => {
                let in_attributes = Cursor { attribute: Some(String::new()), ..at.clone() };
                self.read_group(&in_attributes, item_fields, value)
            }
            ("instances", Part::Rules) => self.read_rules(at, Shape::Items(item_fields), value),
            ("instances", Part::Defaults) => self.read_default_items(at, item_fields, value),
            _ => Err(Refusal::invalid(
                "this field is itemized; put that under `instances` or `attributes`",
            )),
        })
    }

    fn read_default_items(
        &mut self,
        at: &Cursor,
        item_fields: &'static [Field],
        items: &Value,
    ) -> Result<(), Refusal> {
        for item in list(items) {
            let item = values::read(Shape::Group(item_fields), item, &mut self.warnings)?;
            let key = tree::key(item_fields, &item);
            self.add(Setting { item: key, ..at.setting(Keyword::Default, item) })?;
        }
        Ok(())
    }

    fn read_rules(&mut self, at: &Cursor, shape: Shape, rules: &Value) -> Result<(), Refusal> {
        for_each_entry(rules, |name, value| self.read_rule(at, shape, name, value))
    }

    fn read_rule(
        &mut self,
        at: &Cursor,
        shape: Shape,
        name: &str,
        value: &Value,
    ) -> Result<(), Refusal> {
        let keyword = rule_keyword(name)?;
        let allowed = rules_for(shape);
        let derives_attribute = keyword == Keyword::DefaultFrom && at.attribute.is_some();
        if !allowed.contains(&keyword) || derives_attribute {
            let other_rules = allowed.iter().filter(|other| **other != keyword);
            let words: Vec<_> = other_rules.map(|other| other.word()).collect();
            return Err(Refusal::invalid(format!(
                "this field takes no such rule; it takes {}",
                words.join(", ")
            )));
        }
        let warnings = &mut self.warnings;
        let value = match keyword {
            Keyword::Min | Keyword::Max | Keyword::Step => values::read(shape, value, warnings)?,
            Keyword::Locked => values::read(Shape::List, value, warnings)?,
            Keyword::Options => read_options(shape, value)?,
            Keyword::DefaultFrom => read_default_from(value)?,
            _ => values::read(Shape::Flag, value, warnings)?,
        };
        if keyword == Keyword::Step && amount(shape, &value) == Some(0) {
            return Err(Refusal::invalid("give more than 0"));
        }
        self.add(at.setting(keyword, value))
    }

    fn add(&mut self, setting: Setting) -> Result<(), Refusal> {
        if matches!(setting.section, Section::Master | Section::Leader) && !setting.describes_pod()
        {
            self.warnings.push(format!(
                "{} applies to the whole workload, so it is left out of the {} section",
                setting.field,
                setting.section.word()
            ));
            return Ok(());
        }
        setting.check_memory()?;
        self.settings.push(setting);
        check_count(self.settings.len(), MAX_SETTINGS, "defaults and rules in one policy")
    }
}

/// Whether the value is a mapping with at least one key that is the name of a rule.
fn names_a_rule(value: &Value) -> bool {
    entries(value).is_ok_and(|entries| entries.iter().any(|(name, _)| rule_keyword(name).is_ok()))
}

fn rule_keyword(name: &str) -> Result<Keyword, Refusal> {
    match Keyword::from_word(name) {
        Ok(keyword) if keyword != Keyword::Default => Ok(keyword),
        _ => {
            // The first keyword is `default`, which is not a rule.
            let rules: Vec<_> = Keyword::WORDS[1..].iter().map(|(_, word)| *word).collect();
            Err(Refusal::invalid(format!(
                "this is not the name of a rule; use one of {}",
                rules.join(", ")
            )))
        }
    }
}

/// Returns the rules that make sense for a field of this shape.
fn rules_for(shape: Shape) -> &'static [Keyword] {
    use Keyword::*;
    match shape {
        Shape::Items(_) => &[CanAdd, Locked],
        Shape::Integer | Shape::Number | Shape::Quantity => {
            &[CanEdit, Required, Blocked, Min, Max, Step, Options, DefaultFrom]
        }
        Shape::Text | Shape::Word(_) | Shape::Words | Shape::List => {
            &[CanEdit, Required, Blocked, Options]
        }
        Shape::Flag | Shape::Records(_) | Shape::Group(_) => &[CanEdit, Required, Blocked],
    }
}

fn read_options(shape: Shape, options: &Value) -> Result<Value, Refusal> {
    // The options of a list apply to each of its elements.
    let shape = if let Shape::List = shape { Shape::Text } else { shape };
    list(options).iter().map(|option| read_option(shape, option)).collect()
}

/// Parses `{value: …, displayed: …}`, or a bare value.
fn read_option(shape: Shape, written: &Value) -> Result<Value, Refusal> {
    let mapping = if written.is_object() { written.clone() } else { json!({"value": written}) };
    let mut option = json!({});
    for_each_entry(&mapping, |name, value| {
        let (key, shape) = match name.to_ascii_lowercase().as_str() {
            "value" => ("value", shape),
            "displayed" => ("displayed", Shape::Text),
            _ => return Err(Refusal::invalid("an option has only `value` and `displayed`")),
        };
        option[key] = values::read(shape, value, &mut Vec::new())?;
        Ok(())
    })?;
    if option["value"].is_null() {
        return Err(Refusal::invalid("an option has no `value`; give it one"));
    }
    Ok(option)
}

/// Parses `{field: PATH, factor: NUMBER}`, which derives a default from another field's value.
fn read_default_from(written: &Value) -> Result<Value, Refusal> {
    let mut parsed = json!({"field": null, "factor": 1});
    for_each_entry(written, |name, value| {
        match name.to_ascii_lowercase().as_str() {
            "field" => parsed["field"] = value.clone(),
            "factor" => parsed["factor"] = values::read(Shape::Number, value, &mut Vec::new())?,
            _ => return Err(Refusal::invalid("it has only `field` and `factor`")),
        }
        Ok(())
    })?;
    let source = parsed["field"].as_str().and_then(|path| fields::find(SPEC, path));
    match source.map(|field| field.shape) {
        Some(Shape::Integer | Shape::Number | Shape::Quantity) => Ok(parsed),
        _ => {
            let problem = "give the path of a number, such as compute.cpuCoreLimit";
            Err(Refusal::invalid(problem).within("field"))
        }
    }
}
