//! The command tree, and the examples of the manual.

use std::{fs, path::Path};

use serde_json::json;

use crate::system::cluster::{Cluster, column, text};

#[test]
fn every_example_manifest_applies_and_runs_and_applying_it_again_changes_nothing() {
    let cluster = Cluster::start("--nodes 12 --hollow");
    cluster.ask("credential create ngc --scope project/default --from-literal key=k");
    cluster.ask("credential create nvcr --scope project/default --type registry --from-literal url=nvcr.io --from-literal username=u --from-literal password=p");
    for name in ["workspace", "sweep", "inference", "distributed"] {
        let example = fs::read_to_string(
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../docs/examples/{name}.yaml")),
        )
        .unwrap();
        for name in column(&cluster.apply(&example), "name") {
            cluster.reach(if name == "compare" { "Pending" } else { "Running" }, &name);
        }
        assert!(
            column(&cluster.apply(&example), "result").iter().all(|result| result == "unchanged"),
            "{name}"
        );
    }
    for (template, port) in [("jupyter", "8888"), ("vscode", "8080"), ("tensorboard", "6006")] {
        let view = cluster
            .ask(&format!("workspace submit {template} --template {template} --preemptible"));
        assert!(
            view["urls"][port]
                .as_str()
                .unwrap()
                .starts_with(&format!("http://{template}-{port}-{}.localhost:", view["id"]))
        );
    }
}

#[test]
fn a_manifest_may_leave_its_most_replicas_to_a_template() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let wide = "{servingPort: {container: 80}, autoscaling: {maxReplicas: 4, metric: latency, metricThreshold: 9}}";
    cluster.apply(&format!(
        "[{{kind: Template, name: wide, scope: account, spec: {wide}}},
          {{kind: Inference, name: m, template: wide, spec: {{command: serve, autoscaling: {{initialReplicas: 3, activationReplicas: 2}}}}}}]"
    ));
    assert_eq!(cluster.ask("inference describe m")["members"]["wanted"], 3);
}

#[test]
fn every_command_of_a_workload_has_an_example_and_is_completed() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let (completions, mut lines) = (
        cluster.print("completion bash"),
        [
            "workspace",
            "training",
            "inference",
            "workload",
            "cp",
            "policy",
            "credential",
            "environment",
            "compute",
            "template",
            "data-source",
            "config-map",
            "volume",
        ]
        .map(String::from)
        .to_vec(),
    );
    while let Some(line) = lines.pop() {
        let help = cluster.print(&format!("{line} --help"));
        assert!(help.contains("\nExample"), "{line}");
        assert!(completions.contains(&format!("{})", line.rsplit(' ').next().unwrap())), "{line}");
        let verbs = help
            .split_once("Commands:\n")
            .map_or("", |(_, rest)| rest.split("\n\n").next().unwrap());
        let verbs = verbs
            .lines()
            .filter_map(|own| own.strip_prefix("  ")?.split(' ').next())
            .filter(|verb| !["", "help"].contains(verb));
        lines.extend(verbs.map(|verb| format!("{line} {verb}")));
    }
    assert!(
        completions.contains("--master-command")
            && cluster.print("completion zsh").contains("--serving-port")
    );
}

#[test]
fn the_chosen_project_and_a_prefix_stand_in_for_flags() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create vision");
    assert_eq!(cluster.refusal("project set absent").0, "not-found");
    cluster.ask("project set vision");
    let line = format!(
        "training standard submit --name-prefix try --command-id {} -- true",
        uuid::Uuid::now_v7()
    );
    let (first, again) = (cluster.ask(&line), cluster.ask(&line));
    assert!(
        first["name"].as_str().unwrap().starts_with("try-")
            && first["name"] == again["name"]
            && first["project"] == "vision"
    );
    assert_eq!(
        (
            cluster.ask("workload list").as_array().unwrap().len(),
            cluster.ask("workload list -p default")
        ),
        (1, json!([]))
    );
}

