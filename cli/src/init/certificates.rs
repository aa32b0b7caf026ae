//! The cluster's private authority, and the certificates that it signs.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};

const DAY: Duration = Duration::from_secs(24 * 3_600);
const AUTHORITY_DAYS: u32 = 20 * 365;

/// Both in PEM.
#[derive(Serialize, Deserialize)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub struct Authority {
    name: String,
    #[serde(flatten)]
    pub pair: Pair,
}

/// Valid from yesterday, for hosts whose clocks are behind.
fn parameters(common_name: &str, days: u32) -> CertificateParams {
    let (mut parameters, now) = (CertificateParams::default(), SystemTime::now());
    (parameters.not_before, parameters.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters
}

fn authority_parameters(name: &str) -> CertificateParams {
    let mut parameters = parameters(name, AUTHORITY_DAYS);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

impl Authority {
    pub fn generate() -> anyhow::Result<Self> {
        // Two authorities of one name confuse whoever trusts both.
        let (name, key) = (format!("Allot {}", uuid::Uuid::now_v7()), KeyPair::generate()?);
        let certificate = authority_parameters(&name).self_signed(&key)?.pem();
        Ok(Self { name, pair: Pair { certificate, key: key.serialize_pem() } })
    }

    /// `names` are host names or addresses. A NATS server is also the client of its peers.
    pub fn sign(&self, role: &str, names: Vec<String>, days: u32, is_client: bool) -> anyhow::Result<Pair> {
        let issuer = Issuer::new(authority_parameters(&self.name), KeyPair::from_pem(&self.pair.key)?);
        let (mut parameters, key) = (parameters(role, days), KeyPair::generate()?);
        parameters.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.extended_key_usages.extend(is_client.then_some(ExtendedKeyUsagePurpose::ClientAuth));
        parameters.use_authority_key_identifier_extension = true;
        Ok(Pair { certificate: parameters.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }
}
