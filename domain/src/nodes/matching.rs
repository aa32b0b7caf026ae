//! Whether a pod may run on a node at all, regardless of the node's free capacity.

use std::cmp::Ordering;

use allot_bus_schemas::{
    MatchExpression, MatchOperator, PodNeeds, Taint, TaintEffect, TolerationOperator,
    privileges::first_lacking,
};

use super::Node;

/// Why a pod cannot run on a node. The node lacks the named feature, network or privilege, lacks a
/// volume's file system, fails the pod's affinity, or has a taint that the pod does not tolerate.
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
    /// Returns the first reason why the pod cannot run here, if there is one.
    pub fn mismatch<'a>(&'a self, pod: &'a PodNeeds) -> Option<Mismatch<'a>> {
        if let Some(feature) = pod.features.iter().find(|feature| !self.has_feature(feature)) {
            return Some(Mismatch::Feature(feature));
        }
        if let Some(network) =
            pod.networks.iter().find(|network| !self.inventory.networks.contains(&network.name))
        {
            return Some(Mismatch::Network(&network.name));
        }
        if !pod.file_systems.iter().all(|id| self.has_file_system(id)) {
            return Some(Mismatch::Volume);
        }
        if let Some(privilege) = first_lacking(&self.inventory.allow, &pod.privileges) {
            return Some(Mismatch::Privilege(privilege));
        }
        if !self.meets_affinity(pod) {
            return Some(Mismatch::Affinity);
        }
        let bars_pod = |taint: &&Taint| {
            taint.effect() != TaintEffect::PreferNoSchedule && !tolerates(pod, taint)
        };
        self.taints.iter().find(bars_pod).map(|taint| Mismatch::Taint(&taint.key))
    }

    /// Whether the pod should go here only if it fits nowhere else.
    pub fn discourages(&self, pod: &PodNeeds) -> bool {
        self.taints.iter().any(|taint| !tolerates(pod, taint))
    }

    pub fn has_feature(&self, feature: &str) -> bool {
        self.inventory.features.iter().any(|reported| reported == feature)
    }

    fn has_file_system(&self, id: &str) -> bool {
        self.inventory.storage_classes.values().any(|file_system| file_system == id)
    }

    /// As in Kubernetes, the node must match all the expressions of at least one term.
    fn meets_affinity(&self, pod: &PodNeeds) -> bool {
        pod.affinity.is_empty()
            || pod.affinity.iter().any(|term| {
                term.match_expressions.iter().all(|expression| self.matches(expression))
            })
    }

    fn matches(&self, expression: &MatchExpression) -> bool {
        let value = self.label(&expression.key);
        let is_listed = || value.is_some_and(|value| expression.values.contains(value));
        // `Gt` and `Lt` match only if both sides are integers.
        let compare = || {
            let number: i64 = value?.parse().ok()?;
            let bound: i64 = expression.values.first()?.parse().ok()?;
            Some(number.cmp(&bound))
        };
        match expression.operator() {
            MatchOperator::In => is_listed(),
            MatchOperator::NotIn => !is_listed(),
            MatchOperator::Exists => value.is_some(),
            MatchOperator::DoesNotExist => value.is_none(),
            MatchOperator::Gt => compare() == Some(Ordering::Greater),
            MatchOperator::Lt => compare() == Some(Ordering::Less),
            MatchOperator::Unspecified => false,
        }
    }
}

pub(super) fn tolerates(pod: &PodNeeds, taint: &Taint) -> bool {
    pod.tolerations.iter().any(|toleration| {
        let any_effect = matches!(toleration.effect(), TaintEffect::Unspecified | TaintEffect::Any);
        let matches_key = match toleration.operator() {
            TolerationOperator::Exists => toleration.key.is_empty() || toleration.key == taint.key,
            _ => toleration.key == taint.key && toleration.value == taint.value,
        };
        matches_key && (any_effect || toleration.effect == taint.effect)
    })
}
