//! An entry as it is stored, and how much of it a caller may see.

use allot_bus_schemas::{AuditResult, EntityType, Event, HistoryEntry, change::Kind};
use allot_domain::access::{Grants, Noun, Permission, Place, Verb};

#[derive(Clone, PartialEq, prost::Message)]
pub struct Block {
    #[prost(message, repeated, tag = "1")]
    pub records: Vec<Record>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    #[prost(message, optional, tag = "1")]
    pub entry: Option<HistoryEntry>,
    /// Where its object was then.
    #[prost(uint64, tag = "2")]
    pub cluster: u64,
    #[prost(uint64, tag = "3")]
    pub department: u64,
    #[prost(uint64, tag = "4")]
    pub project: u64,
    /// The user or service account whose own affair it is.
    #[prost(uint64, tag = "5")]
    pub owner: u64,
    /// The message names a workload of this project. Those who may not see that get the discreet one.
    #[prost(uint64, tag = "6")]
    pub other_project: u64,
    #[prost(string, tag = "7")]
    pub discreet_message: String,
}

impl Record {
    pub fn id(&self) -> u64 {
        self.entry.as_ref().map_or(0, |entry| entry.id)
    }

    pub fn at(self, Place { cluster, department, project }: Place) -> Self {
        Self { cluster, department, project, ..self }
    }

    /// Auditors see all in their scope, a project's members its workloads, and everyone their own affairs.
    pub fn seen_by(self, grants: &Grants) -> Option<HistoryEntry> {
        let then =
            Place { cluster: self.cluster, department: self.department, project: self.project };
        let place = grants.place_today(then.id()).unwrap_or(then);
        let reads = |noun, place| grants.allows(Permission(noun, Verb::Read), place);
        let mut entry = self.entry?;
        let is_work =
            entry.entity_type() == EntityType::Workload && entry.result() == AuditResult::Succeeded;
        let (audits, owns) = (reads(Noun::EventsHistory, place), self.owner == grants.actor.id);
        if !(audits || owns || (is_work && reads(Noun::Workloads, place))) {
            return None;
        }
        let is_own_doing = entry.subject_id == Some(grants.actor.id);
        if !audits && !is_own_doing {
            (entry.source_ip, entry.http_method, entry.url) = (None, None, None);
        }
        // A project that is gone was at least in the same cluster.
        let other =
            grants.place_today(self.other_project).unwrap_or(Place::of_cluster(place.cluster));
        let knows_other = self.other_project == self.project
            || reads(Noun::EventsHistory, other)
            || reads(Noun::Workloads, other);
        if self.other_project != 0 && !knows_other {
            entry.message = self.discreet_message;
        }
        Some(entry)
    }
}

/// The entry's event, without hashes, sealed secrets, or anything that was left out of the entry.
pub fn redacted(mut event: Event, entry: &HistoryEntry) -> Event {
    if entry.source_ip.is_none() {
        event.origin = None;
    }
    match event.change.as_mut().and_then(|change| change.kind.as_mut()) {
        Some(
            Kind::PasswordReset(secret) | Kind::PasswordSet(secret) | Kind::SecretRotated(secret),
        ) => secret.hash.clear(),
        Some(Kind::AccessKeyCreated(key)) => key.hash.clear(),
        Some(Kind::JoinTokenCreated(token)) => token.hash.clear(),
        Some(Kind::AssetCreated(asset) | Kind::AssetUpdated(asset)) => asset.sealed = None,
        Some(Kind::WorkloadSubmitted(workload) | Kind::WorkloadUpdated(workload)) => {
            (workload.sealed, workload.fingerprint) = (None, Vec::new())
        }
        Some(Kind::Resealed(resealed)) => resealed.sealed = None,
        Some(Kind::ProviderSecretSet(set)) => set.secret = None,
        Some(Kind::SignedIn(login) | Kind::LoginCreated(login)) => login.refresh_token = None,
        Some(Kind::SessionRenewed(renewed)) => renewed.refresh_token = None,
        // It would tell the sender that what they were told is missing exists.
        Some(Kind::CommandRefused(refused)) => refused.scope_id = 0,
        _ => {}
    }
    event
}
