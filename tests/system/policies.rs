//! Policies, assets and scheduling rules, from outside.

use std::fs;

use allot_bus_schemas::{Action, ErrorCode};
use allot_client::new_command;
use serde_json::{Value, json};

use super::cluster::{Cluster, column, text};

const POLICY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/examples/policy.yaml");

#[tokio::test]
async fn a_policy_holds_on_every_path_and_its_past_can_be_seen() {
    let cluster = Cluster::start("--nodes 1 --gpus 8 --hollow");
    cluster.ask(&format!("policy set --scope department/default --kind training -f {POLICY}"));
    let position = cluster.ask("status")["position"].clone();
    cluster.ask("template create big --scope account -g 5 -i a");
    let container = json!({"image": "a", "resources": {"limits": {"nvidia.com/gpu": 5}}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "w"}, "spec": {"containers": [container]}});
    let native = json!({"kind": "Training", "name": "w", "project": "default", "spec": {"image": "a", "compute": {"gpuDevicesRequest": 5}}});
    for (file, object) in [("pod.json", &pod), ("native.json", &native)] {
        fs::write(cluster.path(file), object.to_string()).unwrap();
    }
    for line in [
        "training submit w -i a -g 5",
        "training submit w -i a -g 5 --dry-run",
        "training submit w --template big",
        "workload submit -f pod.json --priority low",
        "apply -f native.json",
    ] {
        let error: Value =
            serde_json::from_slice(&cluster.run(&format!("-o json {line}")).stderr).unwrap();
        let broken = json!({"field": "spec.compute.gpuDevicesRequest", "value": "5", "rule": "max", "source": "department/default", "message": "give at most 4"});
        assert_eq!(
            (&error["code"], &error["violations"]),
            (&json!("policy"), &json!([broken])),
            "{line}"
        );
    }
    let action: Action = serde_json::from_value(json!({"submitWorkload": native})).unwrap();
    let reply = cluster.client().await.send(&new_command([action])).await;
    assert_eq!(reply.unwrap_err().code(), ErrorCode::Policy);

    let effective = "policy describe --scope project/default --kind training --effective";
    assert!(
        cluster
            .print(effective)
            .lines()
            .any(|line| line.contains("gpuDevicesRequest") && line.contains("department/default"))
    );
    assert_eq!(
        cluster.ask("training submit w -i a")["spec"]["compute"]["cpuCoreRequest"].as_f64(),
        Some(4.0)
    );
    cluster.ask("policy delete --scope department/default --kind training");
    assert_eq!(cluster.ask("workload describe w")["spec"]["createHomeDir"], true);
    assert_eq!(column(&cluster.ask(effective)["settings"], "source"), ["system"; 3]);
    assert_eq!(
        cluster.ask(&format!("{effective} --at {position}"))["rules"]["compute"]["gpuDevicesRequest"]
            ["max"],
        4
    );
}

#[test]
fn a_faulty_policy_is_refused_with_its_line() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    fs::write(cluster.path("p.yaml"), "rules:\n  compute:\n    cpuCoreLimit:\n      max: lots\n")
        .unwrap();
    let done = cluster.run("policy set --scope account --kind training -f p.yaml");
    assert!(text(&done.stderr).contains("p.yaml, line 4"), "{}", text(&done.stderr));
    assert_eq!(cluster.ask("policy list"), json!([]));
}

#[test]
fn a_workload_is_stopped_at_its_time_limit_and_can_be_resumed_for_as_long_again() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster
        .apply("{kind: Department, name: default, schedulingRules: {training: {timeLimit: 2s}}}");
    cluster.submit("w -g 1", "echo up >> runs; exec sleep 300");
    for runs in [1, 2] {
        cluster.lines("runs", runs);
        let stopped = cluster.reach("Stopped", "w");
        assert_eq!(
            (&stopped["reason"]["code"], stopped["gpusHeld"].as_f64()),
            (&json!("time-limit"), Some(0.0))
        );
        cluster.ask("workload resume w");
    }
}
