//! What each crate must not use, as `docs/internals/architecture.md` lists it.
//!
//! Each rule covers indirect dependencies within the workspace too. Tests' dependencies are exempt.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    sync::LazyLock,
};

use serde_json::Value;

/// Maps each crate of the workspace to its direct dependencies.
static WORKSPACE: LazyLock<BTreeMap<String, Vec<String>>> = LazyLock::new(|| {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version", "1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let name = |item: &Value| item["name"].as_str().unwrap().to_owned();
    let mut workspace = BTreeMap::new();
    for package in metadata["packages"].as_array().unwrap() {
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        let normal = dependencies.filter(|dependency| dependency["kind"].is_null());
        workspace.insert(name(package), normal.map(name).collect());
    }
    workspace
});

/// Returns the crate's dependencies, and those of the workspace's crates that it depends on.
fn dependencies(name: &str) -> BTreeSet<&'static str> {
    let mut all = BTreeSet::new();
    for dependency in &WORKSPACE[name] {
        all.insert(dependency.as_str());
        if WORKSPACE.contains_key(dependency) {
            all.extend(dependencies(dependency));
        }
    }
    all
}

#[track_caller]
fn assert_does_not_use(name: &str, forbidden: &[&str]) {
    let used = dependencies(name);
    for other in forbidden {
        assert!(WORKSPACE.contains_key(*other), "the workspace has no crate {other}");
        assert!(!used.contains(other), "{name} must not use {other}");
    }
}

#[test]
fn the_contract_uses_no_other_crate_of_the_workspace() {
    let all: Vec<_> = WORKSPACE.keys().map(String::as_str).collect();
    assert_does_not_use("allot-bus-schemas", &all);
}

#[test]
fn the_rules_and_the_scheduler_use_nothing_that_does_io() {
    let pure = "allot-bus-schemas allot-domain base64 bytes chrono hex humantime imbl prost serde \
                serde_json sha2 shlex smallvec strsim thiserror url uuid";
    for name in ["allot-bus-schemas", "allot-domain", "allot-scheduler"] {
        for dependency in dependencies(name) {
            let is_pure = pure.split(' ').any(|known| known == dependency);
            assert!(is_pure, "{name} uses {dependency}; if that does no I/O, add it to this test");
        }
    }
}

#[test]
fn the_write_side_and_the_read_side_share_only_the_log() {
    assert_does_not_use("allot-commands", &["allot-projections"]);
    assert_does_not_use("allot-projections", &["allot-commands"]);
    assert_does_not_use("allot-event-log", &["allot-commands", "allot-projections"]);
}

/// The log's reader depends on `allot-domain`, so these crates cannot read the log either.
#[test]
fn the_bus_and_its_clients_cannot_use_the_domains_rules() {
    for name in ["allot-bus", "allot-client", "allot-node-agent", "allot-gateway"] {
        assert_does_not_use(name, &["allot-domain"]);
    }
}

#[test]
fn the_client_reads_no_file_format() {
    assert_does_not_use("allot-client", &["allot-documents", "allot-manifests"]);
}

#[test]
fn foreign_interfaces_are_translated_without_the_gateway_the_command_line_or_the_domain() {
    let translators: Vec<_> =
        WORKSPACE.keys().filter(|name| name.starts_with("allot-compat-")).collect();
    assert!(!translators.is_empty());
    for name in translators {
        assert_does_not_use(name, &["allot-gateway", "allot", "allot-domain"]);
    }
}
