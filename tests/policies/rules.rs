//! What each rule and default of one policy means.

use allot_bus_schemas::Outcome;
use serde_json::json;

use super::{Account, variables, violations};

fn with_project_policy(policy: &str) -> Account {
    Account::new().with_policy("project/p", policy)
}

#[test]
fn each_rule_lets_some_specs_through_and_refuses_others() {
    // Each case has a policy, its rule, specs that keep the rule, and specs that break it.
    let cases: &[(&str, &str, &[&str], &[&str])] = &[
        (
            "{defaults: {workingDir: /work}, rules: {workingDir: {canEdit: false}}}",
            "workingDir canEdit",
            &["", "workingDir: /work"],
            &["workingDir: /other"],
        ),
        (
            "rules: {workingDir: {canEdit: false}}",
            "workingDir canEdit",
            &[""],
            &["workingDir: /other"],
        ),
        ("rules: {nodeType: {required: true}}", "nodeType required", &["nodeType: fast"], &[""]),
        (
            "rules: {createHomeDir: {required: true}}",
            "createHomeDir required",
            &["createHomeDir: false"],
            &[""],
        ),
        ("rules: {args: {blocked: true}}", "args blocked", &[""], &["args: --fast"]),
        (
            "rules: {backoffLimit: {min: 2}}",
            "backoffLimit min",
            &["backoffLimit: 2"],
            &["backoffLimit: 1"],
        ),
        (
            "rules: {compute: {cpuMemoryLimit: {max: 1Gi}}}",
            "compute.cpuMemoryLimit max",
            &["compute: {cpuMemoryLimit: 1024Mi}", "compute: {cpuMemoryLimit: 1G}"],
            &["compute: {cpuMemoryLimit: 1074M}"],
        ),
        (
            "rules: {compute: {cpuCoreRequest: {min: 0.5, step: 0.2}}}",
            "compute.cpuCoreRequest step",
            &["compute: {cpuCoreRequest: 0.7}", "compute: {cpuCoreRequest: 1.1}"],
            &["compute: {cpuCoreRequest: 0.6}"],
        ),
        (
            "rules: {image: {options: [{value: base, displayed: Usual}, {value: 'big:2'}]}}",
            "image options",
            &["", "image: 'big:2'"],
            &["image: big", "image: 'base:2'"],
        ),
        (
            "rules: {security: {capabilities: {options: [IPC_LOCK, CHOWN]}}}",
            "security.capabilities options",
            &["", "security: {capabilities: [CHOWN]}"],
            &["security: {capabilities: [CHOWN, KILL]}"],
        ),
        // A workload that specifies no priority gets the default, which the rule applies to too.
        (
            "rules: {priorityClass: {options: [very-low]}}",
            "priorityClass options",
            &["priorityClass: very-low"],
            &["", "priorityClass: high"],
        ),
        // The same goes for the default CPU request, which is one core for each GPU.
        (
            "rules: {compute: {cpuCoreRequest: {max: 2}}}",
            "compute.cpuCoreRequest max",
            &["compute: {gpuDevicesRequest: 2}"],
            &["compute: {gpuDevicesRequest: 3}"],
        ),
        (
            "rules: {storage: {s3: {attributes: {url: {options: ['https://s3.example']}}}}}",
            "storage.s3[/a].url options",
            &["", "storage: {s3: [{bucket: b, path: /a, url: 'https://s3.example'}]}"],
            &["storage: {s3: [{bucket: b, path: /a, url: 'https://other.example'}]}"],
        ),
        (
            "{defaults: {labels: {instances: [{name: team, value: a}]}}, \
             rules: {labels: {instances: {canAdd: false}}}}",
            "labels[own] canAdd",
            &["labels: [{name: team, value: b}]", "labels: [{name: team, exclude: true}]"],
            &["labels: [{name: own, value: b}]"],
        ),
        (
            "{defaults: {labels: {instances: [{name: team, value: a}]}}, \
             rules: {labels: {instances: {locked: [team]}}}}",
            "labels[team] locked",
            &["labels: [{name: team, value: a}, {name: own, value: b}]"],
            &["labels: [{name: team, value: b}]", "labels: [{name: team, exclude: true}]"],
        ),
    ];
    for (policy, rule, passing, breaking) in cases {
        let account = with_project_policy(policy);
        for spec in *passing {
            assert_eq!(account.submit_training(spec).map(drop), Ok(()), "{policy} with {spec}");
        }
        for spec in *breaking {
            assert_eq!(
                account.rules_broken_by(spec),
                [format!("{rule} project/p")],
                "{policy} with {spec}"
            );
        }
    }
}

