//! The routes that the console's scripts call. A call is JSON, comes from the console's own origin,
//! and carries the session's cookie.

use std::sync::Arc;

use allot_bus_schemas::{Action, Command, Query, Refusal, limits::MIB, question};
use allot_client::{
    Client, new_command,
    secrets::{CLIENT_SECRET, JOIN_TOKEN, hash_secret, new_secret},
};
use axum::{
    Json,
    extract::{FromRequest, Request},
    response::Response,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Gateway,
    api::{MAX_PAGES, read_body},
    responses,
};

/// A body this large is read only once the session has been checked.
pub const MAX_CALL_BYTES: usize = MIB;

/// A request whose origin and session have been checked.
pub struct Call<T> {
    gateway: Arc<Gateway>,
    /// The connection to the bus in the user's name.
    client: Client,
    body: T,
}

impl<T: DeserializeOwned> FromRequest<Arc<Gateway>> for Call<T> {
    type Rejection = Response;

    async fn from_request(request: Request, gateway: &Arc<Gateway>) -> Result<Self, Response> {
        Self::read(request, gateway).await.map_err(responses::refuse)
    }
}

impl<T: DeserializeOwned> Call<T> {
    async fn read(request: Request, gateway: &Arc<Gateway>) -> Result<Self, Refusal> {
        let (parts, body) = request.into_parts();
        gateway.check_same_origin(&parts.headers)?;
        let client = gateway.session_client(gateway.origin_of(&parts), &parts.headers).await?;
        let body = read_body(body, MAX_CALL_BYTES).await?;
        let Json(body) = Json::from_request(Request::from_parts(parts, body.into()), &())
            .await
            .map_err(|rejection| Refusal::invalid(rejection.body_text()))?;
        Ok(Self { gateway: gateway.clone(), client, body })
    }

    /// Runs `work` under the same rate limits as the REST API, and replies with its result.
    async fn respond<R: Serialize>(
        &self,
        work: impl Future<Output = Result<R, Refusal>>,
    ) -> Response {
        match self.gateway.throttle.admit(self.client.login()) {
            Ok(_permit) => responses::json(work.await),
            Err(refusal) => responses::refuse(refusal),
        }
    }
}

/// Answers a query. The history is returned a page at a time. For lists and usage reports, the
/// gateway gathers all the pages.
pub async fn query(call: Call<Query>) -> Response {
    let Call { gateway, client, body: query } = &call;
    call.respond(async {
        match query.question.clone().and_then(|question| question.kind) {
            Some(list @ (question::Kind::List(_) | question::Kind::Usage(_))) => {
                let _permit = gateway.throttle.wait_for_heavy_permit().await;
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
    call.respond(call.client.send(&command)).await
}

/// Parses the text of a manifest file, and returns its actions without sending them.
pub async fn manifest(call: Call<String>) -> Response {
    call.respond(async { read_actions(&call.body) }).await
}

fn read_actions(text: &str) -> Result<Vec<Action>, Refusal> {
    let manifests = allot_manifests::read(text.as_bytes())
        .map_err(|problem| problem.in_file("the manifest"))?;
    let mut actions = Vec::new();
    for manifest in manifests {
        if !manifest.cluster.is_empty() || !manifest.warnings.is_empty() {
            return Err(Refusal::invalid(
                "it names a cluster, or has parts that Allot would leave out; use `allot apply`",
            ));
        }
        actions.push(manifest.action);
    }
    Ok(actions)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SecretKind {
    Password,
    Client,
    JoinToken,
}

#[derive(Serialize)]
struct NewSecret {
    /// The console shows this to the user.
    secret: String,
    /// The console sends this in a command.
    hash: String,
}

impl NewSecret {
    fn with_prefix(prefix: &str) -> Result<Self, Refusal> {
        let secret = new_secret(prefix)?;
        Ok(Self { hash: hash_secret(&secret), secret })
    }
}

/// Generates a secret and its hash. Nothing is stored.
pub async fn secret(call: Call<SecretKind>) -> Response {
    call.respond(async {
        match call.body {
            SecretKind::Password => {
                let (hash, secret) = call.gateway.new_password().await?;
                Ok(NewSecret { secret, hash })
            }
            SecretKind::Client => NewSecret::with_prefix(CLIENT_SECRET),
            SecretKind::JoinToken => NewSecret::with_prefix(JOIN_TOKEN),
        }
    })
    .await
}
