//! Taking connections, with TLS or without, and closing those that are idle or dead.

mod idle;
mod limits;
mod proxy_protocol;
mod tls;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use axum::{Router, extract::ConnectInfo, http::Request};
use futures_util::TryFutureExt;
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use idle::OpenRequests;
use ipnet::IpNet;
use limits::{Counted, Limits};
use socket2::{SockRef, TcpKeepalive};
pub use tls::Certificate;
use tls::Tls;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::certificates::Expiries;

const BACKLOG: u32 = 1_024;

/// For a load balancer's header, and then for the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Accepting fails while there are no file descriptors to be had.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// A silent peer is probed after this long, and then again at this interval.
const PROBE_EVERY: Duration = Duration::from_secs(20);

/// A peer that has acknowledged or taken nothing for this long is dead. It is what nginx allows a client.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

/// For the last reply to be sent, once a connection has been found idle.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ListenOptions {
    pub address: SocketAddr,
    /// Other gateways of the same user may listen there too.
    pub shares_port: bool,
    pub certificate: Option<Certificate>,
    pub max_connections: usize,
    /// Proxies whose `X-Forwarded-For` is believed.
    pub trusted_proxies: Vec<IpNet>,
    /// Load balancers that start each connection with a header of the PROXY protocol.
    pub load_balancers: Vec<IpNet>,
}

pub fn is_among(networks: &[IpNet], address: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&address.to_canonical()))
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<Tls>,
    limits: Arc<Limits>,
    load_balancers: Vec<IpNet>,
}

impl Listener {
    pub fn bind(options: ListenOptions, expiries: Expiries) -> anyhow::Result<Self> {
        let address = options.address;
        anyhow::ensure!(
            options.certificate.is_some()
                || address.ip().is_loopback()
                || !options.trusted_proxies.is_empty(),
            "passwords would come to {address} in the clear; give --certificate and --key, or a --trusted-proxy that ends TLS"
        );
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.set_reuseport(options.shares_port)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        Ok(Self {
            tls: options
                .certificate
                .map(|certificate| Tls::new(certificate, expiries))
                .transpose()?,
            socket: bind()
                .with_context(|| format!("cannot listen on {address}; choose another port"))?,
            limits: Arc::new(Limits::new(options.max_connections, options.trusted_proxies)),
            load_balancers: options.load_balancers,
        })
    }

    pub async fn serve(mut self, routes: Router) -> ! {
        loop {
            let Ok((stream, peer)) = self.socket.accept().await else {
                sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            };
            // It fails only for a connection that has been reset already.
            watch_for_dead_peer(&stream).ok();
            let Some(stream) = self.limits.admit(stream) else { continue };
            let is_balanced = is_among(&self.load_balancers, peer.ip());
            let acceptor = self.tls.as_mut().map(Tls::current);
            let routes = routes.clone();
            tokio::spawn(async move {
                let mut stream = stream;
                let mut client = peer;
                if is_balanced {
                    client = timeout(HANDSHAKE_TIMEOUT, proxy_protocol::read_client(&mut stream))
                        .await??
                        .unwrap_or(peer);
                }
                serve_client(stream, client, acceptor, routes).await
            });
        }
    }
}

fn watch_for_dead_peer(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(PROBE_EVERY).with_interval(PROBE_EVERY),
    )?;
    socket.set_tcp_user_timeout(Some(PEER_TIMEOUT))
}

async fn serve_client(
    mut stream: Counted,
    client: SocketAddr,
    acceptor: Option<TlsAcceptor>,
    routes: Router,
) -> io::Result<()> {
    if !stream.charge_to(client.ip()) {
        return Ok(());
    }
    match acceptor {
        Some(acceptor) => {
            converse(timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??, client, routes)
                .await
        }
        None => converse(stream, client, routes).await,
    }
    Ok(())
}

/// HTTP/2's own WebSockets are not offered, so browsers open theirs by HTTP/1.1, which the proxy can pass on.
async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    client: SocketAddr,
    routes: Router,
) {
    let routes = TowerToHyperService::new(routes);
    let open_requests = OpenRequests::default();
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(ConnectInfo(client));
        let open = open_requests.begin();
        routes.call(request).map_ok(|response| response.map(|body| open.until_sent(body)))
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // A load balancer answers TCP's probes itself, but passes HTTP/2's pings on to the client.
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PROBE_EVERY)
        .keep_alive_timeout(PEER_TIMEOUT);
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = open_requests.idle() => connection.as_mut().graceful_shutdown(),
    }
    // A request that has crossed the notice of closing is still answered.
    tokio::select! {
        _ = &mut connection => {}
        () = open_requests.none_for(CLOSE_TIMEOUT) => {}
    }
}
