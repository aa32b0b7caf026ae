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
    assert_eq!((end.hosts("gang").len(), end.reason("gang")), (0, "no-room"));
    let end = case().step("at: 60, nodeUp: n-2").run();
    assert_eq!(
        (end.finished("gang"), end["gang"].preemptions, end["gang"].retries),
        (Some(120), 0, 0)
    );
}

#[test]
fn a_pod_that_ended_well_still_counts_and_its_gpu_is_free() {
    let end = nodes("{gpus: 2}")
        .project("a", 2.0)
        .submit(0, "a/gang", 1, "numWorkers: 2, runsFor: [10, 100]")
        .submit(1, "a/next", 1, "")
        .run();
    assert_eq!((end.started("next"), end.finished("gang")), (Some(10), Some(100)));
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
    let case = |gpus| {
        let case = nodes("{count: 2, gpus: 4}").project("a", 0.0).project("o", 8.0).submit(
            0,
            "a/wide",
            1,
            "numWorkers: 4, minReplicas: 4, maxReplicas: 8",
        );
        case.many(10, gpus, "o", 1, "runsFor: 10")
    };
    let pods_and_preemptions = |gpus, until| {
        let end = case(gpus).until(until);
        (end.hosts("wide").len(), end["wide"].preemptions)
    };
    assert_eq!(
        [(3, 5), (3, 15), (4, 15), (5, 15), (5, 25)]
            .map(|(gpus, until)| pods_and_preemptions(gpus, until)),
        [(8, 0), (5, 0), (4, 0), (0, 1), (8, 1)]
    );
}

#[test]
fn an_elastic_workload_outlives_a_node_and_two_of_them_share_spare_room() {
    let elastic = "numWorkers: 1, maxReplicas: 8";
    let case = nodes("{count: 2, gpus: 4}")
        .project("a", 1.0)
        .project("b", 1.0)
        .submit(0, "a/x", 1, elastic)
        .submit(0, "b/y", 1, elastic);
    assert_eq!(case.run().held(["a", "b"]), [4.0, 4.0]);
    let end = nodes("{count: 2, gpus: 4}")
        .project("a", 1.0)
        .submit(0, "a/x", 1, elastic)
        .step("at: 5, nodeDown: n-1")
        .run();
    assert_eq!((end.hosts("x"), end["x"].waited_seconds), (vec!["n-2"; 4], 0.0));
}

#[test]
fn a_nested_gang_grows_and_shrinks_by_whole_replicas() {
    let nested = "numWorkers: 2, minReplicas: 1, maxReplicas: 4, leaderSpec: {compute: {gpuDevicesRequest: 1}}";
    let case = || nodes("{}").project("a", 0.0).project("o", 8.0).submit(0, "a/serve", 1, nested);
    assert_eq!(case().run().hosts("serve").len(), 6);
    let end = case().submit(5, "o/owner", 3, "").run();
    assert_eq!((end.hosts("serve").len(), end.preempted().len()), (3, 0));
}

/// Block x has racks of 3 and 2 nodes. Block y has racks of 4, 1 and 1.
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

fn level(which: &str, name: &str) -> String {
    format!("annotations: [{{name: kai.scheduler/topology-{which}-placement, value: {name}}}]")
}

fn racks_and_level(case: Case, workers: u32, more: &str) -> (String, String) {
    let end = case.submit(9, "p/gang", 4, &format!("numWorkers: {workers}, {more}")).run();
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
fn making_room_and_growing_respect_a_required_level() {
    let full = || fabric().many(0, 11, "loan", 4, "");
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
fn making_room_keeps_a_gang_in_one_rack_when_that_evicts_no_more() {
    assert_eq!(racks_and_level(fabric().many(0, 11, "loan", 4, ""), 3, "").1, "rack");
}

#[test]
fn an_elastic_workload_never_gives_up_more_than_its_extras_however_the_victims_are_ordered() {
    let case = nodes("{gpus: 4}").project("a", 1.0).project("o", 3.0).submit(
        0,
        "a/fixed",
        1,
        "priorityClass: high",
    );
    let case = case.submit(0, "a/wide", 1, "numWorkers: 2, maxReplicas: 3");
    let end = case.submit(9, "o/owner", 2, "").run();
    assert_eq!((end.held(["a", "o"]), end.preempted()), ([1.0, 2.0], vec!["wide"]));
}
