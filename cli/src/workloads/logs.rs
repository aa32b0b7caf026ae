//! A workload's output, which stays on its node and is fetched from there.

use std::{
    io::{self, Write},
    time::Duration,
};

use allot_bus_schemas::{ErrorCode, Phase, ReadOutput, Refusal, WorkloadView, question::Kind};
use clap::Args;
use serde::Serialize;

use super::Target;
use crate::{
    objects::At,
    output::{self, Cell, Output, Rows},
    session::Session,
};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Logs {
    #[command(flatten)]
    workload: Target,
    /// Keep printing, through every attempt, until it has finished
    #[arg(short, long)]
    follow: bool,
    /// Which pod's, by its name or its number
    #[arg(long, default_value = "0", value_parser = pod_number)]
    pod: u32,
}

fn pod_number(text: &str) -> Result<u32, &'static str> {
    text.rsplit('-')
        .next()
        .and_then(|number| number.parse().ok())
        .ok_or("give a pod's name or number, such as train-0 or 0")
}

#[derive(Serialize)]
struct Text {
    output: String,
}

impl Rows for Text {
    const COLUMNS: &[&str] = &["output"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.output.lines().map(|line| vec![line.into()]).collect()
    }
}

impl Logs {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let (mut collected, mut stdout) = (Vec::new(), io::stdout());
        let sink: &mut dyn Write = if output.is_table() { &mut stdout } else { &mut collected };
        let mut reader = Reader::new(session, &self.workload, self.pod, sink, output.is_table());
        if self.follow {
            reader.follow().await?;
        } else {
            reader.drain(false).await?;
        }
        if output.is_table() {
            Ok(())
        } else {
            output.one(&Text { output: String::from_utf8_lossy(&collected).into() }, String::new)
        }
    }
}

pub struct Reader<'a> {
    session: &'a Session,
    workload: &'a Target,
    pod: u32,
    sink: &'a mut dyn Write,
    /// Whether to tell of waits, new attempts and dropped output on standard error.
    chatty: bool,
    attempt: Option<u32>,
    offset: u64,
}

impl<'a> Reader<'a> {
    pub fn new(session: &'a Session, workload: &'a Target, pod: u32, sink: &'a mut dyn Write, chatty: bool) -> Self {
        Self { session, workload, pod, sink, chatty, attempt: None, offset: 0 }
    }

    /// Copies the output of attempt after attempt, and returns the workload as it finished.
    pub async fn follow(&mut self) -> anyhow::Result<WorkloadView> {
        let (mut pause, mut last_code) = (FIRST_PAUSE, None);
        loop {
            // Before the output, so that all of it has been read if this says that the workload has finished.
            let view = self.workload.describe(self.session, At::default()).await?;
            let reason = view.reason.as_ref().filter(|_| matches!(view.phase(), Phase::Pending | Phase::Stopped));
            if let Some(reason) = reason.filter(|reason| last_code.as_ref() != Some(&reason.code)) {
                self.tell(&format!("waiting ({}): {}", reason.code, reason.message));
            }
            last_code = reason.map(|reason| reason.code.clone());

            let before = (self.attempt, self.offset);
            match self.drain(true).await {
                // It has yet to run, or to grow this pod.
                Err(error)
                    if error.downcast_ref().map(Refusal::code) == Some(ErrorCode::NotFound)
                        && !view.phase().is_finished() => {}
                outcome => outcome?,
            }
            if view.phase().is_finished() {
                return Ok(view);
            }
            pause = if before == (self.attempt, self.offset) { (pause * 2).min(LONGEST_PAUSE) } else { FIRST_PAUSE };
            tokio::time::sleep(pause).await;
        }
    }

    /// Copies the latest attempt's output: what there is so far, or with `wait` all of it.
    async fn drain(&mut self, wait: bool) -> anyhow::Result<()> {
        loop {
            let Target { name, project } = self.workload.clone();
            let read = ReadOutput { project, name, pod: self.pod, attempt: self.attempt, offset: self.offset, wait };
            let chunk = match self.session.ask(Kind::ReadOutput(read)).await {
                Err(refusal) if refusal.code() == ErrorCode::Conflict && self.attempt.is_some() => {
                    self.tell("a new attempt begins");
                    (self.attempt, self.offset) = (None, 0);
                    continue;
                }
                answer => answer?.output.unwrap_or_default(),
            };
            if chunk.offset > self.offset {
                self.tell(&format!("{} earlier bytes are no longer kept", chunk.offset - self.offset));
            }
            self.sink.write_all(&chunk.data).and_then(|()| self.sink.flush())?;
            self.attempt = chunk.run.map(|run| run.attempt);
            self.offset = chunk.offset + chunk.data.len() as u64;
            if chunk.complete || (chunk.data.is_empty() && !wait) {
                return Ok(());
            }
        }
    }

    fn tell(&self, news: &str) {
        if self.chatty {
            output::note(&format!("allot: {news}"));
        }
    }
}
