//! Reading a workload's output and files after it has ended, after it has been deleted, and after
//! another workload has taken its name.

use std::fs;

use serde_json::json;

use crate::system::cluster::{Cluster, column, text, wait_until};

fn is_listed(cluster: &Cluster, name: &str) -> bool {
    cluster.run(&format!("workload describe {name}")).status.success()
}

/// Fetches a file with `allot cp`, and returns its contents.
fn fetch_file(cluster: &Cluster, source: &str) -> String {
    cluster.print(&format!("cp {source} copy"));
    fs::read_to_string(cluster.path("copy")).unwrap()
}

#[test]
fn results_can_be_read_after_deletion_after_expiry_and_after_the_name_is_reused() {
    let cluster = Cluster::start("--nodes 1");
    let run_job = |word: &str| {
        cluster.ask(&format!("training submit w --wait -- sh -c 'echo {word} | tee model'"))
    };

    // The results of a deleted workload are found by its name, and the history gives its id.
    let first_id = run_job("first")["id"].take();
    cluster.ask("workload delete w");
    assert_eq!(cluster.print("workload logs w"), "first\n");
    assert_eq!(cluster.print("training logs w --follow"), "first\n");
    assert_eq!(fetch_file(&cluster, "w:model"), "first\n");
    let deletions = column(&cluster.ask("history --entity-name w --action delete"), "message");
    assert_eq!(deletions, [format!("deleted; its id was {first_id}")]);

    // The name also finds the results of a finished workload that has expired from the list.
    run_job("second");
    cluster.apply("{kind: Cluster, name: default, settings: {keepFinishedFor: 1s}}");
    wait_until("the job to leave the list", || !is_listed(&cluster, "w"));
    assert_eq!(cluster.print("workload logs w"), "second\n");

    // Once the name is reused, an earlier workload is found by its id.
    cluster.ask("training submit w -- sleep 600");
    assert_eq!(cluster.print(&format!("workload logs w --follow --id {first_id}")), "first\n");
    assert_eq!(fetch_file(&cluster, &format!("--id {first_id} w:model")), "first\n");
    assert_eq!(cluster.refusal("workload logs never --follow").0, "not-found");

    // `--wait` prints the output of a job that is deleted as soon as it ends.
    let printed = cluster.print(
        "training submit brief --auto-deletion-time-after-completion 0s --wait \
         -- echo gone at once",
    );
    assert_eq!(printed, "gone at once\n");
}

#[test]
fn the_results_of_a_deleted_workload_need_the_same_permissions_as_before() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask("project create team");
    cluster.print("training submit w -p team --wait -- sh -c 'echo private | tee model'");
    cluster.ask("workload delete w -p team");

    let colleague = cluster.service_account("colleague", "ai-practitioner", "project/team");
    assert_eq!(colleague.refusal("cp w:model . -p team").0, "forbidden");
    let outsider = cluster.service_account("outsider", "ai-practitioner", "project/default");
    assert_eq!(outsider.refusal("workload logs w -p team").0, "not-found");

    // A new project with the same name does not inherit the results.
    cluster.ask("project delete team");
    cluster.ask("project create team");
    assert_eq!(cluster.refusal("workload logs w -p team").0, "not-found");
}

#[test]
fn the_results_of_every_run_and_every_replica_can_be_read() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask("training submit sweep --runs 3 -- sh -c 'echo run $ALLOT_INDEX | tee result'");
    cluster.wait_for_phase("Completed", "sweep");
    cluster.ask("workload delete sweep");
    assert_eq!(cluster.print("workload logs sweep --pod 1"), "run 1\n");
    assert_eq!(fetch_file(&cluster, "--pod 2 sweep:result"), "run 2\n");

    // A model's logs are by default those of its current replica. `--pod` finds a replaced one.
    let script = "echo version $VERSION; exec sleep 600";
    cluster.ask(&format!(
        "inference submit model --min-replicas 1 --preemptibility preemptible -e VERSION=1 \
         -- sh -c '{script}'"
    ));
    let logs = |flags: &str| text(&cluster.run(&format!("workload logs model {flags}")).stdout);
    wait_until("the first replica", || logs("") == "version 1\n");
    cluster.ask("inference update model -e VERSION=2");
    wait_until("the first replica to be replaced", || logs("") == "version 2\n");
    cluster.ask("workload delete model");
    wait_until("the model to be deleted", || !is_listed(&cluster, "model"));
    assert_eq!(logs("--pod 0"), "version 1\n");
    assert_eq!(logs(""), "version 2\n");
}

