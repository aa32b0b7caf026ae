//! Signing a browser in with a password, or with a link that works once.

use std::sync::Arc;

use allot_bus_schemas::{
    CreateLogin, ErrorCode, PasswordProof, Refusal, SignOut, action::Kind,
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
    browser::{Page, SignInForm, is_own_path},
    door::Source,
    responses::status_of,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filled {
    user: String,
    password: String,
    new_password: String,
    repeated: String,
    next: String,
}

pub async fn with_password(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    headers: HeaderMap,
    form: Result<Form<Filled>, FormRejection>,
) -> Response {
    let Filled { user, password, new_password, repeated, next } =
        form.map(|form| form.0).unwrap_or_default();
    let (next, is_changing) =
        (if is_own_path(&next) { next } else { "/".into() }, !new_password.is_empty());
    let signed_in = async {
        gateway.check_same_origin(&headers)?;
        if new_password != repeated {
            return Err(Refusal::invalid("The two new passwords differ; type them again."));
        }
        gateway
            .begin_session(
                origin,
                proof::Kind::Password(PasswordProof { user: user.clone(), password, new_password }),
            )
            .await
    };
    match signed_in.await {
        Ok(cookie) => ([cookie], Redirect::to(&next)).into_response(),
        Err(refusal) => {
            let form = Some(SignInForm {
                next,
                user,
                must_change: is_changing || refusal.field == "newPassword",
            });
            Page { form, problem: Some(refusal.message.clone()), code: None }
                .send(status_of(&refusal))
        }
    }
}

/// For whoever reloads the page of a sign-in that failed.
pub async fn leave() -> Redirect {
    Redirect::to("/")
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Link {
    key: String,
}

/// One command makes the browser's login and ends the link's, so the link cannot work twice.
pub async fn with_link(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    headers: HeaderMap,
    link: Result<Query<Link>, QueryRejection>,
) -> Response {
    let signed_in = async {
        // Or any site could make its visitors act as someone else.
        if headers.get("sec-fetch-site").is_some_and(|from| from != "none" && from != "same-origin")
        {
            return Err(Refusal::forbidden(
                "Another site sent you to this link. If it is yours, paste it into the address bar.",
            ));
        }
        let (key, own) = (
            link.map(|link| link.0.key).unwrap_or_default(),
            Config::with_new_key(Vec::new(), String::new()),
        );
        let create = CreateLogin { login: own.login()?, valid_for_seconds: MAX_DELEGATION_SECONDS };
        let command = new_command([Kind::CreateLogin(create), Kind::SignOut(SignOut {})]);
        async { gateway.session(origin, &key).await?.send(&command).await }.await.map_err(
            |refusal| match refusal.code() {
                ErrorCode::Busy | ErrorCode::Unavailable | ErrorCode::NoSpace => refusal,
                _ => Refusal::unauthenticated(
                    "This link has been used, or is too old; `allot console` makes another.",
                ),
            },
        )?;
        Ok(gateway.session_cookie(&own.seed))
    };
    match signed_in.await {
        Ok(cookie) => ([cookie], Redirect::to("/")).into_response(),
        Err(refusal) => Page::form("/", Some(refusal.message.clone())).send(status_of(&refusal)),
    }
}
