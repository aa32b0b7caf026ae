//! How the policies of several scopes are merged into the one that applies to a workload.

use allot_bus_schemas::ErrorCode;

use super::{Account, variables, without_cluster};

#[test]
fn the_nearest_scope_wins_for_defaults_and_ordinary_rules() {
    let account = Account::new()
        .with_policy(
            "account",
            "defaults: {workingDir: /account, nodeType: any, \
             environmentVariables: {instances: [{name: A, value: wide}, {name: B, value: wide}]}}
rules: {backoffLimit: {min: 1, max: 2}}",
        )
        .with_policy("cluster/default", "defaults: {workingDir: /cluster, backoffLimit: 1}")
        .with_policy(
            "project/p",
            "defaults: {environmentVariables: {instances: [{name: B, value: near}]}}
rules: {backoffLimit: {max: 9}}",
        )
        .with_policy("department/e", "defaults: {workingDir: /elsewhere}");
    let spec = account.submit_training("backoffLimit: 9").unwrap();
    assert_eq!([&spec["workingDir"], &spec["nodeType"]], ["/cluster", "any"]);
    assert_eq!(variables(&spec), ["A=wide", "B=near"]);
    assert_eq!(account.rules_broken_by("backoffLimit: 0"), ["backoffLimit min account"]);
}

#[test]
fn the_widest_scope_wins_for_security_and_compute_and_the_narrower_one_is_warned() {
    let mut account = Account::new().with_policy(
        "department/d",
        "defaults: {security: {runAsNonRoot: true}}
rules: {compute: {gpuDevicesRequest: {max: 2}}, security: {runAsNonRoot: {canEdit: false}}}",
    );
    let looser = "defaults: {security: {runAsNonRoot: false}}
rules: {compute: {gpuDevicesRequest: {max: 8, min: 1}}, security: {runAsNonRoot: {canEdit: true}}}";
    // There is a note for each of the project's settings that the department overrides.
    let result = account.try_policy("admin", "Training", "project/p", looser).unwrap();
    assert_eq!(result.notes.len(), 3);
    let spec = account.submit_training("compute: {gpuDevicesRequest: 2}").unwrap();
    assert_eq!(spec["security"]["runAsNonRoot"], true);
    assert_eq!(
        account.rules_broken_by("compute: {gpuDevicesRequest: 4}, security: {runAsNonRoot: false}"),
        [
            "compute.gpuDevicesRequest max department/d",
            "security.runAsNonRoot canEdit department/d"
        ]
    );

    let mut lines = Vec::new();
    for setting in account.effective_policy().settings {
        let source = without_cluster(&setting.source);
        lines.push(format!("{} {} {} {source}", setting.field, setting.rule, setting.value));
    }
    lines.sort();
    assert_eq!(
        lines,
        [
            "compute.gpuDevicesRequest max 2 department/d",
            "compute.gpuDevicesRequest min 1 project/p",
            "security.privileged canEdit false system",
            "security.runAsNonRoot canEdit false department/d",
            "security.runAsNonRoot default true department/d",
            "terminationGracePeriodSeconds default 30 system",
            "terminationGracePeriodSeconds max 300 system",
        ]
    );
}

#[test]
fn any_scope_overrides_system_rules_but_privileged_mode_takes_a_cluster_administrator() {
    let mut account = Account::new();
    account.add_user("lead", "system-administrator", "department/d");
    let fields = "security: {privileged: true}, terminationGracePeriodSeconds: 600";
    assert_eq!(
        account.rules_broken_by(fields),
        ["security.privileged canEdit system", "terminationGracePeriodSeconds max system"]
    );

    // A department's administrator cannot allow privileged mode, by a rule or by a default.
    for policy in [
        "rules: {security: {privileged: {canEdit: true}}}",
        "defaults: {security: {privileged: true}}",
    ] {
        let refusal = account.try_policy("lead", "Training", "project/p", policy).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::Forbidden, "{policy}");
    }

    // They can override the system's other rule.
    let grace = "terminationGracePeriodSeconds: {max: 900}";
    account.try_policy("lead", "Training", "project/p", &format!("rules: {{{grace}}}")).unwrap();
    assert_eq!(account.rules_broken_by(fields), ["security.privileged canEdit system"]);

    // Once `admin` has allowed privileged mode, `lead` can keep that rule when editing the policy.
    let privileged = "security: {privileged: {canEdit: true}}";
    let mut account = account.with_policy("project/p", &format!("rules: {{{privileged}}}"));
    account
        .try_policy("lead", "Training", "project/p", &format!("rules: {{{privileged}, {grace}}}"))
        .unwrap();
    assert_eq!(account.rules_broken_by(fields), [""; 0]);
}
