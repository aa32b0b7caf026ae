//! How a browser gets a workload's cookie: by a link that lasts a minute, from the gateway's own host or from its API.
//!
//! Each names a login and one port of one workload, and is signed with the key that all gateways have. Neither is a
//! credential: whether the login may visit is asked all the while.

use std::sync::Arc;

use allot_bus_schemas::{Refusal, Visit, WorkloadLink};
use axum::{
    Json,
    extract::{Query, State, rejection::JsonRejection},
    http::{HeaderMap, Uri},
    response::{IntoResponse, Redirect, Response},
};
use hmac::{Hmac, Mac};
use serde::Deserialize;
use url::{Position, Url, form_urlencoded};

use super::visits::now;
use crate::{Gateway, browser, responses};

/// On the workload's host, and on the gateway's.
pub const ENTER_PATH: &str = "/.allot/enter";
pub const VISIT_PATH: &str = "/visit";

const COOKIE: &str = "allot-visit";
const TICKET: &str = "ticket";
const TICKET_MS: i64 = 60_000;
const COOKIE_MS: i64 = 12 * 3_600_000;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entering {
    ticket: String,
    path: String,
}

fn with_query(base: String, pairs: &[(&str, &str)]) -> String {
    format!(
        "{base}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
    )
}

impl Gateway {
    fn signer(&self, kind: &str, visit: &Visit, claim: &str) -> Option<Hmac<sha2::Sha256>> {
        let signer = Hmac::new_from_slice(self.key.as_bytes()).ok()?;
        Some(signer.chain_update(format!("{kind} {} {} {claim}", visit.workload_id, visit.port)))
    }

    fn issue(&self, kind: &str, visit: &Visit, login: &str, lifetime: i64) -> String {
        let claim = format!("{login}.{}", now() + lifetime);
        let signature = self
            .signer(kind, visit, &claim)
            .map(|signer| hex::encode(signer.finalize().into_bytes()));
        format!("{claim}.{}", signature.unwrap_or_default())
    }

    /// The login, and until when.
    fn holder(&self, kind: &str, visit: &Visit, text: &str) -> Option<(String, i64)> {
        let (claim, signature) = text.rsplit_once('.')?;
        self.signer(kind, visit, claim)?.verify_slice(&hex::decode(signature).ok()?).ok()?;
        let (login, until) = claim.split_once('.')?;
        Some((login.to_owned(), until.parse().ok().filter(|until| now() < *until)?))
    }

    pub(super) fn holder_of_cookie(
        &self,
        visit: &Visit,
        headers: &HeaderMap,
    ) -> Option<(String, i64)> {
        self.cookies(headers, COOKIE).find_map(|text| self.holder(COOKIE, visit, &text))
    }

    pub(super) fn send_for_ticket(&self, authority: &str, uri: &Uri) -> Response {
        let wanted = format!(
            "{}://{authority}{}",
            self.scheme(),
            uri.path_and_query().map_or("/", |own| own.as_str())
        );
        Redirect::to(&self.visit_url(&wanted)).into_response()
    }

    pub fn visit_url(&self, wanted: &str) -> String {
        with_query(format!("{}{VISIT_PATH}", self.url), &[("url", wanted)])
    }

    /// The ticket goes to the gateway's own scheme and port, whatever `wanted` has.
    pub fn link(&self, wanted: &str, login: &str) -> Result<String, Refusal> {
        let wrong =
            || Refusal::invalid("that is no workload's URL; `allot workload describe` shows them");
        let (wanted, mut link) =
            Url::parse(wanted).ok().zip(Url::parse(&self.url).ok()).ok_or_else(wrong)?;
        let visit = self.visit_at(wanted.host_str().unwrap_or_default()).ok_or_else(wrong)?;
        link.set_host(wanted.host_str()).map_err(|_| wrong())?;
        link.set_path(ENTER_PATH);
        let ticket = self.issue(TICKET, &visit, login, TICKET_MS);
        Ok(with_query(link.into(), &[(TICKET, &ticket), ("path", &wanted[Position::BeforePath..])]))
    }

    pub(super) fn enter(&self, visit: &Visit, uri: &Uri) -> Response {
        let Entering { ticket, path } =
            Query::try_from_uri(uri).map(|query| query.0).unwrap_or_default();
        let Some((login, _)) = self.holder(TICKET, visit, &ticket) else {
            return browser::problem(Refusal::unauthenticated(
                "This link is over a minute old; `allot workload open` makes another.",
            ));
        };
        let cookie = self.set_cookie(COOKIE, &self.issue(COOKIE, visit, &login, COOKIE_MS), None);
        ([cookie], Redirect::to(if browser::is_own_path(&path) { &path } else { "/" }))
            .into_response()
    }
}

pub async fn new_link(
    State(gateway): State<Arc<Gateway>>,
    headers: HeaderMap,
    body: Result<Json<WorkloadLink>, JsonRejection>,
) -> Response {
    let link = async {
        let caller = gateway.bearer(&headers).await?;
        let wanted = body.map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        gateway.link(&wanted.url, caller.login()).map(|url| WorkloadLink { url })
    };
    responses::json(link.await)
}
