//! Assets: named objects that belong to a scope and can be used in every scope beneath it, such as
//! templates, credentials and volumes.
//!
//! Policies and notification channels are stored, guarded and deleted in the same way, so they are
//! assets too. A personal credential is the exception: it belongs to a user or a service account,
//! not to a scope.

pub mod channels;
mod credentials;
mod delete;
pub(crate) mod events;
mod imposed;
mod references;
mod save;
mod volumes;

use std::sync::Arc;

use allot_bus_schemas::{
    ActionResult, Asset, AssetName, EntityType, Outcome, PERSONAL, Refusal, Word,
};
pub(crate) use credentials::set_credential;
pub(crate) use delete::{delete, delete_all_in};
pub(crate) use imposed::{check_not_personal, find_imposable};
pub use references::pod_secrets;
pub(crate) use references::resolve_references;
pub(crate) use save::{IfExists, apply_asset, check_form, save};

use crate::{
    ClusterId, State,
    access::{Grants, Noun, Place, find_scope},
    names::missing,
    outcome::result,
};

struct AssetType {
    entity_type: EntityType,
    /// The noun whose permissions guard it.
    noun: Noun,
    /// Its `kind` in a manifest.
    manifest_kind: &'static str,
}

const fn asset_type(entity_type: EntityType, noun: Noun, manifest_kind: &'static str) -> AssetType {
    AssetType { entity_type, noun, manifest_kind }
}

const TYPES: [AssetType; 9] = [
    asset_type(EntityType::Policy, Noun::Policies, "Policy"),
    asset_type(EntityType::Environment, Noun::Environments, "Environment"),
    asset_type(EntityType::ComputeResource, Noun::ComputeResources, "ComputeResource"),
    asset_type(EntityType::Template, Noun::Templates, "Template"),
    asset_type(EntityType::DataSource, Noun::DataSources, "DataSource"),
    asset_type(EntityType::Credential, Noun::Credentials, "Credential"),
    asset_type(EntityType::ConfigMap, Noun::DataSources, "ConfigMap"),
    asset_type(EntityType::Volume, Noun::PvcAssets, "Volume"),
    asset_type(EntityType::Channel, Noun::NotificationSettings, "Channel"),
];

/// Returns the noun whose permissions guard this type, or `None` if it is not a type of asset.
pub fn noun_of(kind: EntityType) -> Option<Noun> {
    TYPES.iter().find(|entry| entry.entity_type == kind).map(|entry| entry.noun)
}

fn manifest_kind(asset: &Asset) -> &'static str {
    let entry = TYPES.iter().find(|entry| entry.entity_type == asset.r#type());
    entry.map_or("", |entry| entry.manifest_kind)
}

fn result_for(asset: &Asset, outcome: Outcome) -> ActionResult {
    result(manifest_kind(asset), &asset.name, asset.id, outcome)
}

/// Returns the type as a message writes it, such as "data source".
fn noun_text(kind: EntityType) -> String {
    kind.word().replace('-', " ")
}

/// Returns the id under which the asset's name is unique: its owner's if it is a personal
/// credential, and otherwise its scope's.
fn parent(asset: &Asset) -> u64 {
    if asset.owner_id == 0 { asset.scope_id } else { asset.owner_id }
}

/// Whether this is the name of a personal credential.
pub fn is_personal(name: &str) -> bool {
    name.starts_with(PERSONAL)
}

impl State {
    /// Finds an asset of exactly this parent, which is a scope or a personal credential's owner.
    pub fn asset_in(&self, kind: EntityType, parent: u64, name: &str) -> Option<&Arc<Asset>> {
        self.assets.get(&self.names.get(kind, parent, name)?)
    }

    /// Finds the asset that a name means in `place`: the one in the nearest scope at or above it. A
    /// personal name is looked up among the credentials of `sender_id` instead.
    pub fn asset_for(
        &self,
        kind: EntityType,
        place: Place,
        sender_id: u64,
        name: &str,
    ) -> Result<&Arc<Asset>, Refusal> {
        let found = if is_personal(name) {
            self.asset_in(kind, sender_id, name)
        } else {
            place.and_above().into_iter().find_map(|scope| self.asset_in(kind, scope.id(), name))
        };
        found.ok_or_else(|| {
            let scope = self.scope_text(place);
            Refusal::not_found(format!(
                "{scope} has no {} {name:?}; `allot {} list --scope {scope}` shows those that it \
                 can use",
                noun_text(kind),
                kind.word()
            ))
        })
    }
}

/// Finds an asset that the caller may see. The scope may be left out if the name is unambiguous.
pub fn find<'a>(
    state: &'a State,
    grants: &Grants,
    cluster: ClusterId,
    named: &AssetName,
) -> Result<&'a Arc<Asset>, Refusal> {
    let name = &named.name;
    let scope_id = match named.scope.as_str() {
        "" => None,
        scope => Some(find_scope(state, grants, cluster, scope)?.id()),
    };
    let mut matches = state.assets.values().filter(|asset| {
        asset.r#type() == named.r#type()
            && asset.name == *name
            && scope_id.is_none_or(|id| id == parent(asset))
            && grants.sees(state, asset.id)
    });
    let first = matches.next().ok_or_else(|| missing(named.r#type(), name))?;
    if let Some(second) = matches.next() {
        let scope_of = |asset: &Asset| state.scope_text(state.place_or_account(asset.scope_id));
        let problem = format!(
            "{} and {} each have a {name}; say which with --scope",
            scope_of(first),
            scope_of(second)
        );
        return Err(Refusal::invalid(problem).within("scope"));
    }
    Ok(first)
}