#[test]
fn what_cannot_work_is_refused_with_its_field() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for (line, field) in [
        ("inference submit --min-replicas 0", "spec.servingPort"),
        ("inference submit --serving-port 80 --max-replicas 3", "spec.autoscaling.metric"),
        ("inference submit --serving-port 80 --metric latency", "spec.autoscaling.metricThreshold"),
        (
            "inference submit --serving-port 80 --metric latency --metric-threshold 9",
            "spec.autoscaling.maxReplicas",
        ),
        ("inference submit --serving-port 70000", "spec.servingPort.container"),
        (
            "inference submit --serving-port container=80,authorization-type=public,authorized-users=ann",
            "spec.servingPort.authorizationType",
        ),
        ("inference submit --replicas 1001", "spec.autoscaling.maxReplicas"),
        ("training submit --runs 0", "spec.completions"),
        ("training submit --runs 10001", "spec.completions"),
        ("training submit --runs 2 --restart-policy Always", "spec.restartPolicy"),
        ("training submit --runs 2 -i x --port container=80,external=30080", "spec.ports"),
        ("training submit --time-limit 0", "spec.timeLimitSeconds"),
        ("mpi submit --clean-pod-policy None", "spec.cleanPodPolicy"),
        ("pytorch submit --workers 5 --min-replicas 1 --max-replicas 2", "spec.numWorkers"),
        ("mpi submit --workers 3000", "spec.numWorkers"),
    ] {
        let (_, message) = cluster.refusal(&format!("{line} -- true"));
        assert!(message.starts_with(&format!("{field}: ")), "{line}: {message}");
    }
}

#[test]
fn a_metric_needs_room_to_grow_and_scaling_without_effect_is_named() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let metric = "--metric latency --metric-threshold 9";
    cluster.ask("inference submit m --serving-port 80 -- true");
    assert!(
        cluster
            .refusal(&format!("inference update m {metric}"))
            .1
            .starts_with("spec.autoscaling.maxReplicas: ")
    );
    assert_eq!(
        cluster.run(&format!("inference submit --replicas 2 {metric} -- true")).status.code(),
        Some(2)
    );
    assert!(
        !cluster
            .print(&format!("inference update m {metric} --max-replicas 3"))
            .contains("no effect")
    );
    assert!(
        cluster
            .print("inference update m --replicas 2")
            .contains("autoscaling.metric has no effect")
    );
    for (flags, field) in [
        (format!("--min-replicas 2 --max-replicas 2 {metric}"), "metric"),
        (
            format!("--max-replicas 2 {metric} --metric-threshold-percentage 50"),
            "metricThresholdPercentage",
        ),
        ("--activation-replicas 1".into(), "activationReplicas"),
        ("--scale-to-zero-retention-seconds 5".into(), "scaleToZeroRetentionSeconds"),
    ] {
        let warned = text(
            &cluster.run(&format!("inference submit --serving-port 80 {flags} -- true")).stderr,
        );
        assert!(
            warned.starts_with(&format!("warning: autoscaling.{field} has no effect")),
            "{warned}"
        );
    }
}

#[test]
fn a_deployment_with_a_generated_name_gets_a_new_name_and_a_url_each_time() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let yaml = "{apiVersion: apps/v1, kind: Deployment, metadata: {generateName: chat-},
        spec: {template: {spec: {containers: [{image: a, ports: [{containerPort: 8000}]}]}}}}";
    fs::write(cluster.path("d.yaml"), yaml).unwrap();
    let line = format!("workload submit -f d.yaml --command-id {}", uuid::Uuid::now_v7());
    let [first, again, other] =
        [&line, &line, "workload submit -f d.yaml"].map(|line| cluster.ask(line));
    assert!(first["name"] == again["name"] && first["name"] != other["name"]);
    assert!(first["url"].as_str().unwrap().contains("/serve/default/default/chat-"), "{first}");
    let (_, message) = cluster.refusal("apply -f d.yaml");
    assert!(
        message.contains("generateName") && message.contains("allot workload submit"),
        "{message}"
    );
}
