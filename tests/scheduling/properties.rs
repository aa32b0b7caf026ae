//! Runs random scenarios under the oracle, which checks the scheduler's rules at every event. Set
//! `PROPTEST_CASES` to run more of them.
//!
//! A value that is repeated in a `select` is that much more likely to be drawn.

use allot_simulator::{Scenario, Simulation};
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

use super::oracle;

/// Returns a proptest configuration with a fixed seed, so that every run tries the same inputs.
/// `PROPTEST_CASES` overrides the number of cases.
pub fn config(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(2026), failure_persistence: None, ..Config::default() }
}

fn node_groups() -> impl Strategy<Value = Vec<Value>> {
    let group = (
        1..3,
        select(&[0, 2, 4, 4, 8]),
        select(&["40Gi", "80Gi"]),
        select(&[8, 64, 64]),
        select(&["a", "b"]),
        any::<bool>(),
        0..3,
    );
    vec(group, 1..4).prop_map(|groups| {
        let group = |(index, (count, gpus, memory, cpu, rack, fast, nics))| {
            let labels = json!({"rack": rack, "fast": fast});
            json!({
                "name": format!("g{index}"),
                "count": count,
                "gpus": gpus,
                "gpuMemory": memory,
                "cpu": cpu,
                "labels": labels,
                "resources": {"nic": nics},
            })
        };
        groups.into_iter().enumerate().map(group).collect()
    })
}

prop_compose! {
    fn quota()(
        deserved in -1..7,
        slack in option::weighted(0.2, 0..5),
        weight in option::weighted(0.4, 0..4),
        rank in option::weighted(0.2, select(&["low", "high"])),
        cores in option::weighted(0.1, 0..20),
    ) -> Value {
        let limit = slack.map(|slack| i32::max(deserved, 0) + slack);
        json!({
            "rank": rank,
            "gpu": {"deserved": deserved, "limit": limit, "overQuotaWeight": weight},
            "cpu": {"deserved": cores},
        })
    }
}

prop_compose! {
    fn pool()(
        gpu in select(&["binpack", "spread", "least-waste"]),
        device in select(&["binpack", "spread"]),
        min_runtime in select(&["0s", "0s", "40s"]),
        reserve_after in select(&["never", "30s", "10m"]),
        consolidation in any::<bool>(),
        topology in option::of(Just("t")),
        time_based_fair_share in option::weighted(0.15, Just(json!({"window": "5m"}))),
    ) -> Value {
        json!({
            "kind": "NodePool",
            "name": "default",
            "placement": {"gpu": gpu, "device": device},
            "minRuntime": min_runtime,
            "reserveAfter": reserve_after,
            "consolidation": consolidation,
            "topology": topology,
            "timeBasedFairshare": time_based_fair_share,
        })
    }
}

prop_compose! {
    fn objects()(
        default_pool in pool(),
        fast_pool in option::weighted(0.25, pool()),
        departments in vec(option::of(quota()), 2),
        projects in vec((0..2, quota(), quota()), 3),
    ) -> Vec<Value> {
        // The pool `fast` always exists, because workloads name it. Usually no node matches it.
        let mut fast = fast_pool.clone().unwrap_or(json!({"kind": "NodePool"}));
        fast["name"] = "fast".into();
        let label_value = if fast_pool.is_some() { "true" } else { "never" };
        fast["label"] = json!({"key": "fast", "value": label_value});
        let departments = departments.into_iter().enumerate().map(|(index, quota)| {
            json!({"kind": "Department", "name": format!("d{index}"), "quota": {"default": quota}})
        });
        let projects = projects.into_iter().enumerate();
        let projects = projects.map(|(index, (department, default, fast))| {
            json!({
                "kind": "Project",
                "name": format!("p{index}"),
                "department": format!("d{department}"),
                "quota": {"default": default, "fast": fast},
            })
        });
        let topology = json!({"kind": "Topology", "name": "t", "levels": ["rack"]});
        [topology, default_pool, fast].into_iter().chain(departments).chain(projects).collect()
    }
}

fn compute() -> impl Strategy<Value = Value> {
    prop_oneof![
        8 => select(&[1, 1, 1, 2, 2, 3, 4, 8]).prop_map(|gpus| json!({"gpuDevicesRequest": gpus})),
        2 => (1..3, select(&[0.25, 0.3, 0.5])).prop_map(|(gpus, portion)| {
            json!({"gpuDevicesRequest": gpus, "gpuPortionRequest": portion})
        }),
        1 => select(&["20Gi", "60Gi"]).prop_map(|size| json!({"gpuMemoryRequest": size})),
        1 => (0..2, 1..8).prop_map(|(gpus, cores)| {
            json!({"gpuDevicesRequest": gpus, "cpuCoreRequest": cores})
        }),
        1 => Just(json!({
            "gpuDevicesRequest": 1,
            "extendedResources": [{"resource": "nic", "quantity": 1}],
        })),
    ]
}

