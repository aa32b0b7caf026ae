//! `allot status`.

use allot_bus_schemas::{GetStatus, Recovery, Refusal, Status, Word, question, units::format_time};

use crate::{
    output::{self, Cell, Output, Rows},
    session::Session,
};

pub async fn get(session: &Session) -> Result<Status, Refusal> {
    Ok(session.ask(question::Kind::Status(GetStatus {})).await?.status.unwrap_or_default())
}

pub async fn run(session: &Session, output: Output) -> anyhow::Result<()> {
    let status = get(session).await?;
    output.one(&status, || {
        let facts = output::facts([
            ("Position", status.position.into()),
            ("Log version", status.log_version.into()),
            ("URL", status.url.as_ref().into()),
            ("Last recovery", status.last_recovery.map(describe_recovery).into()),
        ]);
        let mut parts = vec![facts];
        if !status.components.is_empty() {
            parts.push(output::table(std::slice::from_ref(&status)));
        }
        parts.extend(
            status
                .warnings
                .iter()
                .map(|warning| format!("Warning: {}", output::printable(warning))),
        );
        parts.join("\n\n")
    })
}

pub fn describe_recovery(Recovery { time, position, lost_position }: Recovery) -> String {
    let time = format_time(time);
    match lost_position {
        Some(lost) => {
            format!(
                "{time}, accepting the loss of commits after position {position}; a service had seen {lost}"
            )
        }
        None => format!("{time}, restored from a backup to position {position}"),
    }
}

impl Rows for Status {
    const COLUMNS: &[&str] = &["kind", "name", "cluster", "pid", "leader", "version", "logVersion"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let parts = self.components.iter();
        parts
            .map(|c| {
                vec![
                    c.kind().word().into(),
                    (&c.name).into(),
                    c.cluster.as_ref().into(),
                    c.pid.into(),
                    c.leader.then_some("yes").into(),
                    c.version.as_ref().into(),
                    c.log_version.into(),
                ]
            })
            .collect()
    }
}
