//! The web console: its files, its pages, and the few routes by which its scripts reach the bus as their user.
//!
//! Those routes come and go with the scripts, and are no public interface.

mod calls;
mod sign_in;

use std::sync::Arc;

use allot_bus_schemas::{ErrorCode, credentials::CONSOLE_LINK_PATH, limits::MIB};
use axum::{
    Router,
    extract::{DefaultBodyLimit, Path, State},
    http::{HeaderMap, StatusCode, Uri, header},
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use include_dir::{Dir, include_dir};

use crate::{
    Gateway,
    browser::{self, Page},
    door::Source,
};

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/console");

/// As in `console/routes.js`.
const PAGES: [&str; 17] = [
    "/",
    "/map",
    "/quota",
    "/workloads",
    "/workloads/{project}/{name}",
    "/submit",
    "/nodes",
    "/nodes/{name}",
    "/pools",
    "/users",
    "/service-accounts",
    "/roles",
    "/access-rules",
    "/policies",
    "/assets",
    "/history",
    "/report",
];

pub fn router() -> Router<Arc<Gateway>> {
    let calls = Router::new()
        .route("/console/query", post(calls::query))
        .route("/console/command", post(calls::command))
        .route("/console/manifest", post(calls::manifest))
        .route("/console/secret", post(calls::secret))
        .layer(DefaultBodyLimit::max(MIB));
    let router = PAGES.into_iter().fold(calls, |router, path| router.route(path, get(page)));
    router
        .route("/console/files/{*path}", get(file))
        .route("/sign-in", post(sign_in::with_password).get(sign_in::leave))
        .route(CONSOLE_LINK_PATH, get(sign_in::with_link))
}

async fn file(Path(path): Path<String>) -> Response {
    let media = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    FILES
        .get_file(path)
        .map(|file| ([(header::CONTENT_TYPE, media)], file.contents()))
        .ok_or(StatusCode::NOT_FOUND)
        .into_response()
}

/// Every page is the same shell, which holds nothing of the cluster. A stranger gets the sign-in form.
async fn page(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let next = uri.path_and_query().map_or("/", |own| own.as_str());
    if !gateway.has_session(&headers) {
        return Page::form(next, None).send(StatusCode::OK);
    }
    match gateway.checked_session(origin, &headers).await {
        Ok(_) => gateway
            .on_to_wanted(&headers)
            .unwrap_or_else(|| Html(include_str!("../../console/index.html")).into_response()),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => (
            [gateway.end_session()],
            Page::form(next, Some("Your session has ended.".into())).send(StatusCode::OK),
        )
            .into_response(),
        Err(refusal) => browser::problem(refusal),
    }
}
