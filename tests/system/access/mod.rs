//! Signing in, access rules and the audit trail, from outside.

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

/// `GET /api/v1/me`: the status and the body.
fn me(url: &str, token: &str) -> (u16, Value) {
    let request = http::agent_for(url, Duration::from_secs(60)).get(format!("{url}/api/v1/me"));
    let request = request
        .header("Authorization", format!("Bearer {token}"))
        .config()
        .http_status_as_error(false);
    let mut response = request.build().call().unwrap();
    (response.status().as_u16(), response.body_mut().read_json().unwrap())
}
