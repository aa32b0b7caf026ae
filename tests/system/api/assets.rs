//! Assets, templates and policies through the REST API.

use serde_json::{Value, json};

use super::{as_text, start};
use crate::system::cluster::column;

#[test]
fn assets_have_run_ais_flat_specs_and_can_be_used_by_workloads() {
    let (cluster, api) = start();
    let project_id = api.default_project().project_id;
    let asset = |name: &str, spec: Value| {
        let numeric_id: u64 = project_id.parse().unwrap();
        json!({"meta": {"name": name, "scope": "project", "projectId": numeric_id}, "spec": spec})
    };

    // A credential cannot be replaced in part, and a reply shows its keys but not its values.
    let body = asset("login", json!({"user": "u", "password": "007"}));
    let credential = api.send(201, "POST /asset/credentials/password", body);
    let credential_id = &credential["meta"]["id"];
    let credential_path = format!("/asset/credentials/password/{}", as_text(credential_id));
    let without_user = json!({"meta": {"name": "login"}, "spec": {"password": "p"}});
    api.send(400, &format!("PUT {credential_path}"), without_user);
    assert_eq!(api.get(&credential_path)["spec"], json!({"keys": ["password", "username"]}));

    // An asset for the whole tenant cannot name a project.
    let body =
        json!({"meta": {"name": "wide", "scope": "tenant", "projectId": project_id}, "spec": {}});
    api.send(400, "POST /asset/compute", body);

    // A data source refers to a credential by its id, and is found only under its own type.
    let spec = json!({
        "repository": "https://git.example/r.git",
        "path": "/code",
        "passwordAssetId": credential_id,
    });
    let repository = api.send(201, "POST /asset/datasource/git", asset("code", spec));
    assert_eq!(repository["spec"]["passwordSecret"], "login");
    let repository_id = as_text(&repository["meta"]["id"]);
    api.send(404, &format!("GET /asset/datasource/nfs/{repository_id}"), Value::Null);

    // An environment's spec comes back as it was sent.
    let spec = json!({"image": "torch:1", "command": "train --rate=1 'a b'", "runAsNonRoot": true});
    let environment = api.send(201, "POST /asset/environment", asset("torch", spec.clone()));
    assert_eq!(environment["spec"], spec);

    // `POST` does not replace an asset, but `PUT` does.
    let compute =
        api.send(201, "POST /asset/compute", asset("gpus", json!({"gpuDevicesRequest": 1})));
    api.send(409, "POST /asset/compute", asset("gpus", json!({})));
    let compute_path = format!("/asset/compute/{}", as_text(&compute["meta"]["id"]));
    let replacement = json!({"meta": {"name": "gpus"}, "spec": {"gpuDevicesRequest": 2}});
    api.send(200, &format!("PUT {compute_path}"), replacement);

    // The assets' flat fields reach the right places in a workload's nested spec.
    let workload =
        cluster.ask("training submit w --environment torch --compute gpus --datasource code");
    assert_eq!(workload["spec"]["security"]["runAsNonRoot"], true);
    assert_eq!(workload["spec"]["compute"]["gpuDevicesRequest"], 2);
    assert_eq!(workload["spec"]["storage"]["git"][0]["path"], "/code");

    // A submission refers to a template by its id.
    let body = asset("usual", json!({"image": "usual:1"}));
    let template = api.send(201, "POST /workload-templates/trainings", body);
    let body = json!({"name": "t", "projectId": project_id, "templateId": template["meta"]["id"]});
    assert_eq!(api.send(202, "POST /workloads/trainings", body)["spec"]["image"], "usual:1");

    assert_eq!(api.get("/asset/compute/count?scope=project"), json!({"count": 1}));
    assert_eq!(api.get("/asset/compute/count?scope=tenant"), json!({"count": 0}));
    api.send(204, &format!("DELETE {compute_path}"), Value::Null);
    assert_eq!(api.get("/asset/compute")["entries"], json!([]));
}

#[test]
fn a_policy_is_validated_set_patched_inherited_and_deleted() {
    let (_cluster, api) = start();
    let project_id = api.default_project().project_id;
    let bucket = json!({
        "meta": {"name": "sets", "scope": "tenant"},
        "spec": {"bucket": "b", "path": "/sets"},
    });
    let bucket_id = api.send(201, "POST /asset/datasource/s3", bucket)["meta"]["id"].take();
    let body_with =
        |policy: &Value| json!({"meta": {"name": "usual", "scope": "tenant"}, "policy": policy});
    let policy = json!({
        "defaults": {"image": "usual:1"},
        "rules": {"backoffLimit": {"max": 1}},
        "imposedAssets": [bucket_id],
    });

    // Validating a policy does not save it.
    api.send(200, "PUT /api/v2/policy/trainings?validateOnly=true", body_with(&policy));
    assert_eq!(api.get("/api/v2/policy")["policies"], json!([]));

    let saved = api.send(200, "PUT /api/v2/policy/trainings", body_with(&policy));
    assert_eq!(saved["policy"], policy);
    let patch = json!({"rules": {"backoffLimit": {"min": 1}}});
    api.send(200, "PATCH /api/v2/policy/trainings", body_with(&patch));

    // The project has no policy of its own, and inherits the tenant's with the patch merged in.
    let inherited =
        api.get(&format!("/api/v2/policy/trainings?scope=project&projectId={project_id}"));
    assert_eq!(inherited["policy"], Value::Null);
    assert_eq!(inherited["effective"]["rules"]["backoffLimit"], json!({"min": 1, "max": 1}));
    assert_eq!(inherited["effective"]["imposedAssets"], json!([bucket_id]));

    let above_max = json!({"name": "w", "projectId": project_id, "spec": {"backoffLimit": 3}});
    let refusal = api.send(400, "POST /workloads/trainings", above_max);
    assert_eq!(refusal["details"], "policy");
    assert_eq!(column(&refusal["violations"], "rule"), ["max"]);

    api.send(204, "DELETE /api/v2/policy/trainings?scope=tenant", Value::Null);
    assert_eq!(api.get("/api/v2/policy/count")["count"], 0);
}
