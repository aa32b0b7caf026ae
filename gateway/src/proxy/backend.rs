//! One pod's tunnel, and the HTTP connections in it.

use std::{sync::Mutex, time::Duration};

use allot_bus_schemas::{Connect, Open, Passage, PodRun, Protocol, Purpose, Refusal};
use allot_client::{Client, tunnel::Tunnel};
use axum::{body::Body, extract::Request, http::Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::Instant;

use super::pool::SHUNNED_FOR;
use crate::lock;

/// Shorter than servers keep one, or a request could meet its connection closing.
const KEPT_IDLE: Duration = Duration::from_millis(1_500);

pub struct Backend {
    pub run: PodRun,
    /// Zero for the serving port.
    port: u32,
    protocol: Protocol,
    tunnel: tokio::sync::Mutex<Option<Tunnel>>,
    /// Newest last.
    idle: Mutex<Vec<(Connection, Instant)>>,
    shunned_until: Mutex<Option<Instant>>,
}

pub enum Connection {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Connection {
    pub async fn send(
        &mut self,
        request: Request,
    ) -> Result<Response<Incoming>, TrySendError<Request>> {
        match self {
            Self::Http1(own) => own.try_send_request(request).await,
            Self::Http2(own) => own.try_send_request(request).await,
        }
    }

    fn is_ready(&self) -> bool {
        match self {
            Self::Http1(own) => own.is_ready(),
            Self::Http2(own) => own.is_ready(),
        }
    }
}

impl Backend {
    pub fn new(run: PodRun, port: u32, protocol: Protocol) -> Self {
        let (tunnel, idle, shunned_until) = Default::default();
        Self { run, port, protocol, tunnel, idle, shunned_until }
    }

    pub fn speaks_http2(&self) -> bool {
        self.protocol == Protocol::Grpc
    }

    pub fn is_shunned(&self, now: Instant) -> bool {
        lock(&self.shunned_until).is_some_and(|until| now < until)
    }

    pub fn shun(&self) {
        *lock(&self.shunned_until) = Some(Instant::now() + SHUNNED_FOR);
    }

    pub fn close_idle(&self) {
        lock(&self.idle).retain(|(_, since)| since.elapsed() < KEPT_IDLE);
    }

    pub fn keep(&self, connection: Connection) {
        lock(&self.idle).push((connection, Instant::now()));
    }

    /// Each request has one to itself, with HTTP/2 too, so that no limit of the server's makes it wait unseen.
    pub fn reuse(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        std::iter::from_fn(|| idle.pop())
            .find(|(own, since)| since.elapsed() < KEPT_IDLE && own.is_ready())
            .map(|(own, _)| own)
    }

    pub async fn connect(&self, client: &Client) -> Result<Connection, Refusal> {
        let tunnel = {
            let mut kept = self.tunnel.lock().await;
            match kept.as_ref().filter(|tunnel| !tunnel.is_closed()) {
                Some(tunnel) => tunnel.clone(),
                // Another request has just failed at it, and those in line need not each wait for the same.
                None if self.is_shunned(Instant::now()) => {
                    return Err(Refusal::unavailable("its node does not answer"));
                }
                None => {
                    let passage = Passage {
                        purpose: Purpose::Serve.into(),
                        ports: vec![self.port],
                        ..Passage::default()
                    };
                    let connect = Connect {
                        run: Some(self.run),
                        passage: Some(passage),
                        ..Connect::default()
                    };
                    kept.insert(client.tunnel(connect).await.inspect_err(|_| self.shun())?).clone()
                }
            }
        };
        let port = tunnel
            .terms
            .passage
            .iter()
            .flat_map(|own| &own.ports)
            .copied()
            .next()
            .unwrap_or_default();
        let stream = TokioIo::new(tunnel.open(&Open { port, ..Open::default() }).await?);
        let failed = |error: hyper::Error| {
            Refusal::unavailable(format!("it does not take the connection ({error})"))
        };
        if self.speaks_http2() {
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), stream).await.map_err(failed)?;
            tokio::spawn(connection);
            return sender.ready().await.map(|()| Connection::Http2(sender)).map_err(failed);
        }
        let (mut sender, connection) =
            http1::Builder::new().writev(false).handshake(stream).await.map_err(failed)?;
        tokio::spawn(connection.with_upgrades());
        sender.ready().await.map(|()| Connection::Http1(sender)).map_err(failed)
    }
}
