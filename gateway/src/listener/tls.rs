//! The gateway's certificate, which is read again whenever its files change.

use std::{fs, path::PathBuf, sync::Arc, time::SystemTime};

use anyhow::{Context, ensure};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::certificates::Expiries;

/// Both files are in PEM.
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

impl Certificate {
    fn changed_at(&self) -> [Option<SystemTime>; 2] {
        [&self.chain, &self.key]
            .map(|path| fs::metadata(path).and_then(|file| file.modified()).ok())
    }

    fn load(&self, expiries: &Expiries) -> anyhow::Result<TlsAcceptor> {
        let load = || {
            let chain =
                CertificateDer::pem_file_iter(&self.chain)?.collect::<Result<Vec<_>, _>>()?;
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
            format!(
                "{} and {} must be a certificate and its key, in PEM",
                self.chain.display(),
                self.key.display()
            )
        })
    }
}

pub struct Tls {
    certificate: Certificate,
    changed_at: [Option<SystemTime>; 2],
    acceptor: TlsAcceptor,
    expiries: Expiries,
}

impl Tls {
    pub fn new(certificate: Certificate, expiries: Expiries) -> anyhow::Result<Self> {
        Ok(Self {
            changed_at: certificate.changed_at(),
            acceptor: certificate.load(&expiries)?,
            certificate,
            expiries,
        })
    }

    /// The last sound pair serves while only one of its files has been replaced.
    pub fn current(&mut self) -> TlsAcceptor {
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
