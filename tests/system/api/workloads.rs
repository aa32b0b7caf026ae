//! Submitting, reading and changing each kind of workload through the REST API.

use serde_json::{Value, json};

use super::{as_text, start};
use crate::system::cluster::{column, wait_until};

#[test]
fn a_training_is_submitted_suspended_resumed_and_deleted_and_can_still_be_read_in_the_past() {
    let (cluster, api) = start();
    let spec = json!({
        "image": "demo:1",
        "command": "python 'a b.py'",
        "compute": {"gpuDevicesRequest": 2},
    });
    let id = api.submit("trainings", "fit", spec);
    cluster.wait_for_phase("Running", "fit");
    let workload = api.get(&format!("/workloads/{id}"));
    let while_running = cluster.ask("status")["position"].take();
    for (field, expected) in [
        ("type", json!("Training")),
        ("phase", json!("Running")),
        ("projectName", json!("default")),
        ("departmentName", json!("default")),
        ("allocatedGPU", json!(2.0)),
        ("runningPods", json!(1)),
        ("images", json!(["demo:1"])),
        ("command", json!("python 'a b.py'")),
    ] {
        assert_eq!(workload[field], expected, "{field}");
    }
    assert_eq!(column(&api.get(&format!("/workloads/{id}/pods"))["pods"], "nodeName"), ["node-1"]);

    // The workload is suspended and resumed through the routes of its own kind only.
    api.send(404, &format!("POST /workloads/workspaces/{id}/suspend"), Value::Null);
    for (verb, phase) in [("suspend", "Stopped"), ("resume", "Running")] {
        api.send(202, &format!("POST /workloads/trainings/{id}/{verb}"), Value::Null);
        wait_until(phase, || {
            api.get(&format!("/workloads/trainings/{id}"))["actualPhase"] == phase
        });
    }
    let events = column(&api.get(&format!("/workloads/{id}/events"))["events"], "reason");
    assert_eq!(events[..2], ["workload-submitted", "workload-placed"]);
    assert_eq!(api.get(&format!("/workloads/{id}/history/count"))["count"], events.len());

    api.send(202, &format!("DELETE /workloads/trainings/{id}"), Value::Null);
    wait_until("its deletion", || {
        let (status, _) = api.try_send(&format!("GET /workloads/{id}"), &Value::Null);
        status == 404
    });

    // A new workload of the same name neither hides the old one's past nor inherits its events.
    let new_id = api.submit("trainings", "fit", json!({"image": "demo:2"}));
    assert_eq!(api.get(&format!("/workloads/{id}?at={while_running}"))["phase"], "Running");
    let submissions =
        api.get(&format!("/workloads/{new_id}/events/count?filterBy=reason==workload-submitted"));
    assert_eq!(submissions["count"], 1);
}

