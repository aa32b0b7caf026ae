//! What is shared down the tree from a scope. Policies and notification channels are kept, guarded and deleted in the same way.

mod apply;
pub mod channels;
mod credentials;
mod delete;
pub(crate) mod events;
mod references;
mod volumes;

use std::sync::Arc;

use allot_bus_schemas::{Asset, AssetName, EntityType, PERSONAL, Refusal, Word};
pub(crate) use apply::{Saving, apply_asset, check_form, save};
pub(crate) use credentials::set_credential;
pub(crate) use delete::{delete, delete_all_in};
pub use references::pod_secrets;
pub(crate) use references::{check_not_personal, find_imposable, resolve_references};

use crate::{
    ClusterId, State,
    access::{Grants, Noun, Place, find_scope},
    names::missing,
};

/// Each with the noun whose permissions guard it, and its kind in a manifest.
pub const TYPES: [(EntityType, Noun, &str); 9] = [
    (EntityType::Policy, Noun::Policies, "Policy"),
    (EntityType::Environment, Noun::Environments, "Environment"),
    (EntityType::ComputeResource, Noun::ComputeResources, "ComputeResource"),
    (EntityType::Template, Noun::Templates, "Template"),
    (EntityType::DataSource, Noun::DataSources, "DataSource"),
    (EntityType::Credential, Noun::Credentials, "Credential"),
    (EntityType::ConfigMap, Noun::DataSources, "ConfigMap"),
    (EntityType::Volume, Noun::PvcAssets, "Volume"),
    (EntityType::Channel, Noun::NotificationSettings, "Channel"),
];

/// `None` unless it is a type of asset.
pub fn noun_of(kind: EntityType) -> Option<Noun> {
    TYPES.iter().find(|(own, ..)| *own == kind).map(|(_, noun, _)| *noun)
}

fn kind_word(asset: &Asset) -> &'static str {
    TYPES.iter().find(|(own, ..)| *own == asset.r#type()).map_or("", |(.., word)| word)
}

fn noun_text(kind: EntityType) -> String {
    kind.word().replace('-', " ")
}

/// Within which its name is unique.
fn parent(asset: &Asset) -> u64 {
    if asset.owner_id == 0 { asset.scope_id } else { asset.owner_id }
}

pub fn is_personal(name: &str) -> bool {
    name.starts_with(PERSONAL)
}

impl State {
    /// `parent` is a scope, or a personal credential's owner.
    pub fn asset_in(&self, kind: EntityType, parent: u64, name: &str) -> Option<&Arc<Asset>> {
        self.assets.get(&self.names.get(kind, parent, name)?)
    }

    /// The nearest of that name in the place or above it, or else the sender's own.
    pub fn asset_for(
        &self,
        kind: EntityType,
        place: Place,
        sender: u64,
        name: &str,
    ) -> Result<&Arc<Asset>, Refusal> {
        let found = match is_personal(name) {
            true => self.asset_in(kind, sender, name),
            false => place
                .and_above()
                .into_iter()
                .find_map(|scope| self.asset_in(kind, scope.id(), name)),
        };
        found.ok_or_else(|| {
            let (noun, word, scope) = (noun_text(kind), kind.word(), self.scope_text(place));
            Refusal::not_found(format!(
                "{scope} has no {noun} {name:?}; `allot {word} list --scope {scope}` shows those that it can use"
            ))
        })
    }
}

/// One that the caller may see.
pub fn find<'a>(
    state: &'a State,
    grants: &Grants,
    cluster: ClusterId,
    named: &AssetName,
) -> Result<&'a Arc<Asset>, Refusal> {
    let (kind, name) = (named.r#type(), &named.name);
    let scope = (!named.scope.is_empty())
        .then(|| find_scope(state, grants, cluster, &named.scope))
        .transpose()?;
    let mut found = state.assets.values().filter(|asset| {
        asset.r#type() == kind
            && asset.name == *name
            && scope.is_none_or(|scope| scope.id() == parent(asset))
            && grants.sees(state, asset.id)
    });
    match (found.next(), found.next()) {
        (Some(only), None) => Ok(only),
        (None, _) => Err(missing(kind, name)),
        (Some(first), Some(second)) => {
            let [first, second] =
                [first, second].map(|own| state.scope_text(state.place_or_account(own.scope_id)));
            Err(Refusal::invalid(format!("{first} and {second} each have a {name}; say which"))
                .within("scope"))
        }
    }
}
