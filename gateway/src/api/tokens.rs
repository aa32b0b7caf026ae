//! Bearer tokens for a client secret or a password. Each is a sign-in of its own, whose key is then forgotten.

use allot_bus_schemas::{ClientProof, Knock, Origin, PasswordProof, Refusal, SignIn, proof};
use allot_client::{Config, renewal};
use axum::{Json, response::IntoResponse};
use futures_util::FutureExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    oauth,
    table::{Handler, JSON, Outcome, Table},
};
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

pub fn add(table: &mut Table) {
    let request = table.schema::<TokenRequest>();
    let reply = table.schema::<Token>();
    let oauth_reply = table.schema::<oauth::Token>();
    let of_json = Handler::Open(|gateway, origin, _, body| {
        async move {
            let proof = serde_json::from_slice(&body).ok().and_then(TokenRequest::into_proof);
            // The parser's own message could repeat a secret.
            let proof = proof.ok_or_else(|| Refusal::invalid(
                "give grantType client_credentials with clientId and clientSecret, or password with username and password",
            ))?;
            Ok(Json(issue(&gateway, origin, proof).await?).into_response())
        }
        .boxed()
    });
    let route = table.raw("POST /token", "Get a token", of_json);
    (route.body, route.reply) = (Some((JSON, request.clone())), Some((JSON, reply)));

    let of_form = Handler::Open(|gateway, origin, headers, body| {
        async move { Ok(oauth::answer(&gateway, origin, &headers, &body).await) }.boxed()
    });
    let route = table.raw("POST /api/v2/token", "Get a token, as in OAuth 2", of_form);
    (route.body, route.reply) =
        (Some(("application/x-www-form-urlencoded", request)), Some((JSON, oauth_reply)));
}

impl TokenRequest {
    fn into_proof(self) -> Option<proof::Kind> {
        let client = (self.client_id, self.client_secret);
        let user = (self.username, self.password);
        match (self.grant_type, client, user) {
            (Grant::Password, (None, None), (Some(user), Some(password))) => {
                Some(proof::Kind::Password(PasswordProof {
                    user,
                    password,
                    new_password: String::new(),
                }))
            }
            (
                Grant::AppToken | Grant::ClientCredentials,
                (Some(client_id), Some(client_secret)),
                (None, None),
            ) => Some(proof::Kind::Client(ClientProof { client_id, client_secret })),
            _ => None,
        }
    }
}

pub(super) async fn issue(gateway: &Gateway, origin: Origin, proof: proof::Kind) -> Outcome<Token> {
    let key = Config::with_new_key(Vec::new(), String::new());
    let sign_in = Some(SignIn { login: key.login()?, proof: Some(proof.into()) });
    gateway.knock(origin.clone(), Knock { sign_in, ..Knock::default() }).await?;
    let token = gateway
        .knock(origin, Knock { renew: Some(renewal(&key, true)?), ..Knock::default() })
        .await?;
    Ok(Token { access_token: token.jwt, expires_in: (token.expires_at - now()) / 1000 })
}
