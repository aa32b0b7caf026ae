//! Taking connections, with TLS or without.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use axum::{Router, extract::ConnectInfo, http::Request};
use hyper::{
    body::Incoming,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket},
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::certificates::Expiries;

const BACKLOG: u32 = 1_024;
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(10);

/// Accepting fails while there are no file descriptors to be had.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Files in PEM, which are read again whenever they change.
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

impl Certificate {
    fn changed_at(&self) -> [Option<SystemTime>; 2] {
        [&self.chain, &self.key].map(|path| fs::metadata(path).and_then(|file| file.modified()).ok())
    }

    fn load(&self, expiries: &Expiries) -> anyhow::Result<TlsAcceptor> {
        let load = || {
            let chain = CertificateDer::pem_file_iter(&self.chain)?.collect::<Result<Vec<_>, _>>()?;
            ensure!(!chain.is_empty(), "there is no certificate");
            let mut config = ServerConfig::builder_with_provider(allot_client::tls::provider())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain.clone(), PrivateKeyDer::from_pem_file(&self.key)?)?;
            expiries.note("gateway", &chain);
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            Ok(Arc::new(config).into())
        };
        load().with_context(|| {
            format!("{} and {} must be a certificate and its key, in PEM", self.chain.display(), self.key.display())
        })
    }
}

struct Tls {
    certificate: Certificate,
    changed_at: [Option<SystemTime>; 2],
    acceptor: TlsAcceptor,
    expiries: Expiries,
}

impl Tls {
    /// The last sound pair serves while only one of its files has been replaced.
    fn current(&mut self) -> TlsAcceptor {
        let changed_at = self.certificate.changed_at();
        if std::mem::replace(&mut self.changed_at, changed_at) != changed_at {
            match self.certificate.load(&self.expiries) {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => tracing::warn!("keeping the earlier certificate: {error:#}"),
            }
        }
        self.acceptor.clone()
    }
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<Tls>,
}

impl Listener {
    pub fn bind(
        address: SocketAddr,
        is_shared: bool,
        certificate: Option<Certificate>,
        expiries: Expiries,
    ) -> anyhow::Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.set_reuseport(is_shared)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let tls = |certificate: Certificate| {
            anyhow::Ok(Tls {
                changed_at: certificate.changed_at(),
                acceptor: certificate.load(&expiries)?,
                certificate,
                expiries,
            })
        };
        Ok(Self {
            tls: certificate.map(tls).transpose()?,
            socket: bind().with_context(|| format!("cannot listen on {address}; choose another port"))?,
        })
    }

    pub async fn serve(mut self, routes: Router) -> ! {
        loop {
            let Ok((stream, peer)) = self.socket.accept().await else {
                sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let (acceptor, routes) = (self.tls.as_mut().map(Tls::current), routes.clone());
            tokio::spawn(async move {
                let Some(acceptor) = acceptor else { return converse(stream, peer, routes).await };
                if let Ok(Ok(stream)) = timeout(HANDSHAKE_PATIENCE, acceptor.accept(stream)).await {
                    converse(stream, peer, routes).await;
                }
            });
        }
    }
}

/// HTTP/2's own WebSockets are not offered, so browsers open theirs by HTTP/1.1, which the proxy can pass on.
async fn converse(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, peer: SocketAddr, routes: Router) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        routes.call(request)
    });
    auto::Builder::new(TokioExecutor::new()).serve_connection_with_upgrades(TokioIo::new(stream), service).await.ok();
}