#[test]
fn the_other_kinds_accept_run_ais_request_bodies() {
    let (cluster, api) = start();
    let project_id = api.default_project().project_id;

    // A workspace gets a generated name, and a URL for its tool.
    let body = json!({
        "name": "lab",
        "useGivenNameAsPrefix": true,
        "projectId": project_id,
        "spec": {
            "image": "lab:1",
            "args": "--token=''",
            "exposedUrls": [
                {"container": 8888, "toolType": "jupyter-notebook", "toolName": "Jupyter"},
            ],
        },
    });
    let submitted = api.send(202, "POST /workloads/workspaces", body);
    assert!(submitted["name"].as_str().unwrap().starts_with("lab-"));
    let workspace = api.get(&format!("/workloads/{}", as_text(&submitted["workloadId"])));
    let connection = &workspace["externalConnections"][0];
    assert_eq!(connection["name"], "Jupyter");
    assert!(connection["url"].as_str().unwrap().starts_with("http://lab-"));

    // A distributed training holds one GPU for each of its two workers, and one for its master.
    let body = json!({
        "name": "gang",
        "projectId": project_id,
        "spec": {
            "image": "t:1",
            "distributedFramework": "PyTorch",
            "numWorkers": 2,
            "compute": {"gpuDevicesRequest": 1},
        },
        "masterSpecSameAsWorker": true,
    });
    api.send(202, "POST /workloads/distributed", body);
    assert_eq!(cluster.wait_for_phase("Running", "gang")["gpusHeld"], 3);

    // An inference workload is scaled with `PATCH`.
    let spec =
        json!({"image": "s:1", "servingPort": {"container": 8000, "authorizationType": "public"}});
    let model_id = api.submit("inferences", "model", spec);
    let patch = json!({"spec": {"autoscaling": {"minReplicas": 2}}});
    api.send(202, &format!("PATCH /workloads/inferences/{model_id}"), patch);
    assert_eq!(cluster.ask("inference describe model")["members"]["wanted"], 2);

    // Each of a distributed inference's two replicas has a leader and a worker.
    let spec = json!({
        "workers": 1,
        "replicas": 2,
        "servingPort": {"port": 80},
        "leader": {"image": "l:1"},
        "worker": {"image": "w:1"},
    });
    let giant_id = api.submit("distributed-inferences", "giant", spec);
    wait_until("its pods", || api.get(&format!("/workloads/{giant_id}/pods/count"))["count"] == 4);

    // Version 2 of the API takes a Kubernetes manifest. The request's metadata overrides the
    // manifest's.
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p"},
        "spec": {
            "containers": [{"name": "c", "image": "p:1", "env": [{"name": "V", "value": "1.10"}]}],
        },
    });
    let body = json!({
        "metadata": {"name": "renamed", "projectId": project_id, "priority": "low"},
        "manifest": pod,
    });
    let dry_run = api.send(202, "POST /api/v2/workloads?dryRun=true", body.clone());
    assert_eq!(dry_run["workloadId"], Value::Null);
    let submitted = api.send(202, "POST /api/v2/workloads", body);
    assert_eq!(submitted["name"], "renamed");
    assert_eq!(submitted["spec"]["priorityClass"], "low");
    assert_eq!(submitted["spec"]["environmentVariables"][0]["value"], "1.10");
}

#[test]
fn a_refusal_has_the_right_status_and_names_the_field() {
    let (cluster, api) = start();
    let project_id = api.default_project().project_id;
    api.submit("trainings", "taken", json!({"image": "t:1"}));
    let other_cluster_id = as_text(&cluster.ask("cluster create west")["id"]);
    cluster.apply(
        "{kind: Policy, scope: account, workloadKind: Training, rules: {backoffLimit: {max: 1}}}",
    );

    // Each case overrides one field of a valid request.
    for (overrides, status, cause) in [
        (json!({"name": "taken"}), 409, "exists"),
        (json!({"spec": {"compute": 3}}), 400, "spec.compute"),
        (json!({"spec": {"imgae": "t"}}), 400, "did you mean \"image\""),
        (json!({"spec": {"image": "t:1", "backoffLimit": 2}}), 400, "backoffLimit"),
        (json!({"projectId": "999999"}), 404, "projectId"),
        (json!({"clusterId": other_cluster_id}), 400, "clusterId"),
        (json!({"spec": {"image": "x".repeat(300_000)}}), 413, "256 KiB"),
    ] {
        let mut body = json!({"name": "w", "projectId": project_id, "spec": {"image": "t:1"}});
        body.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        let error = api.send(status, "POST /workloads/trainings", body);
        assert_eq!(error["code"], status, "{error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    api.send(405, "PUT /workloads", Value::Null);

    // A body must be strict JSON. A YAML parser would accept this one.
    let with_trailing_comma =
        format!(r#"{{"name": "w", "projectId": "{project_id}", "spec": {{"image": "t:1",}}}}"#);
    let (status, _) = api.try_send_text("POST /workloads/trainings", &with_trailing_comma);
    assert_eq!(status, 400);
}
