//! Takes a browser from its session at the gateway to a workload's host.
//!
//! The session's cookie is sent only to the gateway's own host. So when a browser comes to a
//! workload's host without that host's cookie, the proxy redirects it to [`OPEN_WORKLOAD_PATH`].
//! From there it is sent back with a ticket (a short-lived signed text that is exchanged for that
//! cookie), after signing in if it has to.

use std::sync::Arc;

use allot_bus_schemas::{ErrorCode, Refusal, WorkloadLink};
use axum::{
    extract::{Query, State, rejection::QueryRejection},
    http::{HeaderMap, StatusCode, header},
    response::{Html, IntoResponse, Redirect, Response},
};
use cookie::time::Duration;
use url::form_urlencoded;

use super::{Page, error_page};
use crate::{Gateway, origin::RequestOrigin};

pub const OPEN_WORKLOAD_PATH: &str = "/visit";

/// The cookie that holds the workload's URL, in hexadecimal, while the browser signs in.
const DESTINATION_COOKIE: &str = "allot-wanted";
const DESTINATION_COOKIE_MAX_AGE: Duration = Duration::minutes(15);

pub async fn open_workload(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    headers: HeaderMap,
    query: Result<Query<WorkloadLink>, QueryRejection>,
) -> Response {
    // A malformed query leaves the URL empty, which is refused as not being a workload's.
    let url = query.map(|query| query.0.url).unwrap_or_default();
    let link = async {
        // The URL is checked first, so that nobody is asked to sign in for a bad one.
        let destination = gateway.parse_destination(&url)?;
        let client = gateway.verified_session_client(origin, &headers).await?;
        Ok::<_, Refusal>(gateway.link_with_ticket(&destination, client.login()))
    };
    match link.await {
        Ok(link) => Redirect::to(&link).into_response(),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
            let max_age = Some(DESTINATION_COOKIE_MAX_AGE);
            let cookie = gateway.set_cookie(DESTINATION_COOKIE, &hex::encode(url), max_age);
            let hint = "Sign in to open this workload, or run `allot workload open NAME`.";
            let page = Page::sign_in("/", Some(hint.into())).respond(StatusCode::UNAUTHORIZED);
            ([cookie], page).into_response()
        }
        Err(refusal) => error_page(refusal),
    }
}

impl Gateway {
    /// Returns the URL at which a browser gets a ticket for `workload_url`.
    pub fn open_workload_url(&self, workload_url: &str) -> String {
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("url", workload_url)
            .finish();
        format!("{}{OPEN_WORKLOAD_PATH}?{query}", self.url)
    }

    /// Sends the browser on to a workload, if it signed in to open one.
    ///
    /// This uses `Refresh`, not a redirect. The Content Security Policy does not let the sign-in
    /// form's chain of redirects end at another host.
    pub fn resume_opening_workload(&self, headers: &HeaderMap) -> Option<Response> {
        let encoded_url = self.cookie(headers, DESTINATION_COOKIE)?;
        let url = String::from_utf8(hex::decode(encoded_url).ok()?).ok()?;
        let refresh = (header::REFRESH, format!("0; url={}", self.open_workload_url(&url)));
        Some(([self.remove_cookie(DESTINATION_COOKIE), refresh], Html("")).into_response())
    }
}
