//! Gives out bearer tokens for a client secret or a password.
//!
//! For each request, the gateway makes a new key pair, signs it in as the caller, and gets a token
//! for it. It then discards the private key, so the token cannot be renewed.

use allot_bus_schemas::{ClientProof, Origin, PasswordProof, Refusal, proof};
use axum::{
    Json,
    http::Method,
    response::{IntoResponse, Response},
};
use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    oauth,
    table::{Content, Handler, Outcome, Table},
};
use crate::{Gateway, now_ms};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Grant {
    AppToken,
    ClientCredentials,
    Password,
}

/// The other spellings that Run:ai's documents and clients have for these fields work too.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct TokenRequest {
    #[serde(alias = "grant_type")]
    grant_type: Grant,
    #[serde(
        alias = "clientID",
        alias = "client_id",
        alias = "appID",
        alias = "appId",
        alias = "AppId"
    )]
    client_id: Option<String>,
    #[serde(alias = "client_secret", alias = "appSecret", alias = "AppSecret")]
    client_secret: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Token {
    pub access_token: String,
    /// In seconds.
    pub expires_in: i64,
}

pub fn add_routes(table: &mut Table) {
    let request = table.schema::<TokenRequest>();
    let reply = table.schema::<Token>();
    let oauth_reply = table.schema::<oauth::Token>();

    let json_handler = Handler::Public(|gateway, origin, _, body| {
        async move { answer_json(&gateway, origin, &body).await }.boxed()
    });
    let route = table.raw(Method::POST, "/token", "Get a token", json_handler);
    route.body = Some(Content::json(request.clone()));
    route.reply = Some(Content::json(reply));

    let form_handler = Handler::Public(|gateway, origin, headers, body| {
        async move { Ok(oauth::answer(&gateway, origin, &headers, &body).await) }.boxed()
    });
    let route =
        table.raw(Method::POST, "/api/v2/token", "Get a token, as in OAuth 2", form_handler);
    route.body = Some(Content { media_type: "application/x-www-form-urlencoded", schema: request });
    route.reply = Some(Content::json(oauth_reply));
}

async fn answer_json(gateway: &Gateway, origin: Origin, body: &[u8]) -> Outcome<Response> {
    // The parser's error is not passed on, because it could quote a secret.
    let request = serde_json::from_slice(body).ok();
    let Some(proof) = request.and_then(TokenRequest::into_proof) else {
        return Err(Refusal::invalid(
            "give grantType client_credentials with clientId and clientSecret, or password with \
             username and password",
        ));
    };
    Ok(Json(issue(gateway, origin, proof).await?).into_response())
}

impl TokenRequest {
    /// Returns the caller's proof of identity: a password or a client secret. Returns `None` unless
    /// the request has exactly the fields that its grant needs.
    fn into_proof(self) -> Option<proof::Kind> {
        let has_client = self.client_id.is_some() || self.client_secret.is_some();
        let has_user = self.username.is_some() || self.password.is_some();
        match self.grant_type {
            Grant::Password if !has_client => Some(password_proof(self.username?, self.password?)),
            Grant::AppToken | Grant::ClientCredentials if !has_user => {
                Some(proof::Kind::Client(ClientProof {
                    client_id: self.client_id?,
                    client_secret: self.client_secret?,
                }))
            }
            _ => None,
        }
    }
}

pub(super) fn password_proof(user: String, password: String) -> proof::Kind {
    proof::Kind::Password(PasswordProof { user, password, new_password: String::new() })
}

/// Signs in with a new key, and asks for a bearer token for that sign-in.
pub(super) async fn issue(gateway: &Gateway, origin: Origin, proof: proof::Kind) -> Outcome<Token> {
    let key = gateway.sign_in_new_key(origin.clone(), proof).await?;
    let token = gateway.request_bearer_token(origin, &key).await?;
    Ok(Token { access_token: token.jwt, expires_in: (token.expires_at - now_ms()) / 1000 })
}
