//! Sweeps and replicas: each member queues and is preempted by itself.

use allot_bus_schemas::{Phase, change::Kind};
use serde_json::json;

use super::{Case, End, nodes, oracle};

fn one_node() -> Case {
    nodes("{name: n, count: 1, gpus: 4}").project("a", 3.0).project("b", 1.0)
}

fn pods(end: &End, name: &str) -> Vec<u32> {
    end[name].pods.iter().filter(|pod| pod.phase() == Phase::Running).map(|pod| pod.index).collect()
}

#[test]
fn a_sweep_keeps_so_many_runs_going_until_all_have_ended() {
    let case = || one_node().submit(0, "a/sweep", 1, "completions: 7, parallelism: 3, runsFor: 10");
    assert_eq!(
        (pods(&case().until(15), "sweep"), case().until(15).held(["a"])),
        (vec![3, 4, 5], [3.0])
    );
    let end = case().run();
    assert_eq!(
        (end["sweep"].phase(), end.finished("sweep"), end["sweep"].members.unwrap().completed),
        (Phase::Completed, Some(30), 7)
    );
}

#[test]
fn each_run_and_each_replica_takes_back_its_projects_quota() {
    for form in ["completions: 9, parallelism: 3", "autoscaling: {minReplicas: 3}"] {
        let end = one_node().many(0, 4, "b", 1, "").submit(10, "a/set", 1, form).until(20);
        assert_eq!(
            (end.held(["a", "b"]), pods(&end, "set")),
            ([3.0, 1.0], vec![0, 1, 2]),
            "{form}"
        );
    }
}

#[test]
fn a_preempted_run_takes_no_other_with_it_and_keeps_its_index() {
    let case = || {
        one_node().submit(0, "b/sweep", 1, "parallelism: 4").submit(10, "a/owner", 1, "runsFor: 10")
    };
    assert_eq!(
        (pods(&case().until(15), "sweep").len(), case().until(15)["sweep"].preemptions),
        (3, 1)
    );
    assert_eq!(pods(&case().until(25), "sweep"), [0, 1, 2, 3]);
}

#[test]
fn a_suspended_sweep_holds_nothing_and_goes_on_where_it_was() {
    let case = || {
        (one_node().submit(0, "a/sweep", 1, "completions: 4, parallelism: 2, runsFor: 10"))
            .step("at: 15, suspend: {project: a, name: sweep}")
            .step("at: 100, resume: {project: a, name: sweep}")
    };
    assert_eq!(
        (case().until(50)["sweep"].phase(), case().until(50).held(["a"])),
        (Phase::Stopped, [0.0])
    );
    assert_eq!(case().run().finished("sweep"), Some(105));
}

#[test]
fn deleting_a_set_leaves_none_of_its_members() {
    let end = (one_node().submit(0, "a/sweep", 1, "completions: 9, parallelism: 6, runsFor: 10"))
        .submit(0, "b/model", 1, "autoscaling: {minReplicas: 1}")
        .step("at: 15, delete: {project: a, name: sweep}")
        .step("at: 15, delete: {project: b, name: model}")
        .run();
    assert!(end.1.state().workloads.is_empty() && end.1.state().services.is_empty());
}

/// The fewest replicas that ran, and the most that there were, from the update on; and how many are outdated in the end.
fn roll(quota: u32, replicas: u32) -> (usize, usize, u32) {
    let spec = |version: &str| {
        format!("command: [serve, {version}], autoscaling: {{minReplicas: {replicas}}}")
    };
    let case = nodes("{name: n, count: 2, gpus: 8}").project("a", quota.into()).submit(
        0,
        "a/model",
        1,
        &spec("old"),
    );
    let case = case.submit(10, "a/model", 1, &spec("new")).set("until", 100);
    let (_, events) = oracle::play(
        allot_simulator::Scenario::read(json!(case.0).to_string().as_bytes()).unwrap(),
    );
    let kinds = events.iter().map(|event| event.change.as_ref().unwrap().kind.as_ref().unwrap());
    let (mut running, mut all, mut fewest, mut most) =
        (replicas as usize, replicas as usize, usize::MAX, 0);
    for kind in kinds.skip_while(|kind| !matches!(kind, Kind::WorkloadUpdated(_))) {
        match kind {
            Kind::PodStarted(_) => running += 1,
            Kind::MemberAdded(_) => all += 1,
            Kind::WorkloadDeleting(_) => (running, all) = (running - 1, all - 1),
            _ => {}
        }
        (fewest, most) = (fewest.min(running), most.max(all));
    }
    (fewest, most, case.run()["model"].members.unwrap().outdated)
}

#[test]
fn an_update_adds_a_quarter_at_a_time_and_retires_a_replica_only_for_one_that_is_ready() {
    assert_eq!([roll(16, 8), roll(16, 1)], [(8, 10, 0), (1, 2, 0)]);
}

#[test]
fn without_room_an_update_goes_one_replica_at_a_time_down_to_the_last() {
    assert_eq!([roll(3, 3), roll(1, 1)], [(2, 4, 0), (0, 2, 0)]);
}

#[test]
fn the_last_replica_gives_up_its_gpu_only_to_one_that_then_fits() {
    let outdated_after_update_to = |gpus| {
        let spec =
            |version: &str| format!("command: [serve, {version}], autoscaling: {{minReplicas: 1}}");
        let case =
            nodes("{name: n, gpus: 1}").project("a", 8.0).submit(0, "a/model", 1, &spec("old"));
        let end = case.submit(10, "a/model", gpus, &spec("new")).until(100);
        assert_eq!(end.held(["a"]), [1.0]);
        end["model"].members.unwrap().outdated
    };
    assert_eq!([outdated_after_update_to(1), outdated_after_update_to(2)], [0, 1]);
}

#[test]
fn a_run_that_reaches_a_scheduling_rules_limit_fails_alone() {
    let case = nodes("{name: n}")
        .object("kind: Project, name: a, schedulingRules: {training: {timeLimit: 10s}}");
    let end = case.submit(0, "a/sweep", 1, "completions: 3, parallelism: 2").until(100);
    assert_eq!((end.reason("sweep"), end.finished("sweep")), ("runs-failed", Some(20)));
}
