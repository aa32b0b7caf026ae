//! The templates that every cluster has, unless an asset of the same name stands in their way.

use std::{collections::BTreeMap, sync::LazyLock};

use allot_bus_schemas::WorkloadSpec;

static BUILT_IN: LazyLock<BTreeMap<String, WorkloadSpec>> =
    LazyLock::new(|| serde_json::from_str(include_str!("templates.json")).unwrap_or_default());

pub(super) fn built_in(name: &str) -> Option<&'static WorkloadSpec> {
    BUILT_IN.get(name)
}

pub fn built_in_templates() -> impl Iterator<Item = &'static String> {
    BUILT_IN.keys()
}
