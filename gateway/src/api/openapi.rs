//! The OpenAPI document of the table of routes.

use serde_json::{Value, json};

use super::{
    listing::{DEFAULT_LIMIT, MAX_LIMIT},
    serve::Error,
    table::{Handler, JSON, Route, Table},
};

fn parameter(name: &str) -> Value {
    let (text, flag) = (json!({"type": "string"}), json!({"type": "boolean"}));
    let (schema, description) = match name {
        "at" => (text, "A position in the log, or an RFC 3339 time: answer as of then"),
        "offset" => (json!({"type": "integer", "minimum": 0}), "How many to skip"),
        "limit" | "numberOfSamples" => (
            json!({"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "examples": [DEFAULT_LIMIT]}),
            "The most to give",
        ),
        "sortBy" => (text, "A field of the items, with dots between nested names"),
        "sortOrder" => {
            (json!({"enum": ["asc", "desc"]}), "Without `sortBy`, `desc` is newest first")
        }
        "filterBy" => {
            (text, "With commas between them: a field, one of == != <= >= =@ !@ =^ =$, and a value")
        }
        "search" => (text, "Text that some field contains"),
        "start" | "end" => (json!({"type": "string", "format": "date-time"}), "Included"),
        "fileType" => (json!({"enum": ["csv", "json"]}), "CSV when unset"),
        "scope" => {
            (json!({"enum": ["tenant", "cluster", "department", "project"]}), "The kind of scope")
        }
        "metricType" => (text, "With commas between them, such as GPU_UTILIZATION"),
        "telemetryType" => (text, "Such as ALLOCATED_GPUS"),
        "groupBy" => (text, "With commas between them, such as ClusterId"),
        "expectedVersion" => (
            json!({"type": "integer", "minimum": 0}),
            "Refuse with 409 unless the object still has this `version`",
        ),
        "dryRun" | "validateOnly" => (flag, "Only check it"),
        _ => (text, "Only what has this"),
    };
    json!({"name": name, "in": "query", "required": matches!(name, "start" | "end" | "metricType" | "telemetryType"), "description": description, "schema": schema})
}

fn operation(route: &Route, error: &Value) -> Value {
    let content = |(media, schema): &(&str, Value)| json!({*media: {"schema": schema}});
    let mut parameters: Vec<_> = route.parameters.iter().map(|name| parameter(name)).collect();
    for name in route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')) {
        let pattern = if name == "id" { "^[0-9]+$" } else { "^[0-9a-z-]+$" };
        parameters.push(
            json!({"name": name, "in": "path", "required": true, "schema": {"type": "string", "pattern": pattern}}),
        );
    }
    let words =
        route.path.split(['/', '-', '{', '}']).filter(|word| !["", "api", "v1"].contains(word));
    let mut done = json!({"description": route.status.canonical_reason()});
    route.reply.iter().for_each(|reply| done["content"] = content(reply));
    let mut whole = json!({
        "operationId": words.fold(route.method.as_str().to_lowercase(), |all, word| format!("{all}_{word}")),
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            route.status.as_str(): done,
            "default": {"description": "A refusal", "content": {JSON: {"schema": error}}},
        },
    });
    route.body.iter().for_each(|body| {
        whole["requestBody"] = json!({"required": true, "content": content(body)})
    });
    if matches!(route.handler, Handler::Open(_)) {
        whole["security"] = json!([]);
    }
    whole
}

pub fn document(table: &mut Table) -> Value {
    let (error, mut paths) = (table.schema::<Error>(), json!({}));
    for route in &table.routes {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route, &error);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Allot", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": table.schemas.take_definitions(true),
        },
    })
}
