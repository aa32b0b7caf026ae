//! The reverse proxy, which passes requests to workloads through tunnels to their nodes.
//!
//! A request takes these steps:
//!
//! 1. [`target`] reads which workload it is for. Any other request goes to the gateway's routes.
//! 2. [`credential`] takes its bearer token, or the cookie that [`tickets`] gave the browser.
//! 3. [`access`] asks the projections service whether that caller may reach the workload.
//! 4. [`headers`] removes what the workload must not see.
//! 5. [`forward`] picks a pod from the [`pool`], and streams the request and its response.
//!
//! A workload's pages are not trusted, so they never run in the gateway's origin. A browser comes
//! to a host name that belongs to one port of one workload, with a cookie that is valid only there.
//! An API client may come to the gateway's own host instead. There only a bearer token counts, and
//! a response can neither run a script nor set a cookie.

mod access;
mod backend;
mod credential;
mod forward;
mod headers;
mod load;
mod pool;
mod signer;
mod target;
mod tickets;

use std::sync::Arc;

pub use access::AccessCache;
use allot_bus_schemas::{ErrorCode, Refusal};
use axum::{
    extract::{Request, State},
    http::{Method, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Redirect, Response},
};
pub use load::report_load;
pub use pool::Pools;
pub use signer::Signer;
use target::{Addressing, Target};
pub use tickets::create_link;

use crate::{Gateway, browser::error_page, responses};

/// Middleware that serves the requests for workloads, and leaves all others to `next`.
pub async fn intercept(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
    next: Next,
) -> Response {
    let (parts, body) = request.into_parts();
    let Some(target) = gateway.target_of(&parts) else {
        return next.run(Request::from_parts(parts, body)).await;
    };

    // When a browser loads a page, this is the page's URL.
    let mut page_url = None;
    if let Addressing::WorkloadHost { authority } = &target.addressing {
        if parts.uri.path() == tickets::REDEEM_PATH {
            let response = gateway.redeem_ticket(&target.visit, &parts.uri);
            return responses::add_security_headers(response).await;
        }
        if is_page_load(&parts) {
            let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
            page_url = Some(format!("{}://{authority}{path}", gateway.scheme()));
        }
    }

    let refusal = match serve(&gateway, target, Request::from_parts(parts, body)).await {
        Ok(response) => return response,
        Err(refusal) => refusal,
    };
    let response = match page_url {
        Some(url) if refusal.code() == ErrorCode::Unauthenticated => {
            Redirect::to(&gateway.open_workload_url(&url)).into_response()
        }
        Some(_) => error_page(refusal),
        None => responses::refuse(refusal),
    };
    responses::add_security_headers(response).await
}

fn is_page_load(parts: &Parts) -> bool {
    let accept = parts.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    parts.method == Method::GET && accept.is_some_and(|types| types.contains("text/html"))
}

async fn serve(
    gateway: &Arc<Gateway>,
    target: Target,
    request: Request,
) -> Result<Response, Refusal> {
    let (mut parts, body) = request.into_parts();
    let credential = gateway.take_credential(&target, &mut parts)?;
    let Target { addressing, cluster, visit } = target;
    let admission = gateway.admit(cluster, visit, credential).await?;
    headers::rewrite_request(gateway, &addressing, &mut parts)?;
    let request = Request::from_parts(parts, body);
    let mut response = forward::forward(gateway, admission, request).await?;
    headers::rewrite_response(&addressing, &mut response);
    Ok(response)
}
