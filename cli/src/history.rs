//! Commands that read the log: `allot history`, `allot diff` and `allot replay`.

use std::{
    fs::{File, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use allot_bus_schemas::{
    self as schemas, AuditAction, AuditResult, Difference, DifferenceKind, EntityType,
    FieldDifference, HistoryEntry, LogHead, Moment, ReplayResult, Word, question::Kind,
};
use anyhow::Context;
use clap::Args;

use crate::{
    moments,
    output::{self, Cell, Format, Output, Rows},
    parsers::word,
    session::{OnOutage, Session},
};

/// A `--limit` below this is sent as the page size. With a larger one, the server chooses the size.
const MAX_REQUESTED_PAGE_SIZE: u32 = 1_000;

#[derive(Args)]
#[command(after_help = "Examples:\n  allot history --entity-type workload --entity-name a1\n  \
        allot history --since 2h --result failed -o csv")]
pub struct History {
    /// Show only entries about this type of object, such as workload, project, node, user,
    /// service-account, role or access-rule
    #[arg(long, value_name = "TYPE", value_parser = word::<EntityType>)]
    entity_type: Option<EntityType>,
    /// Show only entries about the object with this name. A workload can be given as PROJECT/NAME
    #[arg(long, value_name = "NAME")]
    entity_name: Option<String>,
    /// Show only entries about this project and its workloads
    #[arg(short, long)]
    project: Option<String>,
    /// Show only what this user, service account, node or service caused
    #[arg(long)]
    subject: Option<String>,
    /// Show only this action: create, update, delete, read, connect, login, logout, password-reset,
    /// password-set or export
    #[arg(long, value_parser = word::<AuditAction>)]
    action: Option<AuditAction>,
    /// Show only entries with this result: succeeded, or failed for refused requests and failed
    /// sign-ins
    #[arg(long, value_parser = word::<AuditResult>)]
    result: Option<AuditResult>,
    /// Start at this log position or time, such as 1200, 2026-03-01T12:00:00Z, 2026-03-01, or 2h
    /// for two hours ago [default: the beginning]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    since: Option<Moment>,
    /// End at this log position or time, inclusive [default: now]
    #[arg(
        long,
        value_name = moments::VALUE_NAME,
        value_parser = moments::parse,
        conflicts_with = "follow"
    )]
    until: Option<Moment>,
    /// Stop after this many entries [default: all that match]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Start after the entry with this id, to continue from an earlier --limit
    #[arg(long, value_name = "ID", default_value_t = 0, hide_default_value = true)]
    after: u64,
    /// Keep printing new entries as they happen. JSON is then printed as one object per line
    #[arg(short, long)]
    follow: bool,
    /// Print the newest entries first
    #[arg(long, conflicts_with = "follow")]
    newest_first: bool,
    /// Include each entry's complete event. This needs JSON or YAML output
    #[arg(long)]
    events: bool,
    /// Write the entries to a new .csv or .json file
    #[arg(long, value_name = "FILE", conflicts_with = "follow")]
    export: Option<PathBuf>,
}

impl History {
    pub async fn run(self, session: &Session, mut output: Output) -> anyhow::Result<()> {
        if let Some(path) = &self.export {
            output = Output::new(export_format(path)?);
        }
        anyhow::ensure!(
            !self.events || matches!(output.format, Format::Json | Format::Yaml),
            "--events needs -o json or -o yaml"
        );
        let mut pages = session.client().await?.pages(Kind::History(self.query(session)));
        let mut stream = output.stream();
        if let Some(path) = &self.export {
            stream.file = Some(create_export_file(path)?);
        }
        // With `--follow`, a JSON list would never get its closing bracket.
        let is_json_lines = self.follow && output.format == Format::Json;
        let on_outage = OnOutage::retry_if(self.follow);
        let mut remaining = self.limit.map_or(usize::MAX, |limit| limit as usize);
        while remaining > 0
            && let Some(page) = on_outage.run(async || pages.next().await).await?
        {
            let mut entries = page.history;
            let has_more = entries.len() > remaining || !page.next_page.is_empty();
            entries.truncate(remaining);
            remaining -= entries.len();
            if is_json_lines {
                for entry in &entries {
                    output::say(&serde_json::to_string(entry)?)?;
                }
            } else if output.is_table() {
                stream.print(&entries.iter().map(Brief).collect::<Vec<_>>())?;
                if remaining == 0
                    && has_more
                    && let Some(last) = entries.last()
                {
                    output::note(&format!("for the next entries, add --after {}", last.id));
                }
            } else {
                stream.print(&entries)?;
            }
        }
        if is_json_lines { Ok(()) } else { stream.finish() }
    }

    fn query(&self, session: &Session) -> schemas::History {
        let mut project = self.project.as_deref().unwrap_or_default();
        let mut entity_name = self.entity_name.as_deref().unwrap_or_default();
        // The table shows a workload as PROJECT/NAME, so that form is accepted too.
        if project.is_empty()
            && self.entity_type.is_none_or(|kind| kind == EntityType::Workload)
            && let Some((project_part, name_part)) = entity_name.split_once('/')
            && !project_part.is_empty()
        {
            project = project_part;
            entity_name = name_part;
        }
        schemas::History {
            entity_type: self.entity_type.unwrap_or_default().into(),
            entity_name: entity_name.to_owned(),
            project: project.to_owned(),
            subject: self.subject.as_deref().unwrap_or_default().to_lowercase(),
            result: self.result.unwrap_or_default().into(),
            since: self.since,
            until: self.until,
            after: self.after,
            limit: self.limit.filter(|limit| *limit < MAX_REQUESTED_PAGE_SIZE).unwrap_or(0),
            follow: self.follow,
            with_events: self.events,
            newest_first: self.newest_first,
            action: self.action.unwrap_or_default().into(),
            cluster: session.specified_cluster().unwrap_or_default(),
            complete: false,
        }
    }
}

