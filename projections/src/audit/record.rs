//! An entry of the audit history as it is stored, and how much of it a caller may see.

use allot_bus_schemas::{AuditResult, EntityType, HistoryEntry};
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
    /// With the next two fields, this says where the entry's object was at the time.
    #[prost(uint64, tag = "2")]
    pub cluster: u64,
    #[prost(uint64, tag = "3")]
    pub department: u64,
    #[prost(uint64, tag = "4")]
    pub project: u64,
    /// The user or service account that the entry is about, who may always see it.
    #[prost(uint64, tag = "5")]
    pub owner: u64,
    /// If the message names a second workload, such as a preemptor, this is that workload's
    /// project.
    #[prost(uint64, tag = "6")]
    pub other_project: u64,
    /// The message without that workload's name, for callers who may not see it.
    #[prost(string, tag = "7")]
    pub redacted_message: String,
}

impl Record {
    pub fn id(&self) -> u64 {
        self.entry.as_ref().map_or(0, |entry| entry.id)
    }

    pub fn at(self, Place { cluster, department, project }: Place) -> Self {
        Self { cluster, department, project, ..self }
    }

    /// Returns as much of the entry as the caller may see.
    ///
    /// Auditors see everything in their scope, a project's members see what happened to its
    /// workloads, and everyone sees the entries about themselves.
    pub fn seen_by(self, grants: &Grants) -> Option<HistoryEntry> {
        let place_then =
            Place { cluster: self.cluster, department: self.department, project: self.project };
        // A project that has moved takes its history with it.
        let place = grants.place_today(place_then.id()).unwrap_or(place_then);
        let may_read = |noun, place| grants.allows(Permission(noun, Verb::Read), place);
        let mut entry = self.entry?;

        let is_auditor = may_read(Noun::EventsHistory, place);
        let is_about_caller = self.owner == grants.actor.id;
        let is_visible_workload_event = entry.entity_type() == EntityType::Workload
            && entry.result() == AuditResult::Succeeded
            && may_read(Noun::Workloads, place);
        if !(is_auditor || is_about_caller || is_visible_workload_event) {
            return None;
        }

        let was_done_by_caller = entry.subject_id == Some(grants.actor.id);
        if !is_auditor && !was_done_by_caller {
            entry.source_ip = None;
            entry.http_method = None;
            entry.url = None;
        }

        if self.other_project != 0 && self.other_project != self.project {
            // Of a deleted project, all that is known is that it was in the same cluster.
            let other =
                grants.place_today(self.other_project).unwrap_or(Place::of_cluster(place.cluster));
            if !may_read(Noun::EventsHistory, other) && !may_read(Noun::Workloads, other) {
                entry.message = self.redacted_message;
            }
        }
        Some(entry)
    }
}
