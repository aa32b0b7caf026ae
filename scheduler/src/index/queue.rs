//! A queue: what one department or project holds, wants and is entitled to in one pool.

use std::{cmp::Reverse, collections::BTreeSet};

use allot_bus_schemas::Resource;
use allot_domain::{
    Amounts, DepartmentId, ProjectId, RESOURCES, Time, UNLIMITED, WorkloadId, organization::Terms,
};

use super::victim_nodes::VictimNodes;
use crate::fair_share::ShareInputs;

/// The value of [`Queue::dominant_share`] for a queue that holds exactly its fair share.
const FULL_SHARE: u128 = 1_000_000_000;

#[derive(Clone, Default)]
pub struct Queue {
    /// The id of the department or project.
    pub id: u64,
    /// The department that a project is in. A department's queue leaves this unset.
    pub department: DepartmentId,
    pub terms: Terms,
    /// A department's projects. This is empty in a project's queue.
    pub projects: Vec<ProjectId>,
    /// For a department, the sum of its projects' quotas.
    pub project_quotas: Amounts,
    /// What the queue's running pods hold, plus the capacity that is held for workloads about to
    /// start.
    pub held: Amounts,
    /// The part of `held` that is not preemptible.
    pub non_preemptible: Amounts,
    /// Stands in for an unlimited GPU quota as the cap on non-preemptible work, which must leave
    /// enough for the finite quotas of other queues.
    pub max_non_preemptible_gpu: Option<u128>,
    /// What its waiting workloads ask for, plus what its elastic workloads could grow by.
    pub waiting: Amounts,
    /// Its fair share. This can exceed the pool's capacity if the quotas do.
    pub share: Amounts,
    /// What it held during the window of time-based fair share.
    pub past_use: Amounts,
    /// A project's preemptible running work, in the order in which it is evicted.
    pub victims: BTreeSet<VictimKey>,
    /// The nodes that have any of a project's preemptible running work.
    pub victim_nodes: VictimNodes,
    /// The pool's `version` when the queue's work last changed, or a node that has its preemptible
    /// work. For a department, a change to the share of one of its projects counts too.
    pub changed_at: u64,
    pub share_inputs: ShareInputs,
}

/// Orders the victims within a project. The fields are compared in order, and the lowest key is
/// evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct VictimKey {
    pub scope: VictimScope,
    pub priority: u32,
    /// What the whole workload holds, in millionths of a GPU.
    pub gpu: u64,
    pub placed_at: Reverse<Time>,
    pub workload: Reverse<WorkloadId>,
}

/// How much of a workload an eviction takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum VictimScope {
    /// Only replicas beyond the minimum of an elastic workload, which keeps running.
    #[default]
    ExtraReplicas,
    Whole,
}

/// A bound on what a queue may hold, however much capacity is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cap {
    /// The limit caps all of a queue's work.
    Limit,
    /// The quota caps only non-preemptible work, because that can never be reclaimed.
    Quota,
}

/// What counts against one cap of one queue, and how much the cap allows.
#[derive(Clone, Copy)]
pub struct CapUsage {
    pub cap: Cap,
    pub queue: u64,
    pub held: Amounts,
    pub max: Amounts,
}

/// A cap that a request would exceed, with the figures for the first resource in which it would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CapViolation {
    pub cap: Cap,
    pub queue: u64,
    pub resource: Resource,
    pub held: u128,
    pub max: u128,
}

impl CapUsage {
    pub fn allows(&self, request: &Amounts) -> bool {
        self.held.stays_within(request, &self.max)
    }

    pub fn violation(&self, request: &Amounts) -> Option<CapViolation> {
        let resource = self.held.exceeded_with(request, &self.max)?;
        Some(CapViolation {
            cap: self.cap,
            queue: self.queue,
            resource,
            held: self.held[resource],
            max: self.max[resource],
        })
    }

    /// Returns the usage as it would be once `released` no longer counts against the cap.
    #[must_use]
    pub fn without(self, released: Amounts) -> Self {
        Self { held: self.held - released, ..self }
    }
}

impl Queue {
    pub fn usage_of(&self, cap: Cap) -> CapUsage {
        match cap {
            Cap::Limit => CapUsage { cap, queue: self.id, held: self.held, max: self.terms.limit },
            Cap::Quota => {
                let mut max = self.terms.quota;
                if let Some(gpu) = self.max_non_preemptible_gpu {
                    max[Resource::Gpu] = gpu;
                }
                CapUsage { cap, queue: self.id, held: self.non_preemptible, max }
            }
        }
    }

    pub fn has_unlimited_gpus(&self) -> bool {
        self.terms.quota.gpu() == UNLIMITED
    }

    /// Whether the queue would still be within its fair share if it got the request.
    pub fn is_entitled_to(&self, request: &Amounts) -> bool {
        self.held.stays_within(request, &self.share)
    }

    /// Whether the fair share of this resource decides anything. With an unlimited quota of CPU or
    /// memory, the share simply follows the demand.
    pub fn is_share_binding(&self, resource: Resource) -> bool {
        resource == Resource::Gpu || self.terms.quota[resource] != UNLIMITED
    }

    /// Returns how much of its fair share the queue holds, in billionths, for the resource in which
    /// that is highest.
    pub fn dominant_share(&self) -> u128 {
        RESOURCES
            .into_iter()
            .filter(|&resource| self.is_share_binding(resource))
            .map(|resource| {
                self.held[resource].saturating_mul(FULL_SHARE) / self.share[resource].max(1)
            })
            .max()
            .unwrap_or(0)
    }
}
