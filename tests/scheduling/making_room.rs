//! Consolidation, reclaim, preemption and reservations.

use allot_bus_schemas::EvictionRule;

use super::{Case, End, nodes};

fn borrower_and_owner(groups: &str, borrower: f64, owner: f64) -> Case {
    nodes(groups).project("b", borrower).project("o", owner)
}

fn rule(end: &End, name: &str) -> EvictionRule {
    end[name].last_eviction.as_ref().unwrap().rule()
}

#[test]
fn victims_go_by_lowest_priority_then_fewest_gpus_then_latest_start() {
    let tenants = || {
        (borrower_and_owner("{gpus: 6}", 0.0, 6.0)
            .submit(0, "b/least", 2, "priorityClass: very-low")
            .submit(1, "b/old", 1, ""))
        .submit(2, "b/young", 1, "")
        .submit(3, "b/wide", 2, "")
    };
    let after = |gpus| tenants().submit(9, "o/owner", gpus, "").run().preempted().join(" ");
    assert_eq!([2, 3, 4].map(after), ["least", "least young", "least old young"]);
}

#[test]
fn a_small_tenant_stays_when_a_large_one_must_go_anyway() {
    let case = borrower_and_owner("{gpus: 6}", 2.0, 4.0)
        .many(0, 2, "b", 1, "")
        .submit(0, "b/large", 4, "");
    assert_eq!(case.submit(9, "o/owner", 4, "").run().preempted(), ["large"]);
}

#[test]
fn between_nodes_the_fewest_gpus_and_then_the_fewest_victims_win() {
    let tenants = |small| {
        borrower_and_owner("{count: 2, gpus: 4}", 0.0, 8.0)
            .submit(0, "b/whole", 4, "")
            .many(1, small, "b", 1, "")
    };
    let victims = |small| tenants(small).submit(9, "o/owner", 4, "").run().preempted().join(" ");
    assert_eq!([3, 4].map(victims), ["b0 b1 b2", "whole"]);
}

#[test]
fn room_is_made_on_a_reserved_node_only_as_a_last_resort_and_is_not_lost_to_the_holder() {
    let case = nodes("{count: 2, gpus: 2}")
        .pool("reserveAfter: 10s")
        .project("a", 4.0)
        .many(0, 4, "a", 1, "");
    let case = case.submit(0, "a/big", 2, "runsFor: 5");
    let end = (0..4)
        .fold(case, |case, n| case.submit(20 + n, &format!("a/top{n}"), 1, "priorityClass: medium"))
        .until(99);
    assert_eq!(
        ["top0", "top1", "top2", "top3"].map(|name| end.hosts(name)[0]),
        ["n-2", "n-2", "n-1", "n-1"]
    );
    assert_eq!(end.preempted(), ["a0", "a1", "a2", "a3"]);
}

#[test]
fn a_reclaim_empties_one_node_rather_than_nibbling_at_several() {
    let case = borrower_and_owner("{count: 4, gpus: 4}", 12.0, 4.0)
        .pool("placement: {gpu: spread}")
        .many(0, 16, "b", 1, "");
    let end = case.submit(9, "o/owner", 4, "").run();
    assert_eq!((end.held(["b", "o"]), end.preempted().len()), ([12.0, 4.0], 4));
}

#[test]
fn a_gang_finds_the_cheap_nodes_when_the_most_expendable_would_use_up_what_is_owed() {
    let on = |node: &str| {
        format!(
            "nodeAffinityRequired: {{nodeSelectorTerms: [{{matchExpressions: [{{key: kubernetes.io/hostname, operator: In, values: [{node}]}}]}}]}}"
        )
    };
    let case = borrower_and_owner("{count: 3, gpus: 4}", 4.0, 8.0).pool("consolidation: false");
    let case = case.submit(0, "b/half-1", 2, &on("n-1")).submit(0, "b/half-2", 2, &on("n-2")).many(
        1,
        4,
        "b",
        1,
        &on("n-3"),
    );
    assert_eq!(
        case.submit(9, "o/gang", 4, "numWorkers: 2").run().preempted(),
        ["half-1", "half-2"]
    );
}

