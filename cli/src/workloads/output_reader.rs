//! Copies a pod's output from the node that stores it.
//!
//! Each time a workload starts, it begins a new attempt with its own output. The reader's position
//! is an attempt and a byte offset in it, and every request carries that position, so a request can
//! be retried without losing or repeating output. When a node no longer has some output, the reader
//! reports a [`Gap`] and continues after it.

use std::{io::Write, time::Duration};

use allot_bus_schemas::{
    ErrorCode, History, Limit, Phase, ReadOutput, Refusal, Word, WorkloadView, change,
    question::Kind,
};
use serde::Serialize;

use super::target::Target;
use crate::{
    output::{self, Output},
    session::{OnOutage, Session},
};

// The delay between polls doubles while no attempt has output. It starts small, so that a short job
// is reported promptly.
const MIN_POLL_DELAY: Duration = Duration::from_millis(5);
const MAX_POLL_DELAY: Duration = Duration::from_millis(500);

/// A program that prints all the time would otherwise cost a request for every line. So once this
/// many reads in a row have each returned only a little, the reader pauses between reads.
const SMALL_READS_BEFORE_PAUSING: u32 = 8;
const SMALL_READ_BYTES: usize = 16 * 1024;
const PAUSE_BETWEEN_READS: Duration = Duration::from_millis(200);

/// A place where output is missing.
#[derive(Serialize)]
pub struct Gap {
    attempt: u32,
    /// Where the gap begins, in bytes from the start of the attempt's output.
    offset: u64,
    /// The gap's length. It is unknown if all the rest of the attempt's output is missing.
    bytes: Option<u64>,
    message: String,
}

pub struct OutputReader<'a> {
    session: &'a Session,
    /// The next request to send, which holds the reader's position.
    request: ReadOutput,
    sink: &'a mut dyn Write,
    /// Whether to report waits and new attempts on standard error. Gaps are always reported.
    reports_progress: bool,
    gaps: Vec<Gap>,
}

impl<'a> OutputReader<'a> {
    pub fn new(
        session: &'a Session,
        request: ReadOutput,
        sink: &'a mut dyn Write,
        output: Output,
    ) -> Self {
        Self { session, request, sink, reports_progress: output.is_table(), gaps: Vec::new() }
    }

    pub fn into_gaps(self) -> Vec<Gap> {
        self.gaps
    }

    fn target(&self) -> Target {
        Target { name: self.request.name.clone(), project: self.request.project.clone() }
    }

    /// Returns false if the workload was deleted, even if another one has taken its name.
    pub async fn workload_exists(&self) -> Result<bool, Refusal> {
        let wanted_id = self.request.workload_id;
        match self.target().fetch(self.session).await {
            Ok(view) => Ok(wanted_id == 0 || wanted_id == view.id),
            Err(refusal) if refusal.code() == ErrorCode::NotFound => Ok(false),
            Err(refusal) => Err(refusal),
        }
    }

    /// Copies the output of every attempt until the workload finishes, and returns its final state.
    pub async fn follow(&mut self) -> anyhow::Result<WorkloadView> {
        let mut poll_delay = MIN_POLL_DELAY;
        let mut last_reason_code = None;
        self.request.wait = true;
        loop {
            // The state is fetched before the output. So if the state says that the workload has
            // finished, the output that is read next is complete.
            let view = match self.fetch_workload().await {
                Ok(view) => view,
                // The workload was deleted. The user still wants what it wrote until then.
                Err(refusal) if refusal.code() == ErrorCode::NotFound => {
                    self.copy_remaining_attempts().await?;
                    return Err(refusal.into());
                }
                Err(refusal) => return Err(refusal.into()),
            };
            match (view.phase(), &view.reason) {
                (Phase::Pending | Phase::Initializing | Phase::Stopped, Some(reason)) => {
                    if last_reason_code.as_ref() != Some(&reason.code) {
                        self.report_progress(&format!(
                            "waiting ({}): {}",
                            reason.code, reason.message
                        ));
                    }
                    last_reason_code = Some(reason.code.clone());
                }
                _ => last_reason_code = None,
            }

            if self.copy_remaining_attempts().await? > 0 {
                poll_delay = MIN_POLL_DELAY;
            }
            // A workload that a time or idle limit has stopped will not restart by itself.
            let reached_limit =
                view.reason.as_ref().is_some_and(|reason| Limit::from_word(&reason.code).is_ok());
            if view.phase().is_finished() || reached_limit {
                return Ok(view);
            }
            if poll_delay > MIN_POLL_DELAY {
                tokio::time::sleep(poll_delay).await;
            }
            poll_delay = (poll_delay * 2).min(MAX_POLL_DELAY);
        }
    }

    /// Copies what a deleted workload left behind. It fails if there never was such a workload.
    pub async fn copy_deleted_workload(&mut self) -> anyhow::Result<()> {
        self.request.wait = true;
        self.copy_attempt().await?;
        self.go_to_next_attempt();
        self.copy_remaining_attempts().await?;
        Ok(())
    }

