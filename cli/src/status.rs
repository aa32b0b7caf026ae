//! `allot status`: the cluster's components, and the log's position, which is the number of its
//! newest commit.

use allot_bus_schemas::{
    Component, GetStatus, Recovery, Refusal, Status, Word, question, units::format_time,
};

use crate::{
    output::{self, Cell, Output, Rows},
    session::Session,
};

pub async fn get(session: &Session) -> Result<Status, Refusal> {
    Ok(session.ask(question::Kind::Status(GetStatus {})).await?.status.unwrap_or_default())
}

pub async fn run(session: &Session, output: Output) -> anyhow::Result<()> {
    let status = get(session).await?;
    output.one(&status, || to_text(&status))
}

fn to_text(status: &Status) -> String {
    let mut paragraphs = vec![output::facts([
        ("Position", status.position.into()),
        ("Log version", status.log_version.into()),
        ("URL", status.url.as_ref().into()),
        ("Last recovery", status.last_recovery.map(describe_recovery).into()),
    ])];
    if !status.components.is_empty() {
        paragraphs.push(output::table(std::slice::from_ref(status)));
    }
    for warning in &status.warnings {
        paragraphs.push(format!("Warning: {}", output::printable(warning)));
    }
    paragraphs.join("\n\n")
}

pub fn describe_recovery(Recovery { time, position, lost_position }: Recovery) -> String {
    let time = format_time(time);
    match lost_position {
        Some(lost) => {
            format!(
                "{time}, accepting the loss of commits after position {position}; a service had \
                 seen {lost}"
            )
        }
        None => format!("{time}, restored from a backup to position {position}"),
    }
}

impl Rows for Status {
    const COLUMNS: &[&str] = &["kind", "name", "cluster", "pid", "leader", "version", "logVersion"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let row = |component: &Component| {
            vec![
                component.kind().word().into(),
                (&component.name).into(),
                component.cluster.as_ref().into(),
                component.pid.into(),
                Cell::yes_or_empty(component.leader),
                component.version.as_ref().into(),
                component.log_version.into(),
            ]
        };
        self.components.iter().map(row).collect()
    }
}
