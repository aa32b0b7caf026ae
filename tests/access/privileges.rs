//! What a workload may ask of its node, and who can allow a project more.

use allot_bus_schemas::{ErrorCode, Refusal};
use serde_json::{Value, json};

use super::Account;

/// Submits a spec to the project `p` in a copy of the account, with an image unless it names one.
fn submit(account: &Account, sender: &str, spec: &Value) -> Result<(), Refusal> {
    let mut spec = spec.clone();
    spec.as_object_mut().unwrap().entry("image").or_insert("example.com/image:1".into());
    let action = json!({"submitWorkload": {"name": "w", "project": "p", "spec": spec}});
    account.clone().send(sender, action)?;
    Ok(())
}

/// Returns a spec that mounts a host path read-only, with these security settings.
fn with_host_path(security: Value) -> Value {
    json!({"security": security, "storage": {"hostPath": [{"path": "/data/x", "mountPath": "/x"}]}})
}

#[test]
fn each_kind_of_access_to_the_node_needs_its_own_privilege() {
    let mut account = Account::new();
    account.add_user("u", "ai-practitioner", "project/p");
    account.set_up(json!([
        {"updateUser": {"name": "u", "uid": 1000, "gid": 1000, "supplementalGroups": [2000]}},
        {"allowInProject": {"name": "p", "add": ["host-path-read:/data"]}},
    ]));

    // These need no further privilege.
    for harmless in [
        json!({"security": {
            "runAsUid": 0,
            "capabilities": ["SETUID", "IPC_LOCK"],
            "allowPrivilegeEscalation": true,
        }}),
        json!({"ports": [{"container": 22, "external": 30022}]}),
        with_host_path(json!({"runAsUid": 1000, "runAsGid": 2000, "capabilities": ["IPC_LOCK"]})),
    ] {
        assert_eq!(submit(&account, "u", &harmless), Ok(()));
    }

    // Each of these is refused until the project has the privilege that the refusal names.
    for (privilege, spec) in [
        ("host-network", json!({"security": {"hostNetwork": true}})),
        ("host-network", json!({"ports": [{"container": 22, "external": 22}]})),
        ("host-ipc", json!({"security": {"hostIpc": true}})),
        ("unconfined", json!({"security": {"seccompProfileType": "Unconfined"}})),
        ("capability:SYS_ADMIN", json!({"security": {"capabilities": ["cap_sys_admin"]}})),
        (
            "host-path-read:/database",
            json!({"storage": {"hostPath": [{"path": "/database", "mountPath": "/x"}]}}),
        ),
        (
            "host-path:/data",
            json!({
                "storage": {"hostPath": [{"path": "/data", "mountPath": "/x", "readOnly": false}]},
            }),
        ),
        ("capability:DAC_OVERRIDE", with_host_path(json!({"capabilities": ["DAC_OVERRIDE"]}))),
        ("any-user", with_host_path(json!({"runAsUid": 1001}))),
        ("any-user", with_host_path(json!({"runAsUid": 1000, "runAsGid": 0}))),
        ("any-user", with_host_path(json!({"supplementalGroups": "2000,2001"}))),
        ("any-user", with_host_path(json!({"uidGidSource": "fromTheImage"}))),
        ("any-user", with_host_path(json!({"allowPrivilegeEscalation": true}))),
    ] {
        let refusal = submit(&account, "u", &spec).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::Policy, "{spec}: {refusal}");
        assert!(refusal.message.contains(&format!("needs {privilege},")), "{spec}: {refusal}");
        let mut allowing = account.clone();
        allowing.set_up(json!({"allowInProject": {"name": "p", "add": [privilege]}}));
        assert_eq!(submit(&allowing, "u", &spec), Ok(()), "{spec}");
    }

    // Privileged mode is refused by the system's policy, and the privilege lifts that too.
    let privileged = json!({"security": {"privileged": true}});
    assert_eq!(submit(&account, "u", &privileged).unwrap_err().violations[0].source, "system");
    account.set_up(json!({"allowInProject": {"name": "p", "add": ["privileged"]}}));
    assert_eq!(submit(&account, "u", &privileged), Ok(()));
}

#[test]
fn a_projects_own_administrators_can_keep_or_drop_a_privilege_but_not_add_one() {
    let mut account = Account::new();
    account.add_user("lead", "system-administrator", "department/d");
    let project_allowing =
        |allow: Value| json!({"applyProject": {"name": "p", "department": "d", "allow": allow}});
    account.set_up(project_allowing(json!(["host-path:/data"])));
    for (allow, is_accepted) in [
        ("host-path:/data/", true),
        ("host-path-read:/data/a", true),
        ("host-path:/", false),
        ("privileged", false),
    ] {
        let outcome = account.clone().send("lead", project_allowing(json!([allow])));
        assert_eq!(outcome.is_ok(), is_accepted, "{allow}");
    }
}

#[test]
fn text_that_a_container_engine_could_take_for_an_option_or_a_path_is_refused() {
    let account = Account::new();
    let mount = |path: &str, mount_path: &str| {
        json!({
            "storage": {"hostPath": [{"path": path, "mountPath": mount_path}]},
        })
    };
    let networks = |value: &str| {
        json!({
            "annotations": [{"name": "k8s.v1.cni.cncf.io/networks", "value": value}],
        })
    };

    let bad_images = [
        "--privileged",
        "oci:/etc",
        "docker-archive:/root/a.tar",
        "dir:../a",
        "a b",
        "docker://a",
        "Upper",
    ];
    let mut refused = bad_images.map(|image| json!({"image": image})).to_vec();
    refused.extend([
        mount("/data/../etc", "/x"),
        mount("/data", "/x,source=/"),
        mount("/data", "/x:rw"),
        networks("a@eth0"),
        networks("a;b"),
        networks(r#"[{"name": "a", "mac": "02:00:00:00:00:01"}]"#),
        json!({"security": {"capabilities": ["ALL"]}}),
        json!({"security": {"supplementalGroups": "keep-groups"}}),
        json!({"probes": {"readiness": {"handler": {"httpGet": {"port": 80, "path": "/a b"}}}}}),
        json!({"image": "", "command": "true", "security": {"readOnlyRootFilesystem": true}}),
    ]);
    for spec in refused {
        assert_eq!(
            submit(&account, "admin", &spec).map_err(|refusal| refusal.code()),
            Err(ErrorCode::Invalid),
            "{spec}"
        );
    }

    let good_images =
        ["ubuntu", "nvcr.io/nvidia/pytorch:25.01-py3", "Registry.example:5000/a/b_c@sha256:00ff"];
    let mut accepted = good_images.map(|image| json!({"image": image})).to_vec();
    accepted.extend([
        networks("ns/a, b@rail1"),
        networks(r#"[{"name": "a", "namespace": "ns", "interface": "rail0"}]"#),
    ]);
    for spec in accepted {
        assert_eq!(submit(&account, "admin", &spec), Ok(()), "{spec}");
    }
}
