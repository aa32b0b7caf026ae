//! A workload's output, which stays on its node and is fetched from there.

use std::{
    io::{self, Write},
    time::Duration,
};

use allot_bus_schemas::{
    ErrorCode, History, Limit, Phase, ReadOutput, Refusal, Word, WorkloadView, change,
    question::Kind,
};
use anyhow::ensure;
use clap::Args;
use serde::Serialize;

use super::Target;
use crate::{
    objects::At,
    output::{self, Cell, Output, Rows},
    session::{Session, ride_out},
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    pub workload: Target,
    /// Keep printing, through every attempt, until it has finished
    #[arg(short, long)]
    follow: bool,
    /// Which pod's, by its name or its number. A sweep's run has the pod of its index [default: the first]
    #[arg(long, value_parser = pod_number)]
    pod: Option<u32>,
    /// An earlier attempt's, or the first after it that the pod had [default: the latest]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<u32>,
    /// The attempt before the latest
    #[arg(long, conflicts_with = "attempt")]
    previous: bool,
    /// Start this many lines before the end
    #[arg(short, long, value_name = "LINES")]
    tail: Option<u32>,
    /// An earlier workload of this name, by the id that `allot history` shows [default: the latest]
    #[arg(long)]
    id: Option<u64>,
    // Run:ai has these, so they are refused with a remedy rather than as unknown.
    #[arg(long, hide = true)]
    timestamps: bool,
    #[arg(long, hide = true, alias = "since-time")]
    since: Option<String>,
}

pub fn pod_number(text: &str) -> Result<u32, &'static str> {
    text.rsplit('-')
        .next()
        .and_then(|number| number.parse().ok())
        .ok_or("give a pod's name or number, such as train-0 or 0")
}

#[derive(Serialize)]
struct Text {
    output: String,
    gaps: Vec<Gap>,
}

/// A place where output is missing.
#[derive(Serialize)]
struct Gap {
    attempt: u32,
    /// Where it begins, counted from the first byte that the attempt wrote.
    offset: u64,
    /// Unknown if all the rest of the attempt's output is missing.
    bytes: Option<u64>,
    message: String,
}

impl Rows for Text {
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
        let (mut collected, mut stdout) = (Vec::new(), io::stdout());
        let sink: &mut dyn Write = if output.is_table() { &mut stdout } else { &mut collected };
        let Self { workload: Target { name, project }, pod, attempt, previous, tail, .. } = self;
        let workload_id = self.id.unwrap_or_default();
        let first = ReadOutput {
            project,
            name,
            pod,
            attempt,
            previous,
            tail,
            workload_id,
            ..ReadOutput::default()
        };
        let mut reader = Reader::new(session, first, sink, output);
        if !self.follow {
            reader.drain().await?;
        } else if reader.is_listed().await? {
            reader.follow().await?;
        } else {
            // It has gone, so there is nothing to wait for. The first read fails if there never was such a workload.
            reader.next.wait = true;
            reader.drain().await?;
            reader.next_attempt();
            reader.drain_attempts().await?;
        }
        let gaps = reader.gaps;
        if output.is_table() {
            Ok(())
        } else {
            output.one(
                &Text { output: String::from_utf8_lossy(&collected).into(), gaps },
                String::new,
            )
        }
    }
}

pub struct Reader<'a> {
    session: &'a Session,
    /// Where it has got to.
    next: ReadOutput,
    sink: &'a mut dyn Write,
    /// Whether to tell of waits and new attempts on standard error. Gaps are always told.
    is_chatty: bool,
    gaps: Vec<Gap>,
}

impl<'a> Reader<'a> {
    pub fn new(
        session: &'a Session,
        first: ReadOutput,
        sink: &'a mut dyn Write,
        output: Output,
    ) -> Self {
        Self { session, next: first, sink, is_chatty: output.is_table(), gaps: Vec::new() }
    }

    fn target(&self) -> Target {
        Target { name: self.next.name.clone(), project: self.next.project.clone() }
    }

    async fn is_listed(&self) -> Result<bool, Refusal> {
        match self.target().describe(self.session, At::default()).await {
            Ok(view) => Ok([0, view.id].contains(&self.next.workload_id)),
            Err(refusal) if refusal.code() == ErrorCode::NotFound => Ok(false),
            Err(refusal) => Err(refusal),
        }
    }

    /// Copies the output of attempt after attempt, and returns the workload as it finished.
    pub async fn follow(&mut self) -> anyhow::Result<WorkloadView> {
        let (mut pause, mut last_code) = (FIRST_PAUSE, None);
        self.next.wait = true;
        loop {
            // Before the output, so that all of it has been read if this says that the workload has finished.
            let view = match self.describe().await {
                Ok(view) => view,
                // It was deleted, and what it wrote until then is still wanted.
                Err(refusal) if refusal.code() == ErrorCode::NotFound => {
                    self.drain_attempts().await?;
                    return Err(refusal.into());
                }
                Err(refusal) => return Err(refusal.into()),
            };
            let reason = view.reason.as_ref().filter(|_| {
                matches!(view.phase(), Phase::Pending | Phase::Initializing | Phase::Stopped)
            });
            if let Some(reason) = reason.filter(|reason| last_code.as_ref() != Some(&reason.code)) {
                self.tell(&format!("waiting ({}): {}", reason.code, reason.message));
            }
            last_code = reason.map(|reason| reason.code.clone());

            if self.drain_attempts().await? > 0 {
                pause = FIRST_PAUSE;
            }
            // Nobody is going to resume it.
            let is_at_limit =
                view.reason.as_ref().is_some_and(|reason| Limit::from_word(&reason.code).is_ok());
            if view.phase().is_finished() || is_at_limit {
                return Ok(view);
            }
            if pause > FIRST_PAUSE {
                tokio::time::sleep(pause).await;
            }
            pause = (pause * 2).min(MAX_PAUSE);
        }
    }

