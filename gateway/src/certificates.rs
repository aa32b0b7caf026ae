//! Metrics for when certificates expire: the gateway's, and those of the bus's servers.
//!
//! The times come from the certificates that are being served, so a renewal counts only once it has
//! been loaded.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use allot_bus_schemas::Reading;
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::lock;

/// The time at which each server's certificate expires, in seconds since the Unix epoch.
#[derive(Clone, Default)]
pub struct Expiries(Arc<Mutex<BTreeMap<String, i64>>>);

impl Expiries {
    /// Records the expiry of the chain's leaf. The rest of the chain does not count, because a
    /// client may trust an authority by another path.
    pub fn record(&self, server: &str, chain: &[CertificateDer<'_>]) {
        if let Some(leaf) = chain.first()
            && let Ok((_, certificate)) = x509_parser::parse_x509_certificate(leaf)
        {
            lock(&self.0).insert(server.to_owned(), certificate.validity().not_after.timestamp());
        }
    }

    pub fn read(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        for (server, expiry_seconds) in lock(&self.0).iter() {
            readings.push(Reading::gauge(
                "certificate_expiry_timestamp_seconds",
                "When a certificate that is being served expires",
                &[("of", server)],
                *expiry_seconds as f64,
            ));
        }
        readings
    }
}
