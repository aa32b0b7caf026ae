//! Assets and policies.

use serde_json::{Value, json};

use super::{id, start};
use crate::system::cluster::column;

#[test]
fn assets_have_run_ais_flat_specs_and_serve_workloads() {
    let (cluster, api) = start();
    let [project, _] = api.home();
    let new = |name: &str, spec| json!({"meta": {"name": name, "scope": "project", "projectId": project.parse::<u64>().unwrap()}, "spec": spec});
    let login = api.send(
        201,
        "POST /asset/credentials/password",
        new("login", json!({"user": "u", "password": "007"})),
    );
    let path = format!("/asset/credentials/password/{}", id(&login["meta"]["id"]));
    api.send(
        400,
        &format!("PUT {path}"),
        json!({"meta": {"name": "login"}, "spec": {"password": "p"}}),
    );
    assert_eq!(api.get(&path)["spec"], json!({"keys": ["password", "username"]}));
    api.send(
        400,
        "POST /asset/compute",
        json!({"meta": {"name": "wide", "scope": "tenant", "projectId": project}, "spec": {}}),
    );
    let spec = json!({"repository": "https://git.example/r.git", "path": "/code", "passwordAssetId": login["meta"]["id"]});
    let code = api.send(201, "POST /asset/datasource/git", new("code", spec));
    assert_eq!(code["spec"]["passwordSecret"], "login");
    api.send(404, &format!("GET /asset/datasource/nfs/{}", id(&code["meta"]["id"])), Value::Null);
    let spec = json!({"image": "torch:1", "command": "train --rate=1 'a b'", "runAsNonRoot": true});
    assert_eq!(api.send(201, "POST /asset/environment", new("torch", spec.clone()))["spec"], spec);
    let compute =
        api.send(201, "POST /asset/compute", new("gpus", json!({"gpuDevicesRequest": 1})));
    api.send(409, "POST /asset/compute", new("gpus", json!({})));
    let path = format!("/asset/compute/{}", id(&compute["meta"]["id"]));
    api.send(
        200,
        &format!("PUT {path}"),
        json!({"meta": {"name": "gpus"}, "spec": {"gpuDevicesRequest": 2}}),
    );

    let spec = cluster
        .ask("training submit w --environment torch --compute gpus --datasource code")["spec"]
        .take();
    assert_eq!(
        json!([
            spec["security"]["runAsNonRoot"],
            spec["compute"]["gpuDevicesRequest"],
            spec["storage"]["git"][0]["path"]
        ]),
        json!([true, 2, "/code"])
    );
    let template = api.send(
        201,
        "POST /workload-templates/trainings",
        new("usual", json!({"image": "usual:1"})),
    );
    let body = json!({"name": "t", "projectId": project, "templateId": template["meta"]["id"]});
    assert_eq!(api.send(202, "POST /workloads/trainings", body)["spec"]["image"], "usual:1");

    assert_eq!(
        [
            api.get("/asset/compute/count?scope=project"),
            api.get("/asset/compute/count?scope=tenant")
        ],
        [json!({"count": 1}), json!({"count": 0})]
    );
    api.send(204, &format!("DELETE {path}"), Value::Null);
    assert_eq!(api.get("/asset/compute")["entries"], json!([]));
}

#[test]
fn a_policy_is_checked_set_patched_inherited_and_deleted() {
    let (_cluster, api) = start();
    let [project, _] = api.home();
    let sets = json!({"meta": {"name": "sets", "scope": "tenant"}, "spec": {"bucket": "b", "path": "/sets"}});
    let sets = api.send(201, "POST /asset/datasource/s3", sets)["meta"]["id"].take();
    let body = |policy| json!({"meta": {"name": "usual", "scope": "tenant"}, "policy": policy});
    let first = json!({"defaults": {"image": "usual:1"}, "rules": {"backoffLimit": {"max": 1}}, "imposedAssets": [sets]});
    api.send(200, "PUT /api/v2/policy/trainings?validateOnly=true", body(first.clone()));
    assert_eq!(api.get("/api/v2/policy")["policies"], json!([]));
    assert_eq!(api.send(200, "PUT /api/v2/policy/trainings", body(first.clone()))["policy"], first);
    api.send(
        200,
        "PATCH /api/v2/policy/trainings",
        body(json!({"rules": {"backoffLimit": {"min": 1}}})),
    );

    let inherited = api.get(&format!("/api/v2/policy/trainings?scope=project&projectId={project}"));
    assert_eq!(
        json!([
            inherited["policy"],
            inherited["effective"]["rules"]["backoffLimit"],
            inherited["effective"]["imposedAssets"]
        ]),
        json!([null, {"min": 1, "max": 1}, [sets]])
    );
    let refused = api.send(
        400,
        "POST /workloads/trainings",
        json!({"name": "w", "projectId": project, "spec": {"backoffLimit": 3}}),
    );
    assert_eq!(
        (&refused["details"], column(&refused["violations"], "rule")),
        (&json!("policy"), vec!["max".into()])
    );
    api.send(204, "DELETE /api/v2/policy/trainings?scope=tenant", Value::Null);
    assert_eq!(api.get("/api/v2/policy/count")["count"], 0);
}
