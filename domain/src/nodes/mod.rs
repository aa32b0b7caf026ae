//! Nodes: what they have, whether they take work, and which pods they hold.

pub(crate) mod apply;
mod configure;
mod enroll;
mod join;
mod liveness;
mod matching;
mod report;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus_schemas::{EntityType, Gpu, Inventory, Refusal, Taint, units};
pub(crate) use configure::{cordon, drain, label, taint, uncordon};
pub(crate) use enroll::{delete, enroll};
pub(crate) use join::{create_token, delete_token, delete_tokens_of, join};
pub(crate) use liveness::mark;
pub use matching::Mismatch;
pub(crate) use report::report;
use serde::{Deserialize, Serialize};

use crate::{
    Amounts, ClusterId, Corrupt, NodeId, PoolId, State, WorkloadId, names::check_node_name,
    workloads::gpu_weight,
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: Arc<str>,
    pub cluster: ClusterId,
    pub pool: PoolId,
    /// The public key with which the node's agent connects.
    pub login: Arc<str>,
    /// Whether the agent has reported its inventory and is still sending heartbeats.
    pub ready: bool,
    /// Whether an administrator has closed the node to new pods.
    pub cordoned: bool,
    pub inventory: Arc<Inventory>,
    /// The UUID of every GPU that the node has ever had. A GPU's number is its index here.
    pub gpu_uuids: Arc<Vec<Arc<str>>>,
    /// The labels that administrators have set.
    pub set_labels: Arc<BTreeMap<String, String>>,
    /// The labels in effect: those that the agent reports, overridden by `set_labels`.
    pub labels: Arc<BTreeMap<String, String>>,
    pub taints: Arc<Vec<Taint>>,
    /// The pods that have not ended, each as its workload and its index in that workload.
    pub pods: BTreeSet<(WorkloadId, u32)>,
    /// Increases whenever the pods assigned to the node change, so that its agent can detect a
    /// change that it missed.
    pub generation: u64,
    /// Increases whenever a report changes the node's inventory or the status of one of its pods.
    pub report_revision: u64,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&String> {
        self.labels.get(key)
    }

    pub fn gpu(&self, number: u32) -> Option<&Gpu> {
        self.inventory.gpus.iter().find(|gpu| gpu.number == number)
    }

    /// Returns the node's total resources, less the GPUs that are withheld from scheduling.
    pub fn capacity(&self) -> Amounts {
        let inventory = &self.inventory;
        let gpus: u64 =
            inventory.gpus.iter().filter(|gpu| gpu.withheld.is_none()).map(gpu_weight).sum();
        Amounts::new(gpus * units::GPU, inventory.cpu_millicores, inventory.memory_bytes)
    }
}

impl State {
    pub fn find_node(&self, cluster: ClusterId, name: &str) -> Result<Arc<Node>, Refusal> {
        check_node_name(name)?;
        let id = self.find(EntityType::Node, cluster.0, name)?;
        Ok(self.node(NodeId(id))?.clone())
    }

    pub fn node(&self, id: NodeId) -> Result<&Arc<Node>, Corrupt> {
        self.nodes.get(&id).ok_or(Corrupt::Missing("node", id.0))
    }

    pub(crate) fn node_mut(&mut self, id: NodeId) -> Result<&mut Node, Corrupt> {
        self.nodes.get_mut(&id).map(Arc::make_mut).ok_or(Corrupt::Missing("node", id.0))
    }
}
