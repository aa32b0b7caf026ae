//! Changes that are made at the same time, or from what a reply has shown.

use std::thread;

use serde_json::{Value, json};

use super::{id, start};

#[test]
fn simultaneous_changes_of_one_policy_or_one_project_are_all_kept() {
    let (cluster, api) = start();
    let [project, _] = api.home();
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
        for field in fields {
            let patch = json!({"meta": {"scope": "tenant"}, "policy": {"rules": {field: {"required": true}}}});
            scope.spawn(|| api.send(200, "PATCH /api/v2/policy/trainings", patch));
        }
        let allowing = scope.spawn(|| {
            privileges.map(|privilege| cluster.ask(&format!("project allow default {privilege}")))
        });
        for limit in (1..).take_while(|_| !allowing.is_finished()) {
            api.send(
                200,
                &format!("PUT /org-unit/projects/{project}/resources"),
                json!([{"gpu": {"limit": limit}}]),
            );
        }
    });
    let rules = api.get("/api/v2/policy/trainings?scope=tenant")["policy"]["rules"].take();
    assert_eq!(rules.as_object().unwrap().len(), fields.len(), "{rules}");
    assert_eq!(
        cluster.ask("project describe default")["allow"].as_array().unwrap().len(),
        privileges.len()
    );
}

#[test]
fn a_change_can_name_the_version_that_was_read() {
    let (cluster, api) = start();
    let path = format!("/org-unit/projects/{}", api.home()[0]);
    let put = |version: &Value| format!("PUT {path}?expectedVersion={version}");
    let read = api.get(&path)["version"].take();
    cluster.ask("project update default --gpu-quota 3");
    api.send(409, &put(&read), json!({"resources": []}));
    assert_eq!(api.get(&path)["totalGpuQuota"], 3.0);
    api.send(200, &put(&api.get(&path)["version"]), json!({"resources": []}));
}

#[test]
fn of_simultaneous_creations_of_one_pool_only_one_succeeds() {
    let (_cluster, api) = start();
    let [_, home] = api.home();
    let mut statuses = thread::scope(|scope| {
        let create = |value| json!({"name": "fast", "clusterId": home, "labelKey": "speed", "labelValue": value});
        let requests = ["a", "b", "c", "d"].map(create).map(|body| {
            let api = &api;
            scope.spawn(move || api.try_send("POST /node-pools", &body).0)
        });
        requests.map(|request| request.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 409, 409, 409]);
}

#[test]
fn what_a_reply_shows_can_be_sent_back_without_changing_anything() {
    let (cluster, api) = start();
    cluster.apply(
        "[{kind: Topology, name: fabric, levels: [rack]}, {kind: NodePool, name: default, topology: fabric, minRuntime: 90s},
          {kind: Project, name: default, schedulingRules: {training: {timeLimit: 2d}},
           quota: {default: {gpu: {deserved: 0.0625}, cpu: {deserved: 1.001}, memory: {deserved: 1500Gi, limit: -1}}}}]",
    );
    let pool = id(&api.get("/node-pools")["nodepools"][0]["id"]);
    for (path, fields) in [
        (
            format!("/org-unit/projects/{}", api.home()[0]),
            &["resources", "schedulingRules", "nodeTypes"][..],
        ),
        (
            format!("/node-pools/{pool}"),
            &["schedulingConfiguration", "gpuResourceOptimization", "networkTopologyId"],
        ),
    ] {
        let shown = api.get(&path);
        let body: Value = fields.iter().map(|field| (*field, shown[field].clone())).collect();
        assert_eq!(
            api.send(200, &format!("PUT {path}"), body)["version"],
            shown["version"],
            "{path}"
        );
    }
    let described = cluster.print("project describe default");
    assert!(described.contains("1500Gi") && described.contains("0.0625"), "{described}");
}

#[test]
fn a_limit_below_what_is_held_is_reported() {
    let (cluster, api) = start();
    api.submit("trainings", "w", json!({"image": "t:1", "compute": {"gpuDevicesRequest": 4}}));
    cluster.reach("Running", "w");
    let reply = api.send(
        200,
        &format!("PATCH /org-unit/projects/{}/resources", api.home()[0]),
        json!([{"gpu": {"limit": 2}}]),
    );
    assert!(
        reply[0]["warnings"][0]
            .as_str()
            .unwrap()
            .contains("holds 4 GPUs in pool default, above its limit of 2")
    );
    let notes = cluster.ask("department update default --gpu-limit 1")["notes"].to_string();
    assert!(notes.contains("department default holds 4 GPUs"), "{notes}");
}
