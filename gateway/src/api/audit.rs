//! Routes for the audit log.
//!
//! The log can be far too long to hold in memory, so it is read only as far as a request needs.
//! Filters that the history query knows are passed on to it, and the rest are applied here.

use allot_bus_schemas::{
    AuditAction, AuditResult, EntityType, Export, History, HistoryEntry, Refusal, Word,
    action::Kind,
    moment, question,
    text::for_spreadsheet,
    units::{format_time, parse_time},
};
use axum::{
    Json,
    http::{Method, header},
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{
    call::{Call, NO_CLUSTER, id_text},
    listing::{DEFAULT_LIMIT, FILTER_PARAMETERS, PAGING_PARAMETERS, fields_of},
    table::{Content, Handler, Outcome, Table},
};

/// How many matching records may be held when all of them are needed, for a file or for sorting.
const MAX_MATCHES: usize = 100_000;

/// How many pages of the history one request may read. This bounds the work for a filter that is
/// applied here and that few records match.
const MAX_PAGES: usize = 1_000;

/// The bounds of the number of entries that are asked for in each page of the history.
const MIN_PAGE_ENTRIES: usize = 100;
const MAX_PAGE_ENTRIES: usize = 1_000;

#[derive(Serialize, JsonSchema)]
struct AuditRecord {
    id: String,
    timestamp: String,
    position: u64,
    subject: String,
    subject_type: &'static str,
    source_ip: Option<String>,
    action: &'static str,
    /// `http_method` and `url` are set only for a sign-in.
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

/// The matching records, in the order that the request asks for.
struct Matches {
    records: Vec<Value>,
    /// Whether the whole period was read, so that there are no further matches.
    is_complete: bool,
}

pub fn add_routes(table: &mut Table) {
    table
        .add(Method::GET, "/audit/log", "Read the audit log", page)
        .takes(&["start", "end", "numberOfSamples"])
        .takes(&FILTER_PARAMETERS)
        .takes(&PAGING_PARAMETERS);

    let handler = Handler::Authenticated(Box::new(|call| export(call).boxed()));
    let summary = "Export the audit log. The export is itself recorded in the log";
    let route = table.raw(Method::GET, "/audit/log/file", summary, handler);
    route.takes(&["start", "end", "fileType", "sortBy", "sortOrder"]).takes(&FILTER_PARAMETERS);
    route.reply = Some(Content::text("text/csv"));
}

async fn page(call: Call) -> Outcome<AuditPage> {
    let offset = call.listing.offset;
    let limit = call.listing.limit.unwrap_or(DEFAULT_LIMIT);
    let end = offset + limit;
    // One record beyond the page tells whether there is a further page.
    let Matches { records, is_complete } = search(&call, Some(end + 1)).await?;
    Ok(AuditPage {
        total: if is_complete { Some(records.len()) } else { None },
        next: if records.len() > end { Some(end) } else { None },
        audit_logs: records.into_iter().skip(offset).take(limit).map(AuditRecordJson).collect(),
    })
}

async fn export(call: Call) -> Outcome<Response> {
    let format = call.parameter("fileType").unwrap_or("csv").to_lowercase();
    if format != "csv" && format != "json" {
        return Err(Refusal::invalid("give csv or json").within("fileType"));
    }
    let records = search(&call, None).await?.records;

    // The export is recorded before anything is sent, so that none can go unrecorded.
    let export =
        Export { what: "audit log".into(), format: format.clone(), rows: records.len() as u64 };
    call.send(NO_CLUSTER, Kind::RecordExport(export)).await?;

    if format == "json" {
        return Ok(Json(records).into_response());
    }
    let Some(csv) = to_csv(&records) else {
        return Err(Refusal::unavailable("the file could not be written; try again"));
    };
    Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], csv).into_response())
}

fn to_csv(records: &[Value]) -> Option<Vec<u8>> {
    let cell = |value: &Value| match value {
        Value::String(text) => for_spreadsheet(text),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    };
    let columns = fields_of::<AuditRecord>();
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(&columns).ok()?;
    for record in records {
        writer.write_record(columns.iter().map(|column| cell(&record[column]))).ok()?;
    }
    writer.into_inner().ok()
}

/// Finds the records that match the request. If only the first `needed` of them are wanted, the
/// search may stop once it has so many.
async fn search(call: &Call, mut needed: Option<usize>) -> Outcome<Matches> {
    let listing = &call.listing;
    listing.check_fields(&fields_of::<AuditRecord>())?;

    // In any order other than the log's, the first records are known only once all have been read.
    let is_in_log_order = !listing.descending
        && matches!(listing.sort_by.as_deref(), None | Some("timestamp" | "id"));
    if !is_in_log_order {
        needed = None;
    }
    let mut history = history_query(call).await?;
    if let Some(count) = needed {
        history.limit = count.clamp(MIN_PAGE_ENTRIES, MAX_PAGE_ENTRIES) as u32;
    }

    let _permit = call.gateway.throttle.wait_for_heavy_permit().await;
    let mut pages = call.client.pages(question::Kind::History(history));
    let mut records = Vec::new();
    for _ in 0..MAX_PAGES {
        let Some(answer) = pages.next().await? else {
            return Ok(Matches { records: listing.sorted(records), is_complete: true });
        };
        records.extend(listing.select(answer.history.into_iter().map(AuditRecord::new)));
        if needed.is_some_and(|count| records.len() >= count) && !answer.next_page.is_empty() {
            return Ok(Matches { records, is_complete: false });
        }
        if records.len() > MAX_MATCHES {
            break;
        }
    }
    Err(Refusal::too_large(
        "that is too much of the log to go through; narrow start and end, or filter it",
    ))
}

/// Makes the query for the request's period, with those of its filters that the query can apply.
async fn history_query(call: &Call) -> Outcome<History> {
    let start = required_time(call, "start")?;
    let mut end = required_time(call, "end")?;
    if call.at.is_some() {
        // `at` may be a position in the log. Any answer as of that position carries the position's
        // time. Access keys are listed for that purpose only, because every caller may list them.
        end = end.min(call.list_in_account(EntityType::AccessKey).await?.time);
    }
    // In the query, an empty string or an enum's `Unspecified` value does not filter. An unknown
    // enum name becomes `Unspecified`, so only the gateway applies that filter, and nothing matches
    // it.
    let required = |field| call.listing.required_value(field).unwrap_or_default();
    Ok(History {
        since: Some(moment::Kind::Time(start).into()),
        until: Some(moment::Kind::Time(end).into()),
        entity_name: required("entity_name").into(),
        project: required("project_name").into(),
        subject: required("subject").into(),
        cluster: required("cluster_name").into(),
        entity_type: EntityType::from_word(required("entity_type")).unwrap_or_default().into(),
        action: AuditAction::from_word(required("action")).unwrap_or_default().into(),
        result: AuditResult::from_word(required("result")).unwrap_or_default().into(),
        ..History::default()
    })
}

fn required_time(call: &Call, name: &str) -> Outcome<i64> {
    let Some(text) = call.parameter(name) else {
        return Err(Refusal::invalid("it is missing; give an RFC 3339 time").within(name));
    };
    parse_time(text).map_err(|refusal| refusal.within(name))
}

impl AuditRecord {
    fn new(entry: HistoryEntry) -> Self {
        Self {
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
}
