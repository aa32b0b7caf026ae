//! `allot agent self-test`.

use serde_json::Value;

use super::with_cuda;
use crate::system::{
    agent::machine::Machine,
    cluster::{column, text},
};

/// Its exit status, its results, and its details.
fn self_test(machine: &Machine) -> (Option<i32>, Vec<String>, Vec<String>) {
    let done = machine.agent_command("n", "self-test -o json").output().unwrap();
    let trials: Value =
        serde_json::from_slice(&done.stdout).unwrap_or_else(|_| panic!("{}", text(&done.stderr)));
    assert_eq!(
        column(&trials, "check"),
        ["discovery", "isolation", "cooperative-limits", "time-slicing", "swap"]
    );
    assert!(!machine.path("n/self-test").exists());
    (done.status.code(), column(&trials, "result"), column(&trials, "detail"))
}

#[test]
fn it_passes_where_all_works() {
    with_cuda(2, "", &[], |machine| {
        let (status, results, details) = self_test(machine);
        assert!(status == Some(0) && results == ["passed"; 5], "{details:#?}");
    });
}

#[test]
fn it_says_what_fails_and_what_it_could_not_try() {
    with_cuda(1, "", &[], |machine| {
        machine.set("fail-Checkpoint", "");
        let (status, results, details) = self_test(machine);
        assert!(
            status == Some(1)
                && results[4] == "failed"
                && details[4].contains("cuCheckpointProcessCheckpoint"),
            "{details:#?}"
        );

        machine.set(&format!("gpu0/processes/{}", std::process::id()), 1);
        let (status, results, details) = self_test(machine);
        assert_eq!(
            (status, results),
            (
                Some(1),
                ["failed", "skipped", "skipped", "skipped", "skipped"].map(String::from).into()
            )
        );
        assert!(details[0].contains("drain the node first"), "{details:?}");
    });
}
