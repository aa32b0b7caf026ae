//! Which node, and which GPUs.

use super::{Case, nodes};

fn portion(share: f64) -> String {
    format!("compute: {{gpuPortionRequest: {share}}}")
}

#[test]
fn binpack_fills_and_spread_spreads_both_nodes_and_gpus() {
    let places = |placement: &str| {
        let end = nodes("{count: 2}")
            .pool(&format!("placement: {{{placement}}}"))
            .project("a", 1.0)
            .many(0, 3, "a", 1, &portion(0.25))
            .run();
        ["a0", "a1", "a2"]
            .map(|name| format!("{}/{}", end.hosts(name)[0], end.gpus(name)[0]))
            .join(" ")
    };
    assert_eq!(places(""), "n-1/0 n-1/0 n-1/0");
    assert_eq!(places("device: spread"), "n-1/0 n-1/1 n-1/2");
    assert_eq!(places("gpu: spread"), "n-1/0 n-2/0 n-1/0");
}

#[test]
fn ten_tenths_fill_a_gpu_of_any_size_and_a_slice_of_several_takes_distinct_gpus() {
    assert_eq!(
        nodes("{gpus: 1, gpuMemory: 46067Mi}")
            .project("a", 1.0)
            .many(0, 11, "a", 1, &portion(0.1))
            .run()
            .running()
            .len(),
        10
    );
    let end = nodes("{gpus: 3}").project("a", 1.0).submit(0, "a/pair", 2, &portion(0.25)).run();
    assert_eq!((end.gpus("pair"), end.held(["a"])), (vec![0, 1], [0.5]));
}

#[test]
fn a_slice_in_bytes_is_charged_by_the_gpu_it_lands_on_and_avoids_one_it_cannot_afford() {
    let case = |quota| {
        nodes("{name: small, gpus: 1, gpuMemory: 40Gi}, {name: large, gpus: 2}").project("a", quota)
    };
    let held = |quota| {
        case(quota)
            .submit(0, "a/w", 1, "priorityClass: high, compute: {gpuMemoryRequest: 20Gi}")
            .run()
            .held(["a"])[0]
    };
    assert_eq!([1.0, 0.25, 0.2].map(held), [0.5, 0.25, 0.0]);
}

#[test]
fn a_pod_without_gpus_prefers_a_node_without_them() {
    let end = nodes("{name: gpu, cpu: 4}, {name: cpu, gpus: 0, cpu: 6}")
        .project("a", 0.0)
        .many(0, 2, "a", 0, "compute: {cpuCoreRequest: 4}")
        .run();
    assert_eq!([end.hosts("a0"), end.hosts("a1")], [["cpu-1"], ["gpu-1"]]);
}

#[test]
fn a_pod_gets_a_core_for_each_gpu_unless_it_says_otherwise() {
    let running = |more: &str| {
        nodes("{cpu: 2}").project("a", 8.0).many(0, 8, "a", 1, more).run().running().len()
    };
    assert_eq!(["", &portion(0.5), "compute: {cpuCoreRequest: 0.25}"].map(running), [2, 4, 8]);
}

#[test]
fn each_affinity_operator_selects_its_nodes() {
    let host = |expression: &str| {
        let case = nodes(
            "{name: old, labels: {year: 2020}}, {name: new, labels: {year: 2025}}, {name: bare}",
        )
        .project("a", 8.0);
        let end = case
            .submit(
                0,
                "a/w",
                1,
                &format!(
                    "nodeAffinityRequired: {{nodeSelectorTerms: [{{matchExpressions: [{{key: year, {expression}}}]}}]}}"
                ),
            )
            .run();
        end.hosts("w").concat()
    };
    let expressions = [
        "operator: In, values: [2025]",
        "operator: NotIn, values: [2020, 2025]",
        "operator: Exists",
        "operator: DoesNotExist",
        "operator: Gt, values: [2020]",
        "operator: Lt, values: [2020]",
    ];
    assert_eq!(expressions.map(host), ["new-1", "bare-1", "old-1", "bare-1", "new-1", ""]);
}

