//! One default or one rule of a policy.
//!
//! Most fields hold a single value. An itemized field, such as `environmentVariables`, holds a list
//! of items that each have a key. A setting on such a field is about the list as a whole, about one
//! item (an "instance" in a policy's document), or about one attribute of every item.

use allot_bus_schemas::{
    Keyword, PolicySetting, Refusal, Section,
    fields::{self, Field, SPEC, Shape},
};
use serde_json::Value;

use super::{ENVIRONMENT_VARIABLES, tree, values};
use crate::{names::list_first_names, sizes};

/// Values are cut to this length in a violation, so that a refusal stays small.
pub(super) const MAX_VALUE_CHARACTERS: usize = 100;

/// A [`PolicySetting`] with its value parsed.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Setting {
    /// Which pods of a distributed workload the setting is for. `Unspecified` means all of them.
    pub section: Section,
    /// The field's path in the spec, such as `compute.cpuCoreLimit`.
    pub field: String,
    /// The item's key, if this is the default for one item. Otherwise it is empty.
    pub item: String,
    /// The attribute's path, if this is about one attribute of every item. Otherwise it is empty.
    pub attribute: String,
    pub keyword: Keyword,
    pub value: Value,
}

/// What a setting decides. Of several settings with the same slot, only one can apply to a pod.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot {
    pub field: String,
    pub item: String,
    pub attribute: String,
    pub keyword: Keyword,
}

impl Setting {
    /// Returns a setting for a whole field, in all pods.
    pub fn new(field: &str, keyword: Keyword, value: Value) -> Self {
        Self {
            section: Section::Unspecified,
            field: field.into(),
            item: String::new(),
            attribute: String::new(),
            keyword,
            value,
        }
    }

    pub fn from_stored(stored: &PolicySetting) -> Self {
        Self {
            section: stored.section(),
            field: stored.field.clone(),
            item: stored.item.clone(),
            attribute: stored.attribute.clone(),
            keyword: stored.keyword(),
            // A secret value is encrypted and stored separately. Its field holds an empty string,
            // which becomes null here.
            value: serde_json::from_str(&stored.value).unwrap_or(Value::Null),
        }
    }

    pub fn into_stored(self) -> PolicySetting {
        PolicySetting {
            section: self.section.into(),
            field: self.field,
            item: self.item,
            attribute: self.attribute,
            keyword: self.keyword.into(),
            value: if self.value.is_null() { String::new() } else { self.value.to_string() },
        }
    }

    /// Returns the settings of one policy that apply to a section's pods, from the most general to
    /// the most specific. If two of them have the same slot, the later one wins.
    pub fn for_pods(settings: &[Self], section: Section) -> impl Iterator<Item = &Self> {
        let sections: &[_] = match section {
            Section::Master => &[Section::Unspecified, Section::Master],
            Section::Leader => &[Section::Unspecified, Section::Worker, Section::Leader],
            Section::Worker | Section::Unspecified => &[Section::Unspecified, Section::Worker],
        };
        let ordered = sections
            .iter()
            .flat_map(|source| settings.iter().filter(|setting| setting.section == *source));
        // The fields that describe the whole workload are only in the workers' spec.
        ordered.filter(move |setting| section == Section::Worker || setting.describes_pod())
    }

    pub fn slot(&self) -> Slot {
        Slot {
            field: self.field.clone(),
            item: self.item.clone(),
            attribute: self.attribute.clone(),
            // `default` and `defaultFrom` compete for the same slot.
            keyword: if self.gives_a_default() { Keyword::Default } else { self.keyword },
        }
    }

    /// Returns the shape of the attribute if this is about one, and otherwise that of the field.
    pub fn shape(&self) -> Shape {
        let Some(field) = fields::find(SPEC, &self.field) else { return Shape::Text };
        fields::find(field.shape.fields(), &self.attribute).unwrap_or(field).shape
    }

