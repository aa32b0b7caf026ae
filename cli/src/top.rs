//! `allot top`: the current use of GPUs, cores and memory, refreshed live on a terminal.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use allot_bus_schemas::{
    GetUsage, Measure, UsageLevel, UsageView, Word,
    limits::SAMPLE_MS,
    question,
    units::{format_bytes, format_duration},
};
use clap::{Args, ValueEnum};

use crate::{
    output::{self, Cell, Output},
    session::{OnOutage, Session},
};

const EXAMPLES: &str = "Examples:
  allot top
  allot top gpus gpu-07 --profile
  allot top pods train -p vision -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Top {
    /// What to show a row for
    #[arg(value_enum, default_value = "workloads")]
    what: What,
    /// Show only the one with this name. For GPUs, give their node's name, and for pods their
    /// workload's
    name: Option<String>,
    /// Show only this project [default: all projects, or the one from `allot project set` if you
    /// name a workload]
    #[arg(short, long)]
    project: Option<String>,
    /// Show the GPUs' profiling counters instead of the usual columns
    #[arg(long)]
    profile: bool,
    /// Print once and exit. Without this, a table on a terminal is refreshed until you interrupt it
    #[arg(long)]
    once: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum What {
    #[value(alias = "workload")]
    Workloads,
    #[value(alias = "pod")]
    Pods,
    #[value(alias = "gpu")]
    Gpus,
    #[value(alias = "node")]
    Nodes,
    #[value(aliases = ["pool", "nodepool", "nodepools"])]
    Pools,
    #[value(alias = "project")]
    Projects,
    #[value(alias = "department")]
    Departments,
    Cluster,
}

/// The name and the metric of each column, in the usual view and with `--profile`.
const USAGE_COLUMNS: &[(&str, Measure)] = &[
    ("gpus", Measure::Gpus),
    ("quota", Measure::GpuQuota),
    ("allocated", Measure::GpusAllocated),
    ("idle", Measure::GpusIdle),
    ("idleFor", Measure::GpuIdleSeconds),
    ("gpuUse", Measure::GpuUtilization),
    ("gpuMemory", Measure::GpuMemoryUsedBytes),
    ("swapped", Measure::GpuMemorySwappedBytes),
    ("leased", Measure::GpuLeaseShare),
    ("limitKills", Measure::GpuLimitKills),
    ("nvlinkOut", Measure::NvlinkSentBytesPerSecond),
    ("nvlinkIn", Measure::NvlinkReceivedBytesPerSecond),
    ("cores", Measure::CpuUsedCores),
    ("memory", Measure::MemoryUsedBytes),
];

const PROFILE_COLUMNS: &[(&str, Measure)] = &[
    ("gpuUse", Measure::GpuUtilization),
    ("sm", Measure::SmActivity),
    ("occupancy", Measure::SmOccupancy),
    ("tensor", Measure::TensorActivity),
    ("fp64", Measure::Fp64Activity),
    ("fp32", Measure::Fp32Activity),
    ("fp16", Measure::Fp16Activity),
    ("memoryBus", Measure::MemoryBandwidthUtilization),
    ("pcieOut", Measure::PcieSentBytesPerSecond),
    ("pcieIn", Measure::PcieReceivedBytesPerSecond),
];

impl Top {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let level = match self.what {
            What::Workloads => UsageLevel::Workload,
            What::Pods => UsageLevel::Pod,
            What::Gpus => UsageLevel::Gpu,
            What::Nodes => UsageLevel::Node,
            What::Pools => UsageLevel::Pool,
            What::Projects => UsageLevel::Project,
            What::Departments => UsageLevel::Department,
            What::Cluster => UsageLevel::Cluster,
        };
        let names_workload =
            self.name.is_some() && matches!(self.what, What::Workloads | What::Pods);
        let project = match self.project {
            Some(project) => project,
            None if names_workload => Session::default_project(),
            None => String::new(),
        };
        let question = question::Kind::Usage(GetUsage {
            level: level.into(),
            name: self.name.unwrap_or_default(),
            project,
            ..GetUsage::default()
        });
        let is_live = output.is_table() && !self.once && io::stdout().is_terminal();
        // The first request fails at once, but a view that is already on screen survives an outage.
        let mut on_outage = OnOutage::Fail;
        loop {
            let mut rows = on_outage.run(async || session.ask(question.clone()).await).await?.usage;
            rows.sort_by(|a, b| {
                (&a.project, &a.name, a.pod, a.gpu).cmp(&(&b.project, &b.name, b.pod, b.gpu))
            });
            if !output.is_table() {
                return output.list(&rows);
            }
            let text = table(&rows, if self.profile { PROFILE_COLUMNS } else { USAGE_COLUMNS });
            if !is_live {
                return Ok(output::say(&text)?);
            }
            redraw(&text)?;
            on_outage = OnOutage::Retry;
            tokio::time::sleep(Duration::from_millis(SAMPLE_MS / 2)).await;
        }
    }
}

