//! The command `allot simulate`: its report, its JSON output and its refusals.

use std::{path::Path, process::Command};

use serde_json::{Value, json};

use crate::system::cluster::{ALLOT, refusal_of, run_with_input, text};

fn simulate(scenario: &str) -> std::process::Output {
    let mut command = Command::new(ALLOT);
    command.args(["simulate", "-", "-o", "json"]);
    run_with_input(command, scenario.as_bytes())
}

#[test]
fn the_example_scenario_gives_a_readable_report() {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/examples/scenario.yaml");
    let report = text(&Command::new(ALLOT).arg("simulate").arg(example).output().unwrap().stdout);
    // The rest of the first line gives a real duration, which differs from run to run.
    let (headline, tables) = report.split_once(" The slowest").unwrap();
    insta::assert_snapshot!(format!("{headline}\n{}", tables.split_once('\n').unwrap().1));
}

#[test]
fn json_output_uses_seconds_numbers_steps_from_0_and_omits_deleted_workloads() {
    let output = simulate(
        "steps:
        - {at: 5, apply: {kind: Training, name: second, spec: {compute: {gpuDevicesRequest: 8}}}, \
           runsFor: 0.5}
        - {at: 0, apply: {kind: Training, name: first, spec: {compute: {gpuDevicesRequest: 8}}}}
        - {at: 6, nodeDown: nowhere}
        - {at: 20, delete: {name: first}}",
    );
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let [second] = result["workloads"].as_array().unwrap().as_slice() else { panic!("{result}") };
    let times = ["submittedAt", "firstStartedAt", "finishedAt", "waitedSeconds"]
        .map(|field| second[field].clone());
    assert_eq!(json!(times), json!([5, 20, 20.5, 15]));
    assert_eq!(result["refused"][0]["step"], json!(2));
    assert_eq!(result["refused"][0]["code"], json!("not-found"));
    assert_eq!(result["summary"]["total"]["workloads"], json!(2));
    assert_eq!(result["summary"]["gpuUse"].as_f64(), Some(1.0));
}

#[test]
fn a_faulty_scenario_is_refused_with_its_line() {
    for (scenario, expected) in [
        (
            "nodes: [{}]\nstep: []",
            "line 2: the field \"step\" is not known; did you mean \"steps\"?",
        ),
        ("nodes:\n- {}\n- {gpus: 4}", "line 3: nodes: two nodes would be called n-1"),
        ("nodes:\n- {count: 4000000000}", "line 2: nodes: keep to 50000 nodes"),
        (
            "objects:\n- {kind: Project, name: p, department: nowhere}",
            "line 2: department: there is no department",
        ),
        (
            "steps:\n- {apply: {kind: Training, name: w}, runsFor: []}",
            "line 2: steps: runsFor is empty",
        ),
        (
            "{restartCost: 7200, \
             objects: [{kind: NodePool, name: default, timeBasedFairshare: {window: 1h}},
                {kind: Project, name: a}, {kind: Project, name: b}], steps: [
                {runsFor: 20000, apply: {kind: Training, name: w, project: a, \
                spec: &all {compute: {gpuDevicesRequest: 8}}}},
                {runsFor: 20000, apply: {kind: Training, name: w, project: b, spec: *all}}]}",
            "would never end; give `until`",
        ),
        ("steps:\n- {at: -1, nodeUp: n-1}", "line 2: steps.at"),
        ("steps:\n- {at: 1, nodeUp: n-1, nodeDown: n-1}", "line 2: steps: give a step just one of"),
    ] {
        let (_, message) = refusal_of(&simulate(scenario));
        assert!(message.contains(expected), "{message}");
    }
}
