//! A policy is checked when it is set.

use allot_bus_schemas::{ErrorCode, Outcome};

use super::Account;

#[test]
fn a_faulty_policy_is_refused_with_its_place_and_a_remedy() {
    for (policy, field, remedy) in [
        ("rules: {compute: {cpuCoreLimt: {max: 1}}}", "rules.compute.cpuCoreLimt", "did you mean \"cpuCoreLimit\""),
        ("rules: {cpuCoreLimit: {max: 1}}", "rules.cpuCoreLimit", "put it under compute"),
        ("rules: {image: {maximum: 1}}", "rules.image.maximum", "use one of canEdit"),
        ("rules: {image: {max: 1}}", "rules.image.max", "it takes canEdit"),
        ("rules: {backoffLimit: {max: many}}", "rules.backoffLimit.max", "a whole number"),
        ("rules: {backoffLimit: {min: 3, max: 2}}", "rules.backoffLimit", "above its max"),
        ("rules: {backoffLimit: {step: 0}}", "rules.backoffLimit.step", "more than 0"),
        ("{defaults: {backoffLimit: 3}, rules: {backoffLimit: {max: 2}}}", "defaults.backoffLimit", "at most 2"),
        ("defaults: {imagePullPolicy: Sometimes}", "defaults.imagePullPolicy", "IfNotPresent"),
        ("defaults: {master: {image: a}}", "defaults.master", "only a policy for distributed"),
        ("rules: {labels: {canAdd: false}}", "rules.labels.canAdd", "under `instances`"),
        ("defaults: {labels: {instances: [{name: a}, {name: a}]}}", "defaults.labels[a]", "given twice"),
        (
            "rules: {backoffLimit: {defaultFrom: {field: image}}}",
            "rules.backoffLimit.defaultFrom.field",
            "the path of a number",
        ),
        (
            "defaults: {environmentVariables: {instances: [{name: T, secret: {name: my/hub, key: k}}]}}",
            "defaults.environmentVariables[T]",
            "name a shared one",
        ),
    ] {
        let refusal = Account::new().try_policy("admin", "Training", "project/p", policy).unwrap_err();
        assert_eq!((refusal.code(), refusal.field.as_str()), (ErrorCode::Invalid, field), "{refusal}");
        assert!(refusal.message.contains(remedy), "{refusal}");
    }
}

#[test]
fn a_field_that_no_workload_has_loads_with_a_warning() {
    let result = Account::new().try_policy("admin", "Training", "account", "rules: {podAffinity: {blocked: true}}");
    assert!(result.unwrap().notes[0].contains("podAffinity"));
}

#[test]
fn the_same_policy_written_another_way_changes_nothing() {
    let mut account = Account::new().with_policy("account", "rules: {compute: {gpuDevicesRequest: {max: 2}}}");
    for same in [
        "compute: {gpuDeviceRequest: {max: '2'}}",
        "\u{feff}rules:\r\n  Compute:\r\n    gpuDevicesRequest: {MAX: 2.0}\r\n",
    ] {
        let result = account.try_policy("admin", "Training", "account", same).unwrap();
        assert_eq!(result.result(), Outcome::Unchanged, "{same}");
    }
}
