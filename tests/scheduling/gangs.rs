//! Plain, elastic and nested gangs, and the network topology that keeps them close.

use super::{Case, nodes};

#[test]
fn a_gang_that_loses_a_node_stops_whole_and_uses_up_no_retry() {
    let case = || {
        nodes("{count: 2}")
            .project("a", 16.0)
            .submit(0, "a/gang", 8, "numWorkers: 2, runsFor: 100")
            .step("at: 40, nodeDown: n-2")
    };
    let end = case().run();
    assert_eq!(end.hosts("gang").len(), 0);
    assert_eq!(end.reason("gang"), "no-room");

    let end = case().step("at: 60, nodeUp: n-2").run();
    assert_eq!(end.finished_at("gang"), Some(120));
    assert_eq!(end["gang"].preemptions, 0);
    assert_eq!(end["gang"].retries, 0);
}

#[test]
fn a_pod_that_succeeded_frees_its_gpu_and_still_counts_towards_its_gang() {
    let end = nodes("{gpus: 2}")
        .project("a", 2.0)
        .submit(0, "a/gang", 1, "numWorkers: 2, runsFor: [10, 100]")
        .submit(1, "a/next", 1, "")
        .run();
    assert_eq!(end.started_at("next"), Some(10));
    assert_eq!(end.finished_at("gang"), Some(100));
}

#[test]
fn a_master_has_its_own_resources_and_is_part_of_the_gang() {
    let end = nodes("{name: cpu, gpus: 0}, {gpus: 4}")
        .project("a", 4.0)
        .submit(0, "a/gang", 2, "numWorkers: 2, masterSpec: {compute: {cpuCoreRequest: 8}}")
        .run();
    assert_eq!(end.hosts("gang"), ["cpu-1", "n-1", "n-1"]);
}

#[test]
fn an_elastic_workload_shrinks_to_its_minimum_before_it_is_evicted_and_grows_back() {
    // The owner's jobs take this many GPUs from second 10 to second 20.
    let pods_and_preemptions = |owner_gpus, at| {
        let end = nodes("{count: 2, gpus: 4}")
            .project("a", 0.0)
            .project("o", 8.0)
            .submit(0, "a/wide", 1, "numWorkers: 4, minReplicas: 4, maxReplicas: 8")
            .submit_many(10, owner_gpus, "o", 1, "runsFor: 10")
            .run_until(at);
        (end.hosts("wide").len(), end["wide"].preemptions)
    };
    assert_eq!(pods_and_preemptions(3, 5), (8, 0));
    assert_eq!(pods_and_preemptions(3, 15), (5, 0));
    assert_eq!(pods_and_preemptions(4, 15), (4, 0));
    assert_eq!(pods_and_preemptions(5, 15), (0, 1));
    assert_eq!(pods_and_preemptions(5, 25), (8, 1));
}

#[test]
fn an_elastic_workload_outlives_a_node_and_two_of_them_share_spare_capacity() {
    let elastic = "numWorkers: 1, maxReplicas: 8";
    let case = nodes("{count: 2, gpus: 4}")
        .project("a", 1.0)
        .project("b", 1.0)
        .submit(0, "a/x", 1, elastic)
        .submit(0, "b/y", 1, elastic);
    assert_eq!(case.run().gpus_held(["a", "b"]), [4.0, 4.0]);

    let end = nodes("{count: 2, gpus: 4}")
        .project("a", 1.0)
        .submit(0, "a/x", 1, elastic)
        .step("at: 5, nodeDown: n-1")
        .run();
    assert_eq!(end.hosts("x"), ["n-2"; 4]);
    assert_eq!(end["x"].waited_seconds, 0.0);
}

#[test]
fn a_nested_gang_grows_and_shrinks_by_whole_replicas() {
    let nested = "numWorkers: 2, minReplicas: 1, maxReplicas: 4, \
         leaderSpec: {compute: {gpuDevicesRequest: 1}}";
    let case = || nodes("{}").project("a", 0.0).project("o", 8.0).submit(0, "a/serve", 1, nested);
    assert_eq!(case().run().hosts("serve").len(), 6);

    let end = case().submit(5, "o/owner", 3, "").run();
    assert_eq!(end.hosts("serve").len(), 3);
    assert_eq!(end.preempted().len(), 0);
}

