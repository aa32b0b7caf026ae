//! The scheduler's speed, through the simulator: `cargo bench --bench scheduler`. `docs/internals/performance.md` has the results.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run should say where it failed")]

use std::time::{Duration, Instant};

use allot_bus_schemas::{ActorType, Command};
use allot_domain::{Context, access::Sender, workloads::Stage};
use allot_simulator::{Scenario, Simulation};
use serde_json::{Value, json};

const RUNS: usize = 5;

fn job(name: String, project: &str, spec: Value) -> Value {
    json!({"kind": if spec.get("numWorkers").is_some() { "Distributed" } else { "Training" }, "name": name, "project": project, "spec": spec})
}

fn one_gpu() -> Value {
    json!({"command": "true", "compute": {"gpuDevicesRequest": 1}})
}

/// Nodes of 8 GPUs, half of them promised to `owner`, with these jobs of `borrower` submitted.
fn cluster(nodes: usize, jobs: impl Iterator<Item = Value>) -> Simulation {
    let projects = json!([{"kind": "Project", "name": "borrower"}, {"kind": "Project", "name": "owner", "quota": {"default": {"gpu": {"deserved": 4 * nodes}}}}]);
    let steps: Vec<_> = jobs
        .enumerate()
        .map(|(number, spec)| json!({"apply": job(format!("b{number}"), "borrower", spec)}))
        .collect();
    let scenario =
        json!({"nodes": [{"count": nodes}], "objects": projects, "steps": steps}).to_string();
    Simulation::play(Scenario::read(scenario.as_bytes()).unwrap(), |_, _| {}).unwrap()
}

/// The median time from the submissions until the scheduler has settled, and how many workloads it evicted.
fn time_to_settle(cluster: &Simulation, project: &str, specs: &[Value]) -> (Duration, usize) {
    let admin =
        Sender::new(ActorType::User, cluster.state().access.members.keys().next().unwrap().0);
    let run = |_| {
        let mut engine = cluster.engine.clone();
        for (number, spec) in specs.iter().enumerate() {
            let actions =
                json!([{"submitWorkload": job(format!("new{number}"), project, spec.clone())}]);
            let command: Command = serde_json::from_value(json!({"actions": actions})).unwrap();
            engine.execute(&command, Context::unsealed(1_000, admin.clone())).unwrap();
        }
        let began = Instant::now();
        engine.schedule(1_000, usize::MAX).unwrap();
        let took = began.elapsed();
        (
            took,
            engine.state().workloads.values().filter(|workload| workload.preemptions > 0).count(),
        )
    };
    let mut runs: Vec<_> = (0..RUNS).map(run).collect();
    runs.sort();
    runs[RUNS / 2]
}

fn report(what: &str, time: Duration) {
    println!("{what:<70} {:>10.3} ms", time.as_secs_f64() * 1000.0);
}

fn main() {
    for nodes in [1_000, 3_000, 10_000] {
        let full = cluster(nodes, (0..8 * nodes).map(|_| one_gpu()));
        let gang = json!({"command": "true", "numWorkers": nodes / 2, "compute": {"gpuDevicesRequest": 8}});
        let (time, evicted) = time_to_settle(&full, "owner", &[gang]);
        assert_eq!(evicted, 4 * nodes);
        report(&format!("{nodes} nodes: one gang reclaims half"), time);

        let (time, evicted) = time_to_settle(&full, "owner", &vec![one_gpu(); 1_000]);
        assert_eq!(evicted, 1_000);
        report(&format!("{nodes} nodes: 1,000 one-GPU jobs each reclaim"), time);
        report(
            &format!("{nodes} nodes: 5,000 one-GPU jobs are placed"),
            time_to_settle(&cluster(nodes, [].into_iter()), "owner", &vec![one_gpu(); 5_000]).0,
        );
    }

    for kinds in [1, 1_000, 100_000] {
        let waiting = (0..100_000).map(|number| json!({"compute": {"gpuDevicesRequest": 1, "cpuMemoryRequest": format!("{}Ki", 1 + number % kinds)}}));
        let crowded = cluster(1_000, (0..8_000).map(|_| one_gpu()).chain(waiting));
        assert_eq!(
            crowded
                .state()
                .workloads
                .values()
                .filter(|workload| workload.stage == Stage::Waiting)
                .count(),
            100_000
        );
        report(
            &format!("100,000 waiting, {kinds} different requests: nothing changes"),
            time_to_settle(&crowded, "borrower", &[]).0,
        );
        report(
            &format!("100,000 waiting, {kinds} different requests: one more arrives"),
            time_to_settle(&crowded, "borrower", &[one_gpu()]).0,
        );
        report(
            &format!("100,000 waiting, {kinds} different requests: one job reclaims"),
            time_to_settle(&crowded, "owner", &[one_gpu()]).0,
        );
    }
}
