//! A policy is checked when it is set.

use allot_bus_schemas::{ErrorCode, Outcome};

use super::Account;

#[test]
fn a_faulty_policy_is_refused_with_its_place_and_a_remedy() {
    for (policy, field, remedy) in [
        (
            "rules: {compute: {cpuCoreLimt: {max: 1}}}",
            "rules.compute.cpuCoreLimt",
            "did you mean \"cpuCoreLimit\"",
        ),
        ("rules: {cpuCoreLimit: {max: 1}}", "rules.cpuCoreLimit", "put it under compute"),
        ("rules: {image: {maximum: 1}}", "rules.image.maximum", "use one of canEdit"),
        ("rules: {image: {max: 1}}", "rules.image.max", "it takes canEdit"),
        ("rules: {backoffLimit: {max: many}}", "rules.backoffLimit.max", "a whole number"),
        ("rules: {backoffLimit: {min: 3, max: 2}}", "rules.backoffLimit", "above its max"),
        ("rules: {backoffLimit: {step: 0}}", "rules.backoffLimit.step", "more than 0"),
        (
            "{defaults: {backoffLimit: 3}, rules: {backoffLimit: {max: 2}}}",
            "defaults.backoffLimit",
            "at most 2",
        ),
        ("defaults: {imagePullPolicy: Sometimes}", "defaults.imagePullPolicy", "IfNotPresent"),
        ("defaults: {master: {image: a}}", "defaults.master", "only a policy for distributed"),
        ("rules: {labels: {canAdd: false}}", "rules.labels.canAdd", "under `instances`"),
        (
            "defaults: {labels: {instances: [{name: a}, {name: a}]}}",
            "defaults.labels[a]",
            "given twice",
        ),
        (
            "rules: {backoffLimit: {defaultFrom: {field: image}}}",
            "rules.backoffLimit.defaultFrom.field",
            "the path of a number",
        ),
        (
            "defaults: {environmentVariables: \
             {instances: [{name: T, secret: {name: my/hub, key: k}}]}}",
            "defaults.environmentVariables[T]",
            "name a shared one",
        ),
    ] {
        let refusal =
            Account::new().try_policy("admin", "Training", "project/p", policy).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::Invalid, "{refusal}");
        assert_eq!(refusal.field.as_str(), field, "{refusal}");
        assert!(refusal.message.contains(remedy), "{refusal}");
    }
}

#[test]
fn a_field_that_no_workload_has_loads_with_a_warning() {
    let result = Account::new().try_policy(
        "admin",
        "Training",
        "account",
        "rules: {podAffinity: {blocked: true}}",
    );
    assert!(result.unwrap().notes[0].contains("podAffinity"));
}

#[test]
fn the_same_policy_written_another_way_changes_nothing() {
    let mut account =
        Account::new().with_policy("account", "rules: {compute: {gpuDevicesRequest: {max: 2}}}");
    for same in [
        "compute: {gpuDeviceRequest: {max: '2'}}",
        "\u{feff}rules:\r\n  Compute:\r\n    gpuDevicesRequest: {MAX: 2.0}\r\n",
    ] {
        let result = account.try_policy("admin", "Training", "account", same).unwrap();
        assert_eq!(result.result(), Outcome::Unchanged, "{same}");
    }
}

#[test]
fn a_policy_that_contradicts_itself_is_refused() {
    let team_label_with = |rules: &str| {
        format!("{{defaults: {{labels: [{{name: team}}]}}, rules: {{labels: {rules}}}}}")
    };
    for (policy, field, problem) in [
        ("rules: {image: {required: true, canEdit: false}}", "rules.image", "give it a default"),
        ("rules: {image: {required: true, blocked: true}}", "rules.image", "give it a default"),
        (
            "{defaults: {image: ''}, rules: {image: {required: true, canEdit: false}}}",
            "rules.image",
            "a default",
        ),
        ("rules: {compute: {required: true, blocked: true}}", "rules.compute", "give it a default"),
        ("rules: {image: {required: true, options: []}}", "rules.image", "no options"),
        ("rules: {backoffLimit: {min: 3, options: [1, 2]}}", "rules.backoffLimit", "every option"),
        (
            "{defaults: {backoffLimit: 4}, rules: {backoffLimit: {min: 1, step: 2}}}",
            "defaults.backoffLimit",
            "of 2",
        ),
        ("{defaults: {image: a}, rules: {image: {options: [b]}}}", "defaults.image", "one of b"),
        (
            "rules: {backoffLimit: {min: 3}, worker: {backoffLimit: {max: 2}}}",
            "rules.backoffLimit",
            "above its max",
        ),
        (
            "{defaults: {master: {image: a}}, rules: {image: {options: [b]}}}",
            "defaults.master.image",
            "one of b",
        ),
        (
            "rules: {image: {required: true}, master: {image: {blocked: true}}}",
            "rules.image",
            "give it a default",
        ),
        (
            &team_label_with("{attributes: {name: {options: [cost]}}}"),
            "defaults.labels[team]",
            "one of cost",
        ),
        (
            &team_label_with(
                "{instances: {locked: [team]}, attributes: {value: {required: true}}}",
            ),
            "defaults.labels[team]",
            "without the required value",
        ),
    ] {
        let refusal =
            Account::new().try_policy("admin", "Distributed", "project/p", policy).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::Invalid, "{refusal}");
        assert_eq!(refusal.field.as_str(), field, "{refusal}");
        assert!(refusal.message.contains(problem), "{refusal}");
    }
}

#[test]
fn a_strict_policy_that_some_workload_can_meet_is_accepted() {
    // Each policy comes with the fields of a workload that meets it.
    for (policy, spec) in [
        (
            "{defaults: {nodeType: a}, \
             rules: {nodeType: {required: true, canEdit: false, blocked: true}}}",
            "",
        ),
        (
            "{defaults: {worker: {nodeType: a}}, \
             rules: {nodeType: {required: true, canEdit: false}}}",
            "",
        ),
        (
            "{defaults: {compute: {cpuCoreLimit: 1}}, \
             rules: {compute: {required: true, canEdit: false}}}",
            "",
        ),
        ("rules: {createHomeDir: {required: true, canEdit: false}}", "createHomeDir: false"),
        ("rules: {backoffLimit: {required: true, min: 2, options: [1, 2]}}", "backoffLimit: 2"),
        ("{defaults: {backoffLimit: 3}, rules: {backoffLimit: {min: 1, step: 2}}}", ""),
        ("rules: {labels: {attributes: {value: {required: true, canEdit: false}}}}", ""),
        (
            "rules: {backoffLimit: {required: true, canEdit: false, \
             defaultFrom: {field: numWorkers}}}",
            "",
        ),
    ] {
        let mut account = Account::new();
        account.try_policy("admin", "Distributed", "project/p", policy).expect(policy);
        account
            .submit(&format!(
                "{{kind: Distributed, name: w, spec: {{image: a, numWorkers: 2, {spec}}}}}"
            ))
            .expect(policy);
    }
}
