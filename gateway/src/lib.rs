//! Allot's HTTP gateway: sign-in, the REST API, the console and the proxy to workloads.
//!
//! The gateway translates between HTTP and the bus. The services behind the bus decide what each
//! caller may do. The gateway stores no key but its own, and uses the bus in three ways:
//!
//! - It forwards sign-ins and renewals, because someone without credentials cannot reach the bus.
//! - For the API and the console, it connects as the caller, with the token or cookie they sent.
//! - As itself, it reaches only the ports that workloads serve, and only for the clients whom the
//!   projections service admits.

mod api;
mod authentication;
mod browser;
mod callers;
mod certificates;
mod console;
mod health;
mod listener;
mod origin;
mod proxy;
mod relay;
mod responses;
mod sso;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime, UNIX_EPOCH},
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
use callers::CallerConnections;
use certificates::Expiries;
use futures_util::future::LocalBoxFuture;
use ipnet::IpNet;
use listener::Listener;
pub use listener::{Certificate, ListenOptions};
use prost::Message;
use relay::Relay;

/// The limit on a request's body, unless its route sets another. It is small because anyone may
/// call the routes that sign in.
const MAX_BODY_BYTES: usize = 8 * KIB;

pub struct Options {
    /// The gateway's credentials. `url` is where clients reach this gateway, and `bus` has the
    /// addresses that clients are told to connect to.
    pub config: ConfigFile,
    pub name: String,
    pub listen: ListenOptions,
    /// The WebSocket listeners of the bus's servers.
    pub bus_websockets: Vec<url::Url>,
    /// The domain of workloads' host names. Every name beneath it must resolve to the gateway.
    pub workload_domain: Option<String>,
}

/// The state that all requests share.
struct Gateway {
    /// The connection to the bus in the gateway's own name.
    client: Client,
    /// Where clients reach the gateway, without a slash at the end.
    url: String,
    /// The addresses of the bus's servers.
    bus: Vec<String>,
    /// The private certificate authority of the bus, in PEM, if it has one.
    ca: String,
    workload_domain: Option<String>,
    trusted_proxies: Vec<IpNet>,
    authentication_permits: authentication::Permits,
    callers: CallerConnections,
    relay: Relay,
    ticket_signer: proxy::Signer,
    access: proxy::AccessCache,
    pools: proxy::Pools,
    throttle: api::Throttle,
    meters: api::Meters,
    expiries: Expiries,
    readiness: health::Readiness,
}

impl Gateway {
    /// Returns the scheme by which clients reach the gateway. It is `https` even when a proxy in
    /// front of the gateway terminates TLS.
    fn scheme(&self) -> &str {
        self.url.split(':').next().unwrap_or_default()
    }
}

/// Locks a mutex and ignores poisoning. A panic ends the gateway, so no request goes on to use
/// data that was left half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the milliseconds since the Unix epoch.
fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}

/// Runs a gateway. This returns only if it cannot start.
///
/// The future is boxed so that it is compiled with this crate, and not with the command line.
pub fn run(options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(start_and_serve(options))
}

async fn start_and_serve(options: Options) -> anyhow::Result<()> {
    let Options { config: config_file, name, listen, bus_websockets, mut workload_domain } =
        options;
    let config = config_file.config.clone();
    let url = config.url.trim_end_matches('/').to_owned();
    // Browsers resolve every name beneath `localhost` to the loopback address, without DNS.
    if workload_domain.is_none() && allot_client::http::is_on_this_machine(&url) {
        workload_domain = Some("localhost".to_owned());
    }

    let trusted_proxies = listen.trusted_proxies.clone();
    let expiries = Expiries::default();
    let listener = Listener::bind(listen, expiries.clone())?;
    let relay = Relay::new(bus_websockets, &config.ca)?;
    let ticket_signer = proxy::Signer::new(&config)?;
    let client = Client::connect(config_file).await?;

    let component = Component {
        name: name.clone(),
        pid: std::process::id(),
        version: Some(allot_bus_schemas::VERSION.into()),
        url: Some(url.clone()),
        workload_domain: workload_domain.clone(),
        ..Component::default()
    };
    tokio::spawn(announce_presence(client.clone(), component));

    let gateway = Arc::new(Gateway {
        client,
        url,
        bus: config.bus,
        ca: config.ca,
        workload_domain,
        trusted_proxies,
        authentication_permits: Default::default(),
        callers: Default::default(),
        relay,
        ticket_signer,
        access: Default::default(),
        pools: Default::default(),
        throttle: Default::default(),
        meters: Default::default(),
        expiries,
        readiness: Default::default(),
    });
    tokio::spawn(callers::evict_old_connections(gateway.clone()));
    tokio::spawn(proxy::report_load(gateway.clone(), name));
    listener.serve(router(gateway)).await
}

fn router(gateway: Arc<Gateway>) -> Router {
    Router::new()
        .route(SIGN_IN_PATH, post(authentication::sign_in))
        .route(BEGIN_SSO_PATH, post(authentication::begin_sso))
        .route(RENEW_PATH, post(authentication::renew))
        .route(BUS_PATH, get(relay::connect))
        .route("/api/v1/me", get(me))
        .route(LINKS_PATH, post(proxy::create_link))
        .route(browser::OPEN_WORKLOAD_PATH, get(browser::open_workload))
        .route("/sso/start", get(sso::start))
        .route(CALLBACK_PATH, get(sso::callback))
        .route("/sign-out", post(browser::sign_out))
        .route("/healthz", get(async || "alive\n"))
        .route("/readyz", get(health::ready))
        .route_layer(from_fn(api::read_body_first))
        .merge(api::router())
        .merge(console::router())
        .fallback(async || {
            api::refuse(Refusal::not_found("there is no such route; /api/openapi.json lists them"))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(responses::add_security_headers))
        // The proxy is the outermost layer, so none of the above applies to workloads' traffic.
        .layer(from_fn_with_state(gateway.clone(), proxy::intercept))
        .with_state(gateway)
}

/// Tells the projections service, over and over, that this gateway is up. The first announcements
/// come more often, because that service may be starting at the same time and miss some.
async fn announce_presence(client: Client, component: Component) {
    let subject = subjects::request(client.login(), Verb::Presence, Format::Protobuf);
    let mut interval_ms = PRESENCE_MS / 32;
    loop {
        client.nats().publish(subject.clone(), component.encode_to_vec().into()).await.ok();
        tokio::time::sleep(Duration::from_millis(interval_ms)).await;
        interval_ms = (2 * interval_ms).min(PRESENCE_MS);
    }
}

/// Returns the identity behind the request's bearer token.
async fn me(State(gateway): State<Arc<Gateway>>, headers: HeaderMap) -> Response {
    let identity = async {
        let client = gateway.bearer_client(&headers).await?;
        let answer = client.ask_all(question::Kind::Identity(GetIdentity {})).await?;
        Ok(answer.identity)
    };
    responses::json(identity.await)
}