prop_compose! {
    /// Draws a step that submits a workload. `scenario` gives the workload its name and its time.
    fn submission()(
        project in 0..3,
        compute in compute(),
        priority in select(&["very-low", "low", "low", "low", "medium", "high"]),
        pools in select(vec![
            vec!["default"],
            vec!["default"],
            vec!["fast", "default"],
            vec!["default", "fast"],
        ]),
        rack in option::weighted(0.1, select(&["a", "b"])),
        gang in option::weighted(0.3, (
            1..4_u32,
            0..3_u32,
            select(&["masterSpec", "leaderSpec", "", "", ""]),
            compute(),
            prop::bool::weighted(0.2),
        )),
        runs_for in option::weighted(0.6, vec(1..400, 1..3)),
        (variant, count, time_limit) in (0..12, 1..4_u32, option::weighted(0.1, 1..300_u32)),
    ) -> Value {
        let on_rack = rack.map(|rack| {
            let expression = json!({"key": "rack", "operator": "In", "values": [rack]});
            json!({"nodeSelectorTerms": [{"matchExpressions": [expression]}]})
        });
        let spec = json!({
            "compute": compute,
            "priorityClass": priority,
            "nodePools": pools,
            "nodeAffinityRequired": on_rack,
        });
        let mut manifest = json!({
            "kind": "Training",
            "project": format!("p{project}"),
            "spec": spec,
        });

        if let Some((workers, extra_replicas, second_role, compute, needs_one_rack)) = gang {
            manifest["kind"] = "Distributed".into();
            manifest["spec"]["numWorkers"] = workers.into();
            // With a leader, a replica is the leader and all its workers. Otherwise it is a worker.
            let min_replicas = if second_role == "leaderSpec" { 1 } else { workers };
            manifest["spec"]["maxReplicas"] = (min_replicas + extra_replicas).into();
            if !second_role.is_empty() {
                manifest[second_role] = json!({"compute": compute});
            }
            if needs_one_rack {
                manifest["spec"]["annotations"] =
                    json!([{"name": "kai.scheduler/topology-required-placement", "value": "rack"}]);
            }
        }
        manifest["spec"]["timeLimitSeconds"] = json!(time_limit);

        // Five of the twelve variants add a feature. The first two make a sweep and a service.
        match variant {
            0 if manifest["kind"] == "Training" => {
                manifest["spec"]["completions"] = json!(5);
                manifest["spec"]["parallelism"] = json!(count);
            }
            1 if manifest["kind"] == "Training" => {
                manifest["kind"] = json!("Inference");
                manifest["spec"]["autoscaling"] = json!({"minReplicas": count});
            }
            2 => manifest["spec"]["after"] = json!([format!("w{count}")]),
            3 => manifest["spec"]["terminateAfterPreemption"] = true.into(),
            4 => manifest["spec"]["autoDeletionTimeAfterCompletionSeconds"] = count.into(),
            _ => {}
        }
        json!({"apply": manifest, "runsFor": runs_for})
    }
}

/// Draws a step. It may name a workload or a node that does not exist, and is then refused.
fn step() -> impl Strategy<Value = Value> {
    let workload_command = (select(&["delete", "suspend", "resume"]), 0..3, 0..20);
    prop_oneof![
        16 => submission(),
        3 => workload_command.prop_map(|(verb, project, number)| {
            json!({verb: {"project": format!("p{project}"), "name": format!("w{number}")}})
        }),
        2 => (select(&["nodeDown", "nodeUp"]), 0..2).prop_map(|(verb, group)| {
            json!({verb: format!("g{group}-1")})
        }),
        1 => (0..3, 0..2, quota()).prop_map(|(project, department, quota)| {
            json!({"apply": {
                "kind": "Project",
                "name": format!("p{project}"),
                "department": format!("d{department}"),
                "quota": {"default": quota},
            }})
        }),
    ]
}

prop_compose! {
    fn scenario()(
        nodes in node_groups(),
        objects in objects(),
        steps in vec((select(&[0, 0, 1, 20, 60]), step()), 1..32),
    ) -> String {
        let mut at = 0;
        let steps: Vec<_> = steps.into_iter().enumerate().map(|(number, (pause, mut step))| {
            at += pause;
            step["at"] = at.into();
            let is_submission = step.get("runsFor").is_some();
            if is_submission {
                step["apply"]["name"] = format!("w{number}").into();
            }
            step
        }).collect();
        json!({
            "nodes": nodes,
            "objects": objects,
            "steps": steps,
            "until": at + 4_000,
            "restartCost": 5,
        }).to_string()
    }
}

proptest! {
    #![proptest_config(config(250))]

    #[test]
    fn every_rule_holds_at_every_event_and_a_rerun_gives_the_same_events(text in scenario()) {
        let read = || Scenario::read(text.as_bytes()).unwrap();
        let (_, events) = oracle::play(read());
        let mut again = Vec::new();
        Simulation::play(read(), |_, events| again.extend_from_slice(events)).unwrap();
        prop_assert!(again == events);
    }
}