/// Returns a cluster of two blocks. Block `x` has the racks `a` and `b`, with 3 and 2 nodes. Block
/// `y` has the racks `c`, `d` and `e`, with 4, 1 and 1. A node's name starts with its rack's.
fn fabric() -> Case {
    let racks = [("x", "a", 3), ("x", "b", 2), ("y", "c", 4), ("y", "d", 1), ("y", "e", 1)];
    let groups = racks.map(|(block, rack, count)| {
        format!(
            "{{name: {rack}, count: {count}, gpus: 4, labels: {{block: {block}, rack: {rack}}}}}"
        )
    });
    nodes(&groups.join(","))
        .object("kind: Topology, name: t, levels: [block, rack]")
        .pool("topology: t")
        .project("p", 44.0)
        .project("loan", 0.0)
}

/// Returns the annotation that makes a topology level `preferred` or `required`.
fn level(strictness: &str, name: &str) -> String {
    format!("annotations: [{{name: kai.scheduler/topology-{strictness}-placement, value: {name}}}]")
}

/// Submits a gang whose workers each fill a node. Returns the rack of each worker, as one letter
/// each, and the lowest topology level that holds them all.
fn racks_and_level(case: Case, workers: u32, fields: &str) -> (String, String) {
    let end = case.submit(9, "p/gang", 4, &format!("numWorkers: {workers}, {fields}")).run();
    (
        end.hosts("gang").iter().map(|node| &node[..1]).collect(),
        end["gang"].topology_level().to_owned(),
    )
}

#[test]
fn a_gang_takes_the_tightest_domain_of_the_lowest_level_and_as_few_racks_as_it_can() {
    for (workers, racks, reached) in [
        (2, "bb", "rack"),
        (4, "cccc", "rack"),
        (5, "aaabb", "block"),
        (6, "ccccde", "block"),
        (8, "ccccdebb", ""),
    ] {
        assert_eq!(racks_and_level(fabric(), workers, ""), (racks.into(), reached.into()));
    }
}

#[test]
fn a_preferred_level_is_where_the_search_starts_and_a_required_one_where_it_ends() {
    assert_eq!(
        racks_and_level(fabric(), 4, &level("preferred", "block")),
        ("aaab".into(), "block".into())
    );
    assert_eq!(racks_and_level(fabric(), 5, &level("preferred", "rack")).1, "block");

    let too_wide = |workers, name| {
        fabric()
            .submit(0, "p/gang", 4, &format!("numWorkers: {workers}, {}", level("required", name)))
            .run()
    };
    assert_eq!(
        [too_wide(5, "rack").reason("gang"), too_wide(2, "row").reason("gang")],
        ["never-fits"; 2]
    );
}

#[test]
fn preemption_and_growth_respect_a_required_level() {
    let full = || fabric().submit_many(0, 11, "loan", 4, "");
    assert_eq!(
        racks_and_level(full(), 4, &level("required", "rack")),
        ("cccc".into(), "rack".into())
    );
    assert_eq!(
        racks_and_level(fabric(), 3, &format!("maxReplicas: 9, {}", level("required", "rack"))).0,
        "aaa"
    );
}

#[test]
fn a_gang_that_would_fit_but_not_in_one_domain_says_so() {
    let case = fabric().step("at: 0, nodeDown: c-1").submit(
        1,
        "p/gang",
        4,
        &format!("numWorkers: 4, {}", level("required", "rack")),
    );
    assert_eq!(case.run().reason("gang"), "topology");
}

#[test]
fn preemption_keeps_a_gang_in_one_rack_when_that_needs_no_more_victims() {
    assert_eq!(racks_and_level(fabric().submit_many(0, 11, "loan", 4, ""), 3, "").1, "rack");
}

#[test]
fn an_elastic_workload_is_evicted_whole_rather_than_shrunk_below_its_minimum() {
    let end = nodes("{gpus: 4}")
        .project("a", 1.0)
        .project("o", 3.0)
        .submit(0, "a/fixed", 1, "priorityClass: high")
        .submit(0, "a/wide", 1, "numWorkers: 2, maxReplicas: 3")
        .submit(9, "o/owner", 2, "")
        .run();
    assert_eq!(end.gpus_held(["a", "o"]), [1.0, 2.0]);
    assert_eq!(end.preempted(), ["wide"]);
}
