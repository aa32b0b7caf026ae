//! Serves the REST API's routes, which a [`Table`] lists.
//!
//! A request's token is checked first, then the rate limits, the query and the size of the body.
//! Only then does its handler run. A refusal at any step becomes a JSON [`Error`].

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Origin, Refusal, Violation, Word,
    limits::{KIB, OBJECT_BYTES},
};
use allot_client::trace;
use axum::{
    Json, Router,
    body::{Body, Bytes, to_bytes},
    extract::{FromRequestParts, Path, Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
    routing::{MethodFilter, get, on},
};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;
use tracing::{Instrument, field::Empty};
use url::form_urlencoded;

use super::{
    call::{Call, EXPECTED_VERSION, read_id},
    openapi,
    table::{Handler, JSON, Outcome, Route, Table},
};
use crate::{
    Gateway,
    origin::RequestOrigin,
    responses::{self, status_of},
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUERY_BYTES: usize = 8 * KIB;

/// How many times a change is tried when other changes keep coming in between. One of the competing
/// requests wins each round, so this many simultaneous requests for one object all succeed.
const MAX_ATTEMPTS: usize = 64;

#[derive(Serialize, JsonSchema)]
pub struct Error {
    /// The HTTP status.
    code: u16,
    /// The cause and the remedy.
    message: String,
    /// Allot's error code, such as `not-found` or `policy`.
    details: String,
    /// Each rule of a policy that the request breaks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<BTreeMap<String, String>>")]
    violations: Vec<Violation>,
}

impl Error {
    pub fn new(status: StatusCode, refusal: Refusal) -> Self {
        Self {
            code: status.as_u16(),
            message: refusal.to_string(),
            details: refusal.code().word().to_owned(),
            violations: refusal.violations,
        }
    }
}

pub fn refuse(refusal: Refusal) -> Response {
    let status = status_of(&refusal);
    error_response(status, Error::new(status, refusal), "Bearer")
}

/// Makes an error's response, with the headers that its status calls for. `challenge` tells a
/// client how to authenticate.
pub fn error_response(
    status: StatusCode,
    body: impl Serialize,
    challenge: &'static str,
) -> Response {
    let mut response = (status, Json(body)).into_response();
    let headers = response.headers_mut();
    if status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
    } else if status == StatusCode::TOO_MANY_REQUESTS {
        headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub fn router(mut table: Table) -> Router<Arc<Gateway>> {
    let document = Bytes::from(openapi::document(&mut table).to_string());
    let mut router = Router::new()
        .route("/api/openapi.json", get(async || ([(header::CONTENT_TYPE, JSON)], document)));
    for route in table.routes {
        let path = route.path.clone();
        let method = MethodFilter::try_from(route.method.clone())
            .expect("every route has one of the standard methods");
        let route = Arc::new(route);
        let handler = async move |State(gateway): State<Arc<Gateway>>,
                                  RequestOrigin(origin),
                                  request: Request| {
            serve_and_record(&route, gateway, origin, request).await
        };
        router = router.route(&path, on(method, handler));
    }
    router.method_not_allowed_fallback(refuse_method)
}

async fn refuse_method() -> Response {
    let status = StatusCode::METHOD_NOT_ALLOWED;
    let refusal = Refusal::invalid(
        "this path does not take that method; /api/openapi.json lists those that it does",
    );
    (status, Json(Error::new(status, refusal))).into_response()
}

/// Serves a request within a trace span, and counts it in the gateway's metrics.
async fn serve_and_record(
    route: &Route,
    gateway: Arc<Gateway>,
    origin: Origin,
    request: Request,
) -> Response {
    let started = Instant::now();
    let span = tracing::info_span!(
        "request",
        otel.name = format!("{} {}", route.method, route.path),
        otel.kind = "server",
        http.response.status_code = Empty
    );
    let parent = request.headers().get(trace::HEADER).and_then(|value| value.to_str().ok());
    trace::adopt(&span, parent);

    let outcome = serve(route, gateway.clone(), origin, request).instrument(span.clone()).await;
    let response = match outcome {
        Ok(response) if response.status().is_success() => (route.status, response).into_response(),
        Ok(error_response) => error_response,
        Err(refusal) => refuse(refusal),
    };
    span.record("http.response.status_code", response.status().as_u16());
    gateway.meters.add(response.status(), started.elapsed());
    response
}

async fn serve(
    route: &Route,
    gateway: Arc<Gateway>,
    origin: Origin,
    request: Request,
) -> Outcome<Response> {
    let (mut parts, body) = request.into_parts();
    let handler = match &route.handler {
        Handler::Authenticated(handler) => handler,
        Handler::Public(handler) => {
            let body = read_body(body, crate::MAX_BODY_BYTES).await?;
            return handler(gateway, origin, parts.headers, body).await;
        }
    };
    let client = gateway.bearer_client(&parts.headers).await?;
    let _permit = gateway.throttle.admit(client.login())?;

    let mut parameters = read_query(parts.uri.query().unwrap_or_default(), &route.parameters)?;
    // Path parameters that cannot be decoded count as absent, so no object is found for them.
    if let Ok(Path(in_path)) =
        Path::<BTreeMap<String, String>>::from_request_parts(&mut parts, &()).await
    {
        parameters.extend(in_path);
    }
    let mut id = 0;
    if route.path.contains("{id}") {
        id = read_id(&parameters.remove("id").unwrap_or_default())?;
    }
    let body = read_body(body, OBJECT_BYTES).await?;
    let call = Call::new(gateway.clone(), client, id, parameters, body)?;

    // A versioned route reads its object, applies the request to it, and sends the result for that
    // version only. If another change came in between, running the route again keeps both changes.
    // A caller who names a version wants to be told of the conflict instead.
    let is_versioned = route.parameters.contains(&EXPECTED_VERSION);
    if is_versioned && call.parameter(EXPECTED_VERSION).is_none() {
        for _ in 1..MAX_ATTEMPTS {
            match handler(call.clone()).await {
                Err(refusal) if refusal.is_stale() => {}
                outcome => return outcome,
            }
        }
    }
    handler(call).await
}

/// Middleware for the routes outside the table. It reads the body with a timeout, because their
/// extractors would wait for ever for a body that is only half sent.
pub async fn read_body_first(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    match read_body(body, crate::MAX_BODY_BYTES).await {
        Ok(body) => next.run(Request::from_parts(parts, body.into())).await,
        Err(refusal) => responses::refuse(refusal),
    }
}

pub async fn read_body(body: Body, max_bytes: usize) -> Outcome<Bytes> {
    match timeout(BODY_TIMEOUT, to_bytes(body, max_bytes)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(_)) => Err(Refusal::too_large(format!(
            "the body is over {} KiB; make it smaller",
            max_bytes / KIB
        ))),
        Err(_) => Err(Refusal::invalid(format!(
            "the body has not come within {} seconds; send it at once",
            BODY_TIMEOUT.as_secs()
        ))),
    }
}

/// Reads a query string. The values of a repeated parameter are joined with commas.
fn read_query(query: &str, known: &[&str]) -> Outcome<BTreeMap<String, String>> {
    if query.len() > MAX_QUERY_BYTES {
        let message = format!("the query is over {} KiB; make it shorter", MAX_QUERY_BYTES / KIB);
        return Err(Refusal::too_large(message));
    }
    let mut parameters = BTreeMap::<String, String>::new();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        if !known.contains(&&*name) {
            let takes = if known.is_empty() { "none".into() } else { known.join(", ") };
            let message = format!("the parameter {name:?} is not known; this route takes {takes}");
            return Err(Refusal::invalid(message));
        }
        parameters
            .entry(name.into())
            .and_modify(|values| *values += &format!(",{value}"))
            .or_insert(value.into());
    }
    Ok(parameters)
}
