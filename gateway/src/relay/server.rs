//! Connects to one NATS server's WebSocket listener, and tracks whether that server is down.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, HeaderName, Response, header},
};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream, rustls::pki_types::ServerName};
use url::Url;

use super::SERVER_TIMEOUT;
use crate::certificates::Expiries;

/// Only these of a client's headers reach the server. A browser's cookies are not for it to see.
/// Extensions are left out too, because the size of a compressed frame cannot be bounded.
const FORWARDED_HEADERS: [HeaderName; 3] =
    [header::SEC_WEBSOCKET_KEY, header::SEC_WEBSOCKET_VERSION, header::SEC_WEBSOCKET_PROTOCOL];

/// A longer value is not forwarded. A WebSocket's key has 24 bytes.
const MAX_HEADER_VALUE_BYTES: usize = 128;

/// The pause between attempts to reach a server that is down.
const PROBE_INTERVAL: Duration = Duration::from_millis(100);

pub struct Server {
    url: Url,
    /// Set if the URL's scheme is `wss`.
    tls: Option<TlsConnector>,
    is_down: AtomicBool,
}

impl Server {
    pub fn new(url: Url, tls: Option<TlsConnector>) -> Self {
        Self { url, tls, is_down: AtomicBool::new(false) }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    /// Marks the server as down until it accepts a connection again. A task probes it meanwhile, so
    /// that no client has to wait for it.
    pub fn mark_down(self: &Arc<Self>) {
        let was_down = self.is_down.swap(true, Relaxed);
        if !was_down {
            tokio::spawn(self.clone().probe_until_up());
        }
    }

    async fn probe_until_up(self: Arc<Self>) {
        while !matches!(timeout(SERVER_TIMEOUT, self.connect_tcp()).await, Ok(Ok(_))) {
            sleep(PROBE_INTERVAL).await;
        }
        self.is_down.store(false, Relaxed);
    }

    /// Sends the server a WebSocket handshake that is made from the client's, and returns the
    /// response.
    pub async fn open_websocket(
        &self,
        client_headers: &HeaderMap,
    ) -> anyhow::Result<Response<Incoming>> {
        let mut request = Request::get(self.url.path())
            .header(header::HOST, self.url.authority())
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, "websocket");
        for name in FORWARDED_HEADERS {
            if let Some(value) = client_headers.get(&name)
                && value.len() <= MAX_HEADER_VALUE_BYTES
            {
                request = request.header(name, value);
            }
        }
        let request = request.body(Body::empty())?;

        let stream = self.connect_tcp().await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some(tls) => send_upgrade(self.start_tls(tls, stream).await?, request).await,
            None => send_upgrade(stream, request).await,
        }
    }

    /// Connects to the server, if it uses TLS, only to see its certificate.
    pub async fn record_certificate(&self, expiries: &Expiries) -> anyhow::Result<()> {
        let Some(tls) = &self.tls else { return Ok(()) };
        let stream = self.start_tls(tls, self.connect_tcp().await?).await?;
        let (_, session) = stream.get_ref();
        if let Some(chain) = session.peer_certificates() {
            expiries.record(self.url.authority(), chain);
        }
        Ok(())
    }

    /// Returns the host without the brackets that a URL puts around an IPv6 address.
    fn host(&self) -> &str {
        self.url.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    async fn connect_tcp(&self) -> anyhow::Result<TcpStream> {
        let port = self.url.port_or_known_default().context("it has no port")?;
        Ok(TcpStream::connect((self.host(), port)).await?)
    }

    async fn start_tls(
        &self,
        tls: &TlsConnector,
        stream: TcpStream,
    ) -> anyhow::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(self.host().to_owned())?;
        Ok(tls.connect(name, stream).await?)
    }
}

async fn send_upgrade(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request,
) -> anyhow::Result<Response<Incoming>> {
    let (mut sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(driver.with_upgrades());
    Ok(sender.send_request(request).await?)
}
