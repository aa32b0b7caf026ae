//! A pod of one attempt (one start) of a workload, as the state holds it.

use std::sync::Arc;

use allot_bus_schemas::{EndCause, Phase, PodEnd, PodStatus, Readiness};
use serde::{Deserialize, Serialize};

use crate::{NodeId, Time, WorkloadId};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pod {
    pub index: u32,
    pub attempt: u32,
    pub node: NodeId,
    /// The node's name and its GPUs' UUIDs are copied here, because the pod may outlast its node.
    pub node_name: Arc<str>,
    pub gpu_uuids: Vec<Arc<str>>,
    /// Whether the pod's node is simulated.
    pub simulated: bool,
    /// Whether the pod is a host process that runs as the same Unix user as its node's agent.
    pub shares_user: bool,
    /// The numbers that the pod's GPUs have on its node.
    pub gpus: Vec<u32>,
    /// How much of a GPU the pod is charged for, in millionths.
    pub gpu_charge: u32,
    /// The workload for which the pod's node is reserved, if the pod only uses the node until that
    /// workload can start.
    pub guest_of: Option<WorkloadId>,
    /// The IMEX channel through which the pod shares GPU memory with pods on other nodes, or 0 for
    /// none.
    pub imex_channel: u32,
    pub placed_at: Time,
    pub started: bool,
    /// What the agent last reported about the running pod.
    pub status: Option<Box<PodStatus>>,
    /// Whether the pod has been told to stop.
    pub stopping: bool,
    /// Whether the workload has shrunk and goes on without this pod.
    pub dropped: bool,
    pub end: Option<Box<PodEnd>>,
}

impl Pod {
    /// Returns whether the pod still occupies its node.
    pub fn is_live(&self) -> bool {
        self.end.is_none()
    }

    /// Returns whether the pod counts against its project's quota.
    pub fn is_charged(&self) -> bool {
        self.is_live() && !self.stopping
    }

    pub fn phase(&self) -> Phase {
        match &self.end {
            Some(end) if end.is_success() => Phase::Completed,
            Some(end) if end.cause() == EndCause::Exited => Phase::Failed,
            Some(_) => Phase::Stopped,
            None if !self.started => Phase::Initializing,
            None => match self.status.as_ref().map(|status| status.readiness()) {
                Some(Readiness::Starting) => Phase::Initializing,
                Some(Readiness::Unready) => Phase::Degraded,
                _ => Phase::Running,
            },
        }
    }

    pub fn succeeded(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.is_success())
    }
}
