//! Submitting a workload by flags, and following it.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use allot_bus_schemas::{
    DryRun, ErrorCode, Framework, ReadOutput, Refusal, SubmitWorkload, Word, WorkloadSpec,
    WorkloadView, action, question,
};
use anyhow::Context;
use clap::Args;

use super::{
    Target, enter,
    flags::{Everything, Flags, of_kinds::OfKind},
    logs::Reader,
    show,
    upload::Archive,
    waiting::{UntilRunning, UntilTaken},
};
use crate::{
    objects::At,
    output::{self, Output, printable},
    session::Session,
};

#[derive(Args)]
pub struct Submit<K: OfKind> {
    /// Its name [default: made from --name-prefix]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new(), conflicts_with = "name_prefix")]
    name: Option<String>,
    /// Name it this, a hyphen and 8 random characters [default: its kind]
    #[arg(long, value_name = "PREFIX")]
    name_prefix: Option<String>,
    /// Its project
    #[arg(short, long, default_value_t = Session::usual_project())]
    project: String,
    /// Start in a copy of this folder, without what git ignores and .allotignore names. At most 64 MiB, compressed
    #[arg(long, value_name = "DIR")]
    upload: Option<PathBuf>,
    #[command(flatten)]
    sending: Sending,
    /// Start from this template, or from jupyter, vscode, tensorboard, vllm or nim. Assets override it, and flags override all
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    template: Option<String>,
    /// An environment asset: image, command and variables
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    environment: Option<String>,
    /// A compute resource
    #[arg(long, value_name = "NAME", help_heading = "Assets")]
    compute: Option<String>,
    /// A data source, as NAME or as type=TYPE,name=NAME
    #[arg(long, alias = "data-source", value_name = "NAME", help_heading = "Assets")]
    datasource: Vec<String>,
    #[command(flatten)]
    kind: K,
    #[command(flatten)]
    flags: Everything,
}

#[derive(Args)]
pub struct Sending {
    /// Print its output, and exit with its status
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// The same, with your input passed on if it has --stdin or --tty
    #[arg(long, conflicts_with = "dry_run")]
    attach: bool,
    /// Say where it would run and whom it would evict, and change nothing
    #[arg(long, conflicts_with = "pod_running_timeout")]
    dry_run: bool,
    #[command(flatten)]
    until_taken: UntilTaken,
    #[command(flatten)]
    until_running: UntilRunning,
    /// It is printed once the submission is accepted, since a refusal must be all that programs find on standard error.
    #[arg(skip)]
    upload_summary: Option<String>,
}

impl<K: OfKind> Submit<K> {
    pub async fn run(
        mut self,
        session: &Session,
        output: Output,
        framework: Framework,
    ) -> anyhow::Result<ExitCode> {
        // Names are unique among data sources of all types, so the type adds nothing.
        let name = |text: &String| {
            text.split(',').find_map(|own| own.strip_prefix("name=")).unwrap_or(text).to_owned()
        };
        let prefix = self.name_prefix.unwrap_or_else(|| K::KIND.word().to_lowercase());
        let mut spec =
            WorkloadSpec { distributed_framework: framework.into(), ..self.flags.into_spec()? };
        let archive = self.upload.as_deref().map(Archive::of).transpose()?;
        spec.upload = archive.as_ref().map(Archive::name);
        let mut submit = SubmitWorkload {
            kind: K::KIND.into(),
            name: self
                .name
                .unwrap_or_else(|| allot_manifests::prefixed_name(&prefix, session.first_id())),
            project: self.project,
            spec: Some(Box::new(spec)),
            template: self.template.unwrap_or_default(),
            environment: self.environment.unwrap_or_default(),
            compute_resource: self.compute.unwrap_or_default(),
            data_sources: self.datasource.iter().map(name).collect(),
            ..SubmitWorkload::default()
        };
        self.kind.shape(&mut submit)?;
        if let Some(archive) = archive {
            if !self.sending.dry_run {
                archive.store(session, &submit.project).await?;
            }
            self.sending.upload_summary = Some(archive.summary());
        }
        self.sending.send(session, output, submit, |refusal| refusal).await
    }
}

impl Sending {
    fn tell_of_upload(&self) {
        if let Some(summary) = &self.upload_summary {
            output::note(&format!("allot: {summary}"));
        }
    }

    pub async fn send(
        self,
        session: &Session,
        output: Output,
        submit: SubmitWorkload,
        locate: impl Fn(Refusal) -> Refusal,
    ) -> anyhow::Result<ExitCode> {
        let workload = Target { name: submit.name.clone(), project: submit.project.clone() };
        let first =
            [&submit.master_spec, &submit.leader_spec, &submit.spec].into_iter().flatten().next();
        let takes_input = self.attach && first.is_some_and(|spec| spec.stdin() || spec.tty());
        let action = action::Kind::SubmitWorkload(Box::new(submit));
        if self.dry_run {
            let dry_run = DryRun { actions: vec![action.into()], clusters: Vec::new() };
            output.preview(
                &session.ask(question::Kind::DryRun(dry_run)).await.map_err(locate)?.previews,
            )?;
            self.tell_of_upload();
            return Ok(ExitCode::SUCCESS);
        }
        let results = self.until_taken.send(session, action).await.map_err(locate)?;
        self.tell_of_upload();
        results
            .iter()
            .flat_map(|result| &result.notes)
            .for_each(|note| output::note(&format!("warning: {note}")));
        match self.until_running.wait(session, &workload).await {
            // It may be deleted the moment that it finishes, and whoever follows it learns how it did.
            Err(refusal) if self.wait && refusal.code() == ErrorCode::NotFound => {}
            outcome => outcome.context("it was submitted")?,
        }
        if takes_input && let Some(status) = enter::attach_from_start(session, &workload).await? {
            return Ok(status);
        }
        if self.wait || self.attach {
            return see_through(
                session,
                workload,
                results.first().map_or(0, |result| result.id),
                output,
            )
            .await;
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
async fn see_through(
    session: &Session,
    workload: Target,
    id: u64,
    output: Output,
) -> anyhow::Result<ExitCode> {
    let sink = &mut Unheeded(if output.is_table() {
        Box::new(io::stdout())
    } else {
        Box::new(io::stderr())
    });
    let Target { name, project } = workload;
    let next =
        ReadOutput { project, name, workload_id: id, attempt: Some(1), ..ReadOutput::default() };
    let finished = Reader::new(session, next, sink, output).follow().await;
    let finished = finished.context("it was submitted, but could not be followed to its end")?;
    if !output.is_table() {
        output.one(&finished, String::new)?;
    } else if let Some(reason) =
        finished.reason.as_ref().filter(|reason| reason.code != "failed" || finished.pods.len() > 1)
    {
        output::note(&format!("allot: {}: {}; {}", reason.code, reason.message, reason.remedy));
    } else if finished.pods.len() > 1 {
        output::note(
            "allot: that was the output of pod 0; `allot workload logs NAME --pod N` shows another's",
        );
    }
    Ok(finished
        .exit_code
        .and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from))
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
        (Some(reason), _) => {
            format!("{} ({}): {}", workload.phase().word(), reason.code, reason.message)
        }
        (None, nodes) => format!("{} on {}", workload.phase().word(), nodes.unwrap_or_default()),
    };
    let url = workload.url.as_ref().map(|url| format!(". Its URL is {url}")).unwrap_or_default();
    format!("{}/{} submitted. {news}{url}", workload.project, workload.name)
}
