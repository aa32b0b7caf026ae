//! Sets, which are sweeps and inference workloads. Each member of a set (a job or a replica) queues
//! and is preempted by itself.

use allot_bus_schemas::{Phase, change::Kind};

use super::{Case, End, nodes, oracle};

fn one_node() -> Case {
    nodes("{name: n, count: 1, gpus: 4}").project("a", 3.0).project("b", 1.0)
}

/// Returns the indexes of the workload's running pods.
fn running_pods(end: &End, name: &str) -> Vec<u32> {
    end[name].pods.iter().filter(|pod| pod.phase() == Phase::Running).map(|pod| pod.index).collect()
}

#[test]
fn a_sweep_keeps_its_parallelism_until_all_runs_have_ended() {
    let case = || one_node().submit(0, "a/sweep", 1, "completions: 7, parallelism: 3, runsFor: 10");
    let midway = case().run_until(15);
    assert_eq!(running_pods(&midway, "sweep"), [3, 4, 5]);
    assert_eq!(midway.gpus_held(["a"]), [3.0]);

    let end = case().run();
    assert_eq!(end["sweep"].phase(), Phase::Completed);
    assert_eq!(end.finished_at("sweep"), Some(30));
    assert_eq!(end["sweep"].members.unwrap().completed, 7);
}

#[test]
fn each_run_and_each_replica_takes_back_its_projects_quota() {
    for spec in ["completions: 9, parallelism: 3", "autoscaling: {minReplicas: 3}"] {
        let end =
            one_node().submit_many(0, 4, "b", 1, "").submit(10, "a/set", 1, spec).run_until(20);
        assert_eq!(end.gpus_held(["a", "b"]), [3.0, 1.0], "{spec}");
        assert_eq!(running_pods(&end, "set"), [0, 1, 2], "{spec}");
    }
}

#[test]
fn a_preempted_run_takes_no_other_with_it_and_keeps_its_index() {
    let case = || {
        one_node().submit(0, "b/sweep", 1, "parallelism: 4").submit(10, "a/owner", 1, "runsFor: 10")
    };
    let midway = case().run_until(15);
    assert_eq!(running_pods(&midway, "sweep").len(), 3);
    assert_eq!(midway["sweep"].preemptions, 1);
    assert_eq!(running_pods(&case().run_until(25), "sweep"), [0, 1, 2, 3]);
}

#[test]
fn a_suspended_sweep_holds_nothing_and_goes_on_where_it_was() {
    let case = || {
        one_node()
            .submit(0, "a/sweep", 1, "completions: 4, parallelism: 2, runsFor: 10")
            .step("at: 15, suspend: {project: a, name: sweep}")
            .step("at: 100, resume: {project: a, name: sweep}")
    };
    let suspended = case().run_until(50);
    assert_eq!(suspended["sweep"].phase(), Phase::Stopped);
    assert_eq!(suspended.gpus_held(["a"]), [0.0]);
    assert_eq!(case().run().finished_at("sweep"), Some(105));
}

#[test]
fn deleting_a_set_leaves_none_of_its_members() {
    let end = one_node()
        .submit(0, "a/sweep", 1, "completions: 9, parallelism: 6, runsFor: 10")
        .submit(0, "b/model", 1, "autoscaling: {minReplicas: 1}")
        .step("at: 15, delete: {project: a, name: sweep}")
        .step("at: 15, delete: {project: b, name: model}")
        .run();
    assert!(end.simulation.state().workloads.is_empty());
    assert!(end.simulation.state().services.is_empty());
}

/// What a rolling update did to the numbers of a service's replicas.
#[derive(Debug, PartialEq)]
struct Rollout {
    /// The fewest that were running at any time since the update.
    min_running: u32,
    /// The most that existed at any time since the update.
    max_total: u32,
    /// How many still had the old spec at the end.
    outdated: u32,
}

fn roll_out(quota: u32, replicas: u32) -> Rollout {
    let spec = |version: &str| {
        format!("command: [serve, {version}], autoscaling: {{minReplicas: {replicas}}}")
    };
    let case = nodes("{name: n, count: 2, gpus: 8}")
        .project("a", quota.into())
        .submit(0, "a/model", 1, &spec("old"))
        .submit(10, "a/model", 1, &spec("new"))
        .set("until", 100);
    let (_, events) = oracle::play(case.scenario());

    let mut running = replicas;
    let mut total = replicas;
    let mut min_running = u32::MAX;
    let mut max_total = 0;
    let kinds = events.iter().map(oracle::kind_of);
    for kind in kinds.skip_while(|kind| !matches!(kind, Kind::WorkloadUpdated(_))) {
        match kind {
            Kind::PodStarted(_) => running += 1,
            Kind::MemberAdded(_) => total += 1,
            Kind::WorkloadDeleting(_) => {
                running -= 1;
                total -= 1;
            }
            _ => {}
        }
        min_running = min_running.min(running);
        max_total = max_total.max(total);
    }
    Rollout { min_running, max_total, outdated: case.run()["model"].members.unwrap().outdated }
}

#[test]
fn an_update_adds_a_quarter_at_a_time_and_retires_a_replica_only_for_one_that_is_ready() {
    assert_eq!(roll_out(16, 8), Rollout { min_running: 8, max_total: 10, outdated: 0 });
    assert_eq!(roll_out(16, 1), Rollout { min_running: 1, max_total: 2, outdated: 0 });
}

#[test]
fn without_spare_quota_an_update_replaces_one_replica_at_a_time_even_the_last() {
    assert_eq!(roll_out(3, 3), Rollout { min_running: 2, max_total: 4, outdated: 0 });
    assert_eq!(roll_out(1, 1), Rollout { min_running: 0, max_total: 2, outdated: 0 });
}

#[test]
fn the_last_replica_gives_up_its_gpu_only_to_one_that_then_fits() {
    let outdated_after_update_to = |gpus| {
        let spec =
            |version: &str| format!("command: [serve, {version}], autoscaling: {{minReplicas: 1}}");
        let case =
            nodes("{name: n, gpus: 1}").project("a", 8.0).submit(0, "a/model", 1, &spec("old"));
        let end = case.submit(10, "a/model", gpus, &spec("new")).run_until(100);
        assert_eq!(end.gpus_held(["a"]), [1.0]);
        end["model"].members.unwrap().outdated
    };
    assert_eq!([outdated_after_update_to(1), outdated_after_update_to(2)], [0, 1]);
}

#[test]
fn a_run_that_reaches_a_scheduling_rules_limit_fails_alone() {
    let case = nodes("{name: n}")
        .object("kind: Project, name: a, schedulingRules: {training: {timeLimit: 10s}}");
    let end = case.submit(0, "a/sweep", 1, "completions: 3, parallelism: 2").run_until(100);
    assert_eq!(end.reason("sweep"), "runs-failed");
    assert_eq!(end.finished_at("sweep"), Some(20));
}
