//! The scheduler's rules as examples and as properties, through the simulator.

mod explanations;
mod fair_share;
mod gangs;
mod lifecycle;
mod making_room;
mod oracle;
mod placement;
pub mod properties;
mod replacing;
mod returning;
mod scaling;
mod sets;
mod simulator;

use std::collections::BTreeMap;

use allot_bus_schemas::{Phase, WorkloadView};
use allot_projections::views;
use allot_simulator::{Scenario, Simulation};
use serde_json::{Value, json};

/// A scenario being written. Every part is YAML, as in a scenario file.
pub struct Case(Value);

fn yaml(text: &str) -> Value {
    // Without this option, a node or a project called `n` would be read as `false`.
    let options = serde_saphyr::options! { strict_booleans: true };
    serde_saphyr::from_str_with_options(text, options).unwrap()
}

/// A cluster of these node groups.
pub fn nodes(groups: &str) -> Case {
    Case(json!({"nodes": yaml(&format!("[{groups}]")), "objects": [], "steps": []}))
}

impl Case {
    fn add(mut self, list: &str, item: Value) -> Self {
        self.0[list].as_array_mut().unwrap().push(item);
        self
    }

    pub fn object(self, manifest: &str) -> Self {
        self.add("objects", yaml(&format!("{{{manifest}}}")))
    }

    pub fn pool(self, settings: &str) -> Self {
        self.object(&format!("kind: NodePool, name: default, {settings}"))
    }

    pub fn project(self, name: &str, gpus: f64) -> Self {
        self.object(&format!(
            "kind: Project, name: {name}, quota: {{default: {{gpu: {{deserved: {gpus}}}}}}}"
        ))
    }

    pub fn step(self, step: &str) -> Self {
        self.add("steps", yaml(&format!("{{{step}}}")))
    }

    /// `name` is `PROJECT/NAME`. `more` is the spec, along with any `runsFor`, `masterSpec` and `leaderSpec`.
    pub fn submit(self, at: u32, name: &str, gpus: u32, more: &str) -> Self {
        let (project, name) = name.split_once('/').unwrap();
        let mut spec = yaml(&format!("{{{more}}}"));
        spec["compute"]["gpuDevicesRequest"] = gpus.into();
        let kinds = [("autoscaling", "Inference"), ("numWorkers", "Distributed")];
        let kind = kinds
            .into_iter()
            .find(|(field, _)| spec.get(field).is_some())
            .map_or("Training", |(_, kind)| kind);
        let [runs, master, leader] = ["runsFor", "masterSpec", "leaderSpec"]
            .map(|key| spec.as_object_mut().unwrap().remove(key));
        let manifest = json!({"kind": kind, "name": name, "project": project, "spec": spec, "masterSpec": master, "leaderSpec": leader});
        self.add("steps", json!({"at": at, "apply": manifest, "runsFor": runs}))
    }

    /// They are named `PROJECT0`, `PROJECT1` and so on.
    pub fn many(self, at: u32, count: u32, project: &str, gpus: u32, more: &str) -> Self {
        (0..count).fold(self, |case, number| {
            case.submit(at, &format!("{project}/{project}{number}"), gpus, more)
        })
    }

    pub fn set(mut self, field: &str, seconds: u32) -> Self {
        self.0[field] = seconds.into();
        self
    }

    pub fn until(self, seconds: u32) -> End {
        self.set("until", seconds).run()
    }

    /// Every example is also held to the properties.
    pub fn run(self) -> End {
        let mut simulation = oracle::play(Scenario::read(self.0.to_string().as_bytes()).unwrap()).0;
        assert!(simulation.refused.is_empty(), "{:?}", simulation.refused);
        End(views_of(&mut simulation), simulation)
    }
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

pub struct End(BTreeMap<String, WorkloadView>, Simulation);

impl std::ops::Index<&str> for End {
    type Output = WorkloadView;

    fn index(&self, name: &str) -> &WorkloadView {
        &self.0[name]
    }
}

impl End {
    fn names(&self, test: impl Fn(&WorkloadView) -> bool) -> Vec<&str> {
        self.0
            .values()
            .filter(|workload| test(workload))
            .map(|workload| workload.name.as_str())
            .collect()
    }

    pub fn running(&self) -> Vec<&str> {
        self.names(|workload| workload.phase() == Phase::Running)
    }

    pub fn preempted(&self) -> Vec<&str> {
        self.names(|workload| workload.preemptions > 0)
    }

    pub fn held<const N: usize>(&self, projects: [&str; N]) -> [f64; N] {
        projects.map(|project| {
            self.0
                .values()
                .filter(|workload| workload.project == project)
                .map(|workload| workload.gpus_held)
                .sum()
        })
    }

    /// The node of each pod.
    pub fn hosts(&self, name: &str) -> Vec<&str> {
        self[name].pods.iter().map(|pod| pod.node.as_str()).collect()
    }

    /// In seconds.
    pub fn started(&self, name: &str) -> Option<i64> {
        self[name].first_started_at.map(|time| time / 1000)
    }

    pub fn finished(&self, name: &str) -> Option<i64> {
        self[name].finished_at.map(|time| time / 1000)
    }

    pub fn reason(&self, name: &str) -> &str {
        &self[name].reason.as_ref().unwrap().code
    }

    /// The numbers of the GPUs of its first pod.
    pub fn gpus(&self, name: &str) -> Vec<u32> {
        self.1.state().workloads.values().find(|workload| workload.name() == name).unwrap().pods[0]
            .gpus
            .clone()
    }

    pub fn gpu_shares<const N: usize>(&mut self, projects: [&str; N]) -> [f64; N] {
        let explainer = self.1.engine.explainer(self.1.now);
        let state = explainer.state();
        projects.map(|name| {
            let project = state.projects.values().find(|project| project.name == name).unwrap();
            explainer.standing(*state.pools.keys().next().unwrap(), project.id).unwrap().share.gpu()
                as f64
                / 1e6
        })
    }
}
