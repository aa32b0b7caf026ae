//! Policies and scheduling rules, as a user meets them. `tests/policies` tests the rules in detail.

use std::fs;

use allot_bus_schemas::{Action, ErrorCode};
use allot_client::new_command;
use serde_json::{Value, json};

use super::cluster::{Cluster, column, text};

/// The manual's example policy. Among other things, it allows a pod at most 4 GPUs.
const POLICY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/examples/policy.yaml");

#[tokio::test]
async fn a_policy_applies_to_every_way_of_submitting_and_can_be_read_as_of_an_earlier_position() {
    let cluster = Cluster::start("--nodes 1 --gpus 8 --hollow");
    cluster.ask(&format!("policy set --scope department/default --kind training -f {POLICY}"));
    let position_with_policy = cluster.ask("status")["position"].clone();

    // A template, a Kubernetes pod and one of Allot's own manifests each request 5 GPUs.
    cluster.ask("template create big --scope account -g 5 -i a");
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "w"},
        "spec": {"containers": [{"image": "a", "resources": {"limits": {"nvidia.com/gpu": 5}}}]},
    });
    let native = json!({
        "kind": "Training",
        "name": "w",
        "project": "default",
        "spec": {"image": "a", "compute": {"gpuDevicesRequest": 5}},
    });
    fs::write(cluster.path("pod.json"), pod.to_string()).unwrap();
    fs::write(cluster.path("native.json"), native.to_string()).unwrap();

    let violation = json!({
        "field": "spec.compute.gpuDevicesRequest",
        "value": "5",
        "rule": "max",
        "source": "department/default",
        "message": "give at most 4",
    });
    for line in [
        "training submit w -i a -g 5",
        "training submit w -i a -g 5 --dry-run",
        "training submit w --template big",
        "workload submit -f pod.json --priority low",
        "apply -f native.json",
    ] {
        let output = cluster.run(&format!("-o json {line}"));
        let error: Value = serde_json::from_slice(&output.stderr).unwrap();
        assert_eq!(error["code"], "policy", "{line}");
        assert_eq!(error["violations"], json!([violation]), "{line}");
    }

    // A command that is sent directly on the bus is refused too.
    let action: Action = serde_json::from_value(json!({"submitWorkload": native})).unwrap();
    let reply = cluster.client().await.send(&new_command([action])).await;
    assert_eq!(reply.unwrap_err().code(), ErrorCode::Policy);

    // The effective policy names each rule's source, and a valid submission gets its defaults.
    let describe_effective = "policy describe --scope project/default --kind training --effective";
    let table = cluster.print(describe_effective);
    let is_gpu_rule =
        |row: &str| row.contains("gpuDevicesRequest") && row.contains("department/default");
    assert!(table.lines().any(is_gpu_rule));
    let workload = cluster.ask("training submit w -i a");
    assert_eq!(workload["spec"]["compute"]["cpuCoreRequest"].as_f64(), Some(4.0));

    // The workload keeps the defaults of a deleted policy, and `--at` still shows that policy.
    cluster.ask("policy delete --scope department/default --kind training");
    assert_eq!(cluster.ask("workload describe w")["spec"]["createHomeDir"], true);
    assert_eq!(column(&cluster.ask(describe_effective)["settings"], "source"), ["system"; 3]);
    let earlier = cluster.ask(&format!("{describe_effective} --at {position_with_policy}"));
    assert_eq!(earlier["rules"]["compute"]["gpuDevicesRequest"]["max"], 4);
}

#[test]
fn an_invalid_policy_is_refused_with_its_line_number() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let policy = "rules:\n  compute:\n    cpuCoreLimit:\n      max: lots\n";
    fs::write(cluster.path("p.yaml"), policy).unwrap();
    let output = cluster.run("policy set --scope account --kind training -f p.yaml");
    let stderr = text(&output.stderr);
    assert!(stderr.contains("p.yaml, line 4"), "{stderr}");
    assert_eq!(cluster.ask("policy list"), json!([]));
}

#[test]
fn a_workload_is_stopped_at_its_time_limit_and_can_be_resumed_for_as_long_again() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster
        .apply("{kind: Department, name: default, schedulingRules: {training: {timeLimit: 2s}}}");
    cluster.submit("w -g 1", "echo up >> runs; exec sleep 300");
    for run_count in [1, 2] {
        cluster.lines("runs", run_count);
        let stopped = cluster.wait_for_phase("Stopped", "w");
        assert_eq!(stopped["reason"]["code"], "time-limit");
        assert_eq!(stopped["gpusHeld"].as_f64(), Some(0.0));
        cluster.ask("workload resume w");
    }
}
