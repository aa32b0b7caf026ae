//! Passing sign-ins and renewals on to the control service, with where they came from.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use allot_bus_schemas::{
    BeginSso, Credentials, Knock, Origin, Refusal, RenewCredentials, SignIn,
    credentials::CALLBACK_PATH, limits::KIB, subjects::Verb,
};
use axum::{
    Json,
    extract::{ConnectInfo, FromRequestParts, State, rejection::JsonRejection},
    http::{StatusCode, request::Parts},
    response::Response,
};
use prost::Message;

use crate::{BODY_BYTES, Gateway, listener::is_among, responses};

/// Of sign-ins, and of renewals. Anyone may ask for either, and each costs the control service some work.
pub const AT_ONCE: usize = 64;

/// Long enough for the control service to wait for an identity provider.
const TIMEOUT: Duration = Duration::from_secs(20);

/// Where a request came from.
pub struct Source(pub Origin);

impl FromRequestParts<Arc<Gateway>> for Source {
    type Rejection = Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Infallible> {
        let mut address =
            parts.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip().to_canonical());
        // Each proxy appends its own peer, so only the end of the list can be believed.
        let lists =
            parts.headers.get_all("x-forwarded-for").iter().filter_map(|list| list.to_str().ok());
        for hop in lists
            .flat_map(|list| list.split(','))
            .rev()
            .map_while(|hop| hop.trim().parse::<IpAddr>().ok())
        {
            if !address.is_some_and(|address| is_among(&gateway.trusted_proxies, address)) {
                break;
            }
            address = Some(hop.to_canonical());
        }
        let address = address.map(|address| address.to_string()).unwrap_or_default();
        Ok(Self(Origin {
            address,
            http_method: parts.method.to_string(),
            url: parts.uri.path().to_owned(),
        }))
    }
}

impl Gateway {
    pub async fn knock(&self, origin: Origin, knock: Knock) -> Result<Credentials, Refusal> {
        if !self.client.is_connected() {
            return Err(Refusal::unavailable(
                "the gateway cannot reach the bus; check that the cluster is up, and try again",
            ));
        }
        let turns = if knock.renew.is_some() { &self.renewals } else { &self.sign_ins };
        let _turn = turns
            .try_acquire()
            .map_err(|_| Refusal::busy("too many are asking for credentials; try again shortly"))?;
        let knock = Knock {
            origin: Some(origin),
            redirect_url: format!("{}{CALLBACK_PATH}", self.url),
            ..knock
        };
        let mut credentials: Credentials =
            self.client.request(Verb::Knock, knock.encode_to_vec().into(), TIMEOUT).await?;
        (credentials.bus, credentials.ca) = (self.bus.clone(), self.ca.clone());
        credentials.refusal.take().map_or(Ok(credentials), Err)
    }

    async fn pass_on<T>(
        &self,
        origin: Origin,
        body: Body<T>,
        wrap: impl FnOnce(Option<T>) -> Knock,
    ) -> Response {
        let body = body.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => Refusal::too_large(format!(
                "the body is over {} KiB; send only what the route takes",
                BODY_BYTES / KIB
            )),
            _ => Refusal::invalid(rejection.body_text()),
        });
        responses::json(async { self.knock(origin, wrap(Some(body?.0))).await }.await)
    }
}

type Body<T> = Result<Json<T>, JsonRejection>;

pub async fn sign_in(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    body: Body<SignIn>,
) -> Response {
    gateway.pass_on(origin, body, |sign_in| Knock { sign_in, ..Knock::default() }).await
}

pub async fn begin_sso(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    body: Body<BeginSso>,
) -> Response {
    gateway.pass_on(origin, body, |begin_sso| Knock { begin_sso, ..Knock::default() }).await
}

pub async fn renew(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    body: Body<RenewCredentials>,
) -> Response {
    gateway.pass_on(origin, body, |renew| Knock { renew, ..Knock::default() }).await
}
