//! Flags that scripts written for Run:ai's command line use. Each one either works, or is refused
//! with a message that says what to use instead.

use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column, refusal_of, text, wait_until};

#[test]
fn wait_for_submit_sets_how_long_a_submission_waits_for_the_cluster() {
    let mut cluster = Cluster::start("--nodes 1 --hollow");
    cluster.stop(Signal::SIGTERM);
    let mut patient = cluster
        .command("training submit patient --wait-for-submit 2m -- true")
        .stdout(Stdio::null())
        .spawn()
        .unwrap();

    let hasty = cluster.run("training submit hasty --wait-for-submit 1s -- true");
    let message = text(&hasty.stderr);
    assert_eq!(hasty.status.code(), Some(3), "{message}");
    assert!(message.contains("within 1 s"), "{message}");
    assert!(message.contains("--command-id"), "{message}");

    // Once this submission gives up, `patient` has waited for longer than the default timeout.
    assert_eq!(cluster.run("training submit usual -- true").status.code(), Some(3));
    cluster.resume();
    assert!(patient.wait().unwrap().success());
    assert_eq!(column(&cluster.ask("workload list"), "name"), ["patient"]);
}

#[test]
fn pod_running_timeout_bounds_the_wait_for_a_workload_and_leaves_it_queued() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    let first = cluster.submit("first -g 1 --pod-running-timeout 1m", "exec sleep 600");
    assert_eq!(first["phase"], "Running");

    // `second` cannot start while `first` holds the only GPU.
    for line in [
        "training submit second -g 1 --pod-running-timeout 1s --wait -- sleep 600",
        "training exec second --pod-running-timeout 1s -- true",
    ] {
        let (code, message) = cluster.refusal(line);
        assert_eq!(code, "conflict", "{message}");
        assert!(message.contains("still Pending after 1 s"), "{message}");
    }

    // With a longer timeout, `exec` waits until the GPU is free.
    let exec = cluster
        .command("training exec second --pod-running-timeout 1m -- echo in")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    cluster.ask("training delete first");
    assert_eq!(text(&exec.wait_with_output().unwrap().stdout), "in\n");

    // The wait also ends for a workload that cannot start, and for one that exits at once.
    let (_, message) =
        cluster.refusal("training submit absent --pod-running-timeout 1m -- /no/such/program");
    assert!(message.contains("failed before it ran (not-started"), "{message}");
    let brief =
        cluster.run("training submit brief --pod-running-timeout 1m --wait -- sh -c 'exit 7'");
    assert_eq!(brief.status.code(), Some(7), "{}", text(&brief.stderr));
}

#[test]
fn a_list_accepts_json_yaml_and_table_as_flags() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.submit("w", "true");
    cluster.wait_for_phase("Running", "w");
    for format in ["json", "yaml", "table"] {
        let with_format_flag = cluster.print(&format!("training list --{format}"));
        let with_output_option = cluster.print(&format!("training list -o {format}"));
        assert_eq!(with_format_flag, with_output_option);
    }

    // `--json` applies to errors too.
    assert_eq!(refusal_of(&cluster.run("workload list --json -p absent")).0, "not-found");

    // A command that names two formats is refused. `Cluster::refusal` adds `-o json` to this one.
    let (_, message) = cluster.refusal("workload list --yaml");
    assert!(message.contains("two formats"), "{message}");
    assert_eq!(cluster.run("workload list --json --yaml").status.code(), Some(2));
}

#[test]
fn describe_shows_the_workloads_events_and_none_of_an_earlier_one_with_the_same_name() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.submit("w", "true");
    cluster.ask("training delete w");
    wait_until("the workload to be deleted", || cluster.ask("workload list") == json!([]));

    cluster.submit("w", "true");
    let id = cluster.wait_for_phase("Running", "w")["id"].take();
    let position_while_running = cluster.ask("status")["position"].take();
    cluster.ask("training suspend w");
    cluster.wait_for_phase("Stopped", "w");

    let describe = |flags: &str| cluster.ask(&format!("training describe w {flags}"));
    let event_types = |flags: &str| column(&describe(flags)["events"], "type");
    let all = event_types("--events");
    let earlier = event_types(&format!("--events --at {position_while_running}"));

    // The only submission among the events is the first event.
    assert_eq!(all.iter().rposition(|event| event == "workload-submitted"), Some(0), "{all:?}");
    assert!(all.starts_with(&earlier), "{all:?} {earlier:?}");
    assert_eq!(all[earlier.len()], "workload-suspended", "{all:?} {earlier:?}");

    assert_eq!(event_types("--event-limit 2"), all[all.len() - 2..]);
    assert_eq!(describe("--events")["id"], id);
    assert_eq!(describe("--events=false")["events"], Value::Null);
    assert!(cluster.print("training describe w --events").contains("workload-suspended"));
}

#[test]
fn a_flag_without_a_counterpart_is_refused_with_what_to_use_instead() {
    let cluster = Cluster::start("--nodes 1 --hollow");

    // These values ask for what Allot does anyway, so they are accepted.
    let supported = "--restart-policy OnFailure --master-restart-policy OnFailure \
                     --gpu-compute-mode time-slicing";
    let submitted = cluster.ask(&format!("pytorch submit w {supported} -- true"));
    assert_eq!(submitted["spec"]["restartPolicy"], "OnFailure");

    for (line, advice) in [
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
        let output = cluster.run(line);
        let errors = text(&output.stderr);
        assert!(!output.status.success(), "{line}: {errors}");
        assert!(errors.contains(advice), "{line}: {errors}");
    }
}
