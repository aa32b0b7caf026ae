//! Which node a pod is placed on, and which of its GPUs the pod gets.

use super::{Case, affinity, nodes};

fn portion(share: f64) -> String {
    format!("compute: {{gpuPortionRequest: {share}}}")
}

#[test]
fn binpack_fills_and_spread_spreads_both_nodes_and_gpus() {
    let nodes_and_gpus = |placement: &str| {
        let end = nodes("{count: 2}")
            .pool(&format!("placement: {{{placement}}}"))
            .project("a", 1.0)
            .submit_many(0, 3, "a", 1, &portion(0.25))
            .run();
        ["a0", "a1", "a2"]
            .map(|name| format!("{}/{}", end.hosts(name)[0], end.gpus(name)[0]))
            .join(" ")
    };
    assert_eq!(nodes_and_gpus(""), "n-1/0 n-1/0 n-1/0");
    assert_eq!(nodes_and_gpus("device: spread"), "n-1/0 n-1/1 n-1/2");
    assert_eq!(nodes_and_gpus("gpu: spread"), "n-1/0 n-2/0 n-1/0");
}

#[test]
fn ten_tenths_fill_a_gpu_of_any_size_and_a_pods_fractions_are_on_distinct_gpus() {
    let end = nodes("{gpus: 1, gpuMemory: 46067Mi}")
        .project("a", 1.0)
        .submit_many(0, 11, "a", 1, &portion(0.1))
        .run();
    assert_eq!(end.running().len(), 10);

    let end = nodes("{gpus: 3}").project("a", 1.0).submit(0, "a/pair", 2, &portion(0.25)).run();
    assert_eq!(end.gpus("pair"), [0, 1]);
    assert_eq!(end.gpus_held(["a"]), [0.5]);
}

#[test]
fn a_gpu_memory_request_is_charged_by_its_gpus_size_and_avoids_one_beyond_its_quota() {
    let case = |quota| {
        nodes("{name: small, gpus: 1, gpuMemory: 40Gi}, {name: large, gpus: 2}").project("a", quota)
    };
    let held = |quota| {
        case(quota)
            .submit(0, "a/w", 1, "priorityClass: high, compute: {gpuMemoryRequest: 20Gi}")
            .run()
            .gpus_held(["a"])[0]
    };
    assert_eq!([1.0, 0.25, 0.2].map(held), [0.5, 0.25, 0.0]);
}

#[test]
fn a_pod_without_gpus_prefers_a_node_without_them() {
    let end = nodes("{name: gpu, cpu: 4}, {name: cpu, gpus: 0, cpu: 6}")
        .project("a", 0.0)
        .submit_many(0, 2, "a", 0, "compute: {cpuCoreRequest: 4}")
        .run();
    assert_eq!([end.hosts("a0"), end.hosts("a1")], [["cpu-1"], ["gpu-1"]]);
}

#[test]
fn a_pod_gets_a_core_for_each_gpu_unless_it_says_otherwise() {
    let running = |fields: &str| {
        nodes("{cpu: 2}").project("a", 8.0).submit_many(0, 8, "a", 1, fields).run().running().len()
    };
    assert_eq!(["", &portion(0.5), "compute: {cpuCoreRequest: 0.25}"].map(running), [2, 4, 8]);
}

#[test]
fn each_affinity_operator_selects_its_nodes() {
    let host = |condition: &str| {
        let groups =
            "{name: old, labels: {year: 2020}}, {name: new, labels: {year: 2025}}, {name: bare}";
        let end =
            nodes(groups).project("a", 8.0).submit(0, "a/w", 1, &affinity("year", condition)).run();
        end.hosts("w").concat()
    };
    assert_eq!(host("operator: In, values: [2025]"), "new-1");
    assert_eq!(host("operator: NotIn, values: [2020, 2025]"), "bare-1");
    assert_eq!(host("operator: Exists"), "old-1");
    assert_eq!(host("operator: DoesNotExist"), "bare-1");
    assert_eq!(host("operator: Gt, values: [2020]"), "new-1");
    assert_eq!(host("operator: Lt, values: [2020]"), "");
}

