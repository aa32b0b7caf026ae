//! From a policy as people write it to its settings.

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

/// Each submission goes through all of them.
const MAX_SETTINGS: usize = 500;
const MAX_IMPOSED: usize = 32;

pub(crate) struct Read {
    pub(super) settings: Vec<Setting>,
    pub(super) warnings: Vec<String>,
}

/// Where in the policy the reader is.
#[derive(Clone)]
struct Cursor {
    is_rules: bool,
    section: Section,
    field: String,
    /// Set inside `attributes`.
    attribute: Option<String>,
}

impl Cursor {
    fn into(&self, field: &Field) -> Self {
        let mut next = self.clone();
        let path = next.attribute.as_mut().unwrap_or(&mut next.field);
        *path =
            if path.is_empty() { field.name.to_owned() } else { format!("{path}.{}", field.name) };
        next
    }

    fn setting(&self, keyword: Keyword, value: Value) -> Setting {
        let (field, attribute) = (self.field.clone(), self.attribute.clone().unwrap_or_default());
        Setting { section: self.section, field, item: String::new(), attribute, keyword, value }
    }
}

pub(crate) fn read(policy: &ApplyPolicy) -> Result<Read, Refusal> {
    let kind = check_word(policy.workload_kind, "workloadKind")?;
    if kind == WorkloadKind::Unspecified {
        return Err(
            Refusal::invalid("it is missing; give one such as Training").within("workloadKind")
        );
    }
    check_count(policy.imposed_assets.len(), MAX_IMPOSED, "imposed assets")?;
    let mut read = Read { settings: Vec::new(), warnings: Vec::new() };
    for (part, text) in [("defaults", &policy.defaults), ("rules", &policy.rules)] {
        let document = if text.is_empty() { Ok(Value::Null) } else { serde_json::from_str(text) };
        let document = document.map_err(|_| Refusal::invalid("it is not JSON").within(part))?;
        read.part(part == "rules", kind, &document).map_err(|refusal| refusal.within(part))?;
    }
    read.warnings.sort();
    read.warnings.dedup();
    contradictions::check(&read.settings).map(|()| read)
}

/// Says of each refusal which key it is under.
fn each(
    mapping: &Value,
    mut read: impl FnMut(&str, &Value) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    entries(mapping)?
        .try_for_each(|(name, value)| read(name, value).map_err(|refusal| refusal.within(name)))
}

impl Read {
    fn part(
        &mut self,
        is_rules: bool,
        kind: WorkloadKind,
        document: &Value,
    ) -> Result<(), Refusal> {
        let top = |section| Cursor { is_rules, section, field: String::new(), attribute: None };
        each(document, |name, value| match Section::from_word(name) {
            Ok(section) if kind == WorkloadKind::Distributed => {
                self.group(&top(section), SPEC, value)
            }
            Ok(_) => Err(Refusal::invalid(
                "only a policy for distributed workloads has sections; move its fields up",
            )),
            Err(_) => self.field(&top(Section::Unspecified), SPEC, name, value),
        })
    }

    fn group(
        &mut self,
        at: &Cursor,
        fields: &'static [Field],
        mapping: &Value,
    ) -> Result<(), Refusal> {
        each(mapping, |name, value| self.field(at, fields, name, value))
    }

    fn field(
        &mut self,
        above: &Cursor,
        fields: &'static [Field],
        name: &str,
        value: &Value,
    ) -> Result<(), Refusal> {
        let Some(field) = field_named(fields, name, &mut self.warnings)? else { return Ok(()) };
        let at = &above.into(field);
        let holds_rules = || {
            at.is_rules && entries(value).is_ok_and(|mut all| all.any(|own| keyword(own.0).is_ok()))
        };
        match field.shape {
            _ if field.name == tree::EXCLUDE => {
                Err(Refusal::invalid("it is for one instance; use `locked` instead"))
            }
            Shape::Items(inner) => self.items(at, inner, value),
            Shape::Group(inner) if !holds_rules() => self.group(at, inner, value),
            shape if at.is_rules => each(value, |name, value| self.rule(at, shape, name, value)),
            shape => {
                let value = values::read(shape, value, &mut self.warnings)?;
                self.add(at.setting(Keyword::Default, value))
            }
        }
    }

