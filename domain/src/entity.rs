//! Which object an event is about.

use allot_bus_schemas::{Actor, ActorType, EntityType, change::Kind};

/// Returns the type and id of the object that an event is about. The id is 0 for the account, and
/// for a login (a public key on the bus) that belongs to neither a user nor a service account.
pub fn entity_of(kind: &Kind) -> (EntityType, u64) {
    use EntityType as Type;
    match kind {
        Kind::LogStarted(_)
        | Kind::LogRestored(_)
        | Kind::LogVersionRaised(_)
        | Kind::WriterElected(_)
        | Kind::CommandRefused(_)
        | Kind::RefusalsSummarised(_)
        | Kind::Exported(_)
        | Kind::SettingsUpdated(_)
        | Kind::SignInFailuresSummarised(_) => (Type::Account, 0),
        Kind::LoginCreated(login) | Kind::SignedIn(login) => login_owner(login.actor),
        Kind::LoginEnded(ended) | Kind::SignedOut(ended) => login_owner(ended.actor),
        Kind::SessionRenewed(renewed) => login_owner(renewed.actor),
        Kind::SignInFailed(failed) => login_owner(failed.target),

        Kind::UserCreated(user) | Kind::UserUpdated(user) => (Type::User, user.id),
        Kind::UserDeleted(id) => (Type::User, id.id),
        Kind::PasswordReset(secret) | Kind::PasswordSet(secret) => (Type::User, secret.subject_id),
        Kind::ClaimsChanged(claims) => (Type::User, claims.user_id),
        Kind::ServiceAccountCreated(account) | Kind::ServiceAccountUpdated(account) => {
            (Type::ServiceAccount, account.id)
        }
        Kind::ServiceAccountDeleted(id) => (Type::ServiceAccount, id.id),
        Kind::SecretRotated(secret) => (Type::ServiceAccount, secret.subject_id),
        Kind::AccessKeyCreated(key) => (Type::AccessKey, key.id),
        Kind::AccessKeyDeleted(id) => (Type::AccessKey, id.id),
        Kind::RoleCreated(role) | Kind::RoleUpdated(role) => (Type::Role, role.id),
        Kind::RoleDeleted(id) => (Type::Role, id.id),
        Kind::AccessRuleCreated(rule) => (Type::AccessRule, rule.id),
        Kind::AccessRuleDeleted(id) => (Type::AccessRule, id.id),
        Kind::IdentityProviderCreated(provider) | Kind::IdentityProviderUpdated(provider) => {
            (Type::IdentityProvider, provider.id)
        }
        Kind::ProviderSecretSet(set) => (Type::IdentityProvider, set.id),
        Kind::IdentityProviderDeleted(id) => (Type::IdentityProvider, id.id),
        Kind::JoinTokenCreated(token) => (Type::JoinToken, token.id),
        Kind::JoinTokenUsed(id) | Kind::JoinTokenDeleted(id) => (Type::JoinToken, id.id),

        Kind::VolumeOpened(opened) => (Type::Volume, opened.volume_id),
        Kind::AssetCreated(asset) | Kind::AssetUpdated(asset) => (asset.r#type(), asset.id),
        Kind::AssetDeleted(entity) => (entity.r#type(), entity.id),
        Kind::Resealed(resealed) => {
            resealed.entity.map_or((Type::Account, 0), |entity| (entity.r#type(), entity.id))
        }

        Kind::ClusterDeleted(id) => (Type::Cluster, id.id),
        Kind::ClusterCreated(cluster) | Kind::ClusterUpdated(cluster) => {
            (Type::Cluster, cluster.id)
        }
        Kind::DepartmentCreated(department) | Kind::DepartmentUpdated(department) => {
            (Type::Department, department.id)
        }
        Kind::DepartmentDeleted(id) => (Type::Department, id.id),
        Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => {
            (Type::Project, project.id)
        }
        Kind::ProjectDeleted(id) => (Type::Project, id.id),
        Kind::NodePoolCreated(pool) | Kind::NodePoolUpdated(pool) => (Type::NodePool, pool.id),
        Kind::NodePoolDeleted(id) => (Type::NodePool, id.id),
        Kind::TopologyCreated(topology) | Kind::TopologyUpdated(topology) => {
            (Type::Topology, topology.id)
        }
        Kind::TopologyDeleted(id) => (Type::Topology, id.id),

        Kind::NodeEnrolled(node) => (Type::Node, node.id),
        Kind::NodeInventoried(change) => (Type::Node, change.node_id),
        Kind::NodeLabelled(change) => (Type::Node, change.node_id),
        Kind::NodeTainted(change) => (Type::Node, change.node_id),
        Kind::GpuWithheld(change) | Kind::GpuRestored(change) => (Type::Node, change.node_id),
        Kind::NodeMoved(change) => (Type::Node, change.node_id),
        Kind::NodeReady(id)
        | Kind::NodeNotReady(id)
        | Kind::NodeCordoned(id)
        | Kind::NodeUncordoned(id)
        | Kind::NodeDeleted(id) => (Type::Node, id.id),

        Kind::WorkloadSubmitted(workload) | Kind::WorkloadUpdated(workload) => {
            (Type::Workload, workload.id)
        }
        Kind::MemberAdded(member) => (Type::Workload, member.id),
        Kind::WorkloadScaled(scale) => (Type::Workload, scale.workload_id),
        Kind::PodEntered(entered) => (Type::Workload, entered.run.unwrap_or_default().workload_id),
        Kind::ResultsDeleted(deleted) => {
            (Type::Workload, deleted.run.unwrap_or_default().workload_id)
        }
        Kind::WorkloadPlaced(placement) | Kind::WorkloadGrown(placement) => {
            (Type::Workload, placement.workload_id)
        }
        Kind::PodStarted(run) => (Type::Workload, run.workload_id),
        Kind::PodUpdated(update) => (Type::Workload, update.run.unwrap_or_default().workload_id),
        Kind::PodEnded(ended) => (Type::Workload, ended.run.unwrap_or_default().workload_id),
        Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) => {
            (Type::Workload, eviction.workload_id)
        }
        Kind::WorkloadRetried(failure) | Kind::WorkloadFailed(failure) => {
            (Type::Workload, failure.workload_id)
        }
        Kind::RoomHeld(held) => {
            (Type::Workload, held.placement.as_ref().map_or(0, |placement| placement.workload_id))
        }
        Kind::LimitReached(reached) => (Type::Workload, reached.workload_id),
        Kind::NodesReserved(reservation) => (Type::Workload, reservation.workload_id),
        Kind::WorkloadCompleted(id)
        | Kind::WorkloadSuspended(id)
        | Kind::WorkloadResumed(id)
        | Kind::WorkloadReleased(id)
        | Kind::WorkloadDeleting(id)
        | Kind::WorkloadDeleted(id)
        | Kind::WorkloadRetired(id)
        | Kind::RoomReleased(id)
        | Kind::ReservationEnded(id) => (Type::Workload, id.id),
    }
}

fn login_owner(actor: Option<Actor>) -> (EntityType, u64) {
    match actor.map(|actor| (actor.r#type(), actor.id)) {
        Some((ActorType::User, id)) => (EntityType::User, id),
        Some((ActorType::ServiceAccount, id)) => (EntityType::ServiceAccount, id),
        _ => (EntityType::Login, 0),
    }
}
