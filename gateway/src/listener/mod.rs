//! Accepts connections and serves HTTP on them.
//!
//! A connection is counted against the [`limits`], has its PROXY header read if it comes from a
//! load balancer, and does its TLS handshake if the gateway has a certificate. Each of those steps
//! that waits for the peer has a timeout. The connection then serves HTTP/1.1 or HTTP/2 until it is
//! closed, stays [`idle`] for too long, or its peer stops answering probes.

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
use limits::{CountedStream, Limits};
use socket2::{SockRef, TcpKeepalive};
pub use tls::Certificate;
use tls::ReloadingAcceptor;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::certificates::Expiries;

const LISTEN_BACKLOG: u32 = 1_024;

/// The time allowed for a load balancer's PROXY header, and then separately to the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Accepting fails at once while the process is out of file descriptors, so the loop would spin
/// without this pause.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A silent peer is probed after this long, and then again at this interval.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);

/// A peer that has acknowledged or read nothing for this long is dead. nginx allows a client the
/// same time.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

/// A connection is closed when it has had no open request for this long. The value is hyper's
/// default timeout for reading a request's head.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// The time that a connection which is being closed gets to send the end of its last response.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ListenOptions {
    pub address: SocketAddr,
    /// Whether other gateways of the same user may listen on that address too (`SO_REUSEPORT`).
    pub shares_port: bool,
    pub certificate: Option<Certificate>,
    pub max_connections: usize,
    /// The proxies whose `X-Forwarded-For` is believed.
    pub trusted_proxies: Vec<IpNet>,
    /// The load balancers that start each connection with a header of the PROXY protocol.
    pub load_balancers: Vec<IpNet>,
}

/// An IPv4 address that is mapped into IPv6 is matched as the IPv4 address.
pub fn is_in_networks(networks: &[IpNet], address: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&address.to_canonical()))
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<ReloadingAcceptor>,
    limits: Arc<Limits>,
    load_balancers: Vec<IpNet>,
}

impl Listener {
    pub fn bind(mut options: ListenOptions, expiries: Expiries) -> anyhow::Result<Self> {
        let address = options.address;
        anyhow::ensure!(
            options.certificate.is_some()
                || address.ip().is_loopback()
                || !options.trusted_proxies.is_empty(),
            "passwords would come to {address} in the clear; give --certificate and --key, or a \
             --trusted-proxy that ends TLS"
        );
        let tls = match options.certificate.take() {
            Some(certificate) => Some(ReloadingAcceptor::new(certificate, expiries)?),
            None => None,
        };
        let socket = listen(&options)
            .with_context(|| format!("cannot listen on {address}; choose another port"))?;
        Ok(Self {
            socket,
            tls,
            limits: Arc::new(Limits::new(options.max_connections, options.trusted_proxies)),
            load_balancers: options.load_balancers,
        })
    }

    pub async fn serve(mut self, routes: Router) -> ! {
        loop {
            let Ok((stream, peer)) = self.socket.accept().await else {
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // This fails only for a connection that has already been reset.
            set_socket_options(&stream).ok();
            let Some(stream) = self.limits.admit(stream) else { continue };
            let connection = Connection {
                stream,
                peer,
                has_proxy_header: is_in_networks(&self.load_balancers, peer.ip()),
                tls: self.tls.as_mut().map(ReloadingAcceptor::current),
            };
            tokio::spawn(connection.serve(routes.clone()));
        }
    }
}

fn listen(options: &ListenOptions) -> io::Result<TcpListener> {
    let socket =
        if options.address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(options.shares_port)?;
    socket.bind(options.address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// Turns off Nagle's algorithm, and makes the kernel end the connection if its peer is dead.
fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    let keepalive =
        TcpKeepalive::new().with_time(KEEPALIVE_INTERVAL).with_interval(KEEPALIVE_INTERVAL);
    socket.set_tcp_keepalive(&keepalive)?;
    socket.set_tcp_user_timeout(Some(PEER_TIMEOUT))
}

/// A connection that has been accepted, and from which nothing has been read yet.
struct Connection {
    stream: CountedStream,
    peer: SocketAddr,
    has_proxy_header: bool,
    tls: Option<TlsAcceptor>,
}

impl Connection {
    async fn serve(mut self, routes: Router) -> io::Result<()> {
        let mut client = self.peer;
        if self.has_proxy_header {
            let read_client = proxy_protocol::read_client(&mut self.stream);
            client = timeout(HANDSHAKE_TIMEOUT, read_client).await??.unwrap_or(self.peer);
        }
        let Some(stream) = self.stream.charge_to(client.ip()) else { return Ok(()) };
        match self.tls {
            Some(acceptor) => {
                let stream = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??;
                serve_http(stream, client, routes).await;
            }
            None => serve_http(stream, client, routes).await,
        }
        Ok(())
    }
}

/// WebSockets over HTTP/2 are not offered. Browsers therefore open theirs with HTTP/1.1, whose
/// upgrades the proxy can pass on.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    client: SocketAddr,
    routes: Router,
) {
    let routes = TowerToHyperService::new(routes);
    let open_requests = OpenRequests::default();
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(ConnectInfo(client));
        let open_request = open_requests.begin();
        routes.call(request).map_ok(|response| response.map(|body| open_request.attach_to(body)))
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    // A load balancer answers TCP's probes itself, but passes HTTP/2's pings on to the client.
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(PEER_TIMEOUT);
    let mut connection =
        pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = open_requests.idle_for(IDLE_TIMEOUT) => connection.as_mut().graceful_shutdown(),
    }
    // A request that was already on its way when the shutdown began is still answered.
    tokio::select! {
        _ = &mut connection => {}
        () = open_requests.idle_for(CLOSE_TIMEOUT) => {}
    }
}