#[test]
fn a_projects_default_pools_are_tried_in_order() {
    let case = nodes("{name: h, gpus: 1}, {name: t, gpus: 1, gpuModel: T4}")
        .object("kind: NodePool, name: t4, label: {key: nvidia.com/gpu.product, value: T4}");
    let end = case
        .object("kind: Project, name: a, defaultNodePools: [t4, default]")
        .many(0, 2, "a", 1, "")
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
fn a_numa_aware_pool_passes_over_a_node_where_the_gpus_would_straddle() {
    let host = |aware: bool| {
        let case = nodes("{name: split, gpus: 4, numaNodes: 2}, {name: roomy, numaNodes: 2}")
            .pool(&format!("numaAware: {aware}"));
        case.project("a", 8.0).submit(0, "a/w", 3, "").run().hosts("w").concat()
    };
    assert_eq!([false, true].map(host), ["split-1", "roomy-1"]);
}

fn running_under(strategy: &str, groups: &str, arrivals: impl Fn(Case) -> Case) -> usize {
    arrivals(
        nodes(groups)
            .pool(&format!("placement: {{gpu: {strategy}}}, consolidation: false"))
            .project("a", 99.0),
    )
    .run()
    .running()
    .len()
}

#[test]
fn least_waste_does_not_strand_gpus_for_lack_of_cpu() {
    let arrivals = |case: Case| {
        (0..8).fold(case, |case, n| {
            case.submit(
                n,
                &format!("a/w{n}"),
                1,
                &format!(
                    "compute: {{cpuCoreRequest: {}}}",
                    [6, 6, 6, 6, 2, 2, 2, 2][[0, 4, 1, 2, 3, 5, 6, 7][n as usize]]
                ),
            )
        })
    };
    let running = |strategy| running_under(strategy, "{count: 4, gpus: 2, cpu: 8}", arrivals);
    assert_eq!(running("least-waste"), 8);
}

#[test]
fn least_waste_keeps_a_model_that_is_asked_for_by_name_for_those_who_ask() {
    let picky = "nodeAffinityRequired: {nodeSelectorTerms: [{matchExpressions: [{key: nvidia.com/gpu.product, operator: In, values: [A100]}]}]}";
    let arrivals = |case: Case| {
        (0..8).fold(case, |case, n| {
            case.submit(n, &format!("a/w{n}"), 1, if n % 2 == 0 { picky } else { "" })
        })
    };
    let running = |strategy| {
        running_under(strategy, "{name: rare, gpus: 4, gpuModel: A100}, {gpus: 4}", arrivals)
    };
    assert_eq!(["binpack", "least-waste"].map(running), [6, 8]);
}

#[test]
fn a_swap_pool_offers_less_of_each_gpu() {
    let case = nodes("{gpus: 1, gpuMemory: 20Gi}")
        .pool("swap: {reservedGpuMemory: 4Gi}")
        .project("a", 1.0);
    assert_eq!(
        case.many(0, 5, "a", 1, "compute: {gpuMemoryRequest: 4Gi}").run().running().len(),
        4
    );
}

#[test]
fn slices_in_bytes_are_judged_by_the_least_that_they_could_really_be_charged() {
    let case = |limit: f64| {
        let case = nodes("{name: large, gpus: 1}, {name: small, gpus: 1, gpuMemory: 40Gi}");
        let case = case.object(&format!(
            "kind: Project, name: a, quota: {{default: {{gpu: {{limit: {limit}}}}}}}"
        ));
        case.submit(0, "a/gang", 1, "numWorkers: 3, compute: {gpuMemoryRequest: 30Gi}").until(9_999)
    };
    assert_eq!(case(1.5).held(["a"]), [1.5]);
    let mut end = case(1.4);
    assert_eq!((end.gpu_shares(["a"]), end.reason("gang")), ([0.0], "over-limit"));
}
