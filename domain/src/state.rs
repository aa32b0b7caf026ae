//! The state: everything that the log's events add up to. `apply.rs` applies the events.
//!
//! Snapshots hold the state in serialized form, with field names. If you change a field of any type
//! inside it, raise the version in `state_version.rs`.

use std::{collections::BTreeSet, sync::Arc};

use allot_bus_schemas::{
    Asset, Cluster, Department, EntityType, NodePool, Project, Recovery, Refusal, Topology,
};
use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::{
    ClusterId, DepartmentId, NodeId, PoolId, ProjectId, Time, TopologyId, WorkloadId,
    access::Access, names::Names, nodes::Node, receipts::Receipts, usage::Usage,
    workloads::Workload,
};

/// Cloning a state takes constant time, because the clone shares whatever neither side changes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub head: Head,
    /// Identifies this copy of the log. It rises whenever the log is restored or loses commits.
    pub incarnation: u64,
    /// The recovery that began this incarnation, or `None` in the log's first incarnation.
    pub last_recovery: Option<Recovery>,
    /// The log's format version, which limits the kinds of event that may be written.
    pub log_version: u32,
    pub last_event_id: u64,
    /// The highest id that any object has been given.
    pub(crate) last_id: u64,
    /// Counts the changes that did not come from the scheduler. A workload may preempt others only
    /// once for each such change, so the scheduler cannot keep itself busy for ever.
    pub inputs: u64,
    pub(crate) names: Names,
    pub receipts: Receipts,

    pub access: Access,
    /// Who created each cluster, asset and access object, and when, by the object's id.
    pub stamps: OrdMap<u64, Stamp>,
    /// The version of each object that has a stamp or belongs to the organization, by its id.
    pub(crate) versions: OrdMap<u64, u64>,

    pub clusters: OrdMap<ClusterId, Arc<Cluster>>,
    /// When a node of each cluster last became ready or stopped being ready.
    pub last_contact: OrdMap<ClusterId, Time>,
    pub departments: OrdMap<DepartmentId, Arc<Department>>,
    pub projects: OrdMap<ProjectId, Arc<Project>>,
    pub pools: OrdMap<PoolId, Arc<NodePool>>,
    pub topologies: OrdMap<TopologyId, Arc<Topology>>,
    pub usage: OrdMap<(PoolId, ProjectId), Arc<Usage>>,

    /// The assets by id. Policies and notification channels are stored as assets too.
    pub assets: OrdMap<u64, Arc<Asset>>,
    /// The ids of the assets that are notification channels.
    pub channels: OrdSet<u64>,

    pub nodes: OrdMap<NodeId, Arc<Node>>,
    /// How many nodes offer each file system as a storage class, by the file system's id.
    pub(crate) nodes_with_file_system: OrdMap<String, u32>,
    pub workloads: OrdMap<WorkloadId, Arc<Workload>>,
    /// Each cluster's finished workloads, with the time at which they finished, oldest first.
    pub(crate) finished: OrdMap<ClusterId, OrdSet<(Time, WorkloadId)>>,
    /// The next deadline of each workload that has one, soonest first.
    pub(crate) deadlines: OrdSet<(Time, WorkloadId)>,
    /// Pairs of an unfinished workload and a workload that waits for it to complete.
    pub(crate) dependants: OrdSet<(WorkloadId, WorkloadId)>,
    /// The inference workloads that have replicas.
    pub services: OrdSet<WorkloadId>,
}

/// The last commit that was applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// The number of the commit in the log.
    pub position: u64,
    /// Grows each time that a control service takes over writing the log.
    pub epoch: u64,
    pub time: Time,
    pub hash: [u8; 32],
}

/// Who created an object, and when it was created and last changed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stamp {
    pub created_by: Arc<str>,
    pub created_at: Time,
    pub updated_at: Time,
}

/// What some events changed, so that an index of the state can catch up without reading all of it.
#[derive(Clone, Debug, Default)]
pub struct Touched {
    pub workloads: BTreeSet<WorkloadId>,
    /// Workloads for which [`crate::workloads::reconcile`] may now have something to do.
    pub to_reconcile: BTreeSet<WorkloadId>,
    /// Nodes whose pods changed.
    pub occupied: BTreeSet<NodeId>,
    /// Nodes that were added, removed or changed in any other way.
    pub configured: BTreeSet<NodeId>,
    /// Whether a cluster's settings, a department, a project, a pool or a topology changed.
    pub organization: bool,
}

impl Touched {
    pub fn absorb(&mut self, other: Self) {
        self.workloads.extend(other.workloads);
        self.to_reconcile.extend(other.to_reconcile);
        self.occupied.extend(other.occupied);
        self.configured.extend(other.configured);
        self.organization |= other.organization;
    }
}

/// An event cannot follow the ones before it. The state that it was applied to may be half changed,
/// and must be thrown away.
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
            Corrupt::TooNew { needed, .. } => format!(
                "{corrupt}; once every service is upgraded, an administrator can \
                 `allot log-version raise {needed}`"
            ),
            _ => format!(
                "{corrupt}; nothing changed, and this is a fault in Allot, so please report it"
            ),
        })
    }
}

impl State {
    /// Finds the id of an object by name. `parent` is the id of a workload's project, of an access
    /// key's user, or of the cluster that the object is in. It is 0 for account-wide objects.
    pub fn find(&self, kind: EntityType, parent: u64, name: &str) -> Result<u64, Refusal> {
        self.names.find(kind, parent, name)
    }

    pub fn find_cluster(&self, name: &str) -> Result<ClusterId, Refusal> {
        self.find(EntityType::Cluster, 0, name).map(ClusterId)
    }

    /// Copies only the access data and the tree of clusters, departments and projects, for a caller
    /// that keeps the copy while the state goes on changing. A full copy would share the workloads,
    /// so that each change to a workload with many pods would have to copy all of them.
    pub(crate) fn tree_and_access(&self) -> Self {
        Self {
            access: self.access.clone(),
            clusters: self.clusters.clone(),
            departments: self.departments.clone(),
            projects: self.projects.clone(),
            ..Self::default()
        }
    }

    /// Returns the id for a new object. It is used up when that object's event is applied.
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
