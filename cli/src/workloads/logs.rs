//! `allot workload logs`.

use std::io::{self, Write};

use allot_bus_schemas::ReadOutput;
use anyhow::ensure;
use clap::Args;
use serde::Serialize;

use super::{
    output_reader::{Gap, OutputReader},
    target::{Target, pod_number},
};
use crate::{
    output::{Cell, Output, Rows},
    session::Session,
};

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub workload: Target,
    /// Keep printing new output, across restarts, until the workload finishes
    #[arg(short, long)]
    follow: bool,
    /// The pod's name or number. In a sweep, the number is the run's index [default: the first pod]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
    /// Print the output of this attempt, or of the next one in which the pod ran [default: the
    /// latest attempt]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<u32>,
    /// Print the output of the attempt before the latest
    #[arg(long, conflicts_with = "attempt")]
    previous: bool,
    /// Start this many lines before the end [default: from the beginning]
    #[arg(short, long, value_name = "LINES")]
    tail: Option<u32>,
    /// Select an earlier workload of the same name, by the id that `allot history` shows [default:
    /// the latest]
    #[arg(long)]
    id: Option<u64>,
    // Run:ai has the next two flags. They are accepted so that the error can suggest an
    // alternative.
    #[arg(long, hide = true)]
    timestamps: bool,
    #[arg(long, hide = true, alias = "since-time")]
    since: Option<String>,
}

/// What the command prints in JSON, YAML or CSV: the pod's output, and where parts are missing.
#[derive(Serialize)]
struct CollectedOutput {
    output: String,
    gaps: Vec<Gap>,
}

impl Rows for CollectedOutput {
    const COLUMNS: &[&str] = &["output"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.output.lines().map(|line| vec![line.into()]).collect()
    }
}

impl Logs {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        ensure!(
            !self.timestamps,
            "output is kept without times; leave out --timestamps, and have the program print them"
        );
        ensure!(
            self.since.is_none(),
            "output is kept without times; choose a part of it with --tail or --attempt"
        );
        let request = ReadOutput {
            project: self.workload.project,
            name: self.workload.name,
            pod: self.pod,
            attempt: self.attempt,
            previous: self.previous,
            tail: self.tail,
            workload_id: self.id.unwrap_or_default(),
            ..ReadOutput::default()
        };
        let mut collected = Vec::new();
        let mut stdout = io::stdout();
        let sink: &mut dyn Write = if output.is_table() { &mut stdout } else { &mut collected };
        let mut reader = OutputReader::new(session, request, sink, output);
        if !self.follow {
            reader.copy_attempt().await?;
        } else if reader.workload_exists().await? {
            reader.follow().await?;
        } else {
            reader.copy_deleted_workload().await?;
        }
        let gaps = reader.into_gaps();
        if !output.is_table() {
            let text = String::from_utf8_lossy(&collected).into_owned();
            output.one(&CollectedOutput { output: text, gaps }, String::new)?;
        }
        Ok(())
    }
}
