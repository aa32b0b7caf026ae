//! `allot simulate --from-history`: reruns the cluster's history with and without the user's
//! changes, and prints the two results side by side.

use std::{collections::BTreeMap, path::Path};

use allot_bus_schemas::{
    History, Moment, Refusal, question,
    units::{format_decimal, format_time},
};
use allot_documents::Problem;
use allot_simulator::{Changes, Figures, Recorder, Recording, Refused, Summary};
use serde::Serialize;

use super::{progress::play, report::format_seconds};
use crate::{
    input,
    output::{self, Cell, Output, Rows, printable},
    session::Session,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Comparison {
    since: String,
    until: String,
    /// The rerun without the changes. Comparing with this, and not with what really happened,
    /// cancels out the simulator's simplifications.
    before: Summary,
    after: Summary,
    /// The recorded steps that the changes made impossible.
    refused: Vec<Refused>,
}

pub async fn run(
    session: &Session,
    since: Option<Moment>,
    changes_path: Option<&Path>,
    output: Output,
) -> anyhow::Result<()> {
    let mut changes = Changes::default();
    let mut file_name = String::new();
    if let Some(path) = changes_path {
        let (source, name) = input::open(path)?;
        changes = Changes::read(source).map_err(|problem| problem.in_file(&name))?;
        file_name = name;
    }
    let recording = record(session, since).await?;
    let baseline = changes.baseline().apply_to(&recording)?;
    let changed = changes.apply_to(&recording)?;

    let lines: Vec<_> = changed.steps.iter().map(|step| step.line).collect();
    let after = play(changed, &file_name)?;
    for refused in &after.refused {
        // Only the steps from the user's file have line numbers. If one was refused, the rerun did
        // not test what the user asked for.
        if let Some(line) = lines[refused.step] {
            return Err(Problem::invalid(line, refused.message.clone()).in_file(&file_name).into());
        }
    }
    let comparison = Comparison {
        since: format_time(recording.start),
        until: format_time(recording.start + recording.length),
        before: Summary::of(&play(baseline, &file_name)?),
        after: Summary::of(&after),
        refused: after.refused,
    };
    output.one(&comparison, || comparison.to_text())
}

async fn record(session: &Session, since: Option<Moment>) -> Result<Recording, Refusal> {
    let client = session.client().await?;
    let mut recorder = Recorder::new(client.cluster(), since);
    let whole_history = History { with_events: true, complete: true, ..History::default() };
    let mut pages = client.pages(question::Kind::History(whole_history));
    while let Some(page) = pages.next().await? {
        for entry in &page.history {
            recorder.record(entry)?;
        }
    }
    recorder.finish()
}

impl Comparison {
    /// Returns the figures before and after, for each project that had workloads and then in total.
    fn pairs(&self) -> Vec<(Figures, &Figures)> {
        let before_by_name: BTreeMap<_, _> =
            self.before.projects.iter().map(|figures| (&figures.name, figures)).collect();
        let mut pairs = Vec::new();
        for after in &self.after.projects {
            let before = before_by_name.get(&after.name).copied().cloned().unwrap_or_default();
            if before.workloads > 0 || after.workloads > 0 {
                pairs.push((before, after));
            }
        }
        pairs.push((self.before.total.clone(), &self.after.total));
        pairs
    }

    fn to_text(&self) -> String {
        let columns =
            ["project", "workloads", "finished", "gpuHours", "meanWait", "maxWait", "preemptions"];
        let rows = self.pairs().into_iter().map(|(before, after)| comparison_row(&before, after));
        let mut text = format!(
            "Reran {} from {}, without -> with the changes. GPUs were {:.0}% -> {:.0}% in \
             use.\n\n{}",
            format_seconds(self.after.seconds),
            self.since,
            self.before.gpu_use * 100.0,
            self.after.gpu_use * 100.0,
            output::custom_table(&columns, rows),
        );
        if let Some(first) = self.refused.first() {
            text += &format!(
                "\n\n{} recorded steps could not be repeated. The first: {}",
                self.refused.len(),
                printable(&first.message)
            );
        }
        text
    }
}

/// Shows each figure as `before -> after`, or just once if it did not change.
fn comparison_row(before: &Figures, after: &Figures) -> Vec<Cell> {
    let compare = |format: fn(&Figures) -> String| {
        let old = format(before);
        let new = format(after);
        Cell::from(if old == new { old } else { format!("{old} -> {new}") })
    };
    vec![
        (&after.name).into(),
        compare(|figures| figures.workloads.to_string()),
        compare(|figures| figures.finished.to_string()),
        compare(|figures| format_decimal(figures.gpu_hours)),
        compare(|figures| format_seconds(figures.mean_wait_seconds)),
        compare(|figures| format_seconds(figures.max_wait_seconds)),
        compare(|figures| figures.preemptions.to_string()),
    ]
}

impl Rows for Comparison {
    const COLUMNS: &[&str] = &[
        "project",
        "run",
        "workloads",
        "finished",
        "gpuHours",
        "meanWaitSeconds",
        "maxWaitSeconds",
        "preemptions",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let mut rows = Vec::new();
        for (before, after) in self.pairs() {
            for (run, figures) in [("before", &before), ("after", after)] {
                rows.push(vec![
                    (&after.name).into(),
                    run.into(),
                    figures.workloads.into(),
                    figures.finished.into(),
                    figures.gpu_hours.into(),
                    figures.mean_wait_seconds.into(),
                    figures.max_wait_seconds.into(),
                    figures.preemptions.into(),
                ]);
            }
        }
        rows
    }
}
