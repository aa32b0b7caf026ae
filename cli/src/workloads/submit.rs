//! `allot training submit`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use allot_bus_schemas::{
    DryRun, ReadOutput, Refusal, SubmitWorkload, Word, WorkloadKind, WorkloadView, action, question,
};
use anyhow::Context;
use clap::Args;

use super::{
    Target,
    flags::{Everything, Flags},
    logs::Reader,
    show,
};
use crate::{
    objects::At,
    output::{self, Output, printable},
    session::Session,
};

#[derive(Args)]
#[command(after_help = "Example:\n  allot training submit first -g 1 --working-dir . --wait -- python3 train.py")]
pub struct Submit {
    #[command(flatten)]
    workload: Target,
    #[command(flatten)]
    sending: Sending,
    /// Start from this template. The assets below override it, and the other flags override them all
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    template: Option<String>,
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    environment: Option<String>,
    /// A compute resource
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    compute: Option<String>,
    /// A data source, as NAME or as type=TYPE,name=NAME
    #[arg(long, alias = "data-source", value_name = "NAME", help_heading = "Assets")]
    datasource: Vec<String>,
    #[command(flatten)]
    flags: Everything,
}

#[derive(Args)]
pub struct Sending {
    /// Print its output, and exit with its status
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Say where it would run and whom it would evict, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Submit {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        // Names are unique among data sources of all types, so the type adds nothing.
        let name = |text: &String| text.split(',').find_map(|own| own.strip_prefix("name=")).unwrap_or(text).to_owned();
        let submit = SubmitWorkload {
            kind: WorkloadKind::Training.into(),
            name: self.workload.name,
            project: self.workload.project,
            spec: Some(self.flags.into_spec()?),
            template: self.template.unwrap_or_default(),
            environment: self.environment.unwrap_or_default(),
            compute_resource: self.compute.unwrap_or_default(),
            data_sources: self.datasource.iter().map(name).collect(),
            ..SubmitWorkload::default()
        };
        self.sending.send(session, output, submit, |refusal| refusal).await
    }
}

impl Sending {
    pub async fn send(
        self,
        session: &Session,
        output: Output,
        submit: SubmitWorkload,
        locate: impl Fn(Refusal) -> Refusal,
    ) -> anyhow::Result<ExitCode> {
        let workload = Target { name: submit.name.clone(), project: submit.project.clone() };
        let action = action::Kind::SubmitWorkload(Box::new(submit));
        if self.dry_run {
            let dry_run = DryRun { actions: vec![action.into()], clusters: Vec::new() };
            output.preview(&session.ask(question::Kind::DryRun(dry_run)).await.map_err(locate)?.previews)?;
            return Ok(ExitCode::SUCCESS);
        }
        let results = session.send([action]).await.map_err(locate)?;
        results.iter().flat_map(|result| &result.notes).for_each(|note| output::note(&format!("warning: {note}")));
        if self.wait {
            return see_through(session, workload, results.first().map_or(0, |result| result.id), output).await;
        }
        // The submission stands whether or not anything can be learned of it now.
        match workload.describe(session, At::default()).await {
            Ok(view) => output.one(&view, || printable(&first_news(&view)))?,
            Err(_) => output.result(&results)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// With a format for programs, standard output is kept for the workload's description.
async fn see_through(session: &Session, workload: Target, id: u64, output: Output) -> anyhow::Result<ExitCode> {
    let sink = &mut Unheeded(if output.is_table() { Box::new(io::stdout()) } else { Box::new(io::stderr()) });
    let Target { name, project } = workload;
    let next = ReadOutput { project, name, workload_id: id, attempt: Some(1), ..ReadOutput::default() };
    let finished = Reader { session, next, sink, chatty: output.is_table() }.follow().await;
    let finished = finished.context("it was submitted, but could not be followed to its end")?;
    if !output.is_table() {
        output.one(&finished, String::new)?;
    } else if let Some(reason) = finished.reason.as_ref().filter(|reason| reason.code != "failed") {
        output::note(&format!("allot: {}: {}", reason.code, reason.message));
    }
    Ok(finished.exit_code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// The workload's status is still wanted when nobody reads its output any more.
struct Unheeded(Box<dyn Write>);

impl Write for Unheeded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.write_all(bytes).and_then(|()| self.0.flush()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(bytes.len()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn first_news(workload: &WorkloadView) -> String {
    let news = match (&workload.reason, show::nodes(workload)) {
        (Some(reason), _) => format!("{} ({}): {}", workload.phase().word(), reason.code, reason.message),
        (None, nodes) => format!("{} on {}", workload.phase().word(), nodes.unwrap_or_default()),
    };
    format!("{}/{} submitted. {news}", workload.project, workload.name)
}