#[test]
fn a_project_within_its_quota_takes_from_one_above_quota_even_if_that_is_within_its_fair_share() {
    let case = borrower_and_owner(
        "{gpus: 4, labels: {run.ai/type: fast}}, {name: slow, gpus: 4}",
        1.0,
        2.0,
    );
    let end =
        case.many(0, 4, "b", 1, "nodeType: fast").submit(9, "o/owner", 2, "nodeType: fast").run();
    assert_eq!((end.preempted(), rule(&end, "b3")), (vec!["b2", "b3"], EvictionRule::AboveQuota));
}

#[test]
fn a_project_within_its_quota_is_a_victim_only_if_its_department_promised_too_much() {
    let held_by_outsider = |department_quota| {
        let case = nodes("{gpus: 4}").object(&format!(
            "kind: Department, name: d, quota: {{default: {{gpu: {{deserved: {department_quota}}}}}}}"
        ));
        let case = case
            .object(
                "kind: Project, name: in, department: d, quota: {default: {gpu: {deserved: 4}}}",
            )
            .project("out", 2.0);
        case.many(0, 4, "in", 1, "").many(9, 2, "out", 1, "").run().held(["out"])[0]
    };
    assert_eq!([4, 2].map(held_by_outsider), [0.0, 2.0]);
}

#[test]
fn without_entitlement_priority_may_swap_work_but_not_add_to_it() {
    let case = || {
        nodes("{gpus: 4}")
            .project("a", 1.0)
            .project("o", 2.0)
            .submit(0, "o/fixed", 2, "priorityClass: high")
            .many(0, 2, "a", 1, "")
    };
    let end = case().submit(5, "a/urgent", 2, "priorityClass: medium").run();
    assert_eq!(
        (end.running(), rule(&end, "a0")),
        (vec!["fixed", "urgent"], EvictionRule::Priority)
    );
    let smaller = nodes("{}").project("a", 8.0).submit(0, "a/small", 3, "");
    assert_eq!(smaller.submit(5, "a/large", 6, "priorityClass: medium").run().running(), ["small"]);
    assert!(case().submit(5, "a/equal", 1, "").run().preempted().is_empty());
}

#[test]
fn priority_also_makes_room_under_a_limit() {
    let case = nodes("{}")
        .object("kind: Project, name: a, quota: {default: {gpu: {limit: 2}}}")
        .many(0, 2, "a", 1, "");
    assert_eq!(
        case.submit(5, "a/urgent", 1, "priorityClass: medium").run().running(),
        ["a0", "urgent"]
    );
}

#[test]
fn reclaim_and_priority_combine_for_one_workload() {
    let case = borrower_and_owner("{gpus: 4}, {name: other, gpus: 2}", 0.0, 6.0)
        .pool("consolidation: false");
    let case = case.submit(0, "o/fixed", 2, "priorityClass: high, nodeAffinityRequired: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [n-1]}]}]}");
    let end = case
        .submit(0, "b/loan", 3, "")
        .submit(0, "o/minor", 1, "")
        .step("at: 4, delete: {project: o, name: fixed}")
        .submit(5, "o/major", 4, "priorityClass: medium")
        .run();
    assert_eq!(
        (rule(&end, "loan"), rule(&end, "minor"), end.running()),
        (EvictionRule::AboveFairShare, EvictionRule::Priority, vec!["major", "minor"])
    );
}

#[test]
fn consolidation_restarts_work_only_if_it_is_on_and_the_work_restarts_at_once() {
    let case = |settings: &str, tenant_gpus| {
        let case = borrower_and_owner("{count: 2, gpus: 4}", 8.0, 8.0)
            .pool(&format!("placement: {{gpu: spread}}, {settings}"));
        case.submit(0, "b/left", 1, "")
            .submit(0, "b/right", tenant_gpus, "")
            .submit(5, "o/whole", 4, "")
            .run()
    };
    let end = case("", 2);
    assert_eq!(
        (end.running().len(), end.hosts("left"), rule(&end, "left")),
        (3, vec!["n-2"], EvictionRule::Consolidation)
    );
    assert!(
        case("consolidation: false", 2).preempted().is_empty()
            && case("", 4).preempted().is_empty()
    );
}

