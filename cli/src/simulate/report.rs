//! Prints the results of a scenario.

use std::collections::BTreeSet;

use allot_bus_schemas::{
    WorkloadView,
    units::{format_decimal, format_duration},
};
use allot_simulator::{Figures, Refused, Report, Simulation};

use crate::output::{self, Cell, Output, Rows, printable};

/// The text report lists at most this many workloads and refusals, which is about one screen.
const MAX_LISTED: usize = 30;

const PROJECT_COLUMNS: &[&str] = &[
    "project",
    "workloads",
    "finished",
    "waiting",
    "gpuHours",
    "meanWait",
    "maxWait",
    "preemptions",
];

const WORKLOAD_COLUMNS: &[&str] = &[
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

pub fn print(simulation: &mut Simulation, output: Output) -> anyhow::Result<()> {
    let report = if output.is_table() && simulation.state().workloads.len() > MAX_LISTED {
        Report::without_workloads(simulation)
    } else {
        Report::with_workloads(simulation)
    };
    output.one(&report, || to_text(&report))
}

pub fn format_seconds(seconds: f64) -> String {
    format_duration((seconds.round() * 1000.0) as i64)
}

impl Rows for Report {
    const COLUMNS: &[&str] = &[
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
        self.summary.projects.iter().map(|figures| project_row(figures, Cell::Number)).collect()
    }
}

fn to_text(report: &Report) -> String {
    let summary = &report.summary;
    let headline = format!(
        "Simulated {}. GPUs were {:.0}% in use. The slowest scheduling pass took {} ms.",
        format_seconds(summary.seconds),
        summary.gpu_use * 100.0,
        format_decimal(summary.slowest_pass_ms)
    );
    let projects_and_total = summary.projects.iter().chain([&summary.total]);
    let rows = projects_and_total
        .map(|figures| project_row(figures, |seconds| format_seconds(seconds).into()));
    let mut paragraphs = vec![headline, output::custom_table(PROJECT_COLUMNS, rows)];
    if !report.workloads.is_empty() {
        paragraphs.push(output::custom_table(
            WORKLOAD_COLUMNS,
            report.workloads.iter().map(workload_row),
        ));
    }
    if !report.refused.is_empty() {
        paragraphs.push(list_refusals(&report.refused));
    }
    paragraphs.join("\n\n")
}

fn list_refusals(refused: &[Refused]) -> String {
    let mut lines = Vec::new();
    for Refused { step, code, message } in refused.iter().take(MAX_LISTED) {
        lines.push(printable(&format!("Step {step} was refused ({code}): {message}")));
    }
    if refused.len() > MAX_LISTED {
        lines.push(format!("And {} more.", refused.len() - MAX_LISTED));
    }
    lines.join("\n")
}

fn project_row(figures: &Figures, seconds_cell: fn(f64) -> Cell) -> Vec<Cell> {
    vec![
        (&figures.name).into(),
        figures.workloads.into(),
        figures.finished.into(),
        figures.waiting.into(),
        figures.gpu_hours.into(),
        seconds_cell(figures.mean_wait_seconds),
        seconds_cell(figures.max_wait_seconds),
        figures.preemptions.into(),
    ]
}

fn workload_row(workload: &WorkloadView) -> Vec<Cell> {
    let nodes: BTreeSet<_> = workload.pods.iter().map(|pod| &pod.node).collect();
    vec![
        (&workload.name).into(),
        (&workload.project).into(),
        Cell::Phase(workload.phase()),
        allot_domain::list_first_names(nodes.into_iter()).into(),
        workload.first_started_at.map(format_duration).into(),
        workload.finished_at.map(format_duration).into(),
        format_seconds(workload.waited_seconds).into(),
        workload.preemptions.into(),
        workload.reason.as_ref().map(|reason| &reason.code).into(),
    ]
}
