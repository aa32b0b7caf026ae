//! Workload policies: defaults and rules for the fields of a spec, merged down the tree.
//!
//! The engine knows no field by name, but for the system's two rules and the check of sizes. It works on a spec's JSON, by the table in
//! [`allot_bus_schemas::fields`]. A policy is [`read`] into flat settings, those of the scopes above a project are
//! [`merge`]d, and the result is [`enforce`]d.

mod contradictions;
mod enforce;
mod merge;
mod read;
mod set;
mod show;
pub(crate) mod tree;
mod values;

use allot_bus_schemas::{
    Keyword, PolicySetting, Refusal, Section,
    fields::{self, Field, SPEC, Shape},
};
pub(crate) use enforce::{check_implied, enforce, refuse};
pub(crate) use merge::{Effective, Entry, name_for};
pub(crate) use read::read;
use serde_json::Value;
pub(crate) use set::{newly_allows_privileged, set};
pub use show::{effective_view, view};

use crate::sizes;

const VARIABLES: &str = "environmentVariables";
const PRIVILEGED: &str = "security.privileged";

/// A [`PolicySetting`] with its value parsed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    section: Section,
    field: String,
    item: String,
    attribute: String,
    keyword: Keyword,
    value: Value,
}

impl Setting {
    fn of(stored: &PolicySetting) -> Self {
        Self {
            section: stored.section(),
            field: stored.field.clone(),
            item: stored.item.clone(),
            attribute: stored.attribute.clone(),
            keyword: stored.keyword(),
            value: serde_json::from_str(&stored.value).unwrap_or_default(),
        }
    }

    fn stored(self) -> PolicySetting {
        let Self { section, field, item, attribute, keyword, value } = self;
        let value = if value.is_null() { String::new() } else { value.to_string() };
        PolicySetting {
            section: section.into(),
            field,
            item,
            attribute,
            keyword: keyword.into(),
            value,
        }
    }

    /// Of the field, or of the attribute if it is about one.
    fn shape(&self) -> Shape {
        let field = fields::find(SPEC, &self.field);
        let inner = |field: &Field| fields::find(field.shape.fields(), &self.attribute);
        field.and_then(inner).or(field).map_or(Shape::Text, |field| field.shape)
    }

    /// Refuses an amount of memory that has lost its unit. An extended resource's quantity may be a plain count.
    fn check_memory(&self) -> Result<(), Refusal> {
        if self.field == "compute.extendedResources" || self.field == "storage.pvc" {
            return Ok(());
        }
        let amounts = match (self.shape(), self.keyword) {
            (Shape::Quantity, Keyword::Options) => {
                values::list(&self.value).iter().map(|one| &one["value"]).collect()
            }
            (Shape::Quantity, _) => vec![&self.value],
            (Shape::Items(_), Keyword::Default) => vec![&self.value["sizeLimit"]],
            _ => Vec::new(),
        };
        amounts.into_iter().filter_map(Value::as_str).try_for_each(sizes::check_memory)
    }

    fn gives_a_default(&self) -> bool {
        matches!(self.keyword, Keyword::Default | Keyword::DefaultFrom)
    }

    /// Whether this default and the other cannot be meant together: no GPUs and a part of one, or two programs.
    fn rules_out(&self, other: &Self) -> bool {
        match self.field.as_str() {
            "compute.gpuDevicesRequest" => {
                self.value == 0 && other.field.starts_with("compute.gpu")
            }
            "command" | "image" => other.field == "command" || other.field == "args",
            _ => false,
        }
    }

    fn is_required(&self) -> bool {
        self.keyword == Keyword::Required && self.value == true
    }

    /// Those of one policy that are for a section's pods. Of two in one slot, the later holds.
    fn of_pods(settings: &[Self], section: Section) -> impl Iterator<Item = &Self> {
        let sections: &[_] = match section {
            Section::Master => &[Section::Unspecified, Section::Master],
            Section::Leader => &[Section::Unspecified, Section::Worker, Section::Leader],
            Section::Worker | Section::Unspecified => &[Section::Unspecified, Section::Worker],
        };
        let ordered = sections
            .iter()
            .flat_map(|own| settings.iter().filter(|setting| setting.section == *own));
        ordered.filter(move |setting| section == Section::Worker || setting.describes_pod())
    }

    /// Two settings with the same one cannot both hold.
    fn slot(&self) -> (String, String, String, Keyword) {
        let keyword = if self.gives_a_default() { Keyword::Default } else { self.keyword };
        (self.field.clone(), self.item.clone(), self.attribute.clone(), keyword)
    }

    /// For these rules the widest scope wins.
    fn is_strict(&self) -> bool {
        matches!(self.field.split('.').next(), Some("security" | "compute"))
            && !self.gives_a_default()
    }

    fn describes_pod(&self) -> bool {
        fields::find(SPEC, self.field.split('.').next().unwrap_or_default())
            .is_some_and(|top| top.describes_pod)
    }

    /// As people read it.
    fn path(&self) -> String {
        match (self.item.as_str(), self.attribute.as_str()) {
            ("", "") => self.field.clone(),
            ("", attribute) => format!("{}[*].{attribute}", self.field),
            (item, _) => format!("{}[{item}]", self.field),
        }
    }
}
