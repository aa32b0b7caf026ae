//! Signs a browser in with a password, or with the single-use link that `allot console` prints.

use std::sync::Arc;

use allot_bus_schemas::{
    CreateLogin, ErrorCode, Origin, PasswordProof, Refusal, SignOut, action::Kind,
    credentials::MAX_DELEGATION_SECONDS, proof,
};
use allot_client::{Config, new_command};
use axum::{
    Form,
    extract::{
        Query, State,
        rejection::{FormRejection, QueryRejection},
    },
    http::HeaderMap,
    response::{IntoResponse, Redirect, Response},
};
use serde::Deserialize;

use crate::{
    Gateway,
    browser::{Page, SignInForm, is_local_path},
    origin::RequestOrigin,
    responses::status_of,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SubmittedForm {
    user: String,
    password: String,
    new_password: String,
    /// The new password, typed a second time.
    repeated: String,
    next: String,
}

pub async fn with_password(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    headers: HeaderMap,
    form: Result<Form<SubmittedForm>, FormRejection>,
) -> Response {
    // A malformed form counts as an empty one, which fails to sign in and is shown again.
    let SubmittedForm { user, password, new_password, repeated, next } =
        form.map(|form| form.0).unwrap_or_default();
    let next = if is_local_path(&next) { next } else { "/".into() };
    let is_changing_password = !new_password.is_empty();
    let session_cookie = async {
        gateway.check_same_origin(&headers)?;
        if new_password != repeated {
            return Err(Refusal::invalid("The two new passwords differ; type them again."));
        }
        let proof = PasswordProof { user: user.clone(), password, new_password };
        gateway.begin_session(origin, proof::Kind::Password(proof)).await
    };
    match session_cookie.await {
        Ok(cookie) => ([cookie], Redirect::to(&next)).into_response(),
        Err(refusal) => {
            let must_change = is_changing_password || refusal.field == "newPassword";
            let form = Some(SignInForm { next, user, must_change });
            let page = Page { form, problem: Some(refusal.message.clone()), code: None };
            page.respond(status_of(&refusal))
        }
    }
}

/// Handles `GET /sign-in`, which a browser may send when its user reloads a failed sign-in.
pub async fn redirect_to_front_page() -> Redirect {
    Redirect::to("/")
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LinkQuery {
    /// The seed (private key) of a login that was made for this link. A login is a key that stands
    /// for a user on the bus.
    key: String,
}

pub async fn with_link(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    headers: HeaderMap,
    query: Result<Query<LinkQuery>, QueryRejection>,
) -> Response {
    // A malformed query leaves the key empty, which is refused like any other bad key.
    let link_seed = query.map(|query| query.0.key).unwrap_or_default();
    match redeem_link(&gateway, origin, &headers, &link_seed).await {
        Ok(seed) => ([gateway.set_session_cookie(&seed)], Redirect::to("/")).into_response(),
        Err(refusal) => {
            Page::sign_in("/", Some(refusal.message.clone())).respond(status_of(&refusal))
        }
    }
}

/// Returns the seed of a new login for the browser. One command creates that login and ends the
/// link's login, so the link cannot work twice.
async fn redeem_link(
    gateway: &Gateway,
    origin: Origin,
    headers: &HeaderMap,
    link_seed: &str,
) -> Result<String, Refusal> {
    // Without this check, any site could sign its readers in to an account of its choosing.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "none" && site != "same-origin") {
        return Err(Refusal::forbidden(
            "Another site sent you to this link. If it is yours, paste it into the address bar.",
        ));
    }
    let browser_key = Config::with_new_key(Vec::new(), String::new());
    let create =
        CreateLogin { login: browser_key.login()?, valid_for_seconds: MAX_DELEGATION_SECONDS };
    let command = new_command([Kind::CreateLogin(create), Kind::SignOut(SignOut {})]);
    let client = gateway.client_for_seed(origin, link_seed).await.map_err(explain_link_failure)?;
    client.send(&command).await.map_err(explain_link_failure)?;
    Ok(browser_key.seed)
}

/// Unless the cluster itself is in trouble, a failure means that the link's login is gone.
fn explain_link_failure(refusal: Refusal) -> Refusal {
    match refusal.code() {
        ErrorCode::Busy | ErrorCode::Unavailable | ErrorCode::NoSpace => refusal,
        _ => Refusal::unauthenticated(
            "This link has been used, or is too old; `allot console` makes another.",
        ),
    }
}
