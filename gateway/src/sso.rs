//! Single sign-on in a browser: for the browser's own session, or on behalf of a command line.

use std::sync::Arc;

use allot_bus_schemas::{
    BeginSso, Knock, Origin, Refusal, SsoProof, credentials::SHOW_CODE, proof,
};
use allot_client::secrets::{hash_secret, new_secret};
use axum::{
    extract::{Query, State, rejection::QueryRejection},
    http::{HeaderMap, StatusCode},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
};
use cookie::time::Duration;
use serde::Deserialize;

use crate::{
    Gateway,
    browser::{Page, problem},
    door::Source,
};

/// Holds the verifier, from leaving for the identity provider until coming back.
const PENDING: &str = "allot-sign-in";
const PENDING_FOR: Duration = Duration::minutes(15);

/// How the state starts when the browser signs in for itself.
const OWN_STATE: &str = "web";

fn state_for(verifier: &str) -> String {
    format!("{OWN_STATE}.{}", hash_secret(verifier))
}

pub async fn start(State(gateway): State<Arc<Gateway>>, Source(origin): Source) -> Response {
    let started = async {
        let verifier = new_secret("")?;
        let begin_sso = Some(BeginSso { state: state_for(&verifier), verifier: verifier.clone() });
        let url =
            gateway.knock(origin, Knock { begin_sso, ..Knock::default() }).await?.authorization_url;
        Ok(([gateway.set_cookie(PENDING, &verifier, Some(PENDING_FOR))], Redirect::to(&url))
            .into_response())
    };
    started.await.unwrap_or_else(problem)
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Returned {
    code: String,
    state: String,
    error: String,
}

pub async fn callback(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    headers: HeaderMap,
    query: Result<Query<Returned>, QueryRejection>,
) -> Response {
    let Returned { code, state, error } = query.map(|query| query.0).unwrap_or_default();
    let purpose = state.split('.').next().unwrap_or_default();
    if let Ok(port) = purpose.parse::<u16>() {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("code", &code), ("state", &state), ("error", &error)])
            .finish();
        return Redirect::to(&format!("http://127.0.0.1:{port}/?{query}")).into_response();
    }
    if code.is_empty() {
        // Anyone can make a link here, so no more than an error's code is repeated.
        let word: String =
            error.chars().take_while(|c| c.is_ascii_lowercase() || *c == '_').take(40).collect();
        return problem(Refusal::unauthenticated(format!(
            "The identity provider did not sign you in ({word}); try again."
        )));
    }
    if purpose == SHOW_CODE {
        return Page { code: Some(code), ..Page::default() }.send(StatusCode::OK);
    }
    match gateway.cookie(&headers, PENDING).filter(|verifier| state_for(verifier) == state) {
        Some(verifier) => {
            finish(&gateway, origin, SsoProof { code, verifier }).await.unwrap_or_else(problem)
        }
        None => problem(Refusal::invalid(format!(
            "This sign-in is too old, or did not begin here; begin again at {}.",
            gateway.url
        ))),
    }
}

async fn finish(gateway: &Gateway, origin: Origin, proof: SsoProof) -> Result<Response, Refusal> {
    let cookies = [
        gateway.begin_session(origin, proof::Kind::Sso(proof)).await?,
        gateway.set_cookie(PENDING, "", Some(Duration::ZERO)),
    ];
    Ok((AppendHeaders(cookies), Redirect::to("/")).into_response())
}
