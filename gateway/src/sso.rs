//! The browser's part of single sign-on, for its own session or on behalf of a command line.
//!
//! The identity provider sends every browser back to [`callback`]. The part of `state` before the
//! first dot says who began the sign-in:
//!
//! - A port number: `allot login` listens on that port of the browser's machine, and the browser is
//!   redirected there with the code.
//! - [`SHOW_CODE`]: the page shows the code, for the user to paste into `allot login`.
//! - Anything else: the browser began at [`start`]. The rest of `state` must be the hash of the
//!   verifier in its cookie, so an attacker cannot make someone else's browser finish a sign-in
//!   that the attacker began.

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
    browser::{Page, error_page},
    origin::RequestOrigin,
};

/// The cookie that holds the verifier, a random secret, while the browser is at the identity
/// provider.
const VERIFIER_COOKIE: &str = "allot-sign-in";
const VERIFIER_COOKIE_MAX_AGE: Duration = Duration::minutes(15);

/// The first part of `state` when the browser signs in for itself.
const BROWSER_STATE_PREFIX: &str = "web";

const MAX_ERROR_CODE_CHARACTERS: usize = 40;

fn state_for(verifier: &str) -> String {
    format!("{BROWSER_STATE_PREFIX}.{}", hash_secret(verifier))
}

/// Sends the browser to the identity provider.
pub async fn start(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
) -> Response {
    redirect_to_provider(&gateway, origin).await.unwrap_or_else(error_page)
}

async fn redirect_to_provider(gateway: &Gateway, origin: Origin) -> Result<Response, Refusal> {
    let verifier = new_secret("")?;
    let begin_sso = Some(BeginSso { state: state_for(&verifier), verifier: verifier.clone() });
    let answer = gateway.authenticate(origin, Knock { begin_sso, ..Knock::default() }).await?;
    let cookie = gateway.set_cookie(VERIFIER_COOKIE, &verifier, Some(VERIFIER_COOKIE_MAX_AGE));
    Ok(([cookie], Redirect::to(&answer.authorization_url)).into_response())
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct CallbackQuery {
    code: String,
    state: String,
    error: String,
}

pub async fn callback(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    headers: HeaderMap,
    query: Result<Query<CallbackQuery>, QueryRejection>,
) -> Response {
    // A malformed query is refused below, as one that has no code.
    let CallbackQuery { code, state, error } = query.map(|query| query.0).unwrap_or_default();
    let state_prefix = state.split('.').next().unwrap_or_default();
    if let Ok(port) = state_prefix.parse::<u16>() {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("code", &code), ("state", &state), ("error", &error)])
            .finish();
        return Redirect::to(&format!("http://127.0.0.1:{port}/?{query}")).into_response();
    }
    if code.is_empty() {
        return error_page(Refusal::unauthenticated(format!(
            "The identity provider did not sign you in ({}); try again.",
            error_code(&error)
        )));
    }
    if state_prefix == SHOW_CODE {
        return Page { code: Some(code), ..Page::default() }.respond(StatusCode::OK);
    }
    match gateway.cookie(&headers, VERIFIER_COOKIE) {
        Some(verifier) if state_for(&verifier) == state => {
            finish(&gateway, origin, SsoProof { code, verifier }).await.unwrap_or_else(error_page)
        }
        _ => error_page(Refusal::invalid(format!(
            "This sign-in is too old, or did not begin here; begin again at {}.",
            gateway.url
        ))),
    }
}

/// Keeps only a leading code such as `access_denied`. Anyone can make a link to the callback, and
/// could otherwise put their own text on the gateway's page.
fn error_code(error: &str) -> String {
    error
        .chars()
        .take_while(|character| character.is_ascii_lowercase() || *character == '_')
        .take(MAX_ERROR_CODE_CHARACTERS)
        .collect()
}

async fn finish(gateway: &Gateway, origin: Origin, proof: SsoProof) -> Result<Response, Refusal> {
    let cookies = [
        gateway.begin_session(origin, proof::Kind::Sso(proof)).await?,
        gateway.remove_cookie(VERIFIER_COOKIE),
    ];
    Ok((AppendHeaders(cookies), Redirect::to("/")).into_response())
}