fn export_format(path: &Path) -> anyhow::Result<Format> {
    match path.extension() {
        Some(extension) if extension.eq_ignore_ascii_case("csv") => Ok(Format::Csv),
        Some(extension) if extension.eq_ignore_ascii_case("json") => Ok(Format::Json),
        _ => anyhow::bail!(
            "--export takes its format from the file's name; end that with .csv or .json"
        ),
    }
}

fn create_export_file(path: &Path) -> anyhow::Result<File> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot create {}; choose a new file", path.display()))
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
            describe_changes(&self.changes, DifferenceKind::Changed).into(),
        ]]
    }
}

/// A history entry with only the columns that fit in a terminal.
#[derive(serde::Serialize)]
pub struct Brief<'a>(pub &'a HistoryEntry);

impl Rows for Brief<'_> {
    const COLUMNS: &'static [&'static str] =
        &["position", "time", "subject", "type", "entity", "message"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let entry = self.0;
        let entity = match entry.entity_type() {
            // A login's name is a long public key.
            EntityType::Login => entry.entity_name.chars().take(8).collect(),
            kind => full_name(kind, &entry.project, &entry.entity_name),
        };
        let message = match (entry.action(), &entry.source_ip) {
            (AuditAction::Login, Some(address)) => format!("{} (from {address})", entry.message),
            _ if entry.r#type.ends_with("-updated") && !entry.changes.is_empty() => {
                describe_changes(&entry.changes, DifferenceKind::Changed)
            }
            _ => entry.message.clone(),
        };
        vec![vec![
            entry.position.into(),
            Cell::Time(entry.time),
            (&entry.subject).into(),
            (&entry.r#type).into(),
            entity.into(),
            message.into(),
        ]]
    }
}

fn describe_changes(fields: &[FieldDifference], kind: DifferenceKind) -> String {
    let show = |field: &FieldDifference| {
        let before = field.before.as_deref().unwrap_or("none");
        let after = field.after.as_deref().unwrap_or("none");
        match kind {
            DifferenceKind::Added => format!("{} {after}", field.field),
            DifferenceKind::Removed => format!("{} {before}", field.field),
            _ => format!("{} {before} -> {after}", field.field),
        }
    };
    fields.iter().map(show).collect::<Vec<_>>().join("; ")
}

/// Returns `PROJECT/NAME` for a workload, and the plain name for anything else.
fn full_name(kind: EntityType, project: &Option<String>, name: &str) -> String {
    match project {
        Some(project) if kind == EntityType::Workload => format!("{project}/{name}"),
        _ => name.to_owned(),
    }
}

#[derive(Args)]
#[command(after_help = "Examples:\n  allot diff 120 180\n  allot diff 2h")]
pub struct Diff {
    /// The earlier log position or time, such as 1200, 2026-03-01T12:00:00Z, 2026-03-01, or 2h for
    /// two hours ago
    #[arg(value_parser = moments::parse)]
    from: Moment,
    /// The later log position or time [default: now]
    #[arg(value_parser = moments::parse)]
    to: Option<Moment>,
}

impl Diff {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let question = Kind::Diff(schemas::Diff { from: Some(self.from), to: self.to });
        output.list(&session.ask(question).await?.differences)
    }
}

impl Rows for Difference {
    const COLUMNS: &[&str] = &["change", "entityType", "entity", "fields"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.change().word().into(),
            self.entity_type().word().into(),
            full_name(self.entity_type(), &self.project, &self.entity_name).into(),
            describe_changes(&self.fields, self.change()).into(),
        ]]
    }
}

#[derive(Args)]
pub struct Replay {
    /// Stop at this log position or time [default: the end of the log]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    to: Option<Moment>,
    /// Fail unless the log contains this commit. Give the position and hash that an earlier replay
    /// or backup printed
    #[arg(long, value_name = moments::HEAD_NAME, value_parser = moments::parse_head)]
    head: Option<LogHead>,
}

impl Replay {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        let question = Kind::Replay(schemas::Replay { to: self.to, head: self.head });
        let result = session.ask(question).await?.replay.unwrap_or_default();
        let facts = [
            ("Position", result.position.into()),
            ("State digest", (&result.digest).into()),
            ("Matches live", Cell::yes_or_no(result.matches_live)),
            ("Commit hash", (&result.commit_hash).into()),
            ("Last recovery", result.last_recovery.map(crate::status::describe_recovery).into()),
        ];
        output.one(&result, || output::facts(facts))?;
        for warning in &result.warnings {
            output::note(warning);
        }
        if !result.matches_live && output.is_table() {
            output::note(
                "the log is sound but the projection differs; stop the projections service, and \
                 delete its folder",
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
