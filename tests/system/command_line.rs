//! `allot apply`, the command line's exit statuses, and `allot demo`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use serde_json::{Value, json};

use super::cluster::{ALLOT, Cluster, column, refusal_of, run_with_input, text};

/// Returns a manifest of the projects `p0`, `p1` and so on, with one line for each.
fn projects_manifest(count: usize) -> String {
    (0..count).map(|number| format!("- {{kind: Project, name: p{number}}}\n")).collect()
}

#[test]
fn the_example_manifest_applies_and_applying_it_again_changes_nothing() {
    let cluster = Cluster::start("--nodes 2 --hollow");
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/examples/teams.yaml");
    let example = fs::read_to_string(path).unwrap();

    let first = cluster.apply(&example);
    assert!(column(&first, "result").iter().all(|result| result == "created"), "{first}");
    let second = cluster.apply(&example);
    assert!(column(&second, "result").iter().all(|result| result == "unchanged"), "{second}");
    assert_eq!(column(&second, "spec"), column(&first, "spec"));
    let last_object = first.as_array().unwrap().last().unwrap();
    assert_eq!(last_object["spec"]["preemptibility"], "preemptible");

    // The administrator's configuration file is readable only by its owner.
    let mode = fs::metadata(cluster.layout.admin_config()).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn a_malformed_object_at_the_end_of_a_long_manifest_changes_nothing() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let position = cluster.ask("status")["position"].clone();
    for (last_object, expected_code, expected_message) in [
        (
            "- {kind: Project, name: q, qouta: {}}",
            "invalid",
            "standard input, line 601: the field \"qouta\" is not known; did you mean \"quota\"?",
        ),
        ("- {kind: Project, name: Q}", "invalid", "line 601: name: \"Q\" is not a valid name"),
        (
            concat!(
                "- kind: Training\n",
                "  name: w\n",
                "  spec:\n",
                "    image: i\n",
                "    compute:\n",
                "      cpuMemoryRequest: lots",
            ),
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
        let manifest = projects_manifest(600) + last_object;
        let (code, message) = refusal_of(&cluster.try_apply(&manifest));
        assert_eq!(code, expected_code, "{message}");
        assert!(message.contains(expected_message), "{message}");
    }
    assert_eq!(cluster.ask("status")["position"], position);
}

/// `allot apply` sends a long manifest in chunks of 250 objects, each of which is one command.
#[test]
fn applying_stops_at_a_refused_chunk_and_a_rerun_applies_the_rest() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let manifest = projects_manifest(300) + "- {kind: Project, name: last, department: later}";
    let (code, message) = refusal_of(&cluster.try_apply(&manifest));
    assert_eq!(code, "not-found", "{message}");
    assert!(message.contains("line 301") && message.contains("first 250 of 301"), "{message}");
    // The cluster has the project `default`, and those of the first chunk.
    assert_eq!(cluster.ask("project list").as_array().unwrap().len(), 1 + 250);

    cluster.ask("department create later");
    let results = column(&cluster.apply(&manifest), "result");
    assert_eq!(results.iter().filter(|result| *result == "created").count(), 51);
}

#[test]
fn a_dry_run_of_a_long_manifest_sees_its_earlier_objects_and_changes_nothing() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let position = cluster.ask("status")["position"].clone();
    let workload = |name: &str, gpus: u32| {
        format!(
            "- {{kind: Training, name: {name}, project: p0, \
             spec: {{image: i, compute: {{gpuDevicesRequest: {gpus}}}}}}}\n"
        )
    };
    // Every workload needs the manifest's first project, and the first workload fills the node.
    let mut manifest = projects_manifest(1_200);
    manifest += &workload("fits", 8);
    for number in 0..2_000 {
        manifest += &workload(&format!("w{number}"), 1);
    }

    let dry_run = cluster.command("apply -f - --dry-run -o json");
    let output = run_with_input(dry_run, manifest.as_bytes());
    let previews: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(previews[1_200]["nodes"], json!(["node-1"]));
    assert_eq!(previews[3_200]["reason"]["code"], "no-room");
    assert_eq!(cluster.ask("status")["position"], position);
}

#[test]
fn wrong_usage_exits_2_and_a_missing_cluster_says_how_to_get_one() {
    let run_without_cluster = |line: &str| {
        let mut command = Command::new(ALLOT);
        command.args(line.split(' ')).env("ALLOT_CONFIG", "/no/such/admin.json");
        command.output().unwrap()
    };
    for line in [
        "workload list --at teatime -o json",
        "training submit w --priority urgent -o json",
        "-o json up --replicas 2",
    ] {
        let output = run_without_cluster(line);
        assert_eq!(output.status.code(), Some(2), "{line}");
        let error: Value = serde_json::from_slice(&output.stderr).unwrap();
        assert_eq!(error["code"], "invalid");
    }

    let (code, message) = refusal_of(&run_without_cluster("status -o json"));
    assert_eq!(code, "unauthenticated", "{message}");
    assert!(message.contains("allot up"), "{message}");
}

#[test]
fn the_demo_ends_by_showing_the_cluster_before_its_preemption_and_leaves_no_files() {
    let scratch = tempfile::tempdir().unwrap();
    let output = Command::new(ALLOT).arg("demo").env("TMPDIR", scratch.path()).output().unwrap();
    let stdout = text(&output.stdout);
    let stderr = text(&output.stderr);
    assert!(output.status.success(), "{stdout}{stderr}");
    assert!(stdout.contains("evicted for team-b/b2"), "{stdout}{stderr}");

    // The last command lists workloads with `--at`. Its rows follow that line and the table's
    // header row.
    let last_listing = stdout.rsplit("--at").next().unwrap();
    let mut names_and_phases = Vec::new();
    for row in last_listing.lines().skip(2) {
        let cells: Vec<_> = row.split_whitespace().collect();
        names_and_phases.push((cells[0], cells[3]));
    }
    assert_eq!(names_and_phases, [("a1", "Running"), ("a2", "Running"), ("b1", "Running")]);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}
