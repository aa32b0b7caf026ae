//! A department's or project's standing in one pool.

use std::{cmp::Reverse, collections::BTreeSet};

use allot_bus_schemas::Resource;
use allot_domain::{
    Amounts, DepartmentId, RESOURCES, Time, UNLIMITED, WorkloadId, organization::Terms,
};

#[derive(Clone, Default)]
pub struct Queue {
    /// The department's or project's.
    pub id: u64,
    /// A project's.
    pub department: DepartmentId,
    pub terms: Terms,
    /// The sum of a department's projects' quotas.
    pub promised: Amounts,
    /// By running pods, and by room held for workloads about to start.
    pub held: Amounts,
    /// The part of `held` that is not preemptible.
    pub protected: Amounts,
    /// With an unlimited GPU quota, its non-preemptible work must leave room for the quotas that others state.
    pub protected_gpu_limit: Option<u128>,
    pub waiting: Amounts,
    /// Where quotas promise more than the pool has, it can be above that too. Explanations show it cut to the pool.
    pub share: Amounts,
    /// What it was allocated over the window of time-based fair share.
    pub past_use: Amounts,
    /// A project's preemptible running work, in the order in which it is given up.
    pub victims: BTreeSet<VictimKey>,
}

/// The fields are in order of importance, and the least key goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct VictimKey {
    /// Otherwise the key stands for an elastic workload's extra replicas.
    pub whole: bool,
    pub priority: u32,
    pub gpu: u64,
    pub started: Reverse<Time>,
    pub workload: Reverse<WorkloadId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cap {
    Limit,
    /// Which binds only non-preemptible work.
    Quota,
}

/// A cap that a request would break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capped {
    pub cap: Cap,
    pub queue: u64,
    pub resource: Resource,
    pub held: u128,
    pub bound: u128,
}

impl Queue {
    /// What counts against the cap, and the cap itself.
    pub fn against(&self, cap: Cap) -> (Amounts, Amounts) {
        match cap {
            Cap::Limit => (self.held, self.terms.limit),
            Cap::Quota => {
                let mut quota = self.terms.quota;
                quota[Resource::Gpu] = self.protected_gpu_limit.unwrap_or(quota.gpu());
                (self.protected, quota)
            }
        }
    }

    pub fn has_unlimited_gpus(&self) -> bool {
        self.terms.quota.gpu() == UNLIMITED
    }

    pub fn is_entitled_to(&self, request: &Amounts) -> bool {
        self.held.stays_within(request, &self.share)
    }

    /// What it holds for each unit of its share, in billionths, in the resource where that is most.
    ///
    /// A resource without a quota is left out: its share is simply its demand.
    pub fn fullness(&self, held: &Amounts) -> u128 {
        let counted = RESOURCES
            .into_iter()
            .filter(|&r| r == Resource::Gpu || self.terms.quota[r] != UNLIMITED);
        counted
            .map(|resource| {
                held[resource].saturating_mul(1_000_000_000) / self.share[resource].max(1)
            })
            .max()
            .unwrap_or(0)
    }
}
