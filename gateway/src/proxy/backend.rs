//! The tunnel to one pod (a multiplexed connection to its node), and the HTTP connections inside
//! it.
//!
//! The tunnel is opened for the first request, and again if it has closed. Each connection is one
//! of its streams and carries one request at a time. That holds for HTTP/2 too, so that a request
//! never waits behind a server's limit on streams, where the gateway could not see it.
//! [`super::pool`] says why a library does not manage these connections.

use std::{sync::Mutex, time::Duration};

use allot_bus_schemas::{Connect, Open, Passage, PodRun, Protocol, Purpose, Refusal};
use allot_client::{
    Client,
    tunnel::{Stream, Tunnel},
};
use axum::{
    body::Body,
    extract::Request,
    http::{Response, Version},
};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Instant;

use crate::lock;

/// A pod that could not be reached gets no requests for this long.
pub const FAILURE_BACKOFF: Duration = Duration::from_millis(250);

/// How long an idle connection is kept. It is shorter than servers' keep-alive timeouts. Otherwise
/// a request could be sent just as the server closes its connection.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1_500);

pub struct Backend {
    pub run: PodRun,
    /// The pod's port. Zero stands for an inference workload's serving port.
    port: u32,
    protocol: Protocol,
    /// The lock is held while the tunnel is being opened, so concurrent requests share one tunnel.
    tunnel: tokio::sync::Mutex<Option<Tunnel>>,
    /// The most recently used connection is last.
    idle_connections: Mutex<Vec<IdleConnection>>,
    backoff_ends_at: Mutex<Option<Instant>>,
}

struct IdleConnection {
    connection: Connection,
    idle_since: Instant,
}

impl IdleConnection {
    fn has_expired(&self) -> bool {
        self.idle_since.elapsed() >= IDLE_TIMEOUT
    }
}

pub enum Connection {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Connection {
    async fn handshake(stream: Stream, version: Version) -> hyper::Result<Self> {
        let stream = TokioIo::new(stream);
        if version == Version::HTTP_2 {
            let (mut sender, driver) = http2::handshake(TokioExecutor::new(), stream).await?;
            tokio::spawn(driver);
            sender.ready().await?;
            Ok(Self::Http2(sender))
        } else {
            let (mut sender, driver) =
                http1::Builder::new().writev(false).handshake(stream).await?;
            tokio::spawn(driver.with_upgrades());
            sender.ready().await?;
            Ok(Self::Http1(sender))
        }
    }

    /// Sends a request. If none of it was written, the error gives the request back.
    pub async fn send(
        &mut self,
        request: Request,
    ) -> Result<Response<Incoming>, TrySendError<Request>> {
        match self {
            Self::Http1(sender) => sender.try_send_request(request).await,
            Self::Http2(sender) => sender.try_send_request(request).await,
        }
    }

    fn is_ready(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2(sender) => sender.is_ready(),
        }
    }
}

impl Backend {
    pub fn new(run: PodRun, port: u32, protocol: Protocol) -> Self {
        Self {
            run,
            port,
            protocol,
            tunnel: Default::default(),
            idle_connections: Default::default(),
            backoff_ends_at: Default::default(),
        }
    }

    pub fn http_version(&self) -> Version {
        if self.protocol == Protocol::Grpc { Version::HTTP_2 } else { Version::HTTP_11 }
    }

    pub fn is_backing_off(&self, now: Instant) -> bool {
        lock(&self.backoff_ends_at).is_some_and(|ends_at| now < ends_at)
    }

    pub fn back_off(&self) {
        *lock(&self.backoff_ends_at) = Some(Instant::now() + FAILURE_BACKOFF);
    }

    pub fn close_expired_connections(&self) {
        lock(&self.idle_connections).retain(|idle| !idle.has_expired());
    }

    /// Keeps a connection for a later request.
    pub fn release(&self, connection: Connection) {
        let idle = IdleConnection { connection, idle_since: Instant::now() };
        lock(&self.idle_connections).push(idle);
    }

    /// Takes the most recently used connection that can carry a request. Newer ones that cannot are
    /// dropped.
    pub fn take_idle_connection(&self) -> Option<Connection> {
        let mut idle_connections = lock(&self.idle_connections);
        while let Some(idle) = idle_connections.pop() {
            if !idle.has_expired() && idle.connection.is_ready() {
                return Some(idle.connection);
            }
        }
        None
    }

    pub async fn connect(&self, client: &Client) -> Result<Connection, Refusal> {
        let tunnel = self.get_or_open_tunnel(client).await?;
        // `self.port` may be zero, so the port's real number is taken from the tunnel's terms.
        let port = tunnel.terms.passage.as_ref().and_then(|passage| passage.ports.first());
        let open = Open { port: port.copied().unwrap_or_default(), ..Open::default() };
        let stream = tunnel.open(&open).await?;
        Connection::handshake(stream, self.http_version()).await.map_err(|error| {
            Refusal::unavailable(format!("the workload does not accept the connection ({error})"))
        })
    }

    async fn get_or_open_tunnel(&self, client: &Client) -> Result<Tunnel, Refusal> {
        let mut current = self.tunnel.lock().await;
        if let Some(tunnel) = &*current
            && !tunnel.is_closed()
        {
            return Ok(tunnel.clone());
        }
        // Another request has just failed to open the tunnel. Those that queued for the lock
        // meanwhile should not each wait for the same failure.
        if self.is_backing_off(Instant::now()) {
            return Err(Refusal::unavailable("the workload's node does not answer"));
        }
        let passage = Passage {
            purpose: Purpose::Serve.into(),
            ports: vec![self.port],
            ..Passage::default()
        };
        let connect = Connect { run: Some(self.run), passage: Some(passage), ..Connect::default() };
        let tunnel = client.tunnel(connect).await.inspect_err(|_| self.back_off())?;
        *current = Some(tunnel.clone());
        Ok(tunnel)
    }
}
