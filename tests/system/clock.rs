//! A forward jump of the clock ends no job, deletes no key and is not billed.
//!
//! libfaketime moves the clock of every Allot process, as if their host's had jumped. The bus reads the real one.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::parse_time;
use nix::sys::signal::Signal;

use super::{
    cluster::{Cluster, column, wait_until},
    tools::all_work,
};

const JUMP: &str = "+400d";

/// Runs a job with a time limit beside a key that expires, and lets `jump` move the clock.
fn survives(jump: impl FnOnce(&mut Cluster, &dyn Fn(&str))) {
    if !all_work("a jump of the clock", &["faketime --version"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let offset = folder.path().join("offset");
    // Replaced whole, since every process reads it each time that it asks for the time.
    let set_clock = |text: &str| allot_client::write_private(&offset, text.as_bytes()).unwrap();
    set_clock("+0");
    let variables = [
        ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"),
        ("FAKETIME_TIMESTAMP_FILE", offset.to_str().unwrap()),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ];
    let mut cluster = Cluster::start_with("--nodes 1 --hollow", &variables);
    cluster.ask("access-key create laptop --valid-for 30d");
    cluster.ask("training submit limited -g 1 --time-limit 2h -- true");
    cluster.reach("Running", "limited");

    jump(&mut cluster, &set_clock);
    let warnings = |cluster: &Cluster| cluster.ask("status")["warnings"].to_string();
    wait_until("the jump to be noticed", || {
        ["control-1", "projections-1"]
            .iter()
            .all(|name| warnings(&cluster).contains(&format!("{name} is 400d ahead")))
    });
    cluster.ask("project create meanwhile");
    assert_unharmed(&cluster);

    set_clock("+0");
    wait_until("the warning to go", || warnings(&cluster) == "[]");
    cluster.ask("project create afterwards");
    assert_unharmed(&cluster);
}

#[track_caller]
fn assert_unharmed(cluster: &Cluster) {
    cluster.reach("Running", "limited");
    assert_eq!(column(&cluster.ask("access-key list"), "name"), ["laptop"]);
    let newest = column(&cluster.ask("history"), "time").pop().unwrap();
    assert!(parse_time(&newest).unwrap() < wall_clock() + 60_000, "{newest}");
    let report = cluster.ask("report consumption --by total --since 1");
    assert!(
        report[0]["gpuHours"].as_f64().is_some_and(|hours| 0.0 < hours && hours < 1.0),
        "{report}"
    );
}

#[test]
fn a_jump_while_the_services_run_does_no_harm() {
    survives(|_, set_clock| set_clock(JUMP));
}

#[test]
fn a_jump_before_the_services_start_does_no_harm() {
    survives(|cluster, set_clock| {
        cluster.stop(Signal::SIGTERM);
        set_clock(JUMP);
        cluster.resume();
    });
}
