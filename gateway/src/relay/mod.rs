//! Relays WebSockets from `/bus` to the NATS servers, for clients that can reach only the gateway.
//!
//! The relay tries the servers in rotation, and passes the client's handshake to the first that
//! answers. That server asks for credentials as it does of any client, so the relay grants nothing.
//! Until the server has accepted them, [`unauthenticated`] bounds what the client can send to it.

mod server;
mod unauthenticated;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use allot_bus_schemas::Refusal;
use axum::{
    body::Body,
    extract::{Request, State},
    http::{self, HeaderMap, StatusCode, header},
    response::Response,
};
use futures_util::future::join_all;
use hyper::{
    body::Incoming,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use server::Server;
use tokio::{sync::Semaphore, time::timeout};
use tokio_rustls::{TlsConnector, rustls::client::Resumption};
use url::Url;

use crate::{Gateway, certificates::Expiries, responses};

const MAX_CONNECTIONS: usize = 4_096;

/// How long one server has to answer. After that it counts as down, and the next is tried.
const SERVER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Relay {
    servers: Vec<Arc<Server>>,
    /// The number of connections so far, which decides which server is tried first.
    rotation: AtomicUsize,
    permits: Arc<Semaphore>,
}

impl Relay {
    /// `ca` is a private authority that signed the servers' certificates, in PEM. It may be empty.
    pub fn new(urls: Vec<Url>, ca: &str) -> Result<Self, Refusal> {
        let needs_tls = |url: &Url| url.scheme() == "wss";
        let connector = if urls.iter().any(needs_tls) { Some(tls_connector(ca)?) } else { None };
        let mut servers = Vec::new();
        for url in urls {
            let tls = if needs_tls(&url) { connector.clone() } else { None };
            servers.push(Arc::new(Server::new(url, tls)));
        }
        Ok(Self {
            servers,
            rotation: AtomicUsize::new(0),
            permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    /// Records when each server's certificate expires. A server that cannot be reached keeps the
    /// expiry that was last seen.
    pub async fn record_certificates(&self, expiries: &Expiries) {
        let mut checks = Vec::new();
        for server in &self.servers {
            checks.push(timeout(SERVER_TIMEOUT, server.record_certificate(expiries)));
        }
        join_all(checks).await;
    }

    async fn accept(&self, mut request: Request) -> Result<Response, Refusal> {
        let is_websocket = request.headers().contains_key(header::SEC_WEBSOCKET_KEY);
        let client_upgrade = match request.extensions_mut().remove::<OnUpgrade>() {
            Some(upgrade) if is_websocket => upgrade,
            _ => return Err(Refusal::invalid("this is NATS over WebSocket; use a NATS client")),
        };
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| {
            Refusal::busy("too many clients are connected through this gateway; try again shortly")
        })?;

        let mut response = self.open_websocket(request.headers()).await?;
        let status = response.status();
        if status != StatusCode::SWITCHING_PROTOCOLS {
            return Err(Refusal::invalid(format!("the bus answers {status}; use a NATS client")));
        }
        let server_upgrade = upgrade::on(&mut response);
        tokio::spawn(async move {
            let _permit = permit;
            if let Ok((client, server)) = tokio::try_join!(client_upgrade, server_upgrade) {
                unauthenticated::relay(TokioIo::new(client), TokioIo::new(server)).await;
            }
        });
        Ok(response.map(|_| Body::empty()))
    }

    /// Sends the client's handshake to one server after another, and returns the first response.
    async fn open_websocket(
        &self,
        client_headers: &HeaderMap,
    ) -> Result<http::Response<Incoming>, Refusal> {
        let unreachable = |problem: &str| {
            Refusal::unavailable(format!(
                "this gateway cannot reach enough of the bus's servers ({problem}); check the bus"
            ))
        };
        if self.servers.is_empty() {
            return Err(unreachable("the gateway has no --bus-websocket"));
        }
        let mut last_problem = "they are down".to_owned();
        let first = self.rotation.fetch_add(1, Relaxed) % self.servers.len();
        for server in self.servers[first..].iter().chain(&self.servers[..first]) {
            // The bus does not work with only a minority of its servers, so the client is refused.
            // It may know another gateway.
            if self.is_majority_down() {
                break;
            }
            if server.is_down() {
                continue;
            }
            last_problem =
                match timeout(SERVER_TIMEOUT, server.open_websocket(client_headers)).await {
                    Ok(Ok(response)) => return Ok(response),
                    Ok(Err(error)) => format!("{error:#}"),
                    Err(_) => "it does not answer".into(),
                };
            server.mark_down();
        }
        Err(unreachable(&last_problem))
    }

    fn is_majority_down(&self) -> bool {
        self.servers.iter().filter(|server| server.is_down()).count() > self.servers.len() / 2
    }
}

fn tls_connector(ca: &str) -> Result<TlsConnector, Refusal> {
    let mut config = allot_client::tls::client_config(ca)?;
    // A resumed session would keep showing the certificate that a server had before its renewal.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

pub async fn connect(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    gateway.relay.accept(request).await.unwrap_or_else(responses::refuse)
}
