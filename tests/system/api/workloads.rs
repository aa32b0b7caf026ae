//! Workloads of each kind.

use serde_json::{Value, json};

use super::{id, start};
use crate::system::cluster::{column, wait_until};

#[test]
fn a_training_is_submitted_seen_suspended_resumed_and_deleted_and_is_still_there_in_the_past() {
    let (cluster, api) = start();
    let spec = json!({"image": "demo:1", "command": "python 'a b.py'", "compute": {"gpuDevicesRequest": 2}});
    let own = api.submit("trainings", "fit", spec);
    cluster.reach("Running", "fit");
    let (seen, then) =
        (api.get(&format!("/workloads/{own}")), cluster.ask("status")["position"].take());
    let facts = [
        "type",
        "phase",
        "projectName",
        "departmentName",
        "allocatedGPU",
        "runningPods",
        "images",
        "command",
    ]
    .map(|field| &seen[field]);
    assert_eq!(
        json!(facts),
        json!(["Training", "Running", "default", "default", 2.0, 1, ["demo:1"], "python 'a b.py'"])
    );
    assert_eq!(column(&api.get(&format!("/workloads/{own}/pods"))["pods"], "nodeName"), ["node-1"]);
    api.send(404, &format!("POST /workloads/workspaces/{own}/suspend"), Value::Null);

    for (verb, phase) in [("suspend", "Stopped"), ("resume", "Running")] {
        api.send(202, &format!("POST /workloads/trainings/{own}/{verb}"), Value::Null);
        wait_until(phase, || {
            api.get(&format!("/workloads/trainings/{own}"))["actualPhase"] == phase
        });
    }
    let events = column(&api.get(&format!("/workloads/{own}/events"))["events"], "reason");
    assert_eq!(events[..2], ["workload-submitted", "workload-placed"]);
    assert_eq!(api.get(&format!("/workloads/{own}/history/count"))["count"], events.len());

    api.send(202, &format!("DELETE /workloads/trainings/{own}"), Value::Null);
    wait_until("its deletion", || {
        api.try_send(&format!("GET /workloads/{own}"), &Value::Null).0 == 404
    });
    let again = api.submit("trainings", "fit", json!({"image": "demo:2"}));
    assert_eq!(api.get(&format!("/workloads/{own}?at={then}"))["phase"], "Running");
    assert_eq!(
        api.get(&format!("/workloads/{again}/events/count?filterBy=reason==workload-submitted"))["count"],
        1
    );
}

#[test]
fn the_other_kinds_take_run_ais_bodies() {
    let (cluster, api) = start();
    let [project, _] = api.home();
    let lab = json!({"name": "lab", "useGivenNameAsPrefix": true, "projectId": project, "spec": {
        "image": "lab:1", "args": "--token=''", "exposedUrls": [{"container": 8888, "toolType": "jupyter-notebook", "toolName": "Jupyter"}]}});
    let lab = api.send(202, "POST /workloads/workspaces", lab);
    assert!(lab["name"].as_str().unwrap().starts_with("lab-"));
    let connection =
        &api.get(&format!("/workloads/{}", id(&lab["workloadId"])))["externalConnections"][0];
    assert!(
        connection["name"] == "Jupyter"
            && connection["url"].as_str().unwrap().starts_with("http://lab-")
    );

    let spec = json!({"image": "t:1", "distributedFramework": "PyTorch", "numWorkers": 2, "compute": {"gpuDevicesRequest": 1}});
    api.send(
        202,
        "POST /workloads/distributed",
        json!({"name": "gang", "projectId": project, "spec": spec, "masterSpecSameAsWorker": true}),
    );
    assert_eq!(cluster.reach("Running", "gang")["gpusHeld"], 3);

    let model = api.submit(
        "inferences",
        "model",
        json!({"image": "s:1", "servingPort": {"container": 8000, "authorizationType": "public"}}),
    );
    api.send(
        202,
        &format!("PATCH /workloads/inferences/{model}"),
        json!({"spec": {"autoscaling": {"minReplicas": 2}}}),
    );
    assert_eq!(cluster.ask("inference describe model")["members"]["wanted"], 2);

    let led = json!({"workers": 1, "replicas": 2, "servingPort": {"port": 80}, "leader": {"image": "l:1"}, "worker": {"image": "w:1"}});
    let giant = api.submit("distributed-inferences", "giant", led);
    wait_until("its pods", || api.get(&format!("/workloads/{giant}/pods/count"))["count"] == 4);

    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [
        {"name": "c", "image": "p:1", "env": [{"name": "V", "value": "1.10"}]}]}});
    let body = json!({"metadata": {"name": "renamed", "projectId": project, "priority": "low"}, "manifest": pod});
    assert_eq!(
        api.send(202, "POST /api/v2/workloads?dryRun=true", body.clone())["workloadId"],
        Value::Null
    );
    let done = api.send(202, "POST /api/v2/workloads", body);
    assert_eq!(
        json!([
            done["name"],
            done["spec"]["priorityClass"],
            done["spec"]["environmentVariables"][0]["value"]
        ]),
        json!(["renamed", "low", "1.10"])
    );
}

#[test]
fn a_refusal_has_its_status_and_names_its_field() {
    let (cluster, api) = start();
    let [project, _] = api.home();
    api.submit("trainings", "taken", json!({"image": "t:1"}));
    let west = id(&cluster.ask("cluster create west")["id"]);
    cluster.apply(
        "{kind: Policy, scope: account, workloadKind: Training, rules: {backoffLimit: {max: 1}}}",
    );
    for (change, status, cause) in [
        (json!({"name": "taken"}), 409, "exists"),
        (json!({"spec": {"compute": 3}}), 400, "spec.compute"),
        (json!({"spec": {"imgae": "t"}}), 400, "did you mean \"image\""),
        (json!({"spec": {"image": "t:1", "backoffLimit": 2}}), 400, "backoffLimit"),
        (json!({"projectId": "999999"}), 404, "projectId"),
        (json!({"clusterId": west}), 400, "clusterId"),
        (json!({"spec": {"image": "x".repeat(300_000)}}), 413, "256 KiB"),
    ] {
        let mut body = json!({"name": "w", "projectId": project, "spec": {"image": "t:1"}});
        body.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let error = api.send(status, "POST /workloads/trainings", body);
        assert!(
            error["code"] == status && error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
    }
    api.send(405, "PUT /workloads", Value::Null);
    let with_a_comma =
        format!(r#"{{"name": "w", "projectId": "{project}", "spec": {{"image": "t:1",}}}}"#);
    assert_eq!(api.try_text("POST /workloads/trainings", &with_a_comma).0, 400);
}
