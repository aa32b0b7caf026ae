//! Gives a browser the cookie for a workload's host.
//!
//! Someone who is signed in gets a link to the workload's host, either from the API or by a
//! redirect from the gateway's own host. The link holds a short-lived ticket. When the browser
//! opens it, the gateway exchanges the ticket for a cookie on that host.
//!
//! A ticket or a cookie names one login (the public key of a user's sign-in) and one port of one
//! workload, and is signed. Neither grants anything by itself: [`super::access`] keeps asking
//! whether that login may reach the workload.

use std::sync::Arc;

use allot_bus_schemas::{Refusal, Visit, WorkloadLink};
use axum::{
    Json,
    extract::{Query, State, rejection::JsonRejection},
    http::{HeaderMap, Uri},
    response::{IntoResponse, Redirect, Response},
};
use serde::Deserialize;
use url::{Position, Url, form_urlencoded};

use super::signer::{Claim, Purpose};
use crate::{
    Gateway,
    browser::{error_page, is_local_path},
    now_ms, responses,
};

/// The path on a workload's host at which the gateway exchanges a ticket for a cookie.
pub const REDEEM_PATH: &str = "/.allot/enter";

const WORKLOAD_COOKIE: &str = "allot-visit";

/// A ticket is part of a URL, which may be logged or kept in a history, so its life is short.
const TICKET_LIFETIME_MS: i64 = 60_000;
const COOKIE_LIFETIME_MS: i64 = 12 * 3_600_000;

/// A page of a workload that someone wants to open.
pub struct Destination {
    visit: Visit,
    /// The URL of [`REDEEM_PATH`] on the workload's host.
    redeem_url: Url,
    /// The page's path, with its query and fragment.
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RedeemQuery {
    ticket: String,
    /// Where the browser goes once it has the cookie.
    path: String,
}

impl Gateway {
    /// Parses a workload's URL. Its scheme and port are replaced by the gateway's, so that a ticket
    /// is never sent to another server on that host.
    pub fn parse_destination(&self, url: &str) -> Result<Destination, Refusal> {
        let parse = || {
            let url = Url::parse(url).ok()?;
            let host = url.host_str()?;
            let visit = self.workload_at(host)?;
            let mut redeem_url = Url::parse(&self.url).ok()?;
            redeem_url.set_host(Some(host)).ok()?;
            redeem_url.set_path(REDEEM_PATH);
            Some(Destination { visit, redeem_url, path: url[Position::BeforePath..].to_owned() })
        };
        parse().ok_or_else(|| {
            Refusal::invalid("that is not a workload's URL; `allot workload describe` shows them")
        })
    }

    /// Returns a link that opens `destination` as `login`, which the caller has authenticated.
    pub fn link_with_ticket(&self, destination: &Destination, login: &str) -> String {
        let claim = Claim { login: login.to_owned(), expires_at_ms: now_ms() + TICKET_LIFETIME_MS };
        let ticket = self.ticket_signer.sign(Purpose::Ticket, &destination.visit, &claim);
        let query = form_urlencoded::Serializer::new(String::new())
            .append_pair("ticket", &ticket)
            .append_pair("path", &destination.path)
            .finish();
        format!("{}?{query}", destination.redeem_url)
    }

    /// Handles [`REDEEM_PATH`] on the host of `visit`.
    pub(super) fn redeem_ticket(&self, visit: &Visit, uri: &Uri) -> Response {
        // A malformed query leaves the ticket empty, which fails to verify.
        let RedeemQuery { ticket, path } =
            Query::try_from_uri(uri).map(|query| query.0).unwrap_or_default();
        let signer = &self.ticket_signer;
        let Some(Claim { login, .. }) = signer.verify(Purpose::Ticket, visit, &ticket, now_ms())
        else {
            return error_page(Refusal::unauthenticated(
                "This link is over a minute old; `allot workload open` makes another.",
            ));
        };
        let claim = Claim { login, expires_at_ms: now_ms() + COOKIE_LIFETIME_MS };
        let value = signer.sign(Purpose::Cookie, visit, &claim);
        let cookie = self.set_cookie(WORKLOAD_COOKIE, &value, None);
        let path = if is_local_path(&path) { &path } else { "/" };
        ([cookie], Redirect::to(path)).into_response()
    }

    /// Returns the claim of the request's first valid cookie for this workload and port.
    pub(super) fn read_workload_cookie(&self, visit: &Visit, headers: &HeaderMap) -> Option<Claim> {
        self.cookies(headers, WORKLOAD_COOKIE)
            .find_map(|value| self.ticket_signer.verify(Purpose::Cookie, visit, &value, now_ms()))
    }
}

/// The API's route that turns a workload's URL into a link with a ticket.
pub async fn create_link(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Result<Json<WorkloadLink>, JsonRejection>,
) -> Response {
    let link = async {
        let caller = gateway.bearer_client(&headers).await?;
        let body = body.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        let destination = gateway.parse_destination(&body.url)?;
        Ok(WorkloadLink { url: gateway.link_with_ticket(&destination, caller.login()) })
    };
    responses::json(link.await)
}
