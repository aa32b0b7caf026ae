//! Removes from an event what no reader of the history may see.

use allot_bus_schemas::{Event, HistoryEntry, change::Kind};

/// Returns the event without hashes and sealed (encrypted) secrets. If the caller's `entry` for it
/// does not show where the request came from, the event does not either.
pub fn redacted(mut event: Event, entry: &HistoryEntry) -> Event {
    if entry.source_ip.is_none() {
        event.origin = None;
    }
    if let Some(kind) = event.change.as_mut().and_then(|change| change.kind.as_mut()) {
        redact(kind);
    }
    event
}

/// Every kind of event is named, so that a new one does not compile until someone decides what it
/// may show.
#[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
fn redact(kind: &mut Kind) {
    match kind {
        Kind::PasswordReset(secret) | Kind::PasswordSet(secret) | Kind::SecretRotated(secret) => {
            secret.hash.clear();
        }
        Kind::AccessKeyCreated(key) => key.hash.clear(),
        Kind::JoinTokenCreated(token) => token.hash.clear(),
        Kind::AssetCreated(asset) | Kind::AssetUpdated(asset) => asset.sealed = None,
        Kind::WorkloadSubmitted(workload) | Kind::WorkloadUpdated(workload) => {
            workload.sealed = None;
            workload.fingerprint.clear();
        }
        Kind::Resealed(resealed) => resealed.sealed = None,
        Kind::ProviderSecretSet(set) => set.secret = None,
        Kind::SignedIn(login) | Kind::LoginCreated(login) => login.refresh_token = None,
        Kind::SessionRenewed(renewed) => renewed.refresh_token = None,
        // The id would show the sender that a scope exists, after they were told that it does not.
        Kind::CommandRefused(refused) => refused.scope_id = 0,

        // These hold nothing secret.
        Kind::LogStarted(_)
        | Kind::WriterElected(_)
        | Kind::RefusalsSummarised(_)
        | Kind::Exported(_)
        | Kind::SettingsUpdated(_)
        | Kind::LogRestored(_)
        | Kind::LogVersionRaised(_)
        | Kind::LoginEnded(_)
        | Kind::SignedOut(_)
        | Kind::SignInFailed(_)
        | Kind::SignInFailuresSummarised(_)
        | Kind::ClusterCreated(_)
        | Kind::ClusterUpdated(_)
        | Kind::DepartmentCreated(_)
        | Kind::DepartmentUpdated(_)
        | Kind::DepartmentDeleted(_)
        | Kind::ProjectCreated(_)
        | Kind::ProjectUpdated(_)
        | Kind::ProjectDeleted(_)
        | Kind::NodePoolCreated(_)
        | Kind::NodePoolUpdated(_)
        | Kind::NodePoolDeleted(_)
        | Kind::TopologyCreated(_)
        | Kind::TopologyUpdated(_)
        | Kind::TopologyDeleted(_)
        | Kind::ClusterDeleted(_)
        | Kind::NodeEnrolled(_)
        | Kind::NodeInventoried(_)
        | Kind::NodeReady(_)
        | Kind::NodeNotReady(_)
        | Kind::NodeCordoned(_)
        | Kind::NodeUncordoned(_)
        | Kind::NodeLabelled(_)
        | Kind::NodeTainted(_)
        | Kind::NodeMoved(_)
        | Kind::NodeDeleted(_)
        | Kind::JoinTokenUsed(_)
        | Kind::JoinTokenDeleted(_)
        | Kind::GpuWithheld(_)
        | Kind::GpuRestored(_)
        | Kind::WorkloadPlaced(_)
        | Kind::WorkloadGrown(_)
        | Kind::PodStarted(_)
        | Kind::PodEnded(_)
        | Kind::WorkloadEvicted(_)
        | Kind::WorkloadShrunk(_)
        | Kind::WorkloadRetried(_)
        | Kind::WorkloadFailed(_)
        | Kind::WorkloadCompleted(_)
        | Kind::WorkloadSuspended(_)
        | Kind::WorkloadResumed(_)
        | Kind::WorkloadDeleting(_)
        | Kind::WorkloadDeleted(_)
        | Kind::WorkloadRetired(_)
        | Kind::PodUpdated(_)
        | Kind::LimitReached(_)
        | Kind::WorkloadReleased(_)
        | Kind::MemberAdded(_)
        | Kind::WorkloadScaled(_)
        | Kind::PodEntered(_)
        | Kind::ResultsDeleted(_)
        | Kind::RoomHeld(_)
        | Kind::RoomReleased(_)
        | Kind::NodesReserved(_)
        | Kind::ReservationEnded(_)
        | Kind::UserCreated(_)
        | Kind::UserUpdated(_)
        | Kind::UserDeleted(_)
        | Kind::ClaimsChanged(_)
        | Kind::ServiceAccountCreated(_)
        | Kind::ServiceAccountUpdated(_)
        | Kind::ServiceAccountDeleted(_)
        | Kind::AccessKeyDeleted(_)
        | Kind::RoleCreated(_)
        | Kind::RoleUpdated(_)
        | Kind::RoleDeleted(_)
        | Kind::AccessRuleCreated(_)
        | Kind::AccessRuleDeleted(_)
        | Kind::IdentityProviderCreated(_)
        | Kind::IdentityProviderUpdated(_)
        | Kind::IdentityProviderDeleted(_)
        | Kind::AssetDeleted(_)
        | Kind::VolumeOpened(_) => {}
    }
}
