//! Allot's HTTP front door. It translates, and holds no rule and no key but its own.
//!
//! It renews bus credentials, which cannot be done over the bus by someone whose credentials have expired.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use allot_bus_schemas::{
    Component, Credentials, ErrorCode, Refusal, RenewCredentials,
    limits::{KIB, PRESENCE_MS},
    subjects::{self, Format, Verb},
};
use allot_client::{Client, ConfigFile, RENEW_PATH};
use anyhow::Context;
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State, rejection::JsonRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use prost::Message;
use tokio::{net::TcpListener, sync::Semaphore};

const BODY_BYTES: usize = 4 * KIB;

/// Anyone may ask for a renewal, and each costs the control service a signature check.
const RENEWALS_AT_ONCE: usize = 64;
const RENEWAL_PATIENCE: Duration = Duration::from_millis(1_500);

const FRONT_PAGE: &str = "This is an Allot gateway. `allot status` shows the cluster.\n";

pub struct Options {
    /// Its `url` is where clients reach this gateway.
    pub config: ConfigFile,
    pub name: String,
    pub listen: SocketAddr,
}

struct Gateway {
    client: Client,
    renewals: Semaphore,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { config, name, listen } = options;
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}; choose another port"))?;
    let component =
        Component { name, pid: std::process::id(), url: Some(config.config.url.clone()), ..Component::default() };
    let client = Client::connect(config).await?;
    tokio::spawn(announce(client.clone(), component));

    let routes = Router::new()
        .route("/", get(FRONT_PAGE))
        .route(RENEW_PATH, post(renew))
        .fallback(async || refuse(Refusal::not_found("there is no such route; see docs/bus.md")))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(Arc::new(Gateway { client, renewals: Semaphore::new(RENEWALS_AT_ONCE) }));
    Ok(axum::serve(listener, routes).await?)
}

/// Often at first, since the projections service may be starting at the same time.
async fn announce(client: Client, component: Component) {
    let subject = subjects::request(client.login(), Verb::Presence, Format::Protobuf);
    let mut pause_ms = PRESENCE_MS / 32;
    loop {
        client.nats().publish(subject.clone(), component.encode_to_vec().into()).await.ok();
        tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        pause_ms = (2 * pause_ms).min(PRESENCE_MS);
    }
}

async fn renew(State(gateway): State<Arc<Gateway>>, body: Result<Json<RenewCredentials>, JsonRejection>) -> Response {
    let renewed = async {
        let Json(request) = body.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                Refusal::too_large("the body is over 4 KiB; send only login, time and signature")
            }
            _ => Refusal::invalid(rejection.body_text()),
        })?;
        let busy = |_| Refusal::new(ErrorCode::Busy, "too many renewals are in progress; try again shortly");
        let _turn = gateway.renewals.try_acquire().map_err(busy)?;
        let mut credentials: Credentials =
            gateway.client.request(Verb::Renew, request.encode_to_vec().into(), RENEWAL_PATIENCE).await?;
        credentials.refusal.take().map_or(Ok(credentials), Err)
    };
    renewed.await.map_or_else(refuse, |credentials| Json(credentials).into_response())
}

fn refuse(refusal: Refusal) -> Response {
    let status = match refusal.code() {
        ErrorCode::Invalid | ErrorCode::Policy | ErrorCode::Unspecified => StatusCode::BAD_REQUEST,
        ErrorCode::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorCode::Forbidden => StatusCode::FORBIDDEN,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::Conflict => StatusCode::CONFLICT,
        ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorCode::Busy => StatusCode::TOO_MANY_REQUESTS,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, Json(refusal)).into_response()
}
