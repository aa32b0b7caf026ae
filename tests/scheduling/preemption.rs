//! Which workloads are evicted for another, by consolidation, reclaim and priority.

use allot_bus_schemas::EvictionRule;

use super::{Case, affinity, nodes};

/// Returns a cluster with the projects `b`, which borrows GPUs, and `o`, which takes them back.
fn borrower_and_owner(groups: &str, borrower_quota: f64, owner_quota: f64) -> Case {
    nodes(groups).project("b", borrower_quota).project("o", owner_quota)
}

#[test]
fn victims_go_by_lowest_priority_then_fewest_gpus_then_latest_start() {
    let victims_for = |gpus| {
        let end = borrower_and_owner("{gpus: 6}", 0.0, 6.0)
            .submit(0, "b/least", 2, "priorityClass: very-low")
            .submit(1, "b/old", 1, "")
            .submit(2, "b/young", 1, "")
            .submit(3, "b/wide", 2, "")
            .submit(9, "o/owner", gpus, "")
            .run();
        end.preempted().join(" ")
    };
    assert_eq!(victims_for(2), "least");
    assert_eq!(victims_for(3), "least young");
    assert_eq!(victims_for(4), "least old young");
}

#[test]
fn a_small_workload_stays_when_a_large_one_must_go_anyway() {
    let case = borrower_and_owner("{gpus: 6}", 2.0, 4.0)
        .submit_many(0, 2, "b", 1, "")
        .submit(0, "b/large", 4, "");
    assert_eq!(case.submit(9, "o/owner", 4, "").run().preempted(), ["large"]);
}

#[test]
fn between_nodes_the_fewest_gpus_and_then_the_fewest_victims_win() {
    let victims = |small_workloads| {
        let end = borrower_and_owner("{count: 2, gpus: 4}", 0.0, 8.0)
            .submit(0, "b/whole", 4, "")
            .submit_many(1, small_workloads, "b", 1, "")
            .submit(9, "o/owner", 4, "")
            .run();
        end.preempted().join(" ")
    };
    assert_eq!(victims(3), "b0 b1 b2");
    assert_eq!(victims(4), "whole");
}

#[test]
fn a_reclaim_empties_one_node_rather_than_evicting_from_several() {
    let case = borrower_and_owner("{count: 4, gpus: 4}", 12.0, 4.0)
        .pool("placement: {gpu: spread}")
        .submit_many(0, 16, "b", 1, "");
    let end = case.submit(9, "o/owner", 4, "").run();
    assert_eq!(end.gpus_held(["b", "o"]), [12.0, 4.0]);
    assert_eq!(end.preempted().len(), 4);
}

#[test]
fn a_gang_skips_the_preferred_victims_if_they_would_use_up_what_it_may_reclaim() {
    let on =
        |node: &str| affinity("kubernetes.io/hostname", &format!("operator: In, values: [{node}]"));
    let end = borrower_and_owner("{count: 3, gpus: 4}", 4.0, 8.0)
        .pool("consolidation: false")
        .submit(0, "b/half-1", 2, &on("n-1"))
        .submit(0, "b/half-2", 2, &on("n-2"))
        .submit_many(1, 4, "b", 1, &on("n-3"))
        .submit(9, "o/gang", 4, "numWorkers: 2")
        .run();
    assert_eq!(end.preempted(), ["half-1", "half-2"]);
}

#[test]
fn a_project_within_its_quota_takes_from_one_above_quota_even_if_that_is_within_its_fair_share() {
    let case = borrower_and_owner(
        "{gpus: 4, labels: {run.ai/type: fast}}, {name: slow, gpus: 4}",
        1.0,
        2.0,
    );
    let end = case
        .submit_many(0, 4, "b", 1, "nodeType: fast")
        .submit(9, "o/owner", 2, "nodeType: fast")
        .run();
    assert_eq!(end.preempted(), ["b2", "b3"]);
    assert_eq!(end.eviction_rule("b3"), EvictionRule::AboveQuota);
}

#[test]
fn a_project_within_its_quota_is_a_victim_only_if_its_department_promised_too_much() {
    let held_by_outsider = |department_quota| {
        let case = nodes("{gpus: 4}").object(&format!(
            "kind: Department, name: d, \
             quota: {{default: {{gpu: {{deserved: {department_quota}}}}}}}"
        ));
        let case = case
            .object(
                "kind: Project, name: in, department: d, quota: {default: {gpu: {deserved: 4}}}",
            )
            .project("out", 2.0);
        case.submit_many(0, 4, "in", 1, "").submit_many(9, 2, "out", 1, "").run().gpus_held(["out"])
            [0]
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
            .submit_many(0, 2, "a", 1, "")
    };
    // Two GPUs replace two.
    let end = case().submit(5, "a/urgent", 2, "priorityClass: medium").run();
    assert_eq!(end.running(), ["fixed", "urgent"]);
    assert_eq!(end.eviction_rule("a0"), EvictionRule::Priority);

    // Six GPUs may not replace three.
    let smaller = nodes("{}").project("a", 8.0).submit(0, "a/small", 3, "");
    assert_eq!(smaller.submit(5, "a/large", 6, "priorityClass: medium").run().running(), ["small"]);

    // An equal priority preempts nothing.
    assert!(case().submit(5, "a/equal", 1, "").run().preempted().is_empty());
}

