//! What came of a simulation.

use std::collections::BTreeMap;

use allot_bus_schemas::{
    WorkloadView,
    units::{GPU, format_decimal, format_duration, to_decimal},
};
use allot_domain::{
    State, Time,
    workloads::{Stage, Workload},
};
use allot_projections::views;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Refused, Simulation};
use crate::output::{self, Cell, Output, Rows, printable};

const HOUR_MS: f64 = 3_600_000.0;

/// Beyond this many, the report for people gives only the totals.
const MAX_LISTED: usize = 30;

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub name: String,
    pub workloads: u64,
    pub finished: u64,
    pub waiting: u64,
    pub gpu_hours: f64,
    pub mean_wait_seconds: f64,
    pub max_wait_seconds: f64,
    pub preemptions: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    pub seconds: f64,
    /// Of the ready nodes' GPU time, from 0 to 1.
    pub gpu_use: f64,
    pub slowest_pass_ms: f64,
    pub total: Figures,
    pub projects: Vec<Figures>,
}

impl Summary {
    pub fn of(simulation: &Simulation) -> Self {
        let (state, now) = (simulation.state(), simulation.now);
        let mut projects: BTreeMap<_, _> = state
            .projects
            .iter()
            .map(|(id, p)| (*id, Figures { name: p.name.clone(), ..Figures::default() }))
            .collect();
        let mut total = Figures { name: "total".into(), ..Figures::default() };
        let present = state
            .workloads
            .values()
            .filter(|workload| workload.set.is_none())
            .map(|workload| (workload, None));
        for (workload, deleted_at) in
            present.chain(simulation.deleted.iter().map(|(workload, time)| (workload, Some(*time))))
        {
            for figures in projects.get_mut(&workload.project()).into_iter().chain([&mut total]) {
                figures.count(workload, deleted_at.unwrap_or(now), deleted_at.is_none());
            }
        }
        for ((_, project), usage) in &state.usage {
            for figures in projects.get_mut(project).into_iter().chain([&mut total]) {
                figures.gpu_hours += to_decimal(usage.until(now).gpu(), GPU) / HOUR_MS;
            }
        }
        Self {
            seconds: seconds(now),
            gpu_use: if simulation.gpu_capacity > 0.0 {
                total.gpu_hours * HOUR_MS / simulation.gpu_capacity
            } else {
                0.0
            },
            slowest_pass_ms: simulation.slowest_pass.as_secs_f64() * 1000.0,
            total,
            projects: projects.into_values().collect(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Figures> {
        self.projects.iter().chain([&self.total])
    }
}

impl Figures {
    fn count(&mut self, workload: &Workload, until: Time, present: bool) {
        let waited = seconds(workload.waited_until(until));
        self.workloads += 1;
        self.finished += u64::from(workload.finished_at.is_some());
        self.waiting += u64::from(present && workload.stage == Stage::Waiting);
        self.mean_wait_seconds += (waited - self.mean_wait_seconds) / self.workloads as f64;
        self.max_wait_seconds = self.max_wait_seconds.max(waited);
        self.preemptions += u64::from(workload.preemptions);
    }

    fn cells(&self, duration: fn(f64) -> Cell) -> Vec<Cell> {
        let counts = [self.workloads, self.finished, self.waiting].map(Cell::from);
        let waits = [self.mean_wait_seconds, self.max_wait_seconds].map(duration);
        [(&self.name).into()]
            .into_iter()
            .chain(counts)
            .chain([self.gpu_hours.into()])
            .chain(waits)
            .chain([self.preemptions.into()])
            .collect()
    }
}

fn seconds(time: Time) -> f64 {
    time as f64 / 1000.0
}

pub fn duration(seconds: f64) -> String {
    format_duration((seconds.round() * 1000.0) as i64)
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(serialize_with = "with_times_in_seconds")]
    workloads: Vec<WorkloadView>,
    refused: &'a [Refused],
    summary: Summary,
}

/// A simulation has no dates.
fn with_times_in_seconds<S: Serializer>(
    workloads: &[WorkloadView],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let number =
        |time: Time| if time % 1000 == 0 { json!(time / 1000) } else { json!(seconds(time)) };
    serializer.collect_seq(workloads.iter().map(|workload| {
        let mut value = json!(workload);
        value["submittedAt"] = number(workload.submitted_at);
        value["firstStartedAt"] = workload.first_started_at.map_or(Value::Null, number);
        value["finishedAt"] = workload.finished_at.map_or(Value::Null, number);
        if let Some(eviction) = &workload.last_eviction {
            value["lastEviction"]["time"] = number(eviction.time);
        }
        value
    }))
}

impl Rows for Report<'_> {
    const COLUMNS: &'static [&'static str] = &[
        "project",
        "workloads",
        "finished",
        "waiting",
        "gpuHours",
        "meanWaitSeconds",
        "maxWaitSeconds",
        "preemptions",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.summary.projects.iter().map(|figures| figures.cells(Cell::Number)).collect()
    }
}

