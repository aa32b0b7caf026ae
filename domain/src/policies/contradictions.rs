//! What a policy may not say, because it could not all hold at once. Other scopes are not looked at, since they change.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Keyword, Refusal, Section, Word, fields::Shape};
use serde_json::Value;

use super::{
    Setting,
    enforce::unmet,
    tree,
    values::{amount, is_void, list},
};

pub(super) fn check(settings: &[Setting]) -> Result<(), Refusal> {
    let mut slots = BTreeSet::new();
    if let Some(again) = settings.iter().find(|own| !slots.insert((own.section, own.slot()))) {
        return Err(refusal(
            again,
            format!("its {} is given twice; keep one", again.slot().3.word()),
        ));
    }
    for section in [Section::Worker, Section::Master, Section::Leader] {
        let pod = Pod {
            section,
            settings: Setting::of_pods(settings, section).map(|own| (own.slot(), own)).collect(),
        };
        if let Some(refusal) =
            pod.settings.values().find_map(|own| Some(refusal(own, pod.problem(own)?)))
        {
            return Err(refusal);
        }
    }
    Ok(())
}

fn refusal(setting: &Setting, problem: String) -> Refusal {
    let (refusal, section) =
        (Refusal::invalid(problem).within(&setting.path()), setting.section.word());
    let part = if setting.keyword == Keyword::Default { "defaults" } else { "rules" };
    if section.is_empty() { refusal } else { refusal.within(section) }.within(part)
}

/// What holds for one section's pods, by slot.
struct Pod<'a> {
    section: Section,
    settings: BTreeMap<(String, String, String, Keyword), &'a Setting>,
}

impl Pod<'_> {
    fn beside(&self, setting: &Setting, keyword: Keyword) -> Option<&Setting> {
        self.settings
            .get(&(setting.field.clone(), String::new(), setting.attribute.clone(), keyword))
            .copied()
    }

    fn problem(&self, setting: &Setting) -> Option<String> {
        match setting.keyword {
            Keyword::Min => {
                let (shape, max) = (setting.shape(), self.beside(setting, Keyword::Max)?);
                (amount(shape, &max.value) < amount(shape, &setting.value))
                    .then(|| "its min is above its max; change one".into())
            }
            Keyword::Options => {
                let options = list(&setting.value).iter();
                let demands: Vec<_> = options
                    .map(|own| self.demand(setting, &own["value"]))
                    .collect::<Option<_>>()?;
                demands
                    .first()
                    .map(|demand| format!("every option breaks its other rules; {demand}"))
            }
            Keyword::Default if setting.item.is_empty() => self
                .demand(setting, &setting.value)
                .map(|demand| format!("its default breaks its own rule; {demand}")),
            Keyword::Default => self.of_instance(setting),
            // Whoever has no items meets every rule about their attributes, and `false` is both a value and none.
            _ if setting.is_required()
                && setting.attribute.is_empty()
                && !matches!(setting.shape(), Shape::Flag) =>
            {
                self.of_required(setting)
            }
            _ => None,
        }
    }

    /// What the rules beside `setting` ask for instead of this value.
    fn demand(&self, setting: &Setting, value: &Value) -> Option<String> {
        let min = self.beside(setting, Keyword::Min).map(|min| &min.value);
        let mut ranges = [Keyword::Min, Keyword::Max, Keyword::Step, Keyword::Options].into_iter();
        ranges.find_map(|keyword| unmet(self.beside(setting, keyword)?, min, value))
    }

    fn of_instance(&self, instance: &Setting) -> Option<String> {
        let is_locked = self
            .beside(instance, Keyword::Locked)
            .is_some_and(|locked| list(&locked.value).iter().any(|key| *key == instance.item));
        let rules = self
            .settings
            .values()
            .filter(|own| own.field == instance.field && !own.attribute.is_empty());
        rules.filter(|_| !tree::is_excluded(&instance.value)).find_map(|rule| {
            let name = &rule.attribute;
            match tree::get(&instance.value, name) {
                Some(value) => self
                    .demand(rule, value)
                    .map(|demand| format!("its {name} breaks its own rule; {demand}")),
                None => (is_locked && rule.is_required() && !self.has_default(rule))
                    .then(|| format!("it is locked without the required {name}; give it one")),
            }
        })
    }

    fn of_required(&self, required: &Setting) -> Option<String> {
        let has =
            |keyword, value: Value| self.beside(required, keyword).filter(|own| own.value == value);
        if has(Keyword::Options, Value::Array(Vec::new())).is_some() {
            return Some("it is required, but has no options; list some".into());
        }
        let bar =
            has(Keyword::Blocked, true.into()).or_else(|| has(Keyword::CanEdit, false.into()))?;
        // A gang can go without a master or a leader, unless the policy is plainly meant for one.
        let is_meant = self.section == Section::Worker
            || [required, bar].iter().any(|own| own.section == self.section);
        (is_meant && !self.has_default(required)).then(|| {
            format!(
                "it is required, but `{}: {}` lets nobody give it a value; give it a default, or remove one of the rules",
                bar.keyword.word(),
                bar.value
            )
        })
    }

    /// For what the rule is about, or for a part of that.
    fn has_default(&self, rule: &Setting) -> bool {
        let is_within = |own: &str, whole: &str| {
            whole.is_empty()
                || own
                    .strip_prefix(whole)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let mut defaults = self.settings.values().filter(|own| own.gives_a_default());
        defaults.any(|own| {
            is_within(&own.field, &rule.field)
                && is_within(&own.attribute, &rule.attribute)
                && (own.value == false || !is_void(Some(&own.value)))
        })
    }
}
