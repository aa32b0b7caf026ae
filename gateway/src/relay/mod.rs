//! The way to the bus for those who can reach only the gateway: their WebSocket is passed on to a NATS server's.
//!
//! The server asks for credentials as it does of any client. Until it has accepted them, [`strangers`] bounds what gets through.

mod strangers;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use allot_bus_schemas::Refusal;
use anyhow::Context;
use axum::{
    body::Body,
    extract::{Request, State},
    http::{self, HeaderMap, StatusCode, header},
    response::Response,
};
use hyper::{body::Incoming, client::conn::http1, upgrade};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{client::Resumption, pki_types::ServerName},
};
use url::Url;

use crate::{Gateway, certificates::Expiries, responses};

const MAX_CONNECTIONS: usize = 4_096;

/// A WebSocket's key has 24.
const MAX_HEADER_BYTES: usize = 128;

/// For one server, after which the next is tried.
const TIMEOUT: Duration = Duration::from_secs(1);
const DIAL_AGAIN: Duration = Duration::from_millis(100);

struct Server {
    url: Url,
    /// From a failure until it takes a connection again. Meanwhile no caller is made to wait for it.
    is_away: AtomicBool,
}

impl Server {
    fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    async fn dial(&self) -> anyhow::Result<TcpStream> {
        Ok(TcpStream::connect((
            self.host(),
            self.url.port_or_known_default().context("it has no port")?,
        ))
        .await?)
    }

    async fn shake_hands(
        &self,
        tls: &TlsConnector,
        stream: TcpStream,
    ) -> anyhow::Result<TlsStream<TcpStream>> {
        Ok(tls.connect(ServerName::try_from(self.host().to_owned())?, stream).await?)
    }

    async fn await_return(self: Arc<Self>) {
        while !timeout(TIMEOUT, self.dial()).await.is_ok_and(|dialled| dialled.is_ok()) {
            sleep(DIAL_AGAIN).await;
        }
        self.is_away.store(false, Relaxed);
    }
}

pub struct Relay {
    servers: Vec<Arc<Server>>,
    tls: Option<TlsConnector>,
    next: AtomicUsize,
    turns: Arc<Semaphore>,
}

impl Relay {
    pub fn new(servers: Vec<Url>, ca: &str) -> Result<Self, Refusal> {
        let needs_tls = servers.iter().any(|server| server.scheme() == "wss");
        let mut tls = None;
        if needs_tls {
            let mut config = allot_client::tls::client_config(ca)?;
            // A resumed session would go on showing the certificate that a server had before its renewal.
            config.resumption = Resumption::disabled();
            tls = Some(Arc::new(config).into());
        }
        let servers = servers
            .into_iter()
            .map(|url| Arc::new(Server { url, is_away: false.into() }))
            .collect();
        Ok(Self {
            servers,
            tls,
            next: AtomicUsize::new(0),
            turns: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    /// Looks at each server's certificate. One that cannot be reached keeps the expiry that was last seen.
    pub async fn note_certificates(&self, expiries: &Expiries) {
        let Some(tls) = &self.tls else { return };
        let note = async |server: &Server| {
            let stream = server.shake_hands(tls, server.dial().await?).await?;
            expiries.note(
                server.url.authority(),
                stream.get_ref().1.peer_certificates().unwrap_or_default(),
            );
            anyhow::Ok(())
        };
        let with_tls = self.servers.iter().filter(|server| server.url.scheme() == "wss");
        let notes: Vec<_> = with_tls.map(|server| timeout(TIMEOUT, note(server))).collect();
        futures_util::future::join_all(notes).await;
    }

    async fn pass_on(&self, mut request: Request) -> Result<Response, Refusal> {
        let is_websocket = request.headers().contains_key(header::SEC_WEBSOCKET_KEY);
        let downstream =
            request.extensions_mut().remove::<upgrade::OnUpgrade>().filter(|_| is_websocket);
        let downstream = downstream
            .ok_or_else(|| Refusal::invalid("this is NATS over WebSocket; use a NATS client"))?;
        let turn = self.turns.clone().try_acquire_owned();
        let turn = turn.map_err(|_| {
            Refusal::busy("too many are connected through this gateway; try again shortly")
        })?;

        let mut problem = if self.servers.is_empty() {
            "the gateway has no --bus-websocket"
        } else {
            "they are away"
        }
        .to_owned();
        let first = self.next.fetch_add(1, Relaxed).checked_rem(self.servers.len()).unwrap_or(0);
        for server in self.servers[first..].iter().chain(&self.servers[..first]) {
            // Those that it can still reach can do nothing, and the caller may know another gateway.
            if self.servers.iter().filter(|own| own.is_away.load(Relaxed)).count()
                > self.servers.len() / 2
            {
                break;
            }
            if server.is_away.load(Relaxed) {
                continue;
            }
            match timeout(TIMEOUT, self.open(server, request.headers())).await {
                Ok(Ok(response)) if response.status() != StatusCode::SWITCHING_PROTOCOLS => {
                    let status = response.status();
                    return Err(Refusal::invalid(format!(
                        "the bus answers {status}; use a NATS client"
                    )));
                }
                Ok(Ok(mut response)) => {
                    let upstream = upgrade::on(&mut response);
                    tokio::spawn(async move {
                        if let (_turn, Ok((one, other))) =
                            (turn, tokio::try_join!(downstream, upstream))
                        {
                            strangers::relay(TokioIo::new(one), TokioIo::new(other)).await;
                        }
                    });
                    return Ok(response.map(|_| Body::empty()));
                }
                Ok(Err(error)) => problem = format!("{error:#}"),
                Err(_) => problem = "it does not answer".into(),
            }
            if !server.is_away.swap(true, Relaxed) {
                tokio::spawn(server.clone().await_return());
            }
        }
        Err(Refusal::unavailable(format!(
            "this gateway cannot reach enough of the bus's servers ({problem}); check the bus"
        )))
    }

    async fn open(
        &self,
        server: &Server,
        headers: &HeaderMap,
    ) -> anyhow::Result<http::Response<Incoming>> {
        let mut request = Request::get(server.url.path())
            .header(header::HOST, server.url.authority())
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "websocket");
        // A browser's cookies are not the server's to see. Nor are extensions, since a compressed frame has no known size.
        for name in [
            header::SEC_WEBSOCKET_KEY,
            header::SEC_WEBSOCKET_VERSION,
            header::SEC_WEBSOCKET_PROTOCOL,
        ] {
            if let Some(value) = headers.get(&name).filter(|value| value.len() <= MAX_HEADER_BYTES)
            {
                request = request.header(name, value);
            }
        }
        let request = request.body(Body::empty())?;
        let stream = server.dial().await?;
        stream.set_nodelay(true)?;
        match self.tls.as_ref().filter(|_| server.url.scheme() == "wss") {
            Some(tls) => switch(server.shake_hands(tls, stream).await?, request).await,
            None => switch(stream, request).await,
        }
    }
}

async fn switch(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request,
) -> anyhow::Result<http::Response<Incoming>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}

pub async fn connect(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    gateway.relay.pass_on(request).await.unwrap_or_else(responses::refuse)
}
