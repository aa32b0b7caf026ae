//! `allot report`: how much each department, project or user has consumed.

use std::collections::BTreeMap;

use allot_bus_schemas::{Consumption, GetConsumption, Moment, question, units::format_duration};
use clap::{Args, Subcommand, ValueEnum};

use crate::{
    moments,
    output::{self, Cell, Output, Rows},
    session::Session,
};

const EXAMPLES: &str = "Examples:
  allot report consumption
  allot report consumption --since 2026-03-01 --until 2026-04-01 --by department,pool \\\n    \
    --price 2 --price h100=3.5 -o csv";

#[derive(Subcommand)]
pub enum Report {
    /// Report GPU-hours within and over quota, idle hours, waiting times, preemptions and cost for
    /// a period
    #[command(after_help = EXAMPLES)]
    Consumption(ConsumptionFlags),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Grouping {
    Department,
    Project,
    User,
    Pool,
    /// A single row for everything
    Total,
}

#[derive(Args)]
pub struct ConsumptionFlags {
    /// The start of the period: a log position, a time, a date, or an age such as 7d
    #[arg(
        long,
        value_name = moments::VALUE_NAME,
        value_parser = moments::parse,
        default_value = "30d"
    )]
    since: Moment,
    /// The end of the period [default: now]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    until: Option<Moment>,
    /// What to group the rows by, separated by commas
    #[arg(long, value_enum, value_delimiter = ',', default_value = "project")]
    by: Vec<Grouping>,
    /// Report only on this department
    #[arg(long)]
    department: Option<String>,
    /// Report only on this project
    #[arg(short, long)]
    project: Option<String>,
    /// The price of a GPU-hour. POOL=PRICE applies to one node pool, and a plain PRICE to all
    /// others
    #[arg(long, value_name = "[POOL=]PRICE", value_parser = price)]
    price: Vec<(String, f64)>,
    /// Multiply the price of GPU-hours over quota by this factor [default: 1]
    #[arg(long, value_name = "FACTOR", requires = "price")]
    over_quota_factor: Option<f64>,
}

/// Parses `[POOL=]PRICE`. The pool is empty if none is given.
fn price(text: &str) -> Result<(String, f64), &'static str> {
    let (pool, price) = text.split_once('=').unwrap_or(("", text));
    Ok((pool.to_owned(), price.parse().map_err(|_| "give a number, such as 2.5 or h100=2.5")?))
}

impl Report {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Self::Consumption(flags) = self;
        let mut pool_prices: BTreeMap<_, _> = flags.price.into_iter().collect();
        let get = GetConsumption {
            since: Some(flags.since),
            until: flags.until,
            by_department: flags.by.contains(&Grouping::Department),
            by_project: flags.by.contains(&Grouping::Project),
            by_user: flags.by.contains(&Grouping::User),
            by_pool: flags.by.contains(&Grouping::Pool),
            department: flags.department.unwrap_or_default(),
            project: flags.project.unwrap_or_default(),
            price: pool_prices.remove(""),
            pool_prices,
            over_quota_factor: flags.over_quota_factor,
        };
        let rows = session.ask(question::Kind::Consumption(get)).await?.consumption;
        if output.is_table() { Ok(output::say(&to_text(&rows))?) } else { output.list(&rows) }
    }
}

fn to_text(rows: &[Consumption]) -> String {
    let Some(first) = rows.first() else {
        return "Nothing was held or waited for in this period.".into();
    };
    let columns = [
        "department",
        "project",
        "user",
        "pool",
        "gpuHours",
        "withinQuota",
        "overQuota",
        "idle*",
        "sampled*",
        "starts",
        "meanWait",
        "preemptions",
        "cost",
    ];
    let rounded = |number: f64| format!("{number:.2}");
    let cells = rows.iter().map(|row| {
        vec![
            row.department.as_ref().into(),
            row.project.as_ref().into(),
            row.user.as_ref().into(),
            row.pool.as_ref().into(),
            rounded(row.gpu_hours).into(),
            rounded(row.gpu_hours_within_quota).into(),
            rounded(row.gpu_hours_over_quota).into(),
            row.sampled_idle_gpu_hours.map(rounded).into(),
            row.sampled_percent.map(|percent| format!("{percent:.0}%")).into(),
            row.starts.into(),
            row.mean_wait_seconds.map(|seconds| format_duration((seconds * 1000.0) as i64)).into(),
            row.preemptions.into(),
            row.cost.map(rounded).into(),
        ]
    });
    format!(
        "{}\n\n{}\n\n* Idle GPU-hours are those seen in samples, and SAMPLED is the share of the \
         GPU-hours that the samples cover. All other figures are exact.",
        output::facts([("Since", Cell::Time(first.since)), ("Until", Cell::Time(first.until))]),
        output::table_without_empty_columns(&columns, cells.collect()),
    )
}

impl Rows for Consumption {
    const COLUMNS: &[&str] = &[
        "since",
        "until",
        "department",
        "project",
        "user",
        "pool",
        "gpuHours",
        "gpuHoursWithinQuota",
        "gpuHoursOverQuota",
        "cpuCoreHours",
        "memoryGibHours",
        "waitingHours",
        "starts",
        "meanWaitSeconds",
        "preemptions",
        "cost",
        "sampledIdleGpuHours",
        "sampledPercent",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            Cell::Time(self.since),
            Cell::Time(self.until),
            self.department.as_ref().into(),
            self.project.as_ref().into(),
            self.user.as_ref().into(),
            self.pool.as_ref().into(),
            self.gpu_hours.into(),
            self.gpu_hours_within_quota.into(),
            self.gpu_hours_over_quota.into(),
            self.cpu_core_hours.into(),
            self.memory_gib_hours.into(),
            self.waiting_hours.into(),
            self.starts.into(),
            self.mean_wait_seconds.into(),
            self.preemptions.into(),
            self.cost.into(),
            self.sampled_idle_gpu_hours.into(),
            self.sampled_percent.into(),
        ]]
    }
}
