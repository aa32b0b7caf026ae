//! `apply`, exit statuses, output formats and the demo.

use std::{os::unix::fs::PermissionsExt, path::Path, process::Command};

use serde_json::{Value, json};

use super::cluster::{ALLOT, Cluster, column, refusal_of, run_with_input, text};

fn projects(count: usize) -> String {
    (0..count).map(|number| format!("- {{kind: Project, name: p{number}}}\n")).collect()
}

#[test]
fn the_example_manifest_applies_and_applying_it_again_changes_nothing() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    let example = std::fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/examples/teams.yaml"),
    )
    .unwrap();
    let first = cluster.apply(&example);
    assert!(column(&first, "result").iter().all(|result| result == "created"), "{first}");
    let second = cluster.apply(&example);
    assert!(column(&second, "result").iter().all(|result| result == "unchanged"), "{second}");
    assert_eq!(column(&second, "spec"), column(&first, "spec"));
    assert_eq!(first.as_array().unwrap().last().unwrap()["spec"]["preemptibility"], "preemptible");
    assert_eq!(
        std::fs::metadata(cluster.layout.admin_config()).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn a_malformed_document_anywhere_changes_nothing() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let position = cluster.ask("status")["position"].clone();
    for (last, code, message) in [
        (
            "- {kind: Project, name: q, qouta: {}}",
            "invalid",
            "standard input, line 601: the field \"qouta\" is not known; did you mean \"quota\"?",
        ),
        ("- {kind: Project, name: Q}", "invalid", "line 601: name: \"Q\" is not a valid name"),
        (
            "- kind: Training\n  name: w\n  spec:\n    image: i\n    compute:\n      cpuMemoryRequest: lots",
            "invalid",
            "line 606: spec.compute.cpuMemoryRequest",
        ),
        (
            "- {kind: Distributed, name: w, spec: {image: i, numWorkers: 10001}}",
            "too-large",
            "10000 or fewer",
        ),
        (
            "- {kind: Training, name: w, spec: {image: i, compute: {gpuDevicesRequest: 65}}}",
            "too-large",
            "64 or fewer",
        ),
    ] {
        let refusal = refusal_of(&cluster.try_apply(&(projects(600) + last)));
        assert!(refusal.0 == code && refusal.1.contains(message), "{refusal:?}");
    }
    assert_eq!(cluster.ask("status")["position"], position);
}

#[test]
fn a_refused_chunk_stops_the_file_and_a_rerun_finishes_the_job() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let file = projects(300) + "- {kind: Project, name: last, department: later}";
    let (code, message) = refusal_of(&cluster.try_apply(&file));
    assert!(
        code == "not-found" && message.contains("line 301") && message.contains("first 250 of 301"),
        "{message}"
    );
    assert_eq!(cluster.ask("project list").as_array().unwrap().len(), 1 + 250);
    cluster.ask("department create later");
    assert_eq!(
        column(&cluster.apply(&file), "result")
            .iter()
            .filter(|result| *result == "created")
            .count(),
        51
    );
}

#[test]
fn a_dry_run_of_a_long_file_sees_its_own_earlier_objects_and_changes_nothing() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let position = cluster.ask("status")["position"].clone();
    let workload = |name: String, gpus| {
        format!(
            "- {{kind: Training, name: {name}, project: p0, spec: {{image: i, compute: {{gpuDevicesRequest: {gpus}}}}}}}\n"
        )
    };
    let file = projects(1_200)
        + &workload("fits".into(), 8)
        + &(0..2_000).map(|n| workload(format!("w{n}"), 1)).collect::<String>();
    let previews: Value = serde_json::from_slice(
        &run_with_input(cluster.command("apply -f - --dry-run -o json"), file.as_bytes()).stdout,
    )
    .unwrap();
    assert_eq!(
        (&previews[1_200]["nodes"], &previews[3_200]["reason"]["code"]),
        (&json!(["node-1"]), &json!("no-room"))
    );
    assert_eq!(cluster.ask("status")["position"], position);
}

#[test]
fn wrong_usage_exits_2_and_a_missing_cluster_says_how_to_get_one() {
    let run = |line: &str| {
        Command::new(ALLOT)
            .args(line.split(' '))
            .env("ALLOT_CONFIG", "/no/such/admin.json")
            .output()
            .unwrap()
    };
    for line in [
        "workload list --at teatime -o json",
        "training submit w --priority urgent -o json",
        "-o json up --replicas 2",
    ] {
        let done = run(line);
        assert_eq!(done.status.code(), Some(2), "{line}");
        assert_eq!(serde_json::from_slice::<Value>(&done.stderr).unwrap()["code"], "invalid");
    }
    let (code, message) = refusal_of(&run("status -o json"));
    assert!(code == "unauthenticated" && message.contains("allot up"), "{message}");
}

#[test]
fn the_demo_ends_on_the_cluster_before_the_preemption_and_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let done = Command::new(ALLOT).arg("demo").env("TMPDIR", scratch.path()).output().unwrap();
    let story = text(&done.stdout);
    assert!(
        done.status.success() && story.contains("evicted for team-b/b2"),
        "{story}{}",
        text(&done.stderr)
    );
    let rows = story
        .rsplit("--at")
        .next()
        .unwrap()
        .lines()
        .skip(2)
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    assert_eq!(
        rows.map(|row| (row[0], row[3])).collect::<Vec<_>>(),
        [("a1", "Running"), ("a2", "Running"), ("b1", "Running")]
    );
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 0);
}
