//! Passing requests on to workloads, through tunnels to their nodes.
//!
//! A browser comes to a host name of the workload's own, with a cookie that is good for nothing else. An API client may
//! come to the gateway's own host, where only a bearer token counts and no reply can run a script or set a cookie.

mod backend;
mod forward;
mod headers;
mod load;
mod pool;
pub mod tickets;
mod visits;

use std::sync::Arc;

use allot_bus_schemas::{
    ErrorCode, Refusal, Visit,
    sites::{SERVE_PATH, WORKLOAD_HEADER, read_label},
};
use axum::{
    extract::{FromRequestParts, Request, State},
    http::{HeaderMap, Method, header, request::Parts},
    middleware::Next,
    response::Response,
};
pub use load::report;
pub use pool::Pools;
use visits::Proof;
pub use visits::{Visits, now};

use crate::{Gateway, browser, callers::bearer_token, door::Source, responses};

/// How a request names its workload.
enum Way {
    /// With the host and port that the browser has.
    OwnHost(String),
    /// With what was before the workload's own path.
    Shared(String),
}

pub async fn intercept(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, body) = request.into_parts();
    let Some((way, cluster, visit)) = gateway.addressee(&parts) else {
        return next.run(Request::from_parts(parts, body)).await;
    };
    let Ok(Source(origin)) = Source::from_request_parts(&mut parts, &gateway).await;
    if let (Way::OwnHost(_), tickets::ENTER_PATH) = (&way, parts.uri.path()) {
        return responses::guard(gateway.enter(&visit, &parts.uri)).await;
    }
    let is_page = matches!(way, Way::OwnHost(_))
        && parts.method == Method::GET
        && accepts_html(&parts.headers);
    let (uri, authority) = (parts.uri.clone(), authority_of(&parts).to_owned());
    let outcome = async {
        let proof = gateway.take_proof(&way, &visit, &mut parts)?;
        let admission = gateway.admit(cluster, visit, proof).await?;
        headers::for_workload(&gateway, &way, &origin.address, &mut parts)?;
        let mut response =
            forward::forward(&gateway, admission, Request::from_parts(parts, body)).await?;
        headers::for_client(&way, &mut response);
        Ok::<_, Refusal>(response)
    };
    let refused = match outcome.await {
        Ok(response) => return response,
        Err(refusal) if is_page && refusal.code() == ErrorCode::Unauthenticated => {
            gateway.send_for_ticket(&authority, &uri)
        }
        Err(refusal) if is_page => browser::problem(refusal),
        Err(refusal) => responses::refuse(refusal),
    };
    responses::guard(refused).await
}

fn accepts_html(headers: &HeaderMap) -> bool {
    headers
        .get(header::ACCEPT)
        .and_then(|value| value.to_str().ok())
        .is_some_and(|value| value.contains("text/html"))
}

fn authority_of(parts: &Parts) -> &str {
    let stated = parts.uri.authority().map(|own| own.as_str());
    stated.or_else(|| parts.headers.get(header::HOST)?.to_str().ok()).unwrap_or_default()
}

impl Gateway {
    pub fn scheme(&self) -> &str {
        self.url.split(':').next().unwrap_or_default()
    }

    fn visit_at(&self, authority: &str) -> Option<Visit> {
        let host = authority.split(':').next()?.to_ascii_lowercase();
        let (label, domain) = host.split_once('.')?;
        read_label(label).filter(|_| Some(domain) == self.workload_domain.as_deref())
    }

    /// With the cluster. `None` if the request is for the gateway itself.
    fn addressee(&self, parts: &Parts) -> Option<(Way, String, Visit)> {
        if let Some(visit) = self.visit_at(authority_of(parts)) {
            return Some((Way::OwnHost(authority_of(parts).to_owned()), String::new(), visit));
        }
        let (prefix, names): (_, Vec<_>) = match parts.headers.get(WORKLOAD_HEADER) {
            Some(stated) => {
                (String::new(), stated.to_str().unwrap_or_default().splitn(3, '/').collect())
            }
            None => {
                let names: Vec<_> =
                    parts.uri.path().strip_prefix(SERVE_PATH)?.split('/').take(3).collect();
                (format!("{SERVE_PATH}{}", names.join("/")), names)
            }
        };
        let [name, project, cluster] = [1, 2, 3].map(|place| {
            names.len().checked_sub(place).map_or("", |place| names[place]).to_owned()
        });
        Some((Way::Shared(prefix), cluster, Visit { project, name, ..Visit::default() }))
    }

    /// A token that is not Allot's is left for the workload.
    fn take_proof(&self, way: &Way, visit: &Visit, parts: &mut Parts) -> Result<Proof, Refusal> {
        if let Some(config) =
            bearer_token(&parts.headers).and_then(|token| self.config_with(token).ok())
        {
            parts.headers.remove(header::AUTHORIZATION);
            return Ok(Proof::Token(Box::new(config)));
        }
        let Way::OwnHost(authority) = way else { return Ok(Proof::None) };
        let Some((login, until)) = self.holder_of_cookie(visit, &parts.headers) else {
            return Ok(Proof::None);
        };
        // Other workloads are on the same site, so the browser sends the cookie with their pages' requests too.
        let has = |name: &str, wanted: &dyn Fn(&str) -> bool| {
            parts.headers.get(name).map(|value| value.to_str().is_ok_and(wanted))
        };
        let is_own = has("origin", &|origin| {
            origin.strip_prefix(self.scheme()).and_then(|rest| rest.strip_prefix("://"))
                == Some(authority)
        });
        let is_link = parts.method == Method::GET
            && has("sec-fetch-dest", &|kind| kind == "document") == Some(true);
        if is_own == Some(false)
            || (!is_link
                && has("sec-fetch-site", &|site| ["same-origin", "none"].contains(&site))
                    == Some(false))
        {
            return Err(Refusal::forbidden(
                "that came from another site's page; open the workload's own URL",
            ));
        }
        Ok(Proof::Cookie(login, until))
    }
}
