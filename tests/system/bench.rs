//! Checks that `allot bench` runs and reports its figures. No test judges how good they are.

use std::process::Command;

use super::{
    cluster::{ALLOT, column},
    people::succeeded,
};

#[test]
fn the_benchmark_runs_each_stage_and_leaves_no_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut bench = Command::new(ALLOT);
    bench.args("-o json bench --nodes 2 --workloads 20 --finished 2 --dir".split(' '));
    bench.arg(folder.path());
    let stages = succeeded(&bench.output().unwrap());

    assert_eq!(column(&stages, "stage"), ["1 finished", "2 finished", "16 running, 4 waiting"]);
    for figure in ["commandP99Ms", "memoryMib", "restartSeconds"] {
        for value in column(&stages, figure) {
            assert!(value.parse::<f64>().unwrap() > 0.0, "{stages}");
        }
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
