//! Changes through the REST API that are simultaneous, or that are based on an earlier reply.

use std::thread;

use serde_json::{Value, json};

use super::{as_text, start};

#[test]
fn simultaneous_changes_of_one_policy_or_one_project_are_all_kept() {
    let (cluster, api) = start();
    let project_id = api.default_project().project_id;
    let fields = [
        "image",
        "workingDir",
        "nodeType",
        "category",
        "command",
        "args",
        "nodePools",
        "backoffLimit",
    ];
    let privileges = ["host-network", "host-ipc", "any-user", "unconfined"];
    thread::scope(|scope| {
        // Each of these threads adds a rule for a different field to the same policy.
        for field in fields {
            let patch = json!({
                "meta": {"scope": "tenant"},
                "policy": {"rules": {field: {"required": true}}},
            });
            scope.spawn(|| api.send(200, "PATCH /api/v2/policy/trainings", patch));
        }

        // The command line gives the project privileges while the API keeps changing its limit.
        let granting = scope.spawn(|| {
            for privilege in privileges {
                cluster.ask(&format!("project allow default {privilege}"));
            }
        });
        let mut limit = 1;
        while !granting.is_finished() {
            let resources = json!([{"gpu": {"limit": limit}}]);
            api.send(200, &format!("PUT /org-unit/projects/{project_id}/resources"), resources);
            limit += 1;
        }
    });

    let rules = api.get("/api/v2/policy/trainings?scope=tenant")["policy"]["rules"].take();
    assert_eq!(rules.as_object().unwrap().len(), fields.len(), "{rules}");
    let project = cluster.ask("project describe default");
    assert_eq!(project["allow"].as_array().unwrap().len(), privileges.len());
}

#[test]
fn a_change_that_expects_an_outdated_version_is_refused() {
    let (cluster, api) = start();
    let path = format!("/org-unit/projects/{}", api.default_project().project_id);
    let put_expecting = |version: &Value| format!("PUT {path}?expectedVersion={version}");

    let outdated_version = api.get(&path)["version"].take();
    cluster.ask("project update default --gpu-quota 3");
    api.send(409, &put_expecting(&outdated_version), json!({"resources": []}));
    assert_eq!(api.get(&path)["totalGpuQuota"], 3.0);

    let current_version = api.get(&path)["version"].take();
    api.send(200, &put_expecting(&current_version), json!({"resources": []}));
}

#[test]
fn only_one_of_several_simultaneous_creations_of_a_pool_succeeds() {
    let (_cluster, api) = start();
    let cluster_id = api.default_project().cluster_id;
    let bodies = ["a", "b", "c", "d"].map(|value| {
        json!({"name": "fast", "clusterId": cluster_id, "labelKey": "speed", "labelValue": value})
    });
    let mut statuses = thread::scope(|scope| {
        let api = &api;
        let requests =
            bodies.map(|body| scope.spawn(move || api.try_send("POST /node-pools", &body).0));
        requests.map(|request| request.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 409, 409, 409]);
}

#[test]
fn sending_back_the_fields_of_a_reply_changes_nothing() {
    let (cluster, api) = start();
    // A conversion to Run:ai's units and back could round these values.
    cluster.apply(
        "[{kind: Topology, name: fabric, levels: [rack]}, \
          {kind: NodePool, name: default, topology: fabric, minRuntime: 90s},
          {kind: Project, name: default, schedulingRules: {training: {timeLimit: 2d}},
           quota: {default: {gpu: {deserved: 0.0625}, cpu: {deserved: 1.001}, \
                             memory: {deserved: 1500Gi, limit: -1}}}}]",
    );
    let pool_id = as_text(&api.get("/node-pools")["nodepools"][0]["id"]);
    let project_id = api.default_project().project_id;

    for (path, fields) in [
        (format!("/org-unit/projects/{project_id}"), ["resources", "schedulingRules", "nodeTypes"]),
        (
            format!("/node-pools/{pool_id}"),
            ["schedulingConfiguration", "gpuResourceOptimization", "networkTopologyId"],
        ),
    ] {
        let before = api.get(&path);
        let body: Value = fields.iter().map(|field| (*field, before[field].clone())).collect();
        let after = api.send(200, &format!("PUT {path}"), body);
        assert_eq!(after["version"], before["version"], "{path}");
    }
    let described = cluster.print("project describe default");
    assert!(described.contains("1500Gi") && described.contains("0.0625"), "{described}");
}

#[test]
fn a_limit_below_the_gpus_that_are_held_gives_a_warning() {
    let (cluster, api) = start();
    api.submit("trainings", "w", json!({"image": "t:1", "compute": {"gpuDevicesRequest": 4}}));
    cluster.wait_for_phase("Running", "w");

    let project_id = api.default_project().project_id;
    let patch = json!([{"gpu": {"limit": 2}}]);
    let reply = api.send(200, &format!("PATCH /org-unit/projects/{project_id}/resources"), patch);
    let warning = reply[0]["warnings"][0].as_str().unwrap();
    assert!(warning.contains("holds 4 GPUs in pool default, above its limit of 2"));

    let notes = cluster.ask("department update default --gpu-limit 1")["notes"].to_string();
    assert!(notes.contains("department default holds 4 GPUs"), "{notes}");
}
