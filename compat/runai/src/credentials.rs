//! Run:ai's kinds of credential, as Allot's credential types and keys.

use std::collections::BTreeMap;

use allot_bus_schemas::{AssetView, CredentialType, Refusal, SetCredential};
use allot_documents::Node;
use serde::Deserialize;

use crate::spec::read_asset_spec;

#[derive(Clone, Copy, PartialEq)]
pub enum CredentialKind {
    GenericSecret,
    /// In Allot, a generic credential with exactly the keys that git needs.
    Password,
    DockerRegistry,
    AccessKey,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct GenericSecretSpec {
    key_value_pairs: Vec<Pair>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pair {
    key: String,
    value: String,
}

/// Returns the key under which Allot keeps a field of Run:ai's spec.
fn key_for(field: &str) -> &str {
    if field == "user" { "username" } else { field }
}

impl CredentialKind {
    /// Returns the fields of Run:ai's spec. A generic secret has no fixed ones.
    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::GenericSecret => &[],
            Self::Password => &["user", "password"],
            Self::DockerRegistry => &["user", "password", "url"],
            Self::AccessKey => &["accessKeyId", "secretAccessKey"],
        }
    }

    /// Returns the keys that the credential has in Allot. A generic secret has no fixed ones.
    pub fn keys(self) -> impl Iterator<Item = &'static str> {
        self.fields().iter().map(|field| key_for(field))
    }

    pub fn credential_type(self) -> CredentialType {
        match self {
            Self::GenericSecret | Self::Password => CredentialType::Generic,
            Self::DockerRegistry => CredentialType::Registry,
            Self::AccessKey => CredentialType::AccessKey,
        }
    }

    /// Whether one of Allot's credentials counts as this kind.
    pub fn includes(self, credential: &AssetView) -> bool {
        credential.credential_type() == self.credential_type()
            && (self != Self::Password || credential.keys == ["password", "username"])
    }

    /// Reads a spec into an action, whose name and scope the caller must fill in. The spec's values
    /// replace all those of the `existing` credential.
    pub fn read(self, spec: &Node, existing: Option<&AssetView>) -> Result<SetCredential, Refusal> {
        let values = self.read_values(spec)?;
        let mut remove = Vec::new();
        if let Some(existing) = existing {
            remove.extend(existing.keys.iter().filter(|key| !values.contains_key(*key)).cloned());
        }
        Ok(SetCredential {
            r#type: self.credential_type().into(),
            values,
            update: existing.is_some(),
            remove,
            ..SetCredential::default()
        })
    }

    fn read_values(self, spec: &Node) -> Result<BTreeMap<String, Vec<u8>>, Refusal> {
        if self == Self::GenericSecret {
            let pairs = read_asset_spec::<GenericSecretSpec>(spec, &[])?.key_value_pairs;
            return Ok(pairs.into_iter().map(|pair| (pair.key, pair.value.into_bytes())).collect());
        }
        spec.expect_keys(self.fields()).map_err(|problem| problem.refusal.within("spec"))?;
        let mut given: BTreeMap<String, String> = read_asset_spec(spec, &[])?;
        let mut values = BTreeMap::new();
        for field in self.fields() {
            let Some(value) = given.remove(*field) else {
                let refusal = Refusal::invalid("it is missing; give every value");
                return Err(refusal.within(field).within("spec"));
            };
            values.insert(key_for(field).to_owned(), value.into_bytes());
        }
        Ok(values)
    }
}
