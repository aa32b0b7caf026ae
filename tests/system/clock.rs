//! When the clock jumps forward, no job is ended, no key expires and the gap is not billed.
//!
//! libfaketime moves the clock of every Allot process, as if their host's clock had jumped. The
//! NATS server still reads the real clock.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::parse_time;
use nix::sys::signal::Signal;

use super::{
    cluster::{Cluster, column, wait_until},
    tools::can_run,
};

/// This offset is far beyond both the job's time limit and the key's lifetime.
const JUMP: &str = "+400d";

/// Starts a job with a time limit and creates a key that expires, and checks that both survive a
/// jump of the clock. `jump` must make the clock jump, and is given a function that sets the
/// clock's offset.
fn assert_survives(jump: impl FnOnce(&mut Cluster, &dyn Fn(&str))) {
    if !can_run("a jump of the clock", &["faketime --version"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let offset_file = folder.path().join("offset");
    // The file must be replaced atomically, because each process reads it whenever it needs the
    // time.
    let set_clock =
        |offset: &str| allot_client::write_private(&offset_file, offset.as_bytes()).unwrap();
    set_clock("+0");
    let variables = [
        ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"),
        ("FAKETIME_TIMESTAMP_FILE", offset_file.to_str().unwrap()),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ];
    let mut cluster = Cluster::start_with("--nodes 1 --hollow", &variables);
    cluster.ask("access-key create laptop --valid-for 30d");
    cluster.ask("training submit limited -g 1 --time-limit 2h -- true");
    cluster.wait_for_phase("Running", "limited");

    // While the clock is wrong, the services warn of it and still take commands.
    jump(&mut cluster, &set_clock);
    let warnings = || cluster.ask("status")["warnings"].to_string();
    let is_reported = |service: &str| warnings().contains(&format!("{service} is 400d ahead"));
    wait_until("the jump to be noticed", || {
        is_reported("control-1") && is_reported("projections-1")
    });
    cluster.ask("project create meanwhile");
    assert_unharmed(&cluster);

    set_clock("+0");
    wait_until("the warning to go", || warnings() == "[]");
    cluster.ask("project create afterwards");
    assert_unharmed(&cluster);
}

#[track_caller]
fn assert_unharmed(cluster: &Cluster) {
    cluster.wait_for_phase("Running", "limited");
    assert_eq!(column(&cluster.ask("access-key list"), "name"), ["laptop"]);

    // The wrong time has reached neither the log nor the consumption report.
    let last_event_time = column(&cluster.ask("history"), "time").pop().unwrap();
    assert!(parse_time(&last_event_time).unwrap() < wall_clock() + 60_000, "{last_event_time}");
    let report = cluster.ask("report consumption --by total --since 1");
    let gpu_hours = report[0]["gpuHours"].as_f64();
    assert!(gpu_hours.is_some_and(|hours| 0.0 < hours && hours < 1.0), "{report}");
}

#[test]
fn a_jump_while_the_services_run_does_no_harm() {
    assert_survives(|_, set_clock| set_clock(JUMP));
}

#[test]
fn a_jump_before_the_services_start_does_no_harm() {
    assert_survives(|cluster, set_clock| {
        cluster.stop(Signal::SIGTERM);
        set_clock(JUMP);
        cluster.resume();
    });
}
