//! Tests of signing in, access rules and the audit trail, through the command line and the gateway.

mod audit;
mod joining;
mod manifests;
mod providers;
pub mod secrets;
mod sign_in;
mod sso;
mod visibility;

use std::time::Duration;

use allot_client::http;
use serde_json::Value;

/// The gateway's answer to `GET /api/v1/me`.
struct IdentityReply {
    status: u16,
    body: Value,
}

/// Asks the gateway at `url` whom a bearer token belongs to.
fn identify(url: &str, token: &str) -> IdentityReply {
    let request = http::agent_for(url, Duration::from_secs(60))
        .get(format!("{url}/api/v1/me"))
        .header("Authorization", format!("Bearer {token}"))
        .config()
        .http_status_as_error(false)
        .build();
    let mut response = request.call().unwrap();
    IdentityReply {
        status: response.status().as_u16(),
        body: response.body_mut().read_json().unwrap(),
    }
}
