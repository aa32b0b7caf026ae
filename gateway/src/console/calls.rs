//! What the console's scripts ask for. Each call is JSON from the console's own origin, with its session's cookie.

use std::sync::Arc;

use allot_bus_schemas::{Action, Command, Query, Refusal, question};
use allot_client::{
    Client, new_command,
    secrets::{CLIENT_SECRET, JOIN_TOKEN, hash_secret, new_secret},
};
use axum::{
    Json,
    extract::{FromRequest, FromRequestParts, Request},
    response::Response,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use crate::{Gateway, api::MAX_PAGES, door::Source, responses};

pub struct Call<T> {
    gateway: Arc<Gateway>,
    client: Client,
    body: T,
}

impl<T: DeserializeOwned> FromRequest<Arc<Gateway>> for Call<T> {
    type Rejection = Response;

    async fn from_request(request: Request, gateway: &Arc<Gateway>) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let Ok(Source(origin)) = Source::from_request_parts(&mut parts, gateway).await;
        let read = async {
            gateway.check_same_origin(&parts.headers)?;
            let client = gateway.session_of(origin, &parts.headers).await?;
            let body = Json::from_request(Request::from_parts(parts, body), &()).await;
            Ok(Self {
                gateway: gateway.clone(),
                client,
                body: body.map_err(|own| Refusal::invalid(own.body_text()))?.0,
            })
        };
        read.await.map_err(responses::refuse)
    }
}

impl<T> Call<T> {
    async fn answer<R: Serialize>(
        &self,
        work: impl Future<Output = Result<R, Refusal>>,
    ) -> Response {
        let in_turn = async {
            let _turn = self.gateway.turns.take(self.client.login())?;
            work.await
        };
        responses::json(in_turn.await)
    }
}

/// History comes a page at a time, and all else whole.
pub async fn query(call: Call<Query>) -> Response {
    let Call { gateway, client, body: query } = &call;
    call.answer(async {
        match query.question.clone().and_then(|question| question.kind) {
            Some(list @ (question::Kind::List(_) | question::Kind::Usage(_))) => {
                let _turn = gateway.turns.for_heavy_work().await;
                client.in_cluster(&query.cluster).ask_within(list, MAX_PAGES).await
            }
            Some(report @ question::Kind::Consumption(_)) => {
                client.in_cluster(&query.cluster).ask_within(report, MAX_PAGES).await
            }
            _ => client.query(query).await,
        }
    })
    .await
}

pub async fn command(call: Call<Command>) -> Response {
    let Command { cluster, actions, expected_versions, .. } = call.body.clone();
    let command = Command { cluster, expected_versions, ..new_command(actions) };
    call.answer(call.client.send(&command)).await
}

/// From a manifest's text to its actions.
pub async fn manifest(call: Call<String>) -> Response {
    let read = || {
        allot_manifests::read(call.body.as_bytes())
            .map_err(|problem| problem.in_file("the manifest"))
    };
    let action = |manifest: allot_manifests::Manifest| match manifest.cluster.is_empty()
        && manifest.warnings.is_empty()
    {
        true => Ok(manifest.action),
        false => Err(Refusal::invalid(
            "it names a cluster, or has parts that Allot would leave out; use `allot apply`",
        )),
    };
    call.answer(async { read()?.into_iter().map(action).collect::<Result<Vec<Action>, _>>() }).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SecretKind {
    Password,
    Client,
    JoinToken,
}

/// A new secret, and the hash that a command takes.
pub async fn secret(call: Call<SecretKind>) -> Response {
    let hashed = |secret: String| (hash_secret(&secret), secret);
    call.answer(async {
        let (hash, secret) = match call.body {
            SecretKind::Password => call.gateway.new_password().await?,
            SecretKind::Client => hashed(new_secret(CLIENT_SECRET)?),
            SecretKind::JoinToken => hashed(new_secret(JOIN_TOKEN)?),
        };
        Ok(json!({"secret": secret, "hash": hash}))
    })
    .await
}
