//! The flags that scripts for Run:ai have. Each works, or is refused with what to use instead.

use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column, refusal_of, text, wait_until};

#[test]
fn a_submission_waits_for_the_cluster_as_long_as_it_is_told_to() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.stop(Signal::SIGTERM);
    let mut patient = cluster.command("training submit patient --wait-for-submit 2m -- true");
    let mut patient = patient.stdout(Stdio::null()).spawn().unwrap();
    let hasty = cluster.run("training submit hasty --wait-for-submit 1s -- true");
    let message = text(&hasty.stderr);
    assert_eq!(hasty.status.code(), Some(3), "{message}");
    assert!(message.contains("within 1 s") && message.contains("--command-id"), "{message}");
    // It has outlasted one that gives up in the usual time.
    assert_eq!(cluster.run("training submit usual -- true").status.code(), Some(3));
    cluster.resume();
    assert!(patient.wait().unwrap().success());
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["patient"]);
}

#[test]
fn the_wait_for_a_workload_to_run_is_bounded_and_leaves_it_queued() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    assert_eq!(
        cluster.submit("first -g 1 --pod-running-timeout 1m", "exec sleep 600")["phase"],
        "Running"
    );
    for line in [
        "training submit second -g 1 --pod-running-timeout 1s --wait -- sleep 600",
        "training exec second --pod-running-timeout 1s -- true",
    ] {
        let (code, message) = cluster.refusal(line);
        assert!(code == "conflict" && message.contains("still Pending after 1 s"), "{message}");
    }
    let mut visit = cluster.command("training exec second --pod-running-timeout 1m -- echo in");
    let visit = visit.stdout(Stdio::piped()).spawn().unwrap();
    cluster.ask("training delete first");
    assert_eq!(text(&visit.wait_with_output().unwrap().stdout), "in\n");

    let (_, message) =
        cluster.refusal("training submit absent --pod-running-timeout 1m -- /no/such/program");
    assert!(message.contains("failed before it ran (not-started"), "{message}");
    let brief =
        cluster.run("training submit brief --pod-running-timeout 1m --wait -- sh -c 'exit 7'");
    assert_eq!(brief.status.code(), Some(7), "{}", text(&brief.stderr));
}

#[test]
fn a_list_takes_its_format_as_a_flag_of_its_own() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.submit("w", "true");
    cluster.reach("Running", "w");
    for format in ["json", "yaml", "table"] {
        let [short, long] =
            ["--", "-o "].map(|flag| cluster.print(&format!("training list {flag}{format}")));
        assert_eq!(short, long);
    }
    assert_eq!(refusal_of(&cluster.run("workload list --json -p absent")).0, "not-found");
    assert!(cluster.refusal("workload list --yaml").1.contains("two formats"));
    assert_eq!(cluster.run("workload list --json --yaml").status.code(), Some(2));
}

#[test]
fn a_description_has_the_workloads_own_events_and_none_of_an_earlier_namesake() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.submit("w", "true");
    cluster.ask("training delete w");
    wait_until("it to go", || cluster.ask("workload list") == json!([]));
    cluster.submit("w", "true");
    let id = cluster.reach("Running", "w")["id"].take();
    let position = cluster.ask("status")["position"].take();
    cluster.ask("training suspend w");
    cluster.reach("Stopped", "w");

    let describe = |flags: &str| cluster.ask(&format!("training describe w {flags}"));
    let types = |flags: &str| column(&describe(flags)["events"], "type");
    let (all, earlier) = (types("--events"), types(&format!("--events --at {position}")));
    assert_eq!(all.iter().rposition(|own| own == "workload-submitted"), Some(0), "{all:?}");
    assert!(
        all.starts_with(&earlier) && all[earlier.len()] == "workload-suspended",
        "{all:?} {earlier:?}"
    );
    assert_eq!(types("--event-limit 2"), all[all.len() - 2..]);
    assert_eq!(
        (&describe("--events")["id"], &describe("--events=false")["events"]),
        (&id, &Value::Null)
    );
    assert!(cluster.print("training describe w --events").contains("workload-suspended"));
}

#[test]
fn what_has_no_counterpart_is_refused_with_what_to_use_instead() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    let alike = "--restart-policy OnFailure --master-restart-policy OnFailure --gpu-compute-mode time-slicing";
    assert_eq!(
        cluster.ask(&format!("pytorch submit w {alike} -- true"))["spec"]["restartPolicy"],
        "OnFailure"
    );
    for (line, instead) in [
        ("pytorch submit --master-restart-policy OnFailure -- true", "use --restart-policy"),
        (
            "pytorch submit --restart-policy Always --master-restart-policy Never -- true",
            "use --restart-policy",
        ),
        ("training submit --gpu-compute-mode sm-sharing -- true", "use --mig-profile"),
        ("training submit --wait-for-submit 1h -- true", "at most 10m"),
        ("training logs w --timestamps", "have the program print them"),
        ("training logs w --since 5m", "--tail"),
        ("training logs w --since-time 2026-03-01T12:00:00Z", "--tail"),
    ] {
        let done = cluster.run(line);
        assert!(
            !done.status.success() && text(&done.stderr).contains(instead),
            "{line}: {}",
            text(&done.stderr)
        );
    }
}
