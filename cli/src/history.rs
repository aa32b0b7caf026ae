//! `allot history`, `allot diff` and `allot replay`.

use std::{fs::OpenOptions, os::unix::fs::OpenOptionsExt, path::PathBuf, process::ExitCode};

use allot_bus_schemas::{
    self as schemas, AuditAction, AuditResult, Difference, DifferenceKind, EntityType,
    FieldDifference, HistoryEntry, LogHead, Moment, ReplayResult, Word, question::Kind,
};
use anyhow::Context;
use clap::Args;

use crate::{
    arguments::word,
    moments,
    output::{self, Cell, Format, Output, Rows},
    session::{Session, ride_out},
};

#[derive(Args)]
#[command(
    after_help = "Examples:\n  allot history --entity-type workload --entity-name a1\n  allot history --since 2h --result failed -o csv"
)]
pub struct History {
    /// Such as workload, project, node, user, service-account, role or access-rule
    #[arg(long, value_name = "TYPE", value_parser = word::<EntityType>)]
    entity_type: Option<EntityType>,
    #[arg(long, value_name = "NAME")]
    entity_name: Option<String>,
    /// Only what is about this project and its workloads
    #[arg(short, long)]
    project: Option<String>,
    /// Only what this user, service account, node or service caused
    #[arg(long)]
    subject: Option<String>,
    /// create, update, delete, read, connect, login, logout, password-reset, password-set or export
    #[arg(long, value_parser = word::<AuditAction>)]
    action: Option<AuditAction>,
    /// succeeded, or failed for refusals and failed sign-ins
    #[arg(long, value_parser = word::<AuditResult>)]
    result: Option<AuditResult>,
    /// From this position or time: 1200, 2026-03-01T12:00:00Z, 2026-03-01, or 2h for two hours ago
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    since: Option<Moment>,
    /// Up to and including this position or time
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse, conflicts_with = "follow")]
    until: Option<Moment>,
    /// Stop after this many entries [default: all that match]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Only entries after the one with this id, to go on from an earlier --limit
    #[arg(long, value_name = "ID", default_value_t = 0, hide_default_value = true)]
    after: u64,
    /// Keep printing entries as they happen. JSON is then one object a line
    #[arg(short, long)]
    follow: bool,
    /// Start with the latest
    #[arg(long, conflicts_with = "follow")]
    newest_first: bool,
    /// Put each entry's whole event into JSON and YAML
    #[arg(long)]
    events: bool,
    /// Write the entries to a new .csv or .json file
    #[arg(long, value_name = "FILE", conflicts_with = "follow")]
    export: Option<PathBuf>,
}

impl History {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let output = match self
            .export
            .as_ref()
            .map(|path| path.extension().unwrap_or_default().to_ascii_lowercase())
        {
            Some(extension) if extension == "csv" => Output::new(Format::Csv),
            Some(extension) if extension == "json" => Output::new(Format::Json),
            Some(_) => anyhow::bail!(
                "--export takes its format from the file's name; end that with .csv or .json"
            ),
            None => output,
        };
        anyhow::ensure!(
            !self.events || matches!(output.format, Format::Json | Format::Yaml),
            "--events needs -o json or -o yaml"
        );
        // The table shows a workload as PROJECT/NAME.
        let (mut project, mut entity_name) =
            (self.project.unwrap_or_default(), self.entity_name.unwrap_or_default());
        let may_be_workload =
            project.is_empty() && self.entity_type.is_none_or(|kind| kind == EntityType::Workload);
        if let Some((before, after)) =
            entity_name.split_once('/').filter(|parts| may_be_workload && !parts.0.is_empty())
        {
            (project, entity_name) = (before.to_owned(), after.to_owned());
        }
        let question = Kind::History(schemas::History {
            entity_type: self.entity_type.unwrap_or_default().into(),
            entity_name,
            project,
            subject: self.subject.unwrap_or_default().to_lowercase(),
            result: self.result.unwrap_or_default().into(),
            since: self.since,
            until: self.until,
            after: self.after,
            limit: self.limit.filter(|limit| *limit < 1_000).unwrap_or(0),
            follow: self.follow,
            with_events: self.events,
            newest_first: self.newest_first,
            action: self.action.unwrap_or_default().into(),
            cluster: session.stated_cluster().unwrap_or_default(),
            complete: false,
        });
        let mut pages = session.client().await?.pages(question);
        let (mut stream, as_lines) =
            (output.stream(), self.follow && output.format == Format::Json);
        if let Some(path) = &self.export {
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
            stream.file =
                Some(file.with_context(|| {
                    format!("cannot create {}; choose a new file", path.display())
                })?);
        }
        let mut left = self.limit.map_or(usize::MAX, |limit| limit as usize);
        while left > 0
            && let Some(mut page) = ride_out(self.follow, async || pages.next().await).await?
        {
            let more = page.history.len() > left || !page.next_page.is_empty();
            page.history.truncate(left);
            left -= page.history.len();
            match output.format {
                _ if as_lines => page.history.iter().try_for_each(|entry| {
                    anyhow::Ok(output::say(&serde_json::to_string(entry)?)?)
                })?,
                Format::Table => {
                    stream.print(&page.history.iter().map(Brief).collect::<Vec<_>>())?
                }
                _ => stream.print(&page.history)?,
            }
            if let Some(last) =
                page.history.last().filter(|_| left == 0 && more && output.is_table())
            {
                output::note(&format!("for the next entries, add --after {}", last.id));
            }
        }
        if as_lines { Ok(()) } else { stream.finish() }
    }
}

