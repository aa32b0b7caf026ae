//! Metrics over time and telemetry, under Run:ai's names.

use allot_bus::clock::wall_clock;
use allot_bus_schemas::units::format_time;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Api, id};
use crate::system::{
    cluster::{Cluster, column, wait_until},
    kinds::{terminal::Terminal, web::bearer},
};

fn busy_cluster() -> (Cluster, Api) {
    let cluster = Cluster::start("--nodes 2 --gpus 4");
    cluster.ask("project create other --gpu-quota 3");
    for workload in
        ["pair -g 2 --cpu-core-request 1.5", "half -p other --gpu-portion-request 0.5", "huge -g 5"]
    {
        cluster.ask(&format!("training submit {workload} -- sleep 600"));
    }
    cluster.reach("Running", "pair");
    cluster.reach("Running", "half -p other");
    let api = Api::new(&cluster, cluster.bearer());
    (cluster, api)
}

/// Each measurement's values over the last ten minutes.
fn series(api: &Api, path: &str, names: &str) -> Value {
    let [start, end] = [600_000, 0].map(|ago| format_time(wall_clock() - ago));
    let reply = api.get(&format!(
        "{path}/metrics?metricType={names}&start={start}&end={end}&numberOfSamples=1"
    ));
    reply["measurements"]
        .as_array()
        .unwrap()
        .iter()
        .map(|own| json!(column(&own["values"], "value").concat()))
        .collect()
}

#[test]
fn metrics_are_kept_over_time_and_through_a_restart_and_stay_out_of_the_log() {
    let (mut cluster, api) = busy_cluster();
    let (position, pair) =
        (cluster.ask("status")["position"].clone(), cluster.ask("workload describe pair"));
    let (own, [project, home]) = (format!("/workloads/{}", pair["id"]), api.home());
    wait_until("a sample of its memory", || {
        series(&api, &own, "CPU_MEMORY_USAGE_BYTES") != json!([""])
    });
    assert_eq!(cluster.ask("status")["position"], position);
    // A simulated GPU has no utilization, which is not the same as none.
    assert_eq!(
        series(&api, &own, "CPU_REQUEST_CORES,GPU_ALLOCATION,GPU_UTILIZATION,POD_COUNT"),
        json!(["1.5", "2", "", "1"])
    );
    let pod = id(&api.get(&format!("{own}/pods"))["pods"][0]["id"]);
    assert_eq!(
        series(&api, &format!("{own}/pods/{pod}"), "GPU_ALLOCATION_PER_GPU"),
        json!(["1", "1"])
    );
    assert_eq!(
        series(&api, &format!("/org-unit/projects/{project}"), "GPU_QUOTA,CPU_QUOTA_MILLICORES"),
        json!(["", "0"])
    );
    assert_eq!(
        series(&api, &format!("/clusters/{home}/nodepools/default"), "TOTAL_GPU_NODES"),
        json!(["2"])
    );

    cluster.ask("workload delete pair");
    wait_until("it to go", || !cluster.run("workload describe pair").status.success());
    cluster.stop(Signal::SIGTERM);
    cluster.resume();
    let api = Api::new(&cluster, cluster.bearer());
    assert_eq!(series(&api, &own, &format!("GPU_ALLOCATION&at={position}")), json!(["2"]));

    let period = "start=2026-01-01T00:00:00Z&end=2026-01-02T00:00:00Z";
    for (query, said) in [
        (format!("metricType=HEAT&{period}"), "use one of GPU_UTILIZATION"),
        (format!("metricType=GPU_UTILIZATION_PER_GPU&{period}"), "is not known"),
        (format!("metricType=GPU_QUOTA&{period}&numberOfSamples=1001"), "from 1 to 1000"),
        ("metricType=GPU_QUOTA".into(), "start"),
    ] {
        let refusal = api.send(400, &format!("GET /clusters/{home}/metrics?{query}"), Value::Null);
        assert!(refusal["message"].as_str().unwrap().contains(said), "{refusal}");
    }
}

#[test]
fn telemetry_and_top_add_up_only_what_the_caller_may_see() {
    let (cluster, api) = busy_cluster();
    let member = cluster.robot("member", "ai-practitioner", "project/other");
    let totals = |api: &Api, path: &str, query: &str| -> Vec<String> {
        let reply = api.get(&format!("{path}/telemetry?telemetryType={query}"));
        let total = |own: &Value| {
            format!("{}={}", column(&own["groups"], "name").join("/"), id(&own["value"]))
        };
        reply["values"].as_array().unwrap().iter().map(total).collect()
    };
    assert_eq!(
        totals(&api, "/nodes", "TOTAL_GPUS&groupBy=Nodepool,Node"),
        ["default/node-1=4", "default/node-2=4"]
    );
    assert_eq!(
        [totals(&api, "/nodes", "ALLOCATED_GPUS"), totals(&api, "/nodes", "FREE_GPUS")],
        [["=2.5"], ["=5"]]
    );
    assert_eq!(totals(&api, "/org-unit/departments", "GPU_QUOTA&nodepoolName=default"), ["=3"]);
    assert_eq!(
        totals(&api, "/workloads", "WORKLOADS_COUNT&groupBy=Phase"),
        ["Pending=1", "Running=2"]
    );
    assert_eq!(totals(&api, "/workloads", "GPU_ALLOCATION&filterByPhases=Running"), ["=2.5"]);
    let first_submission = cluster.ask("history --entity-name pair")[0]["position"].clone();
    assert_eq!(
        totals(&api, "/org-unit/projects", &format!("GPU_ALLOCATION&at={first_submission}")),
        ["=2"]
    );
    let theirs = Api::new(&cluster, bearer(member.command("auth get-token")));
    assert_eq!(
        totals(&theirs, "/org-unit/projects", "GPU_ALLOCATION&groupBy=ProjectId"),
        ["other=0.5"]
    );

    assert_eq!(column(&member.ask("top pods"), "name"), ["half"]);
    assert_eq!(
        [member.refusal("top workloads pair").0, member.refusal("top nodes").0],
        ["not-found", "forbidden"]
    );
    assert!(cluster.print("top projects other -o csv").contains(",other,,,,gpu-quota,3\n"));
    let screen = Terminal::start(cluster.command("top"));
    screen.expect("pair");
    cluster.ask("training submit latest -- sleep 600");
    screen.expect("latest");
}
