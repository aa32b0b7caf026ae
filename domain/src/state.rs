//! The state, which is a fold of the log.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    Asset, Cluster, Commit, Department, EntityType, Event, NodePool, Project, Recovery, Refusal,
    Topology, change::Kind,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, Time, TopologyId, WorkloadId,
    access::{self, Access},
    assets,
    entity::{entity_of, is_about_a_session},
    log,
    names::Names,
    nodes::{self, Node},
    organization,
    receipts::Receipts,
    secrets,
    usage::Usage,
    workloads::{self, Workload},
};

/// Cloning it takes constant time: the clone shares all that neither side changes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub head: Head,
    pub incarnation: u64,
    /// What began this incarnation, unless it is the log's first.
    pub last_recovery: Option<Recovery>,
    pub log_version: u32,
    pub last_event_id: u64,
    pub(crate) last_id: u64,
    /// How many times the world outside the scheduler has changed. A workload makes room once for each.
    pub inputs: u64,
    pub(crate) names: Names,
    pub receipts: Receipts,

    pub access: Access,
    /// Of clusters, assets and the objects of access, by id.
    pub stamps: OrdMap<u64, Stamp>,
    /// Of those and of the organization's objects, by id.
    pub(crate) versions: OrdMap<u64, u64>,

    pub clusters: OrdMap<ClusterId, Arc<Cluster>>,
    /// When a node of the cluster last became ready, or stopped being so.
    pub last_contact: OrdMap<ClusterId, Time>,
    pub departments: OrdMap<DepartmentId, Arc<Department>>,
    pub projects: OrdMap<ProjectId, Arc<Project>>,
    pub pools: OrdMap<PoolId, Arc<NodePool>>,
    pub topologies: OrdMap<TopologyId, Arc<Topology>>,
    pub usage: OrdMap<(PoolId, ProjectId), Arc<Usage>>,

    /// Policies too.
    pub assets: OrdMap<u64, Arc<Asset>>,
    /// Those of them that are notification channels.
    pub channels: OrdSet<u64>,

    pub nodes: OrdMap<NodeId, Arc<Node>>,
    /// How many nodes have each file system as a storage class, by its id.
    pub(crate) nodes_with_file_system: OrdMap<String, u32>,
    pub workloads: OrdMap<WorkloadId, Arc<Workload>>,
    /// Finished workloads, oldest first.
    pub(crate) finished: OrdMap<ClusterId, OrdSet<(Time, WorkloadId)>>,
    /// Each workload's next, soonest first.
    pub(crate) deadlines: OrdSet<(Time, WorkloadId)>,
    /// Each unfinished workload, with one that waits for it.
    pub(crate) dependants: OrdSet<(WorkloadId, WorkloadId)>,
    /// The inference workloads that have replicas.
    pub services: OrdSet<WorkloadId>,
}

/// The last commit that was applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub position: u64,
    pub epoch: u64,
    pub time: Time,
    pub hash: [u8; 32],
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stamp {
    pub created_by: Arc<str>,
    pub created_at: Time,
    pub updated_at: Time,
}

/// What events changed, so that indexes of the state can catch up without reading all of it.
#[derive(Clone, Debug, Default)]
pub struct Touched {
    pub workloads: BTreeSet<WorkloadId>,
    /// Those for which [`workloads::oversee`] may now have something to do.
    pub overseen: BTreeSet<WorkloadId>,
    /// Nodes whose pods changed.
    pub occupied: BTreeSet<NodeId>,
    /// Nodes that came, went or changed in any other way.
    pub configured: BTreeSet<NodeId>,
    /// A setting, department, project, pool or topology changed.
    pub organization: bool,
}

impl Touched {
    pub fn absorb(&mut self, other: Self) {
        self.workloads.extend(other.workloads);
        self.overseen.extend(other.overseen);
        self.occupied.extend(other.occupied);
        self.configured.extend(other.configured);
        self.organization |= other.organization;
    }
}