/// Clears the terminal, and prints as many lines as fit.
fn redraw(text: &str) -> io::Result<()> {
    const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
    let lines: Vec<_> = text.lines().collect();
    let max_lines = match rustix::termios::tcgetwinsize(io::stdout()) {
        // One row is kept for the note below, and one for the cursor.
        Ok(size) if size.ws_row > 3 => usize::from(size.ws_row) - 2,
        _ => lines.len(),
    };
    let (shown, hidden) = lines.split_at(max_lines.min(lines.len()));
    let mut screen = format!("{CLEAR_SCREEN}{}\n", shown.join("\n"));
    if !hidden.is_empty() {
        screen += &format!("and {} more, which --once shows\n", hidden.len());
    }
    io::stdout().write_all(screen.as_bytes())?;
    io::stdout().flush()
}

/// Returns the cells that identify a row: its project, name, pod, GPU and node.
fn identifying_cells(view: &UsageView) -> Vec<Cell> {
    // A project's row already has the project as its name.
    let project = if view.level() == UsageLevel::Project { None } else { view.project.as_ref() };
    let node = if view.level() == UsageLevel::Pod { view.node.as_ref() } else { None };
    vec![project.into(), (&view.name).into(), view.pod.into(), view.gpu.into(), node.into()]
}

fn table(views: &[UsageView], metrics: &[(&str, Measure)]) -> String {
    let mut columns = vec!["project", "name", "pod", "gpu", "node"];
    columns.extend(metrics.iter().map(|(name, _)| *name));
    let mut rows = Vec::new();
    for view in views {
        let mut row = identifying_cells(view);
        for &(_, metric) in metrics {
            row.push(
                view.values.get(metric.word()).map(|value| format_value(metric, *value)).into(),
            );
        }
        rows.push(row);
    }
    output::table_without_empty_columns(&columns, rows)
}

/// Formats a value in the unit that the end of its metric's name gives.
fn format_value(metric: Measure, value: f64) -> Cell {
    let name = metric.word();
    let is_percentage = metric == Measure::GpuLeaseShare
        || PROFILE_COLUMNS.iter().any(|(_, profiled)| *profiled == metric);
    if name.ends_with("-bytes") {
        format_bytes(value as u64).into()
    } else if name.ends_with("-bytes-per-second") {
        format!("{}/s", format_bytes(value as u64)).into()
    } else if name.ends_with("-seconds") {
        if value >= 1.0 { format_duration(value as i64 * 1000).into() } else { Cell::Empty }
    } else if is_percentage {
        format!("{value:.0}%").into()
    } else {
        ((value * 100.0).round() / 100.0).into()
    }
}

/// CSV has one row for each value, because different objects have different metrics.
impl output::Rows for UsageView {
    const COLUMNS: &[&str] = &["project", "name", "pod", "gpu", "node", "metric", "value"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let mut rows = Vec::new();
        for (metric, value) in &self.values {
            let mut row = identifying_cells(self);
            row.extend([metric.into(), (*value).into()]);
            rows.push(row);
        }
        rows
    }
}
