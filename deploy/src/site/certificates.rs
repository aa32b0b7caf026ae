//! The cluster's private certificate authority, and the certificates that it signs.
//!
//! Users add this authority to what they trust. It has X.509 name constraints, so even someone who
//! steals its key cannot impersonate hosts outside the cluster.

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

/// A certificate and its private key, both in PEM.
#[derive(Serialize, Deserialize)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

/// What a certificate is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Gateway,
    /// A NATS server, which is also a TLS client of its peers.
    Bus,
}

#[derive(Serialize, Deserialize)]
pub struct Authority {
    name: String,
    /// The host names and addresses that the authority may sign. A name includes its subdomains. An
    /// empty set means that the authority has no constraints.
    #[serde(default, rename = "permittedNames")]
    permitted_names: BTreeSet<String>,
    #[serde(flatten)]
    pub pair: Pair,
}

/// Returns the parameters that all certificates share. They are valid from yesterday, for the sake
/// of hosts whose clocks are behind.
fn parameters(common_name: &str, days: u32) -> CertificateParams {
    let now = SystemTime::now();
    let mut parameters = CertificateParams::default();
    parameters.not_before = (now - DAY).into();
    parameters.not_after = (now + DAY * days).into();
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

/// X.509 leaves a kind of name unconstrained if no constraint mentions it. So when there are no
/// host names, only the reserved name `invalid` is permitted, and when there are no addresses, all
/// addresses are excluded.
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
    /// Generates a key. The authority has no certificate until [`Self::permit`] gives it names.
    pub fn generate() -> anyhow::Result<Self> {
        // The name is unique, because a client that trusts two authorities of the same name may
        // check a certificate against the wrong one.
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

    /// Adds names, and reissues the authority's certificate if any of them is new. The key does not
    /// change, so certificates that it has already signed stay valid.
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

    /// Issues a certificate for `names`, which are host names or IP addresses.
    pub fn sign(&self, role: Role, names: Vec<String>, days: u32) -> anyhow::Result<Pair> {
        let common_name = match role {
            Role::Gateway => "gateway",
            Role::Bus => "bus",
        };
        let mut parameters = parameters(common_name, days);
        parameters.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        if role == Role::Bus {
            parameters.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        }
        parameters.use_authority_key_identifier_extension = true;

        let issuer =
            Issuer::new(authority_parameters(&self.name), KeyPair::from_pem(&self.pair.key)?);
        let key = KeyPair::generate()?;
        Ok(Pair {
            certificate: parameters.signed_by(&key, &issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }
}
