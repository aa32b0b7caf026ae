//! Sends a submission, and then waits for the workload, follows it or attaches to it if asked.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use allot_bus_schemas::{
    ActionResult, DryRun, ErrorCode, ReadOutput, Refusal, SubmitWorkload, Word, WorkloadView,
    action, question,
};
use anyhow::Context;
use clap::Args;

use super::{
    enter,
    output_reader::OutputReader,
    show,
    target::Target,
    waiting::{RunningTimeout, SubmitTimeout},
};
use crate::{
    output::{self, Output, printable},
    session::Session,
};

#[derive(Args)]
pub struct Sending {
    /// Print the workload's output until it finishes, and exit with its exit status
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Like --wait, and also forward your input if the workload has --stdin or --tty
    #[arg(long, conflicts_with = "dry_run")]
    attach: bool,
    /// Show where the workload would run and what it would evict, without submitting it
    #[arg(long, conflicts_with = "pod_running_timeout")]
    pub dry_run: bool,
    #[command(flatten)]
    submit_timeout: SubmitTimeout,
    #[command(flatten)]
    running_timeout: RunningTimeout,
    /// The size of the upload, printed only after the submission is accepted. If it is refused,
    /// scripts expect the refusal to be the only thing on standard error.
    #[arg(skip)]
    pub upload_summary: Option<String>,
}

impl Sending {
    /// `add_location` adds the file and line to a refusal, if the submission came from a file.
    pub async fn send(
        self,
        session: &Session,
        output: Output,
        submit: SubmitWorkload,
        add_location: impl Fn(Refusal) -> Refusal,
    ) -> anyhow::Result<ExitCode> {
        let workload = Target { name: submit.name.clone(), project: submit.project.clone() };
        let forwards_input = self.attach && first_pod_takes_input(&submit);
        let action = action::Kind::SubmitWorkload(Box::new(submit));
        if self.dry_run {
            let dry_run = DryRun { actions: vec![action.into()], clusters: Vec::new() };
            let answer =
                session.ask(question::Kind::DryRun(dry_run)).await.map_err(add_location)?;
            output.preview(&answer.previews)?;
            self.print_upload_summary();
            return Ok(ExitCode::SUCCESS);
        }

        let results = self.submit_timeout.send(session, action).await.map_err(add_location)?;
        self.print_upload_summary();
        for note in results.iter().flat_map(|result| &result.notes) {
            output::note(&format!("warning: {note}"));
        }
        match self.running_timeout.wait(session, &workload).await {
            // The workload may have been deleted automatically as soon as it finished. Following it
            // below finds its result in the history.
            Err(refusal) if self.wait && refusal.code() == ErrorCode::NotFound => {}
            outcome => outcome.context("it was submitted")?,
        }
        if forwards_input && let Some(status) = enter::attach_from_start(session, &workload).await?
        {
            return Ok(status);
        }
        if self.wait || self.attach {
            let id = results.first().map_or(0, |result| result.id);
            return follow_to_end(session, workload, id, output).await;
        }
        let is_reply_current = !self.running_timeout.is_given() && !session.is_repeating();
        if output.is_table()
            && is_reply_current
            && let Some(message) =
                results.first().and_then(|result| placed_message(&workload, result))
        {
            output::say(&printable(&message))?;
            return Ok(ExitCode::SUCCESS);
        }
        match workload.fetch(session).await {
            Ok(view) => output.one(&view, || printable(&submission_message(&view)))?,
            // The submission has succeeded, so a failure to read it back must not fail the command.
            Err(_) => output.result(&results)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn print_upload_summary(&self) {
        if let Some(summary) = &self.upload_summary {
            output::note(&format!("allot: {summary}"));
        }
    }
}

fn first_pod_takes_input(submit: &SubmitWorkload) -> bool {
    let spec = submit.master_spec.as_ref().or(submit.leader_spec.as_ref()).or(submit.spec.as_ref());
    spec.is_some_and(|spec| spec.stdin() || spec.tty())
}

/// Prints the workload's output until it finishes, and returns its exit status.
async fn follow_to_end(
    session: &Session,
    Target { name, project }: Target,
    workload_id: u64,
    output: Output,
) -> anyhow::Result<ExitCode> {
    // In JSON, YAML and CSV, standard output is reserved for the workload's final state.
    let mut sink = if output.is_table() {
        IgnoreBrokenPipe(Box::new(io::stdout()))
    } else {
        IgnoreBrokenPipe(Box::new(io::stderr()))
    };
    let request =
        ReadOutput { project, name, workload_id, attempt: Some(1), ..ReadOutput::default() };
    let finished = OutputReader::new(session, request, &mut sink, output)
        .follow()
        .await
        .context("it was submitted, but could not be followed to its end")?;
    if output.is_table() {
        explain_ending(&finished);
    } else {
        output.one(&finished, String::new)?;
    }
    let status = finished.exit_code.and_then(|code| u8::try_from(code).ok());
    Ok(status.map_or(ExitCode::FAILURE, ExitCode::from))
}

/// Prints why the workload ended, or else that only its first pod's output was shown. An ordinary
/// failure of the only pod needs no explanation.
fn explain_ending(workload: &WorkloadView) {
    let has_several_pods = workload.pods.len() > 1;
    if let Some(reason) = &workload.reason
        && (reason.code != "failed" || has_several_pods)
    {
        output::note(&format!("allot: {}: {}; {}", reason.code, reason.message, reason.remedy));
    } else if has_several_pods {
        output::note(
            "allot: that was the output of pod 0; `allot workload logs NAME --pod N` shows \
             another's",
        );
    }
}

/// Discards output once the reader has closed the pipe, so that the command can still wait for the
/// workload and exit with its status.
struct IgnoreBrokenPipe(Box<dyn Write>);

impl Write for IgnoreBrokenPipe {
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

/// Describes a workload that was placed at once. Returns `None` if the command's result is not
/// enough for the message, because the workload was not placed or has a URL to look up.
fn placed_message(workload: &Target, result: &ActionResult) -> Option<String> {
    let placed = result.placed.as_ref()?;
    if result.spec.as_ref()?.served_ports().next().is_some() {
        return None;
    }
    let node = show::mark_if_simulated(placed.node.clone(), placed.simulated);
    Some(format!("{}/{} submitted. Initializing on {node}", workload.project, workload.name))
}

fn submission_message(workload: &WorkloadView) -> String {
    let phase = workload.phase().word();
    let state = match &workload.reason {
        Some(reason) => format!("{phase} ({}): {}", reason.code, reason.message),
        None => format!("{phase} on {}", show::nodes(workload).unwrap_or_default()),
    };
    let mut message = format!("{}/{} submitted. {state}", workload.project, workload.name);
    if let Some(url) = &workload.url {
        message += &format!(". Its URL is {url}");
    }
    message
}
