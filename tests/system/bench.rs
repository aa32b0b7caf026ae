//! Checks that `allot bench` runs and reports its figures. No test judges how good they are.

use std::process::Command;

use serde_json::Value;

use super::{
    cluster::{ALLOT, column},
    people::succeeded,
};

/// Returns the stages of a benchmark, which must leave no files behind.
fn bench(flags: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let mut bench = Command::new(ALLOT);
    bench.args(["-o", "json", "bench"]).args(flags.split(' ')).arg("--dir").arg(folder.path());
    let stages = succeeded(&bench.output().unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    stages
}

fn assert_positive(stages: &Value, figure: &str) {
    for value in column(stages, figure) {
        assert!(value.parse::<f64>().unwrap() > 0.0, "{stages}");
    }
}

#[test]
fn the_busy_site_is_the_default_load() {
    let stages = bench("--nodes 9 --seconds 1 --listed 100");

    let names = column(&stages, "stage");
    assert_eq!(
        names[1..4],
        [
            "3 nodes return, 1 at a time",
            "6 nodes return, 200 at a time",
            "20 jobs arrive or end a second"
        ]
    );
    let lists = ["a page by CLI", "a page by REST", "one by CLI", "one by REST"];
    assert_eq!(names[5..], lists.map(|list| format!("{list}, of 100")));
    assert_positive(&stages, "commandP99Ms");
    assert!(stages[3]["restartSeconds"].as_f64().unwrap() > 0.0, "{stages}");
}

#[test]
fn equal_jobs_are_run_to_their_end_and_then_fill_the_cluster() {
    let stages = bench("--nodes 2 --workloads 20 --finished 2");

    assert_eq!(column(&stages, "stage"), ["1 finished", "2 finished", "16 running, 4 waiting"]);
    for figure in ["commandP99Ms", "memoryMib", "restartSeconds"] {
        assert_positive(&stages, figure);
    }
}
