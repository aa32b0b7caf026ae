//! What the policies of several scopes add up to.

use allot_bus_schemas::{ErrorCode, WorkloadKind};
use allot_domain::{policies::effective_view, secrets::Unsealed};

use super::{Account, brief, variables};

#[test]
fn the_nearest_scope_wins_for_defaults_and_ordinary_rules() {
    let account = Account::new()
        .with_policy(
            "account",
            "defaults: {workingDir: /account, nodeType: any, environmentVariables: {instances: [{name: A, value: wide}, {name: B, value: wide}]}}
rules: {backoffLimit: {min: 1, max: 2}}",
        )
        .with_policy("cluster/default", "defaults: {workingDir: /cluster, backoffLimit: 1}")
        .with_policy(
            "project/p",
            "defaults: {environmentVariables: {instances: [{name: B, value: near}]}}
rules: {backoffLimit: {max: 9}}",
        )
        .with_policy("department/e", "defaults: {workingDir: /elsewhere}");
    let spec = account.train("backoffLimit: 9").unwrap();
    assert_eq!([&spec["workingDir"], &spec["nodeType"]], ["/cluster", "any"]);
    assert_eq!(variables(&spec), ["A=wide", "B=near"]);
    assert_eq!(account.broken_by("backoffLimit: 0"), ["backoffLimit min account"]);
}

#[test]
fn the_widest_scope_wins_for_security_and_compute_and_the_loser_is_told() {
    let mut account = Account::new().with_policy(
        "department/d",
        "defaults: {security: {runAsNonRoot: true}}
rules: {compute: {gpuDevicesRequest: {max: 2}}, security: {runAsNonRoot: {canEdit: false}}}",
    );
    let looser = "defaults: {security: {runAsNonRoot: false}}
rules: {compute: {gpuDevicesRequest: {max: 8, min: 1}}, security: {runAsNonRoot: {canEdit: true}}}";
    assert_eq!(
        account.try_policy("admin", "Training", "project/p", looser).unwrap().notes.len(),
        3
    );
    assert_eq!(
        account.train("compute: {gpuDevicesRequest: 2}").unwrap()["security"]["runAsNonRoot"],
        true
    );
    assert_eq!(
        account.broken_by("compute: {gpuDevicesRequest: 4}, security: {runAsNonRoot: false}"),
        [
            "compute.gpuDevicesRequest max department/d",
            "security.runAsNonRoot canEdit department/d"
        ]
    );

    let project = account
        .0
        .place_or_account(account.0.projects.values().find(|own| own.name == "p").unwrap().id);
    let view = effective_view(&account.0, &Unsealed, project, WorkloadKind::Training).unwrap();
    let mut lines: Vec<_> = view
        .settings
        .iter()
        .map(|setting| {
            format!(
                "{} {} {} {}",
                setting.field,
                setting.rule,
                setting.value,
                brief(&setting.source)
            )
        })
        .collect();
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
fn any_scope_can_override_the_systems_rules_but_only_a_clusters_administrator_can_allow_privileged_mode()
 {
    let mut account = Account::new();
    account.add_user("lead", "system-administrator", "department/d");
    let bold = "security: {privileged: true}, terminationGracePeriodSeconds: 600";
    assert_eq!(
        account.broken_by(bold),
        ["security.privileged canEdit system", "terminationGracePeriodSeconds max system"]
    );

    for policy in [
        "rules: {security: {privileged: {canEdit: true}}}",
        "defaults: {security: {privileged: true}}",
    ] {
        let refusal = account.try_policy("lead", "Training", "project/p", policy).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::Forbidden, "{policy}");
    }
    let (grace, privileged) =
        ("terminationGracePeriodSeconds: {max: 900}", "security: {privileged: {canEdit: true}}");
    account.try_policy("lead", "Training", "project/p", &format!("rules: {{{grace}}}")).unwrap();
    assert_eq!(account.broken_by(bold), ["security.privileged canEdit system"]);
    let mut account = account.with_policy("project/p", &format!("rules: {{{privileged}}}"));
    account
        .try_policy("lead", "Training", "project/p", &format!("rules: {{{privileged}, {grace}}}"))
        .unwrap();
    assert_eq!(account.broken_by(bold), [""; 0]);
}
