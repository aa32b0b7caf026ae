//! Forwards sign-ins and renewals to the control service, which checks them.
//!
//! Their senders have no credentials for the bus yet, so the gateway sends each in its own name, as
//! an authentication request (a [`Knock`]), and adds the client's address.

use std::{sync::Arc, time::Duration};

use allot_bus_schemas::{
    BeginSso, Credentials, Knock, Origin, Refusal, RenewCredentials, SignIn,
    credentials::CALLBACK_PATH, limits::KIB, proof, subjects::Verb,
};
use allot_client::{Config, renewal};
use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::StatusCode,
    response::Response,
};
use prost::Message;
use tokio::sync::Semaphore;

use crate::{Gateway, MAX_BODY_BYTES, origin::RequestOrigin, responses};

/// The limit for each kind of request in [`Permits`]. Anyone may send them, and each costs the
/// cluster some work.
const MAX_CONCURRENT_REQUESTS: usize = 64;

/// Long enough for the control service to wait for an identity provider.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Bounds the work that unauthenticated clients can cause. Each kind has separate permits, so that
/// a flood of sign-ins does not cut off those who are signed in.
pub struct Permits {
    sign_ins: Semaphore,
    renewals: Semaphore,
    /// The proxy holds one of these while the bus checks a token.
    pub token_checks: Semaphore,
}

impl Default for Permits {
    fn default() -> Self {
        Self {
            sign_ins: Semaphore::new(MAX_CONCURRENT_REQUESTS),
            renewals: Semaphore::new(MAX_CONCURRENT_REQUESTS),
            token_checks: Semaphore::new(MAX_CONCURRENT_REQUESTS),
        }
    }
}

impl Gateway {
    /// Sends an authentication request to the control service, and returns its answer.
    pub async fn authenticate(
        &self,
        origin: Origin,
        mut request: Knock,
    ) -> Result<Credentials, Refusal> {
        if !self.client.is_connected() {
            return Err(Refusal::unavailable(
                "the gateway cannot reach the bus; check that the cluster is up, and try again",
            ));
        }
        let permits = &self.authentication_permits;
        let semaphore = if request.renew.is_some() { &permits.renewals } else { &permits.sign_ins };
        let _permit = semaphore.try_acquire().map_err(|_| {
            Refusal::busy("the gateway has too many requests for credentials; try again shortly")
        })?;

        request.origin = Some(origin);
        request.redirect_url = format!("{}{CALLBACK_PATH}", self.url);
        let mut credentials: Credentials =
            self.client.request(Verb::Knock, request.encode_to_vec().into(), TIMEOUT).await?;
        if let Some(refusal) = credentials.refusal.take() {
            return Err(refusal);
        }
        credentials.bus = self.bus.clone();
        credentials.ca = self.ca.clone();
        Ok(credentials)
    }

    /// Makes a key, signs it in with `proof`, and returns the configuration that holds it.
    pub async fn sign_in_new_key(
        &self,
        origin: Origin,
        proof: proof::Kind,
    ) -> Result<Config, Refusal> {
        let key = Config::with_new_key(Vec::new(), String::new());
        let sign_in = Some(SignIn { login: key.login()?, proof: Some(proof.into()) });
        self.authenticate(origin, Knock { sign_in, ..Knock::default() }).await?;
        Ok(key)
    }

    /// Gets a bearer token for a key that has signed in.
    pub async fn request_bearer_token(
        &self,
        origin: Origin,
        key: &Config,
    ) -> Result<Credentials, Refusal> {
        let is_bearer = true;
        let renew = Some(renewal(key, is_bearer)?);
        self.authenticate(origin, Knock { renew, ..Knock::default() }).await
    }
}

type JsonBody<T> = Result<Json<T>, JsonRejection>;

pub async fn sign_in(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    body: JsonBody<SignIn>,
) -> Response {
    let request = read(body).map(|body| Knock { sign_in: Some(body), ..Knock::default() });
    forward(&gateway, origin, request).await
}

pub async fn begin_sso(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    body: JsonBody<BeginSso>,
) -> Response {
    let request = read(body).map(|body| Knock { begin_sso: Some(body), ..Knock::default() });
    forward(&gateway, origin, request).await
}

pub async fn renew(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    body: JsonBody<RenewCredentials>,
) -> Response {
    let request = read(body).map(|body| Knock { renew: Some(body), ..Knock::default() });
    forward(&gateway, origin, request).await
}

fn read<T>(body: JsonBody<T>) -> Result<T, Refusal> {
    match body {
        Ok(Json(body)) => Ok(body),
        Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            Err(Refusal::too_large(format!(
                "the body is over {} KiB; send only what the route takes",
                MAX_BODY_BYTES / KIB
            )))
        }
        Err(rejection) => Err(Refusal::invalid(rejection.body_text())),
    }
}

async fn forward(gateway: &Gateway, origin: Origin, request: Result<Knock, Refusal>) -> Response {
    match request {
        Ok(request) => responses::json(gateway.authenticate(origin, request).await),
        Err(refusal) => responses::refuse(refusal),
    }
}
