//! With three of everything, losing any one part loses nothing, repeats nothing, and stops no work.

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

use futures_util::TryStreamExt;
use nix::sys::signal::Signal;

use super::cluster::{Cluster, column, is_alive, signal, wait_for, wait_until};

impl Cluster {
    /// The name and the process of the one that leads, where the kind has leaders.
    fn first_of(&self, kind: &str) -> (String, i32) {
        wait_for(kind, || {
            let status: serde_json::Value =
                serde_json::from_slice(&self.run("-o json status").stdout).ok()?;
            let leads = |part: &&serde_json::Value| {
                part["leader"] == true || !["bus", "control"].contains(&kind)
            };
            let parts = status["components"]
                .as_array()?
                .iter()
                .filter(|part| part["kind"] == kind)
                .filter(leads);
            let mut named = parts.map(|part| {
                (part["name"].as_str().unwrap().into(), part["pid"].as_i64().unwrap() as i32)
            });
            named.find(|(_, pid)| is_alive(*pid))
        })
    }
}

/// Thaws the process, and stops the submitter, also when the test fails.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn killing_or_freezing_any_leader_loses_and_repeats_nothing() {
    let cluster = Cluster::start("--nodes 1 --replicas 3 --trust robot");
    let robot = cluster.robot("robot", "ai-practitioner", "project/default");
    cluster.submit("steady", "echo $$ >> steady; exec sleep 600");
    let steady = cluster.pid_in("steady");
    let (acknowledged, is_over) = (Mutex::new(BTreeSet::new()), AtomicBool::new(false));
    let count = || acknowledged.lock().unwrap().len();
    thread::scope(|scope| {
        let _end = Finally(|| is_over.store(true, Relaxed));
        scope.spawn(|| {
            for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
                let line = format!(
                    "training submit j{number} --working-dir . -- sh -c 'echo j{number} >> ran'"
                );
                // One goes to the servers themselves, and the other through a gateway.
                if (if number % 2 == 0 { cluster.run(&line) } else { robot.run(&line) })
                    .status
                    .success()
                {
                    acknowledged.lock().unwrap().insert(format!("j{number}"));
                }
                thread::sleep(Duration::from_millis(100));
            }
        });
        let killed =
            ["control", "bus", "projections", "gateway"].map(|kind| (kind, Signal::SIGKILL));
        for (kind, how) in
            killed.into_iter().chain(["control", "bus"].map(|kind| (kind, Signal::SIGSTOP)))
        {
            let (name, pid) = cluster.first_of(kind);
            signal(pid, how);
            let _thaw = Finally(|| {
                if how == Signal::SIGSTOP {
                    signal(pid, Signal::SIGCONT)
                }
            });
            let goal = count() + 4;
            wait_until(&format!("commands after {how} of {name}"), || count() >= goal);
        }
    });

    let jobs = wait_for("every job to end", || {
        let all: serde_json::Value =
            serde_json::from_slice(&cluster.run("-o json workload list").stdout).ok()?;
        (column(&all, "phase").iter().filter(|phase| *phase != "Completed").count() == 1)
            .then_some(all)
    });
    let mut names: Vec<_> =
        column(&jobs, "name").into_iter().filter(|name| name != "steady").collect();
    let mut ran = cluster.lines("ran", names.len());
    names.sort();
    ran.sort();
    assert_eq!(ran, names);
    assert!(acknowledged.lock().unwrap().is_subset(&names.into_iter().collect()));
    assert!(is_alive(steady) && cluster.lines("steady", 1).len() == 1);
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
}

#[tokio::test]
async fn every_stream_has_three_copies_and_a_server_that_lost_its_disk_catches_up() {
    let mut cluster = Cluster::start("--nodes 1 --replicas 3");
    fs::create_dir(cluster.path("code")).unwrap();
    fs::write(cluster.path("code/note"), "kept\n").unwrap();
    cluster.ask("channel set hook --scope account --webhook http://127.0.0.1:1/");
    assert_eq!(cluster.print("training submit before --upload code --wait -- cat note"), "kept\n");
    let log = cluster.log().await;
    // The bus gives no list while a new stream has yet to elect its leader.
    let all_five = async {
        loop {
            match log
                .jetstream
                .streams()
                .map_ok(|own| own.config.num_replicas)
                .try_collect::<Vec<_>>()
                .await
            {
                Ok(copies) if copies.len() >= 5 => break copies,
                _ => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    };
    assert_eq!(tokio::time::timeout(Duration::from_secs(120), all_five).await.unwrap(), [3; 5]);

    cluster.stop(Signal::SIGTERM);
    fs::remove_dir_all(cluster.layout.of_replica("bus", 1)).unwrap();
    assert!(
        cluster
            .refusal("up --port 0 --dir state --nodes 1 --replicas 1")
            .1
            .contains("made with --replicas 3")
    );
    cluster.flags = "--nodes 1".into();
    cluster.resume();
    assert_eq!(cluster.print("training submit after --wait -- echo done"), "done\n");
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["before", "after"]);
    let kinds = column(&cluster.ask("status")["components"], "kind");
    let counts = ["bus", "control", "projections", "gateway"]
        .map(|kind| kinds.iter().filter(|own| *own == kind).count());
    assert_eq!(counts, [3; 4]);
}
