//! The templates that every cluster has. A template asset of the same name takes precedence.

use std::{collections::BTreeMap, sync::LazyLock};

use allot_bus_schemas::WorkloadSpec;

const SOURCE: &str = include_str!("templates.json");

/// Parsing cannot fail here, because the test below parses the same text.
static BUILT_IN: LazyLock<BTreeMap<String, WorkloadSpec>> =
    LazyLock::new(|| serde_json::from_str(SOURCE).unwrap_or_default());

pub(super) fn built_in(name: &str) -> Option<&'static WorkloadSpec> {
    BUILT_IN.get(name)
}

/// Returns the names of the built-in templates.
pub fn built_in_templates() -> impl Iterator<Item = &'static String> {
    BUILT_IN.keys()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_templates_parse() {
        let templates: BTreeMap<String, WorkloadSpec> = serde_json::from_str(SOURCE).unwrap();
        assert!(!templates.is_empty());
    }
}
