//! Which permission each query requires.

use std::sync::Arc;

use allot_bus_schemas::{
    ActorType, Asset, Connect, EntityType, Purpose, Refusal, UsageLevel, Word, question::Kind,
};

use super::{Gate, MEMBERS, asset_noun, require_actor};
use crate::{
    ClusterId, ProjectId, State,
    access::{Grants, Noun, Permission, Verb},
};

/// Checks that the caller may ask the question at all. Whoever answers it must still leave out what
/// is hidden from the caller. Pass the current state, even for a question about the past.
pub fn authorize_question(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    question: &Kind,
) -> Result<(), Refusal> {
    let gate = Gate { state, grants, cluster };
    match question {
        Kind::List(list) => {
            require_actor(grants, MEMBERS, question.word())?;
            authorize_list(&gate, list.r#type())
        }
        Kind::History(history) if history.complete => {
            gate.in_account(Noun::EventsHistory, Verb::Read)
        }
        Kind::Replay(_) => gate.in_account(Noun::EventsHistory, Verb::Read),
        Kind::Readings(_) => gate.in_account(Noun::Cluster, Verb::Read),
        Kind::Usage(usage) => {
            grants.require_somewhere(Permission(usage_noun(usage.level())?, Verb::Read))
        }
        Kind::Consumption(_) => grants.require_somewhere(Permission(Noun::Workloads, Verb::Read)),
        Kind::Settings(_) => gate.in_account(Noun::Settings, Verb::Read),
        Kind::ReadOutput(read) => {
            gate.in_project(Noun::Workloads, Verb::Output, &read.project).map(drop)
        }
        Kind::Status(_)
        | Kind::History(_)
        | Kind::Diff(_)
        | Kind::DryRun(_)
        | Kind::Identity(_)
        | Kind::Permits(_)
        | Kind::Locate(_)
        | Kind::CheckAccess(_) => require_actor(grants, MEMBERS, question.word()),
        Kind::Connect(connect) => authorize_connect(&gate, connect),
        Kind::StoreUpload(part) => gate.submit_any_kind(&part.project).map(drop),
        Kind::Assignments(_)
        | Kind::PodSecrets(_)
        | Kind::CheckTunnel(_)
        | Kind::ReadUpload(_)
        | Kind::FetchFiles(_)
        | Kind::NetworkMap(_)
        | Kind::Retention(_) => require_actor(grants, &[ActorType::Node], question.word()),
        Kind::Visit(_) | Kind::Route(_) => {
            Err(Refusal::forbidden(format!("`{}` is only for the gateway", question.word())))
        }
    }
}

fn usage_noun(level: UsageLevel) -> Result<Noun, Refusal> {
    Ok(match level {
        UsageLevel::Unspecified => {
            return Err(Refusal::invalid("give one, such as node").within("level"));
        }
        UsageLevel::Cluster => Noun::Cluster,
        UsageLevel::Pool => Noun::NodePools,
        UsageLevel::Node | UsageLevel::Gpu => Noun::Nodes,
        UsageLevel::Department | UsageLevel::DepartmentPool => Noun::Department,
        UsageLevel::Project | UsageLevel::ProjectPool => Noun::Project,
        UsageLevel::Workload | UsageLevel::Pod | UsageLevel::PodGpu => Noun::Workloads,
    })
}

/// Refuses a list only if the caller could not see any object of that type.
fn authorize_list(gate: &Gate<'_>, kind: EntityType) -> Result<(), Refusal> {
    let read_somewhere = |noun| gate.grants.require_somewhere(Permission(noun, Verb::Read));
    match kind {
        EntityType::Workload => read_somewhere(Noun::Workloads),
        EntityType::Project => read_somewhere(Noun::Project),
        EntityType::Department => read_somewhere(Noun::Department),
        EntityType::Cluster => read_somewhere(Noun::ClustersMinimal),
        EntityType::Node => gate.in_cluster(Noun::Nodes, Verb::Read),
        EntityType::NodePool => gate.in_cluster(Noun::NodePoolsMinimal, Verb::Read),
        EntityType::Topology => gate.in_cluster(Noun::Topologies, Verb::Read),
        EntityType::JoinToken => gate.in_cluster(Noun::Nodes, Verb::Join),
        EntityType::User => read_somewhere(Noun::Users),
        EntityType::ServiceAccount => read_somewhere(Noun::ServiceAccount),
        EntityType::Role => read_somewhere(Noun::Roles),
        EntityType::AccessRule => read_somewhere(Noun::AccessRules),
        EntityType::IdentityProvider => read_somewhere(Noun::SecuritySettings),
        // Everyone can see their own access keys and personal credentials.
        EntityType::AccessKey | EntityType::Credential => Ok(()),
        EntityType::Policy
        | EntityType::Environment
        | EntityType::ComputeResource
        | EntityType::Template
        | EntityType::DataSource
        | EntityType::ConfigMap
        | EntityType::Channel
        | EntityType::Volume => read_somewhere(asset_noun(kind)?),
        EntityType::Account | EntityType::Login | EntityType::Unspecified => {
            let problem = format!("{:?} cannot be listed; ask for another type", kind.word());
            Err(Refusal::invalid(problem).within("type"))
        }
    }
}

fn authorize_connect(gate: &Gate<'_>, connect: &Connect) -> Result<(), Refusal> {
    if !connect.volume.is_empty() {
        authorize_volume_copy(gate.state, gate.grants, gate.cluster, connect)?;
    } else if connect.passage.as_ref().is_some_and(|passage| passage.purpose().is_copy()) {
        // Files can be copied from a workload that is only in the history, so it cannot be looked
        // up here. Whoever finds it must also call `authorize_entry`.
        gate.in_project(Noun::Workloads, Verb::Exec, &connect.project)?;
    } else {
        gate.on_named_workload(&connect.project, &connect.name, Verb::Exec)?;
    }
    Ok(())
}

/// Checks a copy to or from a volume, and returns the project that the copy acts in and the volume.
///
/// Anyone who could mount the volume in a workload may copy from it. Copying to a volume that
/// belongs to a wider scope than the project also requires the permission to update that volume.
pub fn authorize_volume_copy(
    state: &State,
    grants: &Grants,
    cluster: ClusterId,
    connect: &Connect,
) -> Result<(ProjectId, Arc<Asset>), Refusal> {
    let place = Gate { state, grants, cluster }.submit_any_kind(&connect.project)?;
    let volume = state.asset_for(EntityType::Volume, place, 0, &connect.volume)?;
    let writes =
        connect.passage.as_ref().is_some_and(|passage| passage.purpose() == Purpose::CopyIn);
    if writes && volume.scope_id != place.id() {
        let permission = Permission(asset_noun(EntityType::Volume)?, Verb::Update);
        grants.require(permission, state.place_or_account(volume.scope_id))?;
    }
    Ok((ProjectId(place.project), volume.clone()))
}
