//! Listing and describing assets and policies. Only describing one opens its environment variables.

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
    paging::{Cursor, Page},
};

const MAX_NODES: usize = 100;

pub(super) fn list(
    state: &State,
    grants: &Grants,
    vault: &dyn Vault,
    cluster: ClusterId,
    list: &List,
    mut page: Page,
) -> Result<Answer, Refusal> {
    let (kind, mut answer) = (list.r#type(), as_of(&state.head));
    let scope = (!list.scope.is_empty() || list.effective)
        .then(|| find_scope(state, grants, cluster, &list.scope))
        .transpose()?;
    if let Some(place) = scope.filter(|_| list.effective) {
        grants.require(Permission(Noun::Policies, Verb::Read), grants.place(state, place.id()))?;
        let kind = WorkloadKind::from_word(&list.name)
            .map_err(|problem| Refusal::invalid(problem).within("name"))?;
        return Ok(Answer {
            policies: vec![policies::effective_view(state, vault, place, kind)?],
            ..answer
        });
    }
    let described = (!list.name.is_empty())
        .then(|| describe(state, grants, cluster, list, scope))
        .transpose()?;
    // It is shown all the same, with its values sealed, if they cannot be opened.
    let opened = described
        .filter(|_| ![EntityType::Credential, EntityType::Channel].contains(&kind))
        .and_then(|own| open_any(vault, own.sealed.as_ref()).ok());
    let values = opened.unwrap_or_default();
    let ids = described.map_or(page.start().id..=u64::MAX, |own| own.id..=own.id);
    let wanted = state.assets.range(ids).filter(|(id, asset)| {
        let home = state.place_or_account(asset.scope_id);
        let is_there = |scope: Place| {
            if kind == EntityType::Policy { home == scope } else { home.contains(scope) }
        };
        asset.r#type() == kind && scope.is_none_or(is_there) && grants.sees(state, **id)
    });
    let next = match kind {
        EntityType::Policy => page.fill(
            &mut answer.policies,
            wanted.map(|(id, own)| (*id, policies::view(state, own, &values))),
        ),
        _ => page.fill(
            &mut answer.assets,
            wanted.map(|(id, own)| (*id, view(state, grants, own, &values))),
        ),
    };
    answer.next_page = next
        .map(|id| Cursor { position: answer.position, id, part: 0 }.token())
        .unwrap_or_default();
    Ok(answer)
}

/// With a scope, it is the one that a workload there would get.
fn describe<'a>(
    state: &'a State,
    grants: &Grants,
    cluster: ClusterId,
    list: &List,
    scope: Option<Place>,
) -> Result<&'a Arc<Asset>, Refusal> {
    let shared = scope.filter(|_| list.r#type() != EntityType::Policy);
    let nearest = shared
        .and_then(|place| state.asset_for(list.r#type(), place, grants.actor.id, &list.name).ok());
    let named = AssetName {
        r#type: list.r#type,
        name: list.name.to_lowercase(),
        scope: list.scope.clone(),
    };
    nearest
        .filter(|own| grants.sees(state, own.id))
        .map_or_else(|| assets::find(state, grants, cluster, &named), Ok)
}

fn view(state: &State, grants: &Grants, asset: &Asset, values: &Values) -> AssetView {
    let (stamp, mut spec) =
        (state.stamps.get(&asset.id).cloned().unwrap_or_default(), asset.spec.clone());
    spec.iter_mut().for_each(|spec| reveal("spec", spec, values));
    let nodes = asset.volume.iter().flat_map(|volume| {
        let has_it = |classes: &std::collections::BTreeMap<_, _>| {
            classes.get(&volume.storage_class) == Some(&volume.file_system)
        };
        state.nodes.values().filter(move |node| {
            has_it(&node.inventory.storage_classes) && grants.sees(state, node.id.0)
        })
    });
    AssetView {
        id: asset.id,
        r#type: asset.r#type,
        name: asset.name.clone(),
        scope: (asset.owner_id == 0)
            .then(|| state.scope_text(state.place_or_account(asset.scope_id))),
        lineage: state.place_or_account(asset.scope_id).lineage(),
        description: asset.description.clone(),
        spec,
        credential_type: asset.credential_type,
        keys: asset.keys.iter().chain(asset.data.keys()).cloned().collect(),
        data: asset.data.clone(),
        volume: asset.volume.clone(),
        channel: asset.channel.clone(),
        nodes: nodes.take(MAX_NODES).map(|node| node.name.to_string()).collect(),
        created_by: stamp.created_by.to_string(),
        created_at: stamp.created_at,
        updated_at: stamp.updated_at,
        version: state.version_of(asset.id),
    }
}