    fn items(
        &mut self,
        at: &Cursor,
        fields: &'static [Field],
        value: &Value,
    ) -> Result<(), Refusal> {
        if value.is_array() && !at.is_rules {
            return self.instances(at, fields, value);
        }
        each(value, |name, value| match name.to_ascii_lowercase().as_str() {
            "attributes" => {
                self.group(&Cursor { attribute: Some(String::new()), ..at.clone() }, fields, value)
            }
            "instances" if at.is_rules => {
                each(value, |name, value| self.rule(at, Shape::Items(fields), name, value))
            }
            "instances" => self.instances(at, fields, value),
            _ => Err(Refusal::invalid(
                "this field is itemized; put that under `instances` or `attributes`",
            )),
        })
    }

    fn instances(
        &mut self,
        at: &Cursor,
        fields: &'static [Field],
        all: &Value,
    ) -> Result<(), Refusal> {
        list(all).iter().try_for_each(|instance| {
            let value = values::read(Shape::Group(fields), instance, &mut self.warnings)?;
            self.add(Setting {
                item: tree::key(fields, &value),
                ..at.setting(Keyword::Default, value)
            })
        })
    }

    fn rule(
        &mut self,
        at: &Cursor,
        shape: Shape,
        name: &str,
        value: &Value,
    ) -> Result<(), Refusal> {
        let (keyword, warnings) = (keyword(name)?, &mut self.warnings);
        let fitting = rules_for(shape);
        if !fitting.contains(&keyword)
            || (keyword == Keyword::DefaultFrom && at.attribute.is_some())
        {
            let words: Vec<_> =
                fitting.iter().filter(|own| **own != keyword).map(|own| own.word()).collect();
            return Err(Refusal::invalid(format!(
                "this field takes no such rule; it takes {}",
                words.join(", ")
            )));
        }
        let value = match keyword {
            Keyword::Min | Keyword::Max | Keyword::Step => values::read(shape, value, warnings)?,
            Keyword::Locked => values::read(Shape::List, value, warnings)?,
            Keyword::Options => {
                list(value).iter().map(|own| option(shape, own)).collect::<Result<_, _>>()?
            }
            Keyword::DefaultFrom => default_from(value)?,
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
            let (field, section) = (&setting.field, setting.section.word());
            self.warnings.push(format!(
                "{field} is of the whole workload, so it is left out of the {section} section"
            ));
            return Ok(());
        }
        setting.check_memory()?;
        self.settings.push(setting);
        check_count(self.settings.len(), MAX_SETTINGS, "defaults and rules in one policy")
    }
}

fn keyword(name: &str) -> Result<Keyword, Refusal> {
    let rules = Keyword::WORDS[1..].iter().map(|(_, word)| *word).collect::<Vec<_>>().join(", ");
    let known = Keyword::from_word(name).ok().filter(|keyword| *keyword != Keyword::Default);
    known.ok_or_else(|| Refusal::invalid(format!("this is no rule; use one of {rules}")))
}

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

/// Those of a list are for each of its entries.
fn option(shape: Shape, stated: &Value) -> Result<Value, Refusal> {
    let shape = if let Shape::List = shape { Shape::Text } else { shape };
    let mut option = json!({});
    each(
        &if stated.is_object() { stated.clone() } else { json!({"value": stated}) },
        |name, value| {
            match name.to_ascii_lowercase().as_str() {
                "value" => option["value"] = values::read(shape, value, &mut Vec::new())?,
                "displayed" => {
                    option["displayed"] = values::read(Shape::Text, value, &mut Vec::new())?
                }
                _ => return Err(Refusal::invalid("an option has only `value` and `displayed`")),
            }
            Ok(())
        },
    )?;
    if option["value"].is_null() {
        Err(Refusal::invalid("an option has no `value`; give it one"))
    } else {
        Ok(option)
    }
}

fn default_from(stated: &Value) -> Result<Value, Refusal> {
    let mut from = json!({"field": null, "factor": 1});
    each(stated, |name, value| {
        match name.to_ascii_lowercase().as_str() {
            "field" => from["field"] = value.clone(),
            "factor" => from["factor"] = values::read(Shape::Number, value, &mut Vec::new())?,
            _ => return Err(Refusal::invalid("it has only `field` and `factor`")),
        }
        Ok(())
    })?;
    let source = from["field"].as_str().and_then(|path| fields::find(SPEC, path));
    if !source.is_some_and(|field| {
        matches!(field.shape, Shape::Integer | Shape::Number | Shape::Quantity)
    }) {
        return Err(Refusal::invalid("give the path of a number, such as compute.cpuCoreLimit")
            .within("field"));
    }
    Ok(from)
}