#[test]
fn priority_also_preempts_to_stay_under_a_limit() {
    let case = nodes("{}")
        .object("kind: Project, name: a, quota: {default: {gpu: {limit: 2}}}")
        .submit_many(0, 2, "a", 1, "");
    assert_eq!(
        case.submit(5, "a/urgent", 1, "priorityClass: medium").run().running(),
        ["a0", "urgent"]
    );
}

#[test]
fn reclaim_and_priority_combine_for_one_workload() {
    let not_on_first_node = affinity("kubernetes.io/hostname", "operator: NotIn, values: [n-1]");
    let end = borrower_and_owner("{gpus: 4}, {name: other, gpus: 2}", 0.0, 6.0)
        .pool("consolidation: false")
        .submit(0, "o/fixed", 2, &format!("priorityClass: high, {not_on_first_node}"))
        .submit(0, "b/loan", 3, "")
        .submit(0, "o/minor", 1, "")
        .step("at: 4, delete: {project: o, name: fixed}")
        .submit(5, "o/major", 4, "priorityClass: medium")
        .run();
    assert_eq!(end.eviction_rule("loan"), EvictionRule::AboveFairShare);
    assert_eq!(end.eviction_rule("minor"), EvictionRule::Priority);
    assert_eq!(end.running(), ["major", "minor"]);
}

#[test]
fn consolidation_moves_a_workload_only_if_enabled_and_it_can_restart_at_once() {
    let case = |settings: &str, right_gpus| {
        let case = borrower_and_owner("{count: 2, gpus: 4}", 8.0, 8.0)
            .pool(&format!("placement: {{gpu: spread}}, {settings}"));
        case.submit(0, "b/left", 1, "")
            .submit(0, "b/right", right_gpus, "")
            .submit(5, "o/whole", 4, "")
            .run()
    };
    let end = case("", 2);
    assert_eq!(end.running().len(), 3);
    assert_eq!(end.hosts("left"), ["n-2"]);
    assert_eq!(end.eviction_rule("left"), EvictionRule::Consolidation);

    assert!(case("consolidation: false", 2).preempted().is_empty());
    assert!(case("", 4).preempted().is_empty());
}

#[test]
fn consolidation_restarts_a_workload_at_most_once_an_hour() {
    let on = |side: &str| affinity("side", &format!("operator: In, values: [{side}]"));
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
    let waiting = case().run_until(3_600);
    assert_eq!(waiting["long"].preemptions, 1);
    assert_eq!(waiting.started_at("second"), None);

    let message = &waiting["long"].last_eviction.as_ref().unwrap().message;
    assert!(message.starts_with("restarted"), "{message}");
    assert_eq!(case().run_until(4_000).started_at("second"), Some(3_610));
}

#[test]
fn nobody_is_evicted_while_a_later_pool_has_room_or_before_the_minimum_runtime() {
    let case = borrower_and_owner("{gpus: 1}, {name: spare, gpus: 1, gpuModel: T4}", 0.0, 2.0)
        .pool("minRuntime: 90s");
    let case = case
        .object("kind: NodePool, name: t4, label: {key: nvidia.com/gpu.product, value: T4}")
        .submit(0, "b/loan", 1, "");
    let end = case.submit_many(5, 2, "o", 1, "nodePools: [default, t4]").run_until(200);
    assert_eq!(end.hosts("o0"), ["spare-1"]);
    assert_eq!(end.started_at("o0"), Some(5));
    assert_eq!(end.started_at("o1"), Some(90));
}

#[test]
fn an_evicted_workload_keeps_its_place_in_the_queue() {
    let case = borrower_and_owner("{gpus: 1}", 0.0, 1.0)
        .submit(0, "b/first", 1, "runsFor: 100")
        .submit(1, "b/second", 1, "runsFor: 100");
    let end = case.submit(10, "o/owner", 1, "runsFor: 20").set("restartCost", 7).run();
    assert_eq!(end.finished_at("first"), Some(127));
    assert_eq!(end["first"].waited_seconds, 20.0);
    assert_eq!(end.started_at("second"), Some(127));
}

#[test]
fn an_evicted_preemptor_waits_one_minute_and_then_two_before_preempting_again() {
    let case = nodes("{gpus: 1}")
        .project("a", 1.0)
        .submit(0, "a/filler", 1, "priorityClass: very-low")
        .submit(1, "a/middle", 1, "");
    // `evict_middle` evicts `middle`, and suspends it for just long enough for `filler` to start
    // again.
    let evict_middle = |case: Case, at: u32| {
        case.submit(at, &format!("a/top-{at}"), 1, "priorityClass: medium, runsFor: 2")
            .step(&format!("at: {}, suspend: {{project: a, name: middle}}", at + 1))
            .step(&format!("at: {}, resume: {{project: a, name: middle}}", at + 3))
    };
    let case = evict_middle(case, 100);
    let end = evict_middle(case, 1_000).run_until(2_000);
    assert_eq!(end.running(), ["middle"]);
    assert_eq!(end["middle"].waited_seconds, (60.0 - 2.0) + (120.0 - 2.0));
}

#[test]
fn a_gang_backtracks_from_a_victim_that_uses_up_what_it_may_reclaim() {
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
    assert_eq!(end.gpus_held(["b", "o"]), [2.0, 4.0]);
    assert_eq!(end.eviction_rule("wide"), EvictionRule::Consolidation);
}
