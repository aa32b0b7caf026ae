//! The cluster's private authority, and the certificates that it signs.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    NameConstraints,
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
    /// The host names and addresses that it may vouch for. A name stands for those beneath it too. Empty if it is unconstrained.
    #[serde(default, rename = "permittedNames")]
    permitted_names: BTreeSet<String>,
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

/// A kind of name that no subtree mentions would be unconstrained, so each kind gets one.
fn name_constraints(names: &BTreeSet<String>) -> NameConstraints {
    let subtree = |name: &String| match name.parse::<IpAddr>() {
        Ok(address) => GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(
            address,
            if address.is_ipv4() { 32 } else { 128 },
        )),
        Err(_) => GeneralSubtree::DnsName(name.clone()),
    };
    let mut permitted_subtrees: Vec<_> = names.iter().map(subtree).collect();
    let mut excluded_subtrees = Vec::new();
    if !permitted_subtrees.iter().any(|subtree| matches!(subtree, GeneralSubtree::DnsName(_))) {
        permitted_subtrees.push(GeneralSubtree::DnsName("invalid".into()));
    }
    if !permitted_subtrees.iter().any(|subtree| matches!(subtree, GeneralSubtree::IpAddress(_))) {
        excluded_subtrees.push(GeneralSubtree::IpAddress(CidrSubnet::from_v4_prefix([0; 4], 0)));
        excluded_subtrees.push(GeneralSubtree::IpAddress(CidrSubnet::from_v6_prefix([0; 16], 0)));
    }
    NameConstraints { permitted_subtrees, excluded_subtrees }
}

impl Authority {
    /// It has no certificate until it is given names to [`permit`](Self::permit).
    pub fn generate() -> anyhow::Result<Self> {
        // Two authorities of one name confuse whoever trusts both.
        let name = format!("Allot {}", uuid::Uuid::now_v7());
        let pair = Pair { certificate: String::new(), key: KeyPair::generate()?.serialize_pem() };
        Ok(Self { name, permitted_names: BTreeSet::new(), pair })
    }

    pub fn is_constrained(&self) -> bool {
        !self.permitted_names.is_empty()
    }

    pub fn permits(&self, name: &str) -> bool {
        let is_beneath = |permitted: &String| {
            name.parse::<IpAddr>().is_err() && name.ends_with(&format!(".{permitted}"))
        };
        self.permitted_names.iter().any(|permitted| permitted == name || is_beneath(permitted))
    }

    /// Issues its own certificate again if any of the names is new. The key stays, so what it has signed stays valid.
    pub fn permit(&mut self, names: impl IntoIterator<Item = String>) -> anyhow::Result<()> {
        let new: Vec<_> = names.into_iter().filter(|name| !self.permits(name)).collect();
        if !new.is_empty() {
            self.permitted_names.extend(new);
            let mut parameters = authority_parameters(&self.name);
            parameters.name_constraints = Some(name_constraints(&self.permitted_names));
            self.pair.certificate =
                parameters.self_signed(&KeyPair::from_pem(&self.pair.key)?)?.pem();
        }
        Ok(())
    }

    /// `names` are host names or addresses. A NATS server is also the client of its peers.
    pub fn sign(
        &self,
        role: &str,
        names: Vec<String>,
        days: u32,
        is_client: bool,
    ) -> anyhow::Result<Pair> {
        let issuer =
            Issuer::new(authority_parameters(&self.name), KeyPair::from_pem(&self.pair.key)?);
        let (mut parameters, key) = (parameters(role, days), KeyPair::generate()?);
        parameters.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters
            .extended_key_usages
            .extend(is_client.then_some(ExtendedKeyUsagePurpose::ClientAuth));
        parameters.use_authority_key_identifier_extension = true;
        Ok(Pair {
            certificate: parameters.signed_by(&key, &issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }
}