pub fn print(simulation: &mut Simulation, output: Output) -> anyhow::Result<()> {
    let summary = Summary::of(simulation);
    let state: State = simulation.state().clone();
    let explainer = simulation.engine.explainer(simulation.now);
    let wanted = state
        .workloads
        .values()
        .filter(|own| own.member_of.is_none())
        .filter(|_| !output.is_table() || state.workloads.len() <= MAX_LISTED);
    let workloads = wanted.map(|workload| views::workload(&explainer, workload)).collect();
    let report = Report { workloads, refused: &simulation.refused, summary };
    output.one(&report, || report.for_people())
}

impl Report<'_> {
    fn for_people(&self) -> String {
        let summary = &self.summary;
        let headline = format!(
            "Simulated {}. GPUs were {:.0}% in use. The slowest scheduling pass took {} ms.",
            duration(summary.seconds),
            summary.gpu_use * 100.0,
            format_decimal(summary.slowest_pass_ms)
        );
        let columns = [
            "project",
            "workloads",
            "finished",
            "waiting",
            "gpuHours",
            "meanWait",
            "maxWait",
            "preemptions",
        ];
        let projects = output::render(
            &columns,
            summary.all().map(|figures| figures.cells(|time| duration(time).into())),
            &mut Vec::new(),
        );
        let mut parts = vec![headline, projects];
        if !self.workloads.is_empty() {
            let columns = [
                "workload",
                "project",
                "phase",
                "nodes",
                "started",
                "finished",
                "waited",
                "preemptions",
                "reason",
            ];
            parts.push(output::render(
                &columns,
                self.workloads.iter().map(workload_row),
                &mut Vec::new(),
            ));
        }
        let refusals = self.refused.iter().take(MAX_LISTED).map(|r| {
            printable(&format!("Step {} was refused ({}): {}", r.step, r.code, r.message))
        });
        let unlisted = self
            .refused
            .len()
            .checked_sub(MAX_LISTED)
            .filter(|more| *more > 0)
            .map(|more| format!("And {more} more."));
        parts.extend(
            Some(refusals.chain(unlisted).collect::<Vec<_>>().join("\n"))
                .filter(|text| !text.is_empty()),
        );
        parts.join("\n\n")
    }
}

fn workload_row(workload: &WorkloadView) -> Vec<Cell> {
    let nodes: std::collections::BTreeSet<_> = workload.pods.iter().map(|pod| &pod.node).collect();
    vec![
        (&workload.name).into(),
        (&workload.project).into(),
        Cell::Phase(workload.phase()),
        allot_domain::name_some(nodes.into_iter()).into(),
        workload.first_started_at.map(format_duration).into(),
        workload.finished_at.map(format_duration).into(),
        duration(workload.waited_seconds).into(),
        workload.preemptions.into(),
        workload.reason.as_ref().map(|reason| &reason.code).into(),
    ]
}
