//! Dependencies, time limits, and what else starts or ends a workload without a command.

use allot_bus_schemas::Phase;

use super::{Case, nodes};

fn one_node() -> Case {
    nodes("{name: n, count: 1, gpus: 4}").project("a", 2.0).project("b", 2.0)
}

#[test]
fn a_dependant_queues_when_the_last_of_its_dependencies_has_completed_even_if_that_is_then_deleted()
{
    let case = || {
        (one_node().submit(
            0,
            "a/short",
            1,
            "runsFor: 10, autoDeletionTimeAfterCompletionSeconds: 0",
        ))
        .submit(0, "a/long", 1, "runsFor: 50")
        .submit(0, "a/last", 1, "runsFor: 5, after: [short, long]")
    };
    let midway = case().until(20);
    assert_eq!(
        (midway.running(), &midway["last"].reason.as_ref().unwrap().message[..]),
        (vec!["long"], "it runs after long")
    );
    assert_eq!((case().run().started("last"), midway.0.contains_key("short")), (Some(50), false));
}

#[test]
fn a_failed_or_deleted_dependency_fails_all_that_come_after_it() {
    let end = (one_node().submit(0, "a/slow", 1, "timeLimitSeconds: 30"))
        .submit(0, "a/second", 1, "after: [slow]")
        .submit(0, "a/third", 1, "after: [second]")
        .submit(40, "a/late", 1, "after: [slow]")
        .submit(0, "b/gone", 1, "")
        .submit(0, "b/orphan", 1, "after: [gone]")
        .step("at: 5, delete: {project: b, name: gone}")
        .run();
    assert_eq!((end.reason("slow"), end.finished("slow")), ("time-limit", Some(30)));
    for (name, time) in [("second", 30), ("third", 30), ("late", 40), ("orphan", 5)] {
        assert_eq!(
            (end[name].phase(), end.reason(name), end.finished(name), end.started(name)),
            (Phase::Failed, "dependency-failed", Some(time), None)
        );
    }
}

#[test]
fn suspending_a_dependant_does_not_free_it_of_its_dependency() {
    let end = (one_node().submit(0, "a/first", 1, "runsFor: 50"))
        .submit(0, "a/second", 1, "runsFor: 5, after: [first]")
        .step("at: 5, suspend: {project: a, name: second}")
        .step("at: 6, resume: {project: a, name: second}")
        .run();
    assert_eq!(end.started("second"), Some(50));
}

#[test]
fn a_workload_that_terminates_after_preemption_does_not_queue_again() {
    let end = one_node()
        .submit(0, "a/borrower", 4, "terminateAfterPreemption: true")
        .submit(10, "b/owner", 2, "runsFor: 5")
        .run();
    assert_eq!(
        (end.reason("borrower"), end.finished("borrower"), end.started("owner")),
        ("preempted", Some(10), Some(10))
    );
}

#[test]
fn the_estimate_is_when_the_time_limits_leave_room_and_then_comes_true() {
    let case = || {
        (one_node().submit(0, "a/soon", 1, "timeLimitSeconds: 100"))
            .submit(0, "a/later", 2, "timeLimitSeconds: 300")
            .submit(0, "a/endless", 1, "")
            .submit(1, "a/pair", 2, "")
            .submit(2, "a/all", 4, "")
    };
    let mut waiting = case().until(10);
    let explainer = waiting.1.engine.explainer(10_000);
    let estimate = |name: &str| {
        explainer.estimate_start(
            explainer.state().workloads.values().find(|own| own.name() == name).unwrap(),
        )
    };
    assert_eq!((estimate("pair"), estimate("all")), (Some(300_000), None));
    assert_eq!(case().until(400).started("pair"), Some(300));
}
