//! `allot agent self-test`, which tries each GPU feature on a node.

use serde_json::Value;

use super::with_cuda;
use crate::system::{
    agent::machine::Machine,
    cluster::{column, text},
};

/// What the self-test reported. Each list has one entry for each of its five checks.
struct Report {
    exit_code: Option<i32>,
    results: Vec<String>,
    details: Vec<String>,
}

/// Runs the self-test, and checks that it lists all five checks and leaves no files behind.
fn run_self_test(machine: &Machine) -> Report {
    let output = machine.agent_command("n", "self-test -o json").output().unwrap();
    let checks: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
    assert_eq!(
        column(&checks, "check"),
        ["discovery", "isolation", "cooperative-limits", "time-slicing", "swap"]
    );
    assert!(!machine.path("n/self-test").exists());
    Report {
        exit_code: output.status.code(),
        results: column(&checks, "result"),
        details: column(&checks, "detail"),
    }
}

#[test]
fn the_self_test_passes_on_a_node_where_everything_works() {
    with_cuda(2, "", &[], |machine| {
        let Report { exit_code, results, details } = run_self_test(machine);
        assert_eq!(exit_code, Some(0), "{details:#?}");
        assert_eq!(results, ["passed"; 5], "{details:#?}");
    });
}

#[test]
fn the_self_test_says_what_fails_and_what_it_could_not_try() {
    with_cuda(1, "", &[], |machine| {
        // A driver that cannot checkpoint a process fails the last check, which is of swap.
        machine.set("fail-Checkpoint", "");
        let Report { exit_code, results, details } = run_self_test(machine);
        assert_eq!(exit_code, Some(1), "{details:#?}");
        assert_eq!(results[4], "failed", "{details:#?}");
        assert!(details[4].contains("cuCheckpointProcessCheckpoint"), "{details:#?}");

        // While another process uses the GPU, the self-test does not run anything on it.
        machine.set(&format!("gpu0/processes/{}", std::process::id()), 1);
        let Report { exit_code, results, details } = run_self_test(machine);
        assert_eq!(exit_code, Some(1));
        assert_eq!(results, ["failed", "skipped", "skipped", "skipped", "skipped"]);
        assert!(details[0].contains("drain the node first"), "{details:?}");
    });
}
