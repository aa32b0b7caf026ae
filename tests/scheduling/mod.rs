//! The scheduler's rules as examples and as properties, run through the simulator.
//!
//! An example starts with [`nodes`], adds projects and timed steps to the [`Case`], runs it, and
//! asserts on the [`End`]. Every run is also checked by `oracle`, which asserts the rules that must
//! always hold. Times are in seconds.

mod busy_site;
mod explanations;
mod fair_share;
mod gangs;
mod lifecycle;
mod oracle;
mod placement;
mod preemption;
pub mod properties;
mod replacing;
mod reservations;
mod returning;
mod scaling;
mod sets;
mod simulator;

use std::collections::BTreeMap;

use allot_bus_schemas::{EvictionRule, Phase, WorkloadView};
use allot_projections::views;
use allot_simulator::{Scenario, Simulation};
use serde_json::{Value, json};

/// A scenario under construction. Its methods take pieces of YAML, as in a scenario file, but
/// without the outer braces.
pub struct Case(Value);

fn yaml(text: &str) -> Value {
    // Without this option, a node or a project called `n` would be read as `false`.
    let options = serde_saphyr::options! { strict_booleans: true };
    serde_saphyr::from_str_with_options(text, options).unwrap()
}

/// Starts a case with these node groups. `{}` is one node, `n-1`, with 8 GPUs.
pub fn nodes(groups: &str) -> Case {
    Case(json!({"nodes": yaml(&format!("[{groups}]")), "objects": [], "steps": []}))
}

impl Case {
    fn add(mut self, list: &str, item: Value) -> Self {
        self.0[list].as_array_mut().unwrap().push(item);
        self
    }

    /// Adds a manifest that is applied before the first step.
    pub fn object(self, manifest: &str) -> Self {
        self.add("objects", yaml(&format!("{{{manifest}}}")))
    }

    /// Configures the default node pool.
    pub fn pool(self, settings: &str) -> Self {
        self.object(&format!("kind: NodePool, name: default, {settings}"))
    }

    /// Adds a project with a quota of this many GPUs. A quota of -1 is unlimited.
    pub fn project(self, name: &str, gpus: f64) -> Self {
        self.object(&format!(
            "kind: Project, name: {name}, quota: {{default: {{gpu: {{deserved: {gpus}}}}}}}"
        ))
    }

    pub fn step(self, step: &str) -> Self {
        self.add("steps", yaml(&format!("{{{step}}}")))
    }

    /// Submits a workload at the second `at`, with `gpus` GPUs for each pod.
    ///
    /// `path` is `PROJECT/NAME`. `fields` has the rest of the spec, along with any `runsFor`,
    /// `masterSpec` and `leaderSpec`. The workload's kind follows from the fields.
    pub fn submit(self, at: u32, path: &str, gpus: u32, fields: &str) -> Self {
        let (project, name) = path.split_once('/').unwrap();
        let mut spec = yaml(&format!("{{{fields}}}"));
        spec["compute"]["gpuDevicesRequest"] = gpus.into();
        let kind = if spec.get("autoscaling").is_some() {
            "Inference"
        } else if spec.get("numWorkers").is_some() {
            "Distributed"
        } else {
            "Training"
        };
        let [runs_for, master, leader] = ["runsFor", "masterSpec", "leaderSpec"]
            .map(|key| spec.as_object_mut().unwrap().remove(key));
        let manifest = json!({
            "kind": kind,
            "name": name,
            "project": project,
            "spec": spec,
            "masterSpec": master,
            "leaderSpec": leader,
        });
        self.add("steps", json!({"at": at, "apply": manifest, "runsFor": runs_for}))
    }

    /// Submits `count` equal workloads, named `PROJECT0`, `PROJECT1` and so on.
    pub fn submit_many(
        mut self,
        at: u32,
        count: u32,
        project: &str,
        gpus: u32,
        fields: &str,
    ) -> Self {
        for number in 0..count {
            self = self.submit(at, &format!("{project}/{project}{number}"), gpus, fields);
        }
        self
    }

    /// Sets one of the scenario's top-level durations, such as `restartCost`.
    pub fn set(mut self, field: &str, seconds: u32) -> Self {
        self.0[field] = seconds.into();
        self
    }