#[test]
fn a_projects_default_pools_are_tried_in_order() {
    let case = nodes("{name: h, gpus: 1}, {name: t, gpus: 1, gpuModel: T4}")
        .object("kind: NodePool, name: t4, label: {key: nvidia.com/gpu.product, value: T4}");
    let end = case
        .object("kind: Project, name: a, defaultNodePools: [t4, default]")
        .submit_many(0, 2, "a", 1, "")
        .run();
    assert_eq!([end.hosts("a0"), end.hosts("a1")], [["t-1"], ["h-1"]]);
}

#[test]
fn several_gpus_come_from_the_best_connected_set() {
    let end = nodes("{nvlinkGroups: 2}")
        .project("a", 8.0)
        .submit(0, "a/one", 1, "")
        .submit(0, "a/four", 4, "")
        .submit(0, "a/two", 2, "")
        .run();
    assert_eq!([end.gpus("four"), end.gpus("two")], [vec![4, 5, 6, 7], vec![1, 2]]);
}

#[test]
fn a_numa_aware_pool_skips_a_node_where_the_gpus_would_span_numa_nodes() {
    let host = |aware: bool| {
        let case = nodes("{name: split, gpus: 4, numaNodes: 2}, {name: roomy, numaNodes: 2}")
            .pool(&format!("numaAware: {aware}"));
        case.project("a", 8.0).submit(0, "a/w", 3, "").run().hosts("w").concat()
    };
    assert_eq!([false, true].map(host), ["split-1", "roomy-1"]);
}

/// Returns a cluster in which only the placement strategy decides how many workloads can run.
fn with_strategy(strategy: &str, groups: &str) -> Case {
    nodes(groups)
        .pool(&format!("placement: {{gpu: {strategy}}}, consolidation: false"))
        .project("a", 99.0)
}

#[test]
fn least_waste_does_not_strand_gpus_for_lack_of_cpu() {
    let mut case = with_strategy("least-waste", "{count: 4, gpus: 2, cpu: 8}");
    for (at, cores) in (0..).zip([6, 2, 6, 6, 6, 2, 2, 2]) {
        let spec = format!("compute: {{cpuCoreRequest: {cores}}}");
        case = case.submit(at, &format!("a/w{at}"), 1, &spec);
    }
    assert_eq!(case.run().running().len(), 8);
}

#[test]
fn least_waste_saves_a_gpu_model_for_the_workloads_that_require_it() {
    let needs_a100 = affinity("nvidia.com/gpu.product", "operator: In, values: [A100]");
    let running = |strategy| {
        let mut case = with_strategy(strategy, "{name: rare, gpus: 4, gpuModel: A100}, {gpus: 4}");
        for at in 0..8 {
            let spec = if at % 2 == 0 { needs_a100.as_str() } else { "" };
            case = case.submit(at, &format!("a/w{at}"), 1, spec);
        }
        case.run().running().len()
    };
    assert_eq!(running("binpack"), 6);
    assert_eq!(running("least-waste"), 8);
}

#[test]
fn a_swap_pool_offers_less_of_each_gpu() {
    let case = nodes("{gpus: 1, gpuMemory: 20Gi}")
        .pool("swap: {reservedGpuMemory: 4Gi}")
        .project("a", 1.0);
    assert_eq!(
        case.submit_many(0, 5, "a", 1, "compute: {gpuMemoryRequest: 4Gi}").run().running().len(),
        4
    );
}

#[test]
fn gpu_memory_requests_are_held_to_a_limit_by_their_lowest_possible_charge() {
    let case = |limit: f64| {
        let case = nodes("{name: large, gpus: 1}, {name: small, gpus: 1, gpuMemory: 40Gi}");
        let case = case.object(&format!(
            "kind: Project, name: a, quota: {{default: {{gpu: {{limit: {limit}}}}}}}"
        ));
        case.submit(0, "a/gang", 1, "numWorkers: 3, compute: {gpuMemoryRequest: 30Gi}")
            .run_until(9_999)
    };
    assert_eq!(case(1.5).gpus_held(["a"]), [1.5]);

    let mut end = case(1.4);
    assert_eq!(end.gpu_shares(["a"]), [0.0]);
    assert_eq!(end.reason("gang"), "over-limit");
}
