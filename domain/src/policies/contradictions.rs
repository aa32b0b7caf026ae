//! Refuses a policy whose settings cannot all hold at once, such as a `min` above its `max`.
//!
//! Only the one policy is examined. The policies of other scopes can change at any time, so a
//! conflict with one of those is not a reason to refuse this one.
//!
//! A setting is one default or one rule for one field. A section (`worker`, `master` or `leader`)
//! says which pods a setting is for. A slot is what a setting decides, such as one field's `max`.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{Keyword, Refusal, Section, Word, fields::Shape};
use serde_json::{Value, json};

use super::{
    Setting,
    setting::Slot,
    tree,
    values::{amount, is_blank},
};

pub(super) fn check(settings: &[Setting]) -> Result<(), Refusal> {
    let mut seen = BTreeSet::new();
    for setting in settings {
        if !seen.insert((setting.section, setting.slot())) {
            let keyword = setting.slot().keyword.word();
            return Err(refusal_for(setting, format!("its {keyword} is given twice; keep one")));
        }
    }
    for section in [Section::Worker, Section::Master, Section::Leader] {
        let applying = Setting::for_pods(settings, section);
        let by_slot = applying.map(|setting| (setting.slot(), setting)).collect();
        let pod = PodSettings { section, by_slot };
        for setting in pod.by_slot.values() {
            if let Some(problem) = pod.problem_with(setting) {
                return Err(refusal_for(setting, problem));
            }
        }
    }
    Ok(())
}

/// Builds a refusal that points at the setting's place in the policy's document.
fn refusal_for(setting: &Setting, problem: String) -> Refusal {
    let mut refusal = Refusal::invalid(problem).within(&setting.path());
    if setting.section != Section::Unspecified {
        refusal = refusal.within(setting.section.word());
    }
    refusal.within(if setting.keyword == Keyword::Default { "defaults" } else { "rules" })
}

/// The settings that apply to one section's pods.
struct PodSettings<'a> {
    section: Section,
    by_slot: BTreeMap<Slot, &'a Setting>,
}

impl PodSettings<'_> {
    /// Returns the setting with this keyword for the same field and attribute as `setting`.
    fn sibling(&self, setting: &Setting, keyword: Keyword) -> Option<&Setting> {
        self.by_slot.get(&Slot { item: String::new(), keyword, ..setting.slot() }).copied()
    }

    fn problem_with(&self, setting: &Setting) -> Option<String> {
        match setting.keyword {
            Keyword::Min => self.problem_with_min(setting),
            Keyword::Options => self.problem_with_options(setting),
            Keyword::Default if setting.item.is_empty() => {
                let remedy = self.range_remedy(setting, &setting.value)?;
                Some(format!("its default breaks its own rule; {remedy}"))
            }
            Keyword::Default => self.problem_with_item(setting),
            Keyword::Required => self.problem_with_required(setting),
            _ => None,
        }
    }

    /// If the value breaks a range rule on the same field as `setting`, returns what to give
    /// instead.
    fn range_remedy(&self, setting: &Setting, value: &Value) -> Option<String> {
        let min = self.sibling(setting, Keyword::Min).map(|min| &min.value);
        [Keyword::Min, Keyword::Max, Keyword::Step, Keyword::Options]
            .into_iter()
            .filter_map(|keyword| self.sibling(setting, keyword))
            .find_map(|rule| rule.range_remedy(min, value))
    }

    fn problem_with_min(&self, min: &Setting) -> Option<String> {
        let max = self.sibling(min, Keyword::Max)?;
        if amount(min.shape(), &min.value) > amount(min.shape(), &max.value) {
            return Some("its min is above its max; change one".into());
        }
        None
    }

    fn problem_with_options(&self, rule: &Setting) -> Option<String> {
        if rule.options().any(|option| self.range_remedy(rule, option).is_none()) {
            return None;
        }
        let remedy = self.range_remedy(rule, rule.options().next()?)?;
        Some(format!("every option breaks its other rules; {remedy}"))
    }

    /// Checks a default item of a list, such as one environment variable, against the rules on the
    /// item's attributes.
    fn problem_with_item(&self, item: &Setting) -> Option<String> {
        if tree::is_excluded(&item.value) {
            return None;
        }
        let is_locked =
            self.sibling(item, Keyword::Locked).is_some_and(|rule| rule.locks(&item.item));
        let settings = self.by_slot.values();
        for rule in settings.filter(|rule| rule.field == item.field && !rule.attribute.is_empty()) {
            let attribute = &rule.attribute;
            if let Some(value) = tree::get(&item.value, attribute) {
                if let Some(remedy) = self.range_remedy(rule, value) {
                    return Some(format!("its {attribute} breaks its own rule; {remedy}"));
                }
            } else if is_locked && rule.is_required() && !self.has_default(rule) {
                return Some(format!("it is locked without the required {attribute}; give it one"));
            }
        }
        None
    }

    /// Checks that a submitter has some way to satisfy a `required` rule.
    fn problem_with_required(&self, required: &Setting) -> Option<String> {
        // A rule that requires an attribute of a list's items is satisfied by an empty list. A
        // required flag can always be satisfied too: `required` accepts `false` as a value, while
        // `blocked` and `canEdit` treat `false` as if the flag had been left out.
        if !required.is_required()
            || !required.attribute.is_empty()
            || matches!(required.shape(), Shape::Flag)
        {
            return None;
        }
        let rule_with = |keyword, value: Value| {
            self.sibling(required, keyword).filter(|rule| rule.value == value)
        };
        if rule_with(Keyword::Options, json!([])).is_some() {
            return Some("it is required, but has no options; list some".into());
        }
        let blocker = rule_with(Keyword::Blocked, json!(true))
            .or_else(|| rule_with(Keyword::CanEdit, json!(false)))?;
        // A workload need not have a master or a leader, so a conflict that affects only those pods
        // counts only if one of the two rules was written for them.
        let counts = self.section == Section::Worker
            || required.section == self.section
            || blocker.section == self.section;
        if !counts || self.has_default(required) {
            return None;
        }
        Some(format!(
            "it is required, but `{}: {}` lets nobody give it a value; give it a default, or \
             remove one of the rules",
            blocker.keyword.word(),
            blocker.value
        ))
    }

    /// Whether a default gives a value to the rule's field or attribute, or to a part of it.
    fn has_default(&self, rule: &Setting) -> bool {
        self.by_slot.values().any(|setting| {
            setting.gives_a_default()
                && tree::is_within(&setting.field, &rule.field)
                && tree::is_within(&setting.attribute, &rule.attribute)
                && (setting.value == false || !is_blank(Some(&setting.value)))
        })
    }
}
