//! Assets: who can use them, and how they make up a workload.

use allot_bus_schemas::{ErrorCode, Refusal};
use serde_json::{Value, json};

use super::{Account, variables, violations};

const ASSETS: &str = "
- {kind: Template, name: usual, scope: account, \
  spec: {image: old, command: serve, args: --slow, backoffLimit: 2,
   compute: {cpuCoreLimit: 8}, \
   environmentVariables: [{name: A, value: template}, {name: B, value: template}]}}
- {kind: Environment, name: torch, scope: account, spec: {image: 'torch:1'}}
- {kind: Environment, name: torch, scope: department/d, \
  spec: {image: 'torch:2', environmentVariables: [{name: B, value: torch}]}}
- {kind: ComputeResource, name: four, scope: cluster/default, \
  spec: {compute: {gpuDevicesRequest: 4}}}
- {kind: DataSource, name: sets, scope: department/d, \
  spec: {storage: {s3: [{name: sets, bucket: sets, path: /sets}]}}}
- {kind: ConfigMap, name: settings, scope: project/p, data: {level: '3'}}";

fn credential(name: &str, scope: &str) -> Value {
    json!({"setCredential": {"name": name, "scope": scope, "values": {"token": "dg=="}}})
}

fn delete(account: &mut Account, kind: &str, name: &str) -> Result<(), Refusal> {
    account.send("admin", json!({"deleteAsset": {"type": kind, "name": name}})).map(drop)
}

#[test]
fn a_workloads_fields_override_its_assets_which_override_its_template() {
    let account = Account::new()
        .with_manifests(ASSETS)
        .with_policy("account", "defaults: {backoffLimit: 1, workingDir: /w}");
    let manifest =
        "{kind: Training, name: w, template: usual, environment: torch, computeResource: four, \
         dataSources: [sets],
        spec: {command: train, environmentVariables: [{name: C, value: own}]}}";
    let spec = json!(account.submit(manifest).unwrap().spec);
    assert_eq!(
        [&spec["image"], &spec["workingDir"], &spec["storage"]["s3"][0]["path"]],
        ["torch:2", "/w", "/sets"]
    );
    assert_eq!(spec["command"], json!(["train"]));
    assert_eq!(spec["args"], Value::Null);
    assert_eq!([&spec["backoffLimit"], &spec["compute"]["gpuDevicesRequest"]], [2, 4]);
    assert_eq!(spec["compute"]["cpuCoreLimit"].as_f64(), Some(8.0));
    assert_eq!(variables(&spec), ["A=template", "B=torch", "C=own"]);
}

#[test]
fn an_asset_is_shared_down_from_its_scope_and_no_further() {
    let account = Account::new().with_manifests(ASSETS);
    let submit_in_q = |assets: &str| {
        account.submit(&format!(
            "{{kind: Training, name: w, project: q, environment: torch, {assets}}}"
        ))
    };
    assert_eq!(submit_in_q("").unwrap().spec.unwrap().image, "torch:1");
    let variable =
        "spec: {environmentVariables: [{name: L, configMap: {name: settings, key: level}}]}";
    for reference in ["dataSources: [sets]", variable] {
        assert_eq!(submit_in_q(reference).unwrap_err().code(), ErrorCode::NotFound, "{reference}");
    }
}

#[test]
fn policies_apply_to_the_fields_that_come_from_assets() {
    let policy = "rules: {image: {options: [base]}, compute: {gpuDevicesRequest: {max: 2}}, \
         storage: {s3: {instances: {canAdd: false}}}}";
    let account = Account::new().with_manifests(ASSETS).with_policy("project/p", policy);
    let refusal = account.submit(
        "{kind: Training, name: w, template: usual, computeResource: four, dataSources: [sets]}",
    );
    assert_eq!(
        violations(&refusal.unwrap_err()),
        [
            "compute.gpuDevicesRequest max project/p",
            "image options project/p",
            "storage.s3[sets] canAdd project/p"
        ]
    );
}

