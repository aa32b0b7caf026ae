//! Sweeps, dependencies, restarts and limits, with real processes.

use serde_json::json;

use crate::system::cluster::{Cluster, column, wait_until};

#[test]
fn a_sweep_runs_each_index_and_one_that_fails_stops_no_other_but_fails_its_dependant() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit(
        "sweep -g 1 --runs 5 --parallelism 2 --backoff-limit 1",
        "echo $ALLOT_INDEX | tee -a runs; [ $JOB_COMPLETION_INDEX != 1 ] || exit 7",
    );
    cluster.submit("next --after sweep", "touch ran");
    let sweep = cluster.reach("Failed", "sweep");
    let mut runs = cluster.lines("runs", 6);
    runs.sort();
    assert_eq!(runs, ["0", "1", "1", "2", "3", "4"]);
    assert_eq!(
        sweep["reason"]["message"],
        "1 of its 5 runs failed, the first being 1, which exited with status 7"
    );
    assert_eq!((&sweep["exitCode"], &sweep["members"]["completed"]), (&json!(7), &json!(4)));
    assert_eq!(
        column(&sweep["pods"], "name"),
        ["sweep-0", "sweep-1", "sweep-2", "sweep-3", "sweep-4"]
    );
    assert_eq!(cluster.print("training logs sweep --pod sweep-3"), "3\n");
    assert_eq!(
        (&cluster.reach("Failed", "next")["reason"]["code"], cluster.path("ran").exists()),
        (&json!("dependency-failed"), false)
    );

    assert_eq!(column(&cluster.ask("training list"), "name"), ["sweep", "next"]);
    assert!(
        column(&cluster.ask("history --entity-type workload --entity-name sweep"), "message")
            .contains(&"member 3: pod 0 started".to_owned())
    );
    assert_eq!(cluster.ask("replay")["matchesLive"], true);
    assert_eq!(cluster.refusal("training submit x --after absent -- true").0, "not-found");
}

#[test]
fn history_with_sets_and_dependants_can_be_run_again() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("sweep -g 1 --runs 3 --parallelism 2", "true");
    cluster.submit("next -g 1 --after sweep", "true");
    cluster.reach("Completed", "next");
    cluster
        .ask("inference submit model -g 1 --replicas 2 --preemptibility preemptible -- sleep 600");
    cluster.ask("inference delete model");
    wait_until("it to go", || cluster.ask("inference list") == json!([]));
    let printed = cluster.ask("simulate --from-history").to_string();
    assert!(printed.contains(r#""workloads":6"#) && !printed.contains("refused\":[{"), "{printed}");
}

#[test]
fn always_starts_it_again_after_a_pause_even_when_it_ends_well() {
    let cluster = Cluster::start("--nodes 1");
    cluster.submit("w --restart-policy Always", "echo $ALLOT_ATTEMPT >> runs");
    assert_eq!(cluster.lines("runs", 2)[..2], ["1", "2"]);
    wait_until("its pause", || cluster.ask("workload why w")["reason"]["code"] == "restarting");

    cluster.submit("flaky --restart-policy OnFailure", "[ $ALLOT_ATTEMPT = 3 ]");
    assert_eq!(cluster.reach("Completed", "flaky")["retries"], 2);
}

#[test]
fn a_time_limit_fails_a_job_but_only_stops_a_workspace_and_gives_an_estimate() {
    let cluster = Cluster::start("--nodes 1 --gpus 1");
    cluster.ask("workspace submit lab --preemptible --time-limit 1s -- sleep 600");
    assert_eq!(
        cluster
            .run("training submit job --time-limit 1s --auto-deletion-time-after-completion 5s --wait -- sleep 600")
            .status
            .code(),
        Some(1)
    );
    assert_eq!(cluster.reach("Stopped", "lab")["reason"]["code"], "time-limit");
    wait_until("its deletion", || column(&cluster.ask("workload list"), "name") == ["lab"]);

    cluster.submit("first -g 1 --time-limit 1h", "exec sleep 600");
    let started = cluster.reach("Running", "first")["firstStartedAt"].take();
    let time = |value: &serde_json::Value| {
        allot_bus_schemas::units::parse_time(value.as_str().unwrap()).unwrap()
    };
    assert_eq!(
        time(&cluster.submit("second -g 1", "true")["estimatedStartAt"]),
        time(&started) + 3_600_000
    );
    assert!(cluster.print("workload why second").contains("Room for it by"));
}

#[test]
fn waiting_gives_the_status_of_a_job_that_is_deleted_at_once_and_names_the_pod_that_failed() {
    let cluster = Cluster::start("--nodes 1");
    for status in [0, 7] {
        let line = format!(
            "training submit w{status} --auto-deletion-time-after-completion 0s --wait -- sh -c 'exit {status}'"
        );
        assert_eq!(cluster.run(&line).status.code(), Some(status));
    }
    let done = cluster.run(
        "pytorch submit gang --workers 2 --wait -- sh -c '[ $RANK = 2 ] && exit 5; sleep 600'",
    );
    assert!(
        done.status.code() == Some(5) && String::from_utf8_lossy(&done.stderr).contains("--pod 2")
    );
    let careful = cluster.run("training submit careful --run-as-non-root --wait -- true");
    assert_eq!(careful.status.success(), !nix::unistd::geteuid().is_root());
}
