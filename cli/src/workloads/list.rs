//! `list`.

use std::process::ExitCode;

use allot_bus_schemas::{self as schemas, Framework, Phase, WorkloadKind, WorkloadView};
use anyhow::ensure;
use clap::Args;

use super::family::Family;
use crate::{
    arguments::word,
    exit,
    objects::{self, At},
    output::{Format, Output},
    session::Session,
};

#[derive(Args)]
pub struct List {
    /// Its project
    #[arg(short, long, default_value_t = Session::usual_project())]
    project: String,
    /// In all projects
    #[arg(short = 'A', long, conflicts_with = "project")]
    all: bool,
    /// Only those in this phase, such as Pending
    #[arg(long, value_name = "PHASE", value_parser = word::<Phase>)]
    status: Option<Phase>,
    /// Only Training, Workspace, Distributed or Inference
    #[arg(long = "type", value_name = "KIND", value_parser = word::<WorkloadKind>)]
    kind: Option<WorkloadKind>,
    /// Only PyTorch, MPI, TF, XGBoost or JAX
    #[arg(long, value_parser = word::<Framework>)]
    framework: Option<Framework>,
    /// Only those that this user or service account submitted
    #[arg(long)]
    user: Option<String>,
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
        let flags =
            [(self.json, Format::Json), (self.yaml, Format::Yaml), (self.table, Format::Table)];
        let format = flags
            .into_iter()
            .find(|(is_set, _)| *is_set)
            .map_or(output.format, |(_, format)| format);
        ensure!(
            output.is_table() || output.format == format,
            "two formats are asked for; give only -o"
        );
        let output = Output::new(format);
        // An error is in that format too.
        let printed = self.print(session, output, family).await;
        Ok(printed.map_or_else(|error| exit::failure(&error, output), |()| ExitCode::SUCCESS))
    }

    async fn print(self, session: &Session, output: Output, family: Family) -> anyhow::Result<()> {
        let list = schemas::List {
            project: if self.all { String::new() } else { self.project },
            phase: self.status.unwrap_or_default().into(),
            subject: self.user.unwrap_or_default(),
            at: self.at.at,
            ..schemas::List::default()
        };
        let mut workloads: Vec<WorkloadView> = objects::list(session, list).await?;
        workloads.retain(|own| {
            family.has(own)
                && self.kind.is_none_or(|kind| kind == own.kind())
                && self.framework.is_none_or(|framework| Family::Gang(framework).has(own))
        });
        output.list(&workloads)
    }
}
