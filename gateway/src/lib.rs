//! Allot's HTTP front door. It translates, and holds no rule and no key but its own.
//!
//! It passes on sign-ins and renewals, which cannot come over the bus from someone who has no credentials for it. For
//! anything else it connects to the bus as the caller, with the token or cookie that they sent. As itself it
//! reaches only the ports that workloads serve, for the visitors whom the projections let in.

mod api;
mod browser;
mod callers;
mod certificates;
mod console;
mod door;
mod health;
mod listener;
mod proxy;
mod relay;
mod responses;
mod sso;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use allot_bus_schemas::{
    Component, GetIdentity, Refusal,
    credentials::{BEGIN_SSO_PATH, BUS_PATH, CALLBACK_PATH, RENEW_PATH, SIGN_IN_PATH},
    limits::{KIB, PRESENCE_MS},
    question,
    sites::LINKS_PATH,
    subjects::{self, Format, Verb},
};
use allot_client::{Client, ConfigFile};
use axum::{
    Router,
    extract::{DefaultBodyLimit, State},
    http::HeaderMap,
    middleware::{from_fn, from_fn_with_state, map_response},
    response::Response,
    routing::{get, post},
};
use callers::Callers;
use ipnet::IpNet;
use listener::Listener;
pub use listener::{Certificate, ListenOptions};
use prost::Message;
use proxy::tickets;
use relay::Relay;
use tokio::sync::Semaphore;

const BODY_BYTES: usize = 8 * KIB;

pub struct Options {
    /// Its `url` is where clients reach this gateway, and its `bus` is where they are sent.
    pub config: ConfigFile,
    pub name: String,
    pub listen: ListenOptions,
    /// The WebSocket listeners of the bus's servers.
    pub bus_websockets: Vec<url::Url>,
    /// Every name beneath it must lead to the gateway.
    pub workload_domain: Option<String>,
}

struct Gateway {
    client: Client,
    /// Without a slash at the end.
    url: String,
    bus: Vec<String>,
    ca: String,
    relay: Relay,
    trusted_proxies: Vec<IpNet>,
    /// Apart, so that a flood of sign-ins does not cut off those who are signed in.
    sign_ins: Semaphore,
    renewals: Semaphore,
    token_checks: Semaphore,
    callers: Callers,
    workload_domain: Option<String>,
    /// The secret of its login, which all gateways have.
    key: String,
    visits: proxy::Visits,
    pools: proxy::Pools,
    turns: api::Turns,
    meters: api::Meters,
    expiries: certificates::Expiries,
    readiness: health::Readiness,
}

/// A panic ends the gateway, so nothing is left half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { config, name, listen, bus_websockets, workload_domain } = options;
    let trusted_proxies = listen.trusted_proxies.clone();
    let expiries = certificates::Expiries::default();
    let listener = Listener::bind(listen, expiries.clone())?;
    let (relay, ca) = (Relay::new(bus_websockets, &config.config.ca)?, config.config.ca.clone());
    let (url, bus) =
        (config.config.url.trim_end_matches('/').to_owned(), config.config.bus.clone());
    let on_loopback =
        || allot_client::http::is_on_this_machine(&url).then(|| "localhost".to_owned());
    let (workload_domain, key) = (workload_domain.or_else(on_loopback), config.config.seed.clone());
    let component = Component {
        name: name.clone(),
        pid: std::process::id(),
        version: Some(allot_bus_schemas::VERSION.into()),
        url: Some(url.clone()),
        workload_domain: workload_domain.clone(),
        ..Component::default()
    };
    let client = Client::connect(config).await?;
    tokio::spawn(announce(client.clone(), component));

    let ([sign_ins, renewals, token_checks], (callers, visits, pools, turns)) =
        ([door::AT_ONCE; 3].map(Semaphore::new), Default::default());
    let gateway = Arc::new(Gateway {
        client,
        url,
        bus,
        ca,
        relay,
        trusted_proxies,
        sign_ins,
        renewals,
        token_checks,
        callers,
        workload_domain,
        key,
        visits,
        pools,
        turns,
        meters: Default::default(),
        expiries,
        readiness: Default::default(),
    });
    tokio::spawn(callers::close_old(gateway.clone()));
    tokio::spawn(proxy::report(gateway.clone(), name));
    let routes = Router::new()
        .route(SIGN_IN_PATH, post(door::sign_in))
        .route(BEGIN_SSO_PATH, post(door::begin_sso))
        .route(RENEW_PATH, post(door::renew))
        .route(BUS_PATH, get(relay::connect))
        .route("/api/v1/me", get(me))
        .route(LINKS_PATH, post(tickets::new_link))
        .route(tickets::VISIT_PATH, get(browser::visit))
        .route("/sso/start", get(sso::start))
        .route(CALLBACK_PATH, get(sso::callback))
        .route("/sign-out", post(browser::sign_out))
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(health::ready))
        .route_layer(from_fn(api::read_body_first))
        .merge(api::router())
        .merge(console::router().route_layer(from_fn(api::read_body_first)))
        .fallback(async || {
            api::refuse(Refusal::not_found("there is no such route; /api/openapi.json lists them"))
        })
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .layer(map_response(responses::guard))
        .layer(from_fn_with_state(gateway.clone(), proxy::intercept))
        .with_state(gateway);
    listener.serve(routes).await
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

async fn me(State(gateway): State<Arc<Gateway>>, headers: HeaderMap) -> Response {
    let identity = async {
        gateway.bearer(&headers).await?.ask_all(question::Kind::Identity(GetIdentity {})).await
    };
    responses::json(identity.await.map(|answer| answer.identity))
}
