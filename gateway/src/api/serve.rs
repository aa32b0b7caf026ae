//! Serving a route: the token, the limits, the query and the body, and then its handler.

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
    call::{Call, EXPECTED_VERSION},
    openapi,
    table::{Handler, JSON, Outcome, Route, Table},
};
use crate::{
    Gateway,
    door::Source,
    responses::{self, status_of},
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
const QUERY_BYTES: usize = 8 * KIB;

/// Of the requests that change one object at once, one wins each round. So this many at once all succeed.
const MAX_TRIES: usize = 64;

#[derive(Serialize, JsonSchema)]
pub struct Error {
    /// The HTTP status.
    code: u16,
    /// The cause and the remedy.
    message: String,
    /// Allot's code, such as `not-found` or `policy`.
    details: String,
    /// Each rule of a policy that is broken.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<BTreeMap<String, String>>")]
    violations: Vec<Violation>,
}

pub fn refuse(refusal: Refusal) -> Response {
    refuse_as(status_of(&refusal), refusal)
}

impl Error {
    pub fn new(status: StatusCode, refusal: Refusal) -> Self {
        let message = refusal.to_string();
        Self {
            code: status.as_u16(),
            message,
            details: refusal.code().word().to_owned(),
            violations: refusal.violations,
        }
    }
}

fn refuse_as(status: StatusCode, refusal: Refusal) -> Response {
    let mut response = (status, Json(Error::new(status, refusal))).into_response();
    response.headers_mut().extend(match status {
        StatusCode::UNAUTHORIZED => {
            Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
        }
        StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
        _ => None,
    });
    response
}

pub fn router(mut table: Table) -> Router<Arc<Gateway>> {
    let document = Bytes::from(openapi::document(&mut table).to_string());
    let mut router = Router::new()
        .route("/api/openapi.json", get(async || ([(header::CONTENT_TYPE, JSON)], document)));
    for route in table.routes.into_iter().map(Arc::new) {
        let (path, method) = (
            route.path.clone(),
            MethodFilter::try_from(route.method.clone()).unwrap_or(MethodFilter::GET),
        );
        let handler =
            async move |State(gateway): State<Arc<Gateway>>, Source(origin), request: Request| {
                let (began, name) = (Instant::now(), format!("{} {}", route.method, route.path));
                let span = tracing::info_span!(
                    "request",
                    otel.name = name,
                    otel.kind = "server",
                    http.response.status_code = Empty
                );
                trace::adopt(
                    &span,
                    request.headers().get(trace::HEADER).and_then(|own| own.to_str().ok()),
                );
                let response =
                    serve(&route, gateway.clone(), origin, request).instrument(span.clone()).await;
                let response = match response {
                    Ok(response) if response.status().is_success() => {
                        (route.status, response).into_response()
                    }
                    Ok(refusal) => refusal,
                    Err(refusal) => refuse(refusal),
                };
                span.record("http.response.status_code", response.status().as_u16());
                gateway.meters.add(response.status(), began.elapsed());
                response
            };
        router = router.route(&path, on(method, handler));
    }
    let wrong = || {
        Refusal::invalid(
            "this path does not take that method; /api/openapi.json lists those that it does",
        )
    };
    router.method_not_allowed_fallback(async move || {
        refuse_as(StatusCode::METHOD_NOT_ALLOWED, wrong())
    })
}

async fn serve(
    route: &Route,
    gateway: Arc<Gateway>,
    origin: Origin,
    request: Request,
) -> Outcome<Response> {
    let (mut parts, body) = request.into_parts();
    let handler = match &route.handler {
        Handler::Open(handler) => {
            return handler(gateway, origin, parts.headers, read(body, crate::BODY_BYTES).await?)
                .await;
        }
        Handler::Guarded(handler) => handler,
    };
    let client = gateway.bearer(&parts.headers).await?;
    let _turn = gateway.turns.take(client.login())?;
    let mut query = read_query(parts.uri.query().unwrap_or_default(), &route.parameters)?;
    let mut in_path = Path::<BTreeMap<String, String>>::from_request_parts(&mut parts, &())
        .await
        .map(|own| own.0)
        .unwrap_or_default();
    let id = if route.path.contains("{id}") {
        super::scopes::read_id(&in_path.remove("id").unwrap_or_default())?
    } else {
        0
    };
    query.extend(in_path);
    let call = Call::new(gateway.clone(), client, id, query, read(body, OBJECT_BYTES).await?)?;
    // Such a route reads the object, lays the request over it, and sends it back for that version only. If another
    // change came in between, doing it all again keeps both. A caller who names a version wants to be told instead.
    if route.parameters.contains(&EXPECTED_VERSION) && call.parameter(EXPECTED_VERSION).is_none() {
        for _ in 1..MAX_TRIES {
            match handler(call.clone()).await {
                Err(refusal) if refusal.is_stale() => {}
                outcome => return outcome,
            }
        }
    }
    handler(call).await
}

/// For the routes outside the table, whose extractors would wait for a half-sent body for ever.
pub async fn read_body_first(request: Request, next: Next) -> Response {
    let (parts, body) = request.into_parts();
    match read(body, crate::BODY_BYTES).await {
        Ok(body) => next.run(Request::from_parts(parts, body.into())).await,
        Err(refusal) => responses::refuse(refusal),
    }
}

async fn read(body: Body, most: usize) -> Outcome<Bytes> {
    let read = timeout(BODY_TIMEOUT, to_bytes(body, most)).await;
    read.map_err(|_| Refusal::invalid("the body has not come within 10 seconds; send it at once"))?
        .map_err(|_| {
            Refusal::too_large(format!("the body is over {} KiB; make it smaller", most / KIB))
        })
}

/// A parameter that is repeated is one with commas between its values.
fn read_query(text: &str, known: &[&str]) -> Outcome<BTreeMap<String, String>> {
    if text.len() > QUERY_BYTES {
        return Err(Refusal::too_large(format!(
            "the query is over {} KiB; make it shorter",
            QUERY_BYTES / KIB
        )));
    }
    let mut all = BTreeMap::<String, String>::new();
    for (name, value) in form_urlencoded::parse(text.as_bytes()) {
        if !known.contains(&&*name) {
            let takes = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(Refusal::invalid(format!(
                "the parameter {name:?} is not known; this route takes {takes}"
            )));
        }
        all.entry(name.into())
            .and_modify(|own| *own += &format!(",{value}"))
            .or_insert(value.into());
    }
    Ok(all)
}
