//! Submitting workloads: the manual's examples, the commands' help, and validation of flags.

use std::{fs, path::Path};

use serde_json::json;

use crate::system::cluster::{Cluster, column, text};

#[test]
fn every_example_manifest_applies_and_runs_and_applying_it_again_changes_nothing() {
    let cluster = Cluster::start("--nodes 12 --hollow");
    // The examples refer to these credentials.
    cluster.ask("credential create ngc --scope project/default --from-literal key=k");
    cluster.ask(
        "credential create nvcr --scope project/default --type registry \
         --from-literal url=nvcr.io --from-literal username=u --from-literal password=p",
    );

    for example in ["workspace", "sweep", "inference", "distributed"] {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../docs/examples/{example}.yaml"));
        let manifest = fs::read_to_string(path).unwrap();
        for workload in column(&cluster.apply(&manifest), "name") {
            // `compare` waits for the sweep to finish.
            let phase = if workload == "compare" { "Pending" } else { "Running" };
            cluster.wait_for_phase(phase, &workload);
        }
        let results = column(&cluster.apply(&manifest), "result");
        assert!(results.iter().all(|result| result == "unchanged"), "{example}");
    }

    // Each workspace template gives its tool a URL.
    for (template, port) in [("jupyter", "8888"), ("vscode", "8080"), ("tensorboard", "6006")] {
        let view = cluster
            .ask(&format!("workspace submit {template} --template {template} --preemptible"));
        let url = view["urls"][port].as_str().unwrap();
        let expected_start = format!("http://{template}-{port}-{}.localhost:", view["id"]);
        assert!(url.starts_with(&expected_start), "{url}");
    }
}

#[test]
fn a_manifest_may_take_its_max_replicas_from_a_template() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let template_spec = "{servingPort: {container: 80}, \
                         autoscaling: {maxReplicas: 4, metric: latency, metricThreshold: 9}}";
    cluster.apply(&format!(
        "[{{kind: Template, name: wide, scope: account, spec: {template_spec}}},
          {{kind: Inference, name: m, template: wide, \
            spec: {{command: serve, autoscaling: {{initialReplicas: 3, activationReplicas: 2}}}}}}]"
    ));
    assert_eq!(cluster.ask("inference describe m")["members"]["wanted"], 3);
}

/// Returns the subcommands that a `--help` page lists, except `help`.
fn subcommands_in(help: &str) -> Vec<&str> {
    let Some((_, rest)) = help.split_once("Commands:\n") else { return Vec::new() };
    let section = rest.split("\n\n").next().unwrap();
    // A line that continues a description is indented further, and so gives an empty name.
    section
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect()
}

#[test]
fn every_command_for_workloads_has_an_example_and_shell_completion() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let bash_completions = cluster.print("completion bash");
    let top_level_commands = [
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
    ];

    let mut unchecked = top_level_commands.map(String::from).to_vec();
    while let Some(command) = unchecked.pop() {
        let help = cluster.print(&format!("{command} --help"));
        assert!(help.contains("\nExample"), "{command}");
        let last_word = command.rsplit(' ').next().unwrap();
        assert!(bash_completions.contains(&format!("{last_word})")), "{command}");
        for subcommand in subcommands_in(&help) {
            unchecked.push(format!("{command} {subcommand}"));
        }
    }

    assert!(bash_completions.contains("--master-command"));
    assert!(cluster.print("completion zsh").contains("--serving-port"));
}

#[test]
fn a_submission_can_use_the_default_project_and_a_name_prefix() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.ask("project create vision");
    assert_eq!(cluster.refusal("project set absent").0, "not-found");
    cluster.ask("project set vision");

    // Repeating the command with the same id generates no second name.
    let submit = format!(
        "training standard submit --name-prefix try --command-id {} -- true",
        uuid::Uuid::now_v7()
    );
    let first = cluster.ask(&submit);
    let repeated = cluster.ask(&submit);
    assert!(first["name"].as_str().unwrap().starts_with("try-"));
    assert_eq!(first["name"], repeated["name"]);
    assert_eq!(first["project"], "vision");

    assert_eq!(cluster.ask("workload list").as_array().unwrap().len(), 1);
    assert_eq!(cluster.ask("workload list -p default"), json!([]));
}

#[test]
fn an_invalid_submission_is_refused_with_the_field_at_fault() {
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
            "inference submit \
             --serving-port container=80,authorization-type=public,authorized-users=ann",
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
fn a_metric_needs_max_replicas_and_scaling_settings_without_effect_get_a_warning() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let metric = "--metric latency --metric-threshold 9";
    cluster.ask("inference submit m --serving-port 80 -- true");

    // A metric is refused without a maximum, and together with a fixed number of replicas.
    let (_, message) = cluster.refusal(&format!("inference update m {metric}"));
    assert!(message.starts_with("spec.autoscaling.maxReplicas: "), "{message}");
    let conflicting = cluster.run(&format!("inference submit --replicas 2 {metric} -- true"));
    assert_eq!(conflicting.status.code(), Some(2));

    // An update that fixes the number of replicas says that the metric no longer matters.
    let printed = cluster.print(&format!("inference update m {metric} --max-replicas 3"));
    assert!(!printed.contains("no effect"), "{printed}");
    let printed = cluster.print("inference update m --replicas 2");
    assert!(printed.contains("autoscaling.metric has no effect"), "{printed}");

    for (flags, field) in [
        (format!("--min-replicas 2 --max-replicas 2 {metric}"), "metric"),
        (
            format!("--max-replicas 2 {metric} --metric-threshold-percentage 50"),
            "metricThresholdPercentage",
        ),
        ("--activation-replicas 1".into(), "activationReplicas"),
        ("--scale-to-zero-retention-seconds 5".into(), "scaleToZeroRetentionSeconds"),
    ] {
        let output = cluster.run(&format!("inference submit --serving-port 80 {flags} -- true"));
        let warnings = text(&output.stderr);
        let expected_start = format!("warning: autoscaling.{field} has no effect");
        assert!(warnings.starts_with(&expected_start), "{warnings}");
    }
}

#[test]
fn a_deployment_with_a_generated_name_gets_a_new_name_and_a_url_each_time() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let deployment = "{apiVersion: apps/v1, kind: Deployment, metadata: {generateName: chat-},
        spec: {template: {spec: {containers: [{image: a, ports: [{containerPort: 8000}]}]}}}}";
    fs::write(cluster.path("d.yaml"), deployment).unwrap();

    let submit_with_id = format!("workload submit -f d.yaml --command-id {}", uuid::Uuid::now_v7());
    let first = cluster.ask(&submit_with_id);
    let repeated = cluster.ask(&submit_with_id);
    let second = cluster.ask("workload submit -f d.yaml");
    assert_eq!(first["name"], repeated["name"]);
    assert_ne!(first["name"], second["name"]);
    assert!(first["url"].as_str().unwrap().contains("/serve/default/default/chat-"), "{first}");

    // `apply` finds objects by name, so it refuses the file and says which command to use.
    let (_, message) = cluster.refusal("apply -f d.yaml");
    assert!(message.contains("generateName"), "{message}");
    assert!(message.contains("allot workload submit"), "{message}");
}
