//! Loads the gateway's certificate, and loads it again whenever its files change.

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

/// The paths of a certificate chain and its private key, both in PEM.
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

/// When the two files were last modified. A file that cannot be examined has `None`.
type ModificationTimes = [Option<SystemTime>; 2];

impl Certificate {
    fn modification_times(&self) -> ModificationTimes {
        [&self.chain, &self.key].map(|path| fs::metadata(path).ok()?.modified().ok())
    }

    fn load(&self, expiries: &Expiries) -> anyhow::Result<TlsAcceptor> {
        let config = self.read_server_config(expiries).with_context(|| {
            format!(
                "{} and {} must be a certificate and its key, in PEM",
                self.chain.display(),
                self.key.display()
            )
        })?;
        Ok(Arc::new(config).into())
    }

    fn read_server_config(&self, expiries: &Expiries) -> anyhow::Result<ServerConfig> {
        let chain = CertificateDer::pem_file_iter(&self.chain)?.collect::<Result<Vec<_>, _>>()?;
        ensure!(!chain.is_empty(), "there is no certificate");
        let key = PrivateKeyDer::from_pem_file(&self.key)?;
        let mut config = ServerConfig::builder_with_provider(allot_client::tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain.clone(), key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        expiries.record("gateway", &chain);
        Ok(config)
    }
}

pub struct ReloadingAcceptor {
    certificate: Certificate,
    /// The files' times at the last attempt to load them.
    modification_times: ModificationTimes,
    acceptor: TlsAcceptor,
    expiries: Expiries,
}

impl ReloadingAcceptor {
    pub fn new(certificate: Certificate, expiries: Expiries) -> anyhow::Result<Self> {
        Ok(Self {
            modification_times: certificate.modification_times(),
            acceptor: certificate.load(&expiries)?,
            certificate,
            expiries,
        })
    }

    /// Returns the acceptor for a new connection. If the files do not load, as when only one of
    /// them has been replaced so far, the last valid pair stays in use.
    pub fn current(&mut self) -> TlsAcceptor {
        let modification_times = self.certificate.modification_times();
        if modification_times != self.modification_times {
            self.modification_times = modification_times;
            match self.certificate.load(&self.expiries) {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => tracing::warn!("keeping the earlier certificate: {error:#}"),
            }
        }
        self.acceptor.clone()
    }
}
