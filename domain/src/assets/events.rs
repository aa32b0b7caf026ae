//! Applies the events about assets to the state.

use std::sync::Arc;

use allot_bus_schemas::{Asset, Entity, EntityType};

use super::{noun_of, parent};
use crate::{Corrupt, State};

pub(crate) fn set(state: &mut State, asset: &Asset) -> Result<(), Corrupt> {
    check_type_is_known(asset.r#type())?;
    state.claim_name(asset.r#type(), parent(asset), &asset.name, asset.id);
    state.assets.insert(asset.id, Arc::new(asset.clone()));
    if asset.channel.is_some() {
        state.channels.insert(asset.id);
    }
    Ok(())
}

pub(crate) fn remove(state: &mut State, entity: &Entity) -> Result<(), Corrupt> {
    check_type_is_known(entity.r#type())?;
    let asset = state.assets.remove(&entity.id).ok_or(Corrupt::Missing("asset", entity.id))?;
    state.names.remove(asset.r#type(), parent(&asset), &asset.name);
    state.channels.remove(&asset.id);
    Ok(())
}

/// All types of asset use the same kinds of event. So a type that a later version added must stop
/// the log's reader here, just as an unknown kind of event does.
fn check_type_is_known(asset_type: EntityType) -> Result<(), Corrupt> {
    match noun_of(asset_type) {
        Some(_) => Ok(()),
        None => Err(Corrupt::UnknownKind),
    }
}
