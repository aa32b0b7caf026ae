//! A restarted workload goes back to the node that has its files.

use super::{Case, nodes};

/// Returns a case in which `w` first runs on `n-2`, and is then suspended and resumed. By that
/// time, the placement strategy alone would choose `n-1`.
fn resumed(spec: &str) -> Case {
    nodes("{count: 2, gpus: 2}")
        .project("a", 4.0)
        .submit(0, "a/brief", 1, "runsFor: 10")
        .submit(0, "a/stays", 1, "")
        .submit(1, "a/w", 1, spec)
        .step("at: 20, suspend: {project: a, name: w}")
        .step("at: 100, resume: {project: a, name: w}")
}

#[test]
fn a_pod_returns_to_its_files_unless_it_has_none_or_that_node_is_down() {
    assert_eq!(resumed("").run().hosts("w"), ["n-2"]);
    assert_eq!(resumed("workingDir: /srv").run().hosts("w"), ["n-1"]);
    assert_eq!(resumed("").step("at: 50, nodeDown: n-2").run().hosts("w"), ["n-1"]);
}

#[test]
fn each_pod_of_a_gang_returns_to_its_own_node() {
    let case = || {
        nodes("{count: 4, gpus: 1}")
            .project("a", 4.0)
            .submit(0, "a/brief", 1, "runsFor: 10")
            .submit(1, "a/gang", 1, "numWorkers: 3")
    };
    assert_eq!(case().run().hosts("gang"), ["n-2", "n-3", "n-4"]);
    assert_eq!(case().step("at: 20, nodeDown: n-3").run().hosts("gang"), ["n-2", "n-1", "n-4"]);
}
