//! The rules of `docs/internals/architecture.md` that the build can hold.

use std::{collections::BTreeSet, process::Command};

use serde_json::Value;

/// The crate's normal dependencies.
fn dependencies(name: &str) -> BTreeSet<String> {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version", "1"];
    let metadata: Value = serde_json::from_slice(
        &Command::new(env!("CARGO")).args(arguments).output().unwrap().stdout,
    )
    .unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == name)
        .unwrap();
    let normal = package["dependencies"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|dependency| dependency["kind"].is_null());
    normal.map(|dependency| dependency["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_rules_and_the_scheduler_depend_on_nothing_that_does_io() {
    let pure = [
        "sha2",
        "strsim",
        "allot-bus-schemas",
        "allot-domain",
        "base64",
        "bytes",
        "chrono",
        "hex",
        "humantime",
        "imbl",
        "prost",
        "serde",
        "serde_json",
        "shlex",
        "smallvec",
        "thiserror",
        "url",
        "uuid",
    ];
    for name in ["allot-bus-schemas", "allot-domain", "allot-scheduler"] {
        let impure: Vec<_> = dependencies(name)
            .into_iter()
            .filter(|dependency| !pure.contains(&dependency.as_str()))
            .collect();
        assert!(impure.is_empty(), "{name} depends on {impure:?}");
    }
}

#[test]
fn clients_of_the_bus_hold_no_rule_and_cannot_read_the_log() {
    for name in ["allot-client", "allot-node-agent", "allot-gateway"] {
        let own: Vec<_> = dependencies(name)
            .into_iter()
            .filter(|dependency| dependency.starts_with("allot"))
            .collect();
        let allowed = [
            "allot-bus",
            "allot-bus-schemas",
            "allot-client",
            "allot-compat-runai",
            "allot-documents",
            "allot-manifests",
        ];
        assert!(own.iter().all(|own| allowed.contains(&own.as_str())), "{name} depends on {own:?}");
    }
}
