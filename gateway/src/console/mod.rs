//! The web console: its files, its pages, and the routes by which its scripts reach the bus in
//! their user's name.
//!
//! Those routes change together with the scripts. They are not a public interface.

mod calls;
mod sign_in;

use std::sync::Arc;

use allot_bus_schemas::{ErrorCode, credentials::CONSOLE_LINK_PATH};
use axum::{
    Router,
    extract::{DefaultBodyLimit, Path, State},
    http::{HeaderMap, StatusCode, Uri, header},
    middleware::from_fn,
    response::{Html, IntoResponse, Response},
    routing::{get, post},
};
use include_dir::{Dir, include_dir};

use crate::{
    Gateway,
    browser::{Page, error_page},
    origin::RequestOrigin,
};

static FILES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/console");

/// The paths of the console's pages. This list must match `console/routes.js`.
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
        .layer(DefaultBodyLimit::max(calls::MAX_CALL_BYTES));
    let mut router = Router::new();
    for path in PAGES {
        router = router.route(path, get(page));
    }
    router
        .route("/console/files/{*path}", get(file))
        .route("/sign-in", post(sign_in::with_password).get(sign_in::redirect_to_front_page))
        .route(CONSOLE_LINK_PATH, get(sign_in::with_link))
        .route_layer(from_fn(crate::api::read_body_first))
        .merge(calls)
}

async fn file(Path(path): Path<String>) -> Response {
    let media_type = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    match FILES.get_file(path) {
        Some(file) => ([(header::CONTENT_TYPE, media_type)], file.contents()).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

/// Serves the HTML that all pages share. It holds none of the cluster's data, which the scripts
/// fetch. A browser that is not signed in gets the sign-in form instead.
async fn page(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let next = uri.path_and_query().map_or("/", |path| path.as_str());
    if !gateway.has_session_cookie(&headers) {
        return Page::sign_in(next, None).respond(StatusCode::OK);
    }
    match gateway.verified_session_client(origin, &headers).await {
        Ok(_) => gateway
            .resume_opening_workload(&headers)
            .unwrap_or_else(|| Html(include_str!("../../console/index.html")).into_response()),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
            let page = Page::sign_in(next, Some("Your session has ended.".into()));
            ([gateway.remove_session_cookie()], page.respond(StatusCode::OK)).into_response()
        }
        Err(refusal) => error_page(refusal),
    }
}
