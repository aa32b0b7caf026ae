//! `allot report`.

use allot_bus_schemas::{Consumption, GetConsumption, Moment, question, units::format_duration};
use clap::{Args, Subcommand, ValueEnum};

use crate::{
    moments,
    output::{self, Cell, Output, Rows},
    session::Session,
};

const EXAMPLES: &str = "Examples:
  allot report consumption
  allot report consumption --since 2026-03-01 --until 2026-04-01 --by department,pool --price 2 --price h100=3.5 -o csv";

#[derive(Subcommand)]
pub enum Report {
    /// GPU-hours within and over quota, idle hours, waits, preemptions and cost, for any period
    #[command(after_help = EXAMPLES)]
    Consumption(Asked),
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Grouping {
    Department,
    Project,
    User,
    Pool,
    /// One row
    Total,
}

#[derive(Args)]
pub struct Asked {
    /// The period's start
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse, default_value = "30d")]
    since: Moment,
    /// Its end [default: now]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    until: Option<Moment>,
    /// A row for each of these
    #[arg(long, value_enum, value_delimiter = ',', default_value = "project")]
    by: Vec<Grouping>,
    /// Only this department
    #[arg(long)]
    department: Option<String>,
    /// Only this project
    #[arg(short, long)]
    project: Option<String>,
    /// Of a GPU-hour: in one pool, or in all others
    #[arg(long, value_name = "[POOL=]PRICE", value_parser = price)]
    price: Vec<(String, f64)>,
    /// What the price is multiplied by over quota [default: 1]
    #[arg(long, value_name = "FACTOR", requires = "price")]
    over_quota_factor: Option<f64>,
}

fn price(text: &str) -> Result<(String, f64), &'static str> {
    let (pool, price) = text.split_once('=').unwrap_or(("", text));
    Ok((pool.to_owned(), price.parse().map_err(|_| "give a number, such as 2.5 or h100=2.5")?))
}

impl Report {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let Self::Consumption(own) = self;
        let mut pool_prices: std::collections::BTreeMap<_, _> = own.price.into_iter().collect();
        let get = GetConsumption {
            since: Some(own.since),
            until: own.until,
            by_department: own.by.contains(&Grouping::Department),
            by_project: own.by.contains(&Grouping::Project),
            by_user: own.by.contains(&Grouping::User),
            by_pool: own.by.contains(&Grouping::Pool),
            department: own.department.unwrap_or_default(),
            project: own.project.unwrap_or_default(),
            price: pool_prices.remove(""),
            pool_prices,
            over_quota_factor: own.over_quota_factor,
        };
        let rows = session.ask(question::Kind::Consumption(get)).await?.consumption;
        if output.is_table() { Ok(output::say(&for_people(&rows))?) } else { output.list(&rows) }
    }
}

fn for_people(rows: &[Consumption]) -> String {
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
        let names =
            [&row.department, &row.project, &row.user, &row.pool].map(|name| name.as_ref().into());
        let hours = [row.gpu_hours, row.gpu_hours_within_quota, row.gpu_hours_over_quota]
            .map(|own| rounded(own).into());
        let rest = [
            row.sampled_idle_gpu_hours.map(rounded).into(),
            row.sampled_percent.map(|percent| format!("{percent:.0}%")).into(),
            row.starts.into(),
            row.mean_wait_seconds.map(|seconds| format_duration((seconds * 1000.0) as i64)).into(),
            row.preemptions.into(),
            row.cost.map(rounded).into(),
        ];
        names.into_iter().chain(hours).chain(rest).collect()
    });
    format!(
        "{}\n\n{}\n\n* Idle GPU-hours are those seen in samples, which cover this much of the GPU-hours. The rest is exact.",
        output::facts([("Since", Cell::Time(first.since)), ("Until", Cell::Time(first.until))]),
        output::without_empty_columns(&columns, cells.collect()),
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
        let names = [&self.department, &self.project, &self.user, &self.pool]
            .map(|name| name.as_ref().into());
        let hours = [
            self.gpu_hours,
            self.gpu_hours_within_quota,
            self.gpu_hours_over_quota,
            self.cpu_core_hours,
            self.memory_gib_hours,
            self.waiting_hours,
        ];
        let rest = [
            self.starts.into(),
            self.mean_wait_seconds.into(),
            self.preemptions.into(),
            self.cost.into(),
            self.sampled_idle_gpu_hours.into(),
            self.sampled_percent.into(),
        ];
        vec![
            [self.since, self.until]
                .map(Cell::Time)
                .into_iter()
                .chain(names)
                .chain(hours.map(Cell::from))
                .chain(rest)
                .collect(),
        ]
    }
}
