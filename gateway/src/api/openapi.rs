//! Makes the OpenAPI document from the table of routes.

use serde_json::{Value, json};

use super::{
    listing::{DEFAULT_LIMIT, MAX_LIMIT},
    serve::Error,
    table::{Content, Handler, JSON, Route, Table},
};

pub fn document(table: &mut Table) -> Value {
    let error_schema = table.schema::<Error>();
    let mut paths = json!({});
    for route in &table.routes {
        paths[&route.path][route.method.as_str().to_lowercase()] = operation(route, &error_schema);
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

fn operation(route: &Route, error_schema: &Value) -> Value {
    let mut parameters: Vec<_> = route.parameters.iter().copied().map(query_parameter).collect();
    parameters.extend(route.path.split('/').filter_map(path_parameter));

    let mut success = json!({"description": route.status.canonical_reason()});
    if let Some(reply) = &route.reply {
        success["content"] = content(reply);
    }
    let mut operation = json!({
        "operationId": operation_id(route),
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            route.status.as_str(): success,
            "default": {"description": "A refusal", "content": {JSON: {"schema": error_schema}}},
        },
    });
    if let Some(body) = &route.body {
        operation["requestBody"] = json!({"required": true, "content": content(body)});
    }
    if matches!(route.handler, Handler::Public(_)) {
        operation["security"] = json!([]);
    }
    operation
}

/// Makes an id such as `get_node_pools_id` from a route's method and path.
fn operation_id(route: &Route) -> String {
    let mut id = route.method.as_str().to_lowercase();
    for word in route.path.split(['/', '-', '{', '}']) {
        if !["", "api", "v1"].contains(&word) {
            id += &format!("_{word}");
        }
    }
    id
}

fn content(content: &Content) -> Value {
    json!({content.media_type: {"schema": content.schema}})
}

/// Describes a segment of a path, if it is a parameter such as `{id}`.
fn path_parameter(segment: &str) -> Option<Value> {
    let name = segment.strip_prefix('{')?.strip_suffix('}')?;
    let pattern = if name == "id" { "^[0-9]+$" } else { "^[0-9a-z-]+$" };
    let schema = json!({"type": "string", "pattern": pattern});
    Some(json!({"name": name, "in": "path", "required": true, "schema": schema}))
}

fn query_parameter(name: &str) -> Value {
    json!({
        "name": name,
        "in": "query",
        "required": matches!(name, "start" | "end" | "metricType" | "telemetryType"),
        "description": parameter_description(name),
        "schema": parameter_schema(name),
    })
}

fn parameter_description(name: &str) -> &'static str {
    match name {
        "at" => "Answer as of this position in the log, or this RFC 3339 time",
        "offset" => "How many items to skip",
        "limit" | "numberOfSamples" => "The maximum number of items to return",
        "sortBy" => "A field of the items, with dots between nested names",
        "sortOrder" => "Without `sortBy`, `desc` is newest first",
        "filterBy" => {
            "Filters, separated by commas. Each is a field, one of == != <= >= =@ !@ =^ =$, and a \
             value"
        }
        "search" => "Text that some field contains",
        "start" | "end" => "A bound of the period, which includes this time",
        "fileType" => "The default is `csv`",
        "scope" => "The kind of scope",
        "metricType" => "Metrics, separated by commas, such as GPU_UTILIZATION",
        "telemetryType" => "The figure to add up, such as ALLOCATED_GPUS",
        "groupBy" => "What to group by, separated by commas, such as ClusterId",
        "expectedVersion" => "Refuse with 409 unless the object still has this `version`",
        "dryRun" | "validateOnly" => "Check the request, and change nothing",
        _ => "Include only what has this value",
    }
}

fn parameter_schema(name: &str) -> Value {
    match name {
        "offset" | "expectedVersion" => json!({"type": "integer", "minimum": 0}),
        "limit" | "numberOfSamples" => json!({
            "type": "integer",
            "minimum": 1,
            "maximum": MAX_LIMIT,
            "examples": [DEFAULT_LIMIT],
        }),
        "sortOrder" => json!({"enum": ["asc", "desc"]}),
        "start" | "end" => json!({"type": "string", "format": "date-time"}),
        "fileType" => json!({"enum": ["csv", "json"]}),
        "scope" => json!({"enum": ["tenant", "cluster", "department", "project"]}),
        "dryRun" | "validateOnly" => json!({"type": "boolean"}),
        _ => json!({"type": "string"}),
    }
}