/// An event that cannot follow the ones before it. The state it was applied to must be thrown away.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum Corrupt {
    #[error("an event is of a kind that this version does not know")]
    UnknownKind,
    #[error("event {found} stands where event {expected} should")]
    OutOfOrder { expected: u64, found: u64 },
    #[error("an event refers to {0} {1}, which does not exist")]
    Missing(&'static str, u64),
    #[error("the event {kind} needs log version {needed}, and the log has version {current}")]
    TooNew { kind: &'static str, needed: u32, current: u32 },
}

impl From<Corrupt> for Refusal {
    fn from(corrupt: Corrupt) -> Self {
        Self::conflict(match corrupt {
            Corrupt::TooNew { needed, .. } => {
                format!(
                    "{corrupt}; once every service is upgraded, an administrator can `allot log-version raise {needed}`"
                )
            }
            _ => format!(
                "{corrupt}; nothing changed, and this is a fault in Allot, so please report it"
            ),
        })
    }
}

impl State {
    pub fn apply_commit(
        &mut self,
        commit: &Commit,
        hash: [u8; 32],
        touched: &mut Touched,
    ) -> Result<(), Corrupt> {
        for event in &commit.events {
            self.apply(event, commit.time, touched)?;
        }
        self.seal(commit, hash);
        Ok(())
    }

    /// Takes in all of a commit but its events, which have been applied.
    pub fn seal(&mut self, commit: &Commit, hash: [u8; 32]) {
        self.receipts.forget_before(commit.forget_before);
        for receipt in &commit.receipts {
            self.receipts.remember(receipt);
        }
        self.head =
            Head { position: commit.position, epoch: commit.epoch, time: commit.time, hash };
    }

    pub fn apply(
        &mut self,
        event: &Event,
        time: Time,
        touched: &mut Touched,
    ) -> Result<(), Corrupt> {
        if event.id != self.last_event_id + 1 {
            return Err(Corrupt::OutOfOrder { expected: self.last_event_id + 1, found: event.id });
        }
        self.last_event_id = event.id;
        let kind = event
            .change
            .as_ref()
            .and_then(|change| change.kind.as_ref())
            .ok_or(Corrupt::UnknownKind)?;
        let (actor, (entity, id)) = (event.actor.unwrap_or_default(), entity_of(kind));
        match kind {
            Kind::Resealed(resealed) => return secrets::apply(self, resealed),
            Kind::LogRestored(restored) => {
                return log::apply_restore(self, restored, time, touched);
            }
            // These are only for the history, and what they are about may have gone since.
            Kind::PodEntered(_) | Kind::ResultsDeleted(_) | Kind::VolumeOpened(_) => return Ok(()),
            _ => {}
        }
        match entity {
            EntityType::Workload => {
                return workloads::apply(self, kind, (actor, &event.trace_parent), time, touched);
            }
            EntityType::Node => return nodes::apply(self, kind, time, touched),
            EntityType::Department
            | EntityType::Project
            | EntityType::NodePool
            | EntityType::Topology => {
                organization::apply(self, kind, touched)?;
                self.note_version(id);
                return Ok(());
            }
            EntityType::Cluster => organization::apply(self, kind, touched)?,
            _ if assets::noun_of(entity).is_some() => assets::fold(self, kind)?,
            _ => access::apply(self, kind, time)?,
        }
        if !is_about_a_session(kind) {
            self.note_version(id);
        }
        if self.guard_of(id).is_none() {
            self.stamps.remove(&id);
        } else if !is_about_a_session(kind) {
            let created_by = self.name_of(actor);
            self.stamps
                .entry(id)
                .or_insert(Stamp { created_by, created_at: time, updated_at: time })
                .updated_at = time;
        }
        Ok(())
    }

    /// The id of the named object. Its parent is a workload's project, an access key's user, a cluster, or 0.
    pub fn find(&self, kind: EntityType, parent: u64, name: &str) -> Result<u64, Refusal> {
        self.names.find(kind, parent, name)
    }

    pub fn find_cluster(&self, name: &str) -> Result<ClusterId, Refusal> {
        self.find(EntityType::Cluster, 0, name).map(ClusterId)
    }

    /// For keeping while the state goes on changing. A whole copy would make each change to a large gang copy its pods.
    pub(crate) fn tree_and_access(&self) -> Self {
        let (clusters, departments, projects) =
            (self.clusters.clone(), self.departments.clone(), self.projects.clone());
        Self { access: self.access.clone(), clusters, departments, projects, ..Self::default() }
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.last_id + 1
    }

    pub(crate) fn claim_id(&mut self, id: u64) {
        self.last_id = self.last_id.max(id);
    }

    pub(crate) fn claim_name(&mut self, kind: EntityType, parent: u64, name: &str, id: u64) {
        self.claim_id(id);
        self.names.insert(kind, parent, name, id);
    }
}
