//! The writer (the control service that leads) keeps its lease even while it is busy for longer
//! than the lease lasts.

use std::{ptr::null_mut, thread::sleep, time::Duration};

use nix::{
    libc::{self, c_void},
    sys::wait::{WaitPidFlag, waitpid},
    unistd::Pid,
};

use super::{
    cluster::{Background, Cluster, column},
    tools::can_run,
};

/// Pauses a process's main thread while its other threads run on. A long scheduling pass has the
/// same effect on a control service.
#[allow(unsafe_code, reason = "only ptrace can stop one thread of another process")]
fn pause_main_thread(pid: i32, duration: Duration) {
    let ptrace = |request| {
        let null = null_mut::<c_void>();
        // SAFETY: None of the three requests below reads or writes memory.
        let result = unsafe { libc::ptrace(request, pid, null, null) };
        assert_eq!(result, 0);
    };
    ptrace(libc::PTRACE_SEIZE);
    ptrace(libc::PTRACE_INTERRUPT);
    waitpid(Pid::from_raw(pid), Some(WaitPidFlag::__WALL)).unwrap();
    sleep(duration);
    ptrace(libc::PTRACE_DETACH);
}

#[test]
fn a_slow_scheduling_pass_neither_loses_the_lease_nor_marks_a_node_not_ready() {
    // `ptrace` may need root, and `unshare` serves as a test for that.
    if !can_run("a slow scheduling pass", &["unshare --mount true"]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply("{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 7s}}");
    // This standby would take over if the lease expired.
    let mut standby =
        cluster.command("control --name control-2 --config state/config/control.json");
    let _standby = Background(standby.spawn().unwrap());
    cluster.pid_of("control-2");

    pause_main_thread(cluster.pid_of("control-1"), Duration::from_secs(9));

    cluster.ask("project create afterwards");
    let events = column(&cluster.ask("history"), "type");
    let elections = events.iter().filter(|event| *event == "writer-elected").count();
    assert_eq!(elections, 1, "{events:?}");
    assert!(!events.contains(&"node-not-ready".to_owned()), "{events:?}");
}
