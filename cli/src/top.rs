//! `allot top`.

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
    session::{Session, ride_out},
};

const EXAMPLES: &str = "Examples:
  allot top
  allot top gpus gpu-07 --profile
  allot top pods train -p vision -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Top {
    /// A row for each of these
    #[arg(value_enum, default_value = "workloads")]
    what: What,
    /// Only the one with this name. For GPUs it is their node's, and for pods their workload's
    name: Option<String>,
    /// Only in this project [default: all, or with a workload's name the one from `allot project set`]
    #[arg(short, long)]
    project: Option<String>,
    /// Show the GPUs' profiling counters
    #[arg(long)]
    profile: bool,
    /// Print once, as is done anyway unless a table goes to a terminal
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

const USE: &[(&str, Measure)] = &[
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

const PROFILE: &[(&str, Measure)] = &[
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
        let needs_project =
            self.name.is_some() && matches!(self.what, What::Workloads | What::Pods);
        let project =
            self.project.or(needs_project.then(Session::usual_project)).unwrap_or_default();
        let get = GetUsage {
            level: level.into(),
            name: self.name.unwrap_or_default(),
            project,
            ..GetUsage::default()
        };
        let (is_live, mut has_shown) =
            (output.is_table() && !self.once && io::stdout().is_terminal(), false);
        loop {
            let mut rows =
                ride_out(has_shown, async || session.ask(question::Kind::Usage(get.clone())).await)
                    .await?
                    .usage;
            rows.sort_by(|a, b| {
                (&a.project, &a.name, a.pod, a.gpu).cmp(&(&b.project, &b.name, b.pod, b.gpu))
            });
            if !output.is_table() {
                return output.list(&rows);
            }
            let text = table(&rows, if self.profile { PROFILE } else { USE });
            if !is_live {
                return Ok(output::say(&text)?);
            }
            redraw(&text)?;
            has_shown = true;
            tokio::time::sleep(Duration::from_millis(SAMPLE_MS / 2)).await;
        }
    }
}

fn redraw(text: &str) -> io::Result<()> {
    const CLEAR: &str = "\x1b[H\x1b[2J";
    let height = rustix::termios::tcgetwinsize(io::stdout())
        .ok()
        .map(|size| usize::from(size.ws_row))
        .filter(|rows| *rows > 3);
    let lines: Vec<_> = text.lines().collect();
    let (shown, rest) =
        lines.split_at(height.map_or(lines.len(), |rows| lines.len().min(rows - 2)));
    let more = if rest.is_empty() {
        String::new()
    } else {
        format!("and {} more, which --once shows\n", rest.len())
    };
    write!(io::stdout(), "{CLEAR}{}\n{more}", shown.join("\n")).and_then(|()| io::stdout().flush())
}

fn names(view: &UsageView) -> [Cell; 5] {
    let unless_own =
        |name: &Option<String>, level| name.as_ref().filter(|_| view.level() != level).into();
    let node = view.node.as_ref().filter(|_| view.level() == UsageLevel::Pod);
    [
        unless_own(&view.project, UsageLevel::Project),
        (&view.name).into(),
        view.pod.into(),
        view.gpu.into(),
        node.into(),
    ]
}

fn table(rows: &[UsageView], metrics: &[(&str, Measure)]) -> String {
    let columns: Vec<_> = ["project", "name", "pod", "gpu", "node"]
        .into_iter()
        .chain(metrics.iter().map(|(name, _)| *name))
        .collect();
    let cells = rows.iter().map(|view| {
        let values = metrics.iter().map(|(_, metric)| {
            view.values.get(metric.word()).map(|value| show(*metric, *value)).into()
        });
        names(view).into_iter().chain(values).collect()
    });
    output::without_empty_columns(&columns, cells.collect())
}

fn show(metric: Measure, value: f64) -> Cell {
    match metric.word() {
        word if word.ends_with("-bytes") => format_bytes(value as u64).into(),
        word if word.ends_with("-bytes-per-second") => {
            format!("{}/s", format_bytes(value as u64)).into()
        }
        word if word.ends_with("-seconds") => {
            (value >= 1.0).then(|| format_duration(value as i64 * 1000)).into()
        }
        _ if metric == Measure::GpuLeaseShare || PROFILE.iter().any(|(_, own)| *own == metric) => {
            format!("{value:.0}%").into()
        }
        _ => ((value * 100.0).round() / 100.0).into(),
    }
}

/// A row for each value, since which metrics there are differs from one object to the next.
impl output::Rows for UsageView {
    const COLUMNS: &[&str] = &["project", "name", "pod", "gpu", "node", "metric", "value"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let row = |(metric, value): (&String, &f64)| {
            names(self).into_iter().chain([metric.into(), (*value).into()]).collect()
        };
        self.values.iter().map(row).collect()
    }
}
