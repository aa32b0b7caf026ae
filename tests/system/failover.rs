//! With three replicas of each service, the loss of any one replica loses no command, repeats none,
//! and stops no workload.

use std::{
    collections::BTreeSet,
    fs,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use allot_event_log::Log;
use futures_util::TryStreamExt;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::cluster::{Cluster, column, is_alive, signal, wait_for, wait_until};

struct Replica {
    name: String,
    pid: i32,
}

/// Runs a query that may fail while the cluster is failing over.
fn try_query(cluster: &Cluster, line: &str) -> Option<Value> {
    serde_json::from_slice(&cluster.run(&format!("-o json {line}")).stdout).ok()
}

/// Waits for a live replica of this kind. If the kind elects a leader, it waits for the leader.
fn leader_or_any_replica(cluster: &Cluster, kind: &str) -> Replica {
    let has_leader = ["bus", "control"].contains(&kind);
    wait_for(kind, || {
        let status = try_query(cluster, "status")?;
        for component in status["components"].as_array()? {
            if component["kind"] != kind || (has_leader && component["leader"] != true) {
                continue;
            }
            let name = component["name"].as_str().unwrap().to_owned();
            let pid = component["pid"].as_i64().unwrap() as i32;
            if is_alive(pid) {
                return Some(Replica { name, pid });
            }
        }
        None
    })
}

/// Runs a closure when it is dropped, so that the closure also runs if the test fails.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn killing_or_freezing_any_leader_loses_and_repeats_nothing() {
    let cluster = Cluster::start("--nodes 1 --replicas 3 --trust robot");
    let robot = cluster.service_account("robot", "ai-practitioner", "project/default");
    cluster.submit("steady", "echo $$ >> steady; exec sleep 600");
    let steady_pid = cluster.wait_for_pid_file("steady");

    // One thread submits jobs throughout. Each job appends its name to the file `ran`.
    let acknowledged = Mutex::new(BTreeSet::new());
    let should_stop = AtomicBool::new(false);
    let submit_jobs = || {
        let mut number = 0;
        while !should_stop.load(Relaxed) {
            let name = format!("j{number}");
            let line =
                format!("training submit {name} --working-dir . -- sh -c 'echo {name} >> ran'");
            // The administrator connects to the NATS servers, and the robot through a gateway.
            let output = if number % 2 == 0 { cluster.run(&line) } else { robot.run(&line) };
            if output.status.success() {
                acknowledged.lock().unwrap().insert(name);
            }
            thread::sleep(Duration::from_millis(100));
            number += 1;
        }
    };
    let acknowledged_count = || acknowledged.lock().unwrap().len();

    // After each fault, submissions must succeed again.
    thread::scope(|scope| {
        let _stop_submitting = OnDrop(|| should_stop.store(true, Relaxed));
        scope.spawn(submit_jobs);
        for (kind, fault) in [
            ("control", Signal::SIGKILL),
            ("bus", Signal::SIGKILL),
            ("projections", Signal::SIGKILL),
            ("gateway", Signal::SIGKILL),
            ("control", Signal::SIGSTOP),
            ("bus", Signal::SIGSTOP),
        ] {
            let Replica { name, pid } = leader_or_any_replica(&cluster, kind);
            signal(pid, fault);
            let _thaw = OnDrop(|| {
                if fault == Signal::SIGSTOP {
                    signal(pid, Signal::SIGCONT);
                }
            });
            let goal = acknowledged_count() + 4;
            let what = format!("commands after {fault} of {name}");
            wait_until(&what, || acknowledged_count() >= goal);
        }
    });

    let workloads = wait_for("every job to end", || {
        let workloads = try_query(&cluster, "workload list")?;
        let phases = column(&workloads, "phase");
        let unfinished = phases.iter().filter(|phase| *phase != "Completed").count();
        // Only `steady` keeps running.
        if unfinished == 1 { Some(workloads) } else { None }
    });

    // Every listed job ran exactly once, and every acknowledged job is listed.
    let mut listed = column(&workloads, "name");
    listed.retain(|name| name != "steady");
    let mut ran = cluster.lines("ran", listed.len());
    listed.sort();
    ran.sort();
    assert_eq!(ran, listed);
    assert!(acknowledged.lock().unwrap().is_subset(&listed.into_iter().collect()));

    // The long-running workload was never restarted.
    assert!(is_alive(steady_pid));
    assert_eq!(cluster.lines("steady", 1).len(), 1);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

/// Waits until the bus lists at least this many streams, and returns each one's replica count.
async fn replicas_of_streams(log: &Log, stream_count: usize) -> Vec<usize> {
    loop {
        let replica_counts = log.jetstream.streams().map_ok(|stream| stream.config.num_replicas);
        // The bus gives no list while a new stream has yet to elect its leader.
        match replica_counts.try_collect::<Vec<_>>().await {
            Ok(counts) if counts.len() >= stream_count => return counts,
            _ => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

#[tokio::test]
async fn every_stream_has_three_replicas_and_a_server_that_lost_its_disk_catches_up() {
    let mut cluster = Cluster::start("--nodes 1 --replicas 3");
    // The test uses notifications and uploads, so that their streams exist too.
    fs::create_dir(cluster.path("code")).unwrap();
    fs::write(cluster.path("code/note"), "kept\n").unwrap();
    cluster.ask("channel set hook --scope account --webhook http://127.0.0.1:1/");
    assert_eq!(cluster.print("training submit before --upload code --wait -- cat note"), "kept\n");
    let log = cluster.log().await;
    let replicas = tokio::time::timeout(Duration::from_secs(120), replicas_of_streams(&log, 5));
    assert_eq!(replicas.await.unwrap(), [3; 5]);

    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(cluster.layout.of_replica("bus", 1)).unwrap();

    // The state folder records the number of replicas. Another number is refused, and the flag can
    // be left out.
    let (_, message) = cluster.refusal("up --port 0 --dir state --nodes 1 --replicas 1");
    assert!(message.contains("made with --replicas 3"));
    cluster.flags = "--nodes 1".into();
    cluster.resume();

    assert_eq!(cluster.print("training submit after --wait -- echo done"), "done\n");
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["before", "after"]);
    let running_kinds = column(&cluster.ask("status")["components"], "kind");
    for kind in ["bus", "control", "projections", "gateway"] {
        assert_eq!(running_kinds.iter().filter(|running| *running == kind).count(), 3, "{kind}");
    }
}
