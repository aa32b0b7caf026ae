//! `allot bench` does all that it says. How fast is no test's business.

use std::process::Command;

use super::{
    cluster::{ALLOT, column},
    people::succeeded,
};

#[test]
fn it_runs_each_stage_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut bench = Command::new(ALLOT);
    bench
        .args("-o json bench --nodes 2 --workloads 20 --finished 2 --dir".split(' '))
        .arg(folder.path());
    let stages = succeeded(&bench.output().unwrap());
    assert_eq!(column(&stages, "stage"), ["1 finished", "2 finished", "16 running, 4 waiting"]);
    for figure in ["commandP99Ms", "memoryMib", "restartSeconds"] {
        assert!(
            column(&stages, figure).iter().all(|value| value.parse::<f64>().unwrap() > 0.0),
            "{stages}"
        );
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
