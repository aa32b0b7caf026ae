//! The certificate authorities that connections trust: the system's, and the cluster's if it has
//! one.

use std::{
    fs,
    path::Path,
    sync::{Arc, LazyLock},
};

use allot_bus_schemas::Refusal;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "the bus client uses ring too, and one cryptography library is enough"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Returns the certificates in the PEM text, if there is at least one and all of them are valid.
fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok()?;
    let (valid, invalid) = RootCertStore::empty().add_parsable_certificates(all.clone());
    if valid == 0 || invalid > 0 {
        return None;
    }
    Some(all)
}

/// Reads a file of CA certificates, for a client's `ca` setting.
pub fn read_ca(path: &Path) -> Result<String, Refusal> {
    let unusable = |problem: &str| {
        Refusal::invalid(format!(
            "cannot use {}: {problem}; give the authority's certificate, in PEM",
            path.display()
        ))
    };
    let text = fs::read_to_string(path).map_err(|error| unusable(&error.to_string()))?;
    // The text is copied into the configuration of everyone who connects.
    if text.contains("PRIVATE KEY") {
        return Err(unusable("it holds a private key"));
    }
    if certificates(text.as_bytes()).is_none() {
        return Err(unusable("it holds no certificate"));
    }
    Ok(text)
}

/// Returns the certificates in `ca`, which is PEM or empty, followed by the system's.
pub(crate) fn roots(ca: &str) -> Vec<CertificateDer<'static>> {
    static SYSTEM: LazyLock<Vec<CertificateDer>> =
        LazyLock::new(|| rustls_native_certs::load_native_certs().certs);
    [certificates(ca.as_bytes()).unwrap_or_default(), SYSTEM.clone()].concat()
}

pub fn client_config(ca: &str) -> Result<ClientConfig, Refusal> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots(ca));
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(|error| Refusal::invalid(format!("TLS cannot be set up: {error}")))?;
    Ok(builder.with_root_certificates(store).with_no_client_auth())
}
