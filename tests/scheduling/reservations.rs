//! Reservations, which keep small jobs from starving a big one.
//!
//! A workload that has waited long enough reserves nodes, and is their holder. Other workloads may
//! backfill those nodes meanwhile, and are evicted as soon as that lets the holder start.

use allot_bus_schemas::EvictionRule;

use super::{End, nodes};

/// Runs a case in which small jobs keep overlapping on the only node, so that it is never empty,
/// while the job `big` waits for all of it.
fn big_job_behind_a_stream(pool_settings: &str, small_spec: &str) -> End {
    let mut case = nodes("{gpus: 4}").pool(pool_settings).project("a", 4.0);
    for number in 0..40 {
        let spec = format!("runsFor: 100, {small_spec}");
        case = case.submit(30 * number, &format!("a/small-{number}"), 1, &spec);
    }
    case.submit(10, "a/big", 4, "runsFor: 50").run()
}

#[test]
fn a_reservation_lets_a_big_job_start_and_small_jobs_backfill_meanwhile() {
    assert_eq!(big_job_behind_a_stream("reserveAfter: never", "").started_at("big"), Some(1_270));

    let end = big_job_behind_a_stream("reserveAfter: 2m", "");
    assert_eq!(end.started_at("big"), Some(220));
    assert_eq!(end.started_at("small-5"), Some(150));
    assert_eq!(end.eviction_rule("small-5"), EvictionRule::Guest);
}

#[test]
fn non_preemptible_work_does_not_backfill_and_its_node_is_not_reserved() {
    let end = big_job_behind_a_stream("reserveAfter: 2m", "preemptibility: non-preemptible");
    assert_eq!(end.started_at("big"), Some(1_270));
    assert_eq!(end.preempted().len(), 0);

    let end = nodes("{gpus: 4}")
        .pool("reserveAfter: 10s")
        .project("a", 8.0)
        .submit(0, "a/old", 1, "runsFor: 100")
        .submit(0, "a/big", 4, "runsFor: 50")
        .submit(20, "a/protected", 1, "preemptibility: non-preemptible")
        .run();
    assert_eq!(end.started_at("big"), Some(100));
    assert_eq!(end.started_at("protected"), Some(150));
}

#[test]
fn a_minimum_runtime_does_not_let_backfill_starve_the_reservations_holder() {
    assert_eq!(
        big_job_behind_a_stream("reserveAfter: 2m, minRuntime: 1m", "").started_at("big"),
        Some(270)
    );
}

#[test]
fn a_workload_that_preempts_backfill_is_backfill_too_and_cannot_starve_the_holder() {
    let mut case = nodes("{}")
        .project("a", 8.0)
        .project("b", 8.0)
        .submit(0, "b/first", 4, "runsFor: 1000")
        .submit(1, "a/big", 8, "")
        .submit(700, "b/filler", 4, "priorityClass: very-low");
    for number in 0..4 {
        let at = 710 + 800 * number;
        case = case.submit(at, &format!("b/m{number}"), 4, "priorityClass: medium, runsFor: 1000");
    }
    assert_eq!(case.run().started_at("big"), Some(1_000));
}

#[test]
fn a_holder_does_not_start_only_to_be_preempted_by_its_own_project() {
    let urgent = "priorityClass: medium, runsFor: 1000";
    let case =
        nodes("{}").project("a", 8.0).submit(0, "a/first", 8, urgent).submit(1, "a/holder", 8, "");
    let end = case.submit(700, "a/second", 8, urgent).run();
    assert_eq!(end.started_at("holder"), Some(2_000));
    assert_eq!(end.preempted().len(), 0);
}

#[test]
fn a_preemptor_takes_a_reserved_node_only_as_a_last_resort_and_then_keeps_it() {
    let mut case = nodes("{count: 2, gpus: 2}")
        .pool("reserveAfter: 10s")
        .project("a", 4.0)
        .submit_many(0, 4, "a", 1, "")
        .submit(0, "a/big", 2, "runsFor: 5");
    for number in 0..4 {
        case = case.submit(20 + number, &format!("a/top{number}"), 1, "priorityClass: medium");
    }
    let end = case.run_until(99);
    let hosts = ["top0", "top1", "top2", "top3"].map(|name| end.hosts(name)[0]);
    assert_eq!(hosts, ["n-2", "n-2", "n-1", "n-1"]);
    assert_eq!(end.preempted(), ["a0", "a1", "a2", "a3"]);
}
