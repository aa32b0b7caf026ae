//! What people ask of the cluster. It is more than fits, so projects borrow and are preempted.

use allot_bus_schemas::{Action, limits::KIB};
use allot_domain::Time;
use serde_json::{Value, json};

use super::{
    machine::node_name,
    network::{Address, NODES, Network, SECOND},
};

/// How long a node may be silent before it counts as lost. This is far below the default, so that
/// nodes are lost in a short simulation.
pub const NODE_LOST_AFTER: Time = 8 * SECOND;

const PROJECTS: [&str; 3] = ["p0", "p1", "p2"];

fn action(json: Value) -> Action {
    serde_json::from_value(json).unwrap()
}

fn project(name: &str, network: &mut Network) -> Value {
    let gpus = network.pick(&[0, 2, 2, 4]);
    json!({"applyProject": {"name": name, "quota": {"default": {"gpu": {"deserved": gpus}}}}})
}

/// Returns the actions that set up the cluster, its pool, its projects and its nodes.
pub fn setting(network: &mut Network) -> Vec<Action> {
    let cluster = json!({
        "nodeNotReadyAfter": "6s",
        "nodeLostAfter": format!("{}s", NODE_LOST_AFTER / SECOND),
        "keepFinishedFor": "10s",
    });
    let pool = json!({
        "name": "default",
        "minRuntime": network.pick(&["0s", "0s", "5s"]),
        "consolidation": network.chance(50),
        "reserveAfter": network.pick(&["never", "5s"]),
    });
    let nodes = (0..NODES).map(|number| {
        json!({"enrollNode": {"name": node_name(number), "login": Address::Node(number).login()}})
    });
    let all = [
        json!({"applyCluster": {"name": "default", "settings": cluster}}),
        json!({"applyNodePool": pool}),
    ];
    all.into_iter()
        .chain(PROJECTS.map(|name| project(name, network)))
        .chain(nodes)
        .map(action)
        .collect()
}

/// Returns the action that is sent after the faults, to show that the cluster accepts commands
/// again. Any action would do.
pub fn probe_action() -> Action {
    action(json!({"uncordonNode": {"name": node_name(0)}}))
}

#[derive(Default)]
pub struct Work {
    /// The project and the name of each workload submitted so far.
    submitted: Vec<(&'static str, String)>,
    suspended: Vec<Value>,
    drained: Vec<String>,
}

impl Work {
    /// Draws the next action that a user sends.
    pub fn next_action(&mut self, network: &mut Network) -> Action {
        let earlier = (!self.submitted.is_empty()).then(|| {
            let (project, name) = &self.submitted[network.number_below(self.submitted.len())];
            json!({"project": project, "name": name})
        });
        action(match (network.number_below(20), earlier) {
            (0..=1, Some(workload)) => json!({"deleteWorkload": workload}),
            (2..=3, Some(workload)) => {
                self.suspended.push(workload.clone());
                json!({"suspendWorkload": workload})
            }
            (4..=6, _) if !self.suspended.is_empty() => {
                json!({"resumeWorkload": self.suspended.remove(0)})
            }
            (7..=9, _) if !self.drained.is_empty() => {
                json!({"uncordonNode": {"name": self.drained.pop()}})
            }
            (7, _) => {
                self.drained.push(node_name(network.number_below(NODES)));
                json!({"drainNode": {"name": self.drained.last()}})
            }
            (10, _) => project(network.pick(&PROJECTS), network),
            _ => self.submission(network),
        })
    }

    fn submission(&mut self, network: &mut Network) -> Value {
        let (project, name) = (network.pick(&PROJECTS), format!("w{}", self.submitted.len()));
        let mut compute = json!({"gpuDevicesRequest": network.pick(&[1, 1, 1, 2])});
        if network.chance(30) {
            compute = json!({"gpuPortionRequest": network.pick(&[0.25, 0.5, 0.6])});
        }
        let mut spec = json!({
            "image": "trainer", "compute": compute, "backoffLimit": network.pick(&[0, 2]),
            "priorityClass": network.pick(&["very-low", "low", "low", "medium", "high"]),
        });
        let earlier =
            self.submitted.iter().rfind(|(owner, _)| *owner == project).map(|(_, name)| name);
        let (kind, more) = match network.number_below(60) {
            0..8 => (
                "Distributed",
                json!({"numWorkers": network.pick(&[2, 3]), "distributedFramework": "PyTorch"}),
            ),
            8..16 => {
                ("Distributed", json!({"minReplicas": network.pick(&[1, 2]), "maxReplicas": 4}))
            }
            16..24 => ("Training", json!({"completions": 4, "parallelism": 2})),
            24..29 => (
                "Inference",
                json!({"autoscaling": {"minReplicas": 2}, "servingPort": {"container": 8000}}),
            ),
            29..32 => ("Training", json!({"timeLimitSeconds": 10})),
            32..35 => ("Training", json!({"after": Vec::from_iter(earlier)})),
            // This sweep's jobs all fit on one GPU, and their arguments together are too large for
            // one message to the node's agent.
            35 if network.chance(60) => {
                let (args, compute) = (["x".repeat(100 * KIB)], json!({"gpuPortionRequest": 0.1}));
                ("Training", json!({"parallelism": 6, "args": args, "compute": compute}))
            }
            _ => ("Training", json!({})),
        };
        more.as_object().unwrap().iter().for_each(|(field, value)| spec[field] = value.clone());
        self.submitted.push((project, name.clone()));
        json!({"submitWorkload": {"kind": kind, "project": project, "name": name, "spec": spec}})
    }
}
