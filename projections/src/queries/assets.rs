//! Lists and describes assets and policies.
//!
//! Sealed (encrypted) environment variables are decrypted only when a single asset or policy is
//! described.

use std::sync::Arc;

use allot_bus_schemas::{
    Answer, Asset, AssetName, AssetView, EntityType, List, Refusal, Values, Word, WorkloadKind,
};
use allot_domain::{
    ClusterId, State,
    access::{Grants, Noun, Permission, Place, Verb, find_scope},
    assets, policies,
    secrets::{Vault, open_any, reveal},
};

use super::{
    as_of,
    paging::{Page, next_page_token},
};

/// A volume's view names at most this many of the nodes that have it.
const MAX_NODES: usize = 100;

pub(super) fn list(
    state: &State,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    list: &List,
    mut page: Page,
) -> Result<Answer, Refusal> {
    let kind = list.r#type();
    let mut answer = as_of(&state.head);
    if list.effective {
        let place = find_scope(state, grants, cluster, &list.scope)?;
        grants.require(Permission(Noun::Policies, Verb::Read), grants.place(state, place.id()))?;
        let workload_kind = WorkloadKind::from_word(&list.name)
            .map_err(|problem| Refusal::invalid(problem).within("name"))?;
        answer.policies.push(policies::effective_view(state, vault, place, workload_kind)?);
        return Ok(answer);
    }

    let scope = if list.scope.is_empty() {
        None
    } else {
        Some(find_scope(state, grants, cluster, &list.scope)?)
    };
    let mut ids = page.start().id..=u64::MAX;
    let mut values = Values::default();
    if !list.name.is_empty() {
        let asset = find_named(state, grants, cluster, list, scope)?;
        ids = asset.id..=asset.id;
        // The secrets of credentials and channels are never shown.
        if !matches!(kind, EntityType::Credential | EntityType::Channel) {
            // If the values cannot be opened, the asset is shown with them sealed.
            values = open_any(vault, asset.sealed.as_ref()).unwrap_or_default();
        }
    }

    let wanted = state.assets.range(ids).filter(|(id, asset)| {
        let home = state.place_or_account(asset.scope_id);
        // A scope lists its own policies only, but also the assets that it inherits.
        let is_listed_in = |scope: Place| {
            if kind == EntityType::Policy { home == scope } else { home.contains(scope) }
        };
        asset.r#type() == kind && scope.is_none_or(is_listed_in) && grants.sees(state, **id)
    });
    let next = if kind == EntityType::Policy {
        let views = wanted.map(|(id, policy)| (*id, policies::view(state, policy, &values)));
        page.fill(&mut answer.policies, views)
    } else {
        let views = wanted.map(|(id, asset)| (*id, view(state, grants, asset, &values)));
        page.fill(&mut answer.assets, views)
    };
    answer.next_page = next_page_token(answer.position, next);
    Ok(answer)
}

/// Finds the asset to describe. With a scope, that is the one that a workload there would get.
fn find_named<'a>(
    state: &'a State,
    grants: &Grants,
    cluster: ClusterId,
    list: &List,
    scope: Option<Place>,
) -> Result<&'a Arc<Asset>, Refusal> {
    if let Some(place) = scope
        && list.r#type() != EntityType::Policy
        && let Ok(nearest) = state.asset_for(list.r#type(), place, grants.actor.id, &list.name)
        && grants.sees(state, nearest.id)
    {
        return Ok(nearest);
    }
    let name = AssetName {
        r#type: list.r#type,
        name: list.name.to_lowercase(),
        scope: list.scope.clone(),
    };
    assets::find(state, grants, cluster, &name)
}

/// Names the nodes that have the asset's volume. The list is empty for any other kind of asset.
fn nodes_with_volume(state: &State, grants: &Grants, asset: &Asset) -> Vec<String> {
    let Some(volume) = &asset.volume else { return Vec::new() };
    let nodes = state.nodes.values().filter(|node| {
        let file_system = node.inventory.storage_classes.get(&volume.storage_class);
        file_system == Some(&volume.file_system) && grants.sees(state, node.id.0)
    });
    nodes.take(MAX_NODES).map(|node| node.name.to_string()).collect()
}

fn view(state: &State, grants: &Grants, asset: &Asset, values: &Values) -> AssetView {
    let stamp = state.stamps.get(&asset.id).cloned().unwrap_or_default();
    let place = state.place_or_account(asset.scope_id);
    let mut spec = asset.spec.clone();
    if let Some(spec) = &mut spec {
        reveal("spec", spec, values);
    }
    let is_private = asset.owner_id != 0;
    AssetView {
        id: asset.id,
        r#type: asset.r#type,
        name: asset.name.clone(),
        scope: if is_private { None } else { Some(state.scope_text(place)) },
        lineage: place.lineage(),
        description: asset.description.clone(),
        spec,
        credential_type: asset.credential_type,
        keys: asset.keys.iter().chain(asset.data.keys()).cloned().collect(),
        data: asset.data.clone(),
        volume: asset.volume.clone(),
        channel: asset.channel.clone(),
        nodes: nodes_with_volume(state, grants, asset),
        created_by: stamp.created_by.to_string(),
        created_at: stamp.created_at,
        updated_at: stamp.updated_at,
        version: state.version_of(asset.id),
    }
}
