//! Sweeps, dependencies, restarts and time limits, with real processes.

use allot_bus_schemas::units::parse_time;
use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column, text, wait_until};

#[test]
fn a_failed_run_stops_no_other_run_of_its_sweep_but_fails_the_sweep_and_its_dependant() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit(
        "sweep -g 1 --runs 5 --parallelism 2 --backoff-limit 1",
        "echo $ALLOT_INDEX | tee -a runs; [ $JOB_COMPLETION_INDEX != 1 ] || exit 7",
    );
    cluster.submit("next --after sweep", "touch ran");
    let sweep = cluster.wait_for_phase("Failed", "sweep");

    // Every index ran, and the failing one was retried once.
    let mut runs = cluster.lines("runs", 6);
    runs.sort();
    assert_eq!(runs, ["0", "1", "1", "2", "3", "4"]);
    assert_eq!(
        sweep["reason"]["message"],
        "1 of its 5 runs failed, the first being 1, which exited with status 7"
    );
    assert_eq!(sweep["exitCode"], 7);
    assert_eq!(sweep["members"]["completed"], 4);
    assert_eq!(
        column(&sweep["pods"], "name"),
        ["sweep-0", "sweep-1", "sweep-2", "sweep-3", "sweep-4"]
    );
    assert_eq!(cluster.print("training logs sweep --pod sweep-3"), "3\n");

    // The dependant fails without running.
    assert_eq!(cluster.wait_for_phase("Failed", "next")["reason"]["code"], "dependency-failed");
    assert!(!cluster.path("ran").exists());

    // The sweep is listed as one workload, whose history covers all of its runs.
    assert_eq!(column(&cluster.ask("training list"), "name"), ["sweep", "next"]);
    let history = cluster.ask("history --entity-type workload --entity-name sweep");
    assert!(column(&history, "message").contains(&"member 3: pod 0 started".to_owned()));
    assert_eq!(cluster.ask("replay")["matchesLive"], true);

    assert_eq!(cluster.refusal("training submit x --after absent -- true").0, "not-found");
}

#[test]
fn a_history_with_a_sweep_a_dependant_and_a_model_can_be_simulated() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("sweep -g 1 --runs 3 --parallelism 2", "true");
    cluster.submit("next -g 1 --after sweep", "true");
    cluster.wait_for_phase("Completed", "next");
    cluster
        .ask("inference submit model -g 1 --replicas 2 --preemptibility preemptible -- sleep 600");
    cluster.ask("inference delete model");
    wait_until("the model to be deleted", || cluster.ask("inference list") == json!([]));

    // The six workloads are the sweep's three runs, the dependant and the two replicas.
    let report = cluster.ask("simulate --from-history").to_string();
    assert!(report.contains(r#""workloads":6"#), "{report}");
    assert!(!report.contains("refused\":[{"), "{report}");
}

#[test]
fn always_restarts_a_job_after_a_pause_even_on_success_and_on_failure_stops_at_success() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("w --restart-policy Always", "echo $ALLOT_ATTEMPT >> runs");
    assert_eq!(cluster.lines("runs", 2)[..2], ["1", "2"]);
    wait_until("the pause before a restart", || {
        cluster.ask("workload why w")["reason"]["code"] == "restarting"
    });

    cluster.submit("flaky --restart-policy OnFailure", "[ $ALLOT_ATTEMPT = 3 ]");
    assert_eq!(cluster.wait_for_phase("Completed", "flaky")["retries"], 2);
}

#[test]
fn a_time_limit_fails_a_job_but_only_stops_a_workspace_and_gives_a_start_estimate() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.ask("workspace submit lab --preemptible --time-limit 1s -- sleep 600");
    let job = cluster.run(
        "training submit job --time-limit 1s --auto-deletion-time-after-completion 5s --wait \
         -- sleep 600",
    );
    assert_eq!(job.status.code(), Some(1));
    assert_eq!(cluster.wait_for_phase("Stopped", "lab")["reason"]["code"], "time-limit");
    wait_until("the job to be deleted", || {
        column(&cluster.ask("workload list"), "name") == ["lab"]
    });

    // A job that waits for the only GPU is expected to start when the holder's time limit ends.
    cluster.submit("first -g 1 --time-limit 1h", "exec sleep 600");
    let first = cluster.wait_for_phase("Running", "first");
    let second = cluster.submit("second -g 1", "true");
    let time_ms = |time: &Value| parse_time(time.as_str().unwrap()).unwrap();
    assert_eq!(time_ms(&second["estimatedStartAt"]), time_ms(&first["firstStartedAt"]) + 3_600_000);
    assert!(cluster.print("workload why second").contains("Room for it by"));
}

#[test]
fn waiting_gives_the_status_of_a_job_that_is_deleted_at_once_and_names_the_pod_that_failed() {
    let cluster = Cluster::start("--nodes 1");
    for status in [0, 7] {
        let job = cluster.run(&format!(
            "training submit w{status} --auto-deletion-time-after-completion 0s --wait \
             -- sh -c 'exit {status}'"
        ));
        assert_eq!(job.status.code(), Some(status));
    }

    let gang = cluster.run(
        "pytorch submit gang --workers 2 --wait -- sh -c '[ $RANK = 2 ] && exit 5; sleep 600'",
    );
    assert_eq!(gang.status.code(), Some(5));
    assert!(text(&gang.stderr).contains("--pod 2"));

    // The pod runs as the test's user, so this job fails exactly when the test runs as root.
    let non_root = cluster.run("training submit careful --run-as-non-root --wait -- true");
    assert_eq!(non_root.status.success(), !nix::unistd::geteuid().is_root());
}
