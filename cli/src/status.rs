//! `allot status`.

use allot_bus_schemas::{GetStatus, Refusal, Status, Word, question};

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
        ]);
        if status.components.is_empty() {
            facts
        } else {
            format!("{facts}\n\n{}", output::table(std::slice::from_ref(&status)))
        }
    })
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