#[test]
fn consolidation_restarts_a_workload_at_most_once_an_hour() {
    let on = |side: &str| {
        format!(
            "nodeAffinityRequired: {{nodeSelectorTerms: [{{matchExpressions: [{{key: side, operator: In, values: [{side}]}}]}}]}}"
        )
    };
    let case = || {
        borrower_and_owner(
            "{name: a, gpus: 4, labels: {side: a}}, {name: b, gpus: 4, labels: {side: b}}",
            4.0,
            4.0,
        )
        .submit(0, "b/long", 1, "")
        .submit(10, "o/first", 4, &format!("runsFor: 10, {}", on("a")))
        .submit(100, "o/second", 4, &format!("runsFor: 10, {}", on("b")))
    };
    let waiting = case().until(3_600);
    assert_eq!((waiting["long"].preemptions, waiting.started("second")), (1, None));
    let message = &waiting["long"].last_eviction.as_ref().unwrap().message;
    assert!(message.starts_with("restarted"), "{message}");
    assert_eq!(case().until(4_000).started("second"), Some(3_610));
}

#[test]
fn nobody_is_evicted_while_a_later_pool_has_room_or_before_the_minimum_runtime() {
    let case = borrower_and_owner("{gpus: 1}, {name: spare, gpus: 1, gpuModel: T4}", 0.0, 2.0)
        .pool("minRuntime: 90s");
    let case = case
        .object("kind: NodePool, name: t4, label: {key: nvidia.com/gpu.product, value: T4}")
        .submit(0, "b/loan", 1, "");
    let end = case.many(5, 2, "o", 1, "nodePools: [default, t4]").until(200);
    assert_eq!(
        (end.hosts("o0"), end.started("o0"), end.started("o1")),
        (vec!["spare-1"], Some(5), Some(90))
    );
}

#[test]
fn an_evicted_workload_keeps_its_place_in_the_queue() {
    let case = borrower_and_owner("{gpus: 1}", 0.0, 1.0)
        .submit(0, "b/first", 1, "runsFor: 100")
        .submit(1, "b/second", 1, "runsFor: 100");
    let end = case.submit(10, "o/owner", 1, "runsFor: 20").set("restartCost", 7).run();
    assert_eq!(
        (end.finished("first"), end["first"].waited_seconds, end.started("second")),
        (Some(127), 20.0, Some(127))
    );
}

#[test]
fn one_that_made_room_and_was_evicted_waits_a_minute_and_then_two_before_making_room_again() {
    let case = nodes("{gpus: 1}")
        .project("a", 1.0)
        .submit(0, "a/filler", 1, "priorityClass: very-low")
        .submit(1, "a/middle", 1, "");
    // Each time, it is evicted and then suspended for just long enough for the filler to get back in.
    let lose = |case: Case, at: u32| {
        (case.submit(at, &format!("a/top-{at}"), 1, "priorityClass: medium, runsFor: 2"))
            .step(&format!("at: {}, suspend: {{project: a, name: middle}}", at + 1))
            .step(&format!("at: {}, resume: {{project: a, name: middle}}", at + 3))
    };
    let end = lose(lose(case, 100), 1_000).until(2_000);
    assert_eq!(
        (end.running(), end["middle"].waited_seconds),
        (vec!["middle"], (60.0 - 2.0) + (120.0 - 2.0))
    );
}