/// The cluster's live state remembers only 32 earlier pods of a workload, and each attempt of this
/// gang has 35.
#[test]
fn attempts_that_the_state_has_forgotten_are_found_in_the_history() {
    let cluster = Cluster::start("--nodes 1");
    let script = "echo $ALLOT_RANK of attempt $ALLOT_ATTEMPT; exec sleep 600";
    cluster.ask(&format!(
        "training pytorch submit w --workers 34 --cpu-core-request 0.01 -- sh -c '{script}'"
    ));
    for attempt in 1..=3 {
        for pod in [0, 34] {
            let expected = format!("{pod} of attempt {attempt}\n");
            wait_until(&expected, || {
                text(&cluster.run(&format!("workload logs w --pod {pod}")).stdout) == expected
            });
        }
        cluster.ask("workload suspend w");
        cluster.wait_for_phase("Stopped", "w");
        if attempt < 3 {
            cluster.ask("workload resume w");
        }
    }

    assert_eq!(cluster.print("workload logs w --attempt 1"), "0 of attempt 1\n");
    assert_eq!(cluster.print("workload logs w --pod 34 --previous"), "34 of attempt 2\n");
}

#[test]
fn every_way_of_reading_logs_reports_missing_output() {
    let cluster = Cluster::start_with("--nodes 1", &[("ALLOT_OUTPUT_LIMIT", "1Mi")]);
    cluster.ask("training submit long -- seq 1000000");
    cluster.wait_for_phase("Completed", "long");
    for flags in ["", "--follow", "--tail 900000", "-o json", "-o csv"] {
        let errors = text(&cluster.run(&format!("workload logs long {flags}")).stderr);
        assert!(errors.contains("earlier bytes are no longer kept"), "{flags}: {errors}");
    }

    // The dropped and the kept bytes add up to all that `seq` printed.
    let logs = cluster.ask("workload logs long");
    let dropped_bytes = logs["gaps"][0]["bytes"].as_u64().unwrap();
    let kept_bytes = logs["output"].as_str().unwrap().len() as u64;
    assert_eq!(dropped_bytes + kept_bytes, 6_888_896);
    assert_eq!(cluster.ask("workload logs long --tail 1")["gaps"], json!([]));

    // When a node has lost one attempt's output, `--follow` says so and goes on to the next.
    cluster.ask(
        "training submit twice --backoff-limit 1 \
         -- sh -c 'echo try $ALLOT_ATTEMPT; [ $ALLOT_ATTEMPT = 2 ]'",
    );
    let id = cluster.wait_for_phase("Completed", "twice")["id"].take();
    let first_attempt_folder = fs::read_dir(cluster.layout.node("node-1").join("pods"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .find(|path| path.to_str().unwrap().ends_with(&format!("-{id}-0-1")))
        .unwrap();
    fs::remove_dir_all(first_attempt_folder).unwrap();
    let followed = cluster.run("workload logs twice --attempt 1 --follow");
    assert_eq!(text(&followed.stdout), "try 2\n");
    let errors = text(&followed.stderr);
    assert!(errors.contains("output of attempt 1 is missing"), "{errors}");
}

#[test]
fn cp_changes_the_files_of_a_suspended_workspace_and_reads_a_specified_working_directory() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask("workspace submit lab --preemptible -- sleep 600");
    cluster.wait_for_phase("Running", "lab");
    fs::write(cluster.path("notes"), "a week of work\n").unwrap();
    cluster.print("cp notes lab:~");

    cluster.ask("workspace suspend lab");
    cluster.wait_for_phase("Stopped", "lab");
    cluster.print("cp notes lab:renamed");
    let (_, message) = cluster.refusal("cp lab:absent .");
    assert!(message.contains("cannot read ./absent"), "{message}");

    cluster.ask("workspace resume lab");
    cluster.wait_for_phase("Running", "lab");
    assert_eq!(
        cluster.print("workload exec lab -- sh -c 'cat renamed ~/notes'"),
        "a week of work\n".repeat(2)
    );

    // `Cluster::submit` specifies `--working-dir`, which `cp` reads after the job has ended.
    cluster.submit("named", "mkdir results; echo done > results/model");
    cluster.wait_for_phase("Completed", "named");
    cluster.print("cp named:results/. fetched");
    assert_eq!(fs::read_to_string(cluster.path("fetched/model")).unwrap(), "done\n");
}
