//! Reading output and files after a workload has ended, left the list or lost its name.

use std::fs;

use crate::system::cluster::{Cluster, column, text, wait_until};

fn is_listed(cluster: &Cluster, name: &str) -> bool {
    cluster.run(&format!("workload describe {name}")).status.success()
}

fn copied(cluster: &Cluster, source: &str) -> String {
    cluster.print(&format!("cp {source} copy"));
    fs::read_to_string(cluster.path("copy")).unwrap()
}

#[test]
fn results_outlast_the_list_a_deletion_and_the_name() {
    let cluster = Cluster::start("--nodes 1");
    let run = |word: &str| {
        cluster.ask(&format!("training submit w --wait -- sh -c 'echo {word} | tee model'"))["id"]
            .take()
    };
    let first = run("first");
    cluster.ask("workload delete w");
    assert_eq!(cluster.print("workload logs w"), "first\n");
    assert_eq!(cluster.print("training logs w --follow"), "first\n");
    assert_eq!(copied(&cluster, "w:model"), "first\n");
    let history = column(&cluster.ask("history --entity-name w --action delete"), "message");
    assert_eq!(history, [format!("deleted; its id was {first}")]);

    run("second");
    cluster.apply("{kind: Cluster, name: default, settings: {keepFinishedFor: 1s}}");
    wait_until("it to leave the list", || !is_listed(&cluster, "w"));
    assert_eq!(cluster.print("workload logs w"), "second\n");
    cluster.ask("training submit w -- sleep 600");
    assert_eq!(cluster.print(&format!("workload logs w --follow --id {first}")), "first\n");
    assert_eq!(copied(&cluster, &format!("--id {first} w:model")), "first\n");
    assert_eq!(cluster.refusal("workload logs never --follow").0, "not-found");

    let brief = "training submit brief --auto-deletion-time-after-completion 0s --wait -- echo gone at once";
    assert_eq!(cluster.print(brief), "gone at once\n");
}

#[test]
fn the_results_of_a_workload_that_is_gone_are_guarded_as_it_was() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask("project create team");
    cluster.print("training submit w -p team --wait -- sh -c 'echo private | tee model'");
    cluster.ask("workload delete w -p team");
    let colleague = cluster.robot("colleague", "ai-practitioner", "project/team");
    assert_eq!(colleague.refusal("cp w:model . -p team").0, "forbidden");
    assert_eq!(
        cluster
            .robot("outsider", "ai-practitioner", "project/default")
            .refusal("workload logs w -p team")
            .0,
        "not-found"
    );

    cluster.ask("project delete team");
    cluster.ask("project create team");
    assert_eq!(cluster.refusal("workload logs w -p team").0, "not-found");
}

#[test]
fn every_run_and_every_replica_can_be_read() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask("training submit sweep --runs 3 -- sh -c 'echo run $ALLOT_INDEX | tee result'");
    cluster.reach("Completed", "sweep");
    cluster.ask("workload delete sweep");
    assert_eq!(cluster.print("workload logs sweep --pod 1"), "run 1\n");
    assert_eq!(copied(&cluster, "--pod 2 sweep:result"), "run 2\n");

    let script = "echo version $VERSION; exec sleep 600";
    cluster.ask(&format!(
        "inference submit model --min-replicas 1 --preemptibility preemptible -e VERSION=1 -- sh -c '{script}'"
    ));
    let shows = |flags: &str, line: &str| {
        text(&cluster.run(&format!("workload logs model {flags}")).stdout) == line
    };
    wait_until("the first replica", || shows("", "version 1\n"));
    cluster.ask("inference update model -e VERSION=2");
    wait_until("the first replica to go", || shows("", "version 2\n"));
    cluster.ask("workload delete model");
    wait_until("it to go", || !is_listed(&cluster, "model"));
    assert!(shows("--pod 0", "version 1\n") && shows("", "version 2\n"));
}

/// The state remembers 32 earlier pods, which one attempt of this gang exceeds.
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
        cluster.reach("Stopped", "w");
        if attempt < 3 {
            cluster.ask("workload resume w");
        }
    }
    assert_eq!(cluster.print("workload logs w --attempt 1"), "0 of attempt 1\n");
    assert_eq!(cluster.print("workload logs w --pod 34 --previous"), "34 of attempt 2\n");
}

#[test]
fn every_way_of_reading_tells_of_a_gap() {
    let cluster = Cluster::start_with("--nodes 1", &[("ALLOT_OUTPUT_LIMIT", "1Mi")]);
    cluster.ask("training submit long -- seq 1000000");
    cluster.reach("Completed", "long");
    for flags in ["", "--follow", "--tail 900000", "-o json", "-o csv"] {
        let errors = text(&cluster.run(&format!("workload logs long {flags}")).stderr);
        assert!(errors.contains("earlier bytes are no longer kept"), "{flags}: {errors}");
    }
    let read = cluster.ask("workload logs long");
    assert_eq!(
        read["gaps"][0]["bytes"].as_u64().unwrap() + read["output"].as_str().unwrap().len() as u64,
        6_888_896
    );
    assert_eq!(cluster.ask("workload logs long --tail 1")["gaps"], serde_json::json!([]));

    cluster.ask("training submit twice --backoff-limit 1 -- sh -c 'echo try $ALLOT_ATTEMPT; [ $ALLOT_ATTEMPT = 2 ]'");
    let id = cluster.reach("Completed", "twice")["id"].take();
    let runs = fs::read_dir(cluster.layout.node("node-1").join("pods"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let first =
        runs.into_iter().find(|path| path.to_str().unwrap().ends_with(&format!("-{id}-0-1")));
    fs::remove_dir_all(first.unwrap()).unwrap();
    let followed = cluster.run("workload logs twice --attempt 1 --follow");
    assert_eq!(text(&followed.stdout), "try 2\n");
    assert!(
        text(&followed.stderr).contains("output of attempt 1 is missing"),
        "{}",
        text(&followed.stderr)
    );
}

#[test]
fn cp_changes_the_files_of_a_suspended_workspace_and_reads_a_named_working_directory() {
    let cluster = Cluster::start("--nodes 1");
    cluster.ask("workspace submit lab --preemptible -- sleep 600");
    cluster.reach("Running", "lab");
    fs::write(cluster.path("notes"), "a week of work\n").unwrap();
    cluster.print("cp notes lab:~/notes");
    cluster.ask("workspace suspend lab");
    cluster.reach("Stopped", "lab");
    cluster.print("cp notes lab:renamed");
    assert!(cluster.refusal("cp lab:absent .").1.contains("cannot read ./absent"));
    cluster.ask("workspace resume lab");
    cluster.reach("Running", "lab");
    assert_eq!(
        cluster.print("workload exec lab -- sh -c 'cat renamed ~/notes'"),
        "a week of work\n".repeat(2)
    );

    cluster.submit("named", "mkdir results; echo done > results/model");
    cluster.reach("Completed", "named");
    cluster.print("cp named:results/. fetched");
    assert_eq!(fs::read_to_string(cluster.path("fetched/model")).unwrap(), "done\n");
}