#[test]
fn a_refusal_lists_every_broken_rule_but_hides_the_values_of_variables() {
    let account = with_project_policy(
        "rules: {workingDir: {required: true}, environmentVariables: {instances: {canAdd: false}}}",
    )
    .with_policy("department/d", "rules: {compute: {gpuDevicesRequest: {max: 2}}}");
    let spec = "compute: {gpuDevicesRequest: 4}, terminationGracePeriodSeconds: 301, \
         environmentVariables: [{name: A, value: hush}]";
    let refusal = account.submit_training(spec).unwrap_err();
    assert_eq!(
        violations(&refusal),
        [
            "compute.gpuDevicesRequest max department/d",
            "environmentVariables[A] canAdd project/p",
            "terminationGracePeriodSeconds max system",
            "workingDir required project/p",
        ]
    );
    assert!(
        refusal
            .violations
            .iter()
            .any(|violation| violation.value == "4" && violation.message == "give at most 2"),
        "{refusal}"
    );
    assert!(refusal.violations.iter().all(|violation| refusal.message.contains(&violation.field)));
    assert!(!json!(refusal).to_string().contains("hush"));
}

#[test]
fn defaults_fill_in_what_is_not_specified_item_by_item() {
    let account = with_project_policy(
        "defaults:
           createHomeDir: true
           compute: {gpuPortionRequest: 0.5, cpuCoreLimit: 4}
           environmentVariables:
             instances: [{name: A, value: usual}, {name: B, value: usual}, {name: C, value: usual}]
           storage:
             s3:
               attributes: {url: 'https://s3.example'}
               instances: [{name: sets, bucket: sets, path: /sets}]",
    );
    let spec = account
        .submit_training(
            "createHomeDir: false, compute: {gpuMemoryRequest: 10G},
             environmentVariables: [{name: A, value: own}, {name: B, exclude: true}, \
             {name: D, value: own}],
             storage: {s3: [{name: sets, path: /data}, \
             {bucket: b, path: /b, url: 'https://other.example'}]}",
        )
        .unwrap();
    assert_eq!(variables(&spec), ["A=own", "C=usual", "D=own"]);
    assert_eq!(spec["createHomeDir"], json!(false));
    assert_eq!(spec["compute"]["cpuCoreLimit"].as_f64(), Some(4.0));
    assert!(
        spec["compute"]["gpuPortionRequest"].is_null(),
        "a request for GPU memory replaces the default portion"
    );
    assert_eq!(
        spec["storage"]["s3"],
        json!([
            {"name": "sets", "bucket": "sets", "path": "/data", "url": "https://s3.example"},
            {"bucket": "b", "path": "/b", "url": "https://other.example"},
        ])
    );
}

#[test]
fn a_default_can_follow_another_field() {
    let account = with_project_policy(
        "rules: {compute: \
         {cpuCoreRequest: {defaultFrom: {field: compute.cpuCoreLimit, factor: 0.25}}}}",
    );
    let request = |compute: &str| {
        account.submit_training(compute).unwrap()["compute"]["cpuCoreRequest"].as_f64()
    };
    assert_eq!(request("compute: {cpuCoreLimit: 6}"), Some(1.5));
    assert_eq!(request("compute: {cpuCoreLimit: 6, cpuCoreRequest: 5}"), Some(5.0));
}

#[test]
fn the_master_and_the_workers_have_sections_of_their_own() {
    let mut account = Account::new();
    let policy =
        "defaults: {master: {workingDir: /lead}, worker: {compute: {gpuDevicesRequest: 2}}}
rules: {master: {compute: {gpuDevicesRequest: {max: 0}}}, image: {options: [base]}}";
    account.try_policy("admin", "Distributed", "project/p", policy).unwrap();
    let submit_with_master = |master: &str| {
        account.submit(&format!(
            "{{kind: Distributed, name: w, spec: {{image: base, numWorkers: 2}}, \
             masterSpec: {master}}}"
        ))
    };
    let submitted = submit_with_master("{}").unwrap();
    let needs = submitted.needs.unwrap();
    assert_eq!(needs.worker.unwrap().gpu_devices, 2);
    assert_eq!(needs.master.unwrap().gpu_devices, 0);
    assert_eq!(
        [submitted.spec.unwrap().working_dir, submitted.master_spec.unwrap().working_dir],
        ["", "/lead"]
    );
    assert_eq!(
        violations(
            &submit_with_master("{image: other, compute: {gpuDevicesRequest: 1}}").unwrap_err()
        ),
        [
            "masterSpec.compute.gpuDevicesRequest max project/p",
            "masterSpec.image options project/p"
        ]
    );
    assert!(account.submit_training("image: other").is_ok(), "a policy is for one kind");
}

#[test]
fn a_workload_keeps_its_spec_and_can_be_applied_again_when_the_policy_has_changed() {
    let manifest = "{kind: Training, name: w, project: p, spec: {image: base}}";
    let mut account =
        with_project_policy("defaults: {workingDir: /old}").with_manifests(manifest).with_policy(
            "project/p",
            "{defaults: {workingDir: /new}, rules: {image: {options: [other]}}}",
        );
    assert_eq!(account.try_apply("admin", manifest).unwrap()[0].result(), Outcome::Unchanged);
    let recorded = &account.state.workloads.values().next().unwrap().submitted;
    assert_eq!(recorded.spec.as_ref().unwrap().working_dir, "/old");
}
