//! A writer that is busy for longer than its lease lasts keeps the lease.

use std::{ptr::null_mut, thread::sleep, time::Duration};

use nix::{
    libc::{self, c_void},
    sys::wait::{WaitPidFlag, waitpid},
    unistd::Pid,
};

use super::{
    cluster::{Background, Cluster, column},
    tools::all_work,
};

/// Holds up only the process's main thread, as a long scheduling pass does to a control service.
#[allow(unsafe_code, reason = "only ptrace can stop one thread of another process")]
fn hold_main_thread(pid: i32, duration: Duration) {
    // SAFETY: none of these requests reads or writes memory.
    let ptrace = |request| {
        assert_eq!(
            unsafe { libc::ptrace(request, pid, null_mut::<c_void>(), null_mut::<c_void>()) },
            0
        )
    };
    ptrace(libc::PTRACE_SEIZE);
    ptrace(libc::PTRACE_INTERRUPT);
    waitpid(Pid::from_raw(pid), Some(WaitPidFlag::__WALL)).unwrap();
    sleep(duration);
    ptrace(libc::PTRACE_DETACH);
}

#[test]
fn a_slow_scheduling_pass_costs_neither_the_lease_nor_a_node() {
    // Tracing may need root.
    if !all_work("a slow scheduling pass", &["unshare --mount true"]) {
        return;
    }
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply("{kind: Cluster, name: default, settings: {nodeNotReadyAfter: 7s}}");
    let mut standby =
        cluster.command("control --name control-2 --config state/config/control.json");
    let _standby = Background(standby.spawn().unwrap());
    cluster.pid_of("control-2");

    hold_main_thread(cluster.pid_of("control-1"), Duration::from_secs(9));
    cluster.ask("project create afterwards");
    let events = column(&cluster.ask("history"), "type");
    assert_eq!(events.iter().filter(|kind| *kind == "writer-elected").count(), 1, "{events:?}");
    assert!(!events.contains(&"node-not-ready".to_owned()), "{events:?}");
}
