//! The one place that says which permission each command and each query requires.
//!
//! [`authorize_action`] and [`authorize_question`] match every kind of request by name, so a new
//! kind does not compile until it has been given a rule. They share the lookups of [`Gate`], which
//! never let a refusal reveal an object that is hidden from the caller.
//!
//! A change that hands out permissions, such as a new access rule or role, also requires the caller
//! to hold those permissions. That is checked where the change is worked out, with
//! [`Grants::shortfall`] or [`Grants::cover`].

mod actions;
mod gate;
mod questions;

pub use actions::authorize_action;
use allot_bus_schemas::{ActorType, EntityType, Refusal, Word, WorkloadKind};
use gate::Gate;
pub use questions::{authorize_question, authorize_volume_copy};

use super::{Grants, Noun, Permission, Verb, settings};
use crate::{State, assets, workloads::Workload};

/// The actors that can hold access rules.
const MEMBERS: &[ActorType] = &[ActorType::User, ActorType::ServiceAccount];

/// Returns the noun, or type of object, whose permissions guard creating and changing this kind of
/// workload.
pub fn noun_for(kind: WorkloadKind) -> Noun {
    match kind {
        WorkloadKind::Unspecified | WorkloadKind::Training | WorkloadKind::Distributed => {
            Noun::Trainings
        }
        WorkloadKind::Workspace => Noun::Workspaces,
        WorkloadKind::Inference => Noun::Inferences,
    }
}

/// Returns the extra permission that it takes to enter, change or end someone else's workload,
/// while the account's setting `restrictToCreator` is on.
pub(super) fn non_creator_permission(
    state: &State,
    workload: &Workload,
    actor_id: u64,
) -> Option<Permission> {
    if settings::restricts_to_creator(&state.access.settings) && workload.creator.id != actor_id {
        Some(Permission(Noun::Workloads, Verb::Administer))
    } else {
        None
    }
}

/// Checks that the caller may enter this workload's pods or copy its files. The workload may be one
/// from the history, which is no longer in the state.
pub fn authorize_entry(state: &State, grants: &Grants, workload: &Workload) -> Result<(), Refusal> {
    Gate { state, grants, cluster: workload.cluster }.on_workload(workload, Verb::Exec)
}

pub(super) fn may_suspend(state: &State, grants: &Grants, workload: &Workload) -> bool {
    Gate { state, grants, cluster: workload.cluster }.on_workload(workload, Verb::Update).is_ok()
}

/// Requires a type of caller, for a request that needs no permission beyond that.
fn require_actor(grants: &Grants, allowed: &[ActorType], request: &str) -> Result<(), Refusal> {
    if allowed.contains(&grants.actor.r#type()) {
        return Ok(());
    }
    let allowed: Vec<_> = allowed.iter().map(|kind| kind.word()).collect();
    Err(Refusal::forbidden(format!(
        "`{request}` is only for a {} login, and you are using another kind of login",
        allowed.join(" or ")
    )))
}

fn asset_noun(kind: EntityType) -> Result<Noun, Refusal> {
    assets::noun_of(kind)
        .ok_or_else(|| Refusal::invalid("give a type of asset, such as template").within("type"))
}
