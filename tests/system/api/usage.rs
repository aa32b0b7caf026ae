//! Usage under Run:ai's names: "metrics" are values over time, and "telemetry" is current totals.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::format_time;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Api, ProjectIds, as_text};
use crate::system::{
    cluster::{Cluster, column, wait_until},
    kinds::{terminal::Terminal, web::bearer},
};

/// Starts a cluster in which `pair` holds two GPUs, `other/half` holds half of one, and `huge`
/// waits because it fits on no node.
fn start_with_workloads() -> (Cluster, Api) {
    let cluster = Cluster::start("--nodes 2 --gpus 4");
    cluster.ask("project create other --gpu-quota 3");
    for workload in
        ["pair -g 2 --cpu-core-request 1.5", "half -p other --gpu-portion-request 0.5", "huge -g 5"]
    {
        cluster.ask(&format!("training submit {workload} -- sleep 600"));
    }
    cluster.wait_for_phase("Running", "pair");
    cluster.wait_for_phase("Running", "half -p other");
    let api = Api::new(&cluster, cluster.bearer());
    (cluster, api)
}

/// Asks for one sample of each of these metrics, over the last ten minutes, for the object at
/// `path`. Returns an array with one string for each series, which is empty if it has no sample.
fn recent_metrics(api: &Api, path: &str, metric_types: &str) -> Value {
    let start = format_time(wall_clock() - 600_000);
    let end = format_time(wall_clock());
    let reply = api.get(&format!(
        "{path}/metrics?metricType={metric_types}&start={start}&end={end}&numberOfSamples=1"
    ));
    let measurements = reply["measurements"].as_array().unwrap();
    measurements.iter().map(|series| json!(column(&series["values"], "value").concat())).collect()
}

/// Returns each total as `GROUP=VALUE`, with slashes between the names of nested groups. `query` is
/// the telemetry type, followed by any other parameters.
fn telemetry(api: &Api, path: &str, query: &str) -> Vec<String> {
    let reply = api.get(&format!("{path}/telemetry?telemetryType={query}"));
    let mut totals = Vec::new();
    for total in reply["values"].as_array().unwrap() {
        let group = column(&total["groups"], "name").join("/");
        totals.push(format!("{group}={}", as_text(&total["value"])));
    }
    totals
}

#[test]
fn metrics_are_kept_over_time_and_through_a_restart_and_stay_out_of_the_log() {
    let (mut cluster, api) = start_with_workloads();
    let position = cluster.ask("status")["position"].clone();
    let workload_path = format!("/workloads/{}", cluster.ask("workload describe pair")["id"]);
    let ProjectIds { project_id, cluster_id } = api.default_project();

    // A sample arrives, and the log does not grow.
    wait_until("a sample of its memory", || {
        recent_metrics(&api, &workload_path, "CPU_MEMORY_USAGE_BYTES") != json!([""])
    });
    assert_eq!(cluster.ask("status")["position"], position);

    // A simulated GPU reports no utilization, so that series is empty instead of zero.
    let metric_types = "CPU_REQUEST_CORES,GPU_ALLOCATION,GPU_UTILIZATION,POD_COUNT";
    assert_eq!(recent_metrics(&api, &workload_path, metric_types), json!(["1.5", "2", "", "1"]));

    // Pods, projects and pools have metrics too.
    let pod_id = as_text(&api.get(&format!("{workload_path}/pods"))["pods"][0]["id"]);
    let pod_path = format!("{workload_path}/pods/{pod_id}");
    assert_eq!(recent_metrics(&api, &pod_path, "GPU_ALLOCATION_PER_GPU"), json!(["1", "1"]));
    let project_path = format!("/org-unit/projects/{project_id}");
    let quotas = recent_metrics(&api, &project_path, "GPU_QUOTA,CPU_QUOTA_MILLICORES");
    assert_eq!(quotas, json!(["", "0"]));
    let pool_path = format!("/clusters/{cluster_id}/nodepools/default");
    assert_eq!(recent_metrics(&api, &pool_path, "TOTAL_GPU_NODES"), json!(["2"]));

    // After a deletion and a restart, a query with `at` (a past position in the log) still finds
    // the workload and its metrics.
    cluster.ask("workload delete pair");
    wait_until("it to go", || !cluster.run("workload describe pair").status.success());
    cluster.stop(Signal::SIGTERM);
    cluster.resume();
    let api = Api::new(&cluster, cluster.bearer());
    let allocation = recent_metrics(&api, &workload_path, &format!("GPU_ALLOCATION&at={position}"));
    assert_eq!(allocation, json!(["2"]));

    // The refusal of an invalid query says what is wrong with it.
    let period = "start=2026-01-01T00:00:00Z&end=2026-01-02T00:00:00Z";
    for (query, cause) in [
        (format!("metricType=HEAT&{period}"), "use one of GPU_UTILIZATION"),
        (format!("metricType=GPU_UTILIZATION_PER_GPU&{period}"), "is not known"),
        (format!("metricType=GPU_QUOTA&{period}&numberOfSamples=1001"), "from 1 to 1000"),
        ("metricType=GPU_QUOTA".into(), "start"),
    ] {
        let line = format!("GET /clusters/{cluster_id}/metrics?{query}");
        let refusal = api.send(400, &line, Value::Null);
        assert!(refusal["message"].as_str().unwrap().contains(cause), "{refusal}");
    }
}

#[test]
fn telemetry_and_top_add_up_only_what_the_caller_may_see() {
    let (cluster, api) = start_with_workloads();
    let member = cluster.service_account("member", "ai-practitioner", "project/other");

    // The administrator's totals cover everything.
    assert_eq!(
        telemetry(&api, "/nodes", "TOTAL_GPUS&groupBy=Nodepool,Node"),
        ["default/node-1=4", "default/node-2=4"]
    );
    assert_eq!(telemetry(&api, "/nodes", "ALLOCATED_GPUS"), ["=2.5"]);
    assert_eq!(telemetry(&api, "/nodes", "FREE_GPUS"), ["=5"]);
    assert_eq!(telemetry(&api, "/org-unit/departments", "GPU_QUOTA&nodepoolName=default"), ["=3"]);
    assert_eq!(
        telemetry(&api, "/workloads", "WORKLOADS_COUNT&groupBy=Phase"),
        ["Pending=1", "Running=2"]
    );
    assert_eq!(telemetry(&api, "/workloads", "GPU_ALLOCATION&filterByPhases=Running"), ["=2.5"]);
    let first_submission = cluster.ask("history --entity-name pair")[0]["position"].clone();
    assert_eq!(
        telemetry(&api, "/org-unit/projects", &format!("GPU_ALLOCATION&at={first_submission}")),
        ["=2"]
    );

    // A member of one project sees only that project, in the API and in `top`.
    let members_api = Api::new(&cluster, bearer(member.command("auth get-token")));
    assert_eq!(
        telemetry(&members_api, "/org-unit/projects", "GPU_ALLOCATION&groupBy=ProjectId"),
        ["other=0.5"]
    );
    assert_eq!(column(&member.ask("top pods"), "name"), ["half"]);
    assert_eq!(member.refusal("top workloads pair").0, "not-found");
    assert_eq!(member.refusal("top nodes").0, "forbidden");

    // `top` also prints CSV, and on a terminal it keeps refreshing.
    assert!(cluster.print("top projects other -o csv").contains(",other,,,,gpu-quota,3\n"));
    let screen = Terminal::start(cluster.command("top"));
    screen.expect("pair");
    cluster.ask("training submit latest -- sleep 600");
    screen.expect("latest");
}
