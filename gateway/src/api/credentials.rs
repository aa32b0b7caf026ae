//! Run:ai's sorts of credential, as Allot's types and keys.

use std::collections::BTreeMap;

use allot_bus_schemas::{AssetView, CredentialType, Refusal, SetCredential};
use allot_documents::Node;
use serde::Deserialize;

use super::{assets::read, table::Outcome};

#[derive(Clone, Copy, PartialEq)]
pub enum Credential {
    GenericSecret,
    /// A generic one that has just the keys that git reads.
    Password,
    DockerRegistry,
    AccessKey,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Pairs {
    key_value_pairs: Vec<Pair>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pair {
    key: String,
    value: String,
}

fn key_for(field: &str) -> &str {
    if field == "user" { "username" } else { field }
}

impl Credential {
    fn fields(self) -> &'static [&'static str] {
        match self {
            Self::GenericSecret => &[],
            Self::Password => &["user", "password"],
            Self::DockerRegistry => &["user", "password", "url"],
            Self::AccessKey => &["accessKeyId", "secretAccessKey"],
        }
    }

    /// None for a generic secret, which names its own.
    pub fn keys(self) -> impl Iterator<Item = &'static str> {
        self.fields().iter().map(|field| key_for(field))
    }

    pub fn r#type(self) -> CredentialType {
        match self {
            Self::GenericSecret | Self::Password => CredentialType::Generic,
            Self::DockerRegistry => CredentialType::Registry,
            Self::AccessKey => CredentialType::AccessKey,
        }
    }

    pub(super) fn includes(self, view: &AssetView) -> bool {
        view.credential_type() == self.r#type()
            && (self != Self::Password || view.keys == ["password", "username"])
    }

    /// Without its name and scope. The values take the place of all that `old` has.
    pub(super) fn read(self, spec: &Node, old: Option<&AssetView>) -> Outcome<SetCredential> {
        let fixed = |fields: &[&str]| {
            spec.expect_keys(fields).map_err(|problem| problem.refusal.within("spec"))?;
            let all: BTreeMap<String, String> = read(spec, &[])?;
            if let Some(missing) = fields.iter().find(|field| !all.contains_key(**field)) {
                return Err(Refusal::invalid("it is missing; give every value")
                    .within(missing)
                    .within("spec"));
            }
            Ok(all
                .into_iter()
                .map(|(field, value)| Pair { key: key_for(&field).into(), value })
                .collect())
        };
        let pairs: Vec<_> = match self {
            Self::GenericSecret => read::<Pairs>(spec, &[])?.key_value_pairs,
            _ => fixed(self.fields())?,
        };
        let values: BTreeMap<_, _> =
            pairs.into_iter().map(|own| (own.key, own.value.into_bytes())).collect();
        let remove = old
            .iter()
            .flat_map(|old| &old.keys)
            .filter(|key| !values.contains_key(*key))
            .cloned()
            .collect();
        Ok(SetCredential {
            r#type: self.r#type().into(),
            values,
            update: old.is_some(),
            remove,
            ..SetCredential::default()
        })
    }
}