    /// Copies every attempt that there is from here on, and returns how many there were.
    async fn drain_attempts(&mut self) -> anyhow::Result<usize> {
        let mut count = 0;
        loop {
            match self.drain().await {
                Ok(()) => self.next_attempt(),
                // There is no further attempt, or none yet.
                Err(error)
                    if error.downcast_ref().map(Refusal::code) == Some(ErrorCode::NotFound) =>
                {
                    return Ok(count);
                }
                Err(error) => return Err(error),
            }
            count += 1;
        }
    }

    fn next_attempt(&mut self) {
        self.next.attempt = self.next.attempt.map(|last| last + 1);
        self.next.offset = 0;
    }

    async fn describe(&mut self) -> Result<WorkloadView, Refusal> {
        let target = self.target();
        let known = self.next.workload_id != 0;
        let deleted = || {
            Refusal::not_found(format!(
                "workload {} was deleted; `allot history` says by whom",
                target.name
            ))
        };
        let view = match ride_out(known, async || {
            target.describe(self.session, At::default()).await
        })
        .await
        {
            Ok(view) if known && view.id != self.next.workload_id => {
                self.as_it_finished(&target).await.ok_or_else(deleted)?
            }
            Err(refusal) if known && refusal.code() == ErrorCode::NotFound => {
                self.as_it_finished(&target).await.ok_or_else(deleted)?
            }
            view => view?,
        };
        self.next.workload_id = view.id;
        Ok(view)
    }

    /// Of a workload that has been deleted, as one may be the moment that it finishes.
    async fn as_it_finished(&self, target: &Target) -> Option<WorkloadView> {
        let (entity_name, project, id) =
            (target.name.clone(), target.project.clone(), self.next.workload_id);
        let history = History { entity_name, project, with_events: true, ..History::default() };
        let entries = self.session.ask(Kind::History(history)).await.ok()?.history;
        let exit_code =
            entries.into_iter().find_map(|entry| match entry.event?.change?.kind? {
                change::Kind::WorkloadCompleted(own) if own.id == id => Some(Some(0)),
                change::Kind::WorkloadFailed(own) if own.workload_id == id => {
                    Some(own.end.and_then(|end| end.exit_code))
                }
                _ => None,
            })?;
        let phase = if exit_code == Some(0) { Phase::Completed } else { Phase::Failed }.into();
        let Target { name, project } = target.clone();
        Some(WorkloadView { id, name, project, phase, exit_code, ..WorkloadView::default() })
    }

    /// Copies one attempt's output: what there is so far, or when following all of it.
    async fn drain(&mut self) -> anyhow::Result<()> {
        loop {
            let ask = async || self.session.ask(Kind::ReadOutput(self.next.clone())).await;
            let chunk = ride_out(self.next.wait, ask).await?.output.unwrap_or_default();
            let attempt = chunk.run.unwrap_or_default().attempt;
            if self.next.attempt != Some(attempt) {
                self.next.offset = 0;
            }
            if self.next.tail.take().is_some() {
                self.next.offset = chunk.offset.saturating_sub(chunk.skipped_bytes);
            }
            if attempt > 1 && self.next.offset == 0 && !chunk.data.is_empty() {
                self.tell(&format!("attempt {attempt}"));
            }
            if chunk.offset > self.next.offset {
                let bytes = chunk.offset - self.next.offset;
                let message = format!("{bytes} earlier bytes are no longer kept");
                self.tell_of_gap(Gap {
                    attempt,
                    offset: self.next.offset,
                    bytes: Some(bytes),
                    message,
                });
            }
            self.sink.write_all(&chunk.data).and_then(|()| self.sink.flush())?;
            (self.next.attempt, self.next.offset) =
                (Some(attempt), chunk.offset + chunk.data.len() as u64);
            if !chunk.missing.is_empty() {
                let message = format!("output of attempt {attempt} is missing: {}", chunk.missing);
                self.tell_of_gap(Gap { attempt, offset: self.next.offset, bytes: None, message });
            }
            if chunk.complete || (chunk.data.is_empty() && !self.next.wait) {
                return Ok(());
            }
        }
    }

    fn tell_of_gap(&mut self, gap: Gap) {
        output::note(&format!("allot: {}", gap.message));
        self.gaps.push(gap);
    }

    fn tell(&self, news: &str) {
        if self.is_chatty {
            output::note(&format!("allot: {news}"));
        }
    }
}
