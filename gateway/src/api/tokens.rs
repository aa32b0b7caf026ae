//! Bearer tokens for a client secret or a password. Each is a sign-in of its own, whose key is then forgotten.

use std::{collections::HashMap, sync::Arc};

use allot_bus_schemas::{ClientProof, Knock, Origin, PasswordProof, Refusal, SignIn, proof};
use allot_client::{Config, renewal};
use axum::{Json, body::Bytes, response::IntoResponse};
use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

use super::table::{Handler, JSON, Outcome, Table};
use crate::{Gateway, proxy::now};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Grant {
    AppToken,
    ClientCredentials,
    Password,
}

/// Run:ai's documents and clients spell the names in several ways.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct TokenRequest {
    #[serde(alias = "grant_type")]
    grant_type: Grant,
    #[serde(alias = "clientID", alias = "client_id", alias = "appID", alias = "appId", alias = "AppId")]
    client_id: Option<String>,
    #[serde(alias = "client_secret", alias = "appSecret", alias = "AppSecret")]
    client_secret: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Token {
    access_token: String,
    /// In seconds.
    expires_in: i64,
}

#[derive(Serialize, JsonSchema)]
struct OAuthToken {
    access_token: String,
    token_type: &'static str,
    expires_in: i64,
}

pub fn add(table: &mut Table) {
    let (request, reply, oauth) =
        (table.schema::<TokenRequest>(), table.schema::<Token>(), table.schema::<OAuthToken>());
    let of_json = Handler::Open(|gateway, origin, body| {
        async move { Ok(Json(issue(gateway, origin, serde_json::from_slice(&body)).await?).into_response()) }.boxed()
    });
    let route = table.raw("POST /token", "Get a token", of_json);
    (route.body, route.reply) = (Some((JSON, request.clone())), Some((JSON, reply)));

    let of_form = Handler::Open(|gateway, origin, body: Bytes| {
        async move {
            let fields: HashMap<_, _> = form_urlencoded::parse(&body).into_owned().collect();
            let Token { access_token, expires_in } =
                issue(gateway, origin, serde_json::to_value(fields).and_then(serde_json::from_value)).await?;
            Ok(Json(OAuthToken { access_token, token_type: "Bearer", expires_in }).into_response())
        }
        .boxed()
    });
    let route = table.raw("POST /api/v2/token", "Get a token, as in OAuth 2", of_form);
    (route.body, route.reply) = (Some(("application/x-www-form-urlencoded", request)), Some((JSON, oauth)));
}

async fn issue(gateway: Arc<Gateway>, origin: Origin, request: serde_json::Result<TokenRequest>) -> Outcome<Token> {
    // The parser's own message could repeat a secret.
    let wrong = || {
        Refusal::invalid(
            "give grantType client_credentials with clientId and clientSecret, or password with username and password",
        )
    };
    let proof = match request.map_err(|_| wrong())? {
        TokenRequest {
            grant_type: Grant::Password,
            username: Some(user),
            password: Some(password),
            client_id: None,
            client_secret: None,
        } => proof::Kind::Password(PasswordProof { user, password, new_password: String::new() }),
        TokenRequest {
            grant_type: Grant::AppToken | Grant::ClientCredentials,
            client_id: Some(client_id),
            client_secret: Some(client_secret),
            username: None,
            password: None,
        } => proof::Kind::Client(ClientProof { client_id, client_secret }),
        _ => return Err(wrong()),
    };
    let key = Config::with_new_key(Vec::new(), String::new());
    let sign_in = Some(SignIn { login: key.login()?, proof: Some(proof.into()) });
    gateway.knock(origin.clone(), Knock { sign_in, ..Knock::default() }).await?;
    let token = gateway.knock(origin, Knock { renew: Some(renewal(&key, true)?), ..Knock::default() }).await?;
    Ok(Token { access_token: token.jwt, expires_in: (token.expires_at - now()) / 1000 })
}
