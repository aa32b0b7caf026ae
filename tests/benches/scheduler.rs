//! Measures the scheduler's speed on clusters that the simulator builds.
//!
//! Run it with `cargo bench --bench scheduler`. The results are in `docs/internals/performance.md`.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where it failed")]

use std::time::{Duration, Instant};

use allot_bus_schemas::{ActorType, Command};
use allot_domain::{Context, access::Sender, workloads::Stage};
use allot_simulator::{Scenario, Simulation};
use serde_json::{Value, json};

/// Each figure is the median of this many runs.
const RUNS: usize = 5;

/// One scheduling pass. Measurements sort by their time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Measurement {
    time: Duration,
    evicted_workloads: usize,
}

fn job(name: String, project: &str, spec: Value) -> Value {
    let kind = if spec.get("numWorkers").is_some() { "Distributed" } else { "Training" };
    json!({"kind": kind, "name": name, "project": project, "spec": spec})
}

fn one_gpu() -> Value {
    json!({"command": "true", "compute": {"gpuDevicesRequest": 1}})
}

/// Builds a cluster of nodes with 8 GPUs each. The project `owner` has a quota of half the GPUs,
/// and the project `borrower` has submitted jobs with these specs.
fn cluster(nodes: usize, specs: impl Iterator<Item = Value>) -> Simulation {
    let quota = json!({"default": {"gpu": {"deserved": 4 * nodes}}});
    let projects = json!([
        {"kind": "Project", "name": "borrower"},
        {"kind": "Project", "name": "owner", "quota": quota},
    ]);
    let steps: Vec<_> = specs
        .enumerate()
        .map(|(number, spec)| json!({"apply": job(format!("b{number}"), "borrower", spec)}))
        .collect();
    let scenario =
        json!({"nodes": [{"count": nodes}], "objects": projects, "steps": steps}).to_string();
    Simulation::play(Scenario::read(scenario.as_bytes()).unwrap(), |_, _| {}).unwrap()
}

/// Submits jobs to a copy of the cluster, and times the scheduler until it has nothing left to do.
/// Returns the median run.
fn measure(cluster: &Simulation, project: &str, specs: &[Value]) -> Measurement {
    let admin_id = cluster.state().access.members.keys().next().unwrap().0;
    let admin = Sender::new(ActorType::User, admin_id);
    let mut runs = Vec::new();
    for _ in 0..RUNS {
        let mut engine = cluster.engine.clone();
        for (number, spec) in specs.iter().enumerate() {
            let actions =
                json!([{"submitWorkload": job(format!("new{number}"), project, spec.clone())}]);
            let command: Command = serde_json::from_value(json!({"actions": actions})).unwrap();
            engine.execute(&command, Context::unsealed(1_000, admin.clone())).unwrap();
        }

        let began = Instant::now();
        engine.schedule(1_000, usize::MAX).unwrap();
        let time = began.elapsed();
        let evicted = engine.state().workloads.values().filter(|workload| workload.preemptions > 0);
        runs.push(Measurement { time, evicted_workloads: evicted.count() });
    }
    runs.sort();
    runs[RUNS / 2]
}

fn report(label: &str, measurement: Measurement) {
    println!("{label:<70} {:>10.3} ms", measurement.time.as_secs_f64() * 1000.0);
}

/// Measures reclaiming in a full cluster, and placing in an empty one.
fn measure_cluster_size(nodes: usize) {
    let full = cluster(nodes, (0..8 * nodes).map(|_| one_gpu()));
    let gang =
        json!({"command": "true", "numWorkers": nodes / 2, "compute": {"gpuDevicesRequest": 8}});
    let measurement = measure(&full, "owner", &[gang]);
    assert_eq!(measurement.evicted_workloads, 4 * nodes);
    report(&format!("{nodes} nodes: one gang reclaims half"), measurement);

    let measurement = measure(&full, "owner", &vec![one_gpu(); 1_000]);
    assert_eq!(measurement.evicted_workloads, 1_000);
    report(&format!("{nodes} nodes: 1,000 one-GPU jobs each reclaim"), measurement);

    let empty = cluster(nodes, [].into_iter());
    let measurement = measure(&empty, "owner", &vec![one_gpu(); 5_000]);
    report(&format!("{nodes} nodes: 5,000 one-GPU jobs are placed"), measurement);
}

/// Measures a full cluster in which 100,000 jobs wait, with this many different requests.
fn measure_long_queue(distinct_requests: usize) {
    let queued = (0..100_000).map(|number| {
        let memory = format!("{}Ki", 1 + number % distinct_requests);
        json!({"compute": {"gpuDevicesRequest": 1, "cpuMemoryRequest": memory}})
    });
    let crowded = cluster(1_000, (0..8_000).map(|_| one_gpu()).chain(queued));
    let workloads = crowded.state().workloads.values();
    assert_eq!(workloads.filter(|workload| workload.stage == Stage::Waiting).count(), 100_000);

    let label = format!("100,000 waiting, {distinct_requests} different requests");
    report(&format!("{label}: nothing changes"), measure(&crowded, "borrower", &[]));
    report(&format!("{label}: one more arrives"), measure(&crowded, "borrower", &[one_gpu()]));
    report(&format!("{label}: one job reclaims"), measure(&crowded, "owner", &[one_gpu()]));
}

fn main() {
    for nodes in [1_000, 3_000, 10_000] {
        measure_cluster_size(nodes);
    }
    for distinct_requests in [1, 1_000, 100_000] {
        measure_long_queue(distinct_requests);
    }
}
