//! `allot workload describe`, optionally with the workload's entries from the history.

use allot_bus_schemas::{EntityType, History, HistoryEntry, WorkloadView, moment, question};
use clap::Args;
use serde::Serialize;

use super::target::Target;
use crate::{
    history::Brief,
    objects::{At, Object},
    output::{self, Cell, Output, Rows},
    session::Session,
    switch::Switch,
};

#[derive(Args)]
pub struct Describe {
    #[command(flatten)]
    pub workload: Target,
    #[command(flatten)]
    pub at: At,
    /// Also show the workload's events from the history. With CSV output, only the events are shown
    #[arg(long, switch())]
    events: Option<bool>,
    /// Show only this many of the latest events. This implies --events
    #[arg(long, value_name = "COUNT")]
    event_limit: Option<usize>,
}

#[derive(Serialize)]
struct WithEvents {
    #[serde(flatten)]
    workload: WorkloadView,
    events: Vec<HistoryEntry>,
}

impl Rows for WithEvents {
    const COLUMNS: &[&str] = HistoryEntry::COLUMNS;

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.events.iter().flat_map(Rows::rows).collect()
    }
}

impl Describe {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let workload = self.workload.fetch_at(session, self.at).await?;
        if !self.events.unwrap_or(self.event_limit.is_some()) {
            return output.one(&workload, || workload.describe());
        }
        let history = History {
            entity_type: EntityType::Workload.into(),
            entity_name: workload.name.clone(),
            project: workload.project.clone(),
            cluster: session.client().await?.cluster().to_owned(),
            since: Some(moment::Kind::Time(workload.submitted_at).into()),
            until: self.at.at,
            ..History::default()
        };
        let mut events = session.ask(question::Kind::History(history)).await?.history;
        // Ids only increase, so a lower id belongs to an earlier workload of the same name.
        events.retain(|entry| entry.entity_id.is_none_or(|id| id >= workload.id));
        if let Some(limit) = self.event_limit {
            events.drain(..events.len().saturating_sub(limit));
        }
        let answer = WithEvents { workload, events };
        output.one(&answer, || {
            let events: Vec<_> = answer.events.iter().map(Brief).collect();
            format!("{}\n\n{}", answer.workload.describe(), output::table(&events))
        })
    }
}
