//! Whether a pod may go on a node at all, however much room there is.

use allot_bus_schemas::{
    MatchExpression, MatchOperator, PodNeeds, Taint, TaintEffect, TolerationOperator,
    privileges::first_lacking,
};

use super::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch<'a> {
    Feature(&'a str),
    Network(&'a str),
    Volume,
    Privilege(&'a str),
    Affinity,
    Taint(&'a str),
}

impl Node {
    pub fn mismatch<'a>(&'a self, pod: &'a PodNeeds) -> Option<Mismatch<'a>> {
        if let Some(feature) = pod.features.iter().find(|feature| !self.has_feature(feature)) {
            return Some(Mismatch::Feature(feature));
        }
        if let Some(network) =
            pod.networks.iter().find(|network| !self.inventory.networks.contains(&network.name))
        {
            return Some(Mismatch::Network(&network.name));
        }
        if !pod
            .file_systems
            .iter()
            .all(|id| self.inventory.storage_classes.values().any(|own| own == id))
        {
            return Some(Mismatch::Volume);
        }
        if let Some(privilege) = first_lacking(&self.inventory.allow, &pod.privileges) {
            return Some(Mismatch::Privilege(privilege));
        }
        let matches = |expressions: &[MatchExpression]| {
            expressions.iter().all(|expression| self.matches(expression))
        };
        if !pod.affinity.is_empty()
            && !pod.affinity.iter().any(|term| matches(&term.match_expressions))
        {
            return Some(Mismatch::Affinity);
        }
        let barring = |taint: &&Taint| {
            taint.effect() != TaintEffect::PreferNoSchedule && !tolerates(pod, taint)
        };
        self.taints.iter().find(barring).map(|taint| Mismatch::Taint(&taint.key))
    }

    /// Whether the pod should go here only if it fits nowhere else.
    pub fn discourages(&self, pod: &PodNeeds) -> bool {
        self.taints.iter().any(|taint| !tolerates(pod, taint))
    }

    pub fn has_feature(&self, feature: &str) -> bool {
        self.inventory.features.iter().any(|own| own == feature)
    }

    fn matches(&self, expression: &MatchExpression) -> bool {
        let value = self.label(&expression.key);
        let listed = || value.is_some_and(|value| expression.values.contains(value));
        let number = |text: Option<&String>| text.and_then(|text| text.parse::<i64>().ok());
        let numbers = || number(value).zip(number(expression.values.first()));
        match expression.operator() {
            MatchOperator::In => listed(),
            MatchOperator::NotIn => !listed(),
            MatchOperator::Exists => value.is_some(),
            MatchOperator::DoesNotExist => value.is_none(),
            MatchOperator::Gt => numbers().is_some_and(|(own, bound)| own > bound),
            MatchOperator::Lt => numbers().is_some_and(|(own, bound)| own < bound),
            MatchOperator::Unspecified => false,
        }
    }
}

pub(super) fn tolerates(pod: &PodNeeds, taint: &Taint) -> bool {
    pod.tolerations.iter().any(|toleration| {
        let any_effect = matches!(toleration.effect(), TaintEffect::Unspecified | TaintEffect::Any);
        let matches = match toleration.operator() {
            TolerationOperator::Exists => toleration.key.is_empty() || toleration.key == taint.key,
            _ => toleration.key == taint.key && toleration.value == taint.value,
        };
        matches && (any_effect || toleration.effect == taint.effect)
    })
}
