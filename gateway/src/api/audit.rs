//! The audit log. It can be far too long to hold, so it is read only as far as a page needs.

use allot_bus_schemas::{
    AuditAction, AuditResult, EntityType, History, HistoryEntry, Refusal, Word, moment, question,
    text::for_spreadsheet,
    units::{format_time, parse_time},
};
use axum::{http::header, response::IntoResponse};
use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{
    call::Call,
    listing::{DEFAULT_LIMIT, FILTERS, PAGING, fields_of},
    scopes::id_text,
    table::{Handler, Outcome, Table},
};

/// That match, when all must be read: for a file, or to sort them.
const MAX_HELD: usize = 100_000;

/// Of the history, each of at most 1,000 entries, when a filter is one that its index does not know.
const MAX_PAGES: usize = 1_000;

#[derive(Serialize, JsonSchema)]
struct AuditRecord {
    id: String,
    timestamp: String,
    position: u64,
    subject: String,
    subject_type: &'static str,
    source_ip: Option<String>,
    action: &'static str,
    /// It and `url` are those of a sign-in.
    http_method: Option<String>,
    url: Option<String>,
    entity_type: &'static str,
    entity_name: String,
    entity_id: Option<String>,
    /// `Succeeded` or `Failed`.
    result: &'static str,
    cluster_name: Option<String>,
    project_name: Option<String>,
    request_id: Option<String>,
    event: String,
    message: String,
}

#[derive(Serialize, JsonSchema)]
struct AuditPage {
    audit_logs: Vec<AuditRecordJson>,
    /// Unset if the log was not read to the end.
    total: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
struct AuditRecordJson(#[schemars(with = "AuditRecord")] Value);

pub fn add(table: &mut Table) {
    let route = table.add("GET /audit/log", "Read the audit log", page);
    route.takes(&["start", "end", "numberOfSamples"]).takes(&FILTERS).takes(&PAGING);

    let file = Handler::Guarded(Box::new(|call| file(call).boxed()));
    let route =
        table.raw("GET /audit/log/file", "Export the audit log, which is recorded in it", file);
    route.takes(&["start", "end", "fileType", "sortBy", "sortOrder"]).takes(&FILTERS).reply =
        Some(("text/csv", serde_json::json!({"type": "string"})));
}

fn record(entry: HistoryEntry) -> AuditRecord {
    AuditRecord {
        subject_type: entry.subject_type().word(),
        action: entry.action().word(),
        entity_type: entry.entity_type().word(),
        result: if entry.result() == AuditResult::Failed { "Failed" } else { "Succeeded" },
        id: entry.id.to_string(),
        timestamp: format_time(entry.time),
        position: entry.position,
        subject: entry.subject,
        source_ip: entry.source_ip,
        http_method: entry.http_method,
        url: entry.url,
        entity_name: entry.entity_name,
        entity_id: id_text(entry.entity_id),
        cluster_name: entry.cluster,
        project_name: entry.project,
        request_id: entry.command_id,
        event: entry.r#type,
        message: entry.message,
    }
}

/// In the order asked for. With `enough`, it may stop once it has so many; it says whether it has read all.
async fn search(call: &Call, enough: Option<usize>) -> Outcome<(Vec<Value>, bool)> {
    let listing = &call.listing;
    listing.check(&fields_of::<AuditRecord>())?;
    let time = |name: &str| {
        let stated = call
            .parameter(name)
            .ok_or_else(|| Refusal::invalid("it is missing; give an RFC 3339 time"));
        stated.and_then(parse_time).map_err(|refusal| refusal.within(name))
    };
    let (start, end) = (time("start")?, time("end")?);
    let end = match call.at {
        Some(at) => end.min(
            call.ask(
                "",
                question::Kind::List(allot_bus_schemas::List {
                    at: Some(at),
                    ..super::call::list_of(EntityType::AccessKey)
                }),
            )
            .await?
            .time,
        ),
        None => end,
    };
    let text = |field| listing.equal(field).unwrap_or_default().to_owned();
    let enough = enough.filter(|_| {
        !listing.descending
            && listing.sort_by.as_deref().is_none_or(|field| ["timestamp", "id"].contains(&field))
    });
    let history = History {
        since: Some(moment::Kind::Time(start).into()),
        until: Some(moment::Kind::Time(end).into()),
        entity_name: text("entity_name"),
        project: text("project_name"),
        subject: text("subject"),
        cluster: text("cluster_name"),
        entity_type: EntityType::from_word(&text("entity_type")).unwrap_or_default().into(),
        action: AuditAction::from_word(&text("action")).unwrap_or_default().into(),
        result: AuditResult::from_word(&text("result")).unwrap_or_default().into(),
        limit: enough.map_or(0, |count| count.clamp(100, 1_000) as u32),
        ..History::default()
    };
    let (_turn, mut pages, mut found) = (
        call.gateway.turns.for_heavy_work().await,
        call.client.pages(question::Kind::History(history)),
        Vec::new(),
    );
    for _ in 0..MAX_PAGES {
        let Some(answer) = pages.next().await? else { return Ok((listing.sorted(found), true)) };
        found.extend(answer.history.into_iter().filter_map(|entry| listing.keeps(record(entry))));
        if enough.is_some_and(|count| found.len() >= count) && !answer.next_page.is_empty() {
            return Ok((found, false));
        }
        if found.len() > MAX_HELD {
            break;
        }
    }
    Err(Refusal::too_large(
        "that is too much of the log to go through; narrow start and end, or filter it",
    ))
}

async fn page(call: Call) -> Outcome<AuditPage> {
    let (offset, limit) = (call.listing.offset, call.listing.limit.unwrap_or(DEFAULT_LIMIT));
    let (all, is_whole) = search(&call, Some(offset + limit + 1)).await?;
    let (total, next) =
        (is_whole.then_some(all.len()), (all.len() > offset + limit).then_some(offset + limit));
    Ok(AuditPage {
        audit_logs: all.into_iter().skip(offset).take(limit).map(AuditRecordJson).collect(),
        total,
        next,
    })
}

async fn file(call: Call) -> Outcome<axum::response::Response> {
    let format = call.parameter("fileType").unwrap_or("csv").to_lowercase();
    if !["csv", "json"].contains(&&*format) {
        return Err(Refusal::invalid("give csv or json").within("fileType"));
    }
    let (all, _) = search(&call, None).await?;
    let export = allot_bus_schemas::Export {
        what: "audit log".into(),
        format: format.clone(),
        rows: all.len() as u64,
    };
    call.send("", allot_bus_schemas::action::Kind::RecordExport(export)).await?;
    if format == "json" {
        return Ok(axum::Json(all).into_response());
    }
    let (fields, mut sheet) = (fields_of::<AuditRecord>(), csv::Writer::from_writer(Vec::new()));
    let cell = |value: &Value| {
        value
            .as_str()
            .map(for_spreadsheet)
            .or_else(|| value.as_u64().map(|own| own.to_string()))
            .unwrap_or_default()
    };
    let rows = all.iter().map(|own| fields.iter().map(|field| cell(&own[field])).collect());
    let written = [fields.clone()]
        .into_iter()
        .chain(rows)
        .try_for_each(|row: Vec<_>| sheet.write_record(row));
    let bytes = written
        .ok()
        .and_then(|()| sheet.into_inner().ok())
        .ok_or_else(|| Refusal::unavailable("the file could not be written; try again"))?;
    Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], bytes).into_response())
}
