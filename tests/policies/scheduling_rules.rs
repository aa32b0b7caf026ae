//! The limits and node types of departments and projects, and a cluster's defaults.

use serde_json::json;

use super::{Account, violations};

const DEPARTMENT: &str = "{kind: Department, name: d, schedulingRules: {
    training: {timeLimit: 2h, idleGpuLimit: 30m, nodeTypes: [fast, slow]},
    workspace: {timeLimit: 8h, idleGpuLimit: 1h}, preemptibleWorkspace: {idleGpuLimit: 10m}}}";

/// Returns a manifest that gives the project `p` these rules for training workloads.
fn project(training: &str) -> String {
    format!("{{kind: Project, name: p, department: d, schedulingRules: {{training: {training}}}}}")
}

#[test]
fn a_workload_gets_the_tighter_limits_of_its_kind() {
    let account =
        Account::new().with_manifests(DEPARTMENT).with_manifests(&project("{timeLimit: 1h}"));
    // The limits are the time limit and the idle GPU limit, in seconds. 0 means no limit.
    for (kind, spec, limits) in [
        ("Training", "", (3_600, 1_800)),
        ("Distributed", "numWorkers: 2", (3_600, 1_800)),
        ("Workspace", "", (28_800, 3_600)),
        ("Workspace", "preemptibility: preemptible", (28_800, 600)),
        ("Inference", "", (0, 0)),
    ] {
        let submitted = account
            .submit(&format!("{{kind: {kind}, name: w, spec: {{image: a, {spec}}}}}"))
            .unwrap();
        assert_eq!(
            (submitted.time_limit_seconds, submitted.idle_gpu_limit_seconds),
            limits,
            "{kind} {spec}"
        );
    }

    let tightened = account.with_manifests(&DEPARTMENT.replace("2h", "10m"));
    assert_eq!(
        tightened.submit("{kind: Training, name: w, spec: {image: a}}").unwrap().time_limit_seconds,
        600
    );
}

#[test]
fn a_project_cannot_loosen_its_departments_rule() {
    let mut account = Account::new().with_manifests(DEPARTMENT);
    for (rule, remedy) in [
        ("{timeLimit: 3h}", "at most 2h"),
        ("{idleGpuLimit: 1h}", "at most 30m"),
        ("{nodeTypes: [huge]}", "fast, slow"),
    ] {
        let refusal = account.try_apply("admin", &project(rule)).unwrap_err();
        assert!(
            refusal.message.contains("only tighten") && refusal.message.ends_with(remedy),
            "{refusal}"
        );
    }
}

#[test]
fn a_workload_is_kept_to_the_node_types_of_its_project() {
    let account =
        Account::new().with_manifests(DEPARTMENT).with_manifests(&project("{nodeTypes: [slow]}"));
    let submit = |spec: &str| {
        account.submit(&format!("{{kind: Training, name: w, spec: {{image: a, {spec}}}}}"))
    };
    let affinity = json!(submit("").unwrap().needs.unwrap().worker.unwrap().affinity);
    assert_eq!(
        affinity,
        json!([
            {"matchExpressions": [{"key": "run.ai/type", "operator": "In", "values": ["slow"]}]},
        ])
    );
    assert_eq!(
        violations(&submit("nodeType: fast").unwrap_err()),
        ["nodeType nodeTypes project/p"]
    );
}

#[test]
fn a_cluster_has_defaults_for_cpu_memory_priority_and_category_but_implies_no_limit() {
    let with_limit_range = |extra_fields: &str| {
        let range = format!(
            "{{cpuDefaultRequestGpuFactor: 4, memoryDefaultRequestGpuFactor: 1Gi, {extra_fields}}}"
        );
        let kinds = "{Training: {priority: medium, category: Research}}";
        Account::new().with_manifests(&format!(
            "{{kind: Cluster, name: default, settings: {{limitRange: {range}, kinds: {kinds}}}}}"
        ))
    };
    // `submit` returns the requests for CPU in millicores and memory in MiB, and then the two
    // limits.
    let submit = |account: &Account, compute: &str| {
        let manifest =
            format!("{{kind: Training, name: w, spec: {{image: a, compute: {compute}}}}}");
        let submitted = account.submit(&manifest).unwrap();
        let spec = submitted.spec.unwrap();
        assert_eq!(json!(spec)["priorityClass"], "medium");
        assert_eq!(spec.category, "Research");
        let pod = submitted.needs.unwrap().worker.unwrap();
        let compute = spec.compute.unwrap_or_default();
        (
            pod.cpu_millicores,
            pod.memory_bytes >> 20,
            compute.cpu_core_limit,
            compute.cpu_memory_limit,
        )
    };

    let plain = with_limit_range("");
    assert_eq!(submit(&plain, "{gpuDevicesRequest: 2}"), (8_000, 2_048, None, None));
    assert_eq!(submit(&plain, "{gpuPortionRequest: 0.5}"), (2_000, 512, None, None));
    assert_eq!(
        submit(&plain, "{gpuDevicesRequest: 2, cpuCoreLimit: 3}"),
        (3_000, 2_048, Some(3.0), None)
    );
    assert_eq!(submit(&plain, "{cpuCoreLimit: 3}"), (300, 100, Some(3.0), None));

    let limited = with_limit_range("cpuDefaultLimitGpuFactor: 6");
    assert_eq!(submit(&limited, "{gpuDevicesRequest: 2}"), (8_000, 2_048, Some(12.0), None));
}
