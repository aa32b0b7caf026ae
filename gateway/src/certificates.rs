//! When the certificates expire: this gateway's own, and those that the bus's servers show it.
//!
//! They are read from what is being served, so a renewal counts only once it has been loaded.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use allot_bus_schemas::Reading;
use tokio_rustls::rustls::pki_types::CertificateDer;

use crate::lock;

/// In seconds since the Unix epoch, by who serves the certificate.
#[derive(Clone, Default)]
pub struct Expiries(Arc<Mutex<BTreeMap<String, i64>>>);

impl Expiries {
    /// Only the first of the chain counts, since an authority may be trusted by another path.
    pub fn note(&self, holder: &str, chain: &[CertificateDer<'_>]) {
        if let Some(Ok((_, certificate))) =
            chain.first().map(|der| x509_parser::parse_x509_certificate(der))
        {
            lock(&self.0).insert(holder.to_owned(), certificate.validity().not_after.timestamp());
        }
    }

    pub fn read(&self) -> Vec<Reading> {
        let read = |(holder, seconds): (&String, &i64)| {
            let name = "certificate_expiry_timestamp_seconds";
            Reading::gauge(
                name,
                "When a certificate that is being served expires",
                &[("of", holder)],
                *seconds as f64,
            )
        };
        lock(&self.0).iter().map(read).collect()
    }
}
