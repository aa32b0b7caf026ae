//! Taking the bus's WebSocket connection through a proxy.
//!
//! The NATS client cannot use a proxy. So it is given a loopback address instead, where a bridge
//! listens. The bridge forwards each connection through the proxy, with TLS all the way to the
//! gateway. The loopback URL has a secret path, which keeps other local users from using the
//! bridge.

use std::{io, net::Ipv4Addr, sync::Arc};

use allot_bus_schemas::Refusal;
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    proxy::matcher::Intercept,
};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tower_service::Service;
use ureq::http::Uri;

use super::{credentials_of, for_url, port_of};
use crate::{servers::GATEWAY_TIMEOUT, tls, tunnel::splice};

/// The limit on the head of the NATS client's HTTP request, which has only five short headers.
const MAX_HEAD_BYTES: u64 = 4_096;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The bridges listen until this is dropped.
pub struct Bridges {
    /// The URLs to give to the NATS client.
    pub servers: Vec<String>,
    /// The CA that the NATS client must trust. It is empty if the bridges handle TLS.
    pub ca: String,
    /// The bridges' last failure, which the NATS client sees only as a closed connection.
    pub problem: tokio::sync::watch::Receiver<Option<String>>,
    _listeners: JoinSet<()>,
}

struct Bridge {
    proxy: Intercept,
    target: Uri,
    tls: Option<TlsConnector>,
    secret_path: String,
}

impl Bridges {
    /// Starts a bridge for each server that needs a proxy. `ca` is PEM, or empty.
    pub async fn to(servers: &[String], ca: &str) -> Result<Self, Refusal> {
        let mut listeners = JoinSet::new();
        let mut bridged = Vec::new();
        let (report, problem) = tokio::sync::watch::channel(None);
        for server in servers {
            let Some(rest) = server.strip_prefix("ws") else { continue };
            let as_http = format!("http{rest}");
            let Some(proxy) = for_url(&as_http) else { continue };
            let Ok(target) = as_http.parse::<Uri>() else { continue };
            let tls = if server.starts_with("wss") {
                Some(Arc::new(tls::client_config(ca)?).into())
            } else {
                None
            };
            let secret_path = new_secret_path()?;
            let failed = |error| {
                Refusal::unavailable(format!("cannot listen on loopback to use the proxy: {error}"))
            };
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
            bridged.push(format!("ws://{}{secret_path}", listener.local_addr().map_err(failed)?));
            let bridge = Arc::new(Bridge { proxy, target, tls, secret_path });
            let report = report.clone();
            listeners.spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    let bridge = bridge.clone();
                    let report = report.clone();
                    tokio::spawn(async move {
                        if let Err(error) = bridge.pass_on(client).await {
                            report.send_replace(Some(format!(
                                "through the proxy {}: {error}",
                                bridge.proxy.uri()
                            )));
                        }
                    });
                }
            });
        }
        // The NATS client cannot mix servers with TLS and servers without.
        let (servers, ca) = if bridged.is_empty() {
            (servers.to_vec(), ca.to_owned())
        } else {
            (bridged, String::new())
        };
        Ok(Self { servers, ca, problem, _listeners: listeners })
    }
}

fn new_secret_path() -> Result<String, Refusal> {
    let mut secret = [0; 16];
    getrandom::fill(&mut secret)
        .map_err(|error| Refusal::invalid(format!("cannot get random numbers: {error}")))?;
    Ok(format!("/{}", hex::encode(secret)))
}

impl Bridge {
    async fn pass_on(&self, client: TcpStream) -> Result<(), Failure> {
        client.set_nodelay(true)?;
        let mut client = BufReader::new(client);
        let Ok(Ok(head)) = timeout(GATEWAY_TIMEOUT, self.read_head(&mut client)).await else {
            return Ok(());
        };
        let server = timeout(GATEWAY_TIMEOUT, self.dial()).await??;
        match &self.tls {
            Some(tls) => {
                let host = self.target.host().unwrap_or_default().trim_matches(['[', ']']);
                send(
                    &head,
                    client,
                    tls.connect(ServerName::try_from(host.to_owned())?, server).await?,
                )
                .await
            }
            None => send(&head, client, server).await,
        }
    }

    /// Reads the head of the client's HTTP request, and rewrites its path and host for the gateway.
    async fn read_head(&self, client: &mut BufReader<TcpStream>) -> io::Result<String> {
        let mut lines = client.take(MAX_HEAD_BYTES).lines();
        let request = lines.next_line().await?.unwrap_or_default();
        if request.split(' ').nth(1) != Some(&self.secret_path) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let host = self.target.authority().map_or("", |authority| authority.as_str());
        let mut head = format!("GET {} HTTP/1.1\r\nHost: {host}\r\n", self.target.path());
        while let Some(line) = lines.next_line().await?.filter(|line| !line.is_empty()) {
            if !line.to_ascii_lowercase().starts_with("host:") {
                head += &format!("{line}\r\n");
            }
        }
        Ok(head + "\r\n")
    }

    async fn dial(&self) -> Result<TcpStream, Failure> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let address: Uri = format!(
            "http://{}:{}",
            self.proxy.uri().host().unwrap_or_default(),
            port_of(&self.proxy)
        )
        .parse()?;
        let port = self.target.port_u16().unwrap_or(if self.tls.is_some() { 443 } else { 80 });
        let target: Uri =
            format!("http://{}:{port}", self.target.host().unwrap_or_default()).parse()?;
        match self.proxy.uri().scheme_str().unwrap_or_default() {
            "http" => {
                let mut tunnel = Tunnel::new(address, connector);
                if let Some(credentials) = self.proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                Ok(tunnel.call(target).await?.into_inner())
            }
            scheme @ ("socks5" | "socks5h") => {
                let mut socks = SocksV5::new(address, connector).local_dns(scheme == "socks5");
                if let Some((user, password)) = credentials_of(&self.proxy) {
                    socks = socks.with_auth(user, password);
                }
                Ok(socks.call(target).await?.into_inner())
            }
            _ => Err("the bus can be reached only through an http:// or socks5:// proxy".into()),
        }
    }
}

async fn send(
    head: &str,
    client: BufReader<TcpStream>,
    mut server: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<(), Failure> {
    server.write_all(head.as_bytes()).await?;
    server.flush().await?;
    splice(client, server).await;
    Ok(())
}
