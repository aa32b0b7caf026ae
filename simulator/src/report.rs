//! The results of a simulation. Their serialized form is what `allot simulate -o json` prints.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    WorkloadView,
    units::{GPU, to_decimal},
};
use allot_domain::{
    Time,
    workloads::{Stage, Workload},
};
use allot_projections::views;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::simulation::{Refused, Simulation};

const HOUR_MS: f64 = 3_600_000.0;

/// The totals of one project, or of all projects.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub name: String,
    pub workloads: u64,
    pub finished: u64,
    /// The number of workloads that were still waiting at the end.
    pub waiting: u64,
    pub gpu_hours: f64,
    pub mean_wait_seconds: f64,
    pub max_wait_seconds: f64,
    pub preemptions: u64,
}

impl Figures {
    fn named(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    fn count(&mut self, workload: &Workload, now: Time, deleted_at: Option<Time>) {
        let waited_seconds = to_seconds(workload.waited_until(deleted_at.unwrap_or(now)));
        self.workloads += 1;
        self.finished += u64::from(workload.finished_at.is_some());
        self.waiting += u64::from(deleted_at.is_none() && workload.stage == Stage::Waiting);
        self.mean_wait_seconds += (waited_seconds - self.mean_wait_seconds) / self.workloads as f64;
        self.max_wait_seconds = self.max_wait_seconds.max(waited_seconds);
        self.preemptions += u64::from(workload.preemptions);
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    /// How much time was simulated.
    pub seconds: f64,
    /// The fraction of the ready nodes' GPU time that workloads held, from 0 to 1.
    pub gpu_use: f64,
    pub slowest_pass_ms: f64,
    pub total: Figures,
    pub projects: Vec<Figures>,
}

impl Summary {
    pub fn of(simulation: &Simulation) -> Self {
        let state = simulation.state();
        let now = simulation.now;
        let mut total = Figures::named("total");
        let mut projects: BTreeMap<_, _> = state
            .projects
            .iter()
            .map(|(id, project)| (*id, Figures::named(&project.name)))
            .collect();

        let mut count = |workload: &Workload, deleted_at| {
            total.count(workload, now, deleted_at);
            if let Some(project) = projects.get_mut(&workload.project()) {
                project.count(workload, now, deleted_at);
            }
        };
        // A set (a sweep or an inference workload) is not counted, because its members are.
        for workload in state.workloads.values().filter(|workload| workload.set.is_none()) {
            count(workload, None);
        }
        for deleted in &simulation.deleted {
            count(&deleted.workload, Some(deleted.deleted_at));
        }
        for ((_, project_id), usage) in &state.usage {
            let gpu_hours = to_decimal(usage.until(now).gpu(), GPU) / HOUR_MS;
            total.gpu_hours += gpu_hours;
            if let Some(project) = projects.get_mut(project_id) {
                project.gpu_hours += gpu_hours;
            }
        }

        let capacity_gpu_ms = simulation.capacity_gpu_ms;
        Self {
            seconds: to_seconds(now),
            gpu_use: if capacity_gpu_ms > 0.0 {
                total.gpu_hours * HOUR_MS / capacity_gpu_ms
            } else {
                0.0
            },
            slowest_pass_ms: simulation.slowest_pass.as_secs_f64() * 1000.0,
            total,
            projects: projects.into_values().collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(serialize_with = "serialize_with_relative_times")]
    pub workloads: Vec<WorkloadView>,
    pub refused: Vec<Refused>,
    pub summary: Summary,
}

impl Report {
    /// Returns a report that does not list the workloads. Explaining each of them takes long in a
    /// large simulation.
    pub fn without_workloads(simulation: &Simulation) -> Self {
        Self {
            workloads: Vec::new(),
            refused: simulation.refused.clone(),
            summary: Summary::of(simulation),
        }
    }

    pub fn with_workloads(simulation: &mut Simulation) -> Self {
        let mut report = Self::without_workloads(simulation);
        let state = simulation.state().clone();
        let explainer = simulation.engine.explainer(simulation.now);
        // The members of a set appear in the set's view.
        for workload in state.workloads.values().filter(|workload| workload.member_of.is_none()) {
            report.workloads.push(views::workload(&explainer, workload));
        }
        report
    }
}

fn to_seconds(time: Time) -> f64 {
    time as f64 / 1000.0
}

/// Writes times as seconds from the start, instead of as the dates that a real cluster has.
fn serialize_with_relative_times<S: Serializer>(
    workloads: &[WorkloadView],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let seconds =
        |time: Time| if time % 1000 == 0 { json!(time / 1000) } else { json!(to_seconds(time)) };
    serializer.collect_seq(workloads.iter().map(|workload| {
        let mut value = json!(workload);
        value["submittedAt"] = seconds(workload.submitted_at);
        value["firstStartedAt"] = workload.first_started_at.map_or(Value::Null, seconds);
        value["finishedAt"] = workload.finished_at.map_or(Value::Null, seconds);
        if let Some(eviction) = &workload.last_eviction {
            value["lastEviction"]["time"] = seconds(eviction.time);
        }
        value
    }))
}