/// Small jobs overlap for ever on the only node, and a job that needs all of it arrives.
fn big_job_behind_a_stream(settings: &str, small: &str) -> End {
    let case = nodes("{gpus: 4}").pool(settings).project("a", 4.0);
    let case = (0..40).fold(case, |case, n| {
        case.submit(30 * n, &format!("a/small-{n}"), 1, &format!("runsFor: 100, {small}"))
    });
    case.submit(10, "a/big", 4, "runsFor: 50").run()
}

#[test]
fn a_reservation_lets_a_big_job_in_and_guests_use_the_room_meanwhile() {
    assert_eq!(big_job_behind_a_stream("reserveAfter: never", "").started("big"), Some(1_270));
    let end = big_job_behind_a_stream("reserveAfter: 2m", "");
    assert_eq!(
        (end.started("big"), end.started("small-5"), rule(&end, "small-5")),
        (Some(220), Some(150), EvictionRule::Guest)
    );
}

#[test]
fn non_preemptible_work_is_no_guest_and_is_not_reserved_around() {
    let end = big_job_behind_a_stream("reserveAfter: 2m", "preemptibility: non-preemptible");
    assert_eq!((end.started("big"), end.preempted().len()), (Some(1_270), 0));
    let case = nodes("{gpus: 4}").pool("reserveAfter: 10s").project("a", 8.0).submit(
        0,
        "a/old",
        1,
        "runsFor: 100",
    );
    let end = case
        .submit(0, "a/big", 4, "runsFor: 50")
        .submit(20, "a/protected", 1, "preemptibility: non-preemptible")
        .run();
    assert_eq!((end.started("big"), end.started("protected")), (Some(100), Some(150)));
}

#[test]
fn guests_with_a_minimum_runtime_cannot_starve_the_holder_either() {
    assert_eq!(
        big_job_behind_a_stream("reserveAfter: 2m, minRuntime: 1m", "").started("big"),
        Some(270)
    );
}

#[test]
fn displacing_a_guest_makes_a_guest_and_so_cannot_starve_the_holder() {
    let case = nodes("{}")
        .project("a", 8.0)
        .project("b", 8.0)
        .submit(0, "b/first", 4, "runsFor: 1000")
        .submit(1, "a/big", 8, "");
    let case = case.submit(700, "b/filler", 4, "priorityClass: very-low");
    let end = (0..4)
        .fold(case, |case, n| {
            case.submit(
                710 + 800 * n,
                &format!("b/m{n}"),
                4,
                "priorityClass: medium, runsFor: 1000",
            )
        })
        .run();
    assert_eq!(end.started("big"), Some(1_000));
}

#[test]
fn a_holder_does_not_start_only_to_be_preempted_by_its_own_project() {
    let urgent = "priorityClass: medium, runsFor: 1000";
    let case =
        nodes("{}").project("a", 8.0).submit(0, "a/first", 8, urgent).submit(1, "a/holder", 8, "");
    let end = case.submit(700, "a/second", 8, urgent).run();
    assert_eq!((end.started("holder"), end.preempted().len()), (Some(2_000), 0));
}

#[test]
fn a_gang_backtracks_from_a_victim_that_uses_up_what_is_owed() {
    let case = nodes("{count: 2, gpus: 2}").project("a", 2.0).project("b", 1.0).project("c", 2.0);
    let case = case
        .submit(0, "a/small", 1, "priorityClass: very-low")
        .submit(0, "b/fixed", 1, "priorityClass: high")
        .submit(1, "a/large", 2, "");
    assert_eq!(case.submit(9, "c/gang", 1, "numWorkers: 2").run().preempted(), ["large"]);
}

#[test]
fn a_grown_elastic_workload_is_moved_if_it_can_grow_back() {
    let case = borrower_and_owner("{count: 2, gpus: 4}", 4.0, 4.0).pool("placement: {gpu: spread}");
    let end = case
        .submit(0, "b/wide", 1, "numWorkers: 1, maxReplicas: 2")
        .submit(9, "o/whole", 4, "")
        .run();
    assert_eq!(
        (end.held(["b", "o"]), rule(&end, "wide")),
        ([2.0, 4.0], EvictionRule::Consolidation)
    );
}