    pub fn run_until(self, seconds: u32) -> End {
        self.set("until", seconds).run()
    }

    /// Runs the case under the oracle. None of its steps may be refused.
    pub fn run(self) -> End {
        let (mut simulation, _) = oracle::play(self.scenario());
        assert!(simulation.refused.is_empty(), "{:?}", simulation.refused);
        End { views: views_of(&mut simulation), simulation }
    }

    fn scenario(&self) -> Scenario {
        Scenario::read(self.0.to_string().as_bytes()).unwrap()
    }
}

/// Returns a spec's `nodeAffinityRequired` field, with one expression about a node label.
fn affinity(key: &str, condition: &str) -> String {
    let term = format!("{{matchExpressions: [{{key: {key}, {condition}}}]}}");
    format!("nodeAffinityRequired: {{nodeSelectorTerms: [{term}]}}")
}

fn views_of(simulation: &mut Simulation) -> BTreeMap<String, WorkloadView> {
    let explainer = simulation.engine.explainer(simulation.now);
    explainer
        .state()
        .workloads
        .values()
        .filter(|workload| workload.member_of.is_none())
        .map(|workload| (workload.name().to_owned(), views::workload(&explainer, workload)))
        .collect()
}

/// The cluster at the end of a run. Indexing it by a workload's name gives that workload's view.
pub struct End {
    /// The members of sweeps and services are left out.
    views: BTreeMap<String, WorkloadView>,
    simulation: Simulation,
}

impl std::ops::Index<&str> for End {
    type Output = WorkloadView;

    fn index(&self, name: &str) -> &WorkloadView {
        &self.views[name]
    }
}

impl End {
    fn names(&self, predicate: impl Fn(&WorkloadView) -> bool) -> Vec<&str> {
        let matching = self.views.values().filter(|workload| predicate(workload));
        matching.map(|workload| workload.name.as_str()).collect()
    }

    pub fn running(&self) -> Vec<&str> {
        self.names(|workload| workload.phase() == Phase::Running)
    }

    pub fn preempted(&self) -> Vec<&str> {
        self.names(|workload| workload.preemptions > 0)
    }

    /// Returns how many GPUs each of these projects holds.
    pub fn gpus_held<const N: usize>(&self, projects: [&str; N]) -> [f64; N] {
        projects.map(|project| {
            let workloads = self.views.values().filter(|workload| workload.project == project);
            workloads.map(|workload| workload.gpus_held).sum()
        })
    }

    /// Returns the node of each of the workload's pods.
    pub fn hosts(&self, name: &str) -> Vec<&str> {
        self[name].pods.iter().map(|pod| pod.node.as_str()).collect()
    }

    /// Returns the second at which the workload first started.
    pub fn started_at(&self, name: &str) -> Option<i64> {
        self[name].first_started_at.map(|time| time / 1000)
    }

    pub fn finished_at(&self, name: &str) -> Option<i64> {
        self[name].finished_at.map(|time| time / 1000)
    }

    /// Returns the code of the reason why the workload waits or has ended.
    pub fn reason(&self, name: &str) -> &str {
        &self[name].reason.as_ref().unwrap().code
    }

    /// Returns the numbers of the GPUs that the workload's first pod has.
    pub fn gpus(&self, name: &str) -> Vec<u32> {
        let mut workloads = self.simulation.state().workloads.values();
        let workload = workloads.find(|workload| workload.name() == name).unwrap();
        workload.pods[0].gpus.clone()
    }

    /// Returns the rule under which the workload was last evicted.
    pub fn eviction_rule(&self, name: &str) -> EvictionRule {
        self[name].last_eviction.as_ref().unwrap().rule()
    }

    /// Returns each project's fair share of the first pool, in GPUs.
    pub fn gpu_shares<const N: usize>(&mut self, projects: [&str; N]) -> [f64; N] {
        let explainer = self.simulation.engine.explainer(self.simulation.now);
        let state = explainer.state();
        let pool = *state.pools.keys().next().unwrap();
        projects.map(|name| {
            let project = state.projects.values().find(|project| project.name == name).unwrap();
            let millionths = explainer.standing(pool, project.id).unwrap().share.gpu();
            millionths as f64 / 1e6
        })
    }
}
