//! Sizes, durations and quotas. No value is guessed, cut or changed without telling the user.

use allot_bus_schemas::{ActorType, Asset, EntityType, Outcome, change::Kind};
use allot_domain::{
    ClusterId, Transaction, access::settings::effective, organization::ClusterRules,
};
use serde_json::json;

use super::Account;

#[test]
fn a_memory_size_without_its_unit_is_refused_wherever_it_stands() {
    for manifest in [
        "{kind: Training, name: w, project: p, \
         spec: {image: a, compute: {cpuMemoryRequest: SIZE}}}",
        "{kind: Training, name: w, project: p, \
         spec: {image: a, compute: {gpuMemoryRequest: 1Gi, gpuMemoryLimit: SIZE}}}",
        "{kind: Training, name: w, project: p, \
         spec: {image: a, storage: {emptyDirVolume: [{path: /a, sizeLimit: SIZE}]}}}",
        "{kind: Distributed, name: w, project: p, spec: {image: a, numWorkers: 1}, \
         masterSpec: {compute: {cpuMemoryRequest: SIZE}}}",
        "{kind: ComputeResource, name: c, scope: account, \
         spec: {compute: {cpuMemoryRequest: SIZE}}}",
        "{kind: Project, name: p, quota: {default: {memory: {limit: SIZE}}}}",
        "{kind: Department, name: d, quota: {default: {memory: {deserved: SIZE}}}}",
        "{kind: NodePool, name: default, swap: {cpuMemory: SIZE}}",
        "{kind: Cluster, name: default, \
         settings: {limitRange: {memoryDefaultRequestGpuFactor: SIZE}}}",
        "{kind: Policy, scope: account, workloadKind: Training, \
         defaults: {compute: {cpuMemoryRequest: SIZE}}}",
        "{kind: Policy, scope: account, workloadKind: Training, \
         rules: {compute: {cpuMemoryLimit: {max: SIZE}}}}",
        "{kind: Policy, scope: account, workloadKind: Training, \
         rules: {compute: {cpuMemoryLimit: {options: [SIZE]}}}}",
    ] {
        let refusal =
            Account::new().try_apply("admin", &manifest.replace("SIZE", "32")).unwrap_err();
        assert!(
            refusal.message.contains("give a unit") && !refusal.field.is_empty(),
            "{manifest}: {refusal}"
        );
        Account::new().with_manifests(&manifest.replace("SIZE", "32Gi"));
    }

    // The quantity of an extended resource is a count, so it needs no unit.
    Account::new().with_policy(
        "account",
        "rules: {compute: {extendedResources: {attributes: {quantity: {max: 4}}}}}",
    );
}

#[test]
fn an_asset_that_was_stored_with_a_size_without_a_unit_still_works_with_a_warning() {
    // A command would be refused, so the event is written directly.
    let mut tx = Transaction::by(ActorType::Control, Account::new().state, 0);
    let spec = serde_json::from_value(json!({"compute": {"cpuMemoryRequest": "32"}})).unwrap();
    let asset = Asset {
        id: 999,
        r#type: EntityType::ComputeResource.into(),
        name: "old".into(),
        spec,
        ..Asset::default()
    };
    tx.emit(Kind::AssetCreated(Box::new(asset))).unwrap();

    let account = Account { state: tx.state };
    let manifest = "{kind: Training, name: w, computeResource: old, spec: {image: a}}";
    let (submitted, warnings) = account.submit_as("admin", manifest).unwrap();
    assert_eq!(submitted.needs.unwrap().worker.unwrap().memory_bytes, 32);
    assert!(warnings[0].contains("cpuMemoryRequest"), "{warnings:?}");
}

#[test]
fn a_duration_without_its_unit_or_with_a_fraction_that_would_be_dropped_is_refused() {
    for (manifest, problem) in [
        ("{kind: Project, name: p, schedulingRules: {training: {timeLimit: 90}}}", "no unit"),
        (
            "{kind: Project, name: p, schedulingRules: {training: {timeLimit: 1500ms}}}",
            "whole seconds",
        ),
        ("{kind: NodePool, name: default, minRuntime: 90}", "no unit"),
        ("{kind: Cluster, name: default, settings: {keepFinishedFor: 90}}", "no unit"),
        ("{kind: Settings, tokenLifetime: 90}", "no unit"),
    ] {
        let refusal = Account::new().try_apply("admin", manifest).unwrap_err();
        assert!(refusal.message.contains(problem), "{manifest}: {refusal}");
    }
}

#[test]
fn a_time_limit_that_a_rule_cuts_gets_a_warning() {
    let account = Account::new().with_manifests(
        "{kind: Department, name: d, schedulingRules: {training: {timeLimit: 1d30m}}}",
    );
    let warnings = |seconds: u32| {
        let manifest =
            format!("{{kind: Training, name: w, spec: {{image: a, timeLimitSeconds: {seconds}}}}}");
        let (_, warnings) = account.submit_as("admin", &manifest).unwrap();
        warnings.concat()
    };
    assert!(warnings(172_800).contains("of 2d is cut to 1d30m"));
    assert_eq!(warnings(88_200), "");
}

#[test]
fn settings_are_shown_as_they_were_set_and_applying_them_again_changes_nothing() {
    let mut account = Account::new().with_manifests(
        "[{kind: Cluster, name: west, settings: {keepFinishedFor: 1d30m}}, \
         {kind: Settings, sessionLifetime: 1d90s}]",
    );
    let west: ClusterId = account.state.find_cluster("west").unwrap();
    let cluster = ClusterRules::of(&account.state, west)
        .settings(account.state.clusters[&west].settings.clone().unwrap());
    let settings = effective(&account.state.access.settings);
    assert_eq!([cluster.keep_finished_for(), settings.session_lifetime()], ["1d30m", "1d90s"]);

    let again = json!([
        {"applyCluster": {"name": "west", "settings": cluster}},
        {"applySettings": settings},
    ]);
    for result in account.send("admin", again).unwrap() {
        assert_eq!(result.result(), Outcome::Unchanged);
    }
}

#[test]
fn an_unlimited_gpu_quota_is_an_over_promise() {
    let unlimited = |kind: &str, name: &str| {
        format!("{{kind: {kind}, name: {name}, quota: {{default: {{gpu: {{deserved: -1}}}}}}}}")
    };
    let mut warning = Account::new();
    let mut refusing = Account::new()
        .with_manifests("{kind: Cluster, name: default, settings: {overPromise: refuse}}");
    for manifest in [
        unlimited("Project", "first"),
        unlimited("Project", "second"),
        unlimited("Department", "d"),
    ] {
        let notes = warning.try_apply("admin", &manifest).unwrap().remove(0).notes;
        assert!(
            notes.concat().contains("include an unlimited one, but the pool has 0 GPUs"),
            "{manifest}: {notes:?}"
        );
        assert!(refusing.try_apply("admin", &manifest).unwrap_err().message.contains("unlimited"));
    }

    // An unlimited CPU quota is accepted.
    refusing
        .with_manifests("{kind: Project, name: plain, quota: {default: {cpu: {deserved: -1}}}}");
}
