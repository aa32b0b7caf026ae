//! Which object an event or an action is about.

use allot_bus_schemas::{
    Actor, ActorType, CommandRefused, EntityType, Refusal, Word, action, change::Kind,
    limits::USER_NAME_CHARACTERS,
};

use crate::{State, access::Scope};

/// The type and id of the object that an event is about. The id is 0 for the account and for a node's login.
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
        Kind::LoginCreated(login) | Kind::SignedIn(login) => owner(login.actor),
        Kind::LoginEnded(ended) | Kind::SignedOut(ended) => owner(ended.actor),
        Kind::SessionRenewed(renewed) => owner(renewed.actor),
        Kind::SignInFailed(failed) => owner(failed.target),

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
            (Type::Workload, held.placement.as_ref().map_or(0, |room| room.workload_id))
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

fn owner(actor: Option<Actor>) -> (EntityType, u64) {
    match actor.map(|actor| (actor.r#type(), actor.id)) {
        Some((ActorType::User, id)) => (EntityType::User, id),
        Some((ActorType::ServiceAccount, id)) => (EntityType::ServiceAccount, id),
        _ => (EntityType::Login, 0),
    }
}

/// The event for a refused request, filed under the project or cluster that it named.
pub fn refusal_record(
    state: &State,
    cluster: &str,
    attempt: CommandRefused,
    refusal: Refusal,
) -> CommandRefused {
    use EntityType::{Cluster, Department, JoinToken, Node, NodePool, Project, Topology, Workload};
    if let Ok(scope) = Scope::read(&attempt.scope) {
        let (cluster, scope_id) = scope.locate(state, cluster);
        return CommandRefused {
            cluster: cut(cluster),
            scope_id,
            refusal: Some(refusal),
            ..attempt
        };
    }
    let kind = attempt.entity_type();
    let cluster = match kind {
        Cluster => attempt.entity_name.as_str(),
        Department | Project | Workload | Node | NodePool | Topology | JoinToken => cluster,
        _ => {
            return CommandRefused {
                entity_name: cut(&attempt.entity_name),
                refusal: Some(refusal),
                ..attempt
            };
        }
    };
    let cluster_id = state.find_cluster(cluster).unwrap_or_default().0;
    let narrower = match kind {
        Workload => state.find(Project, cluster_id, &attempt.project).ok(),
        Department | Project => state.find(kind, cluster_id, &attempt.entity_name).ok(),
        _ => None,
    };
    CommandRefused {
        cluster: cut(if cluster.is_empty() { allot_bus_schemas::DEFAULT } else { cluster }),
        scope_id: narrower.unwrap_or(cluster_id),
        entity_name: cut(&attempt.entity_name),
        project: cut(&attempt.project),
        refusal: Some(refusal),
        ..attempt
    }
}

/// Such names have not been checked, and may be of any length.
fn cut(text: &str) -> String {
    text.chars().take(USER_NAME_CHARACTERS).collect()
}

/// What a refusal's event keeps of the action: what was attempted, and on what.
pub fn attempted(action: &action::Kind) -> CommandRefused {
    use EntityType as Type;
    use action::Kind as Action;
    let policy = if let Action::ApplyPolicy(own) = action {
        own.workload_kind().word().to_lowercase()
    } else {
        String::new()
    };
    let (entity_type, name, project) = match action {
        Action::ApplyCluster(cluster) => (Type::Cluster, cluster.name.as_str(), ""),
        Action::ApplyDepartment(department) => (Type::Department, department.name.as_str(), ""),
        Action::DeleteDepartment(named) => (Type::Department, named.name.as_str(), ""),
        Action::ApplyProject(project) => (Type::Project, project.name.as_str(), ""),
        Action::AllowInProject(project) => (Type::Project, project.name.as_str(), ""),
        Action::DeleteProject(named) => (Type::Project, named.name.as_str(), ""),
        Action::UpdateQuota(update) => (update.r#type(), update.name.as_str(), ""),
        Action::ApplyNodePool(pool) => (Type::NodePool, pool.name.as_str(), ""),
        Action::DeleteNodePool(named) => (Type::NodePool, named.name.as_str(), ""),
        Action::ApplyTopology(topology) => (Type::Topology, topology.name.as_str(), ""),
        Action::DeleteTopology(named) => (Type::Topology, named.name.as_str(), ""),
        Action::EnrollNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::LabelNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::TaintNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::DeleteNode(node)
        | Action::CordonNode(node)
        | Action::UncordonNode(node)
        | Action::DrainNode(node) => (Type::Node, node.name.as_str(), ""),
        Action::SubmitWorkload(workload) => {
            (Type::Workload, workload.name.as_str(), workload.project.as_str())
        }
        Action::UpdateWorkload(workload) => {
            (Type::Workload, workload.name.as_str(), workload.project.as_str())
        }
        Action::ScaleWorkload(_) => (Type::Workload, "", ""),
        Action::SuspendWorkload(workload)
        | Action::ResumeWorkload(workload)
        | Action::DeleteWorkload(workload) => {
            (Type::Workload, workload.name.as_str(), workload.project.as_str())
        }
        Action::DeleteCluster(named) => (Type::Cluster, named.name.as_str(), ""),
        Action::CreateJoinToken(_) => (Type::JoinToken, "", ""),
        Action::DeleteJoinToken(named) => (Type::JoinToken, named.name.as_str(), ""),
        Action::ApplyUser(user) => (Type::User, user.name.as_str(), ""),
        Action::UpdateUser(user) => (Type::User, user.name.as_str(), ""),
        Action::DeleteUser(user) => (Type::User, user.name.as_str(), ""),
        Action::ResetPassword(user) => (Type::User, user.name.as_str(), ""),
        Action::ApplyServiceAccount(account) => (Type::ServiceAccount, account.name.as_str(), ""),
        Action::UpdateServiceAccount(account) => (Type::ServiceAccount, account.name.as_str(), ""),
        Action::DeleteServiceAccount(account) => (Type::ServiceAccount, account.name.as_str(), ""),
        Action::RotateSecret(account) => (Type::ServiceAccount, account.name.as_str(), ""),
        Action::CreateAccessKey(key) => (Type::AccessKey, key.name.as_str(), ""),
        Action::DeleteAccessKey(key) => (Type::AccessKey, key.name.as_str(), ""),
        Action::ApplyRole(role) => (Type::Role, role.name.as_str(), ""),
        Action::UpdateRole(role) => (Type::Role, role.name.as_str(), ""),
        Action::DeleteRole(role) => (Type::Role, role.name.as_str(), ""),
        Action::ApplyAccessRule(rule) => {
            let holder =
                [&rule.user, &rule.service_account].into_iter().find(|name| !name.is_empty());
            (Type::AccessRule, holder.unwrap_or(&rule.group).as_str(), "")
        }
        Action::DeleteAccessRule(rule) => (Type::AccessRule, rule.name.as_str(), ""),
        Action::ApplyIdentityProvider(provider) => {
            (Type::IdentityProvider, provider.name.as_str(), "")
        }
        Action::SetProviderSecret(provider) => (Type::IdentityProvider, provider.name.as_str(), ""),
        Action::DeleteIdentityProvider(provider) => {
            (Type::IdentityProvider, provider.name.as_str(), "")
        }
        Action::ApplyAsset(asset) => (asset.r#type(), asset.name.as_str(), ""),
        Action::SetCredential(credential) => (Type::Credential, credential.name.as_str(), ""),
        Action::SetChannel(channel) => (Type::Channel, channel.name.as_str(), ""),
        Action::ApplyPolicy(_) => (Type::Policy, policy.as_str(), ""),
        Action::DeleteAsset(asset) => (asset.r#type(), asset.name.as_str(), ""),
        Action::CreateLogin(_) | Action::SignOut(_) => (Type::Login, "", ""),
        Action::ReportNode(_)
        | Action::ReportPod(_)
        | Action::ReportDeletion(_)
        | Action::MarkNode(_) => (Type::Node, "", ""),
        Action::Expire(_)
        | Action::RaiseLogVersion(_)
        | Action::ApplySettings(_)
        | Action::UpdateSettings(_)
        | Action::RecordExport(_) => (Type::Account, "", ""),
    };
    let [role, scope] = match action {
        Action::ApplyAccessRule(rule) => [&rule.role, &rule.scope].map(|text| cut(text)),
        Action::ApplyAsset(own) => [String::new(), cut(&own.scope)],
        Action::SetCredential(own) => [String::new(), cut(&own.scope)],
        Action::SetChannel(own) => [String::new(), cut(&own.scope)],
        Action::ApplyPolicy(own) => [String::new(), cut(&own.scope)],
        Action::DeleteAsset(own) => [String::new(), cut(&own.scope)],
        _ => Default::default(),
    };
    CommandRefused {
        role,
        scope,
        action: action.word().to_owned(),
        entity_type: entity_type.into(),
        entity_name: cut(name),
        project: cut(project),
        ..CommandRefused::default()
    }
}