    /// Copies the current attempt and all later ones, and returns how many there were.
    async fn copy_remaining_attempts(&mut self) -> anyhow::Result<usize> {
        let mut count = 0;
        loop {
            if let Err(error) = self.copy_attempt().await {
                let no_such_attempt =
                    error.downcast_ref().map(Refusal::code) == Some(ErrorCode::NotFound);
                return if no_such_attempt { Ok(count) } else { Err(error) };
            }
            self.go_to_next_attempt();
            count += 1;
        }
    }

    fn go_to_next_attempt(&mut self) {
        self.request.attempt = self.request.attempt.map(|attempt| attempt + 1);
        self.request.offset = 0;
    }

    /// Fetches the workload's state. The first answer fixes the id, so that a later workload of the
    /// same name is not mistaken for this one.
    async fn fetch_workload(&mut self) -> Result<WorkloadView, Refusal> {
        let target = self.target();
        let id = self.request.workload_id;
        let has_id = id != 0;
        let fetched =
            OnOutage::retry_if(has_id).run(async || target.fetch(self.session).await).await;
        let was_deleted = match &fetched {
            Ok(view) => view.id != id,
            Err(refusal) => refusal.code() == ErrorCode::NotFound,
        };
        if has_id && was_deleted {
            return self.final_state_from_history().await.ok_or_else(|| {
                Refusal::not_found(format!(
                    "workload {} was deleted; `allot history` says by whom",
                    target.name
                ))
            });
        }
        let view = fetched?;
        self.request.workload_id = view.id;
        Ok(view)
    }

    /// Finds out how a deleted workload ended. Automatic deletion can remove a workload as soon as
    /// it finishes, before the reader has seen its final state.
    async fn final_state_from_history(&self) -> Option<WorkloadView> {
        let Target { name, project } = self.target();
        let id = self.request.workload_id;
        let history = History {
            entity_name: name.clone(),
            project: project.clone(),
            with_events: true,
            ..History::default()
        };
        let entries = self.session.ask(Kind::History(history)).await.ok()?.history;
        for change in entries.into_iter().filter_map(|entry| entry.event?.change?.kind) {
            let exit_code = match change {
                change::Kind::WorkloadCompleted(completed) if completed.id == id => Some(0),
                change::Kind::WorkloadFailed(failed) if failed.workload_id == id => {
                    failed.end.and_then(|end| end.exit_code)
                }
                _ => continue,
            };
            let phase = if exit_code == Some(0) { Phase::Completed } else { Phase::Failed }.into();
            return Some(WorkloadView {
                id,
                name,
                project,
                phase,
                exit_code,
                ..WorkloadView::default()
            });
        }
        None
    }

    /// Copies what the current attempt has written so far. When following, it continues until the
    /// attempt ends.
    pub async fn copy_attempt(&mut self) -> anyhow::Result<()> {
        let mut small_reads = 0_u32;
        loop {
            let read = async || self.session.ask(Kind::ReadOutput(self.request.clone())).await;
            let answer = OnOutage::retry_if(self.request.wait).run(read).await?;
            let chunk = answer.output.unwrap_or_default();
            let attempt = chunk.run.unwrap_or_default().attempt;

            let expected_offset = if self.request.tail.is_some() {
                // Output that `--tail` leaves out is not a gap.
                chunk.offset.saturating_sub(chunk.skipped_bytes)
            } else if self.request.attempt == Some(attempt) {
                self.request.offset
            } else {
                0
            };
            if attempt > 1 && expected_offset == 0 && !chunk.data.is_empty() {
                self.report_progress(&format!("attempt {attempt}"));
            }
            if chunk.offset > expected_offset {
                let bytes = chunk.offset - expected_offset;
                let message = format!("{bytes} earlier bytes are no longer kept");
                self.report_gap(Gap {
                    attempt,
                    offset: expected_offset,
                    bytes: Some(bytes),
                    message,
                });
            }
            self.sink.write_all(&chunk.data)?;
            self.sink.flush()?;

            self.request.tail = None;
            self.request.attempt = Some(attempt);
            self.request.offset = chunk.offset + chunk.data.len() as u64;
            if !chunk.missing.is_empty() {
                let message = format!("output of attempt {attempt} is missing: {}", chunk.missing);
                self.report_gap(Gap { attempt, offset: self.request.offset, bytes: None, message });
            }
            if chunk.complete || (chunk.data.is_empty() && !self.request.wait) {
                return Ok(());
            }

            let is_small = (1..SMALL_READ_BYTES).contains(&chunk.data.len());
            small_reads = if is_small { small_reads.saturating_add(1) } else { 0 };
            if small_reads >= SMALL_READS_BEFORE_PAUSING {
                tokio::time::sleep(PAUSE_BETWEEN_READS).await;
            }
        }
    }

    fn report_gap(&mut self, gap: Gap) {
        output::note(&format!("allot: {}", gap.message));
        self.gaps.push(gap);
    }

    fn report_progress(&self, message: &str) {
        if self.reports_progress {
            output::note(&format!("allot: {message}"));
        }
    }
}