    /// Returns the attributes of an item, or `None` unless the field is itemized.
    pub fn item_fields(&self) -> Option<&'static [Field]> {
        match fields::find(SPEC, &self.field)?.shape {
            Shape::Items(fields) => Some(fields),
            _ => None,
        }
    }

    /// Returns what the setting is about as messages write it, such as `ports[*].container`.
    pub fn path(&self) -> String {
        match (self.item.as_str(), self.attribute.as_str()) {
            ("", "") => self.field.clone(),
            ("", attribute) => format!("{}[*].{attribute}", self.field),
            (item, _) => format!("{}[{item}]", self.field),
        }
    }

    fn top_level_field(&self) -> &str {
        self.field.split_once('.').map_or(&self.field, |(top, _)| top)
    }

    /// Whether the field describes one pod, rather than the whole workload.
    pub fn describes_pod(&self) -> bool {
        fields::find(SPEC, self.top_level_field()).is_some_and(|field| field.describes_pod)
    }

    pub fn gives_a_default(&self) -> bool {
        matches!(self.keyword, Keyword::Default | Keyword::DefaultFrom)
    }

    pub fn is_required(&self) -> bool {
        self.keyword == Keyword::Required && self.value == true
    }

    /// Whether this is a `locked` rule that lists the item with this key.
    pub fn locks(&self, key: &str) -> bool {
        self.keyword == Keyword::Locked
            && values::list(&self.value).iter().any(|locked| *locked == key)
    }

    /// Whether this is a rule that the policy of a narrower scope cannot override.
    pub fn is_strict(&self) -> bool {
        matches!(self.top_level_field(), "security" | "compute") && !self.gives_a_default()
    }

    /// Whether the `other` default makes no sense beside this one. A pod with no GPUs cannot have a
    /// part of one, and a pod with its own image or command cannot take another's command line.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        match self.field.as_str() {
            "compute.gpuDevicesRequest" => {
                self.value == 0 && other.field.starts_with("compute.gpu")
            }
            "command" | "image" => other.field == "command" || other.field == "args",
            _ => false,
        }
    }

    /// Refuses an amount of memory that is so small that its unit must have been left off.
    pub fn check_memory(&self) -> Result<(), Refusal> {
        // The quantities in these fields are not memory. The quantity of an extended resource may
        // be a plain count.
        if self.field == "compute.extendedResources" || self.field == "storage.pvc" {
            return Ok(());
        }
        let amounts = match (self.shape(), self.keyword) {
            (Shape::Quantity, Keyword::Options) => self.options().collect(),
            (Shape::Quantity, _) => vec![&self.value],
            (Shape::Items(_), Keyword::Default) => vec![&self.value["sizeLimit"]],
            _ => Vec::new(),
        };
        amounts.into_iter().filter_map(Value::as_str).try_for_each(sizes::check_memory)
    }

    /// Returns the values that an `options` rule offers.
    pub fn options(&self) -> impl Iterator<Item = &Value> {
        values::list(&self.value).iter().map(|option| &option["value"])
    }

    /// If this is a `min`, `max`, `step` or `options` rule that the value breaks, returns what to
    /// give instead. `min` is the same field's minimum, from which steps are counted.
    pub fn range_remedy(&self, min: Option<&Value>, value: &Value) -> Option<String> {
        if self.keyword == Keyword::Options {
            return self.options_remedy(value);
        }
        let amount = values::amount(self.shape(), value)?;
        let bound = values::amount(self.shape(), &self.value)?;
        let bound_text = self.display(&self.value);
        match self.keyword {
            Keyword::Min if amount < bound => Some(format!("give at least {bound_text}")),
            Keyword::Max if amount > bound => Some(format!("give at most {bound_text}")),
            Keyword::Step => {
                let start = min.and_then(|min| values::amount(self.shape(), min)).unwrap_or(0);
                if amount.abs_diff(start).is_multiple_of(bound) {
                    return None;
                }
                let start_text = min.map_or_else(|| "0".to_owned(), tree::text);
                Some(format!("give {start_text} plus a multiple of {bound_text}"))
            }
            _ => None,
        }
    }

    fn options_remedy(&self, value: &Value) -> Option<String> {
        let shape = self.shape();
        let is_offered = |chosen: &Value| {
            self.options().any(|option| values::same(shape, Some(option), Some(chosen)))
        };
        let is_allowed = match shape {
            Shape::List => values::list(value).iter().all(is_offered),
            _ => is_offered(value),
        };
        if is_allowed {
            return None;
        }
        let names = list_first_names(self.options().map(|option| self.display(option)));
        Some(format!("use one of {}", names.unwrap_or_default()))
    }

    /// Writes a value of this setting's field for a message. An environment variable's value is
    /// hidden, because it may be secret and refusals are kept in the log.
    pub fn display(&self, value: &Value) -> String {
        if self.field == ENVIRONMENT_VARIABLES && self.attribute != "name" {
            return "(hidden)".to_owned();
        }
        let text = match value {
            Value::Array(words) if words.iter().all(Value::is_string) => {
                words.iter().map(tree::text).collect::<Vec<_>>().join(" ")
            }
            _ => tree::text(value),
        };
        text.chars().take(MAX_VALUE_CHARACTERS).collect()
    }
}
