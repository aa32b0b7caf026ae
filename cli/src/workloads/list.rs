//! `allot workload list`.

use std::process::ExitCode;

use allot_bus_schemas::{self as schemas, Framework, Phase, Window, WorkloadKind, WorkloadView};
use anyhow::ensure;
use clap::Args;

use super::family::Family;
use crate::{
    exit,
    objects::{self, At},
    output::{Format, Output},
    parsers::word,
    session::Session,
};

#[derive(Args)]
pub struct List {
    /// List this project's workloads. `allot project set` changes the default
    #[arg(short, long, default_value_t = Session::default_project())]
    project: String,
    /// List the workloads of all projects that you are allowed to see
    #[arg(short = 'A', long, conflicts_with = "project")]
    all: bool,
    /// List only workloads in this phase, such as Pending or Running
    #[arg(long, value_name = "PHASE", value_parser = word::<Phase>)]
    status: Option<Phase>,
    /// List only workloads of this kind: Training, Workspace, Distributed or Inference
    #[arg(long = "type", value_name = "KIND", value_parser = word::<WorkloadKind>)]
    kind: Option<WorkloadKind>,
    /// List only gangs of this framework: PyTorch, MPI, TF, XGBoost or JAX
    #[arg(long, value_parser = word::<Framework>)]
    framework: Option<Framework>,
    /// List only workloads that this user or service account submitted
    #[arg(long)]
    user: Option<String>,
    /// List at most this many workloads. The oldest come first
    #[arg(long, value_name = "COUNT")]
    limit: Option<u32>,
    /// Skip this many workloads
    #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
    offset: u32,
    #[command(flatten)]
    at: At,
    /// Short for -o json
    #[arg(long, group = "format")]
    json: bool,
    /// Short for -o yaml
    #[arg(long, group = "format")]
    yaml: bool,
    /// Short for -o table
    #[arg(long, group = "format")]
    table: bool,
}

impl List {
    pub async fn run(
        self,
        session: &Session,
        output: Output,
        family: Family,
    ) -> anyhow::Result<ExitCode> {
        let format = if self.json {
            Format::Json
        } else if self.yaml {
            Format::Yaml
        } else if self.table {
            Format::Table
        } else {
            output.format
        };
        ensure!(
            output.is_table() || output.format == format,
            "two formats are asked for; give only -o"
        );
        let output = Output::new(format);
        // The caller knows only about `-o`, so an error has to be printed here to be in the format
        // that a flag such as `--json` selects.
        match self.print(session, output, family).await {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) => Ok(exit::failure(&error, output)),
        }
    }

    async fn print(self, session: &Session, output: Output, family: Family) -> anyhow::Result<()> {
        // The cluster can apply `--offset` and `--limit` only if it also applies every filter.
        let filters_here = family != Family::All || self.kind.is_some() || self.framework.is_some();
        let mut window = None;
        if !filters_here && (self.limit.is_some() || self.offset > 0) {
            window = Some(Window { offset: self.offset, limit: self.limit, newest_first: false });
        }
        let list = schemas::List {
            window,
            project: if self.all { String::new() } else { self.project },
            phase: self.status.unwrap_or_default().into(),
            subject: self.user.unwrap_or_default(),
            at: self.at.at,
            ..schemas::List::default()
        };
        let mut workloads: Vec<WorkloadView> = objects::list(session, list).await?;
        workloads.retain(|workload| {
            family.contains(workload)
                && self.kind.is_none_or(|kind| kind == workload.kind())
                && self.framework.is_none_or(|framework| Family::Gang(framework).contains(workload))
        });
        if window.is_none() {
            workloads.drain(..workloads.len().min(self.offset as usize));
            workloads.truncate(self.limit.map_or(usize::MAX, |limit| limit as usize));
        }
        output.list(&workloads)
    }
}