#[test]
fn an_imposed_data_source_can_be_neither_changed_nor_excluded_nor_deleted() {
    let mut account =
        Account::new().with_manifests(ASSETS).with_policy("department/d", "imposedAssets: [sets]");
    for fields in [
        "",
        "storage: {s3: [{name: sets, exclude: true}]}",
        "storage: {s3: [{name: sets, bucket: b, path: /b, url: 'http://b'}]}",
    ] {
        let imposed = json!([{"name": "sets", "bucket": "sets", "path": "/sets"}]);
        assert_eq!(account.submit_training(fields).unwrap()["storage"]["s3"], imposed, "{fields}");
    }
    assert_eq!(
        delete(&mut account, "data-source", "sets").unwrap_err().code(),
        ErrorCode::Conflict
    );

    // The project `q` is outside the data source's scope.
    let out_of_reach =
        account.try_policy("admin", "Training", "project/q", "imposedAssets: [sets]");
    assert_eq!(out_of_reach.unwrap_err().code(), ErrorCode::NotFound);
}

#[test]
fn a_personal_credential_serves_only_its_owner_and_one_in_use_cannot_be_deleted() {
    let mut account = Account::new();
    for user in ["a", "b"] {
        account.add_user(user, "ai-practitioner", "project/p");
    }
    account.send("a", credential("my/hub", "")).unwrap();
    account.set_up(credential("hub", "department/d"));
    let workload_using = |name: &str, key: &str| {
        let variable = format!("{{name: T, secret: {{name: {name}, key: {key}}}}}");
        format!(
            "{{kind: Training, name: w, project: p, \
             spec: {{command: x, environmentVariables: [{variable}]}}}}"
        )
    };

    for (sender, name, key, works) in [
        ("a", "my/hub", "token", true),
        ("b", "my/hub", "token", false),
        ("admin", "my/hub", "token", false),
        ("b", "hub", "token", true),
        ("b", "hub", "other", false),
    ] {
        let outcome = account
            .submit_as(sender, &workload_using(name, key))
            .map(drop)
            .map_err(|refusal| refusal.code());
        let expected = if works { Ok(()) } else { Err(ErrorCode::NotFound) };
        assert_eq!(outcome, expected, "{sender} {name} {key}");
    }

    let mut account = account.with_manifests(&workload_using("hub", "token"));
    let refusal = delete(&mut account, "credential", "hub").unwrap_err();
    assert!(refusal.message.contains("unfinished workloads use it (p/w)"));
}

#[test]
fn an_asset_holds_only_what_belongs_in_it() {
    for (manifest, field) in [
        (
            "{kind: Environment, name: a, scope: account, spec: {compute: {cpuCoreLimit: 1}}}",
            "spec.compute",
        ),
        ("{kind: ComputeResource, name: a, scope: account, spec: {image: a}}", "spec.image"),
        ("{kind: Template, name: a, scope: account, data: {a: b}}", "data"),
        ("{kind: ConfigMap, name: a, scope: account, data: {../a: b}}", "data"),
        ("{kind: Volume, name: a, scope: project/p}", "storageClass"),
    ] {
        assert_eq!(Account::new().try_apply("admin", manifest).unwrap_err().field, field);
    }
}

#[test]
fn text_that_git_rclone_or_mount_could_take_for_an_option_or_a_command_is_refused() {
    let git = |repository: &str, revision: &str| {
        json!({
            "git": [{"repository": repository, "revision": revision, "path": "/a"}],
        })
    };
    let s3 =
        |bucket: &str, url: &str| json!({"s3": [{"bucket": bucket, "url": url, "path": "/a"}]});
    let nfs = |server: &str, path: &str| {
        json!({
            "nfs": [{"server": server, "path": path, "mountPath": "/a"}],
        })
    };
    for storage in [
        git("--upload-pack=id", ""),
        git("ext::sh -c id", ""),
        git("file:///etc", ""),
        git("/var/lib/repository", ""),
        git("ssh://-oProxyCommand=id/a", ""),
        git("https://me:token@git.example/a", ""),
        git("https://git.example/a", "--force"),
        git("https://git.example/a", "a:refs/b"),
        s3("--config=/a", ""),
        s3("b/../c", ""),
        s3("b,env_auth=true", ""),
        s3("b", "file:///etc"),
        nfs("-o", "/a"),
        nfs("filer,suid", "/a"),
        nfs("filer", "a"),
        json!({"emptyDirVolume": [{"path": "/.allot/start"}]}),
    ] {
        let refusal = Account::new().submit_training(&format!("storage: {storage}")).unwrap_err();
        assert_eq!(refusal.code(), ErrorCode::Invalid, "{storage}: {refusal}");
        // A refusal must not repeat a password that was in a URL.
        assert!(!refusal.message.contains("me:token"), "{storage}: {refusal}");
    }
}
