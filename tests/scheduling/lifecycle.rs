//! Dependencies, time limits, and what else starts or ends a workload without a command.

use allot_bus_schemas::Phase;

use super::{Case, nodes};

fn one_node() -> Case {
    nodes("{name: n, count: 1, gpus: 4}").project("a", 2.0).project("b", 2.0)
}

#[test]
fn a_dependant_queues_once_all_its_dependencies_completed_even_if_one_is_deleted() {
    let case = || {
        one_node()
            .submit(0, "a/short", 1, "runsFor: 10, autoDeletionTimeAfterCompletionSeconds: 0")
            .submit(0, "a/long", 1, "runsFor: 50")
            .submit(0, "a/last", 1, "runsFor: 5, after: [short, long]")
    };
    let midway = case().run_until(20);
    assert_eq!(midway.running(), ["long"]);
    assert_eq!(midway["last"].reason.as_ref().unwrap().message, "it runs after long");
    assert!(!midway.views.contains_key("short"));

    assert_eq!(case().run().started_at("last"), Some(50));
}

#[test]
fn a_failed_or_deleted_dependency_fails_all_that_come_after_it() {
    let end = one_node()
        .submit(0, "a/slow", 1, "timeLimitSeconds: 30")
        .submit(0, "a/second", 1, "after: [slow]")
        .submit(0, "a/third", 1, "after: [second]")
        .submit(40, "a/late", 1, "after: [slow]")
        .submit(0, "b/gone", 1, "")
        .submit(0, "b/orphan", 1, "after: [gone]")
        .step("at: 5, delete: {project: b, name: gone}")
        .run();
    assert_eq!(end.reason("slow"), "time-limit");
    assert_eq!(end.finished_at("slow"), Some(30));
    for (name, time) in [("second", 30), ("third", 30), ("late", 40), ("orphan", 5)] {
        assert_eq!(end[name].phase(), Phase::Failed);
        assert_eq!(end.reason(name), "dependency-failed");
        assert_eq!(end.finished_at(name), Some(time));
        assert_eq!(end.started_at(name), None);
    }
}

#[test]
fn suspending_a_dependant_does_not_free_it_of_its_dependency() {
    let end = one_node()
        .submit(0, "a/first", 1, "runsFor: 50")
        .submit(0, "a/second", 1, "runsFor: 5, after: [first]")
        .step("at: 5, suspend: {project: a, name: second}")
        .step("at: 6, resume: {project: a, name: second}")
        .run();
    assert_eq!(end.started_at("second"), Some(50));
}

#[test]
fn a_workload_that_terminates_after_preemption_does_not_queue_again() {
    let end = one_node()
        .submit(0, "a/borrower", 4, "terminateAfterPreemption: true")
        .submit(10, "b/owner", 2, "runsFor: 5")
        .run();
    assert_eq!(end.reason("borrower"), "preempted");
    assert_eq!(end.finished_at("borrower"), Some(10));
    assert_eq!(end.started_at("owner"), Some(10));
}

#[test]
fn the_estimated_start_follows_from_time_limits_and_comes_true() {
    let case = || {
        one_node()
            .submit(0, "a/soon", 1, "timeLimitSeconds: 100")
            .submit(0, "a/later", 2, "timeLimitSeconds: 300")
            .submit(0, "a/endless", 1, "")
            .submit(1, "a/pair", 2, "")
            .submit(2, "a/all", 4, "")
    };
    let mut waiting = case().run_until(10);
    let explainer = waiting.simulation.engine.explainer(10_000);
    let estimated_start_ms = |name: &str| {
        let mut workloads = explainer.state().workloads.values();
        explainer.estimate_start(workloads.find(|workload| workload.name() == name).unwrap())
    };
    assert_eq!(estimated_start_ms("pair"), Some(300_000));
    assert_eq!(estimated_start_ms("all"), None);
    assert_eq!(case().run_until(400).started_at("pair"), Some(300));
}