impl Rows for HistoryEntry {
    const COLUMNS: &[&str] = &[
        "id",
        "position",
        "time",
        "type",
        "subject",
        "subjectType",
        "entityType",
        "entityName",
        "project",
        "result",
        "commandId",
        "message",
        "action",
        "entityId",
        "cluster",
        "sourceIp",
        "httpMethod",
        "url",
        "changes",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.id.into(),
            self.position.into(),
            Cell::Time(self.time),
            (&self.r#type).into(),
            (&self.subject).into(),
            self.subject_type().word().into(),
            self.entity_type().word().into(),
            (&self.entity_name).into(),
            self.project.as_ref().into(),
            self.result().word().into(),
            self.command_id.as_ref().into(),
            (&self.message).into(),
            self.action().word().into(),
            self.entity_id.into(),
            self.cluster.as_ref().into(),
            self.source_ip.as_ref().into(),
            self.http_method.as_ref().into(),
            self.url.as_ref().into(),
            changes(&self.changes, DifferenceKind::Changed).into(),
        ]]
    }
}

/// An entry, cut down to fit a terminal.
#[derive(serde::Serialize)]
pub struct Brief<'a>(pub &'a HistoryEntry);

impl Rows for Brief<'_> {
    const COLUMNS: &'static [&'static str] =
        &["position", "time", "subject", "type", "entity", "message"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let entry = self.0;
        let entity = match entry.entity_type() {
            EntityType::Login => entry.entity_name.chars().take(8).collect(),
            kind => full_name(kind, &entry.project, &entry.entity_name),
        };
        let (time, kind) = (Cell::Time(entry.time), (&entry.r#type).into());
        let message = match (entry.action(), &entry.source_ip) {
            (AuditAction::Login, Some(address)) => format!("{} (from {address})", entry.message),
            _ if entry.r#type.ends_with("-updated") && !entry.changes.is_empty() => {
                changes(&entry.changes, DifferenceKind::Changed)
            }
            _ => entry.message.clone(),
        };
        vec![vec![
            entry.position.into(),
            time,
            (&entry.subject).into(),
            kind,
            entity.into(),
            message.into(),
        ]]
    }
}

fn changes(fields: &[FieldDifference], kind: DifferenceKind) -> String {
    let show = |field: &FieldDifference| {
        let [before, after] =
            [&field.before, &field.after].map(|value| value.as_deref().unwrap_or("none"));
        match kind {
            DifferenceKind::Added => format!("{} {after}", field.field),
            DifferenceKind::Removed => format!("{} {before}", field.field),
            _ => format!("{} {before} -> {after}", field.field),
        }
    };
    fields.iter().map(show).collect::<Vec<_>>().join("; ")
}

fn full_name(kind: EntityType, project: &Option<String>, name: &str) -> String {
    project
        .as_ref()
        .filter(|_| kind == EntityType::Workload)
        .map_or_else(|| name.to_owned(), |project| format!("{project}/{name}"))
}

#[derive(Args)]
#[command(after_help = "Examples:\n  allot diff 120 180\n  allot diff 2h")]
pub struct Diff {
    /// A position or a time: 1200, 2026-03-01T12:00:00Z, 2026-03-01, or 2h for two hours ago
    #[arg(value_parser = moments::parse)]
    from: Moment,
    /// Likewise [default: now]
    #[arg(value_parser = moments::parse)]
    to: Option<Moment>,
}

impl Diff {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        output.list(
            &session
                .ask(Kind::Diff(schemas::Diff { from: Some(self.from), to: self.to }))
                .await?
                .differences,
        )
    }
}

impl Rows for Difference {
    const COLUMNS: &[&str] = &["change", "entityType", "entity", "fields"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.change().word().into(),
            self.entity_type().word().into(),
            full_name(self.entity_type(), &self.project, &self.entity_name).into(),
            changes(&self.fields, self.change()).into(),
        ]]
    }
}

#[derive(Args)]
pub struct Replay {
    /// Stop at this position or time [default: the log's end]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    to: Option<Moment>,
    /// Fail unless the log has this commit, as an earlier replay or backup printed it
    #[arg(long, value_name = moments::HEAD_NAME, value_parser = moments::parse_head)]
    head: Option<LogHead>,
}

impl Replay {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        let result = session
            .ask(Kind::Replay(schemas::Replay { to: self.to, head: self.head }))
            .await?
            .replay
            .unwrap_or_default();
        let labels = ["Position", "State digest", "Matches live", "Commit hash"];
        let recovery =
            ("Last recovery", result.last_recovery.map(crate::status::describe_recovery).into());
        let facts = labels.into_iter().zip(result.rows().into_iter().flatten()).chain([recovery]);
        output.one(&result, || output::facts(facts))?;
        for warning in &result.warnings {
            output::note(warning);
        }
        if !result.matches_live && output.is_table() {
            output::note(
                "the log is sound but the projection differs; stop the projections service, and delete its folder",
            );
        }
        Ok(if result.matches_live { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Rows for ReplayResult {
    const COLUMNS: &[&str] = &["position", "digest", "matchesLive", "commitHash"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.position.into(),
            (&self.digest).into(),
            Cell::yes_or_no(self.matches_live),
            (&self.commit_hash).into(),
        ]]
    }
}
